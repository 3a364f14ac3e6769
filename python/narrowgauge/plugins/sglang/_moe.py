"""Decides which MoE layers are taken over, and prepares their weights."""

from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import (
    MoeRunnerBackend,
    get_moe_a2a_backend,
    get_moe_runner_backend,
    is_sbo_enabled,
)
from sglang.srt.runtime_context import get_lora

from narrowgauge import PER_BLOCK, PER_GROUP, PER_TENSOR, quantize
from narrowgauge._bounds import HALF_DTYPES
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import (
    BLOCK_FP8,
    INT4,
    SCALED_FP8,
    activation_obstacle,
    pack_in_place,
    routing_obstacle,
    scale_of_each_row,
    width_obstacle,
)
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_parameter, unknown_setting
from narrowgauge.plugins.sglang import _deep_gemm, _experts, _known, _padding, _state
from narrowgauge.plugins.sglang._experts import stored, stored_names
from narrowgauge.plugins.sglang._formats import report_other_formats
from narrowgauge.plugins.sglang._state import (
    KIND,
    MOE_LAYER,
    QUANTIZATION,
    policy,
    quant_config,
    set_parameter,
)

_PROJECTIONS = ("w13", "w2")
_RUNNERS = ("auto", "triton", "deep_gemm", "cutlass")
_DISPATCHERS = ("none", "deepep")


def _settings_obstacle(method: Any, layer: Any) -> str | None:
    """What can be told before the layer has weights."""
    config, runner, dispatcher = layer.moe_runner_config, get_moe_runner_backend(), get_moe_a2a_backend()
    block = getattr(method, "weight_block_size", None)
    shaped = (config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit) != (None, None, None)
    on_deep_gemm = runner.is_deep_gemm() or config.runner_backend == MoeRunnerBackend.DEEP_GEMM
    reason = first(
        (block and tuple(block) != PER_BLOCK, f"their scales cover blocks of {block}"),
        (layer.params_dtype not in HALF_DTYPES, f"their dtype is {layer.params_dtype}"),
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
            dispatcher.is_deepep() and is_sbo_enabled() and on_deep_gemm,
            "single-batch overlap needs signals from their down projection",
        ),
    )
    return (
        reason
        or activation_obstacle(config.activation, config.swiglu_limit, config.is_gated and not shaped)
        or routing_obstacle(layer.num_local_experts, config.top_k or 1)
        or unknown_setting(config, _known.RUNNER_CONFIG)
        or unknown_setting(layer, _known.MOE_LAYER, FusedMoE)
        or unknown_setting(quant_config(method, layer), _known.QUANT_CONFIG)
    )


def _weights_obstacle(layer: Any, kind: str) -> str | None:
    config = layer.moe_runner_config
    weight, scale = stored(layer, "w13")
    group = config.hidden_size // scale.shape[-1] if kind == INT4 else PER_GROUP[1]
    cuts_blocks = kind == BLOCK_FP8 and config.intermediate_size_per_partition % PER_BLOCK[0]
    reason = first(
        (kind != INT4 and weight.dtype == torch.int8, "their weights are FP4"),
        (group not in (64, 128), f"their scales cover groups of {group}"),
        (scale.dtype != torch.float32, "their scales are not float32"),
        (cuts_blocks, "their gate and up each end in part of a scale block"),
    )
    return (
        reason
        or width_obstacle(kind, H=config.hidden_size, I=config.intermediate_size_per_partition)
        or unknown_parameter(layer, _known.MOE_PARAMETERS)
    )


def _create_fp8(
    original: Hook,
    self: Any,
    layer: Any,
    num_experts: int,
    hidden_size: int,
    intermediate_size_per_partition: int,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Where a rank's slice cuts scale blocks, SGLang would refuse the layer, or split the blocks."""
    width = intermediate_size_per_partition
    if (
        self.block_quant
        and not self.is_fp4_expert
        and width % PER_BLOCK[0]
        and not layer.use_presharded_weights
        and kwargs.get("weight_loader") == layer.weight_loader  # the other loader takes gate and up as one
        and not policy.obstacle(torch.empty(0).device, lambda: _settings_obstacle(self, layer))
    ):
        width = _padding.pad_to_whole_blocks(layer, width)
    original(self, layer, num_experts, hidden_size, width, *args, **kwargs)


def _settle_weights(layer: Any, kind: str) -> None:
    """SGLang calls this again after a reload, when captured graphs hold the tensors' addresses.

    So a parameter stays as its loader can write it. Where it cannot, a new one without a loader takes its
    name, as in SGLang, and a reload is then an error.
    """
    for projection in _PROJECTIONS:
        weight_name, scale_name = stored_names(layer, projection)
        weight, scale = stored(layer, projection)
        if kind == INT4:
            packed = pack_in_place(weight, scale)
            if packed.dtype != weight.dtype:
                set_parameter(layer, weight_name, packed)
        elif weight.dtype in HALF_DTYPES:  # --quantization fp8, on a checkpoint that is not quantised
            quantised = quantize(weight.data, PER_TENSOR)
            set_parameter(layer, weight_name, quantised.data)
            set_parameter(layer, scale_name, quantised.scale)
        elif kind == SCALED_FP8 and projection == "w13" and scale.dim() == 2:
            # SGLang would round gate and up again, to one scale. In [E, 2, I], the loader's write of one
            # value to [expert][part] reaches every row of that part.
            rows = scale_of_each_row(scale.data, [weight.shape[1] // 2] * 2)
            scale.data = rows.unflatten(1, (2, -1))
        static = getattr(layer, f"{projection}_input_scale", None)
        if static is not None and static.dim():
            set_parameter(layer, f"{projection}_input_scale", static.data.abs().max().float())


def _take(original: Hook, method: Any, layer: Any, kind: str) -> None:
    def obstacle() -> str | None:
        return _settings_obstacle(method, layer) or _weights_obstacle(layer, kind)

    if not policy.takes(f"{kind} MoE layers", stored(layer, "w13")[0].device, obstacle):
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


# Each method's hook for after loading, and what it calls its forward pass.
_METHODS = {
    "fp8.Fp8MoEMethod": (_prepare_fp8, "apply"),
    "w8a8_fp8.W8A8FP8MoEMethod": (_prepare_fp8, "apply"),
    "modelopt_quant.ModelOptFp8MoEMethod": (_prepare_fp8, "apply"),
    "compressed_tensors.schemes.CompressedTensorsW8A8Fp8MoE": (_prepare_fp8, "apply_weights"),
    "w4afp8.W4AFp8MoEMethod": (_prepare_int4, "apply"),
    "compressed_tensors.schemes.CompressedTensorsW4AFP8MoE": (_prepare_int4, "apply_weights"),
}

HOOKS: dict[str, Hook] = {
    **{f"{QUANTIZATION}.{name}.process_weights_after_loading": hook for name, (hook, _) in _METHODS.items()},
    **{f"{QUANTIZATION}.{name}.{apply}": _experts.apply for name, (_, apply) in _METHODS.items()},
    f"{QUANTIZATION}.fp8.Fp8MoEMethod.create_weights": _create_fp8,
    f"{MOE_LAYER}.__init__": report_other_formats("MoE layers", _METHODS),
    f"{MOE_LAYER}.run_moe_core": _experts.run_core,
    "sglang.srt.layers.moe.ep_moe.layer.DeepEPMoE.run_moe_core": _experts.run_core,
    **_padding.HOOKS,
    **_deep_gemm.GROUPED_HOOKS,
    **_state.HOOKS,
}
