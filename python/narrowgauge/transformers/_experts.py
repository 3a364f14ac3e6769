"""narrowgauge in the place of transformers' experts modules."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from narrowgauge import nn
from narrowgauge._experts import Experts
from narrowgauge.checkpoint._gate import FUNCTIONS, Gate


class UnsupportedExpertsError(ValueError):
    """A module's experts compute something that narrowgauge's do not."""


class QuantizedExperts(nn.MoE):
    """`narrowgauge.nn.MoE`, called as transformers calls its experts."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:  # type: ignore[override]
        return self.routed(hidden_states, top_k_weights, top_k_index)

    def routed(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        return super().forward(x, weights, ids)


class QuantizedLlama4Experts(QuantizedExperts):
    """Llama 4 hands every expert a copy of every token, times its routing weight, which is mostly zero."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        count, rows = len(self.down), len(hidden_states)
        owners = torch.arange(rows, device=hidden_states.device) // max(rows // count, 1)
        ids = torch.where(hidden_states.any(dim=1), owners, -1)[:, None]
        return self.routed(hidden_states, torch.ones_like(ids, dtype=torch.float32), ids)


def in_place_of(module: torch.nn.Module, experts: Experts) -> QuantizedExperts:
    if is_llama4_experts(module):
        return QuantizedLlama4Experts(replace(experts, weight_on_input=True))
    return QuantizedExperts(experts)


def is_llama4_experts(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts" and not is_experts(module)


def is_experts(module: torch.nn.Module) -> bool:
    """Whether the module follows transformers' interface for stacked experts."""
    return hasattr(module, "_apply_gate") and isinstance(getattr(module, "down_proj", None), Tensor)


def find_gate(module: Any) -> Gate:
    """What `module` computes between its two GEMMs."""
    if is_llama4_experts(module):
        return _gate_like(
            lambda gate_up: module.act_fn(gate_up[:, :1]) * gate_up[:, 1:], [*map(Gate, FUNCTIONS)]
        )
    if getattr(module, "has_post_expert_norm", False):
        raise UnsupportedExpertsError("its experts have a norm of their own")
    if not _has_gate(module):
        return _gate_like(module.act_fn, [Gate(name, gated=False) for name in FUNCTIONS])
    limits = [(None, False), *product(_stated(module, "limit", "swiglu_limit"), (False, True))]
    gates = [Gate(name, *limit) for limit in limits for name in FUNCTIONS]
    alphas = _stated(module, "alpha", "swiglu_alpha")
    gates += [Gate("swiglu_oai", *limit, alpha=alpha) for limit in limits for alpha in alphas]
    return replace(
        _gate_like(module._apply_gate, gates), interleaved=not getattr(module, "is_concatenated", True)
    )


def stacks_of(module: Any) -> list[Tensor]:
    """Views of an experts module's weights, [E, N, K]."""
    stacks = [module.gate_up_proj if _has_gate(module) else module.up_proj, module.down_proj]
    is_transposed = is_llama4_experts(module) or getattr(module, "is_transposed", False)
    return [stack.mT for stack in stacks] if is_transposed else stacks


def biases_of(module: Any) -> list[Tensor]:
    if not getattr(module, "has_bias", False):
        return []
    return [module.gate_up_proj_bias if _has_gate(module) else module.up_proj_bias, module.down_proj_bias]


def _has_gate(module: Any) -> bool:
    return bool(getattr(module, "has_gate", True))


def _stated(module: Any, *names: str) -> list[float]:
    return [float(value) for name in names if (value := getattr(module, name, None))]


def _gate_like(function: Callable[[Tensor], Tensor], gates: list[Gate]) -> Gate:
    """Models spell their gates in many ways, so the gate is run and not read."""
    points = torch.tensor([-1e4, -9, -2.5, -1, -0.25, 0.5, 1.5, 2.5, 6, 20, 1e4], device="cpu")
    gate_up = torch.cartesian_prod(points, points)  # with one unit, interleaving changes nothing
    try:
        found = function(gate_up.clone())
    except RuntimeError as error:
        raise UnsupportedExpertsError(
            f"its experts' gate is not a function of single values: {error}"
        ) from error
    for gate in gates:
        wanted = gate(gate_up)
        if found.shape == wanted.shape and torch.allclose(found, wanted, rtol=1e-4, atol=1e-4):
            return gate
    raise UnsupportedExpertsError("its experts' activation is not SiLU, GELU, ReLU squared or gpt-oss's")
