"""Decides which MoE layers are taken over, and prepares their weights."""

from typing import Any

import torch
from torch import Tensor

from narrowgauge import PER_BLOCK, PER_GROUP, PER_TENSOR, quantize
from narrowgauge._bounds import HALF_DTYPES
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import (
    BLOCK_FP8,
    INT4,
    SCALED_FP8,
    W4A16,
    pack_in_place,
    scale_of_each_row,
    static_scale_of_each_expert,
    width_obstacle,
)
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_parameter
from narrowgauge.plugins.sglang import _deep_gemm, _experts, _groups, _known, _padding, _state
from narrowgauge.plugins.sglang._experts import stored, stored_names
from narrowgauge.plugins.sglang._formats import report_other_formats
from narrowgauge.plugins.sglang._obstacles import settings_obstacle
from narrowgauge.plugins.sglang._state import (
    KIND,
    MOE_LAYER,
    QUANTIZATION,
    mark_experts,
    policy,
    set_parameter,
)

_PROJECTIONS = ("w13", "w2")


def _weights_obstacle(layer: Any, kind: str) -> str | None:
    config = layer.moe_runner_config
    scale = stored(layer, "w13")[1]
    group = config.hidden_size // scale.shape[-1] if kind == INT4 else PER_GROUP[1]
    cuts_blocks = kind == BLOCK_FP8 and config.intermediate_size_per_partition % PER_BLOCK[0]
    reason = first(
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
    if _groups.kind_of(self):
        kwargs |= _groups.choose_fp8(self, layer)
    elif (
        self.block_quant
        and width % PER_BLOCK[0]
        and not layer.use_presharded_weights
        and kwargs.get("weight_loader") == layer.weight_loader  # the other loader takes gate and up as one
        and not policy.obstacle(torch.empty(0).device, lambda: settings_obstacle(self, layer, BLOCK_FP8))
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
        if (static := getattr(layer, f"{projection}_input_scale", None)) is not None:
            each = static_scale_of_each_expert(static.data)
            if (static.shape, static.dtype) == (each.shape, each.dtype):
                static.data.copy_(each)
            else:
                static.data = each


def _load(
    original: Hook,
    self: Any,
    param: Tensor,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
) -> None:
    kind = getattr(self, KIND, None)
    if kind in (SCALED_FP8, INT4) and "input_scale" in weight_name:
        # In a reload, SGLang takes any other value for the gate's, and refuses a change.
        param.data[expert_id] = 1
    elif kind == W4A16 and param.dim() == 3:
        loaded_weight = _groups.w4a16_to_load(param, loaded_weight)
    original(self, param, loaded_weight, weight_name, shard_id, expert_id)


def _take(original: Hook, method: Any, layer: Any, kind: str) -> None:
    def obstacle() -> str | None:
        return settings_obstacle(method, layer, kind) or _weights_obstacle(layer, kind)

    if not policy.takes(f"{kind} MoE layers", stored(layer, "w13")[0].device, obstacle):
        original(method, layer)
        return
    _settle_weights(layer, kind)
    if kind == INT4:  # as SGLang has it
        sent = {"normal_dispatcher_output_dtype": "bf16", "low_latency_dispatcher_output_dtype": "fp8"}
        layer.dispatcher.set_quant_config(sent)
    else:
        layer.dispatcher.set_quant_config({"weight_dtype": torch.float8_e4m3fn, "use_mxfp8": False})
    mark_experts(layer, kind)


def _prepare_fp8(original: Hook, self: Any, layer: Any) -> None:
    if _groups.kind_of(self):
        _groups.prepare(original, self, layer)
        return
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
    f"{MOE_LAYER}.__init__": report_other_formats("MoE layers", [*_METHODS, *_groups.METHODS]),
    f"{MOE_LAYER}._weight_loader_impl": _load,
    f"{MOE_LAYER}.run_moe_core": _experts.run_core,
    "sglang.srt.layers.moe.ep_moe.layer.DeepEPMoE.run_moe_core": _experts.run_core,
    **_groups.HOOKS,
    **_padding.HOOKS,
    **_deep_gemm.GROUPED_HOOKS,
    **_state.HOOKS,
}
