"""int4 weights."""

import torch
from torch import Tensor

from narrowgauge._checks import require_device, require_floats, require_out
from narrowgauge._formats import FORMATS
from narrowgauge._library import ops
from narrowgauge._qtensor import QTensor, require_matrices
from narrowgauge._stacks import stack, unstack, write_stacked

_GROUPS = tuple(columns for _, columns in FORMATS["int4"].blocks)
_GROUPS_TEXT = " or ".join(map(str, sorted(_GROUPS)))
_quantize_int4 = ops.quantize_int4.default
_pack_int4_out = ops.pack_int4_out.default


def pack_int4(nibbles: Tensor, scale: Tensor, *, out: Tensor | None = None) -> QTensor:
    """A checkpoint's int4 weights in the kernels' own order, which is private and not a storage format.

    Args:
        nibbles: int8 [..., N, K / 2], two's complement, the even k in the low nibble.
        scale: [..., N, K / group] for a group of 32, 64 or 128; float32, bfloat16 or float16. It is used
            in place.
        out: where to put the result's data: int8 in the shape of `nibbles`, or `nibbles` itself.
    """
    require_matrices("nibbles", nibbles)
    if nibbles.dtype != torch.int8:
        raise ValueError(f"nibbles has dtype {nibbles.dtype}; it must be torch.int8")
    require_floats("scale", scale)
    require_device("scale", scale, "nibbles", nibbles)
    block = (1, _group_of(nibbles, scale))
    if out is None:
        out = nibbles.new_empty(nibbles.shape)
    if out is not nibbles:
        require_out(out, torch.int8, nibbles.shape)
        write_stacked(_pack_int4_out, (out,), stack(nibbles, "nibbles"), stack(scale, "scale"))
    return QTensor(out, scale.detach(), block, "int4-packed")


def quantize_int4(w: Tensor, group: int = 128) -> QTensor:
    """Quantises `w` [..., N, K] to nibbles as checkpoints store them, with a scale for each `group` of K.

    s = max(amax / 7, 2^-126), and w * (1 / s) is rounded to the nearest integer, even on ties.
    """
    require_matrices("w", w)
    require_floats("w", w)
    if not isinstance(group, int) or group not in _GROUPS:
        raise ValueError(f"group is {group!r}; it must be {_GROUPS_TEXT}")
    if w.shape[-1] % group:
        raise ValueError(
            f"w has shape {list(w.shape)}; its last axis must be a multiple of the group, {group}"
        )
    data, scale = _quantize_int4(stack(w, "w"), group)
    return QTensor(unstack(data, w), unstack(scale, w), (1, group), "int4")


def _group_of(nibbles: Tensor, scale: Tensor) -> int:
    columns = 2 * nibbles.shape[-1]
    if scale.shape[:-1] == nibbles.shape[:-1]:
        for group in _GROUPS:
            if scale.shape[-1] * group == columns:
                return group
    raise ValueError(
        f"scale has shape {list(scale.shape)}; beside nibbles of shape {list(nibbles.shape)}, with K = {columns}, "
        f"it must be [..., N, K / group] for a group of {_GROUPS_TEXT}"
    )
