"""narrowgauge in the place of transformers' experts modules."""

from __future__ import annotations

from collections.abc import Callable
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
    return (QuantizedLlama4Experts if is_llama4_experts(module) else QuantizedExperts)(experts)


def is_llama4_experts(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts" and not is_experts(module)


def is_experts(module: torch.nn.Module) -> bool:
    """Whether the module follows transformers' interface for stacked experts."""
    return hasattr(module, "_apply_gate") and isinstance(getattr(module, "down_proj", None), Tensor)


def find_gate(module: Any) -> Gate:
    """What `module` computes between its two GEMMs."""
    if is_llama4_experts(module):
        return _gate_like(lambda gate_up: module.act_fn(gate_up[:, :1]) * gate_up[:, 1:], [])
    obstacles = {
        "have no gate": not getattr(module, "has_gate", True),
        "have biases": getattr(module, "has_bias", False),
        "are stored transposed": getattr(module, "is_transposed", False),
        "interleave gate and up": not getattr(module, "is_concatenated", True),
        "have a norm of their own": getattr(module, "has_post_expert_norm", False),
    }
    for obstacle, present in obstacles.items():
        if present:
            raise UnsupportedExpertsError(f"its experts {obstacle}")
    stated = (getattr(module, name, None) for name in ("limit", "swiglu_limit"))
    return _gate_like(module._apply_gate, [float(limit) for limit in stated if limit])


def _gate_like(function: Callable[[Tensor], Tensor], limits: list[float]) -> Gate:
    """Models spell their gates in many ways, so the gate is run and not read."""
    points = torch.tensor([-1e4, -9, -2.5, -1, -0.25, 0.5, 1.5, 2.5, 6, 20, 1e4], device="cpu")
    gate_up = torch.cartesian_prod(points, points)
    try:
        found = function(gate_up.clone())
    except RuntimeError as error:
        raise UnsupportedExpertsError(
            f"its experts' gate is not a function of single values: {error}"
        ) from error
    for limit, after in ((None, False), *((limit, after) for limit in limits for after in (False, True))):
        for gate in (Gate(name, limit, after) for name in FUNCTIONS):
            wanted = gate(gate_up)
            if found.shape == wanted.shape and torch.allclose(found, wanted, rtol=1e-4, atol=1e-4):
                return gate
    raise UnsupportedExpertsError(
        "its experts' gate is not SiLU or GELU of gate times up, with or without a limit"
    )
