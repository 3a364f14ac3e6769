"""The call of an MoE layer that was taken over: everything between SGLang's dispatch and its combine."""

from typing import Any

import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.token_dispatcher import (
    DeepEPLLCombineInput,
    DeepEPNormalCombineInput,
    StandardCombineInput,
)
from sglang.srt.layers.moe.topk import TopKOutputFormat
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from narrowgauge import PER_GROUP, Experts, QTensor, masked_moe, moe
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import BLOCK_FP8, GLOBAL_SCALE, as_weight
from narrowgauge.plugins._settings import unknown_setting
from narrowgauge.plugins.sglang import _known
from narrowgauge.plugins.sglang._activations import activation_settings
from narrowgauge.plugins.sglang._state import KIND, WEIGHT_ONLY, options, policy


def stored_names(layer: Any, projection: str) -> tuple[str, str]:
    """Of the weight and its scale, which each quantisation method names in its own way."""
    weight, scale = f"{projection}_weight", f"{projection}_weight_scale"
    return (
        f"{weight}_packed" if hasattr(layer, f"{weight}_packed") else weight,
        f"{scale}_inv" if hasattr(layer, f"{scale}_inv") else scale,
    )


def stored(layer: Any, projection: str) -> tuple[Any, Any]:
    weight, scale = stored_names(layer, projection)
    return getattr(layer, weight), getattr(layer, scale)


def as_experts(layer: Any, part: slice | None = None) -> Experts:
    """All of the layer's experts, or `part` of them."""

    def tensors(*names: str) -> Any:
        found = (getattr(layer, name, None) for name in names)
        return tuple(tensor if tensor is None or part is None else tensor[part] for tensor in found)

    kind, weight_only = getattr(layer, KIND), getattr(layer, WEIGHT_ONLY, False)
    return Experts(
        as_weight(kind, *tensors(*stored_names(layer, "w13"), f"w13_{GLOBAL_SCALE}")),
        as_weight(kind, *tensors(*stored_names(layer, "w2"), f"w2_{GLOBAL_SCALE}")),
        # NVFP4 checkpoints have static scales, for FP4 activations.
        input_scales=(None, None) if weight_only else tensors("w13_input_scale", "w2_input_scale"),
        biases=tensors("w13_weight_bias", "w2_weight_bias") if layer.with_bias else (None, None),
        quantize_inputs=not weight_only,
        **activation_settings(layer.moe_runner_config),
    )


def _is_fp8_in_groups(tokens: Any) -> bool:
    if type(tokens) is not tuple or len(tokens) != 2:
        return False
    data, scale = tokens
    dtypes_fit = (data.dtype, scale.dtype) == (torch.float8_e4m3fn, torch.float32)
    return dtypes_fit and scale.shape[-1] * PER_GROUP[1] == data.shape[-1]


def _call_obstacle(given: Any) -> str | None:
    if given.format.is_deepep_ll() or given.format.is_deepep_normal():
        return unknown_setting(given, _known.DEEPEP_DISPATCH)
    if not given.format.is_standard():
        return f"their tokens come as {type(given).__name__}"
    if given.topk_output.format != TopKOutputFormat.STANDARD:
        return f"their routing comes as {type(given.topk_output).__name__}"
    if given.hidden_states_pre_quant is not None and not _is_fp8_in_groups(given.hidden_states_pre_quant):
        return "their hidden_states_pre_quant is not FP8 with a float32 scale for each 128 values"
    return unknown_setting(given, _known.STANDARD_DISPATCH) or unknown_setting(
        given.topk_output, _known.TOP_K_OUTPUT
    )


def _takes_call(layer: Any, given: Any) -> bool:
    kind = getattr(layer, KIND, None)
    if kind is None:
        return False
    if reason := _call_obstacle(given):
        # Only these weights are still as SGLang's own kernels would have them.
        if kind != BLOCK_FP8 or deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0:
            raise policy.cannot_leave(f"{kind} MoE layers", reason, "linear")
        policy.leave(f"some calls of {kind} MoE layers", reason)
    return not reason


def empty_result(x: Tensor) -> Tensor:
    """Where the all-reduce wants it."""
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        return torch.empty_like(x)


def _run_standard(layer: Any, experts: Experts, given: Any) -> Tensor:
    x, routing = given.hidden_states, given.topk_output
    factor = layer.moe_runner_config.routed_scaling_factor
    if factor is None or layer.should_fuse_routed_scaling_factor_in_topk:
        factor = 1
    out = empty_result(x)
    weights, ids = routing.topk_weights, routing.topk_ids
    if given.hidden_states_pre_quant is None:
        return moe(x, experts, weights, ids, routed_scale=factor, out=out, options=options(experts))

    # x may be uninitialised: it gives only the shape and dtype. The quantised rows may be padded.
    data, scale = given.hidden_states_pre_quant
    tokens = QTensor(data[: len(x)], scale[: len(x)], PER_GROUP)
    if not experts.quantize_inputs:
        x = tokens.dequantize(x.dtype)
        return moe(x, experts, weights, ids, routed_scale=factor, out=out, options=options(experts))
    direct = out if out.dtype == torch.bfloat16 else None
    y = moe(tokens, experts, weights, ids, routed_scale=factor, out=direct, options=options(experts))
    return out.copy_(y) if direct is None else out


def _run(layer: Any, given: Any) -> Any:
    experts = as_experts(layer)
    if given.format.is_standard():
        return StandardCombineInput(hidden_states=_run_standard(layer, experts, given))

    # With DeepEP, the model applies the routed scaling factor after the combine.
    x, scale = given.hidden_states, given.hidden_states_scale
    tokens = x if scale is None else QTensor(x, scale, PER_GROUP)
    if given.format.is_deepep_ll():
        y = masked_moe(tokens, experts, given.masked_m, options=options(experts, given.expected_m))
        return DeepEPLLCombineInput(y, given.topk_ids, given.topk_weights)
    y = moe(tokens, experts, given.topk_weights, given.topk_ids, options=options(experts))
    return DeepEPNormalCombineInput(y, given.topk_ids, given.topk_weights)


def run_core(original: Hook, self: Any, dispatch_output: Any) -> Any:
    if _takes_call(self, dispatch_output):
        return _run(self, dispatch_output)
    return original(self, dispatch_output)


def apply(original: Hook, self: Any, layer: Any, dispatch_output: Any) -> Any:
    """Some models call the quantisation method themselves."""
    if _takes_call(layer, dispatch_output):
        return _run(layer, dispatch_output)
    return original(self, layer, dispatch_output)
