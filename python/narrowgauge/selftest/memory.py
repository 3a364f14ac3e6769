"""Memory laid out so that a stray read or write shows."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

import narrowgauge as ng
from narrowgauge._qtensor import tensors_of

POISON = 0xFF  # NaN in e4m3, bf16, fp16 and fp32, and -1 in integers
GUARD_BYTES = 4096
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Layout = Callable[[Tensor], Tensor]
_Value = TypeVar("_Value", bound=Tensor | ng.QTensor | None)


def bits(tensor: Tensor) -> Tensor:
    """An integer view: it compares NaNs, and has the operators that torch lacks for float8."""
    return tensor.view(INTEGER_OF_SIZE[tensor.element_size()])


def poison(tensor: Tensor) -> Tensor:
    bits(tensor).fill_(POISON if tensor.element_size() == 1 else -1)
    return tensor


def poisoned(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return poison(torch.empty(shape, dtype=dtype, device=device))


def poison_where(tensor: Tensor, mask: Tensor) -> None:
    """`mask` runs over the tensor's leading axes."""
    mask = mask.view(*mask.shape, *[1] * (tensor.dim() - mask.dim()))
    bits(tensor).masked_fill_(mask, POISON if tensor.element_size() == 1 else -1)


def poison_rows(value: Tensor | ng.QTensor, rows: Tensor) -> None:
    """Of a tensor or a QTensor, with the scales that no other row shares."""
    if isinstance(value, ng.QTensor):
        if value.block[0] == 1:
            poison_where(value.scale, rows)
        value = value.data
    poison_where(value, rows)


def poison_matrices(weight: ng.QTensor, unused: Tensor) -> None:
    for tensor in tensors_in(weight):
        poison_where(tensor, unused)


def written(tensor: Tensor) -> Tensor:
    return bits(tensor) != (POISON if tensor.element_size() == 1 else -1)


def overwrite(tensor: Tensor, source: Tensor) -> None:
    """By a kernel, not a copy engine: only a kernel can overlap with the one launched after it."""
    torch.bitwise_or(bits(source), 0, out=bits(tensor))


def tensors_in(*values: Tensor | ng.QTensor | None) -> list[Tensor]:
    """The tensors of each tensor, QTensor or None."""
    parts = [tensors_of(v).values() if isinstance(v, ng.QTensor) else (v,) for v in values if v is not None]
    return [tensor for part in parts for tensor in part]


def poison_the_next_workspace(size: int, device: torch.device) -> None:
    """The allocator hands this block straight back as the workspace.

    Otherwise the previous plan's correct intermediate results would still be there, and would hide a read that
    comes too early.
    """
    poisoned((size,), torch.uint8, device)


class Slots:
    """`count` poisoned tensors of one shape, each between guard bytes, with `gap` elements before every row."""

    def __init__(
        self, count: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device, gap: int = 0
    ) -> None:
        guard = GUARD_BYTES // dtype.itemsize
        widened = (*shape[:-1], gap + shape[-1])
        self._length, self._guard, self._gap, self._widened = math.prod(widened), guard, gap, widened
        # A whole number of guards for each, so that all are aligned alike.
        self.memory = poisoned((count, guard * (2 + math.ceil(self._length / guard))), dtype, device)
        self.tensors = self._tensors_in(self.memory)

    def strays(self) -> Tensor:
        """For each tensor, which of the elements around it were written."""
        flags = written(self.memory)
        self._tensors_in(flags).fill_(False)
        return flags

    def _tensors_in(self, memory: Tensor) -> Tensor:
        return memory.narrow(1, self._guard, self._length).view(len(memory), *self._widened)[..., self._gap :]


def framed(tensor: Tensor, margin: int) -> Tensor:
    """The same values as a view into poison, with `margin` elements beside each row and one on other axes."""
    margins = [1] * (tensor.dim() - 1) + [margin]
    frame = poisoned(
        [size + 2 * m for size, m in zip(tensor.shape, margins, strict=True)], tensor.dtype, tensor.device
    )
    view = frame[tuple(slice(m, m + size) for size, m in zip(tensor.shape, margins, strict=True))]
    bits(view).copy_(bits(tensor))
    return view


def padded(tensor: Tensor) -> Tensor:
    """Rows that are apart, but contiguous and 16-byte aligned: kernels address these in place."""
    return framed(tensor, 16)


def misaligned(tensor: Tensor) -> Tensor:
    return framed(tensor, 1)


def column_major(tensor: Tensor) -> Tensor:
    if tensor.dim() == 1:
        return misaligned(tensor[:, None])[:, 0]
    return misaligned(tensor.mT).mT


def transposed(tensor: Tensor) -> Tensor:
    """Column-major with no gaps, as DeepEP delivers scales."""
    return bits(tensor).mT.contiguous().mT.view(tensor.dtype)


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


def laid_out(value: _Value, layout: Layout, scale_layout: Layout = column_major) -> _Value:
    """Applies a layout to a tensor, a QTensor or None."""
    if isinstance(value, ng.QTensor):
        parts = tensors_of(value).items()
        moved: dict[str, Any] = {
            name: (layout if name == "data" else scale_layout)(part) for name, part in parts
        }
        return cast(_Value, dataclasses.replace(value, **moved))
    return cast(_Value, layout(value) if isinstance(value, Tensor) else None)
