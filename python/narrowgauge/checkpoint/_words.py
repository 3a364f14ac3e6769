"""Integers in words of 32 bits. Each writer stores int4 as q + 8, in an order of its own.

| Storage | Weights | Zero points | A word's values, from its lowest bits |
| int4-words (compressed-tensors) | [N, K / 8] | [N / 8, groups] | 0 to 7 |
| int4-gptq, int4-gptq_v2 | [K / 8, N] | [groups, N / 8] | 0 to 7 |
| int4-awq | [K, N / 8] | [groups, N / 8] | 0, 2, 4, 6, 1, 3, 5, 7 |

int8 is stored as q + 128, four to a word, and otherwise as its writer's int4.
"""

from __future__ import annotations

import torch
from torch import Tensor

from narrowgauge.checkpoint._scheme import Storage


def per_word(storage: Storage) -> int:
    return 4 if _is_int8(storage) else 8


def weights_shape(storage: Storage, stored: tuple[int, ...]) -> tuple[int, int]:
    """[N, K] of AWQ's or GPTQ's words."""
    (rows, columns), count = stored, per_word(storage)
    return (columns * count, rows) if storage == "int4-awq" else (columns, rows * count)


def zeros_shape(storage: Storage, rows: int, groups: int) -> tuple[int, int]:
    """Of the words that hold the zero points [rows, groups]."""
    words = -(-rows // per_word(storage))
    return (words, groups) if storage == "int4-words" else (groups, words)


def as_data(storage: Storage, words: Tensor) -> Tensor:
    """The data of an "int4" or "int8" QTensor. `words` may be overwritten."""
    if storage == "int4-awq":
        values = _unpacked(storage, words)
        data = (values[1::2] << 4 | values[::2]).T.contiguous()
    else:
        data = _bytes(words if storage.endswith("-words") else words.T)
    # Flipping a value's top bit turns it into two's complement.
    return data.bitwise_xor_(0x80 if _is_int8(storage) else 0x88).view(torch.int8)


def as_zeros(storage: Storage, words: Tensor, rows: int) -> Tensor:
    """The zero points on the signed values, int8 [rows, groups]."""
    if storage.endswith("-gptq"):
        # It stores each one less 1. GPTQModel subtracts from whole words, so a 0 has borrowed from its neighbour.
        words = words + (0x01010101 if _is_int8(storage) else 0x11111111)
    if _is_int8(storage):
        return (_bytes(words)[:, :rows].T ^ 0x80).view(torch.int8).contiguous()
    values = _unpacked(storage, words.T if storage == "int4-words" else words)
    return (values[:, :rows].T.view(torch.int8) - 8).contiguous()


def _is_int8(storage: Storage) -> bool:
    return storage.startswith("int8")


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def _unpacked(storage: Storage, words: Tensor) -> Tensor:
    pairs = _bytes(words)
    values = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
    return values.unflatten(1, (-1, 2, 4)).mT.flatten(1) if storage == "int4-awq" else values
