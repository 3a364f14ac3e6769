"""Memory laid out so that a stray read or write shows."""

import torch

import narrowgauge as ng

POISON = 0xFF  # NaN in e4m3, bf16, fp16 and fp32, and -1 in integers
GUARD_BYTES = 4096
INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    """An integer view: it compares NaNs, and has the operators that torch lacks for float8."""
    return tensor.view(INTEGER_OF_SIZE[tensor.element_size()])


def poison(tensor):
    bits(tensor).fill_(POISON if tensor.element_size() == 1 else -1)
    return tensor


def poisoned(shape, dtype, device):
    return poison(torch.empty(shape, dtype=dtype, device=device))


def is_poison(tensor):
    return bool((bits(tensor) == (POISON if tensor.element_size() == 1 else -1)).all())


class Guarded:
    """A contiguous poisoned tensor between two runs of guard bytes."""

    def __init__(self, shape, dtype, device):
        self._buffer = poisoned(
            (torch.Size(shape).numel() * dtype.itemsize + 2 * GUARD_BYTES,), torch.uint8, device
        )
        self.tensor = self._buffer[GUARD_BYTES:-GUARD_BYTES].view(dtype).view(shape)

    def intact(self):
        return is_poison(self._buffer[:GUARD_BYTES]) and is_poison(self._buffer[-GUARD_BYTES:])


def relocated(tensor, strides, offset=0):
    """The same values at other strides. The gaps are never touched, so huge strides cost no host memory."""
    length = offset + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    view = torch.empty(length, dtype=tensor.dtype, device=tensor.device).as_strided(
        tensor.shape, strides, offset
    )
    bits(view).copy_(bits(tensor))
    return view


def framed(tensor, margin):
    """The same values as a view into poison, with `margin` elements beside each row and one on other axes."""
    margins = [1] * (tensor.dim() - 1) + [margin]
    frame = poisoned(
        [size + 2 * m for size, m in zip(tensor.shape, margins, strict=True)], tensor.dtype, tensor.device
    )
    view = frame[tuple(slice(m, m + size) for size, m in zip(tensor.shape, margins, strict=True))]
    bits(view).copy_(bits(tensor))
    return view


def padded(tensor):
    """Rows that are apart, but contiguous and 16-byte aligned: kernels address these in place."""
    return framed(tensor, 16)


def misaligned(tensor):
    return framed(tensor, 1)


def column_major(tensor):
    if tensor.dim() == 1:
        return misaligned(tensor[:, None])[:, 0]
    return misaligned(tensor.mT).mT


def laid_out(value, layout, scale_layout=column_major):
    """Applies a layout to a tensor, a QTensor or None."""
    if isinstance(value, ng.QTensor):
        return ng.QTensor(layout(value.data), scale_layout(value.scale), value.block)
    return None if value is None else layout(value)


def surroundings_are_poison(view):
    """Whether all of a view's storage, other than the view itself, is still poison."""
    storage = view.as_strided((view.untyped_storage().nbytes() // view.element_size(),), (1,), 0).clone()
    poison(storage.as_strided(view.shape, view.stride(), view.storage_offset()))
    return is_poison(storage)
