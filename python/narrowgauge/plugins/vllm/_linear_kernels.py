"""vLLM's linear kernels on narrowgauge."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)
from vllm.model_executor.kernels.linear.scaled_mm.deep_gemm import DeepGemmFp8BlockScaledMMKernel
from vllm.model_executor.kernels.linear.scaled_mm.ScaledMMLinearKernel import FP8ScaledMMLinearKernel
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.model_executor.utils import replace_parameter

from narrowgauge import PER_BLOCK, PER_GROUP, gemm
from narrowgauge._formats import LAYOUTS
from narrowgauge._gemm import run_linear
from narrowgauge.plugins._layers import BLOCK_FP8, INT4, SCALED_FP8, as_tokens, as_weight, pack_in_place
from narrowgauge.plugins.vllm._state import options, policy

_BLOCK_LAYOUT = LAYOUTS[PER_BLOCK, "e4m3"]


def _multiply(
    kind: str, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    rows = as_tokens(kind, a, a_scale)
    return gemm(rows, as_weight(kind, b, b_scale), bias=bias, out_dtype=dtype, options=options())


def _empty_result(
    kind: str, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


def _quantize_and_multiply(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return run_linear(x, (weight, scale, _BLOCK_LAYOUT), bias, None, options())


def _empty_linear_result(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


# Ops of their own: vLLM compiles a model once, and the SM budget changes afterwards.
_library = torch.library.Library("narrowgauge_vllm", "DEF")
_library.define(
    "gemm(str kind, Tensor a, Tensor a_scale, Tensor b, Tensor b_scale, Tensor? bias, ScalarType dtype)"
    " -> Tensor"
)
_library.impl("gemm", _multiply, "CompositeExplicitAutograd")
torch.library.register_fake("narrowgauge_vllm::gemm", _empty_result, lib=_library)
_gemm = torch.ops.narrowgauge_vllm.gemm.default
_library.define("block_linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias) -> Tensor")
_library.impl("block_linear", _quantize_and_multiply, "CompositeExplicitAutograd")
torch.library.register_fake("narrowgauge_vllm::block_linear", _empty_linear_result, lib=_library)
_block_linear = torch.ops.narrowgauge_vllm.block_linear.default


class NarrowgaugeKernel:
    """The hooks have made every check before vLLM asks these questions."""

    config: Any

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class NarrowgaugeScaledKernel(NarrowgaugeKernel, FP8ScaledMMLinearKernel):
    """vLLM quantises the inputs, in plain torch that its compiler fuses into the kernel before."""

    def input_quant_key(self) -> Any:
        key = self.config.activation_quant_key
        return key if key.scale.static or key.scale.group_shape.is_per_token() else None

    def apply_scaled_mm(
        self,
        *,
        A: Tensor,
        B: Tensor,
        out_dtype: torch.dtype,
        As: Tensor,
        Bs: Tensor,
        bias: Tensor | None,
        output_shape: list[int],
    ) -> Any:
        return _gemm(SCALED_FP8, A, As, B.t(), Bs, bias, out_dtype).view(output_shape)


class NarrowgaugeBlockKernel(NarrowgaugeKernel, Fp8BlockScaledMMLinearKernel):
    """Takes 16-bit inputs: vLLM's quantiser of groups costs more than `linear`'s, even fused into a norm."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        settings = (
            getattr(get_current_vllm_config().model_config.hf_config, "quantization_config", None) or {}
        )
        self.apply_input_quant = settings.get("scale_fmt") == "ue8m0"  # `linear` makes no such scales
        if self.apply_input_quant:
            self.quant_fp8 = QuantFP8(static=False, group_shape=GroupShape(*PER_GROUP), use_ue8m0=True)

    def input_quant_key(self) -> Any:
        return self.config.activation_quant_key

    def process_weights_after_loading(self, layer: Any) -> None:
        if getattr(layer, "is_bmm", False):
            policy.leave(
                "batched FP8 projections", "the model hands their weights to DeepGEMM's einsum itself"
            )
            DeepGemmFp8BlockScaledMMKernel(self.config).process_weights_after_loading(layer)
            return
        parameters = self._get_layer_params(layer)
        replace_parameter(layer, parameters.block_scale_attr, parameters.block_scale.data.float())

    def apply_weights(self, layer: Any, x: Any, bias: Tensor | None = None, **kwargs: Any) -> Any:
        if self.apply_input_quant or not isinstance(x, Tensor):
            return super().apply_weights(layer, x, bias, **kwargs)
        parameters = self._get_layer_params(layer)
        return _block_linear(x.to(self.config.out_dtype), parameters.weight, parameters.block_scale, bias)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Any:
        return _gemm(BLOCK_FP8, A, As, B, Bs, None, self.config.out_dtype)


class NarrowgaugeInt4Kernel(NarrowgaugeKernel, MPLinearKernel):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.quant_fp8 = QuantFP8(static=False, group_shape=GroupShape.PER_TOKEN)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    def process_weights_after_loading(self, layer: Any) -> None:
        weight, scale, _ = self._get_weight_params(layer)
        replace_parameter(layer, self.w_q_name, pack_in_place(weight, scale))
        replace_parameter(layer, self.w_s_name, scale.data.float())

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        weight, scale, _ = self._get_weight_params(layer)
        rows, row_scale = self.quant_fp8(x.reshape(-1, x.shape[-1]))
        return _gemm(INT4, rows, row_scale, weight, scale, bias, x.dtype).view(*x.shape[:-1], len(weight))
