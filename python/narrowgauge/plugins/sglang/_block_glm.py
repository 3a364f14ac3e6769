"""GLM-4's whole block."""

from typing import Any

from sglang.srt.models.glm4_moe import Glm4MoeGate, Glm4MoeMLP
from torch import Tensor

from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins.sglang._block import grouped_obstacle, run_grouped, takes_block


def _forward(original: Hook, self: Any, hidden_states: Tensor, forward_batch: Any = None) -> Any:
    x = hidden_states
    if takes_block(self, x, lambda: grouped_obstacle(self, Glm4MoeGate, Glm4MoeMLP)):
        return run_grouped(self, x)
    return original(self, x, forward_batch)


HOOKS: dict[str, Hook] = {"sglang.srt.models.glm4_moe.Glm4MoeSparseMoeBlock.forward": _forward}
