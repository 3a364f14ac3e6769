"""What the library would do for a call."""

import inspect
from collections.abc import Callable
from typing import Any

from narrowgauge import _moe, _products
from narrowgauge._calls import Arguments
from narrowgauge._checks import require_optional_tensor
from narrowgauge._library import ops

# The name of each call's ops, and what flattens its arguments.
_CALLS: dict[Callable[..., Any], tuple[str, Callable[..., Arguments]]] = {
    _products.gemm: ("gemm", _products.flatten_gemm),
    _products.linear: ("linear", _products.flatten_linear),
    _products.grouped_gemm: ("gemm", _products.flatten_grouped),
    _products.masked_gemm: ("gemm", _products.flatten_masked),
    _products.banded_gemm: ("gemm", _products.flatten_banded),
    _moe.moe: ("moe", _moe.flatten_moe),
    _moe.masked_moe: ("masked_moe", _moe.flatten_masked_moe),
}


def plans(call: Callable[..., Any], *args: Any, **kwargs: Any) -> list[str]:
    """The plans that could serve `call(*args, **kwargs)`, the chosen one first. Nothing is run.

    `Options(plan=...)` forces any of them.
    """
    return str(_query("plans", call, args, kwargs)).splitlines()


def workspace_bytes(call: Callable[..., Any], *args: Any, **kwargs: Any) -> int:
    """The scratch memory that `call(*args, **kwargs)` takes from torch's allocator."""
    return int(_query("workspace", call, args, kwargs))


def _query(question: str, call: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
    if not inspect.isfunction(call) or call not in _CALLS:
        raise ValueError(
            f"call is {call!r}; it must be a function that has plans: "
            "narrowgauge's gemm, linear, grouped_gemm, masked_gemm, moe or masked_moe"
        )
    name, flatten = _CALLS[call]
    bound = inspect.signature(call).bind(*args, **kwargs)
    bound.apply_defaults()
    out = bound.arguments.get("out")
    require_optional_tensor("out", out)
    arguments = flatten(*(bound.arguments[parameter] for parameter in inspect.signature(flatten).parameters))
    return getattr(ops, f"{name}_{question}")(out, *arguments)
