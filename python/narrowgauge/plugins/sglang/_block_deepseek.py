"""DeepSeek-V3's whole block, where SGLang keeps the shared expert as the last of the routed ones."""

from typing import Any

from sglang.srt.models.deepseek_v2 import MoEGate, MoEOutput
from torch import Tensor

from narrowgauge import Router, moe_block
from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins._policy import first
from narrowgauge.plugins.sglang import _known
from narrowgauge.plugins.sglang._block import block_obstacle, takes_block
from narrowgauge.plugins.sglang._experts import as_experts, empty_result
from narrowgauge.plugins.sglang._state import options


def _obstacle(block: Any) -> str | None:
    if type(block.gate) is not MoEGate or block.is_hash:
        return "their parts are of other classes"
    config = block.topk.topk_config
    is_v3 = config.use_grouped_topk and config.scoring_func == "sigmoid" and config.renormalize
    reason = first(
        (not is_v3 or config.correction_bias is None, "they do not route as DeepSeek-V3 does"),
        (block.shared_experts is not None, "SGLang has not fused their shared expert"),
        (config.num_shared_topk_slots != block.num_fused_shared_experts, "they weigh their shared expert"),
        (block.num_fused_shared_experts > 1, "they have several shared experts"),
        (not hasattr(block, "_finalize_normal_output"), "this version reduces their result inline"),  # 0.5.23
    )
    return reason or block_obstacle(block.experts, block.topk, len(block.gate.weight), _known.GROUPED_TOP_K)


def _run(block: Any, x: Tensor) -> Tensor:
    config, routed_count = block.topk.topk_config, len(block.gate.weight)
    router = Router(
        block.gate.weight,
        config.top_k - block.num_fused_shared_experts,
        scoring="sigmoid",
        bias=config.correction_bias,
        groups=config.num_expert_group,
        top_groups=config.topk_group,
        scale=block.routed_scaling_factor,
    )
    routed = as_experts(block.experts, slice(routed_count))
    shared = as_experts(block.experts, slice(routed_count, None)) if block.num_fused_shared_experts else None
    return moe_block(x, router, routed, shared=shared, out=empty_result(x), options=options(routed))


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
    if skip_shared_experts or use_vision_topk or not takes_block(self.experts, x, lambda: _obstacle(self)):
        flags = skip_shared_experts, use_vision_topk, return_moe_output, leave_output_sum
        return original(self, x, gemm_output_zero_allocator, input_ids, input_ids_global, *flags)
    y = _run(self, x)
    if return_moe_output or leave_output_sum:  # the caller reduces it
        return MoEOutput(y, None, self.experts, self.routed_scaling_factor, shared_is_replicated=False)
    return self._finalize_normal_output(y, None)


HOOKS: dict[str, Hook] = {"sglang.srt.models.deepseek_v2.DeepseekV2MoE.forward_normal": _forward}
