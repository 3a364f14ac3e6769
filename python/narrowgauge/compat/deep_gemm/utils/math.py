"""Rounding, and the casts to FP8."""

from typing import Any

from torch import Tensor

from narrowgauge._formats import MX_GROUP
from narrowgauge._qtensor import BLOCK_SIDE, PER_BLOCK, PER_GROUP, PER_ROW, Block
from narrowgauge._quantize import quantize_with_floor
from narrowgauge.compat._scales import pack_exponents
from narrowgauge.compat.deep_gemm import _upstream

__getattr__ = _upstream.forwarder("deep_gemm.utils.math")

__all__ = ["align", "ceil_div", "per_block_cast_to_fp8", "per_token_cast_to_fp8"]

_AMAX_FLOOR = 1e-4  # DeepGEMM's


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def _cast(x: Tensor, block: Block, pow2: bool) -> tuple[Tensor, Tensor]:
    if x.dim() != 2:
        raise ValueError(f"x has shape {list(x.shape)}; it must have two axes")
    return quantize_with_floor(x, block, _AMAX_FLOOR, pow2)


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool = False, gran_k: int = BLOCK_SIDE, use_packed_ue8m0: bool = False
) -> Any:
    """(data, scales), with a scale for each `gran_k` values of a row of x [M, K]."""
    is_mx = gran_k == MX_GROUP and x.dim() == 2 and x.shape[1] % MX_GROUP == 0
    if gran_k != BLOCK_SIDE and not is_mx:
        real = _upstream.function("per_token_cast_to_fp8", f"gran_k = {gran_k}")
        return real(x, use_ue8m0, gran_k, use_packed_ue8m0)
    if use_packed_ue8m0 and not use_ue8m0:
        raise ValueError("use_packed_ue8m0 is True; use_ue8m0 must then be True too")
    if is_mx:  # each group as a row of its own
        data, scale = _cast(x.reshape(-1, MX_GROUP), PER_ROW, bool(use_ue8m0))
        data, scale = data.view(x.shape), scale.view(len(x), x.shape[1] // MX_GROUP)
    else:
        data, scale = _cast(x, PER_GROUP, bool(use_ue8m0))
    return data, pack_exponents(scale) if use_packed_ue8m0 else scale


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool = False, gran_k: int = BLOCK_SIDE) -> Any:
    """(data, scales), with a scale for each 128 x 128 block of x [N, K]."""
    if gran_k != BLOCK_SIDE:
        return _upstream.function("per_block_cast_to_fp8", f"gran_k = {gran_k}")(x, use_ue8m0, gran_k)
    return _cast(x, PER_BLOCK, bool(use_ue8m0))
