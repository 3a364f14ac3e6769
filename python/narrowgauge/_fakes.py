"""What torch needs to know about the ops without running them: result shapes, and that they have no gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowgauge._activation import halved
from narrowgauge._checks import require_device
from narrowgauge._library import ops
from narrowgauge._products import OUT_FORMATS
from narrowgauge._qtensor import scale_shape

_registrations = torch.library.Library("narrowgauge", "FRAGMENT")
_OUT_DTYPES = {format: dtype for dtype, format in OUT_FORMATS.items()}


def register(name: str, results: Callable[..., Any]) -> None:
    names = [argument.name for argument in getattr(ops, name).default._schema.arguments]

    # One meta tensor among real ones also brings a call here, and must not pass for success.
    def fake(*args: Any) -> Any:
        tensors = {key: value for key, value in zip(names, args, strict=False) if isinstance(value, Tensor)}
        leader = next(key for key in tensors if not key.startswith("out"))
        for key, tensor in tensors.items():
            require_device(key, tensor, leader, tensors[leader])
        return results(*args)

    torch.library.register_fake(f"narrowgauge::{name}", fake, lib=_registrations)
    # Inference only: results never require a gradient. This also skips torch's slow fallback for autograd.
    _registrations.impl(name, torch.library.fallthrough_kernel, "Autograd")


def _gemm(a: Tensor, *args: Any) -> Tensor:
    b, out_format = args[3], args[7]
    return a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=_OUT_DTYPES[out_format])


def _linear(x: Tensor, w: Tensor, *_: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], w.shape[0]))


def _halved(x: Tensor, *_: Any, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(halved(x), dtype=dtype)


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


def _quantize_int4(w: Tensor, group: int) -> tuple[Tensor, Tensor]:
    scale = w.new_empty(scale_shape(w.shape, (1, group)), dtype=torch.float32)
    return _halved(w, dtype=torch.int8), scale


def _act_and_quantize(gate_up: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return _quantize(_halved(gate_up), *settings)


def _register_with_out(name: str, results: Callable[..., Any]) -> None:
    register(name, results)
    register(f"{name}_out", lambda *_: None)


register("linear", _linear)
register("route", _route)
register("quantize_int4", _quantize_int4)
register("quantize_static_copy_out", lambda *_: None)
register("pack_int4_out", lambda *_: None)
_register_with_out("gemm", _gemm)
_register_with_out("moe", _moe)
_register_with_out("masked_moe", _moe)
_register_with_out("quantize", _quantize)
_register_with_out("quantize_static", _quantize_static)
_register_with_out("act_and_mul", _halved)
_register_with_out("act_and_quantize", _act_and_quantize)
