"""Sizes at which the GPU's quantiser changes kernel or grid."""

import math

import pytest
import torch

import narrowgauge as ng
from support import reference
from support.calls import random_values
from support.checks import assert_same_bits

LAYOUTS = pytest.mark.parametrize(
    ("block", "static"), [(ng.PER_GROUP, False), (ng.PER_ROW, False), (ng.PER_GROUP, True)], ids=str
)


def quantized_and_expected(x, block, static, counts=None):
    scale = torch.rand(reference.scale_shape(x.shape, block), device=x.device) / 50 + 0.01 if static else None
    return ng.quantize(x, block, scale=scale, counts=counts), *reference.quantize(x, block, scale=scale)


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(2, 16_384), (2, 16_392), (33, 32_768), (2, 32_776)], ids=str)
def test_rows_that_just_fit_a_cta_and_just_do_not(device, block, static, dtype, shape):
    x = random_values(shape, device, dtype)
    x[-1, -1] = 100
    quantized, data, scale = quantized_and_expected(x, block, static)
    assert_same_bits(quantized.data, data)
    assert_same_bits(quantized.scale, scale)


@LAYOUTS
@pytest.mark.parametrize("shape", [(70, 5, 1032), (33, 300, 136), (40_000, 2, 8)], ids=str)
def test_counts_of_more_groups_than_a_warp_has_lanes(device, block, static, shape):
    groups, rows, _ = shape
    counts = torch.randint(-1, rows + 2, (groups,), device=device)
    live = torch.arange(rows, device=device) < counts[:, None]
    x = random_values(shape, device).masked_fill(~live[..., None], math.nan)
    quantized, data, scale = quantized_and_expected(x, block, static, counts)
    assert_same_bits(quantized.data.view(torch.uint8)[live], data.view(torch.uint8)[live])
    assert_same_bits(quantized.scale[live], scale[live])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(2, 32_776), (4, 32_768), (1601, 4104)], ids=str)
@pytest.mark.parametrize(("place", "largest"), [(0, 100.0), (-1, -100.0), (40_000, math.nan)])
def test_one_dynamic_scale_for_a_large_tensor(device, dtype, shape, place, largest):
    x = random_values(shape, device, dtype)
    x.view(-1)[place] = largest
    quantized, data, scale = quantized_and_expected(x, ng.PER_TENSOR, static=False)
    if math.isnan(largest):
        assert quantized.dequantize().isnan().all()
    else:
        assert_same_bits(quantized.data, data)
        assert_same_bits(quantized.scale, scale)
