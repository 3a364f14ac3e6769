"""Reports the quantised layers whose methods are not hooked, and which would otherwise pass unseen."""

import pkgutil
from collections.abc import Iterable
from typing import Any

from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod, UnquantizedLinearMethod

from narrowgauge.plugins._hooks import Hook
from narrowgauge.plugins.sglang._state import QUANTIZATION, policy


def report_other_formats(what: str, hooked_methods: Iterable[str]) -> Hook:
    """A hook for a layer's constructor. The hooked methods make their own report, once weights are loaded."""
    hooked = (pkgutil.resolve_name(f"{QUANTIZATION}.{method}") for method in hooked_methods)
    known = (UnquantizedLinearMethod, UnquantizedFusedMoEMethod, *hooked)

    def construct(original: Hook, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        methods = [
            method for method in (getattr(self, "scheme", None), self.quant_method) if method is not None
        ]
        if methods and not any(isinstance(method, known) for method in methods):
            policy.leave_format(what, methods[0])

    return construct
