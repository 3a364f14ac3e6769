"""Quantised tensors and their scale layouts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import torch

from narrowgauge._checks import require_device, require_tensor
from narrowgauge._library import Device

Block = tuple[int, int]

WHOLE_AXIS: Final = -1
BLOCK_SIDE: Final = 128

PER_TENSOR: Final[Block] = (WHOLE_AXIS, WHOLE_AXIS)
PER_ROW: Final[Block] = (1, WHOLE_AXIS)
PER_GROUP: Final[Block] = (1, BLOCK_SIDE)
PER_BLOCK: Final[Block] = (BLOCK_SIDE, BLOCK_SIDE)


def as_block(block: Sequence[int]) -> Block:
    if not isinstance(block, (tuple, list)) or not all(isinstance(side, int) for side in block):
        raise TypeError(f"block is {block!r}; it must be a pair of ints, such as PER_BLOCK")
    if len(block) != 2 or not all(side in (1, BLOCK_SIDE, WHOLE_AXIS) for side in block):
        raise ValueError(f"block is {block}; it must have two sides, each 1, 128 or -1 (the whole axis)")
    return block[0], block[1]


def require_matrices(name: str, tensor: torch.Tensor) -> None:
    require_tensor(name, tensor)
    if tensor.dim() < 2:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must have at least two axes")


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    def blocks(length: int, side: int) -> int:
        return 1 if side == WHOLE_AXIS else (length + side - 1) // side

    return (*shape[:-2], blocks(shape[-2], block[0]), blocks(shape[-1], block[1]))


def as_scale(scale: torch.Tensor, name: str, data: torch.Tensor, block: Block) -> torch.Tensor:
    """A view of `scale` with one axis for each of `data`'s."""
    require_tensor("scale", scale)
    if scale.dtype != torch.float32:
        raise ValueError(f"scale has dtype {scale.dtype}; it must be torch.float32")
    require_device("scale", scale, name, data)
    wanted = scale_shape(data.shape, block)
    if tuple(scale.shape) == wanted:
        return scale
    if scale.dim() < len(wanted):
        if block == PER_TENSOR and scale.numel() == 1:
            return scale.expand(wanted)
        # Leaving out axes of length 1 cannot change which value belongs to which block.
        if [n for n in scale.shape if n != 1] == [n for n in wanted if n != 1]:
            return scale.view(wanted)
    raise ValueError(
        f"scale has shape {list(scale.shape)}; "
        f"{name} of shape {list(data.shape)} in blocks of {block} needs {list(wanted)}"
    )


@dataclass(frozen=True, eq=False)
class QTensor:
    """value = data * scale, where one scale covers a (rows, cols) `block` of the last two axes.

    Wraps its tensors without copying. `data` is float8_e4m3fn [..., R, C], and `scale` is float32
    [..., ceil(R / rows), ceil(C / cols)]; axes of length 1 may be left out of it.
    """

    data: torch.Tensor
    scale: torch.Tensor
    block: Block
    format: str = "e4m3"

    def __post_init__(self) -> None:
        if self.format != "e4m3":
            raise ValueError(f"format is {self.format!r}; only 'e4m3' is supported")
        require_matrices("data", self.data)
        if self.data.dtype != torch.float8_e4m3fn:
            raise ValueError(f"data has dtype {self.data.dtype}; format 'e4m3' needs torch.float8_e4m3fn")
        object.__setattr__(self, "block", as_block(self.block))
        object.__setattr__(self, "scale", as_scale(self.scale, "data", self.data, self.block))

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """data * scale, multiplied in float32 (in float64 for that dtype) and then rounded to `dtype`."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise ValueError(f"dtype is {dtype!r}; it must be a floating-point torch.dtype")
        scale = self.scale
        for axis, side in zip((-2, -1), self.block, strict=True):
            if side > 1:
                scale = scale.repeat_interleave(side, dim=axis).narrow(axis, 0, self.shape[axis])
        values = self.data.to(torch.float64 if dtype == torch.float64 else torch.float32)
        return (values * scale).to(dtype)

    def to(self, device: Device) -> QTensor:
        """The same tensor on `device`."""
        if not isinstance(device, Device):
            raise TypeError(f"device is {device!r}; it must be a device (dequantize changes the dtype)")
        return QTensor(self.data.to(device), self.scale.to(device), self.block, self.format)
