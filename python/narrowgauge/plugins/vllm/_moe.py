"""Puts narrowgauge's experts first where vLLM chooses a back end for an MoE layer."""

import contextlib
import sys
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend, pad_tp_shard_to_weight_blocks
from vllm.model_executor.utils import move_parameter, replace_parameter

from narrowgauge import PER_BLOCK, PER_ROW, PER_TENSOR
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import (
    BLOCK_FP8,
    EXPERT_TENSORS,
    INT4,
    SCALED_FP8,
    pack_in_place,
    scale_of_each_row,
    static_scale_of_each_expert,
)
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_argument, unknown_parameter
from narrowgauge.plugins.vllm import _known, _state
from narrowgauge.plugins.vllm._experts import experts_class, install_kernel, is_ours
from narrowgauge.plugins.vllm._formats import report_other_formats
from narrowgauge.plugins.vllm._obstacles import layer_obstacle
from narrowgauge.plugins.vllm._state import (
    COMPRESSED_MOE,
    QUANTIZATION,
    key_obstacle,
    model_device,
    policy,
)

_PER_CHANNEL = PER_ROW[::-1]  # vLLM's keys describe weights as [K, N]

# Where each expert's own static scales are kept. vLLM leaves the largest under the first name, for its
# dispatchers. Its load balancer moves any other parameter with the expert, but not those.
_OWN_SCALES = {"w13_input_scale": "w13_expert_input_scale", "w2_input_scale": "w2_expert_input_scale"}


def _choose_fp8(original: Hook, self: Any) -> Any:
    config, block = self.moe_config, tuple(self.weight_key.scale.group_shape)
    kind = SCALED_FP8 if block in (PER_TENSOR, PER_ROW, _PER_CHANNEL) else BLOCK_FP8

    def obstacle() -> str | None:
        reason = first(
            (kind == BLOCK_FP8 and block != PER_BLOCK, f"their scales cover blocks of {block}"),
            (self.activation_key is None, "their activations are not quantised"),
        )
        return reason or key_obstacle(self.weight_key, self.activation_key) or layer_obstacle(config, kind)

    if policy.takes(f"{kind} MoE layers", model_device(), obstacle):
        return Fp8MoeBackend.OOT, experts_class(config)
    return original(self)


def _keep_whole_blocks(original: Hook, config: Any, weight_block_size: Any, *args: Any, **kwargs: Any) -> Any:
    """Where a rank's slice cuts scale blocks, vLLM would split the blocks. It can pad the slice instead."""
    can_take = not policy.obstacle(model_device(), lambda: layer_obstacle(config, BLOCK_FP8))
    with contextlib.suppress(ValueError):  # it cannot pad this layer
        if can_take and tuple(weight_block_size) == PER_BLOCK:
            pad_tp_shard_to_weight_blocks(config, weight_block_size)
    return original(config, weight_block_size, *args, **kwargs)


def _keep_both_scales(weight: Tensor, scales: Tensor, shard_size: int, *args: Any, **kwargs: Any) -> Any:
    return weight, scale_of_each_row(scales.data, [shard_size] * 2)[..., None]


def _keep_static_scales(layer: Any) -> None:
    for name, own in _OWN_SCALES.items():
        loaded = getattr(layer, name, None)
        if loaded is not None and loaded.dim():  # otherwise nothing was loaded since vLLM merged them
            replace_parameter(layer, own, static_scale_of_each_expert(loaded.data))


def _require_known_tensors(layer: Any, kind: str) -> None:
    if reason := unknown_parameter(layer, _known.MOE_PARAMETERS, EXPERT_TENSORS):
        raise policy.cannot_leave(f"{kind} MoE layers", reason, "linear")


def _prepare_fp8(original: Hook, self: Any, layer: Any) -> None:
    """With one scale for each tensor, vLLM would round gate and up again, to the larger of their scales."""
    module: Any = sys.modules[original.__module__]
    requantise = module.process_fp8_weight_tensor_strategy_moe
    if is_ours(self):
        _require_known_tensors(layer, "FP8")
        _keep_static_scales(layer)
        module.process_fp8_weight_tensor_strategy_moe = _keep_both_scales
    try:
        original(self, layer)
    finally:
        module.process_fp8_weight_tensor_strategy_moe = requantise


def _describe_fp8(original: Hook, self: Any, layer: Any) -> Any:
    config = original(self, layer)
    if is_ours(self):
        tokens, hidden = (getattr(layer, own, None) for own in _OWN_SCALES.values())
        # The dispatchers of batched tokens quantise them, and need one scale.
        if tokens is not None and not self.moe.activation_format.is_batched:
            config._a1.scale = tokens
        if hidden is not None:
            config._a2.scale = hidden
    return config


def _choose_int4(original: Hook, config: Any, *args: Any, **kwargs: Any) -> Any:
    def obstacle() -> str | None:
        return layer_obstacle(config, INT4) or unknown_argument(
            original.__name__, kwargs, _known.KERNEL_CHOICE
        )

    if policy.takes(f"{INT4} MoE layers", model_device(), obstacle):
        return None, experts_class(config)
    return original(config, *args, **kwargs)


def _create_int4(original: Hook, self: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    original(self, layer, *args, **kwargs)
    if is_ours(self):  # vLLM would round float32 scales to the model's dtype as it loads them
        for scale in (layer.w13_weight_scale, layer.w2_weight_scale):
            scale.data = scale.data.float()


def _prepare_int4(original: Hook, self: Any, layer: Any) -> None:
    if not is_ours(self):
        original(self, layer)
        return
    _require_known_tensors(layer, INT4)
    for name in ("w13_weight", "w2_weight"):
        move_parameter(layer, f"{name}_packed", name)
        replace_parameter(layer, name, pack_in_place(getattr(layer, name), getattr(layer, f"{name}_scale")))
    install_kernel(self, layer)


def _describe_int4(original: Hook, self: Any, layer: Any) -> Any:
    if not is_ours(self):
        return original(self, layer)
    return FusedMoEQuantConfig.make(
        torch.float8_e4m3fn,
        per_act_token_quant=True,
        w1_scale=layer.w13_weight_scale,
        w2_scale=layer.w2_weight_scale,
        weight_dtype="int4",
    )


_FP8_METHODS = (
    f"{QUANTIZATION}.fp8.Fp8MoEMethod",
    f"{QUANTIZATION}.modelopt.ModelOptFp8MoEMethod",
    f"{COMPRESSED_MOE}_w8a8_fp8.CompressedTensorsW8A8Fp8MoEMethod",
)
_W4A8 = f"{COMPRESSED_MOE}_w4a8_fp8.CompressedTensorsW4A8Fp8MoEMethod"

HOOKS: dict[str, Hook] = {
    "vllm.model_executor.layers.fused_moe.oracle.fp8.Fp8MoEKernelOracle.select_oot_backend": _choose_fp8,
    f"{QUANTIZATION}.fp8.resolve_fp8_moe_weight_block_shape": _keep_whole_blocks,
    **{f"{method}.process_weights_after_loading": _prepare_fp8 for method in _FP8_METHODS},
    **{f"{method}.get_fused_moe_quant_config": _describe_fp8 for method in _FP8_METHODS},
    f"{COMPRESSED_MOE}_w4a8_fp8.select_w4a8_moe_backend": _choose_int4,
    f"{_W4A8}.create_weights": _create_int4,
    f"{_W4A8}.process_weights_after_loading": _prepare_int4,
    f"{_W4A8}.get_fused_moe_quant_config": _describe_int4,
    "vllm.model_executor.layers.fused_moe.routed_experts.RoutedExperts.__init__": report_other_formats(
        "MoE layers"
    ),
    **_state.HOOKS,
}
