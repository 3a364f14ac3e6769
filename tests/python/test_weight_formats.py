"""int4 in groups of 32, MXFP4, MXFP8, and scales in their stored dtype: a few telling calls under every plan."""

import dataclasses
import itertools
import math

import pytest
import torch

import narrowgauge as ng
from support import reference
from support.calls import (
    LAYOUTS,
    SCALE_DTYPES,
    layers_of_each_kind,
    random_weight,
    stored,
    whole_numbers,
    with_scale_dtype,
)
from support.checks import assert_right, assert_same_bits, locate, run_into_poison
from support.gemms import KINDS, Gemm, random_gemm, thinned, varied_gemms, with_bias
from support.memory import (
    at_an_odd_offset,
    bits,
    column_major,
    every_other,
    laid_out,
    misaligned,
    transposed,
    unchanged,
)
from support.reference import E4M3, E8M0

FORMATS = ["int4g32", "mxfp4", "mxfp8", "mxfp8b32"]
every_format = pytest.mark.parametrize("format", FORMATS)
mx_formats = pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])

# Hopper folds exponents that lie within 11 binades of the largest in their 128 columns, and moves its window as
# they drift along a row.
spreads = pytest.mark.parametrize("spread", [11, 12, 13, 40])
ROWS = [9, 40, 150]
LEAST, MOST = -127, 127  # exponents of e8m0


def any_codes(shape, device, format):
    """Values of every code that is a number. The scales are 1."""
    weight = stored(torch.zeros(shape, device=device), 1, format)
    codes = bits(weight.data).random_(256)
    if weight.format == "e4m3":
        codes.masked_fill_(codes % 128 == 127, 0)
    return weight


def small_codes(shape, device, format):
    """Any 32 of them have an exact sum, even in a tensor core."""
    return any_codes(shape, device, format) if format == "mxfp4" else whole_numbers(shape, device, format, 4)


def with_exponents(weight, exponents):
    return dataclasses.replace(weight, scale=reference.to_e8m0(exponents))


def exact_gemm(a_values, b, note):
    a = stored(a_values, 1, "row")
    return Gemm("dense", a, b, out_dtype=torch.float32, exact=True, note=note)


def one_hot_rows(rows, k, device):
    return torch.eye(k, device=device)[torch.arange(rows, device=device) * 37 % k]


def rows_within_one_group(rows, k, device):
    """Row m is zero outside group m of K, so that no larger group can hide a smaller one."""
    groups = torch.arange(k, device=device) // 32
    inside = groups == torch.arange(rows, device=device)[:, None] % (k // 32)
    return torch.randint(-2, 3, (rows, k), device=device) * inside


@every_format
@pytest.mark.sanitize
def test_each_weight_meets_its_own_column_and_scale(device, format):
    # Each sum has one term: result [m, n] is weight [n, 37 m mod K].
    def call(rows, k):
        scale = random_weight((136, k), device, format).scale
        b = dataclasses.replace(any_codes((136, k), device, format), scale=scale)
        return exact_gemm(one_hot_rows(rows, k, device), b, "one-hot rows")

    assert_right(call(rows, k) for rows, k in [(16, 128), (64, 288), (288, 288)])


@every_format
@pytest.mark.parametrize("kind", KINDS)
def test_gemms(device, kind, format):
    # Rows of 9 and of 90 scales start at any byte, and end within a K tile.
    shapes = [(1, 24, 32), (9, 136, 288), (16, 264, 2880), (33, 128, 1024), (70, 200, 96), (300, 264, 288)]
    pairs = [f"{a_layout}_{format}" for a_layout in ("row", "group", "tensor")]
    assert_right(
        call
        for pair, shape in thinned(device, zip(itertools.cycle(pairs), shapes), 3)
        for call in varied_gemms(device, kind, pair, [shape])
    )


@every_format
@pytest.mark.parametrize("data", ["normal", "positive"])
def test_gemms_are_within_the_promised_bounds(device, data, format):
    shapes = thinned(device, [(7, 256, 7168), (150, 136, 2880)], 1)
    assert_right(random_gemm(device, "dense", f"row_{format}", *shape, data=data) for shape in shapes)


@every_format
@pytest.mark.parametrize(("hidden", "intermediate"), [(256, 128), (1024, 288), (96, 32)])
def test_layers(device, hidden, intermediate, format):
    batches = (1, 4, 16, 300)
    assert_right(layers_of_each_kind(device, format, batches, hidden=hidden, intermediate=intermediate))


@pytest.mark.usefixtures("release_memory")
@pytest.mark.parametrize("format", FORMATS[:3])
def test_layers_as_wide_as_gpt_oss(device, format):
    experts = 3 if device.type == "cuda" else 1
    calls = layers_of_each_kind(device, format, (1, 16, 300), experts=experts, hidden=2880, intermediate=2880)
    assert_right(calls if device.type == "cuda" else next(calls))


SCALE_LAYOUTS = [unchanged, misaligned, at_an_odd_offset, every_other, transposed, column_major]
every_scale_dtype = pytest.mark.parametrize(
    ("format", "dtype"),
    [
        *itertools.product(["block", "row", "tensor"], SCALE_DTYPES[1:]),
        *itertools.product(["int4", "int4g64"], SCALE_DTYPES[1:3]),
        *itertools.product(["int4g32"], SCALE_DTYPES[:3]),
        *itertools.product(FORMATS[1:], [E8M0]),
    ],
    ids=str,
)


def with_scales(call, dtype, layout):
    return call.with_weights(lambda weight: laid_out(with_scale_dtype(weight, dtype), unchanged, layout))


@every_scale_dtype
def test_a_gemm_reads_scales_of_any_dtype_at_any_strides(device, format, dtype):
    pair = f"{'group' if format == 'block' else 'row'}_{format}"
    cases = [("dense", (5, 264, 288)), ("masked", (140, 136, 1024))]
    assert_right(
        with_scales(random_gemm(device, kind, pair, *shape), dtype, layout)
        for layout, (kind, shape) in thinned(device, itertools.product(SCALE_LAYOUTS, cases), 4)
    )


@every_scale_dtype
def test_a_layer_reads_scales_of_any_dtype_at_any_strides(device, format, dtype):
    calls = list(layers_of_each_kind(device, format, (16, 150), hidden=512, intermediate=288))
    cases = itertools.product(SCALE_LAYOUTS, calls)
    assert_right(with_scales(call, dtype, layout) for layout, call in thinned(device, cases, 3))


@mx_formats
@spreads
@pytest.mark.parametrize("where", ["everywhere", "in one tile of a few rows"])
def test_groups_far_apart_in_a_gemm(device, where, spread, format):
    def call(rows, k):
        n, group = torch.arange(200, device=device)[:, None], torch.arange(k // 32, device=device)
        tile = group // 4
        far = (n % 67 == 3) & (tile == 1) | (where == "everywhere")
        below = torch.tensor([0, spread, spread // 2, 1], device=device)[(n + tile + group) % 4]
        exponents = (7 * n + 3 * tile) % 41 - 20 - torch.where(far, below, below % 3)
        b = with_exponents(small_codes((200, k), device, format), exponents)
        return exact_gemm(rows_within_one_group(rows, k, device), b, f"row m is in group m mod {k // 32}")

    assert_right(call(rows, k) for rows, k in zip(ROWS, [288, 1024, 288], strict=True))


@mx_formats
@pytest.mark.parametrize(
    "exponents",
    [(LEAST, MOST), (LEAST, 0), (LEAST, LEAST + 11), (LEAST, LEAST), (MOST - 11, MOST), (MOST, MOST)],
    ids=str,
)
def test_the_least_and_the_largest_scale(device, exponents, format):
    # Weights up to 1.5 are finite in FP32 under any scale, and each sum has one term.
    def call(rows):
        values = torch.randint(-3, 4, (136, 288), device=device) / 2
        chosen = torch.tensor(exponents, device=device)[torch.randint(2, (136, 9), device=device)]
        b = with_exponents(stored(values, 1, format), chosen)
        return exact_gemm(one_hot_rows(rows, 288, device), b, f"one-hot rows, exponents {exponents}")

    assert_right(call(rows) for rows in ROWS)


@mx_formats
@spreads
@pytest.mark.parametrize("name", ["gate_up", "down"])
def test_groups_far_apart_in_a_layer(device, name, spread, format):
    def with_large_groups_over_zeros(call):
        weight = getattr(call.experts, name)
        group = torch.arange(weight.scale.shape[2], device=device)
        large = group % 4 == group // 4 % 4
        usual = bits(weight.scale).float().mean().round()
        bits(weight.scale).copy_(usual + spread * large)
        zeros = large.repeat_interleave(32)
        if name == "gate_up":
            call.x.masked_fill_(zeros, 0)
        else:
            bits(call.experts.gate_up.data)[:, len(zeros) :].masked_fill_(zeros[:, None], 0)
        return call

    calls = layers_of_each_kind(device, format, (8, 150), hidden=544, intermediate=288)
    assert_right(map(with_large_groups_over_zeros, calls))


def zero_some_groups(weight):
    """As a quantiser stores them: with the least scale. Every fifth row is all zero."""
    zero = torch.rand(weight.scale.shape, device=weight.data.device) < 0.3
    zero[..., 2::5, :] = True
    bits(weight.scale).masked_fill_(zero, 0)
    groups = bits(weight.data).unflatten(-1, (zero.shape[-1], -1))
    groups.masked_fill_(zero[..., None], 0x80)  # 0 and -0
    return weight


@mx_formats
def test_groups_of_zeros_with_the_least_scale(device, format):
    gemms = [random_gemm(device, "dense", f"row_{format}", rows, 136, 544) for rows in ROWS]
    layers = layers_of_each_kind(device, format, (8, 150), hidden=544, intermediate=288)
    assert_right(call.with_weights(zero_some_groups) for call in itertools.chain(gemms, layers))


@every_format
@pytest.mark.parametrize("group", [0, 6, 8])
def test_a_scale_that_is_nan_reaches_its_own_columns_only(device, group, format):
    height = LAYOUTS[format][0]
    for rows in thinned(device, ROWS, 1):
        clean = with_bias(random_gemm(device, "dense", f"row_{format}", rows, 136, 288))
        spoiled = clean.but(b=laid_out(clean.b, unchanged, torch.clone))
        bits(spoiled.b.scale)[41 // height, group] = 255 if format.startswith("mx") else -1
        reached = torch.arange(136, device=device) // height == 41 // height
        expected = clean.expected().masked_fill(reached, math.nan).to(clean.out_dtype)
        for _, forced in spoiled.under_every_plan():
            out = run_into_poison(forced)
            wrong = torch.where(reached, ~out.isnan(), out != expected)
            assert not wrong.any(), f"{forced}: {locate(wrong, out, expected)}"


def test_a_neighbours_far_group_does_not_make_a_row_depend_on_the_batch(device):
    exponents = torch.full((256, 32), 11, device=device)
    exponents[128:, 5] = LEAST
    b = with_exponents(any_codes((256, 1024), device, "mxfp4"), exponents)
    a = ng.quantize(torch.randn(100, 1024, device=device), ng.PER_ROW)
    call = Gemm("dense", a, b, out_dtype=torch.float32).with_options(batch_invariant=True)
    expected = run_into_poison(call)[:8]
    few = call.but(a=ng.QTensor(a.data[:8], a.scale[:8], a.block))
    for plan, forced in few.under_every_plan():
        assert_same_bits(run_into_poison(forced), expected, plan)


def test_mxfp4_may_have_torchs_own_dtype(device):
    def viewed(weight):
        return dataclasses.replace(weight, data=weight.data.view(torch.float4_e2m1fn_x2))

    calls = [random_gemm(device, kind, "row_mxfp4", 5, 24, 96) for kind in ("linear", "masked")]
    for call in [*calls, *layers_of_each_kind(device, "mxfp4", (64,), hidden=96, intermediate=32)]:
        assert_same_bits(run_into_poison(call.with_weights(viewed)), run_into_poison(call))


@pytest.mark.parametrize(
    ("format", "byte", "scale", "expected"),
    [
        ("e2m1", 0x97, 126, 16 * (6 - 0.5 * 2) / 2),
        ("e2m1", 0x3C, 130, 16 * (-2 + 1.5 * 2) * 8),
        ("e4m3", 0x44, 120, 16 * (3 + 3 * 2) / 128),
    ],
)
def test_answers_worked_out_by_hand(device, format, byte, scale, expected):
    x = torch.tensor([[1.0, 2.0] * 16], dtype=torch.bfloat16, device=device)
    data = torch.full((8, 16 if format == "e2m1" else 32), byte, dtype=torch.uint8, device=device)
    scales = torch.full((8, 1), scale, dtype=torch.uint8, device=device).view(E8M0)
    w = ng.QTensor(data if format == "e2m1" else data.view(E4M3), scales, (1, 32), format)
    assert ng.linear(x, w).tolist() == [[expected] * 8]
