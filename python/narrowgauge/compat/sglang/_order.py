"""Whether indices are 0, 1, 2, ...: asked on the host, or in a CUDA graph by one small kernel."""

import math

import torch
from torch import Tensor
from torch.nn.functional import nll_loss

from narrowgauge.compat.sglang._routing import is_capturing

# Graphs point at these, so they are never freed.
_tables: dict[tuple[int, int, int, torch.device], Tensor] = {}


def _table(indices: Tensor, bound: int, value: int) -> Tensor:
    """-value on the diagonal, and NaN elsewhere."""
    count = len(indices)
    key = (count, bound, value, indices.device)
    if (table := _tables.get(key)) is None:
        table = indices.new_full((count, bound), math.nan, dtype=torch.float32).fill_diagonal_(-value)
        if not is_capturing(indices):  # a capture only records the kernels that fill it
            _tables[key] = table
    return table


def nan_unless_in_order(indices: Tensor, bound: int, value: int) -> Tensor:
    """A float32 scalar: `value` if indices[i] == i for all i, and otherwise NaN. Indices must be in [0, bound)."""
    # The mean of -table[i, indices[i]]. No other op of torch's both looks up and reduces in one kernel.
    return nll_loss(_table(indices, bound, value), indices.long(), ignore_index=torch.iinfo(torch.int64).min)


def read_order(indices: Tensor, bound: int, value: int) -> list[int]:
    """Waits for the indices. A graph that is captured later finds the table for `value` ready."""
    _table(indices, bound, value)
    return indices.tolist()
