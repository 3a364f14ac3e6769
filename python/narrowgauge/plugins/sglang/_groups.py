"""MoE layers in MXFP4, MXFP8, NVFP4 and W4A16, whose weights stay as the checkpoint has them.

SGLang lays out all but NVFP4 for its own kernel as it creates them, so they are decided on before that.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe import utils as moe_settings
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from narrowgauge._formats import MX_GROUP, NVFP4_BLOCK
from narrowgauge.plugins._hooks import Hook, if_present
from narrowgauge.plugins._layers import (
    EXPERT_TENSORS,
    FLIP_SIGNS,
    GROUP_KINDS,
    MXFP4,
    MXFP8,
    NVFP4,
    W4A16,
    nvfp4_global_scales,
    w4a16_obstacle,
    weight_only_obstacle,
    width_obstacle,
)
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_parameter
from narrowgauge.plugins.sglang import _experts, _known
from narrowgauge.plugins.sglang._activations import is_interleaved
from narrowgauge.plugins.sglang._obstacles import settings_obstacle
from narrowgauge.plugins.sglang._state import (
    KIND,
    QUANTIZATION,
    WEIGHT_ONLY,
    mark_experts,
    policy,
    set_parameter,
)

_FP8 = "fp8.Fp8MoEMethod"
_MXFP4 = "mxfp4.Mxfp4MoEMethod"
_INT4 = "compressed_tensors.schemes.CompressedTensorsWNA16MoE"
# With what each calls its forward pass.
_NVFP4 = {
    "modelopt_quant.ModelOptNvFp4FusedMoEMethod": "apply",
    "compressed_tensors.schemes.CompressedTensorsW4A16Nvfp4MoE": "apply_weights",
}
# These hold an Fp8MoEMethod, and give its FP4 experts to a runner of this name.
_WRAPPERS = {
    "mxfp4_marlin_moe.Mxfp4MarlinMoEMethod": "marlin",
    "mxfp4_flashinfer_cutlass_moe.Mxfp4FlashinferCutlassMoEMethod": "flashinfer_mxfp4",
}
METHODS = (_MXFP4, _INT4, *_NVFP4, *_WRAPPERS)

_CLASSES = {method.rpartition(".")[2] for method in (_FP8, *METHODS)}
_WEIGHTS = "narrowgauge_weights"  # the attribute of a W4A16 method that keeps its QuantizationArgs
_E8M0_SCALES = {"fp4_scale_dtype": torch.float8_e8m0fnu}


def kind_of(fp8_method: Any) -> str | None:
    if getattr(fp8_method, "is_fp4_expert", False):
        return MXFP4
    return MXFP8 if getattr(fp8_method, "use_mxfp8", False) else None


def _if_not_named(runner: str) -> str | None:
    """SGLang picks a runner for some models itself. 0.5.23 does not tell that from the user's choice."""
    is_named = getattr(moe_settings, "is_moe_runner_backend_explicit", lambda backend: True)
    return None if is_named(moe_settings.get_moe_runner_backend()) else runner


def _obstacle(method: Any, layer: Any, kind: str, runner: str | None = None) -> str | None:
    config, precision = layer.moe_runner_config, get_exec().moe.flashinfer_mxfp4_moe_precision
    # Only gpt-oss's loader interleaves gate and up, fills biases, and gives each rank whole groups.
    is_gpt_oss = type(method).__name__ == "Mxfp4MoEMethod" and is_interleaved(config)
    width = MX_GROUP if is_gpt_oss else config.intermediate_size_per_partition
    reason = first(
        (type(method).__name__ not in _CLASSES, f"they use {type(method).__name__}"),
        (is_interleaved(config) and not is_gpt_oss, "their gate and up may be interleaved"),
        (layer.with_bias and not is_gpt_oss, "their experts have biases"),
        (kind == MXFP4 and precision != "default", f"--flashinfer-mxfp4-moe-precision is {precision}"),
    )
    return (
        reason
        or settings_obstacle(method, layer, kind, runner and _if_not_named(runner))
        or width_obstacle(kind, H=config.hidden_size, I=width)
    )


def _fp8_obstacle(method: Any) -> str | None:
    return first(
        (method.dequant_fp4_to_fp8 or method.convert_mxfp8_to_block, "SGLang is set to requantise them"),
        (not method.quant_config.is_checkpoint_fp8_serialized, "they are quantised while loading"),
    )


def _takes(layer: Any, kind: str, find_obstacle: Callable[[], str | None], fp8_method: Any = None) -> bool:
    """Only checkpoints that SGLang gives an Fp8MoEMethod can ask for FP8 activations themselves."""

    def is_weight_only() -> bool:
        asks = fp8_method is not None and (kind == MXFP8 or fp8_method.quant_config.is_dsv4_fp4_experts)
        return kind == NVFP4 or not (asks or policy.fp8_activations)

    def obstacle() -> str | None:
        return find_obstacle() or (
            weight_only_obstacle(kind, layer.params_dtype) if is_weight_only() else None
        )

    # Before there are weights, the default device is the one that they will be made on.
    device = getattr(layer, "w13_weight_scale", torch.empty(0)).device
    if taken := policy.takes(f"{kind} MoE layers", device, obstacle, is_weight_only=is_weight_only):
        mark_experts(layer, kind)
        setattr(layer, WEIGHT_ONLY, is_weight_only())
    return taken


def choose_fp8(method: Any, layer: Any) -> dict[str, Any]:
    """Returns further keywords for the method's `create_weights`. A wrapped method is not decided on again."""
    kind = kind_of(method)
    if kind and layer.quant_method is method and not hasattr(layer, KIND):
        _takes(layer, kind, lambda: _obstacle(method, layer, kind, "marlin") or _fp8_obstacle(method), method)
    return _E8M0_SCALES if getattr(layer, KIND, None) == MXFP4 else {}


def _unwrap(runner: str) -> Hook:
    def create(original: Hook, self: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
        def obstacle() -> str | None:
            return _obstacle(self, layer, MXFP4, runner) or _fp8_obstacle(self._fp8)

        if _takes(layer, MXFP4, obstacle, getattr(self, "_fp8", None)):
            layer.quant_method = self._fp8
            layer.quant_method.create_weights(layer, *args, **kwargs)
        else:
            original(self, layer, *args, **kwargs)

    return create


def _create_mxfp4(original: Hook, self: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    if _takes(layer, MXFP4, lambda: _obstacle(self, layer, MXFP4, "marlin")):
        self.use_marlin = self.use_deep_gemm = False  # they decide the padding
    original(self, layer, *args, **kwargs)


def _construct_int4(
    original: Hook, self: Any, quant_config: Any, weight_quant: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, quant_config, weight_quant, *args, **kwargs)
    setattr(self, _WEIGHTS, weight_quant)


def _create_int4(original: Hook, self: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    def obstacle() -> str | None:
        if kwargs.get("weight_loader") != layer.weight_loader:
            return "their checkpoint stacks the experts"
        return w4a16_obstacle(getattr(self, _WEIGHTS)) or _obstacle(self, layer, W4A16)

    taken = _takes(layer, W4A16, obstacle)
    original(self, layer, *args, **kwargs)
    if not taken:
        return
    for name, parameter in list(layer.named_parameters()):
        if "g_idx" in name:
            delattr(layer, name)
            continue
        parameter.is_transposed = False
        if parameter.dim() == 3:  # still empty, and made as Marlin's [E, K, N]
            parameter.data = parameter.data.view(parameter.mT.shape)


def w4a16_to_load(param: Tensor, loaded: Tensor) -> Tensor:
    """Converts W4A16 as it is loaded, since SGLang may process a layer again without loading it."""
    if param.dtype == torch.int32:
        loaded = (loaded.contiguous().view(torch.int8) ^ FLIP_SIGNS).view(torch.int32)
    return loaded.t()  # SGLang transposes it back


def _create_runner(original: Hook, self: Any, layer: Any, moe_runner_config: Any) -> None:
    """Without a runner, SGLang gives a method the chosen experts, by their local ids."""
    if hasattr(layer, KIND):
        self.moe_runner_config = moe_runner_config
    else:
        original(self, layer, moe_runner_config)


def prepare(original: Hook, self: Any, layer: Any) -> None:
    if not hasattr(layer, KIND):
        original(self, layer)
    elif reason := unknown_parameter(layer, _known.MOE_PARAMETERS, EXPERT_TENSORS):
        raise policy.cannot_leave(f"{getattr(layer, KIND)} MoE layers", reason, "linear")


def _nvfp4_obstacle(method: Any, layer: Any) -> str | None:
    """Only Marlin's loader keeps the checkpoint's order. Its runner stays, unused, since models go by that."""
    group = layer.moe_runner_config.hidden_size // layer.w13_weight_scale.shape[-1]
    reason = first(
        (not layer.runner_backend.is_marlin(), f"they were loaded for {layer.runner_backend.value}"),
        (group != NVFP4_BLOCK[1], f"their scales cover groups of {group}"),
        (getattr(layer, "inference_moe_w13_interleaved", False), "their gate and up are interleaved"),
        (
            hasattr(method, "quant_config") and not method.quant_config.is_checkpoint_nvfp4_serialized,
            "they are quantised while loading",
        ),
    )
    return (
        reason
        or _obstacle(method, layer, NVFP4, "marlin")
        or unknown_parameter(layer, _known.NVFP4_PARAMETERS, EXPERT_TENSORS)
    )


def _prepare_nvfp4(original: Hook, self: Any, layer: Any) -> None:
    if not (hasattr(layer, KIND) or _takes(layer, NVFP4, lambda: _nvfp4_obstacle(self, layer))):
        original(self, layer)
        return
    # 0.5.23 has made room for a second copy of the scales.
    layer.w13_blockscale_swizzled = layer.w2_blockscale_swizzled = None
    for name, scale in nvfp4_global_scales(layer):
        if hasattr(layer, name):
            getattr(layer, name).data.copy_(scale)
        else:
            set_parameter(layer, name, scale)


def _restore(original: Hook, self: Any, layer: Any) -> None:
    if getattr(layer, KIND, None) not in GROUP_KINDS:
        original(self, layer)


HOOKS: dict[str, Hook] = {
    **{f"{QUANTIZATION}.{name}.create_weights": _unwrap(runner) for name, runner in _WRAPPERS.items()},
    f"{QUANTIZATION}.{_MXFP4}.create_weights": _create_mxfp4,
    f"{QUANTIZATION}.{_MXFP4}.apply": _experts.apply,
    f"{QUANTIZATION}.{_INT4}.__init__": _construct_int4,
    f"{QUANTIZATION}.{_INT4}.create_weights": _create_int4,
    f"{QUANTIZATION}.{_INT4}.apply_weights": _experts.apply,
    **{f"{QUANTIZATION}.{name}.process_weights_after_loading": prepare for name in (_MXFP4, _INT4)},
    **{f"{QUANTIZATION}.{name}.process_weights_after_loading": _prepare_nvfp4 for name in _NVFP4},
    **{f"{QUANTIZATION}.{name}.{apply}": _experts.apply for name, apply in _NVFP4.items()},
}
for _name in (_FP8, _MXFP4, _INT4):
    HOOKS[f"{QUANTIZATION}.{_name}.create_moe_runner"] = _create_runner
    HOOKS |= if_present(f"{QUANTIZATION}.{_name}.restore_weights_before_loading", _restore)
