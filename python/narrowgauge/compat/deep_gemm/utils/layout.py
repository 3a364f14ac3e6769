"""Layouts of scales and of grouped rows. narrowgauge's GEMMs take scales with any strides."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from narrowgauge._qtensor import PER_BLOCK, PER_GROUP
from narrowgauge.compat._scales import empty_column_major, pack_exponents
from narrowgauge.compat.deep_gemm import _upstream
from narrowgauge.compat.deep_gemm._operands import GROUP_ALIGNMENT, MX_BLOCK, SCALE_DTYPES, stored_shape
from narrowgauge.compat.deep_gemm.utils.math import align

__getattr__ = _upstream.forwarder("deep_gemm.utils.layout")

__all__ = [
    "get_col_major_tma_aligned_tensor",
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
    "transform_sf_into_required_layout",
]

_TMA_BYTES = 16


def get_tma_aligned_size(mn: int, element_size: int) -> int:
    """mn elements, rounded up to a multiple of 16 bytes."""
    if element_size <= 0 or _TMA_BYTES % element_size:
        raise ValueError(f"element_size is {element_size}; it must divide 16")
    return align(mn, _TMA_BYTES // element_size)


def get_mk_alignment_for_contiguous_layout() -> int:
    return GROUP_ALIGNMENT


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    return GROUP_ALIGNMENT


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    if new_value != GROUP_ALIGNMENT:
        raise ValueError(f"new_value is {new_value}; narrowgauge's contiguous layout needs {GROUP_ALIGNMENT}")


def _require_float_scales(sf: Tensor) -> None:
    if sf.dim() not in (2, 3) or sf.dtype != torch.float32:
        raise ValueError(
            f"sf has dtype {sf.dtype} and shape {list(sf.shape)}; it must be float32, with two or three axes"
        )


def _mn_major(sf: Tensor) -> Tensor:
    column = get_tma_aligned_size(sf.shape[-2], sf.element_size())
    if sf.stride() == (column * sf.shape[-1], 1, column)[-sf.dim() :]:
        return sf
    return empty_column_major(sf.shape, sf, sf.dtype, _TMA_BYTES // sf.element_size()).copy_(sf)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """`sf` [(G,) M, C] with contiguous columns on 16-byte boundaries: itself if it has them, or a copy."""
    _require_float_scales(sf)
    return _mn_major(sf)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Tensor, psum_layout: Tensor | None = None) -> Any:
    """The exponents of `sf` [(G,) M, C], four to an int32, with contiguous columns on 16-byte boundaries."""
    if psum_layout is not None:
        return _upstream.function("get_mn_major_tma_aligned_packed_ue8m0_tensor", "psum_layout")(
            sf, psum_layout
        )
    _require_float_scales(sf)
    return _mn_major(pack_exponents(sf, filler=0.0))


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: Tensor | None = None,
) -> Any:
    """The scales of an operand [(num_groups,) mn, k] in DeepGEMM's layout for their dtype.

    As on Hopper, float32 scales stay float32. `disable_ue8m0_cast` and `psum_layout` steer only that cast.
    """
    if len(recipe) == 3 and is_sfa is None:
        raise ValueError(f"is_sfa is None; beside recipe {recipe}, it must say which operand sf belongs to")
    block = (recipe[1] if len(recipe) == 3 and not is_sfa else recipe[0], recipe[-1])
    taken = (PER_GROUP, PER_BLOCK, MX_BLOCK) if sf.dtype == torch.int32 else (PER_GROUP, PER_BLOCK)
    if sf.dtype not in SCALE_DTYPES or block not in taken:
        real = _upstream.function("transform_sf_into_required_layout", f"{sf.dtype} over blocks of {block}")
        rest = () if psum_layout is None else (psum_layout,)
        return real(sf, mn, k, recipe, num_groups, is_sfa, disable_ue8m0_cast, *rest)
    wanted = stored_shape(sf, (mn, k) if num_groups is None else (num_groups, mn, k), block)
    if sf.shape != wanted:
        raise ValueError(f"sf has shape {list(sf.shape)}; in blocks of {block} it must be {list(wanted)}")
    return sf if block == PER_BLOCK else _mn_major(sf)


get_col_major_tma_aligned_tensor = get_mn_major_tma_aligned_tensor
get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
get_m_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout
