"""What the library would do for a call."""

from collections.abc import Callable
from typing import Any

from narrowgauge._moe import moe, moe_plans


def plans(call: Callable[..., Any], *args: Any, **kwargs: Any) -> list[str]:
    """The plans that could serve `call(*args, **kwargs)`, the chosen one first. Nothing is run.

    `Options(plan=...)` forces any of them.
    """
    if call is not moe:
        raise ValueError(f"call is {call!r}; it must be a function that has plans: narrowgauge.moe")
    return moe_plans(*args, **kwargs)
