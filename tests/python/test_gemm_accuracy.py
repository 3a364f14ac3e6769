"""Promises 1 and 2 for GEMMs: the checkpoint's own arithmetic, and accuracy against float64."""

import pytest
import torch

import narrowgauge as ng
from support import reference
from support.calls import INT4_LAYOUTS, LAYOUTS, stored, uneven_factors
from support.checks import assert_right, locate, run_into_poison
from support.gemms import (
    KINDS,
    OUT_DTYPES,
    PAIRS,
    Gemm,
    random_gemm,
    thinned,
    with_bias,
)
from support.memory import bits
from support.reference import E4M3

PROMOTED_PAIRS = ["group_block", "row_row", "tensor_tensor", "tensor_row", "row_int4", "group_int4g64"]

few_and_many_rows = pytest.mark.parametrize("rows", [3, 200])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pair", PROMOTED_PAIRS)
@pytest.mark.parametrize("data", ["normal", "positive"])
def test_within_the_promised_bounds(device, data, pair, kind):
    shapes = [(1, 16, 16), (7, 256, 7168), (40, 16, 1040), (150, 136, 2064), (130, 7, 144)]
    shapes = [*shapes, (300, 512, 8192)] if device.type == "cuda" else [(7, 16, 4112), (40, 24, 144)]
    assert_right(
        with_bias(random_gemm(device, kind, pair, *shape, data=data, out_dtype=out_dtype))
        for shape, out_dtype in zip(shapes, [torch.bfloat16, torch.bfloat16, torch.float32] * 2, strict=False)
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pair", PROMOTED_PAIRS)
def test_fast_accumulate_on_normal_data(device, pair, kind):
    shapes = thinned(device, [(7, 64, 4096), (130, 64, 1040)], 1)
    assert_right(random_gemm(device, kind, f"{pair}_fast", *shape, data="normal") for shape in shapes)


@few_and_many_rows
@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("out_dtype", OUT_DTYPES, ids=str)
def test_bias_is_added_in_fp32_before_the_one_rounding(device, out_dtype, pair, rows):
    call = random_gemm(device, "dense", pair, rows, 136, 144, out_dtype=out_dtype)
    finer_than_fp16 = torch.randint(-(2**15), 2**15, (136,), device=device) / 64
    assert_right([call.but(bias=finer_than_fp16), *(with_bias(call, dtype) for dtype in OUT_DTYPES[:2])])


@few_and_many_rows
@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("dtype", OUT_DTYPES, ids=str)
def test_groups_share_one_bias_and_other_rows_do_not_get_it(device, dtype, pair, rows):
    call = random_gemm(device, "grouped", pair, rows, 136, 144, spare=3)
    bias = torch.randint(-99, 100, (136,), device=device).to(dtype) / 4
    assert_right(call.but(bias=bias).with_unused_parts_poisoned())


def every_e4m3_value(shape, device):
    """Each column, like each row, holds a run of the codes; zero stands in for the two NaNs."""
    codes = (torch.arange(shape[0], device=device)[:, None] + torch.arange(shape[1], device=device)) % 256
    return codes.masked_fill(codes % 128 == 127, 0).to(torch.uint8).view(E4M3).float()


def one_hot_rows(shape, device):
    return torch.eye(shape[1], device=device)[(torch.arange(shape[0], device=device) * 37) % shape[1]]


@pytest.mark.parametrize("rows", [16, 256])
@pytest.mark.parametrize("pair", PROMOTED_PAIRS)
@pytest.mark.parametrize("varied", ["a", "b"])
def test_every_value_and_every_bit_of_a_scale_is_used(device, varied, pair, rows):
    # Each sum has one term, so only the FP32 products of the scales may round.
    a_layout, b_layout = pair.split("_")
    a, b = one_hot_rows((rows, 256), device), one_hot_rows((256, 256), device)
    if varied == "a":
        a = every_e4m3_value(a.shape, device)
    else:
        b = every_e4m3_value(b.shape, device)
        b = bits(b.to(E4M3)).int() % 16 - 8 if b_layout in INT4_LAYOUTS else b
    a, b = (
        stored(values, uneven_factors(reference.scale_shape(values.shape, LAYOUTS[name]), device), name)
        for values, name in [(a, a_layout), (b, b_layout)]
    )
    call = Gemm("dense", a, b, out_dtype=torch.float32)
    expected = call.expected()
    for _, forced in call.under_every_plan():
        out = run_into_poison(forced)
        wrong = ~((out - expected).abs() <= 2.0**-22 * expected.abs())
        assert not wrong.any(), f"{forced}: {locate(wrong, out, expected)}"


@few_and_many_rows
@pytest.mark.parametrize("kind", ["dense", "grouped", "masked"])
@pytest.mark.parametrize("pair", PROMOTED_PAIRS)
def test_sums_are_carried_in_fp32_between_blocks(device, pair, kind, rows):
    # The outer blocks of K cancel. A tensor core's narrow accumulator would lose the middle one beside them.
    call = random_gemm(device, kind, pair, rows, 72, 384, data="ones")
    bits(call.a.data).copy_(bits(torch.tensor([256.0, 2.0**-5, -256.0]).repeat_interleave(128).to(E4M3)))
    assert call.expected().max() == 4
    assert_right(call)


@few_and_many_rows
@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize(("a_power", "b_power"), [(-27, 24), (60, -60), (-100, 100), (30, 30), (-40, -40)])
def test_scales_far_from_one(device, a_power, b_power, pair, rows):
    call = random_gemm(device, "dense", pair, rows, 72, 272)
    call.a.scale.mul_(2.0**a_power)
    call.b.scale.mul_(2.0**b_power)
    assert_right(call)


@few_and_many_rows
@pytest.mark.parametrize("pair", PAIRS)
def test_negative_and_zero_scales(device, pair, rows):
    call = random_gemm(device, "masked", pair, rows, 136, 400)
    for scale in (call.a.scale, call.b.scale):
        scale.sub_(0.5)
    assert_right(call)


@few_and_many_rows
@pytest.mark.parametrize("pair", PAIRS)
def test_only_the_result_is_rounded_to_fp16(device, pair, rows):
    call = random_gemm(device, "dense", pair, rows, 72, 256, data="ones", out_dtype=torch.float16)
    call.b.scale.mul_(512)
    bias = torch.arange(72, device=device) * 2048.0 - 2**17  # leaves some sums in range, and others infinite
    assert_right(call.but(bias=bias))


@few_and_many_rows
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("pair", ["tensor_block", "tensor_tensor", "tensor_row", "tensor_int4"])
def test_a_static_scale_saturates(device, pair, dtype, rows):
    call = random_gemm(device, "linear", pair, rows, 72, 272, data="normal", out_dtype=dtype)
    assert_right(call.but(input_scale=torch.tensor(0.002, device=device)))


@pytest.mark.parametrize("rows", [1, 16, 200])
@pytest.mark.parametrize(
    ("b_layout", "second_group"), [("block", 128), ("row", 0), ("tensor", 0), ("int4", 0)]
)
def test_linear_quantises_by_group_only_beside_blocks(device, b_layout, second_group, rows):
    # A scale for the whole row rounds the second group of x to zero.
    call = random_gemm(device, "linear", f"row_{b_layout}", rows, 24, 256, data="ones")
    call.a[:, 0] = 448 * 2.0**20
    bits(call.b.data)[:, : call.b.data.shape[1] // 2] = 0
    for _, forced in call.under_every_plan():
        assert (run_into_poison(forced) == second_group).all(), forced


@pytest.mark.parametrize("kind", ["dense", "grouped", "masked"])
def test_a_result_has_the_dtype_asked_for(device, kind):
    call = random_gemm(device, kind, "group_block", 5, 24, 144)
    live, expected = call.live_rows(), call.expected()
    assert call.function(*call.args).dtype == torch.bfloat16
    for dtype in OUT_DTYPES:
        out = call.function(*call.args, out_dtype=dtype)
        assert (out.dtype, out.shape, out.is_contiguous()) == (dtype, call.out_shape, True)
        assert torch.equal(out[live], expected.to(dtype)[live])


def test_the_library_quantises_what_it_then_multiplies(device):
    x, w = torch.randn(40, 512, device=device), torch.randn(136, 512, device=device)
    a = ng.quantize(x, ng.PER_GROUP)
    for b, loss in [(ng.quantize(w, ng.PER_BLOCK), 0.05), (ng.quantize_int4(w), 0.15)]:
        assert (ng.gemm(a, b) - x @ w.T).norm() < loss * (x @ w.T).norm()
