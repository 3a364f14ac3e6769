"""A negative static scale works like any other: the codes change sign, and so does the factor on them."""

import math
from dataclasses import replace

import pytest
import torch

import narrowgauge as ng
from narrowgauge.selftest.green import runnable
from support.calls import MAIN_SCHEMES, random_call
from support.checks import assert_rows_equal, assert_same_numbers
from support.gemms import random_gemm


@pytest.mark.parametrize("block", [ng.PER_TENSOR, ng.PER_ROW, ng.PER_GROUP, ng.PER_BLOCK, (128, 1)])
@pytest.mark.parametrize("columns", [4, 256])
def test_quantize_keeps_the_values(device, block, columns):
    x = torch.tensor([1.0, -2, 3, 4], device=device).repeat(130, columns // 4).bfloat16()
    scale = torch.full_like(ng.quantize(x, block).scale, -0.5)
    result = ng.quantize(x, block, scale=scale)
    assert torch.equal(result.data.float(), -2 * x.float())
    assert torch.equal(result.dequantize(), x.float())


@pytest.mark.parametrize(("scale", "code"), [(-0.0, -448), (-1e-45, -448), (0.0, 448), (math.nan, math.nan)])
def test_quantize_keeps_the_sign_of_a_vanishing_scale_and_nan(device, scale, code):
    x = torch.ones(2, 128, device=device)
    result = ng.quantize(x, ng.PER_TENSOR, scale=torch.tensor(scale, device=device))
    assert_same_numbers(result.data.float(), torch.full_like(x, code))


@pytest.mark.parametrize("pair", ["group_block", "row_row", "tensor_int4"])
@pytest.mark.parametrize("rows", [1, 130])
def test_linear(device, pair, rows):
    w = random_gemm(device, "dense", pair, rows, 128, 128, data="ones").b
    x, scale = torch.ones(rows, 128, device=device).bfloat16(), torch.tensor(-0.5, device=device)
    for plan in runnable(ng.plans(ng.linear, x, w, input_scale=scale), device):
        assert_rows_equal(ng.linear(x, w, input_scale=scale, options=ng.Options(plan=plan)), 128, plan)


@pytest.mark.parametrize("scheme", MAIN_SCHEMES)
@pytest.mark.parametrize("signs", [(-1, 1), (1, -1)])
@pytest.mark.parametrize("tokens", [1, 40])
def test_layers(device, scheme, signs, tokens):
    call = random_call(device, tokens=tokens, hidden=256, intermediate=128, scheme=scheme)
    count = call.experts.down.shape[0]
    stacked, counts = call.x.expand(count, -1, -1), torch.full((count,), tokens, device=device)

    def layers(signs):
        scales = tuple(torch.tensor(sign / 32, device=device) for sign in signs)
        experts = replace(call.experts, input_scales=scales)
        for function, *args in [
            (ng.moe, call.x, experts, call.weights, call.ids),
            (ng.masked_moe, stacked, experts, counts),
        ]:
            for plan in ng.plans(function, *args):
                yield function(*args, options=ng.Options(plan=plan)).float()

    for negative, positive in zip(layers(signs), layers((1, 1)), strict=True):
        # Tensor cores need not round a sum and its negative alike.
        assert (negative - positive).norm() < 0.02 * positive.norm()
