"""The dense, contiguous and masked GEMMs.

`compiled_dims` steers DeepGEMM's compiler, and `max_block_n` its tiles. float32 scales are never cast to
UE8M0, as on Hopper, whatever `disable_ue8m0_cast` says.
"""

from typing import Any

import torch
from torch import Tensor

from narrowgauge._gemm import banded_gemm, gemm, masked_gemm
from narrowgauge._rows import scatter_rows
from narrowgauge.compat.deep_gemm import _upstream
from narrowgauge.compat.deep_gemm._operands import (
    GROUP_ALIGNMENT,
    Pair,
    Recipe,
    blocks,
    lacking,
    wrap,
    wrap_rows,
)
from narrowgauge.compat.deep_gemm._settings import options


def _given(**arguments: Any) -> dict[str, Any]:
    """Leaves out what is unset: older DeepGEMMs lack some of these keywords."""
    return {name: value for name, value in arguments.items() if value is not None and value is not False}


def _first_given(**arguments: Any) -> str | None:
    return next(iter(_given(**arguments)), None)


def _zero_padding(d: Tensor, ends: Tensor) -> None:
    """Zeroes the rows from each group's end to the next aligned row, and touches no others."""
    rows = ends[:, None] + torch.arange(GROUP_ALIGNMENT, dtype=ends.dtype, device=ends.device)
    padding = rows.masked_fill_(rows >= (ends + -ends % GROUP_ALIGNMENT)[:, None], -1).view(-1, 1)
    scatter_rows(d.new_zeros(d.shape[1]).expand(len(padding), -1), padding, d)


def fp8_gemm_nt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    epilogue: object = None,
) -> None:
    """d = c + a @ b.T, for a [M, K] and b [N, K]."""
    a_block, b_block = blocks(b, recipe, recipe_a, recipe_b)
    if variant := lacking(a, b, a_block, b_block) or _first_given(alpha=alpha, epilogue=epilogue):
        rest = _given(
            c=c, recipe=recipe, recipe_a=recipe_a, recipe_b=recipe_b, alpha=alpha, epilogue=epilogue
        )
        rest |= _given(compiled_dims=compiled_dims, disable_ue8m0_cast=disable_ue8m0_cast)
        _upstream.function("fp8_gemm_nt", variant)(a, b, d, **rest)
        return
    left, right = wrap_rows("a", a, a_block), wrap("b", b, b_block)
    wanted = (left.shape[0], right.shape[0])
    for name, tensor in (("d", d), ("c", c)):
        if tensor is not None and tensor.shape != wanted:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be [M, N] = {list(wanted)}")
    if d.numel() == 0 or left.shape[-1] == right.shape[-1] == 0:
        d.zero_() if c is None else d.copy_(c)
    elif c is None:
        gemm(left, right, out=d, options=options())
    else:
        torch.add(c, gemm(left, right, out_dtype=torch.float32, options=options()), out=d)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    epilogue: object = None,
    *,
    m_indices: Tensor | None = None,
) -> None:
    """d[m] = a[m] @ b[group of m].T, for a [M, K] and b [G, N, K]. Groups start at multiples of 128 rows.

    `grouped_layout` (once called `m_indices`) holds each row's group, or -1 for padding. With
    `use_psum_layout` it holds the row at which each group ends, and `ensure_zero_padding` zeroes the padding
    rows of d. They are otherwise unspecified.
    """
    layout = m_indices if grouped_layout is None else grouped_layout
    if layout is None or (grouped_layout is not None and m_indices is not None):
        raise TypeError("exactly one of grouped_layout and its older name, m_indices, must be given")
    a_block, b_block = blocks(b, recipe, recipe_a, recipe_b)
    if variant := lacking(a, b, a_block, b_block) or _first_given(epilogue=epilogue):
        rest = _given(recipe=recipe, recipe_a=recipe_a, recipe_b=recipe_b, compiled_dims=compiled_dims)
        rest |= _given(disable_ue8m0_cast=disable_ue8m0_cast, use_psum_layout=use_psum_layout)
        rest |= _given(expected_m_for_psum_layout=expected_m_for_psum_layout, epilogue=epilogue)
        rest |= {} if ensure_zero_padding else {"ensure_zero_padding": False}
        _upstream.function("m_grouped_fp8_gemm_nt_contiguous", variant)(a, b, d, layout, **rest)
        return
    left, right = wrap_rows("a", a, a_block), wrap("b", b, b_block)
    rows = left.shape[0]
    wanted = (right.shape[0] if use_psum_layout else rows,)
    if layout.shape != wanted:
        raise ValueError(f"grouped_layout has shape {list(layout.shape)}; it must be {list(wanted)}")
    if use_psum_layout:
        starts = torch.arange(0, rows, GROUP_ALIGNMENT, dtype=layout.dtype, device=layout.device)
        tile_groups = torch.searchsorted(layout, starts, right=True)
    else:
        tile_groups = layout[::GROUP_ALIGNMENT]
    banded_gemm(left, right, tile_groups, out=d, options=options(expected_m_for_psum_layout or None))
    if use_psum_layout and ensure_zero_padding:
        _zero_padding(d, layout)


def m_grouped_fp8_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    epilogue: object = None,
    *,
    enable_overlap: bool = False,
    max_block_n: int | None = None,
    signal: Tensor | None = None,
) -> Any:
    """d[g, m] = a[g, m] @ b[g].T for m < masked_m[g]. `expected_m` is a hint. Returns None.

    With `enable_overlap`, the call and its result are those of SGLang's fork of DeepGEMM.
    """
    a_block, b_block = blocks(b, recipe, recipe_a, recipe_b)
    beyond = _first_given(epilogue=epilogue, enable_overlap=enable_overlap, signal=signal)
    if variant := lacking(a, b, a_block, b_block) or beyond:
        rest = _given(recipe=recipe, recipe_a=recipe_a, recipe_b=recipe_b, compiled_dims=compiled_dims)
        rest |= _given(disable_ue8m0_cast=disable_ue8m0_cast, epilogue=epilogue)
        rest |= _given(enable_overlap=enable_overlap, max_block_n=max_block_n, signal=signal)
        real = _upstream.function("fp8_m_grouped_gemm_nt_masked", variant)
        return real(a, b, d, masked_m, expected_m, **rest)
    left, right = wrap_rows("a", a, a_block), wrap("b", b, b_block)
    masked_gemm(left, right, masked_m, out=d, options=options(expected_m or None))
    return None
