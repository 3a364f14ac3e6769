"""`narrowgauge selftest`'s poison and layouts, and those that only the tests need."""

import torch

from narrowgauge.selftest.memory import *  # noqa: F403
from narrowgauge.selftest.memory import GUARD_BYTES, bits, laid_out, poison, poisoned, written


def is_poison(tensor):
    return not written(tensor).any()


class Guarded:
    """A contiguous poisoned tensor between two runs of guard bytes."""

    def __init__(self, shape, dtype, device):
        self._buffer = poisoned(
            (torch.Size(shape).numel() * dtype.itemsize + 2 * GUARD_BYTES,), torch.uint8, device
        )
        self._guards = self._buffer.as_strided((2, GUARD_BYTES), (len(self._buffer) - GUARD_BYTES, 1))
        self.tensor = self._buffer[GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape)

    def intact(self):
        return is_poison(self._guards)


def relocated(tensor, strides, offset=0):
    """The same values at other strides. The gaps are never touched, so huge strides cost no host memory."""
    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    view = torch.empty(length, dtype=tensor.dtype, device=tensor.device).as_strided(
        tensor.shape, strides, offset
    )
    bits(view).copy_(bits(tensor))
    return view


def at_an_odd_offset(tensor):
    """Contiguous, from the second element of a buffer of poison."""
    view = poisoned((tensor.numel() + 2,), tensor.dtype, tensor.device)[1:-1].view(tensor.shape)
    bits(view).copy_(bits(tensor))
    return view


def every_other(tensor):
    """With poison between neighbours on every axis."""
    frame = poisoned([2 * size for size in tensor.shape], tensor.dtype, tensor.device)
    view = frame[(slice(1, None, 2),) * tensor.dim()]
    bits(view).copy_(bits(tensor))
    return view


def sliced(value, index):
    """Indexes the leading axes of a tensor, or of a QTensor whose scales do not span them."""
    return laid_out(value, lambda data: data[index], lambda scale: scale[index])


def surroundings_are_poison(view):
    """Whether all of a view's storage, other than the view itself, is still poison."""
    storage = view.as_strided((view.untyped_storage().nbytes() // view.element_size(),), (1,), 0).clone()
    poison(storage.as_strided(view.shape, view.stride(), view.storage_offset()))
    return is_poison(storage)
