"""Routing: from logits to each token's experts."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch.compiler import is_dynamo_compiling

from narrowgauge._calls import Arguments
from narrowgauge._checks import (
    require_bias,
    require_choice,
    require_flag,
    require_floats,
    require_int,
    require_number,
    require_optional_tensor,
    require_tensor,
)
from narrowgauge._library import Device, ops

_SCORINGS = {"softmax": 0, "sigmoid": 1, "sqrtsoftplus": 2}  # ng_scoring
_GROUP_SCORINGS = {"top2": 0, "max": 1}  # ng_group_scoring
_route = ops.route.default
_route_eagerly = _route.op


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
    group_scoring: str = "top2",
) -> tuple[torch.Tensor, torch.Tensor]:
    """Picks each token's experts, best first, and returns float32 weights and int32 ids, both [T, top_k].

    Ids are distinct and valid even for NaN logits; ties go to the lowest id.

    Args:
        logits: [T, E], float32, bfloat16 or float16.
        top_k: experts for each token.
        scoring: "softmax", "sigmoid" or "sqrtsoftplus".
        renormalize: divide the chosen weights by their sum.
        bias: [E], added to the scores for the choice but not for the weights.
        groups: how many groups of consecutive experts there are.
        top_groups: how many of them a token may choose from.
        scale: a factor on the weights.
        group_scoring: what ranks a group: "top2", the sum of its two best scores, or "max", its best.
    """
    require_tensor("logits", logits)
    shape = logits.shape
    if len(shape) != 2:
        raise ValueError(f"logits has shape {list(shape)}; it must be [T, E]")
    settings = _flatten(
        shape[1], "logits", top_k, scoring, renormalize, bias, groups, top_groups, scale, group_scoring
    )
    if group_scoring == "top2":  # leave out what ends in the op's defaults
        settings = settings[:3] if bias is None and groups == top_groups == scale == 1 else settings[:-1]
    weights, ids = (_route if is_dynamo_compiling() else _route_eagerly)(logits, *settings)
    return weights, ids


@dataclass(frozen=True, eq=False)
class Router:
    """A block's router, which is route(x @ weight.T + logit_bias, top_k, ...). The tensors are read in place.

    Attributes:
        weight: [E, H], float32, bfloat16 or float16.
        logit_bias: [E], in any of those dtypes.
        top_k, scoring, renormalize, bias, groups, top_groups, scale, group_scoring: as in `route`.
    """

    weight: torch.Tensor
    top_k: int
    logit_bias: torch.Tensor | None = field(default=None, kw_only=True)
    scoring: str = field(default="softmax", kw_only=True)
    renormalize: bool = field(default=True, kw_only=True)
    bias: torch.Tensor | None = field(default=None, kw_only=True)
    groups: int = field(default=1, kw_only=True)
    top_groups: int = field(default=1, kw_only=True)
    scale: float = field(default=1, kw_only=True)
    group_scoring: str = field(default="top2", kw_only=True)
    _flat: Arguments = field(init=False, repr=False)

    def __post_init__(self) -> None:
        weight = self.weight
        require_floats("weight", weight)
        if weight.dim() != 2:
            raise ValueError(f"weight has shape {list(weight.shape)}; it must be [E, H]")
        count = weight.shape[0]
        settings = _flatten(
            count,
            "weight",
            self.top_k,
            self.scoring,
            self.renormalize,
            self.bias,
            self.groups,
            self.top_groups,
            self.scale,
            self.group_scoring,
        )
        if count % self.groups:
            raise ValueError(f"groups is {self.groups}; it must divide the {count} experts of weight")
        if self.top_groups > self.groups:
            raise ValueError(f"top_groups is {self.top_groups}; it must be 1 to groups = {self.groups}")
        if self.top_k > (candidates := count // self.groups * self.top_groups):
            raise ValueError(
                f"top_k is {self.top_k}; it must not exceed the {candidates} experts in top_groups = {self.top_groups} groups"
            )
        require_bias("bias", self.bias, "[E]", (count,), "weight", weight)
        require_bias("logit_bias", self.logit_bias, "[E]", (count,), "weight", weight)
        object.__setattr__(self, "_flat", (weight, *settings, self.logit_bias))

    def to(self, device: Device) -> Router:
        """The same router on `device`."""
        if not isinstance(device, Device):
            raise TypeError(f"device is {device!r}; it must be a device")
        bias, logit_bias = (None if row is None else row.to(device) for row in (self.bias, self.logit_bias))
        return replace(self, weight=self.weight.to(device), bias=bias, logit_bias=logit_bias)


def settings_around_bias(router: Router) -> tuple[Arguments, Arguments]:
    """The op's arguments before and after `bias` that are no tensors, for a module that holds the tensors itself."""
    return router._flat[1:4], router._flat[5:-1]


def _flatten(
    experts: int,
    source: str,
    top_k: int,
    scoring: str,
    renormalize: bool,
    bias: torch.Tensor | None,
    groups: int,
    top_groups: int,
    scale: float,
    group_scoring: str,
) -> Arguments:
    # The usual settings pass one test, which costs the host far less than a call for each.
    if not (
        type(top_k) is type(groups) is type(top_groups) is int
        and type(scoring) is type(group_scoring) is str
        and 0 < top_k <= experts
        and 0 < top_groups <= groups <= experts
        and type(renormalize) is bool
        and isinstance(scale, (float, int))
        and (bias is None or isinstance(bias, torch.Tensor))
        and scoring in _SCORINGS
        and group_scoring in _GROUP_SCORINGS
    ):
        require_int("top_k", top_k, 1)
        if top_k > experts:
            raise ValueError(f"top_k is {top_k}; it must not exceed the {experts} experts of {source}")
        require_choice("scoring", scoring, _SCORINGS)
        require_flag("renormalize", renormalize)
        require_optional_tensor("bias", bias)
        require_int("groups", groups, 1)
        require_int("top_groups", top_groups, 1)
        require_number("scale", scale)
        require_choice("group_scoring", group_scoring, _GROUP_SCORINGS)
    return (
        top_k,
        _SCORINGS[scoring],
        renormalize,
        bias,
        groups,
        top_groups,
        scale,
        _GROUP_SCORINGS[group_scoring],
    )
