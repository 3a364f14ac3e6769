"""The layouts in which DeepGEMM and the engines hold scales."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowgauge._qtensor import PER_ROW, PER_TENSOR, QTensor

_MANTISSA_BITS = 23
_EXPONENT_MASK = 0xFF << _MANTISSA_BITS
_LEAST_SCALE = 1 << (_MANTISSA_BITS - 1)  # 2^-127, which is subnormal in float32
_NAN = 0xFF
_PER_WORD = 4


def empty_column_major(shape: Sequence[int], like: Tensor, dtype: torch.dtype, alignment: int) -> Tensor:
    """[..., R, C] with contiguous columns, which start every multiple of `alignment` elements."""
    *groups, rows, columns = shape
    padded = (rows + alignment - 1) // alignment * alignment
    return like.new_empty((*groups, columns, padded), dtype=dtype).mT[..., :rows, :]


def packed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of scales of this shape, once they are packed as UE8M0."""
    return (*shape[:-1], -(-shape[-1] // _PER_WORD))


def pack_exponents(scale: Tensor, filler: float = 1.0) -> Tensor:
    """UE8M0: the exponents of power-of-two scales, four to an int32. `filler` completes the last word.

    Any other scale becomes NaN, since a refusal would have to wait for the device.
    """
    bits = pad(scale, (0, -scale.shape[-1] % _PER_WORD), value=filler).view(torch.int32)
    fits = (bits & ~_EXPONENT_MASK == 0) | (bits == _LEAST_SCALE)
    exponents = torch.where(fits, bits >> _MANTISSA_BITS, _NAN).to(torch.uint8)
    return exponents.flatten().view(torch.int32).view(packed_shape(scale.shape))


def unpack_exponents(words: Tensor, columns: int) -> Tensor:
    """The first `columns` UE8M0 scales of each row of int32 words, as float32."""
    return words.unsqueeze(-1).view(torch.float8_e8m0fnu).float().flatten(-2)[..., :columns]


def exponent_bytes(words: Tensor, columns: int) -> Tensor:
    """The same as float8_e8m0fnu: a view if the words' rows are contiguous, and otherwise a copy."""
    return words.unsqueeze(-1).view(torch.uint8).flatten(-2).view(torch.float8_e8m0fnu)[..., :columns]


def by_row(data: Tensor, scale: Tensor) -> QTensor:
    """`data` [(G,) R, C] with one scale for each matrix or for each row, in a tensor of any shape."""
    *groups, rows, _ = data.shape
    if scale.numel() == math.prod(groups):
        return QTensor(data, scale.reshape(*groups, 1, 1), PER_TENSOR)
    if scale.numel() != math.prod(groups) * rows:
        raise ValueError(
            f"scale has shape {list(scale.shape)}; "
            f"beside data of shape {list(data.shape)} it must hold one value for each matrix, or for each row"
        )
    return QTensor(data, scale.reshape(*groups, rows, 1), PER_ROW)
