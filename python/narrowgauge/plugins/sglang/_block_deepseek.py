"""DeepSeek-V3's whole block."""

from typing import Any

from sglang.srt.models.deepseek_v2 import DeepseekV2MLP, MoEGate, MoEOutput
from torch import Tensor

from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._policy import first
from narrowgauge.plugins.sglang._block import grouped_obstacle, run_grouped, takes_block


def _obstacle(block: Any) -> str | None:
    reason = first(
        (block.is_hash, "a table names their experts"),
        (block._shared_expert_tp1, "each rank has all of their shared expert"),
        (not hasattr(block, "_finalize_normal_output"), "this version reduces their result inline"),  # 0.5.23
    )
    return reason or grouped_obstacle(block, MoEGate, DeepseekV2MLP)


def _run(block: Any, x: Tensor, caller_reduces: bool) -> Any:
    y = run_grouped(block, x)
    if caller_reduces:
        return MoEOutput(y, None, block.experts, block.routed_scaling_factor, shared_is_replicated=False)
    return block._finalize_normal_output(y, None)


def _forward(
    original: Hook,
    self: Any,
    hidden_states: Tensor,
    gemm_output_zero_allocator: Any = None,
    input_ids: Tensor | None = None,
    input_ids_global: Tensor | None = None,
    skip_shared_experts: bool = False,
    use_vision_topk: bool = False,
    return_moe_output: bool = False,
    leave_output_sum: bool = False,
) -> Any:
    x = hidden_states
    if skip_shared_experts or use_vision_topk or not takes_block(self, x, lambda: _obstacle(self)):
        flags = skip_shared_experts, use_vision_topk, return_moe_output, leave_output_sum
        return original(self, x, gemm_output_zero_allocator, input_ids, input_ids_global, *flags)
    return _run(self, x, return_moe_output or leave_output_sum)


def _forward_on_two_streams(
    original: Hook,
    self: Any,
    hidden_states: Tensor,
    gemm_output_zero_allocator: Any = None,
    input_ids: Tensor | None = None,
    input_ids_global: Tensor | None = None,
    use_vision_topk: bool = False,
    return_moe_output: bool = False,
    leave_output_sum: bool = False,
) -> Any:
    """SGLang captures this one where the shared expert is not fused."""
    x = hidden_states
    if use_vision_topk or not takes_block(self, x, lambda: _obstacle(self)):
        flags = use_vision_topk, return_moe_output, leave_output_sum
        return original(self, x, gemm_output_zero_allocator, input_ids, input_ids_global, *flags)
    return _run(self, x, return_moe_output or leave_output_sum)


_BLOCK = "sglang.srt.models.deepseek_v2.DeepseekV2MoE"

HOOKS: dict[str, Hook] = {
    f"{_BLOCK}.forward_normal": _forward,
    f"{_BLOCK}.forward_normal_dual_stream": _forward_on_two_streams,
}
