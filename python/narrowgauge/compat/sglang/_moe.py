"""Whole MoE layers, FP8 and W4A8. The offsets and problem sizes, scratch space in SGLang, are not written."""

import torch
from torch import Tensor

from narrowgauge import PER_BLOCK, PER_GROUP, Experts, Options, QTensor, masked_moe, moe

_INTERLEAVED_GROUPS = 4


def cutlass_fused_experts_fp8(
    a: Tensor,
    w1_q: Tensor,
    w2_q: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    a1_strides: Tensor,
    c1_strides: Tensor,
    a2_strides: Tensor,
    c2_strides: Tensor,
    workspace: Tensor,
    a_ptrs: Tensor,
    b_ptrs: Tensor,
    out_ptrs: Tensor,
    a_scales_ptrs: Tensor,
    b_scales_ptrs: Tensor,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    use_fp8_blockscale: bool = True,
    use_mxfp8: bool = False,
    output: Tensor | None = None,
    enable_es: tuple[bool, bool] = (False, False),
    swiglu_limit: float | None = None,
) -> Tensor:
    """A SwiGLU layer. w1_q [E, H, 2I], w2_q [E, I, H] and their 128 x 128 scales are transposed views.

    `enable_es` chooses among SGLang's kernels.
    """
    if use_mxfp8 or not use_fp8_blockscale:
        raise ValueError(
            f"use_fp8_blockscale is {use_fp8_blockscale} and use_mxfp8 is {use_mxfp8}; "
            "they must be True and False"
        )
    gate_up, down = QTensor(w1_q.mT, w1_scale.mT, PER_BLOCK), QTensor(w2_q.mT, w2_scale.mT, PER_BLOCK)
    return moe(a, Experts(gate_up, down, limit=swiglu_limit), topk_weights, topk_ids, out=output)


def _int4_weight(name: str, nibbles: Tensor, interleaved: Tensor) -> QTensor:
    """SGLang keeps the scale of (row n, group g) at (g // p, n p + g % p); p is 4 if it divides the groups."""
    experts, rows, half_columns = nibbles.shape
    groups = 2 * half_columns // PER_GROUP[1]
    run = 1 if groups % _INTERLEAVED_GROUPS else _INTERLEAVED_GROUPS
    wanted = (experts, groups // run, rows * run)
    if interleaved.shape != wanted:
        raise ValueError(
            f"{name} has shape {list(interleaved.shape)}; interleaved, it must be {list(wanted)}"
        )
    scale = interleaved.new_empty((experts, rows, groups), dtype=torch.float32)
    scale.unflatten(2, (-1, run)).copy_(interleaved.unflatten(2, (rows, run)).transpose(1, 2))
    return QTensor(nibbles, scale, PER_GROUP, "int4")


def _int4_experts(
    w1_q: Tensor, w2_q: Tensor, w1_scale: Tensor, w2_scale: Tensor, *static_scales: Tensor | None
) -> Experts:
    tokens, hidden = (None if scale is None else scale.float() for scale in static_scales)
    gate_up, down = _int4_weight("w1_scale", w1_q, w1_scale), _int4_weight("w2_scale", w2_q, w2_scale)
    return Experts(gate_up, down, input_scales=(tokens, hidden))


def cutlass_w4a8_moe(
    a: Tensor,
    w1_q: Tensor,
    w2_q: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    a_strides1: Tensor,
    b_strides1: Tensor,
    c_strides1: Tensor,
    a_strides2: Tensor,
    b_strides2: Tensor,
    c_strides2: Tensor,
    s_strides13: Tensor,
    s_strides2: Tensor,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    apply_router_weight_on_input: bool = False,
    routed_scaling_factor: float = 1.0,
) -> Tensor:
    """A SwiGLU layer on nibbles w1_q [E, 2I, H / 2] and w2_q [E, H, I / 2], with interleaved scales.

    Without a1_scale or a2_scale, each token has its own dynamic scales. With
    `apply_router_weight_on_input`, the router's weights multiply the tokens, and not the experts' outputs.
    """
    if apply_router_weight_on_input:
        for name, tensor in (("topk_ids", topk_ids), ("topk_weights", topk_weights)):
            if tensor.shape != (len(a), 1):
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)}; apply_router_weight_on_input needs {[len(a), 1]}"
                )
        a, topk_weights = (a * topk_weights).to(a.dtype), torch.ones_like(topk_weights)
    experts = _int4_experts(w1_q, w2_q, w1_scale, w2_scale, a1_scale, a2_scale)
    return moe(a, experts, topk_weights, topk_ids, routed_scale=routed_scaling_factor)


def cutlass_w4a8_moe_deepep_normal(
    a: Tensor,
    w1_q: Tensor,
    w2_q: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_weights: Tensor,
    topk_ids_: Tensor,
    a_strides1: Tensor,
    b_strides1: Tensor,
    c_strides1: Tensor,
    a_strides2: Tensor,
    b_strides2: Tensor,
    c_strides2: Tensor,
    s_strides13: Tensor,
    s_strides2: Tensor,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
) -> Tensor:
    """The weighted sum over this rank's experts, for what DeepEP's normal mode delivers."""
    return moe(a, _int4_experts(w1_q, w2_q, w1_scale, w2_scale, a1_scale, a2_scale), topk_weights, topk_ids_)


def cutlass_w4a8_moe_deepep_ll(
    a_states: Tensor,
    a_scales: Tensor,
    w1_q: Tensor,
    w2_q: Tensor,
    w1_scale: Tensor,
    w2_scale: Tensor,
    topk_ids_: Tensor,
    masked_m: Tensor,
    a_strides1: Tensor,
    b_strides1: Tensor,
    c_strides1: Tensor,
    a_strides2: Tensor,
    b_strides2: Tensor,
    c_strides2: Tensor,
    s_strides13: Tensor,
    s_strides2: Tensor,
    expert_offsets: Tensor,
    problem_sizes1: Tensor,
    problem_sizes2: Tensor,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    expected_m: int | None = None,
) -> Tensor:
    """Each expert's unweighted output [E, C, H], for what DeepEP's low-latency mode delivers.

    The FP8 tokens are used as they came. SGLang rounds them a second time, to a1_scale.
    """
    experts = _int4_experts(w1_q, w2_q, w1_scale, w2_scale, None, a2_scale)
    tokens = QTensor(a_states, a_scales, PER_GROUP)
    return masked_moe(tokens, experts, masked_m, options=Options(expected_rows=expected_m or None))
