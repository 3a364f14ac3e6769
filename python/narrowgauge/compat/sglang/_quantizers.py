"""The activation and the quantisers.

SGLang raises a group's amax to 1e-10. narrowgauge's floor is far lower, so smaller groups get smaller scales.
"""

import torch
from torch import Tensor

from narrowgauge import PER_GROUP, PER_ROW, PER_TENSOR, QTensor, act_and_mul, quantize
from narrowgauge._checks import require_out
from narrowgauge.compat._scales import empty_column_major, pack_exponents, packed_shape

_EPS = 1e-10
_TMA_ELEMENTS = 4


def silu_and_mul(input: Tensor, out: Tensor | None = None) -> Tensor:
    """silu(gate) * up, for input [..., 2I] with the gate first."""
    return act_and_mul(input, out=out)


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    use_per_token_if_dynamic: bool = False,
) -> tuple[Tensor, Tensor]:
    """input [M, K] in FP8, and its scales: the static one, or dynamic ones of shape [1] or [M, 1].

    The results have at least `num_token_padding` rows. The added ones are left uninitialised.
    """
    if input.dim() != 2:
        raise ValueError(f"input has shape {list(input.shape)}; it must have two axes")
    rows, columns = input.shape
    data = input.new_empty((max(rows, num_token_padding or 0), columns), dtype=torch.float8_e4m3fn)
    if scale is not None:
        static = scale.flatten()
        quantize(input, PER_TENSOR, scale=static, out=QTensor(data[:rows], static, PER_TENSOR))
    elif use_per_token_if_dynamic:
        scale = input.new_empty((len(data), 1), dtype=torch.float32)
        quantize(input, PER_ROW, out=QTensor(data[:rows], scale[:rows], PER_ROW))
    else:
        scale = input.new_empty(1, dtype=torch.float32)
        quantize(input, PER_TENSOR, out=QTensor(data[:rows], scale, PER_TENSOR))
    return data, scale


def _copy_live_rows(out: Tensor, found: Tensor, counts: Tensor | None) -> Tensor:
    if counts is not None:
        live = torch.arange(out.shape[-2], device=out.device) < counts[..., None]
        found = torch.where(live[..., None], found, out)
    return out.copy_(found)


def _quantize_groups(
    x: Tensor, data: Tensor, scale: Tensor, activate: bool, pow2: bool, counts: Tensor | None
) -> None:
    groups = scale.shape[-1]
    size = data.shape[-1] // groups
    if size == PER_GROUP[1] or groups == 1:
        out = QTensor(data, scale, PER_GROUP if size == PER_GROUP[1] else PER_ROW)
        if activate:
            act_and_mul(x, block=out.block, pow2=pow2, counts=counts, out=out)
        else:
            quantize(x, out.block, pow2=pow2, counts=counts, out=out)
        return
    # Groups of another size are quantised as rows of their own.
    values = act_and_mul(x, counts=counts) if activate else x
    rows = values.reshape(*x.shape[:-2], x.shape[-2] * groups, size)
    found = quantize(rows, PER_ROW, pow2=pow2, counts=None if counts is None else counts * groups)
    _copy_live_rows(data.view(torch.uint8), found.data.view(torch.uint8).view(data.shape), counts)
    _copy_live_rows(scale, found.scale.reshape(scale.shape), counts)


def sglang_per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = _EPS,
    column_major_scales: bool = False,
    scale_tma_aligned: bool = False,
    scale_ue8m0: bool = False,
    fuse_silu_and_mul: bool = False,
    masked_m: Tensor | None = None,
    *,
    output_q: Tensor | None = None,
    output_s: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """x [..., M, K] in FP8, and a scale for each `group_size` values of a row.

    `scale_ue8m0` gives powers of two; in column-major order, those are packed four to an int32. With
    `masked_m` [G], only that many rows of each matrix are read and written.
    """
    if eps != _EPS:
        raise ValueError(f"eps is {eps}; as in SGLang, it must be {_EPS}")
    shape = (*x.shape[:-1], x.shape[-1] // (2 if fuse_silu_and_mul else 1))
    if x.dim() < 2 or group_size <= 0 or shape[-1] % group_size:
        raise ValueError(
            f"group_size is {group_size} and x has shape {list(x.shape)}; "
            "x must have two or more axes, and its rows whole groups"
        )
    packed = scale_ue8m0 and (column_major_scales if output_s is None else output_s.dtype == torch.int32)
    if packed and output_s is None and not scale_tma_aligned:
        raise ValueError("scale_tma_aligned is False; column-major scale_ue8m0 scales need it")

    scale_shape = (*shape[:-1], shape[-1] // group_size)
    stored_shape = packed_shape(scale_shape) if packed else scale_shape
    if output_q is not None:
        require_out(output_q, torch.float8_e4m3fn, shape, "output_q")
    if output_s is not None:
        require_out(output_s, torch.int32 if packed else torch.float32, stored_shape, "output_s")
    data = x.new_empty(shape, dtype=torch.float8_e4m3fn) if output_q is None else output_q
    if output_s is not None and not packed:
        scale = output_s
    elif column_major_scales and not packed:
        scale = empty_column_major(scale_shape, x, torch.float32, _TMA_ELEMENTS if scale_tma_aligned else 1)
    else:
        scale = x.new_empty(scale_shape, dtype=torch.float32)
    _quantize_groups(x, data, scale, fuse_silu_and_mul, scale_ue8m0, masked_m)
    if not packed:
        return data, scale
    words = pack_exponents(scale)
    if output_s is None:
        output_s = empty_column_major(words.shape, x, torch.int32, _TMA_ELEMENTS)
    return data, _copy_live_rows(output_s, words, masked_m)
