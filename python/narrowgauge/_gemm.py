"""GEMMs, all a @ b.T."""

import math

import torch
from torch import Tensor

from narrowgauge._calls import Arguments, runner, write
from narrowgauge._checks import (
    require_flag,
    require_optional_tensor,
    require_storage,
    require_tensor,
    wrong_type,
)
from narrowgauge._formats import LAYOUTS
from narrowgauge._library import ops
from narrowgauge._options import DEFAULT_OPTIONS, Options, flatten_options
from narrowgauge._qtensor import QTensor, extra_of, require_takes_fp8

OUT_DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}  # ng_format

_run = runner("gemm")
_run_weight_only = runner("weight_only_gemm")
_run_linear_extras = runner("linear_extras")
_linear = ops.linear.default


def gemm(
    a: QTensor | Tensor,
    b: QTensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    options: Options | None = None,
) -> Tensor:
    """a @ b.T + bias, as [M, N].

    Args:
        a: [M, K] e4m3; or a bfloat16 or float16 tensor, which is multiplied as it is.
        b: [N, K] in any format.
        bias: [N] float32, bfloat16 or float16.
        out: where to write the result, in any of those dtypes.
        out_dtype: the result's dtype, where there is no `out`.
        options: how the call may be computed.
    """
    if bias is not None:
        require_optional_tensor("bias", bias)
    return _gemm(a, b, () if bias is None else (bias,), out, out_dtype, options)


def linear(
    x: Tensor,
    w: QTensor,
    bias: Tensor | None = None,
    *,
    input_scale: Tensor | None = None,
    quantize_inputs: bool = True,
    add: Tensor | None = None,
    out: Tensor | None = None,
    options: Options | None = None,
) -> Tensor:
    """Quantises x, and returns x @ w.T + bias + add as [..., N] in x's dtype.

    Args:
        x: [..., K] bfloat16 or float16.
        w: [N, K] in any format.
        bias: [N] float32, bfloat16 or float16.
        input_scale: a static scale for x, one float32 value. Without it, x is quantised PER_GROUP beside
            PER_BLOCK weights, and PER_ROW beside others.
        quantize_inputs: if False, x is multiplied as it is.
        add: [..., N] in x's dtype, such as a residual.
        out: where to write the result. It may be `add`; other overlaps are refused.
        options: how the call may be computed.
    """
    if not isinstance(w, QTensor):
        raise wrong_type("w", w, "a QTensor")
    weight = (w.data, w.scale, LAYOUTS[w.block, w.format])
    if quantize_inputs is True and add is None and out is None and w.zero is None:
        return run_linear(x, weight, bias, input_scale, options)
    return run_linear_extras(x, weight, bias, input_scale, options, extra_of(w), quantize_inputs, add, out)


def grouped_gemm(
    a: QTensor | Tensor,
    b: QTensor,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    options: Options | None = None,
) -> Tensor:
    """Rows offsets[g] up to offsets[g + 1] of the [M, N] result are those rows of a, times b[g].T.

    Args:
        a: [M, K] as in `gemm`, sorted by group. It needs no padding.
        b: [G, N, K] in any format.
        offsets: [G + 1] int32 or int64, clamped to 0..M. Rows outside every group are not written.
        bias: [G, N], or [N] for every group; float32, bfloat16 or float16.
        out, out_dtype, options: as in `gemm`.
    """
    require_tensor("offsets", offsets)
    require_optional_tensor("bias", bias)
    return _gemm(a, b, (bias, None, offsets), out, out_dtype, options)


def masked_gemm(
    a: QTensor | Tensor,
    b: QTensor,
    counts: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    options: Options | None = None,
) -> Tensor:
    """result[g, :counts[g]] = a[g, :counts[g]] @ b[g].T + bias[g], as [G, C, N].

    Args:
        a: [G, C, K] as in `gemm`. Rows past a count, and their scales, may hold anything.
        b: [G, N, K] in any format.
        counts: [G] int32 or int64, clamped to 0..C. Rows past a count are not written.
        bias: as in `grouped_gemm`.
        out, out_dtype, options: as in `gemm`.
    """
    require_tensor("counts", counts)
    if bias is not None:
        require_optional_tensor("bias", bias)
    return _gemm(a, b, (bias, counts), out, out_dtype, options)


def banded_gemm(
    a: QTensor | Tensor,
    b: QTensor,
    band_groups: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    options: Options | None = None,
) -> Tensor:
    """`grouped_gemm` where the 128 rows from 128 i on use b[band_groups[i]], as DeepGEMM lays them out.

    `band_groups` may have any stride. A band that names no group is not written.
    """
    require_tensor("band_groups", band_groups)
    return _gemm(a, b, (None, None, None, band_groups), out, out_dtype, options)


def _gemm(
    a: QTensor | Tensor,
    b: QTensor,
    tail: Arguments,
    out: Tensor | None,
    out_dtype: torch.dtype,
    options: Options | None,
) -> Tensor:
    """`tail` is the start of (bias, counts, offsets, band_groups)."""
    if not isinstance(a, (QTensor, Tensor)):
        raise wrong_type("a", a, "a QTensor, such as quantize returns, or a 16-bit torch.Tensor")
    if not isinstance(b, QTensor):
        raise wrong_type("b", b, "a QTensor")
    if out_dtype is not torch.bfloat16:
        if not isinstance(out_dtype, torch.dtype) or out_dtype not in OUT_DTYPES:
            raise ValueError(
                f"out_dtype is {out_dtype!r}; it must be torch.float32, torch.bfloat16 or torch.float16"
            )
        if isinstance(out, Tensor) and out.dtype != out_dtype:
            raise ValueError(f"out has dtype {out.dtype}; it must be out_dtype, which is {out_dtype}")
    if options is not None:
        tail += (None,) * (4 - len(tail)) + flatten_options(options)
    tail = (b.data, b.scale, LAYOUTS[b.block, b.format], OUT_DTYPES[out_dtype], *tail)
    if not isinstance(a, QTensor):
        return _run_weight_only((a, extra_of(b), *tail), out)
    if b.zero is not None:
        require_takes_fp8("b", b, "a must be a bfloat16 or float16 tensor")
    return _run((a.data, a.scale, LAYOUTS[a.block, a.format], *tail), out)


def run_linear(
    x: Tensor, w: Arguments, bias: Tensor | None, input_scale: Tensor | None, options: Options | None
) -> Tensor:
    """`linear` for a module too, which has no QTensor at hand. `w` is the data, the scales and the layout."""
    require_tensor("x", x)
    if bias is not None or input_scale is not None or options is not None:
        require_optional_tensor("bias", bias)
        require_optional_tensor("input_scale", input_scale)
        w += (bias, input_scale) if options is None else (bias, input_scale, *flatten_options(options))
    result: Tensor = _linear(x, *w)
    return result


def run_linear_extras(
    x: Tensor,
    w: Arguments,
    bias: Tensor | None,
    input_scale: Tensor | None,
    options: Options | None,
    w_extra: Tensor | None,
    quantize_inputs: bool,
    add: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    """The same with the rarer arguments."""
    require_tensor("x", x)
    require_flag("quantize_inputs", quantize_inputs)
    for name, tensor in (("bias", bias), ("input_scale", input_scale), ("add", add), ("out", out)):
        require_optional_tensor(name, tensor)
    shape = (*x.shape[:-1], w[0].shape[0])
    for name, tensor in (("add", add), ("out", out)):
        if tensor is not None and (tensor.shape != shape or tensor.dtype != x.dtype):
            raise ValueError(
                f"{name} has dtype {tensor.dtype} and shape {list(tensor.shape)}; "
                f"it must have the result's, {x.dtype} and {list(shape)}"
            )
        if tensor is not None and tensor.dim() != 2 and not tensor.is_contiguous():
            require_storage(name, tensor)
    matrix = (math.prod(shape[:-1]), shape[-1])
    settings = DEFAULT_OPTIONS if options is None else flatten_options(options)
    addend = None if add is None else add.reshape(matrix)
    arguments = (x, *w, bias, input_scale, *settings, w_extra, not quantize_inputs, addend)
    if out is None or out.dim() == 2:
        return _run_linear_extras(arguments, out)
    if out.is_contiguous():
        _run_linear_extras(arguments, out.view(matrix))
    else:
        result = _run_linear_extras(arguments, None)
        write(Tensor.copy_, (out, result), out)
    return out
