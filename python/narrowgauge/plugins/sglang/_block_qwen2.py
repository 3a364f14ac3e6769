"""The whole block of Qwen2-MoE and Qwen3-Next, whose shared expert has a gate."""

from typing import Any

import torch
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.models import qwen2_moe
from torch import Tensor

from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins.sglang._block import run_block, softmax_obstacle, softmax_router, takes_block
from narrowgauge.plugins.sglang._shared import shared_obstacle


def _obstacle(block: Any, x: Tensor) -> str | None:
    gate = block.shared_expert_gate
    if type(block) is not qwen2_moe.Qwen2MoeSparseMoeBlock or type(gate) is not torch.nn.Linear:
        return "their parts are of other classes"
    return softmax_obstacle(block, block.gate, ReplicatedLinear, x) or shared_obstacle(
        block.experts, block.shared_expert, qwen2_moe.Qwen2MoeMLP
    )


def _forward(
    original: Hook, self: Any, hidden_states: Tensor, forward_batch: Any = None, defer_finalize: bool = False
) -> Any:
    x = hidden_states
    if defer_finalize or not takes_block(self, x, lambda: _obstacle(self, x)):
        return original(self, x, forward_batch, defer_finalize)
    y = run_block(
        self, x, softmax_router(self, self.gate), self.shared_expert, self.shared_expert_gate.weight
    )
    return qwen2_moe.reduce_moe_output(y) if self.reduce_results else y


HOOKS: dict[str, Hook] = {"sglang.srt.models.qwen2_moe.Qwen2MoeSparseMoeBlock.forward": _forward}
