"""Gives the top-k of small batches to `route`, in the layers whose experts were taken over and whose block was not."""

from collections.abc import Set
from typing import Any

import torch
from sglang.srt.batch_invariant_ops import is_batch_invariant_mode_enabled
from sglang.srt.environ import envs
from sglang.srt.layers.moe import topk
from sglang.srt.runtime_context import get_exec
from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer
from torch import Tensor

from narrowgauge import route
from narrowgauge._bounds import HALF_DTYPES
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._layers import MOST_BLOCK_TOKENS, routing_obstacle
from narrowgauge.plugins._policy import first
from narrowgauge.plugins._settings import unknown_argument, unknown_setting
from narrowgauge.plugins.sglang import _known
from narrowgauge.plugins.sglang._state import moe_layer_ids, policy

_CHOICE_ARGUMENTS = ("num_token_non_padded", "expert_location_dispatch_info")


def is_small_batch(rows: Tensor) -> bool:
    # A compiled graph serves every batch size.
    return not torch.compiler.is_compiling() and 0 < len(rows) <= MOST_BLOCK_TOKENS


def choice_obstacle(padding: Tensor | None, placement: object) -> str | None:
    """What SGLang does to a token's choices, besides making them."""
    live_rows = getattr(topk, "_resolve_dp_real_rows", lambda: None)()  # 0.5.23 has none
    is_recorded = (
        get_exec().moe.expert_distribution_recorder_mode or get_global_experts_capturer() is not None
    )
    is_simulated = (
        envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get() or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get()
    )
    return first(
        (placement is not None, "their experts are moved or repeated"),
        (padding is not None or live_rows is not None, "SGLang sends padding rows to no expert"),
        (is_recorded or is_simulated, "their choices are recorded or simulated"),
        (is_batch_invariant_mode_enabled(), "a token must be routed alike in every batch"),
    )


def unknown_top_k(config: Any, known: Set[str]) -> str | None:
    return unknown_setting(config, known) or unknown_setting(config.shared_experts, _known.SHARED_LAYOUT)


def scoring_of(config: Any) -> dict[str, Any]:
    """As arguments of `route`, but for the scale."""
    bias, is_grouped = config.correction_bias, config.use_grouped_topk
    return {
        "top_k": config.top_k - config.num_shared_topk_slots,
        # With groups and a bias SGLang takes a sigmoid, and several models leave the setting at its default.
        "scoring": "sigmoid" if is_grouped and bias is not None else config.scoring_func,
        "renormalize": bool(config.renormalize),
        "bias": bias,
        "groups": config.num_expert_group if is_grouped else 1,
        "top_groups": config.topk_group if is_grouped else 1,
        "group_scoring": "max" if bias is None else "top2",
    }


def scoring_obstacle(config: Any, experts: int, device: torch.device) -> str | None:
    """Beyond these, SGLang's own kernels differ among themselves."""
    bias, given = config.correction_bias, scoring_of(config)
    scorings: tuple[str, ...] = ("softmax", "sigmoid")
    if not config.use_grouped_topk:
        scorings = ("softmax",) if bias is None else ("sigmoid", "sqrtsoftplus")
    size, rest = divmod(experts, given["groups"])
    reason = first(
        (
            config.scoring_func not in scorings,
            f"their scores are {config.scoring_func} {'without' if bias is None else 'with'} a bias",
        ),
        (bias is not None and not config.renormalize, "they have a bias, and do not renormalise"),
        (
            bias is not None
            and (bias.shape != (experts,) or bias.dtype not in (torch.float32, *HALF_DTYPES)),
            "their bias is not a float32 or 16-bit value for each expert",
        ),
        (bias is not None and bias.device != device, "their bias is offloaded"),
        (rest or given["top_k"] > size * given["top_groups"], "their groups are uneven"),
    )
    return reason or routing_obstacle(experts, given["top_k"])


def _obstacle(logits: Tensor, config: Any, arguments: dict[str, Any]) -> str | None:
    # A draft model's layer may have the id of one that was taken over, and a runner of its own.
    wants_logits = config.runner_backend is not None and config.runner_backend.is_flashinfer_trtllm_routed()
    reason = first(
        (config.num_shared_topk_slots, "their top-k also lists a shared expert"),
        (wants_logits, "their runner takes logits for weights"),
    )
    return (
        reason
        or unknown_top_k(config, _known.ANY_TOP_K)
        or unknown_argument("select_experts", arguments, {"layer_id", *_CHOICE_ARGUMENTS})
        or choice_obstacle(*map(arguments.get, _CHOICE_ARGUMENTS))
        or scoring_obstacle(config, logits.shape[1], logits.device)
    )


def _select_experts(
    original: Hook, hidden_states: Tensor, router_logits: Tensor, topk_config: Any, *args: Any, **kwargs: Any
) -> Any:
    logits, config = router_logits, topk_config
    if not (
        is_small_batch(logits)
        and kwargs.get("layer_id") in moe_layer_ids
        and policy.takes(
            "the top-k of small batches", logits.device, lambda: _obstacle(logits, config, kwargs), extra=True
        )
    ):
        return original(hidden_states, logits, config, *args, **kwargs)
    scale = config.routed_scaling_factor if config.apply_routed_scaling_factor_on_output else None
    weights, ids = route(logits, scale=1 if scale is None else scale, **scoring_of(config))
    return topk.StandardTopKOutput(weights, ids, logits)


HOOKS: dict[str, Hook] = {"sglang.srt.layers.moe.topk.select_experts": _select_experts}
