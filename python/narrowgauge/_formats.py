"""The table of quantised formats. src/core/formats.hpp has the library's own."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Final, NamedTuple

import torch
from torch import Tensor

MX_GROUP: Final = 32
NVFP4_BLOCK: Final = (1, 16)
FLOAT_DTYPES: Final = (torch.float32, torch.bfloat16, torch.float16)
FP8_BLOCKS: Final = tuple(product((1, 128, -1), (1, 128, -1)))  # -1: the whole axis


class Scales(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    whole_groups: bool  # a row ends where a block does
    extra: str | None = None  # the optional field of QTensor that goes with them


class Format(NamedTuple):
    code: int  # of its elements, in the C ABI; formats with one code can be mixed in a layer
    dtypes: tuple[torch.dtype, ...]  # of `data`; they hold the same bits
    values_per_element: int  # of `data`, the first in the lowest bits
    blocks: Mapping[tuple[int, int], Scales]
    expert_blocks: tuple[tuple[int, int], ...]
    decode: Callable[[Tensor], Tensor]  # `data` to its values, in any dtype that holds them


def as_bytes(tensor: Tensor) -> Tensor:
    """A view that torch can fill and copy, which it cannot for every dtype of one byte."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def weight_only_kind(format: str, block: tuple[int, int] | None, zero_points: bool) -> str | None:
    """What to call weights that need 16-bit activations. None if they take FP8 too."""
    if zero_points:
        return "int4 with zero points"
    return "NVFP4" if block == NVFP4_BLOCK else "int8" if format == "int8" else None


def _decode_int4(data: Tensor) -> Tensor:
    return torch.stack([(data << 4) >> 4, data >> 4], dim=-1).flatten(-2)


def _decode_e2m1(data: Tensor) -> Tensor:
    data = as_bytes(data)
    codes = torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)
    # The same bits, as the lowest exponents of e4m3, are 64 times smaller.
    return ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn).to(torch.bfloat16) * 64


_MX = Scales((torch.float8_e8m0fnu,), whole_groups=True)
_FP8 = dict.fromkeys(FP8_BLOCKS, Scales((*FLOAT_DTYPES, torch.float8_e8m0fnu), whole_groups=False))
_MXFP8 = dict.fromkeys(((1, MX_GROUP), (MX_GROUP, MX_GROUP)), _MX)
_E2M1 = {
    (1, MX_GROUP): _MX,
    NVFP4_BLOCK: Scales((torch.float8_e4m3fn,), whole_groups=True, extra="global_scale"),
}
_INT4 = dict.fromkeys(((1, 128), (1, 64), (1, 32)), Scales(FLOAT_DTYPES, whole_groups=True, extra="zero"))
_INT8 = dict.fromkeys(((1, -1), (1, 128)), Scales(FLOAT_DTYPES, whole_groups=False))

FORMATS: Final = {
    "e4m3": Format(
        4,
        (torch.float8_e4m3fn,),
        1,
        _FP8 | _MXFP8,
        ((128, 128), (1, -1), (-1, -1), *_MXFP8),
        lambda data: data,
    ),
    "int4": Format(7, (torch.int8,), 2, _INT4, tuple(_INT4), _decode_int4),
    "int4-packed": Format(7, (torch.int8,), 2, _INT4, tuple(_INT4), _decode_int4),
    "e2m1": Format(8, (torch.uint8, torch.float4_e2m1fn_x2), 2, _E2M1, tuple(_E2M1), _decode_e2m1),
    "int8": Format(10, (torch.int8,), 1, _INT8, tuple(_INT8), lambda data: data),
}

# How the ops are told a block and a format: see bindings/torch/planned.hpp.
LAYOUTS: Final = {
    (block, name): format.code * 1_000_000 + max(block[0], 0) * 1000 + max(block[1], 0)
    for name, format in FORMATS.items()
    for block in format.blocks
}
