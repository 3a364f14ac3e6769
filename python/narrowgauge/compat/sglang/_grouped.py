"""Grouped GEMMs over unpadded rows that are sorted by expert."""

from collections.abc import Sequence

import torch
from torch import Tensor

from narrowgauge import PER_BLOCK, PER_GROUP, PER_TENSOR, QTensor, grouped_gemm, quantize
from narrowgauge.compat.sglang._order import nan_unless_in_order, read_order
from narrowgauge.compat.sglang._routing import is_capturing


def fp8_blockwise_scaled_grouped_mm(
    output: Tensor,
    a_ptrs: Tensor,
    b_ptrs: Tensor,
    out_ptrs: Tensor,
    a_scales_ptrs: Tensor,
    b_scales_ptrs: Tensor,
    a: Tensor,
    b: Tensor,
    scales_a: Tensor,
    scales_b: Tensor,
    stride_a: Tensor,
    stride_b: Tensor,
    stride_c: Tensor,
    layout_sfa: Tensor,
    layout_sfb: Tensor,
    problem_sizes: Tensor,
    expert_offsets: Tensor,
    workspace: Tensor,
) -> None:
    """output = a [M, K] @ b [E, K, N], where expert e's rows start at expert_offsets[e].

    They end where the next expert's start; the last expert has problem_sizes[-1, 0] of them.
    """
    starts = expert_offsets[: len(b)]
    offsets = torch.cat((starts, starts[-1:] + problem_sizes[-1:, 0]))
    rows, weights = QTensor(a, scales_a, PER_GROUP), QTensor(b.mT, scales_b.mT, PER_BLOCK)
    grouped_gemm(rows, weights, offsets, out=output)


def _choose_weights(
    weights: QTensor, indices: Tensor | None, count: int, neutral: int
) -> tuple[QTensor, Tensor | None]:
    """The weights of each segment, and a guard if they were only assumed to be in order: `neutral`, or NaN."""
    data, scale, guard = weights.data[:count], weights.scale[:count], None
    if indices is not None:
        if indices.dim() != 1 or len(indices) < count:
            raise ValueError(
                f"weight_indices has shape {list(indices.shape)}; it must be [batch_size] = [{count}]"
            )
        indices, experts = indices[:count], len(weights.data)
        if is_capturing(indices):
            guard = nan_unless_in_order(indices, experts, neutral)
        elif (order := read_order(indices, experts, neutral)) != list(range(count)):
            if strays := [index for index in order if not 0 <= index < experts]:
                raise ValueError(f"weight_indices has {strays[0]}; each must be 0 to {experts - 1}")
            data, scale = weights.data.view(torch.uint8)[indices].view(data.dtype), weights.scale[indices]
    return QTensor(data, scale, weights.block), guard


def grouped_gemm_triton(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    batch_size: int,
    weight_column_major: bool,
    seg_indptr: Tensor | None = None,
    weight_indices: Tensor | None = None,
    use_fp8_w8a8: bool = False,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    block_shape: Sequence[int] | None = None,
) -> Tensor:
    """c = a @ b[weight_indices[s]].T for the rows of segment s, which start at seg_indptr[s]. Returns c.

    With `block_shape`, a is quantised here. Without it, a is FP8 and each expert has a scale_a and a scale_b.
    SGLang's own weight_indices are 0, 1, 2, ...; any others cost a copy of the weights. A CUDA graph
    cannot choose to make that copy, and gives NaN for them.
    """
    if not weight_column_major:
        raise ValueError("weight_column_major is False; it must be True")
    if b.dtype != torch.float8_e4m3fn or not (use_fp8_w8a8 or block_shape):
        raise ValueError(f"b has dtype {b.dtype} and use_fp8_w8a8 is {use_fp8_w8a8}; only FP8 is supported")
    if seg_indptr is None or scale_b is None:
        raise ValueError(f"{'seg_indptr' if seg_indptr is None else 'scale_b'} is None; it must be a tensor")
    offsets = seg_indptr[: batch_size + 1]

    # The GEMM itself applies the guard, as a's scale or as a bias, so that costs no further kernel.
    if block_shape is None:
        if scale_a is None:
            raise ValueError("scale_a is None; without block_shape it must be a tensor")
        stack = QTensor(b, scale_a.flatten() * scale_b.flatten(), PER_TENSOR)
        weights, guard = _choose_weights(stack, weight_indices, batch_size, neutral=1)
        rows = QTensor(a, scale_a.new_ones(()) if guard is None else guard, PER_TENSOR)
        return grouped_gemm(rows, weights, offsets, out=c)
    if tuple(block_shape) != PER_BLOCK:
        raise ValueError(f"block_shape is {block_shape}; it must be [128, 128] or None")
    if scale_a is not None:
        raise ValueError("scale_a is a tensor; with block_shape it must be None, because a is quantised here")
    weights, guard = _choose_weights(QTensor(b, scale_b, PER_BLOCK), weight_indices, batch_size, neutral=0)
    bias = None if guard is None else guard.expand(b.shape[1])
    return grouped_gemm(quantize(a, PER_GROUP), weights, offsets, bias=bias, out=c)
