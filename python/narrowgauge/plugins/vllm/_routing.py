"""vLLM's routers, as a Router."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from narrowgauge import Router
from narrowgauge.plugins._layers import has_forward_hooks, routing_obstacle
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_setting
from narrowgauge.plugins.vllm import _known

_SCORINGS = {
    FusedTopKRouter: ("softmax", "sigmoid"),
    FusedTopKBiasRouter: ("softmax", "sigmoid", "sqrtsoftplus"),
    GroupedTopKRouter: ("softmax", "sigmoid"),
}


def is_plain_product(layer: Any) -> bool:
    """Whether the layer computes x @ weight.T + bias, and nothing else."""
    return (
        type(layer) in (GateLinear, ReplicatedLinear)
        and type(layer.quant_method) is UnquantizedLinearMethod
        and not layer.skip_bias_add
        and not has_forward_hooks(layer)
    )


def _has_even_groups(router: Any) -> bool:
    size, rest = divmod(router.global_num_experts, router.num_expert_group)
    return size > 1 and not rest and router.top_k <= size * router.topk_group


def router_obstacle(router: Any) -> str | None:
    if type(router) not in _SCORINGS:
        return f"their router is a {type(router).__name__}"
    is_recorded = router.capture_fn is not None or router._routing_replay_out is not None
    reason = first(
        (router.scoring_func not in _SCORINGS[type(router)], f"their scores are {router.scoring_func}"),
        (router.eplb_state is not None, "EPLB is enabled"),
        (is_recorded, "their choices are recorded"),
        (getattr(router, "_hash_indices_table", None) is not None, "a table names their experts"),
        (type(router) is GroupedTopKRouter and not _has_even_groups(router), "their groups are uneven"),
    )
    return (
        reason
        or routing_obstacle(router.global_num_experts, router.top_k)
        or unknown_setting(router, _known.ROUTER)
    )


def as_router(router: Any, weight: Tensor, logit_bias: Tensor | None, factor: float) -> Router:
    bias = getattr(router, "e_score_correction_bias", None)
    return Router(
        weight,
        router.top_k,
        logit_bias=logit_bias,
        scoring=router.scoring_func,
        renormalize=bool(router.renormalize),
        bias=bias,
        groups=getattr(router, "num_expert_group", 1),
        top_groups=getattr(router, "topk_group", 1),
        scale=factor * getattr(router, "routed_scaling_factor", 1),
        group_scoring="max" if bias is None else "top2",
    )
