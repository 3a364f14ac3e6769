"""Linear layers. SGLang's own classes stay in place, because it tells them apart by name and type."""

from typing import Any

import torch
from sglang.srt.layers.parameter import PerTensorScaleParameter
from torch import Tensor

from narrowgauge import PER_BLOCK, PER_GROUP, gemm, linear, quantize
from narrowgauge._bounds import HALF_DTYPES
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import (
    BLOCK_FP8,
    SCALED_FP8,
    as_tokens,
    as_weight,
    scales_kept_exact,
    width_obstacle,
)
from narrowgauge.plugins._policy import first
from narrowgauge.plugins.sglang import _deep_gemm, _state
from narrowgauge.plugins.sglang._formats import report_other_formats
from narrowgauge.plugins.sglang._state import KIND, QUANTIZATION, options, policy


def _block_scale(layer: Any) -> Any:
    return layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale


def _obstacle(method: Any, layer: Any, block: list[int] | None) -> str | None:
    return first(
        (block and tuple(block) != PER_BLOCK, f"their scales cover blocks of {block}"),
        (block and _block_scale(layer).dtype != torch.float32, "their scales are not float32"),
        (layer.params_dtype not in HALF_DTYPES, f"their dtype is {layer.params_dtype}"),
        (getattr(method, "use_marlin", False), "Marlin was chosen for them"),
    ) or width_obstacle(SCALED_FP8, K=layer.weight.shape[1])


def _prepare(original: Hook, self: Any, layer: Any) -> None:
    block = getattr(self, "weight_block_size", None)
    kind = BLOCK_FP8 if block else SCALED_FP8
    if not policy.takes(f"{kind} linear layers", layer.weight.device, lambda: _obstacle(self, layer, block)):
        original(self, layer)
        return
    if isinstance(getattr(layer, "weight_scale", None), PerTensorScaleParameter):
        with scales_kept_exact(layer, layer.logical_widths):
            original(self, layer)
    elif not block:  # blocks are read just as they were loaded
        original(self, layer)
    setattr(layer, KIND, kind)


def _apply(original: Hook, self: Any, layer: Any, x: Any, bias: Tensor | None = None) -> Any:
    kind = getattr(layer, KIND, None)
    if kind is None:
        return original(self, layer, x, bias)
    if kind == BLOCK_FP8:
        weight = as_weight(kind, layer.weight, _block_scale(layer))
    else:
        weight = as_weight(kind, layer.weight.t(), layer.weight_scale)

    if isinstance(x, tuple):  # from one of SGLang's fused quantisers: data, scales, and perhaps a dtype
        x, scale, *rest = x
        rows, out_dtype = x.reshape(-1, x.shape[-1]), (rest and rest[0]) or layer.params_dtype
        a = as_tokens(kind, rows, scale)
    elif kind == BLOCK_FP8 and getattr(getattr(self, "quant_config", None), "scale_fmt", None) == "ue8m0":
        a, out_dtype = quantize(x.reshape(-1, x.shape[-1]), PER_GROUP, pow2=True), x.dtype
    else:
        return linear(x, weight, bias, input_scale=getattr(layer, "input_scale", None), options=options())
    result = gemm(a, weight, bias=bias, out_dtype=out_dtype, options=options())
    return result.view(*x.shape[:-1], result.shape[-1])


_METHODS = {
    "fp8.Fp8LinearMethod": "apply",
    "w8a8_fp8.W8A8Fp8LinearMethod": "apply",
    "modelopt_quant.ModelOptFp8LinearMethod": "apply",
    "compressed_tensors.schemes.CompressedTensorsW8A8Fp8": "apply_weights",
}

HOOKS: dict[str, Hook] = {
    **{f"{QUANTIZATION}.{method}.process_weights_after_loading": _prepare for method in _METHODS},
    **{f"{QUANTIZATION}.{method}.{apply}": _apply for method, apply in _METHODS.items()},
    "sglang.srt.layers.linear.LinearBase.__init__": report_other_formats("linear layers", _METHODS),
    **_deep_gemm.DENSE_HOOKS,
    **_state.HOOKS,
}
