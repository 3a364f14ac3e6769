"""Gives small batches of Qwen3-MoE's whole block to `moe_block`. SGLang has no class for blocks in general."""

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


def _obstacle(block: Any) -> str | None:
    layer, gate, top_k = block.experts, block.gate, block.topk
    if (type(layer), type(gate), type(top_k)) != (FusedMoE, ReplicatedLinear, topk.TopK):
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
        (type(gate.quant_method) is not UnquantizedLinearMethod, "their router is quantised"),
        (not are_local or layer.reduce_results, "their experts are spread over ranks"),
        (
            placement is not None or layer.num_experts != len(gate.weight),
            "their experts are moved or repeated",
        ),
        (
            padding is not None or live_rows is not None,
            "SGLang sends padding rows to no expert",
        ),
        (is_recorded or is_simulated, "their choices are recorded or simulated"),
        (is_batch_invariant_mode_enabled(), "a token must be routed alike in every batch"),
        (layer.moe_runner_config.routed_scaling_factor is not None, "they scale their sum"),
    )
    return reason or unknown_setting(top_k.topk_config, _known.TOP_K_CONFIG)


def _forward(original: Hook, self: Any, hidden_states: Tensor) -> Any:
    x = hidden_states
    # A compiled graph serves every batch size.
    if not (
        not torch.compiler.is_compiling()
        and hasattr(self.experts, KIND)
        and 0 < len(x) <= MOST_BLOCK_TOKENS
        and policy.takes("the routing of small batches", x.device, lambda: _obstacle(self), extra=True)
    ):
        return original(self, x)
    config = self.topk.topk_config
    router = Router(
        self.gate.weight, config.top_k, logit_bias=self.gate.bias, renormalize=bool(config.renormalize)
    )
    return moe_block(x, router, as_experts(self.experts), out=empty_result(x), options=options())


HOOKS: dict[str, Hook] = {"sglang.srt.models.qwen3_moe.Qwen3MoeSparseMoeBlock.forward_normal": _forward}
