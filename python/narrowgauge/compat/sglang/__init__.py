"""SGLang's FP8 and W4A8 functions, with their signatures. None of them needs SGLang to be installed.

The arguments that only describe memory to CUTLASS (strides, pointer tables, workspaces) are not used.
"""

from narrowgauge.compat.sglang._grouped import fp8_blockwise_scaled_grouped_mm, grouped_gemm_triton
from narrowgauge.compat.sglang._linear import apply_fp8_linear, fp8_scaled_mm
from narrowgauge.compat.sglang._moe import (
    cutlass_fused_experts_fp8,
    cutlass_w4a8_moe,
    cutlass_w4a8_moe_deepep_ll,
    cutlass_w4a8_moe_deepep_normal,
)
from narrowgauge.compat.sglang._quantizers import (
    scaled_fp8_quant,
    sglang_per_token_group_quant_fp8,
    silu_and_mul,
)
from narrowgauge.compat.sglang._routing import (
    deepep_run_moe_deep_preprocess,
    ep_gather,
    ep_scatter,
    prepare_moe_input,
)

cutlass_fused_experts = cutlass_fused_experts_fp8

__all__ = [
    "apply_fp8_linear",
    "cutlass_fused_experts",
    "cutlass_fused_experts_fp8",
    "cutlass_w4a8_moe",
    "cutlass_w4a8_moe_deepep_ll",
    "cutlass_w4a8_moe_deepep_normal",
    "deepep_run_moe_deep_preprocess",
    "ep_gather",
    "ep_scatter",
    "fp8_blockwise_scaled_grouped_mm",
    "fp8_scaled_mm",
    "grouped_gemm_triton",
    "prepare_moe_input",
    "scaled_fp8_quant",
    "sglang_per_token_group_quant_fp8",
    "silu_and_mul",
]
