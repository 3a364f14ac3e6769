"""DeepGEMM's (data, scale) pairs and recipes, as QTensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge._formats import MX_GROUP
from narrowgauge._qtensor import PER_BLOCK, PER_GROUP, Block, QTensor, scale_shape
from narrowgauge.compat._scales import exponent_bytes, packed_shape, unpack_exponents

Pair = Sequence[Tensor]
Recipe = Sequence[int] | None

GROUP_ALIGNMENT = 128  # in the contiguous layout, each group starts at a multiple of this many rows
SCALE_DTYPES = (torch.float32, torch.int32)  # int32 is packed UE8M0
MX_BLOCK = (1, MX_GROUP)

_FP4_DTYPES = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)


def blocks(weights: Pair, recipe: Recipe, recipe_a: Recipe, recipe_b: Recipe) -> tuple[Block, Block]:
    """The scale blocks of a and b. Without a recipe, packed scales of the weights have a row for each row."""
    if recipe is None:
        is_packed = not isinstance(weights, Tensor) and weights[1].dtype == torch.int32
        a, b = recipe_a or PER_GROUP, recipe_b or (PER_GROUP if is_packed else PER_BLOCK)
        return (a[0], a[1]), (b[0], b[1])
    if recipe_a is not None or recipe_b is not None:
        raise ValueError(f"recipe is {recipe}; it must be None where recipe_a or recipe_b is given")
    a_rows, b_rows, columns = recipe
    return (a_rows, columns), (b_rows, columns)


def _values_shape(data: Tensor) -> tuple[int, ...]:
    return (*data.shape[:-1], data.shape[-1] * (2 if data.dtype in _FP4_DTYPES else 1))


def _runs_as_mx(name: str, pair: Pair, b: Pair) -> bool:
    """Only packed scales are surely powers of two. Beside such an `a`, b's must be: see `wrap_rows`."""
    data, scale = pair
    dtypes = (torch.float8_e4m3fn, *(_FP4_DTYPES if name == "b" else ()))
    are_packed = not isinstance(b, Tensor) and scale.dtype == b[1].dtype == torch.int32
    return are_packed and data.dtype in dtypes and _values_shape(data)[-1] % MX_GROUP == 0


def lacking(a: Pair, b: Pair, a_block: Block, b_block: Block) -> str | None:
    """What is beyond narrowgauge in a GEMM of these operands, if anything."""
    for name, pair, block in (("a", a, a_block), ("b", b, b_block)):
        if isinstance(pair, Tensor):
            return f"no scales for {name}"
        data, scale = pair
        if block == MX_BLOCK and _runs_as_mx(name, pair, b):
            continue
        if data.dtype != torch.float8_e4m3fn or scale.dtype not in SCALE_DTYPES:
            return f"{name} in {data.dtype} and its scales in {scale.dtype}"
        if block not in (PER_GROUP, PER_BLOCK):
            return f"{name}'s scales over blocks of {block}"
    return None


def stored_shape(scale: Tensor, shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """The shape that `scale` must have, in its dtype, beside values of `shape`."""
    unpacked = scale_shape(shape, block)
    return packed_shape(unpacked) if scale.dtype == torch.int32 else unpacked


def wrap(name: str, pair: Pair, block: Block) -> QTensor:
    data, scale = pair
    shape = _values_shape(data)
    wanted = stored_shape(scale, shape, block)
    if scale.shape != wanted:
        raise ValueError(
            f"{name}'s scales have shape {list(scale.shape)}; "
            f"{name} of shape {list(shape)} in blocks of {block} needs {list(wanted)}"
        )
    columns = scale_shape(shape, block)[-1]
    if block == MX_BLOCK:
        exponents = exponent_bytes(scale, columns)
        if data.dtype in _FP4_DTYPES:
            return QTensor(data.view(torch.uint8), exponents, block, "e2m1")
        return QTensor(data, exponents, block)
    if scale.dtype == torch.int32:
        scale = unpack_exponents(scale, columns)
    return QTensor(data, scale, block)


def wrap_rows(name: str, pair: Pair, block: Block) -> QTensor | Tensor:
    """FP8 activations cannot have groups of 32. bfloat16 holds those exactly, and weights with UE8M0 scales too."""
    rows = wrap(name, pair, block)
    if block != MX_BLOCK:
        return rows
    groups: Tensor = rows.data.bfloat16().unflatten(-1, (-1, MX_GROUP))
    return groups.mul_(rows.scale.bfloat16()[..., None]).flatten(-2)
