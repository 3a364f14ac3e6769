"""A Triton kernel that only reads, to find the memory bandwidth. Importing this needs Triton."""

import torch
import triton
import triton.language as tl

_CHUNK = 8192


@triton.jit
def _sum_chunks(values: tl.tensor, sums: tl.tensor, chunk: tl.constexpr) -> None:
    index = tl.program_id(0)
    tl.store(sums + index, tl.sum(tl.load(values + index * chunk + tl.arange(0, chunk))))


def read_all(values: torch.Tensor) -> torch.Tensor:
    """Reads a vector whose length is a multiple of 8192 and below 2^31."""
    sums = values.new_empty(len(values) // _CHUNK)
    _sum_chunks[(len(sums),)](values, sums, _CHUNK, num_warps=8)
    return sums
