"""MoE layers in MXFP4, MXFP8, NVFP4 and W4A16. vLLM's methods load them, and the weights then stay as they are."""

from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.utils import is_weights_pre_processed, move_parameter, replace_parameter

from narrowgauge._formats import MX_GROUP, NVFP4_BLOCK
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import (
    EXPERT_TENSORS,
    GLOBAL_SCALE,
    MXFP4,
    MXFP8,
    NOT_LOADED,
    NVFP4,
    W4A16,
    nvfp4_global_scales,
    pack_in_place,
    w4a16_obstacle,
    weight_only_obstacle,
)
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_parameter, unknown_setting
from narrowgauge.plugins.vllm import _known
from narrowgauge.plugins.vllm._experts import (
    NarrowgaugeWeightOnlyExperts,
    experts_class,
    install_kernel,
    is_ours,
)
from narrowgauge.plugins.vllm._obstacles import layer_obstacle
from narrowgauge.plugins.vllm._state import COMPRESSED_MOE, QUANTIZATION, model_device, policy

_GPT_OSS = "GptOssMxfp4MoEMethod"

# By the exact class: a subclass may store or run its experts in any way.
KINDS = {
    _GPT_OSS: MXFP4,
    "Mxfp4MoEMethod": MXFP4,
    "MarlinMxfp4MoEMethod": MXFP4,  # DeepSeek-V4.1's, which differs only where Marlin runs it
    "CompressedTensorsW4A8Mxfp4MoEMethod": MXFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": MXFP4,
    "ModelOptMxFp8FusedMoE": MXFP8,
    "CompressedTensorsW8A8Mxfp8MoEMethod": MXFP8,
    "ModelOptNvFp4FusedMoE": NVFP4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": NVFP4,
    "CompressedTensorsWNA16MoEMethod": W4A16,
}
_DTYPES = {MXFP4: "mxfp4", MXFP8: "mxfp8", NVFP4: "nvfp4", W4A16: "int4"}

# Padding, and some models, follow the back end that a method has chosen.
_NO_BACKEND = {
    "mxfp4_backend": Mxfp4MoeBackend.NONE,
    "mxfp8_backend": Fp8MoeBackend.OOT,
    "fp8_backend": Fp8MoeBackend.OOT,
    "nvfp4_backend": NvFp4MoeBackend.NONE,
    "use_global_sf": False,
    "wna16_backend": None,
}


def _whole_groups(width: int) -> int:
    return -(-width // MX_GROUP) * MX_GROUP


def _asks_for_fp8(method: Any, layer: Any) -> bool:
    if KINDS[type(method).__name__] != MXFP8:
        key = getattr(method, "activation_key", None)
        return key is not None and key.dtype == torch.float8_e4m3fn and not key.scale.static
    if not hasattr(layer.quant_config, "get_scheme_dict"):  # only compressed-tensors has weight-only MXFP8
        return True
    name = f"{layer.layer_name}.0.{layer.ckpt_down_proj_name}"
    inputs = layer.quant_config.get_scheme_dict(layer, name)["input_activations"]
    return inputs is not None and (inputs.type, inputs.num_bits) == ("float", 8)


def _is_weight_only(method: Any, layer: Any) -> bool:
    return KINDS[type(method).__name__] == NVFP4 or not (
        policy.fp8_activations or _asks_for_fp8(method, layer)
    )


def _nvfp4_obstacle(method: Any) -> str | None:
    group = method.group_size if hasattr(method, "group_size") else method.quant_config.group_size
    return first(
        (group != NVFP4_BLOCK[1], f"their scales cover groups of {group}"),
        (getattr(method, "csf_scales", False), "their scales are kept compressed"),
    )


def _obstacle(method: Any, layer: Any, kind: str) -> str | None:
    config, is_gpt_oss = method.moe, type(method).__name__ == _GPT_OSS
    activation = config.activation.value
    reason = first(
        (
            get_current_vllm_config().model_config.quantization_config is not None,
            "--quantization-config is set",
        ),
        (envs.VLLM_STRICT_QUANT_SCHEME, "VLLM_STRICT_QUANT_SCHEME is set"),
        (envs.VLLM_HUMMING_INPUT_QUANT_CONFIG, "VLLM_HUMMING_INPUT_QUANT_CONFIG is set"),
        # Only gpt-oss's own loader is known to interleave gate and up.
        (is_gpt_oss != (activation == "swigluoai"), f"their activation is {activation}"),
        (kind == W4A16 and config.moe_parallel_config.enable_eplb, "EPLB is enabled"),
    )
    # That loader also gives each rank whole groups.
    width = _whole_groups(config.intermediate_size_per_partition) if is_gpt_oss else None
    return (
        reason
        or (w4a16_obstacle(method.weight_quant) if kind == W4A16 else None)
        or (_nvfp4_obstacle(method) if kind == NVFP4 else None)
        or layer_obstacle(config, kind, width)
        or unknown_setting(method, _known.GROUP_METHOD)
        or (weight_only_obstacle(kind, config.in_dtype) if _is_weight_only(method, layer) else None)
    )


def _choose(original: Hook, self: Any, prefix: str, quant_config: Any, moe_config: Any) -> Any:
    method = original(self, prefix, quant_config, moe_config)
    kind = KINDS.get(type(method).__name__)
    if kind and policy.takes(
        f"{kind} MoE layers",
        model_device(),
        lambda: _obstacle(method, self, kind),
        is_weight_only=lambda: _is_weight_only(method, self),
    ):
        weight_only = _is_weight_only(method, self)
        method.experts_cls = NarrowgaugeWeightOnlyExperts if weight_only else experts_class(moe_config)
        for name in _NO_BACKEND.keys() & vars(method).keys():
            setattr(method, name, _NO_BACKEND[name])
    return method


def _round_up(
    original: Hook,
    self: Any,
    hidden_size: int,
    intermediate_size_per_partition: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if is_ours(self):
        return hidden_size, _whole_groups(intermediate_size_per_partition)
    return original(self, hidden_size, intermediate_size_per_partition, *args, **kwargs)


def _create_nvfp4(original: Hook, self: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    """vLLM reads only the gate's global scale, so a model that stores gate and up fused need load no other."""
    original(self, layer, *args, **kwargs)
    if is_ours(self):
        for name in ("w13_weight_scale_2", "w13_weight_global_scale"):
            if hasattr(layer, name):
                getattr(layer, name).data.fill_(NOT_LOADED)


def _prepare(original: Hook, self: Any, layer: Any) -> None:
    if not is_ours(self):
        original(self, layer)
        return
    kind = KINDS[type(self).__name__]
    reason = first((is_weights_pre_processed(), "their weights come in the form of another kernel"))
    known = _known.NVFP4_PARAMETERS if kind == NVFP4 else _known.GROUP_PARAMETERS
    if reason := reason or unknown_parameter(layer, known, EXPERT_TENSORS):
        raise policy.cannot_leave(f"{kind} MoE layers", reason, "linear")
    for name in ("w13_weight", "w2_weight"):
        if hasattr(layer, f"{name}_packed"):
            move_parameter(layer, f"{name}_packed", name)
        if kind == W4A16:
            replace_parameter(
                layer, name, pack_in_place(getattr(layer, name), getattr(layer, f"{name}_scale"))
            )
    if kind == NVFP4:
        for name, scale in nvfp4_global_scales(layer):
            replace_parameter(layer, name, scale)
    install_kernel(self, layer)


def _describe(original: Hook, self: Any, layer: Any) -> Any:
    if not is_ours(self):
        return original(self, layer)
    return FusedMoEQuantConfig.make(
        w1_scale=layer.w13_weight_scale,
        w2_scale=layer.w2_weight_scale,
        g1_alphas=getattr(layer, f"w13_{GLOBAL_SCALE}", None),
        g2_alphas=getattr(layer, f"w2_{GLOBAL_SCALE}", None),
        w1_bias=getattr(layer, "w13_bias", None),
        w2_bias=getattr(layer, "w2_bias", None),
        weight_dtype=_DTYPES[KINDS[type(self).__name__]],
    )


_PADDING = (f"{QUANTIZATION}.mxfp4.{_GPT_OSS}", f"{QUANTIZATION}.mxfp4.Mxfp4MoEMethod")
_NVFP4 = (
    f"{QUANTIZATION}.modelopt.ModelOptNvFp4FusedMoE",
    f"{COMPRESSED_MOE}_w4a4_nvfp4.CompressedTensorsW4A4Nvfp4MoEMethod",
)
_METHODS = (
    *_PADDING,
    *_NVFP4,
    f"{QUANTIZATION}.modelopt.ModelOptMxFp8FusedMoE",
    f"{COMPRESSED_MOE}_w4a4_mxfp4.CompressedTensorsW4A4Mxfp4MoEMethod",
    f"{COMPRESSED_MOE}_w8a8_mxfp8.CompressedTensorsW8A8Mxfp8MoEMethod",
    f"{COMPRESSED_MOE}_wna16.CompressedTensorsWNA16MoEMethod",
)

HOOKS: dict[str, Hook] = {
    "vllm.model_executor.layers.fused_moe.routed_experts.RoutedExperts._get_quant_method": _choose,
    **{f"{method}.maybe_roundup_sizes": _round_up for method in _PADDING},
    **{f"{method}.create_weights": _create_nvfp4 for method in _NVFP4},
    **{f"{method}.process_weights_after_loading": _prepare for method in _METHODS},
    **{f"{method}.get_fused_moe_quant_config": _describe for method in _METHODS},
}
