"""Linear layers. SGLang's own classes stay in place, because it tells them apart by name and type."""

from typing import Any

import torch
from sglang.srt.layers.parameter import PerTensorScaleParameter
from torch import Tensor

from narrowgauge import PER_BLOCK, PER_GROUP, PER_ROW, PER_TENSOR, QTensor, gemm, linear, quantize
from narrowgauge._bounds import HALF_DTYPES
from narrowgauge.plugins._hooks import Hook, if_present
from narrowgauge.plugins._layers import (
    BLOCK_FP8,
    SCALED_FP8,
    as_tokens,
    as_weight,
    scales_kept_exact,
    width_obstacle,
)
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_parameter, unknown_setting
from narrowgauge.plugins.sglang import _deep_gemm, _known, _state
from narrowgauge.plugins.sglang._formats import report_other_formats
from narrowgauge.plugins.sglang._state import KIND, QUANTIZATION, options, policy, quant_config, set_parameter


def block_scale(layer: Any) -> Any:
    return layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale


def has_pow2_inputs(method: Any, layer: Any) -> bool:
    return getattr(quant_config(method, layer), "scale_fmt", None) == "ue8m0"


def _dtype(layer: Any) -> Any:
    """The copies of a layer that context parallelism makes have only `orig_dtype`."""
    return layer.params_dtype if hasattr(layer, "params_dtype") else layer.orig_dtype


def _obstacle(method: Any, layer: Any, block: list[int] | None) -> str | None:
    reason = first(
        (block and tuple(block) != PER_BLOCK, f"their scales cover blocks of {block}"),
        (block and block_scale(layer).dtype != torch.float32, "their scales are not float32"),
        (_dtype(layer) not in HALF_DTYPES, f"their dtype is {_dtype(layer)}"),
        (getattr(method, "use_marlin", False), "Marlin was chosen for them"),
    )
    return (
        reason
        or width_obstacle(SCALED_FP8, K=layer.weight.shape[1])
        or unknown_setting(quant_config(method, layer), _known.QUANT_CONFIG)
        or unknown_parameter(layer, _known.LINEAR_PARAMETERS)
    )


def _prepare(original: Hook, self: Any, layer: Any) -> None:
    block = getattr(self, "weight_block_size", None)
    kind = BLOCK_FP8 if block else SCALED_FP8
    if not policy.takes(f"{kind} linear layers", layer.weight.device, lambda: _obstacle(self, layer, block)):
        original(self, layer)
        return
    if isinstance(getattr(layer, "weight_scale", None), PerTensorScaleParameter):
        with scales_kept_exact(layer, set_parameter):
            original(self, layer)
    elif not block:  # blocks are read just as they were loaded
        original(self, layer)
    setattr(layer, KIND, kind)


def _quantized_input(layer: Any, kind: str, given: tuple[Any, ...]) -> tuple[QTensor, torch.dtype]:
    """From one of SGLang's fused quantisers: data, scales, and perhaps the result's dtype."""
    if type(given) is not tuple or len(given) > 3:
        reason = f"their input is a {type(given).__name__} of {len(given)} fields"
        raise policy.cannot_leave(f"{kind} linear layers", reason, "moe")
    x, scale, *rest = given
    return as_tokens(kind, x.reshape(-1, x.shape[-1]), scale), (rest and rest[0]) or _dtype(layer)


def _run(method: Any, layer: Any, x: Any, bias: Tensor | None, output: Tensor | None = None) -> Tensor:
    kind, static = getattr(layer, KIND), getattr(layer, "input_scale", None)
    if kind == BLOCK_FP8:
        weight = as_weight(kind, layer.weight, block_scale(layer))
    else:
        weight = as_weight(kind, layer.weight.t(), layer.weight_scale)
    pow2 = kind == BLOCK_FP8 and has_pow2_inputs(method, layer)

    if isinstance(x, tuple):
        (a, out_dtype), x = _quantized_input(layer, kind, x), x[0]
    elif pow2 or output is not None:  # `linear` can do neither
        block = PER_TENSOR if static is not None else PER_GROUP if kind == BLOCK_FP8 else PER_ROW
        a, out_dtype = quantize(x.reshape(-1, x.shape[-1]), block, scale=static, pow2=pow2), x.dtype
    else:
        return linear(x, weight, bias, input_scale=static, options=options())
    if output is not None:
        gemm(a, weight, bias=bias, out=output.view(-1, output.shape[-1]), options=options())
        return output
    result = gemm(a, weight, bias=bias, out_dtype=out_dtype, options=options())
    return result.view(*x.shape[:-1], result.shape[-1])


def _apply(original: Hook, self: Any, layer: Any, x: Any, bias: Tensor | None = None) -> Any:
    return _run(self, layer, x, bias) if hasattr(layer, KIND) else original(self, layer, x, bias)


def _apply_into(
    original: Hook, self: Any, layer: Any, x: Any, output: Tensor, bias: Tensor | None = None
) -> Any:
    if hasattr(layer, KIND):
        return _run(self, layer, x, bias, output)
    return original(self, layer, x, output, bias)


_COMPRESSED = "compressed_tensors.schemes.CompressedTensorsW8A8Fp8"
_METHODS = {
    "fp8.Fp8LinearMethod": "apply",
    "w8a8_fp8.W8A8Fp8LinearMethod": "apply",
    "modelopt_quant.ModelOptFp8LinearMethod": "apply",
    _COMPRESSED: "apply_weights",
}

HOOKS: dict[str, Hook] = {
    **{f"{QUANTIZATION}.{method}.process_weights_after_loading": _prepare for method in _METHODS},
    **{f"{QUANTIZATION}.{method}.{apply}": _apply for method, apply in _METHODS.items()},
    **if_present(f"{QUANTIZATION}.{_COMPRESSED}.apply_weights_into", _apply_into),
    "sglang.srt.layers.linear.LinearBase.__init__": report_other_formats("linear layers", _METHODS),
    **_deep_gemm.DENSE_HOOKS,
    **_state.HOOKS,
}
