"""The table of quantised formats. src/core/formats.hpp has the library's own."""

from collections.abc import Callable
from itertools import product
from typing import Final, NamedTuple

import torch
from torch import Tensor


class Format(NamedTuple):
    code: int  # of its elements, in the C ABI; formats with one code can be mixed in a layer
    dtype: torch.dtype  # of `data`
    values_per_element: int  # of `data`, the first in the lowest bits; a row then holds whole blocks
    blocks: tuple[tuple[int, int], ...]  # -1: the whole axis
    expert_blocks: tuple[tuple[int, int], ...]
    decode: Callable[[Tensor], Tensor]  # `data` to its values, in any dtype that holds them


def _decode_int4(data: Tensor) -> Tensor:
    return torch.stack([(data << 4) >> 4, data >> 4], dim=-1).flatten(-2)


_FP8_BLOCKS = tuple(product((1, 128, -1), (1, 128, -1)))
_INT4_BLOCKS = ((1, 128), (1, 64))

FORMATS: Final = {
    "e4m3": Format(
        4, torch.float8_e4m3fn, 1, _FP8_BLOCKS, ((128, 128), (1, -1), (-1, -1)), lambda data: data
    ),
    "int4": Format(7, torch.int8, 2, _INT4_BLOCKS, _INT4_BLOCKS, _decode_int4),
    "int4-packed": Format(7, torch.int8, 2, _INT4_BLOCKS, _INT4_BLOCKS, _decode_int4),
}

# How the ops are told a block and a format: see bindings/torch/planned.hpp.
LAYOUTS: Final = {
    (block, name): format.code * 1_000_000 + max(block[0], 0) * 1000 + max(block[1], 0)
    for name, format in FORMATS.items()
    for block in format.blocks
}
