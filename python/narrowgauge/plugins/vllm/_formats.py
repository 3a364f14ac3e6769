"""Reports the quantised layers whose methods are not hooked, and which would otherwise pass unseen."""

from typing import Any

from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins.vllm._state import layer_being_built, policy

_UNQUANTIZED = (UnquantizedLinearMethod, UnquantizedFusedMoEMethod)


def report_other_formats(what: str) -> Hook:
    """A hook for a layer's constructor, in which vLLM chooses kernels and so reaches the other hooks."""

    def construct(original: Hook, self: Any, *args: Any, **kwargs: Any) -> None:
        before = policy.decisions
        outer = layer_being_built.set(self)
        try:
            original(self, *args, **kwargs)
        finally:
            layer_being_built.reset(outer)
        if policy.decisions == before and not isinstance(self.quant_method, _UNQUANTIZED):
            policy.leave_format(what, getattr(self, "scheme", None) or self.quant_method)

    return construct
