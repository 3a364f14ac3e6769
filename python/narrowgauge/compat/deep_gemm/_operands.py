"""DeepGEMM's (data, scale) pairs and recipes, as QTensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge._qtensor import PER_BLOCK, PER_GROUP, Block, QTensor, scale_shape

Pair = Sequence[Tensor]
Recipe = Sequence[int] | None

BAND_ROWS = 128


def blocks(recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> tuple[Block, Block]:
    if recipe is None:
        a, b = recipe_a or PER_GROUP, recipe_b or PER_BLOCK
        return (a[0], a[1]), (b[0], b[1])
    if recipe_a is not None or recipe_b is not None:
        raise ValueError(f"recipe is {recipe}; it must be None where recipe_a or recipe_b is given")
    a_rows, b_rows, columns = recipe
    return (a_rows, columns), (b_rows, columns)


def lacking(a: Pair, b: Pair, a_block: Block, b_block: Block) -> str | None:
    """What is beyond narrowgauge in a product of these operands, if anything."""
    for name, pair, block in (("a", a, a_block), ("b", b, b_block)):
        if isinstance(pair, Tensor):
            return f"no scales for {name}"
        data, scale = pair
        if data.dtype != torch.float8_e4m3fn or scale.dtype != torch.float32:
            return f"{name} in {data.dtype} and its scales in {scale.dtype}"
        if block not in (PER_GROUP, PER_BLOCK):
            return f"{name}'s scales over blocks of {block}"
    return None


def wrap(name: str, pair: Pair, block: Block) -> QTensor:
    data, scale = pair
    wanted = scale_shape(data.shape, block)
    if scale.shape != wanted:
        raise ValueError(
            f"{name}'s scales have shape {list(scale.shape)}; "
            f"{name} of shape {list(data.shape)} in blocks of {block} needs {list(wanted)}"
        )
    return QTensor(data, scale, block)
