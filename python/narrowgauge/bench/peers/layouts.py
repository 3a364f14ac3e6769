"""Operands as other libraries' block-scaled GEMMs want them."""

import torch

ROW_MULTIPLE = 4  # float32 scales in 16 bytes


def padded(matrix: torch.Tensor, axis: int) -> torch.Tensor:
    """A contiguous copy, with zeros out to a multiple of four along `axis`."""
    shape = list(matrix.shape)
    shape[axis] += -shape[axis] % ROW_MULTIPLE
    copy = matrix.new_zeros(shape)
    copy.narrow(axis, 0, matrix.shape[axis]).copy_(matrix)
    return copy


def column_major(scale: torch.Tensor) -> torch.Tensor:
    """The same scales, with each column contiguous and on a 16-byte boundary."""
    return padded(scale.mT, -1).mT[..., : scale.shape[-2], :]
