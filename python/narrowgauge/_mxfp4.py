"""MXFP4 weights."""

from torch import Tensor

from narrowgauge._checks import require_floats
from narrowgauge._formats import MX_GROUP
from narrowgauge._library import ops
from narrowgauge._qtensor import QTensor, require_matrices
from narrowgauge._stacks import stack, unstack

_quantize_mxfp4 = ops.quantize_mxfp4.default


def quantize_mxfp4(w: Tensor) -> QTensor:
    """Quantises `w` [..., N, K] to e2m1 nibbles in uint8, with a float8_e8m0fnu scale for each 32 of K.

    s is the least power of two from 2^-127 up with amax <= 6 s, and w / s is rounded to nearest even.
    """
    require_matrices("w", w)
    require_floats("w", w)
    if w.shape[-1] % MX_GROUP:
        raise ValueError(
            f"w has shape {list(w.shape)}; its last axis must be a multiple of the group, {MX_GROUP}"
        )
    data, scale = _quantize_mxfp4(stack(w, "w"))
    return QTensor(unstack(data, w), unstack(scale, w), (1, MX_GROUP), "e2m1")
