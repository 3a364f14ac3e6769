"""Dense GEMMs with a scale for each row or tensor. SGLang passes weights as [K, N] views of [N, K]."""

import torch
from torch import Tensor

from narrowgauge import PER_ROW, PER_TENSOR, QTensor, gemm, linear, quantize
from narrowgauge.compat._scales import by_row


def fp8_scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scales_a: Tensor,
    scales_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """mat_a [M, K] @ mat_b [K, N] + bias, with M scales or one for mat_a, and N or one for mat_b."""
    return gemm(by_row(mat_a, scales_a), by_row(mat_b.t(), scales_b), bias=bias, out_dtype=out_dtype)


def _quantize_dynamic(rows: Tensor, per_tensor: bool, amax_bound: Tensor | None) -> QTensor:
    block = PER_TENSOR if per_tensor else PER_ROW
    found = quantize(rows, block)
    if amax_bound is None:
        return found
    # A second pass, because `amax_limit` is a number, and reading the bound would wait for the device.
    largest = amax_bound.float().reshape(()) / torch.finfo(torch.float8_e4m3fn).max
    return quantize(rows, block, scale=found.scale.minimum(largest))


def apply_fp8_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    input_scale_ub: Tensor | None = None,
    bias: Tensor | None = None,
    cutlass_fp8_supported: bool = True,
    use_per_token_if_dynamic: bool = False,
    pad_output: bool | None = None,
    compressed_tensor_quant: bool = False,
    pre_quant_output_dtype: torch.dtype | None = None,
) -> Tensor:
    """input [..., K] @ weight [K, N] + bias. An FP8 input is used as given, with `input_scale`.

    `input_scale_ub` caps the amax from which dynamic scales are made. `cutlass_fp8_supported` and
    `pad_output` choose among SGLang's kernels.
    """
    w = by_row(weight.t(), weight_scale)
    per_tensor = compressed_tensor_quant and not use_per_token_if_dynamic
    if input.dtype == torch.float8_e4m3fn:
        if input_scale is None:
            raise ValueError("input_scale is None; an input that is already FP8 needs its scales")
        a = by_row(input.reshape(-1, input.shape[-1]), input_scale)
        out_dtype = pre_quant_output_dtype or torch.bfloat16
    elif input_scale is None and (per_tensor or input_scale_ub is not None):
        a = _quantize_dynamic(input.reshape(-1, input.shape[-1]), per_tensor, input_scale_ub)
        out_dtype = input.dtype
    else:
        return linear(input, w, bias, input_scale=input_scale)
    return gemm(a, w, bias=bias, out_dtype=out_dtype).view(*input.shape[:-1], weight.shape[1])
