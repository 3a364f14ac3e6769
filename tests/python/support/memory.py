"""Memory laid out so that a stray read or write shows."""

import dataclasses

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


# What a workspace may hold on entry. The last leaves what the call before it wrote.
WORKSPACE_FILLS = [
    poison,
    torch.Tensor.zero_,
    torch.Tensor.random_,
    lambda bytes_: bytes_.fill_(0x7F),
    lambda _: None,
]


def poisoned(shape, dtype, device):
    return poison(torch.empty(shape, dtype=dtype, device=device))


def poison_where(tensor, mask):
    """`mask` runs over the tensor's leading axes."""
    mask = mask.view(*mask.shape, *[1] * (tensor.dim() - mask.dim()))
    bits(tensor).masked_fill_(mask, POISON if tensor.element_size() == 1 else -1)


def poison_rows(value, rows):
    """Of a tensor or a QTensor, with the scales that no other row shares."""
    if isinstance(value, ng.QTensor):
        if value.block[0] == 1:
            poison_where(value.scale, rows)
        value = value.data
    poison_where(value, rows)


def poison_matrices(weight, unused):
    poison_where(weight.data, unused)
    poison_where(weight.scale, unused)


def written(tensor):
    return bits(tensor) != (POISON if tensor.element_size() == 1 else -1)


def is_poison(tensor):
    return not written(tensor).any()


def overwrite(tensor, source):
    """By a kernel, not a copy engine: only a kernel can overlap with the one launched after it."""
    torch.bitwise_or(bits(source), 0, out=bits(tensor))


def tensors_in(*values):
    """The tensors of each tensor, QTensor or None."""
    parts = [(v.data, v.scale) if isinstance(v, ng.QTensor) else (v,) for v in values if v is not None]
    return [tensor for part in parts for tensor in part]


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


def transposed(tensor):
    """Column-major with no gaps, as DeepEP delivers scales."""
    return bits(tensor).mT.contiguous().mT.view(tensor.dtype)


def unchanged(tensor):
    return tensor


def laid_out(value, layout, scale_layout=column_major):
    """Applies a layout to a tensor, a QTensor or None."""
    if isinstance(value, ng.QTensor):
        return dataclasses.replace(value, data=layout(value.data), scale=scale_layout(value.scale))
    return None if value is None else layout(value)


def sliced(value, index):
    """Indexes the leading axes of a tensor, or of a QTensor whose scales do not span them."""
    return laid_out(value, lambda data: data[index], lambda scale: scale[index])


def surroundings_are_poison(view):
    """Whether all of a view's storage, other than the view itself, is still poison."""
    storage = view.as_strided((view.untyped_storage().nbytes() // view.element_size(),), (1,), 0).clone()
    poison(storage.as_strided(view.shape, view.stride(), view.storage_offset()))
    return is_poison(storage)
