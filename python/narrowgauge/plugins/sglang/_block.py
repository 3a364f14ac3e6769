"""Gives small batches of a whole MoE block to `moe_block`. SGLang has no class for blocks in general."""

from collections.abc import Callable, Set
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.environ import envs
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.runtime_context import get_exec
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer
from torch import Tensor

from narrowgauge import Router, moe_block
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import MOST_BLOCK_TOKENS
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_setting
from narrowgauge.plugins.sglang import _known
from narrowgauge.plugins.sglang._experts import as_experts, empty_result
from narrowgauge.plugins.sglang._state import KIND, options, policy


def block_obstacle(layer: Any, top_k: Any, routed_count: int, known: Set[str]) -> str | None:
    """What every model's block must meet. `known` names the settings of its top-k that the caller honours."""
    if (type(layer), type(top_k)) != (FusedMoE, topk.TopK):
        return "their parts are of other classes"
    padding, placement = top_k._resolve_routing_inputs(None, None)
    live_rows = getattr(topk, "_resolve_dp_real_rows", lambda: None)()  # 0.5.23 has none
    is_recorded = (
        get_exec().moe.expert_distribution_recorder_mode or get_global_experts_capturer() is not None
    )
    is_simulated = (
        envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get() or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get()
    )
    are_local = get_moe_a2a_backend().is_none() and layer.moe_ep_size == 1 and not layer._dwdp_bound
    reason = first(
        (not are_local or layer.reduce_results, "their experts are spread over ranks"),
        (
            placement is not None or layer.num_experts - layer.num_fused_shared_experts != routed_count,
            "their experts are moved or repeated",
        ),
        (
            padding is not None or live_rows is not None,
            "SGLang sends padding rows to no expert",
        ),
        (is_recorded or is_simulated, "their choices are recorded or simulated"),
        (is_batch_invariant_mode_enabled(), "a token must be routed alike in every batch"),
    )
    return reason or unknown_setting(top_k.topk_config, known)


def takes_block(layer: Any, x: Tensor, find_obstacle: Callable[[], str | None]) -> bool:
    # A compiled graph serves every batch size.
    return (
        not torch.compiler.is_compiling()
        and hasattr(layer, KIND)
        and 0 < len(x) <= MOST_BLOCK_TOKENS
        and policy.takes("the routing of small batches", x.device, find_obstacle, extra=True)
    )


def softmax_block(gate_name: str, gate_class: Any) -> Hook:
    """The hook for a block of a linear router, a softmax top-k and routed experts."""

    def obstacle(block: Any, x: Tensor) -> str | None:
        layer, gate = block.experts, getattr(block, gate_name)
        if type(gate) is not gate_class:
            return "their parts are of other classes"
        reason = first(
            (type(gate.quant_method) is not UnquantizedLinearMethod, "their router is quantised"),
            (layer.moe_runner_config.routed_scaling_factor is not None, "they scale their sum"),
            (not x.shape[-1] == gate.input_size == layer.hidden_size, "their tokens are padded"),
        )
        return reason or block_obstacle(layer, block.topk, gate.output_size, _known.TOP_K_CONFIG)

    def forward(original: Hook, self: Any, hidden_states: Tensor) -> Any:
        x = hidden_states
        if not takes_block(self.experts, x, lambda: obstacle(self, x)):
            return original(self, x)
        gate, config = getattr(self, gate_name), self.topk.topk_config
        router = Router(gate.weight, config.top_k, logit_bias=gate.bias, renormalize=bool(config.renormalize))
        experts = as_experts(self.experts)
        return moe_block(x, router, experts, out=empty_result(x), options=options(experts))

    return forward


HOOKS: dict[str, Hook] = {
    "sglang.srt.models.qwen3_moe.Qwen3MoeSparseMoeBlock.forward_normal": softmax_block(
        "gate", ReplicatedLinear
    )
}
