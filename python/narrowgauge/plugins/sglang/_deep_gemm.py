"""The FP8 GEMMs that SGLang asks DeepGEMM for by itself: MLA's, and those of layers that stay its own."""

from typing import Any

import torch
from sglang.srt.layers.deep_gemm_wrapper import entrypoint
from torch import Tensor

from narrowgauge import QTensor, gemm, masked_gemm
from narrowgauge._gemm import banded_gemm
from narrowgauge._qtensor import Block
from narrowgauge.compat.deep_gemm._operands import GROUP_ALIGNMENT, Pair, Recipe, blocks, lacking, wrap
from narrowgauge.plugins._hooks import Hook, if_present
from narrowgauge.plugins._layers import BLOCK_FP8, width_obstacle
from narrowgauge.plugins.sglang._state import DEEP_GEMM, options, policy


def _operands(
    form: str, lhs: Pair, rhs: Pair, pair: tuple[Block, Block], lack: str | None = None
) -> tuple[QTensor, QTensor] | None:
    def obstacle() -> str | None:
        if missing := lack or lacking(lhs, rhs, *pair):
            return f"it lacks GEMMs with {missing}"
        if torch.int32 in (lhs[1].dtype, rhs[1].dtype):
            return "their scales are packed, and would be unpacked for every call"
        return width_obstacle(BLOCK_FP8, K=rhs[0].shape[-1])

    if not policy.takes(f"DeepGEMM's {form} FP8 GEMMs", rhs[0].device, obstacle):
        return None
    return wrap("lhs", lhs, pair[0]), wrap("rhs", rhs, pair[1])


def _dense(original: Hook, lhs: Pair, rhs: Pair, out: Tensor, recipe: Recipe = None) -> None:
    if operands := _operands("dense", lhs, rhs, blocks(rhs, recipe, None, None)):
        gemm(*operands, out=out, options=options())
    else:
        original(lhs, rhs, out, recipe)


def _contiguous(
    original: Hook,
    lhs: Pair,
    rhs: Pair,
    out: Tensor,
    m_indices: Tensor,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
) -> None:
    rows = GROUP_ALIGNMENT
    if entrypoint.ENABLE_JIT_DEEPGEMM:
        rows = entrypoint.deep_gemm.get_mk_alignment_for_contiguous_layout()
    lack = None if rows == GROUP_ALIGNMENT else f"groups aligned to {rows} rows"
    if operands := _operands("contiguous", lhs, rhs, blocks(rhs, None, recipe_a, recipe_b), lack):
        banded_gemm(*operands, m_indices[::GROUP_ALIGNMENT], out=out, options=options())
    else:
        original(lhs, rhs, out, m_indices, recipe_a, recipe_b)


def _masked(
    original: Hook,
    lhs: Pair,
    rhs: Pair,
    out: Tensor,
    masked_m: Tensor,
    expected_m: int,
    overlap_args: Any = None,
    max_block_n: int = 256,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
) -> Any:
    lack = None if overlap_args is None else "overlap signals"
    if operands := _operands("masked", lhs, rhs, blocks(rhs, None, recipe_a, recipe_b), lack):
        masked_gemm(*operands, masked_m, out=out, options=options(expected_rows=expected_m))
        return None
    return original(lhs, rhs, out, masked_m, expected_m, overlap_args, max_block_n, recipe_a, recipe_b)


def _einsum(original: Hook, *args: Any, **kwargs: Any) -> Any:
    policy.leave("batched FP8 projections", "the model hands their weights to DeepGEMM's fp8_einsum itself")
    return original(*args, **kwargs)


DENSE_HOOKS: dict[str, Hook] = {
    f"{DEEP_GEMM}.gemm_nt_f8f8bf16": _dense,
    # Models call it without SGLang's wrapper, and even where SGLang has DeepGEMM switched off.
    **if_present("deep_gemm.fp8_einsum", _einsum),
}
GROUPED_HOOKS: dict[str, Hook] = {
    f"{DEEP_GEMM}.grouped_gemm_nt_f8f8bf16_contig": _contiguous,
    f"{DEEP_GEMM}.grouped_gemm_nt_f8f8bf16_masked": _masked,
}
