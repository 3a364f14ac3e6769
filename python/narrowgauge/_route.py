"""The router."""

import torch

from narrowgauge._checks import (
    require_choice,
    require_flag,
    require_int,
    require_number,
    require_optional_tensor,
    require_tensor,
)
from narrowgauge._library import ops

_SCORINGS = {"softmax": 0, "sigmoid": 1}  # ng_scoring
_route = ops.route.default


def route(
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Picks each token's experts, best first, and returns float32 weights and int32 ids, both [T, top_k].

    Ids are distinct and valid even for NaN logits; ties go to the lowest id.

    Args:
        logits: [T, E], float32, bfloat16 or float16.
        top_k: experts for each token.
        scoring: "softmax" or "sigmoid".
        renormalize: divide the chosen weights by their sum.
        bias: [E], added to the scores for the choice but not for the weights.
        groups: how many groups of consecutive experts there are.
        top_groups: how many of them a token may choose from.
        scale: a factor on the weights.
    """
    require_tensor("logits", logits)
    if logits.dim() != 2:
        raise ValueError(f"logits has shape {list(logits.shape)}; it must be [T, E]")
    require_int("top_k", top_k, 1)
    if top_k > logits.shape[1]:
        raise ValueError(f"top_k is {top_k}; it must not exceed the {logits.shape[1]} experts of logits")
    require_choice("scoring", scoring, _SCORINGS)
    require_flag("renormalize", renormalize)
    require_optional_tensor("bias", bias)
    require_int("groups", groups, 1)
    require_int("top_groups", top_groups, 1)
    require_number("scale", scale)
    weights, ids = _route(logits, top_k, _SCORINGS[scoring], renormalize, bias, groups, top_groups, scale)
    return weights, ids
