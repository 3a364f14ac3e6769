"""MXFP4 and MXFP8 as a `QTensor`, `quantize_mxfp4`, and which dtypes of scales go where."""

import math

import pytest
import torch

import narrowgauge as ng
from support import reference
from support.calls import (
    LAYOUTS,
    poisoned_qtensor,
    quantized,
    random_values,
    random_weight,
    scale_dtypes_of,
    with_scale_dtype,
)
from support.checks import assert_same_bits, assert_same_numbers, refused
from support.gemms import random_gemm
from support.memory import bits, column_major, is_poison, laid_out, misaligned, padded
from support.reference import E4M3, E8M0


def scales(*shape):
    return torch.full(shape, 127, dtype=torch.uint8).view(E8M0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float4_e2m1fn_x2], ids=str)
def test_every_byte_under_every_scale(device, dtype):
    data = torch.arange(256, device=device).to(torch.uint8).repeat(256, 1).view(dtype)
    scale = torch.arange(256, device=device).to(torch.uint8)[:, None].expand(256, 16).view(E8M0)
    q = ng.QTensor(data, scale, (1, 32), "e2m1")
    assert q.data is data and q.scale is scale and q.shape == (256, 512)
    assert q.dequantize()[127, 2 * 0x9E : 2 * 0x9E + 2].tolist() == [-4, -0.5]
    exact = reference.dequantize(data, scale, (1, 32))
    torch.testing.assert_close(q.dequantize(torch.float64), exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scales_keep_their_dtype_and_their_memory(device, layout):
    weight = random_weight((2, 40, 256), "cpu", layout)
    for dtype in scale_dtypes_of(weight):
        given = laid_out(with_scale_dtype(weight, dtype), padded)
        q = ng.QTensor(given.data, given.scale, given.block, given.format)
        assert q.scale is given.scale and q.to("cpu").scale is given.scale
        moved = q.to(device)
        assert moved.scale.dtype == dtype
        assert_same_numbers(moved.dequantize().cpu() + 0, reference.dequantize(q.data, q.scale, q.block) + 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(5, 32), (3, 70, 288), (2, 2, 3, 2880), (0, 64)], ids=str)
@pytest.mark.sanitize
def test_quantize_mxfp4_follows_its_formula(device, shape, dtype):
    w = random_values(shape, device, dtype) if shape[0] else torch.empty(shape, dtype=dtype, device=device)
    data, scale = reference.quantize_mxfp4(w)
    for layout in (torch.clone, misaligned, column_major):
        q = ng.quantize_mxfp4(layout(w))
        assert (q.format, q.block, q.shape, q.data.dtype) == ("e2m1", (1, 32), shape, torch.uint8)
        assert_same_bits(bits(q.scale), bits(scale))
        assert torch.equal(reference.from_e2m1(q.data), reference.from_e2m1(data))


def test_quantize_mxfp4_rounds_ties_to_even_and_never_saturates(device):
    w = torch.zeros(6, 32, device=device)
    w[0, :8] = torch.tensor([6, 0.25, 0.75, -1.25, 1.75, 2.5, -3.5, 5])
    w[1, 0], w[3, 0], w[4, 0], w[5, 0] = 6.001, 3 * 2.0**-127, 2.0**127, 3
    q = ng.quantize_mxfp4(w)
    assert bits(q.scale).flatten().tolist() == [127, 128, 0, 0, 252, 126]
    assert q.dequantize()[0, :8].tolist() == [6, 0, 1, -1, 2, 2, -4, 4]
    assert q.dequantize(torch.float64)[1:, 0].tolist() == [6, 0, 3 * 2.0**-127, 2.0**127, 3]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_what_is_not_finite_shows_in_its_groups_scale(device, value):
    w = torch.ones(2, 96, device=device)
    w[1, 40] = value
    assert bits(ng.quantize_mxfp4(w).scale).tolist() == [[125] * 3, [125, 255, 125]]


@pytest.mark.parametrize(
    ("value", "w"),
    [(r"\[4, 48\].*multiple of the group, 32", torch.ones(4, 48)), ("int32", torch.ones(4, 32).int())],
)
def test_refusals_of_quantize_mxfp4(value, w):
    with refused("w", value):
        ng.quantize_mxfp4(w)


MXFP8 = {"data": torch.ones(40, 64).to(E4M3), "format": "e4m3"}


@pytest.mark.parametrize(
    ("argument", "value", "change"),
    [
        ("data", "int8.*uint8 or torch.float4_e2m1fn_x2", {"data": torch.ones(40, 32, dtype=torch.int8)}),
        ("data", "48 values.*multiple of the group", {"data": torch.ones(40, 24, dtype=torch.uint8)}),
        ("data", "48 values.*multiple of the group", MXFP8 | {"data": torch.ones(40, 48).to(E4M3)}),
        ("block", r"\(1, 64\).*needs \(1, 32\)", {"block": (1, 64), "scale": scales(40, 4)}),
        ("block", r"\(32, 32\).*needs \(1, 32\)", {"block": (32, 32), "scale": scales(2, 2)}),
        ("block", r"\(32, 128\).*\(32, 32\)", MXFP8 | {"block": (32, 128), "scale": scales(2, 1)}),
        ("scale", "uint8.*float8_e8m0fnu", {"scale": bits(scales(40, 2))}),
        ("scale", "float32.*float8_e8m0fnu", {"scale": torch.ones(40, 2)}),
        ("scale", "bfloat16.*float8_e8m0fnu", MXFP8 | {"scale": torch.ones(40, 2).bfloat16()}),
        ("scale", "e8m0.*float32", {"data": torch.ones(40, 32, dtype=torch.int8), "format": "int4"}),
        ("scale", r"\[40, 1\].*needs \[40, 2\]", {"scale": scales(40, 1)}),
        ("scale", r"\[1, 2\].*needs \[2, 2\]", MXFP8 | {"block": (32, 32), "scale": scales(1, 2)}),
    ],
)
def test_refusals_of_a_qtensor(argument, value, change):
    usual = {"data": torch.ones(40, 32, dtype=torch.uint8), "scale": scales(40, 2), "block": (1, 32)}
    with refused(argument, value):
        ng.QTensor(**usual | {"format": "e2m1"} | change)


def test_activations_are_fp8_with_float32_scales(device):
    call = random_gemm(device, "dense", "row_mxfp4", 4, 8, 64)
    for value, a in [
        ("bfloat16.*float32", with_scale_dtype(call.a, torch.bfloat16)),
        ("1, 32", random_weight((4, 64), device, "mxfp8")),
        ("e2m1", random_weight((4, 64), device, "mxfp4")),
    ]:
        out = call.poisoned_out()
        with refused("a", value):
            call.but(a=a).run(out)
        assert is_poison(out)


def test_the_quantisers_make_float32_scales_in_fp8_blocks_only(device):
    x = torch.ones(4, 256, device=device)
    narrow = with_scale_dtype(quantized(x, ng.PER_ROW), torch.bfloat16)
    for argument, value, keywords in [
        ("scale", "bfloat16.*float32", {"scale": narrow.scale}),
        ("out", "bfloat16.*float32", {"out": narrow}),
        ("out", "bfloat16.*float32", {"out": narrow, "scale": narrow.scale.float()}),
        ("block", r"\(1, 32\)", {"block": (1, 32), "out": poisoned_qtensor(x.shape, ng.PER_ROW, device)}),
    ]:
        with refused(argument, value):
            ng.quantize(x, **{"block": ng.PER_ROW} | keywords)


@pytest.mark.parametrize("kind", ["grouped", "masked"])
def test_a_bias_has_one_row_or_one_for_each_group(device, kind):
    call = random_gemm(device, kind, "row_mxfp4", [2, 0, 1], 8, 32)
    with refused("bias", r"\[2, 8\].*\[G, N\]"):
        call.but(bias=torch.ones(2, 8, device=device)).run()
