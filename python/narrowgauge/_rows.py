"""Moving rows between token order and expert (or rank) order: sort, scatter, and gather-and-sum.

A pair is one entry (token, slot) of a [T, k] tensor of ids. Each function writes into the caller's tensors,
which may have any strides; none synchronises with the host. Index tensors are int32 or int64.
"""

from typing import Literal

from torch import Tensor

from narrowgauge._calls import write
from narrowgauge._fakes import register
from narrowgauge._library import ops

_REPEATS = {"separate": 0, "shared": 1, "dropped": 2}  # ng_repeats
_sort_pairs = ops.sort_pairs.default
_scatter_rows = ops.scatter_rows.default
_gather_rows = ops.gather_rows.default

for _name in ("sort_pairs", "scatter_rows", "gather_rows"):
    register(_name, lambda *_: None)


def sort_pairs(
    ids: Tensor,
    buckets: int,
    rows: Tensor,
    *,
    bucket_map: Tensor | None = None,
    capacities: Tensor | None = None,
    repeats: Literal["separate", "shared", "dropped"] = "separate",
    counts: Tensor | None = None,
    offsets: Tensor | None = None,
    row_tokens: Tensor | None = None,
    row_buckets: Tensor | None = None,
    gate_up_sizes: Tensor | None = None,
    down_sizes: Tensor | None = None,
    hidden: int = 0,
    intermediate: int = 0,
) -> None:
    """Gives each pair a row: bucket after bucket, and inside a bucket in order of token, then slot.

    Args:
        ids: [T, k], k at most 32. An id that names no bucket gets no row.
        buckets: B, at most 1024.
        rows: out, [T, k]: each pair's row, or -1.
        bucket_map: the bucket of each id, or -1. Without it, an id is its bucket.
        capacities: [B], the rows set aside for each bucket; pairs that do not fit get no row. Without it,
            the buckets follow each other with no padding.
        repeats: what a token's later slots get in a bucket that an earlier one chose: a "separate" row, the
            earlier slot's ("shared"), or none ("dropped").
        counts: out, [B]: the rows in use in each bucket.
        offsets: out, [B + 1]: where each bucket starts, and where the last one ends.
        row_tokens: out, of any length: each row's token; -1 for padding and past the last bucket.
        row_buckets: out, of any length: each row's bucket; -1 likewise.
        gate_up_sizes: out, [B, 3]: (count, 2 * intermediate, hidden), the M, N and K of an expert's first GEMM.
        down_sizes: out, [B, 3]: (count, hidden, intermediate), those of its second.
    """
    outputs = (rows, counts, offsets, row_tokens, row_buckets, gate_up_sizes, down_sizes)
    arguments = (ids, buckets, bucket_map, capacities, _REPEATS[repeats], *outputs, hidden, intermediate)
    write(_sort_pairs, arguments, *outputs)


def scatter_rows(
    x: Tensor, rows: Tensor, out: Tensor, *, scales: Tensor | None = None, out_scales: Tensor | None = None
) -> None:
    """out[rows[t, j]] = x[t], and the same for the scales. Bits are copied; other rows are not written.

    Args:
        x: [T, H], float8_e4m3fn, bfloat16, float16 or float32.
        rows: [T, k]. A row that `out` does not have, such as -1, is skipped. No two tokens may name one row.
        out: [N, H] in x's dtype; or [G, C, H], whose row r is out[r // C, r % C].
        scales: [T, S], float32 or int32: x's scales, or any other few words that travel with a row.
        out_scales: [N, S] or [G, C, S], in the dtype of `scales`.
    """
    write(_scatter_rows, (x, rows, scales, out, out_scales), out, out_scales)


def gather_rows(
    x: Tensor, rows: Tensor, out: Tensor, *, weights: Tensor | None = None, ids: Tensor | None = None
) -> None:
    """out[t] = sum over j of weights[t, j] * x[rows[t, j]], in float32 and in order of j.

    Args:
        x: [N, H], bfloat16, float16 or float32.
        rows: [T, k]. A row that `x` does not have, such as -1, adds nothing, whatever its weight.
        out: [T, H], bfloat16, float16 or float32. A token with no rows gets zeros.
        weights: [T, k], float32, bfloat16 or float16. Without them, rows are only added.
        ids: [T, k]. Where one is negative, the slot adds nothing, whatever `rows` holds.
    """
    write(_gather_rows, (x, rows, weights, ids, out), out)
