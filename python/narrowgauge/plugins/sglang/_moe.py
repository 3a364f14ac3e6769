"""MoE layers: everything between SGLang's dispatch and its combine is one call."""

from typing import Any

import torch
from sglang.srt.batch_overlap.single_batch_overlap import SboFlags
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.token_dispatcher import (
    DeepEPLLCombineInput,
    DeepEPNormalCombineInput,
    StandardCombineInput,
)
from sglang.srt.layers.moe.utils import get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.runtime_context import get_lora, get_parallel
from torch import Tensor

from narrowgauge import PER_BLOCK, PER_GROUP, PER_TENSOR, Experts, QTensor, masked_moe, moe, quantize
from narrowgauge._activation import ACTIVATIONS
from narrowgauge._bounds import HALF_DTYPES
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import (
    BLOCK_FP8,
    INT4,
    SCALED_FP8,
    as_weight,
    pack_in_place,
    routing_obstacle,
    scale_of_each_row,
    width_obstacle,
)
from narrowgauge.plugins._policy import first
from narrowgauge.plugins.sglang import _deep_gemm, _state
from narrowgauge.plugins.sglang._formats import report_other_formats
from narrowgauge.plugins.sglang._state import KIND, QUANTIZATION, options, policy

_PROJECTIONS = ("w13", "w2")
_RUNNERS = ("auto", "triton", "deep_gemm", "cutlass")
_DISPATCHERS = ("none", "deepep")


def _stored(layer: Any, projection: str) -> tuple[Any, Any]:
    """The weight and its scale, which each quantisation method names in its own way."""
    weight, scale = f"{projection}_weight", f"{projection}_weight_scale"
    return (
        getattr(layer, f"{weight}_packed" if hasattr(layer, f"{weight}_packed") else weight),
        getattr(layer, f"{scale}_inv" if hasattr(layer, f"{scale}_inv") else scale),
    )


def _obstacle(method: Any, layer: Any, kind: str) -> str | None:
    config, runner, dispatcher = layer.moe_runner_config, get_moe_runner_backend(), get_moe_a2a_backend()
    hidden, intermediate = config.hidden_size, config.intermediate_size_per_partition
    block = getattr(method, "weight_block_size", None)
    weight, scale = _stored(layer, "w13")
    group = hidden // scale.shape[-1] if kind == INT4 else PER_GROUP[1]
    shaped = (config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit) != (None, None, None)
    reason = first(
        (kind != INT4 and weight.dtype == torch.int8, "their weights are FP4"),
        (block and tuple(block) != PER_BLOCK, f"their scales cover blocks of {block}"),
        (group not in (64, 128), f"their scales cover groups of {group}"),
        (scale.dtype != torch.float32, "their scales are not float32"),
        (layer.params_dtype not in HALF_DTYPES, f"their dtype is {layer.params_dtype}"),
        (config.activation not in ACTIVATIONS, f"their activation is {config.activation}"),
        (shaped or not config.is_gated, "their activation is not act(gate) * up"),
        (layer.with_bias, "their experts have biases"),
        (config.apply_router_weight_on_input, "they apply the router's weights to the input"),
        (config.no_combine, "they do not sum their experts"),
        (config.use_tp_all_gather_activation, "they gather their hidden activations"),
        (method not in (layer.quant_method, getattr(layer, "scheme", None)), "their experts are offloaded"),
        (get_lora().enable_lora, "LoRA is enabled"),
        (runner.value not in _RUNNERS, f"--moe-runner-backend is {runner.value}"),
        (dispatcher.value not in _DISPATCHERS, f"--moe-a2a-backend is {dispatcher.value}"),
        (
            dispatcher.is_deepep() and deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0,
            "DeepEP packs their tokens' scales",
        ),
        (
            dispatcher.is_deepep() and SboFlags.enable_combine_down_gemm_two_stream_overlap(),
            "single-batch overlap needs signals from their down projection",
        ),
    )
    return (
        reason
        or width_obstacle(kind, H=hidden, I=intermediate)
        or routing_obstacle(layer.num_local_experts, config.top_k or 1)
    )


def _settle_weights(layer: Any, kind: str) -> None:
    for projection in _PROJECTIONS:
        weight, scale = _stored(layer, projection)
        if kind == INT4:
            weight.data = pack_in_place(weight, scale)
        elif weight.dtype in HALF_DTYPES:  # --quantization fp8, on a checkpoint that is not quantised
            quantised = quantize(weight.data, PER_TENSOR)
            weight.data, scale.data = quantised.data, quantised.scale
        elif projection == "w13" and scale.dim() == 2:  # SGLang would round gate and up again, to one scale
            scale.data = scale_of_each_row(scale.data, [weight.shape[1] // 2] * 2)[..., None]
        if (static := getattr(layer, f"{projection}_input_scale", None)) is not None:
            static.data = static.data.max().float()


def _take(original: Hook, method: Any, layer: Any, kind: str) -> None:
    device = _stored(layer, "w13")[0].device
    if not policy.takes(f"{kind} MoE layers", device, lambda: _obstacle(method, layer, kind)):
        original(method, layer)
        return
    _settle_weights(layer, kind)
    if kind == INT4:  # as SGLang has it
        sent = {"normal_dispatcher_output_dtype": "bf16", "low_latency_dispatcher_output_dtype": "fp8"}
        layer.dispatcher.set_quant_config(sent)
    else:
        layer.dispatcher.set_quant_config({"weight_dtype": torch.float8_e4m3fn, "use_mxfp8": False})
    setattr(layer, KIND, kind)


def _prepare_fp8(original: Hook, self: Any, layer: Any) -> None:
    _take(original, self, layer, BLOCK_FP8 if getattr(self, "weight_block_size", None) else SCALED_FP8)


def _prepare_int4(original: Hook, self: Any, layer: Any) -> None:
    _take(original, self, layer, INT4)


def _experts(layer: Any, kind: str) -> Experts:
    config = layer.moe_runner_config
    return Experts(
        as_weight(kind, *_stored(layer, "w13")),
        as_weight(kind, *_stored(layer, "w2")),
        activation=config.activation,
        limit=config.swiglu_limit if config.activation == "silu" else None,
        input_scales=(getattr(layer, "w13_input_scale", None), getattr(layer, "w2_input_scale", None)),
    )


def _run_standard(layer: Any, experts: Experts, x: Tensor, routing: Any) -> Tensor:
    factor = layer.moe_runner_config.routed_scaling_factor
    if factor is None or layer.should_fuse_routed_scaling_factor_in_topk:
        factor = 1
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        out = torch.empty_like(x)  # where the all-reduce wants it
    weights, ids = routing.topk_weights, routing.topk_ids
    return moe(x, experts, weights, ids, routed_scale=factor, out=out, options=options())


def _run(original: Hook, self: Any, dispatch_output: Any) -> Any:
    kind = getattr(self, KIND, None)
    if kind is None:
        return original(self, dispatch_output)
    experts, given = _experts(self, kind), dispatch_output
    x, scale = given.hidden_states, given.hidden_states_scale
    if given.format.is_standard():
        return StandardCombineInput(hidden_states=_run_standard(self, experts, x, given.topk_output))

    # With DeepEP, the model applies the routed scaling factor after the combine.
    tokens = x if scale is None else QTensor(x, scale, PER_GROUP)
    if given.format.is_deepep_ll():
        y = masked_moe(tokens, experts, given.masked_m, options=options(given.expected_m))
        return DeepEPLLCombineInput(y, given.topk_ids, given.topk_weights)
    y = moe(tokens, experts, given.topk_weights, given.topk_ids, options=options())
    return DeepEPNormalCombineInput(y, given.topk_ids, given.topk_weights)


_METHODS = {
    "fp8.Fp8MoEMethod": _prepare_fp8,
    "w8a8_fp8.W8A8FP8MoEMethod": _prepare_fp8,
    "modelopt_quant.ModelOptFp8MoEMethod": _prepare_fp8,
    "compressed_tensors.schemes.CompressedTensorsW8A8Fp8MoE": _prepare_fp8,
    "w4afp8.W4AFp8MoEMethod": _prepare_int4,
    "compressed_tensors.schemes.CompressedTensorsW4AFP8MoE": _prepare_int4,
}

_LAYER = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE"

HOOKS: dict[str, Hook] = {
    **{f"{QUANTIZATION}.{method}.process_weights_after_loading": hook for method, hook in _METHODS.items()},
    f"{_LAYER}.__init__": report_other_formats("MoE layers", _METHODS),
    f"{_LAYER}.run_moe_core": _run,
    "sglang.srt.layers.moe.ep_moe.layer.DeepEPMoE.run_moe_core": _run,
    **_deep_gemm.GROUPED_HOOKS,
    **_state.HOOKS,
}
