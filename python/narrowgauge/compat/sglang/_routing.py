"""Sorting (token, expert) pairs, and moving rows between token order and expert order."""

import torch
from torch import Tensor

from narrowgauge._rows import gather_rows, scatter_rows, sort_pairs

_SCALE_BLOCK_ROWS = 128


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def prepare_moe_input(
    topk_ids: Tensor,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    input_permutation: Tensor,
    output_permutation: Tensor,
    num_experts: int,
    n: int,
    k: int,
    blockscale_offsets: Tensor | None = None,
) -> None:
    """Sorts the pairs by expert: input_permutation[row] = token, and output_permutation[pair] = row.

    A pair whose id names no expert gets -1, and so do the rows that are left over.
    """
    sort_pairs(
        topk_ids,
        num_experts,
        output_permutation.view(topk_ids.shape),
        offsets=expert_offsets,
        row_tokens=input_permutation,
        gate_up_sizes=problem_sizes1,
        down_sizes=problem_sizes2,
        hidden=k,
        intermediate=n,
    )
    if blockscale_offsets is not None:
        counts = problem_sizes1[:, 0]
        padded = counts + -counts % _SCALE_BLOCK_ROWS
        blockscale_offsets[:1].zero_()
        blockscale_offsets[1:].copy_(padded.cumsum(0))


def deepep_run_moe_deep_preprocess(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The sorted ids without the -1s, each pair's row (negative for a -1), and where each expert starts.

    The length of the first result waits for the device. In a CUDA graph, where nothing can, it keeps an
    entry for every pair, and ends in -1s.
    """
    pairs = topk_ids.numel()
    sorted_ids = topk_ids.new_empty(pairs)
    rows = topk_ids.new_empty(pairs, dtype=torch.int64)
    offsets = topk_ids.new_empty(num_experts + 1, dtype=torch.int64)
    sort_pairs(topk_ids, num_experts, rows.view(topk_ids.shape), offsets=offsets, row_buckets=sorted_ids)
    if is_capturing(topk_ids) or (live := int(offsets[-1])) == pairs:
        return sorted_ids, rows, offsets
    rows.masked_scatter_(rows < 0, torch.arange(live - pairs, 0, device=rows.device))
    return sorted_ids[:live], rows, offsets


def ep_scatter(
    recv_x: Tensor,
    recv_x_scale: Tensor | None,
    recv_topk: Tensor,
    num_recv_tokens_per_expert: Tensor,
    num_valid_tokens_per_expert: Tensor,
    expert_start_loc: Tensor,
    output_tensor: Tensor,
    output_tensor_scale: Tensor | None,
    m_indices: Tensor,
    output_index: Tensor,
    scale_ue8m0: bool = False,
    quant_block_size: int = 128,
    expert_alignment: int = 128,
    expert_start: int = 0,
) -> None:
    """Copies each token to a row of each of its experts, which own num_recv_tokens_per_expert rows each.

    m_indices gets each row's expert, output_index each pair's row (both -1 where there is none), and
    expert_start_loc the end of each expert's live rows. Scales are copied in whatever format they have, and
    live rows are counted here, so the arguments that describe those are not needed.
    """
    experts = len(num_recv_tokens_per_expert)
    starts = expert_start_loc.new_empty(experts + 1)
    sort_pairs(
        recv_topk - expert_start if expert_start else recv_topk,
        experts,
        output_index,
        capacities=num_recv_tokens_per_expert,
        counts=expert_start_loc,
        offsets=starts,
        row_buckets=m_indices,
    )
    if recv_x_scale is None or recv_x.dtype == torch.bfloat16:
        recv_x_scale = output_tensor_scale = None
    scatter_rows(recv_x, output_index, output_tensor, scales=recv_x_scale, out_scales=output_tensor_scale)
    expert_start_loc.add_(starts[:-1])


def ep_gather(
    input_tensor: Tensor,
    recv_topk_ids: Tensor,
    recv_topk_weight: Tensor,
    input_index: Tensor,
    output_tensor: Tensor,
    routed_scaling_factor: float | None = 1.0,
) -> None:
    """output_tensor[t] = factor * sum over j of weight[t, j] * input_tensor[input_index[t, j]]

    A slot whose id is negative adds nothing.
    """
    if routed_scaling_factor is not None and routed_scaling_factor != 1:
        recv_topk_weight = recv_topk_weight.float() * routed_scaling_factor
    gather_rows(input_tensor, input_index, output_tensor, weights=recv_topk_weight, ids=recv_topk_ids)
