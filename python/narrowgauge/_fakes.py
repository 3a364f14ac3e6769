"""What torch needs to know about the ops without running them: result shapes, and that they have no gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowgauge._checks import require_device
from narrowgauge._library import ops
from narrowgauge._qtensor import scale_shape

_registrations = torch.library.Library("narrowgauge", "FRAGMENT")


def _register(name: str, results: Callable[..., Any]) -> None:
    names = [argument.name for argument in getattr(ops, name).default._schema.arguments]

    # One meta tensor among real ones also brings a call here, and must not pass for success.
    def fake(*args: Any) -> Any:
        tensors = {key: value for key, value in zip(names, args, strict=False) if isinstance(value, Tensor)}
        leader = "x" if "x" in tensors else names[0]
        for key, tensor in tensors.items():
            require_device(key, tensor, leader, tensors[leader])
        return results(*args)

    torch.library.register_fake(f"narrowgauge::{name}", fake, lib=_registrations)
    # Inference only: results never require a gradient. This also skips torch's slow fallback for autograd.
    _registrations.impl(name, torch.library.fallthrough_kernel, "Autograd")


def _moe(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.bfloat16 if x.dtype == torch.float8_e4m3fn else x.dtype)


def _route(logits: Tensor, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _quantize_static(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn)


def _quantize(x: Tensor, block_rows: int, block_cols: int, *_: Any) -> tuple[Tensor, Tensor]:
    return _quantize_static(x), x.new_empty(
        scale_shape(x.shape, (block_rows, block_cols)), dtype=torch.float32
    )


_register("moe", _moe)
_register("moe_out", lambda *_: None)
_register("route", _route)
_register("quantize", _quantize)
_register("quantize_static", _quantize_static)
