"""narrowgauge in the place of transformers' experts modules."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from narrowgauge import nn

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


class UnsupportedExpertsError(ValueError):
    """A module's experts compute something that narrowgauge's do not."""


class QuantizedExperts(nn.MoE):
    """`narrowgauge.nn.MoE`, called as transformers calls its experts."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(hidden_states, top_k_weights, top_k_index)


def is_experts(module: torch.nn.Module) -> bool:
    """Whether the module follows transformers' interface for stacked experts."""
    return hasattr(module, "_apply_gate") and hasattr(module, "has_gate")


def gated(gate_up: Tensor, activation: str, limit: float | None) -> Tensor:
    """What Experts' settings mean, in plain torch."""
    gate, up = gate_up.chunk(2, dim=-1)
    bound = limit or torch.inf
    return _ACTIVATIONS[activation](gate.clamp(max=bound)) * up.clamp(-bound, bound)


def gate_settings(module: Any) -> dict[str, Any]:
    """The keywords of Experts that make it compute what `module` does."""
    obstacles = {
        "have no gate": not module.has_gate,
        "have biases": module.has_bias,
        "are stored transposed": getattr(module, "is_transposed", False),
        "interleave gate and up": not getattr(module, "is_concatenated", True),
        "have a norm of their own": getattr(module, "has_post_expert_norm", False),
    }
    for obstacle, present in obstacles.items():
        if present:
            raise UnsupportedExpertsError(f"its experts {obstacle}")

    # Models spell their gates in many ways, so the gate is run and not read.
    points = torch.tensor([-1e4, -9, -2.5, -1, -0.25, 0.5, 1.5, 2.5, 6, 20, 1e4], device="cpu")
    gate_up = torch.cartesian_prod(points, points)
    stated = (getattr(module, name, None) for name in ("limit", "swiglu_limit"))
    try:
        found = module._apply_gate(gate_up.clone())
    except RuntimeError as error:
        raise UnsupportedExpertsError(
            f"its experts' gate is not a function of single values: {error}"
        ) from error
    for limit in (None, *(float(limit) for limit in stated if limit)):
        for name in _ACTIVATIONS:
            wanted = gated(gate_up, name, limit)
            if found.shape == wanted.shape and torch.allclose(found, wanted, rtol=1e-4, atol=1e-4):
                return {"activation": name, "limit": limit}
    raise UnsupportedExpertsError(
        "its experts' gate is not SiLU or GELU of gate times up, with or without a limit"
    )
