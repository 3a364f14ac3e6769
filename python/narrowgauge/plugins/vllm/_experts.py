"""The middle stage of vLLM's modular MoE kernel, between its dispatch and its combine."""

import math
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from narrowgauge import Experts, QTensor, masked_moe, moe
from narrowgauge._experts import Pair
from narrowgauge.plugins._layers import BLOCK_FP8, INT4, MXFP4, MXFP8, NVFP4, SCALED_FP8, as_tokens, as_weight
from narrowgauge.plugins._settings import unknown_argument, unknown_setting
from narrowgauge.plugins.vllm import _known
from narrowgauge.plugins.vllm._activations import activation_settings
from narrowgauge.plugins.vllm._state import options, policy

_NO_WORKSPACE = (0,)
# By vLLM's name of the weights' dtype.
_KINDS = {"int4": INT4, "mxfp4": MXFP4, "mxfp8": MXFP8, "nvfp4": NVFP4}


def _yes(*arguments: Any) -> bool:
    return True


def _require_none(reason: str | None) -> None:
    if reason:
        raise policy.cannot_leave("the MoE layers", reason, "linear")


class NarrowgaugeExperts(FusedMoEExpertsModular):
    quantize_inputs = True

    # The hooks have made every check before vLLM asks these questions.
    _supports_current_device = _supports_quant_scheme = _supports_activation = staticmethod(_yes)
    _supports_parallel_config = _supports_batch_invariance = staticmethod(_yes)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.quant_config  # vLLM makes it only once the weights are loaded
        _require_none(unknown_setting(config, _known.MOE_QUANT_CONFIG))
        known = _known.NVFP4_OPERAND if self.kind == NVFP4 else _known.MOE_OPERAND
        for operand in (config._a1, config._a2, config._w1, config._w2):
            _require_none(unknown_setting(operand, known))

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @property
    def kind(self) -> str:
        return _KINDS.get(self.quant_config._w1.dtype, BLOCK_FP8 if self.block_shape else SCALED_FP8)

    def as_experts(self, w1: Tensor, w2: Tensor, activation: Any, input_scales: Pair) -> Experts:
        return Experts(
            as_weight(self.kind, w1, self.w1_scale, self.g1_alphas),
            as_weight(self.kind, w2, self.w2_scale, self.g2_alphas),
            input_scales=input_scales,
            biases=(self.w1_bias, self.w2_bias),
            quantize_inputs=self.quantize_inputs,
            **activation_settings(activation.value, self.activation_config),
        )

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        activation: Any,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        **routing: Any,
    ) -> None:
        _require_none(
            unknown_argument("the experts", routing, _known.EXPERTS_CALL)
            or unknown_setting(routing["expert_tokens_meta"], _known.TOKEN_COUNTS)
        )
        tokens = hidden_states if a1q_scale is None else as_tokens(self.kind, hidden_states, a1q_scale)
        experts = self.as_experts(
            w1, w2, activation, (self.a1_scale if a1q_scale is None else None, a2_scale)
        )
        self.run(tokens, experts, output, routing)

    def run(
        self, tokens: Tensor | QTensor, experts: Experts, output: Tensor, routing: dict[str, Any]
    ) -> None:
        raise NotImplementedError


class NarrowgaugeStandardExperts(NarrowgaugeExperts):
    """Tokens [T, H] with their ids: one GPU, tensor parallelism, or DeepEP's high-throughput mode."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    @property
    def expects_unquantized_inputs(self) -> bool:
        """Tokens that cross to other ranks are quantised first, which halves the bytes sent."""
        parallel = self.moe_config.moe_parallel_config
        are_sent = parallel.use_all2all_kernels or parallel.dp_size > 1
        return not (are_sent and self.block_shape and self.moe_config.in_dtype == torch.bfloat16)

    def workspace_shapes(self, M: int, N: int, K: int, *rest: Any) -> tuple[tuple[int, ...], ...]:
        return _NO_WORKSPACE, _NO_WORKSPACE, (M, K)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def run(
        self, tokens: Tensor | QTensor, experts: Experts, output: Tensor, routing: dict[str, Any]
    ) -> None:
        weights, ids = routing["topk_weights"], routing["topk_ids"]
        if routing["apply_router_weight_on_input"]:
            weights = torch.ones_like(weights)
        moe(
            tokens,
            experts,
            weights,
            ids,
            expert_map=routing["expert_map"],
            out=output,
            options=options(experts),
        )


class NarrowgaugeWeightOnlyExperts(NarrowgaugeStandardExperts):
    """The same, with tokens and hidden activations that stay in 16 bits."""

    quantize_inputs = False


class NarrowgaugeBatchedExperts(NarrowgaugeExperts):
    """Tokens [E, C, H] with a count for each expert: DeepEP's low-latency mode."""

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts

    def workspace_shapes(
        self, M: int, N: int, K: int, topk: int, global_num_experts: int, local_num_experts: int, *rest: Any
    ) -> tuple[tuple[int, ...], ...]:
        return _NO_WORKSPACE, _NO_WORKSPACE, (local_num_experts, M, K)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def run(
        self, tokens: Tensor | QTensor, experts: Experts, output: Tensor, routing: dict[str, Any]
    ) -> None:
        expected = math.ceil(
            routing["topk_ids"].numel() * self.num_dispatchers / routing["global_num_experts"]
        )
        counts = routing["expert_tokens_meta"].expert_num_tokens
        masked_moe(tokens, experts, counts, out=output, options=options(experts, expected))


def experts_class(config: Any) -> type[NarrowgaugeExperts]:
    return NarrowgaugeBatchedExperts if config.activation_format.is_batched else NarrowgaugeStandardExperts


def is_ours(method: Any) -> bool:
    return method.experts_cls in (
        NarrowgaugeStandardExperts,
        NarrowgaugeWeightOnlyExperts,
        NarrowgaugeBatchedExperts,
    )


def install_kernel(method: Any, layer: Any) -> None:
    """Puts our experts between the dispatch and the combine that vLLM chooses."""
    method.moe_quant_config = method.get_fused_moe_quant_config(layer)
    tables = layer._expert_routing_tables()
    method.moe_kernel = make_moe_kernel(method.moe_quant_config, method.moe, method.experts_cls, tables)
