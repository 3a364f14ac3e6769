"""The layouts in which DeepGEMM and the engines hold scales."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from narrowgauge._qtensor import PER_ROW, PER_TENSOR, QTensor

_MANTISSA_BITS = 23
_PER_WORD = 4


def empty_column_major(shape: Sequence[int], like: Tensor, dtype: torch.dtype, alignment: int) -> Tensor:
    """[..., R, C] with contiguous columns, which start every multiple of `alignment` elements."""
    *groups, rows, columns = shape
    padded = (rows + alignment - 1) // alignment * alignment
    return like.new_empty((*groups, columns, padded), dtype=dtype).mT[..., :rows, :]


def pack_exponents(scale: Tensor) -> Tensor:
    """UE8M0: the exponents of power-of-two scales, four to an int32. The last word is filled with 1.0's."""
    whole_words = pad(scale, (0, -scale.shape[-1] % _PER_WORD), value=1.0).contiguous()
    return (whole_words.view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8).view(torch.int32)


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
