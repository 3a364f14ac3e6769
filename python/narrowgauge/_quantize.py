"""The quantiser."""

import torch

from narrowgauge._checks import require_flag, require_limit
from narrowgauge._library import ops
from narrowgauge._qtensor import (
    Block,
    QTensor,
    as_block,
    as_scale,
    has_repeats,
    require_matrices,
    require_quantized_out,
    wrap_result,
)
from narrowgauge._stacks import stack, stack_counts, unstack, write_stacked

_quantize = ops.quantize.default
_quantize_eagerly = _quantize.op
_quantize_out = ops.quantize_out.default
_quantize_static = ops.quantize_static.default
_quantize_static_out = ops.quantize_static_out.default
_quantize_static_copy_out = ops.quantize_static_copy_out.default


def quantize(
    x: torch.Tensor,
    block: Block,
    *,
    scale: torch.Tensor | None = None,
    amax_limit: float | None = None,
    pow2: bool = False,
    counts: torch.Tensor | None = None,
    out: QTensor | None = None,
) -> QTensor:
    """Quantises `x` [..., R, C] to e4m3: s = max(amax / 448, 2^-126) for each block, and q = e4m3(x * (1 / s)).

    Args:
        x: float32, bfloat16 or float16.
        block: the rows and columns that share a scale, such as PER_GROUP.
        scale: static float32 scales to use instead of s.
        amax_limit: a cap on amax; larger values saturate.
        pow2: round each s up to a power of two.
        counts: the live rows of each matrix, in the shape of x's leading axes. Other rows are not read,
            and their part of the result is not written.
        out: where to write the result: x's shape in `block`, with any strides.
    """
    require_matrices("x", x)
    block = as_block(block)
    require_limit("amax_limit", amax_limit)
    require_flag("pow2", pow2)
    settings = (*block, stack_counts(counts, x), 0 if amax_limit is None else amax_limit, pow2)
    if out is not None:
        out = require_quantized_out(out, x.shape, block)

    if scale is None:
        if out is None:
            if x.dim() <= 3 and not torch.compiler.is_dynamo_compiling():
                data, found = _quantize_eagerly(x, *settings)
                return wrap_result(data, found, block)
            data, found = _quantize(stack(x), *settings)
            return wrap_result(unstack(data, x), unstack(found, x), block)
        write_stacked(_quantize_out, (out.data, out.scale), stack(x), *settings)
        return out

    scale = as_scale(scale, "x", x, x.shape, block)
    arguments = (stack(x), stack(scale, "scale"), *settings)
    if out is None:
        return wrap_result(unstack(_quantize_static(*arguments), x), scale, block)
    if _same_scales(out.scale, scale):
        write_stacked(_quantize_static_out, (out.data,), *arguments)
        return out
    if has_repeats(out.scale):
        # Traced tensors have no address. If both repeat one value, copying it is right whether or not they are one.
        if torch.compiler.is_compiling() and _is_one_value(out.scale) and _is_one_value(scale):
            write_stacked(_quantize_static_out, (out.data,), *arguments)
            first = (0,) * scale.dim()
            out.scale.detach()[first].copy_(scale.detach()[first])
            return out
        raise ValueError(
            f"out.scale has strides {out.scale.stride()}; it must be `scale`, or have room for each value"
        )
    write_stacked(_quantize_static_copy_out, (out.data, out.scale), *arguments)
    return out


def quantize_with_floor(
    x: torch.Tensor, block: Block, amax_floor: float, pow2: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The data and scales of a matrix, where an amax below `amax_floor` is raised to it."""
    data, scale = _quantize(x, *block, None, 0, pow2, amax_floor)
    return data, scale


def _is_one_value(scale: torch.Tensor) -> bool:
    return all(stride == 0 or length == 1 for length, stride in zip(scale.shape, scale.stride(), strict=True))


def _same_scales(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a is b:
        return True
    # Traced tensors have no address.
    return not torch.compiler.is_compiling() and a.data_ptr() == b.data_ptr() and a.stride() == b.stride()
