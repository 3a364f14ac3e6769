"""Puts narrowgauge's kernels first where vLLM chooses one for a linear layer."""

from typing import Any

from vllm import envs
from vllm.model_executor.kernels.linear import (
    _POSSIBLE_FP8_BLOCK_KERNELS,
    _POSSIBLE_FP8_KERNELS,
    _get_linear_backend,
)
from vllm.model_executor.parameter import PerTensorScaleParameter

from narrowgauge import PER_BLOCK, PER_GROUP
from narrowgauge._bounds import HALF_DTYPES
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import (
    BLOCK_FP8,
    INT4,
    SCALED_FP8,
    scales_kept_exact,
    width_obstacle,
)
from narrowgauge.plugins._policy import first
from narrowgauge.plugins.vllm import _state
from narrowgauge.plugins.vllm._formats import report_other_formats
from narrowgauge.plugins.vllm._linear_kernels import BlockKernel, Int4Kernel, ScaledKernel
from narrowgauge.plugins.vllm._state import QUANTIZATION, format_obstacle, model_device, policy


def _backend_obstacle(quantization: str) -> str | None:
    backend = _get_linear_backend(quantization=quantization)
    return format_obstacle() if backend == "auto" else f"--linear-backend is {backend}"


def _fp8_obstacle(config: Any, kind: str) -> str | None:
    tokens, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
    blocks = (tuple(tokens.group_shape), tuple(weights.group_shape))
    shares_scale = not tokens.static and tokens.group_shape.is_per_tensor()
    return first(
        (kind == BLOCK_FP8 and blocks != (PER_GROUP, PER_BLOCK), f"their scales cover blocks of {blocks[1]}"),
        (config.out_dtype not in HALF_DTYPES, f"their dtype is {config.out_dtype}"),
        (shares_scale and envs.VLLM_BATCH_INVARIANT, "all their tokens share a dynamic scale"),
    ) or width_obstacle(kind, K=config.weight_shape[1])


def _choose_fp8(original: Hook, config: Any, possible_kernels: Any, *args: Any, **kwargs: Any) -> Any:
    blocked = possible_kernels is _POSSIBLE_FP8_BLOCK_KERNELS
    kind = BLOCK_FP8 if blocked else SCALED_FP8

    def obstacle() -> str | None:
        if kwargs.get("force_kernel") is not None:
            return f"the model asks for {kwargs['force_kernel'].__name__}"
        return _backend_obstacle(kwargs.get("quantization", "")) or _fp8_obstacle(config, kind)

    is_w8a8 = blocked or possible_kernels is _POSSIBLE_FP8_KERNELS
    if is_w8a8 and policy.takes(f"{kind} linear layers", model_device(), obstacle):
        return BlockKernel if blocked else ScaledKernel
    return original(config, possible_kernels, *args, **kwargs)


def _choose_int4(original: Hook, config: Any, *args: Any, **kwargs: Any) -> Any:
    def obstacle() -> str | None:
        if config.zero_points:
            return "their weights have zero points"
        return _backend_obstacle("mixed_precision") or width_obstacle(
            INT4, K=config.partition_weight_shape[0]
        )

    if policy.takes(f"{INT4} linear layers", model_device(), obstacle):
        return Int4Kernel
    return original(config, *args, **kwargs)


def _prepare(original: Hook, self: Any, layer: Any) -> None:
    per_tensor = isinstance(getattr(layer, "weight_scale", None), PerTensorScaleParameter)
    kernel = self.fp8_linear if hasattr(self, "fp8_linear") else getattr(self, "kernel", None)
    if per_tensor and isinstance(kernel, ScaledKernel):
        with scales_kept_exact(layer, layer.logical_widths):
            original(self, layer)
    else:
        original(self, layer)


def _is_batch_invariant(original: Hook, kernel: Any) -> Any:
    return isinstance(kernel, ScaledKernel) or original(kernel)


_SCHEMES = f"{QUANTIZATION}.compressed_tensors.schemes"
_LAYERS = ("ReplicatedLinear", "ColumnParallelLinear", "RowParallelLinear")  # those that create weights

HOOKS: dict[str, Hook] = {
    "vllm.model_executor.kernels.linear.choose_scaled_mm_linear_kernel": _choose_fp8,
    f"{_SCHEMES}.compressed_tensors_w4a8_fp8.choose_mp_linear_kernel": _choose_int4,
    f"{_SCHEMES}.CompressedTensorsW8A8Fp8.process_weights_after_loading": _prepare,
    f"{QUANTIZATION}.fp8.Fp8LinearMethod.process_weights_after_loading": _prepare,
    f"{QUANTIZATION}.modelopt.ModelOptLinearMethod.process_weights_after_loading": _prepare,
    f"{QUANTIZATION}.fp8.fp8_scaled_mm_is_batch_invariant": _is_batch_invariant,
    f"{QUANTIZATION}.online.fp8.fp8_scaled_mm_is_batch_invariant": _is_batch_invariant,
    **{
        f"vllm.model_executor.layers.linear.{layer}.__init__": report_other_formats("linear layers")
        for layer in _LAYERS
    },
    **_state.HOOKS,
}
