"""Gives small batches of a whole MoE block to `moe_block`. SGLang has no class for blocks in general."""

from collections.abc import Callable, Set
from typing import Any

from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor

from narrowgauge import Router, moe_block
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import has_forward_hooks
from narrowgauge.plugins._policy import first
from narrowgauge.plugins.sglang import _known
from narrowgauge.plugins.sglang._experts import empty_result
from narrowgauge.plugins.sglang._routing import (
    choice_obstacle,
    is_small_batch,
    scoring_obstacle,
    scoring_of,
    unknown_top_k,
)
from narrowgauge.plugins.sglang._shared import routed_and_shared, shared_obstacle
from narrowgauge.plugins.sglang._state import KIND, options, policy


def block_obstacle(layer: Any, top_k: Any, routed_count: int, known: Set[str]) -> str | None:
    """What every model's block must meet. `known` names the settings of its top-k that the caller honours."""
    if (type(layer), type(top_k)) != (FusedMoE, topk.TopK):
        return "their parts are of other classes"
    are_local = get_moe_a2a_backend().is_none() and layer.moe_ep_size == 1 and not layer._dwdp_bound
    reason = first(
        (not are_local or layer.reduce_results, "their experts are spread over ranks"),
        (
            layer.num_experts - layer.num_fused_shared_experts != routed_count,
            "their experts are moved or repeated",
        ),
    )
    return (
        reason
        or choice_obstacle(*top_k._resolve_routing_inputs(None, None))
        or unknown_top_k(top_k.topk_config, known)
    )


def takes_block(block: Any, x: Tensor, find_obstacle: Callable[[], str | None]) -> bool:
    def obstacle() -> str | None:
        reason = first(
            ("forward" in vars(block.experts), "their experts' forward pass is wrapped, as for offloading"),
            (any(map(has_forward_hooks, block.children())), "their parts have forward hooks"),
        )
        return reason or find_obstacle()

    return (
        is_small_batch(x)
        and hasattr(block.experts, KIND)
        and policy.takes("the routing of small batches", x.device, obstacle, extra=True)
    )


def run_block(
    block: Any, x: Tensor, router: Router, mlp: Any = None, shared_gate: Tensor | None = None
) -> Tensor:
    """`mlp` is a shared expert that SGLang has not fused into the routed ones."""
    routed, shared = routed_and_shared(block.experts, mlp)
    return moe_block(
        x,
        router,
        routed,
        shared=shared,
        shared_gate=None if shared is None else shared_gate,
        out=empty_result(x),
        options=options(routed),
    )


def softmax_obstacle(block: Any, gate: Any, gate_class: Any, x: Tensor) -> str | None:
    """For a block with a linear router and a softmax top-k."""
    layer = block.experts
    if type(gate) is not gate_class:
        return "their parts are of other classes"
    reason = first(
        (type(gate.quant_method) is not UnquantizedLinearMethod, "their router is quantised"),
        (layer.moe_runner_config.routed_scaling_factor is not None, "they scale their sum"),
        (not x.shape[-1] == gate.input_size == layer.hidden_size, "their tokens are padded"),
    )
    return (
        reason
        or block_obstacle(layer, block.topk, gate.output_size, _known.TOP_K_CONFIG)
        or first((block.topk.topk_config.num_shared_topk_slots, "their top-k also lists a shared expert"))
    )


def softmax_router(block: Any, gate: Any) -> Router:
    config = block.topk.topk_config
    return Router(gate.weight, config.top_k, logit_bias=gate.bias, renormalize=bool(config.renormalize))


def softmax_block(gate_name: str, gate_class: Any) -> Hook:
    """The hook for such a block, if it has no shared expert."""

    def obstacle(block: Any, gate: Any, x: Tensor) -> str | None:
        reason = first((block.experts.num_fused_shared_experts, "they have a shared expert"))
        return reason or softmax_obstacle(block, gate, gate_class, x)

    def forward(original: Hook, self: Any, hidden_states: Tensor) -> Any:
        x, gate = hidden_states, getattr(self, gate_name)
        if not takes_block(self, x, lambda: obstacle(self, gate, x)):
            return original(self, x)
        return run_block(self, x, softmax_router(self, gate))

    return forward


def grouped_obstacle(block: Any, gate_class: Any, mlp_class: Any) -> str | None:
    """For a block that is built as DeepSeek-V3's is."""
    if type(block.gate) is not gate_class:
        return "their parts are of other classes"
    layer, config, routed_count = block.experts, block.topk.topk_config, len(block.gate.weight)
    has_plain_slot = config.num_shared_topk_slots == block.num_fused_shared_experts and (
        config.fused_shared_experts_scaling_factor in (None, 1)
    )
    reason = first(
        (
            not config.use_grouped_topk or config.correction_bias is None,
            "they do not route as DeepSeek-V3 does",
        ),
        (not has_plain_slot, "they weigh their shared expert"),
    )
    return (
        reason
        or block_obstacle(layer, block.topk, routed_count, _known.ANY_TOP_K)
        or scoring_obstacle(config, routed_count, block.gate.weight.device)
        or shared_obstacle(layer, getattr(block, "shared_experts", None), mlp_class)
    )


def run_grouped(block: Any, x: Tensor) -> Tensor:
    router = Router(
        block.gate.weight, scale=block.routed_scaling_factor, **scoring_of(block.topk.topk_config)
    )
    return run_block(block, x, router, getattr(block, "shared_experts", None))


HOOKS: dict[str, Hook] = {
    "sglang.srt.models.qwen3_moe.Qwen3MoeSparseMoeBlock.forward_normal": softmax_block(
        "gate", ReplicatedLinear
    )
}
