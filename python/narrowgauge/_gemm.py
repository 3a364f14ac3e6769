"""GEMMs, all a @ b.T."""

import torch
from torch import Tensor

from narrowgauge._calls import Arguments, runner
from narrowgauge._checks import require_optional_tensor, require_tensor, wrong_type
from narrowgauge._formats import LAYOUTS
from narrowgauge._library import ops
from narrowgauge._options import Options, flatten_options
from narrowgauge._qtensor import QTensor

OUT_DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}  # ng_format

_run = runner("gemm")
_linear = ops.linear.default


def gemm(
    a: QTensor,
    b: QTensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    options: Options | None = None,
) -> Tensor:
    """a @ b.T + bias, as [M, N].

    Args:
        a: [M, K] e4m3.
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
    options: Options | None = None,
) -> Tensor:
    """Quantises x, and returns x @ w.T + bias as [..., N] in x's dtype.

    Args:
        x: [..., K] bfloat16 or float16.
        w: [N, K] in any format.
        bias: [N] float32, bfloat16 or float16.
        input_scale: a static scale for x, one float32 value. Without it, x is quantised PER_GROUP beside
            PER_BLOCK weights, and PER_ROW beside others.
        options: how the call may be computed.
    """
    if not isinstance(w, QTensor):
        raise wrong_type("w", w, "a QTensor")
    return run_linear(x, (w.data, w.scale, LAYOUTS[w.block, w.format]), bias, input_scale, options)


def grouped_gemm(
    a: QTensor,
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
        a: [M, K] e4m3, sorted by group. It needs no padding.
        b: [G, N, K] in any format.
        offsets: [G + 1] int32 or int64, clamped to 0..M. Rows outside every group are not written.
        bias: [G, N], or [N] for every group; float32, bfloat16 or float16.
        out, out_dtype, options: as in `gemm`.
    """
    require_tensor("offsets", offsets)
    require_optional_tensor("bias", bias)
    return _gemm(a, b, (bias, None, offsets), out, out_dtype, options)


def masked_gemm(
    a: QTensor,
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
        a: [G, C, K] e4m3. Rows past a count, and their scales, may hold anything.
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
    a: QTensor,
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
    a: QTensor,
    b: QTensor,
    tail: Arguments,
    out: Tensor | None,
    out_dtype: torch.dtype,
    options: Options | None,
) -> Tensor:
    """`tail` is the start of (bias, counts, offsets, band_groups)."""
    if not isinstance(a, QTensor):
        raise wrong_type("a", a, "a QTensor, such as quantize returns")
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
    a_layout, b_layout = LAYOUTS[a.block, a.format], LAYOUTS[b.block, b.format]
    return _run((a.data, a.scale, a_layout, b.data, b.scale, b_layout, OUT_DTYPES[out_dtype], *tail), out)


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
