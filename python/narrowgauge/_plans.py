"""What the library would do for a call."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from narrowgauge._block import moe_block
from narrowgauge._calls import Arguments
from narrowgauge._gemm import banded_gemm, gemm, grouped_gemm, linear, masked_gemm
from narrowgauge._library import ops
from narrowgauge._moe import masked_moe, moe

_CALLS = (gemm, linear, grouped_gemm, masked_gemm, banded_gemm, moe, masked_moe, moe_block)


class _Caught(Exception):  # noqa: N818  (it is no error)
    """Holds an op's name and arguments, and ends the function that was about to run it."""


class _CatchOp(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Arguments = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) == "narrowgauge":
            raise _Caught(func.overloadpacket.__name__, args)
        return func(*args, **(kwargs or {}))


def plans(call: Callable[..., Any], *args: Any, **kwargs: Any) -> list[str]:
    """The plans that could serve `call(*args, **kwargs)`, the chosen one first. Nothing is run.

    `Options(plan=...)` forces any of them.
    """
    return bytes(_query("plans", call, args, kwargs).view(torch.uint8).tolist()).decode().splitlines()


def workspace_bytes(call: Callable[..., Any], *args: Any, **kwargs: Any) -> int:
    """The scratch memory that `call(*args, **kwargs)` takes from torch's allocator."""
    return int(_query("workspace", call, args, kwargs))


def _query(question: str, call: Callable[..., Any], args: Arguments, kwargs: dict[str, Any]) -> Any:
    if not any(call is known for known in _CALLS):
        raise ValueError(
            f"call is {call!r}; it must be a function that has plans: "
            "narrowgauge's gemm, linear, grouped_gemm, masked_gemm, moe, masked_moe or moe_block"
        )
    try:
        # The caller may be inside a __torch_function__ of its own, with the others disabled.
        with torch.no_grad(), torch._C._EnableTorchFunction(), _CatchOp():
            call(*args, **kwargs)
    except _Caught as caught:
        name, arguments = caught.args
    if not name.endswith("_out"):
        arguments = (None, *arguments)
    return getattr(ops, f"{name.removesuffix('_out')}_{question}")(*arguments)
