"""The quantiser."""

import torch

from narrowgauge._checks import require_flag, require_limit
from narrowgauge._library import ops
from narrowgauge._qtensor import Block, QTensor, as_block, as_scale, require_matrices
from narrowgauge._stacks import stack, unstack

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
    if scale is not None:
        scale = as_scale(scale, "x", x, x.shape, block)
    matrices, counts = stack(x, counts)
    settings = (*block, counts, 0 if amax_limit is None else amax_limit, pow2)
    if scale is None:
        data, found = _quantize(matrices, *settings)
        scale = unstack(found, x)
    else:
        data = _quantize_static(matrices, stack(scale)[0], *settings)
    return QTensor(unstack(data, x), scale, block)
