"""Puts narrowgauge's kernels first where vLLM chooses one for a linear layer."""

from typing import Any

from vllm import envs
from vllm.model_executor.kernels.linear import (
    _POSSIBLE_FP8_BLOCK_KERNELS,
    _POSSIBLE_FP8_KERNELS,
    _get_linear_backend,
)
from vllm.model_executor.parameter import PerTensorScaleParameter
from vllm.model_executor.utils import is_weights_pre_processed, replace_parameter
from vllm.scalar_type import scalar_types

from narrowgauge import PER_BLOCK, PER_GROUP
from narrowgauge._bounds import HALF_DTYPES
from narrowgauge.plugins._hooks import Hook, if_present
from narrowgauge.plugins._layers import (
    BLOCK_FP8,
    INT4,
    SCALED_FP8,
    scales_kept_exact,
    width_obstacle,
)
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_argument, unknown_parameter, unknown_setting
from narrowgauge.plugins.vllm import _known, _state
from narrowgauge.plugins.vllm._formats import report_other_formats
from narrowgauge.plugins.vllm._linear_kernels import (
    NarrowgaugeBlockKernel,
    NarrowgaugeInt4Kernel,
    NarrowgaugeKernel,
    NarrowgaugeScaledKernel,
)
from narrowgauge.plugins.vllm._state import QUANTIZATION, format_obstacle, key_obstacle, model_device, policy


def _backend_obstacle(quantization: str) -> str | None:
    backend = _get_linear_backend(quantization=quantization)
    return format_obstacle() if backend == "auto" else f"--linear-backend is {backend}"


def _fp8_obstacle(config: Any, kind: str) -> str | None:
    tokens, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
    blocks = (tuple(tokens.group_shape), tuple(weights.group_shape))
    shares_scale = not tokens.static and tokens.group_shape.is_per_tensor()
    reason = first(
        (kind == BLOCK_FP8 and blocks != (PER_GROUP, PER_BLOCK), f"their scales cover blocks of {blocks[1]}"),
        (config.out_dtype not in HALF_DTYPES, f"their dtype is {config.out_dtype}"),
        (shares_scale and envs.VLLM_BATCH_INVARIANT, "all their tokens share a dynamic scale"),
    )
    return (
        reason
        or width_obstacle(kind, K=config.weight_shape[1])
        or key_obstacle(config.activation_quant_key, config.weight_quant_key)
        or unknown_setting(config, _known.FP8_LINEAR_CONFIG)
    )


def _int4_obstacle(config: Any) -> str | None:
    reason = first(
        (config.zero_points, "their weights have zero points"),
        (config.weight_type != scalar_types.int4, f"their weights are {config.weight_type}"),
        (config.group_size not in (64, 128), f"their scales cover groups of {config.group_size}"),
        (config.out_type not in HALF_DTYPES, f"their dtype is {config.out_type}"),
    )
    return (
        reason
        or width_obstacle(INT4, K=config.partition_weight_shape[0])
        or unknown_setting(config, _known.INT4_LINEAR_CONFIG)
    )


def _choose_fp8(
    original: Hook,
    config: Any,
    possible_kernels: Any,
    compute_capability: int | None = None,
    force_kernel: type | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    blocked = possible_kernels is _POSSIBLE_FP8_BLOCK_KERNELS
    kind = BLOCK_FP8 if blocked else SCALED_FP8

    def obstacle() -> str | None:
        if force_kernel is not None:
            return f"the model asks for {force_kernel.__name__}"
        return (
            _backend_obstacle(kwargs.get("quantization", ""))
            or _fp8_obstacle(config, kind)
            or unknown_argument(original.__name__, kwargs, _known.KERNEL_CHOICE)
        )

    is_w8a8 = blocked or possible_kernels is _POSSIBLE_FP8_KERNELS
    if is_w8a8 and policy.takes(f"{kind} linear layers", model_device(), obstacle):
        return NarrowgaugeBlockKernel if blocked else NarrowgaugeScaledKernel
    return original(config, possible_kernels, compute_capability, force_kernel, *args, **kwargs)


def _choose_int4(original: Hook, config: Any, *args: Any, **kwargs: Any) -> Any:
    def obstacle() -> str | None:
        return (
            _backend_obstacle("mixed_precision")
            or _int4_obstacle(config)
            or unknown_argument(original.__name__, kwargs, _known.KERNEL_CHOICE)
        )

    what = f"{INT4} linear layers"
    try:
        kernel = original(config, *args, **kwargs)
    except ValueError:
        if policy.takes(f"{what} that have no kernel in vLLM", model_device(), obstacle):
            return NarrowgaugeInt4Kernel
        raise
    policy.leave(what, "its own dense 4-bit kernels are faster", extra=True)
    return kernel


def _prepare(original: Hook, self: Any, layer: Any) -> None:
    per_tensor = isinstance(getattr(layer, "weight_scale", None), PerTensorScaleParameter)
    kernel = self.fp8_linear if hasattr(self, "fp8_linear") else getattr(self, "kernel", None)
    is_fp8 = isinstance(kernel, NarrowgaugeBlockKernel | NarrowgaugeScaledKernel)
    if is_fp8 and (reason := unknown_parameter(layer, _known.LINEAR_PARAMETERS, _known.LINEAR_TENSORS)):
        raise policy.cannot_leave("FP8 linear layers", reason, "moe")
    if per_tensor and isinstance(kernel, NarrowgaugeScaledKernel) and not is_weights_pre_processed():
        with scales_kept_exact(layer, replace_parameter):
            original(self, layer)
    else:
        original(self, layer)


def _is_batch_invariant(original: Hook, kernel: Any) -> Any:
    return isinstance(kernel, NarrowgaugeScaledKernel) or original(kernel)


def _describe_kernel(original: Hook, method: Any) -> Any:
    """For vLLM's table of the back ends selected, which otherwise names only its own linear kernels."""
    ours = next((value for value in vars(method).values() if isinstance(value, NarrowgaugeKernel)), None)
    return original(method) if ours is None else (type(ours).__name__, {})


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
    **if_present("vllm.model_inspection._describe_kernel", _describe_kernel),
    **_state.HOOKS,
}
