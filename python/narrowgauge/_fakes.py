"""What torch needs to know about the ops without running them: result shapes, and that they have no gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from narrowgauge._activation import halved
from narrowgauge._checks import require_device
from narrowgauge._formats import FORMATS, LAYOUTS, MX_GROUP
from narrowgauge._gemm import OUT_DTYPES
from narrowgauge._library import ops
from narrowgauge._qtensor import scale_shape

_registrations = torch.library.Library("narrowgauge", "FRAGMENT")
_DTYPE_OF_CODE = {code: dtype for dtype, code in OUT_DTYPES.items()}
_FORMAT_OF_LAYOUT = {layout: FORMATS[name] for (_, name), layout in LAYOUTS.items()}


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


def _require_depth(name: str, x: Tensor, weights: Tensor, layout: int) -> None:
    depth = weights.shape[-1] * _FORMAT_OF_LAYOUT[layout].values_per_element
    if x.dim() == 0 or x.shape[-1] != depth:
        raise ValueError(f"{name} has shape {list(x.shape)}; its last axis must be the weights' K, {depth}")


def _gemm(a: Tensor, *args: Any) -> Tensor:
    b, _, layout, out_dtype = args[2:6]
    _require_depth("a", a, b, layout)
    return a.new_empty((*a.shape[:-1], b.shape[-2]), dtype=_DTYPE_OF_CODE[out_dtype])


def _weight_only_gemm(a: Tensor, _extra: Tensor | None, *args: Any) -> Tensor:
    return _gemm(a, None, None, *args)


def _linear(x: Tensor, w: Tensor, _scale: Tensor, layout: int, *_: Any) -> Tensor:
    _require_depth("x", x, w, layout)
    return x.new_empty((*x.shape[:-1], w.shape[0]))


def _halved(x: Tensor, *_: Any, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(halved(x), dtype=dtype)


def _masked_moe(x: Tensor, _counts: Tensor, gate_up: Tensor, _scale: Tensor, layout: int, *_: Any) -> Tensor:
    _require_depth("x", x, gate_up, layout)
    return x.new_empty(x.shape, dtype=torch.bfloat16 if x.dtype == torch.float8_e4m3fn else x.dtype)


def _moe(x: Tensor, _weights: Tensor, *args: Any) -> Tensor:
    return _masked_moe(x, *args)


def _moe_block(x: Tensor, router: Tensor, *_: Any) -> Tensor:
    if x.dim() != 2 or x.shape[1] != router.shape[1]:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [T, H], with H = {router.shape[1]}")
    return x.new_empty(x.shape)


def _moe_block_routing(x: Tensor, _weights: Tensor, _ids: Tensor, *args: Any) -> Tensor:
    return _moe_block(x, *args)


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


def _quantize_mxfp4(w: Tensor) -> tuple[Tensor, Tensor]:
    scale = w.new_empty(scale_shape(w.shape, (1, MX_GROUP)), dtype=torch.float8_e8m0fnu)
    return _halved(w, dtype=torch.uint8), scale


def _act_and_quantize(gate_up: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return _quantize(_halved(gate_up), *settings)


def _register_with_out(name: str, results: Callable[..., Any], outputs: int = 1) -> None:
    def check(*args: Any) -> None:
        results(*args[outputs:])

    register(name, results)
    register(f"{name}_out", check)


register("route", _route)
register("quantize_int4", _quantize_int4)
register("quantize_mxfp4", _quantize_mxfp4)
register("quantize_static_copy_out", lambda *_: None)
register("pack_int4_out", lambda *_: None)
_register_with_out("weight_only_gemm", _weight_only_gemm)
_register_with_out("moe_plain", _moe)
_register_with_out("moe_block", _moe_block)
_register_with_out("moe_block_routing", _moe_block_routing)
_register_with_out("gemm", _gemm)
_register_with_out("quantize", _quantize, outputs=2)
_register_with_out("quantize_static", _quantize_static)
for _extras in ("", "_extras"):
    _register_with_out(f"linear{_extras}", _linear)
    _register_with_out(f"moe{_extras}", _moe)
    _register_with_out(f"masked_moe{_extras}", _masked_moe)
    _register_with_out(f"act_and_mul{_extras}", _halved)
    _register_with_out(f"act_and_quantize{_extras}", _act_and_quantize, outputs=2)
