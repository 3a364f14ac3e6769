"""The quantiser."""

import torch

from narrowgauge._checks import require_flag, require_limit, require_optional_tensor
from narrowgauge._library import ops
from narrowgauge._qtensor import Block, QTensor, as_block, as_scale, require_matrices, scale_shape

_quantize = ops.quantize.default
_quantize_static = ops.quantize_static.default


def quantize(
    x: torch.Tensor,
    block: Block,
    *,
    scale: torch.Tensor | None = None,
    amax_limit: float | None = None,
    pow2: bool = False,
    counts: torch.Tensor | None = None,
) -> QTensor:
    """Quantises `x` [..., R, C] to e4m3: s = max(amax / 448, 2^-126) for each block, and q = e4m3(x * (1 / s)).

    Args:
        x: float32, bfloat16 or float16.
        block: the rows and columns that share a scale, such as PER_GROUP.
        scale: static float32 scales to use instead of s.
        amax_limit: a cap on amax; larger values saturate.
        pow2: round each s up to a power of two.
        counts: the live rows of each matrix, in the shape of x's leading axes. Other rows are not read,
            and their part of the result is left uninitialised.
    """
    require_matrices("x", x)
    block = as_block(block)
    require_limit("amax_limit", amax_limit)
    require_flag("pow2", pow2)
    require_optional_tensor("counts", counts)
    if scale is not None:
        scale = as_scale(scale, "x", x, block)

    # The C ABI has one leading axis.
    stacked = x.dim() > 3
    if stacked and counts is not None:
        if counts.shape != x.shape[:-2]:
            raise ValueError(f"counts has shape {list(counts.shape)}; it must be {list(x.shape[:-2])}")
        counts = counts.flatten()
    matrices = x.flatten(0, -3) if stacked else x
    settings = (*block, counts, 0 if amax_limit is None else amax_limit, pow2)
    if scale is None:
        data, found = _quantize(matrices, *settings)
        scale = found.view(scale_shape(x.shape, block)) if stacked else found
    else:
        data = _quantize_static(matrices, scale.flatten(0, -3) if stacked else scale, *settings)
    return QTensor(data.view(x.shape) if stacked else data, scale, block)
