"""int4 in words of 32 bits. Each writer stores q + 8, in an order of its own.

| Storage | Weights | Zero points | A word's values, from its lowest bits |
| int4-words (compressed-tensors) | [N, K / 8] | [N / 8, groups] | 0 to 7 |
| int4-gptq, int4-gptq_v2 | [K / 8, N] | [groups, N / 8] | 0 to 7 |
| int4-awq | [K, N / 8] | [groups, N / 8] | 0, 2, 4, 6, 1, 3, 5, 7 |
"""

from __future__ import annotations

import torch
from torch import Tensor

from narrowgauge.checkpoint._scheme import Storage

PER_WORD = 8
_EIGHTS = 0x88  # flipping a nibble's top bit turns q + 8 into two's complement
_ONES = 0x11111111


def weights_shape(storage: Storage, stored: tuple[int, ...]) -> tuple[int, int]:
    """[N, K] of AWQ's or GPTQ's words."""
    rows, columns = stored
    return (columns * PER_WORD, rows) if storage == "int4-awq" else (columns, rows * PER_WORD)


def zeros_shape(storage: Storage, rows: int, groups: int) -> tuple[int, int]:
    """Of the words that hold the zero points [rows, groups]."""
    words = -(-rows // PER_WORD)
    return (words, groups) if storage == "int4-words" else (groups, words)


def as_nibbles(storage: Storage, words: Tensor) -> Tensor:
    """The data of an "int4" QTensor, [N, K / 2]. `words` may be overwritten."""
    if storage == "int4-awq":
        values = _unpacked(storage, words)
        pairs = (values[1::2] << 4 | values[::2]).T.contiguous()
    else:
        pairs = _bytes(words if storage == "int4-words" else words.T)
    return pairs.bitwise_xor_(_EIGHTS).view(torch.int8)


def as_zeros(storage: Storage, words: Tensor, rows: int) -> Tensor:
    """The zero points on the signed values, int8 [rows, groups]."""
    if storage == "int4-gptq":
        # It stores each one less 1. GPTQModel subtracts from whole words, so a 0 has borrowed from its neighbour.
        words = words + _ONES
    values = _unpacked(storage, words.T if storage == "int4-words" else words)
    return (values[:, :rows].T.view(torch.int8) - 8).contiguous()


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def _unpacked(storage: Storage, words: Tensor) -> Tensor:
    pairs = _bytes(words)
    values = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
    return values.unflatten(1, (-1, 2, 4)).mT.flatten(1) if storage == "int4-awq" else values
