"""Promises 5, 6 and 8 for GEMMs: exact results at every edge of a tile, a scale block and a pipeline."""

import itertools

import pytest
import torch

import narrowgauge as ng
from support.calls import FP8_LAYOUTS, LAYOUTS, whole_groups
from support.checks import assert_right
from support.gemms import (
    KINDS,
    MAIN_PAIRS,
    PAIRS,
    QUANTIZED_KINDS,
    ROWS,
    WEIGHT_ONLY_PAIRS,
    random_gemm,
    thinned,
    varied_gemms,
)
from support.memory import sliced

COLUMNS = [1, 2, 7, 8, 9, 16, 24, 56, 63, 64, 65, 72, 120, 127, 128, 129, 136, 184, 192, 200, 255, 256, 257]
COLUMNS += [264, 320, 384, 392, 512, 576, 777, 1032]
DEPTHS = [16, 32, 48, 64, 80, 112, 144, 192, 240, 320, 528, 704, 1040, 1552, 2112, 2880, 4096, 4112]
DEPTHS += range(128, 13 * 128 + 1, 128)
FEW_ROWS, MANY_ROWS = [1, 9, 16, 33, 64], [65, 130, 257]

every_kind = pytest.mark.parametrize("kind", KINDS)
every_main_loop = pytest.mark.parametrize("pair", PAIRS)


def with_few_and_many_rows(sizes):
    return [*zip(itertools.cycle(FEW_ROWS), sizes), *zip(itertools.cycle(MANY_ROWS), sizes)]


@every_kind
@every_main_loop
@pytest.mark.sanitize
def test_one_small_and_one_large_call(device, kind, pair):
    assert_right(varied_gemms(device, kind, pair, [(9, 136, 656), (150, 264, 272)]))


@every_kind
@every_main_loop
def test_rows_around_every_tile_height(device, kind, pair):
    shapes = [(rows, n, 272) for rows, n in zip(ROWS, itertools.cycle([200, 384, 264]))]
    assert_right(varied_gemms(device, kind, pair, thinned(device, shapes, 5)))


@every_kind
@every_main_loop
def test_columns_around_every_tile_width(device, kind, pair):
    shapes = [(rows, n, 144) for rows, n in with_few_and_many_rows(COLUMNS)]
    assert_right(varied_gemms(device, kind, pair, thinned(device, shapes, 6)))


@every_kind
@every_main_loop
def test_k_from_one_step_to_more_than_a_pipeline_holds(device, kind, pair):
    depths = sorted({whole_groups(k, pair.split("_")[1]) for k in DEPTHS})
    shapes = [(rows, 136, k) for rows, k in with_few_and_many_rows(depths)]
    assert_right(varied_gemms(device, kind, pair, thinned(device, shapes, 4)))


@every_kind
@every_main_loop
def test_a_cta_takes_many_tiles(device, kind, pair):
    # With 1, 3 or 7 blocks of K, successive tiles start at different stages of the pipeline.
    shapes = [(12, 1160, 128), (60, 776, 880), (300, 648, 384), (700, 520, 128)]
    cases = itertools.product([1, 2, 3, 5], [shapes]) if device.type == "cuda" else [(3, shapes[:1])]
    assert_right(
        call
        for max_sms, shapes in cases
        for call in varied_gemms(device, kind, pair, shapes, max_sms=max_sms)
    )


@pytest.mark.parametrize("kind", QUANTIZED_KINDS)
@pytest.mark.parametrize("b_layout", LAYOUTS)
def test_every_pair_of_scale_layouts(device, kind, b_layout):
    cases = itertools.product(FP8_LAYOUTS, [(20, 136, 400), (260, 264, 272)], ["", "_fast"])
    # The CPU has one path for all sizes, and no fast one.
    cases = [case for case in cases if device.type == "cuda" or (case[1][0] > 128 and not case[2])]
    assert_right(
        call
        for a_layout, shape, fast in cases
        for call in varied_gemms(device, kind, f"{a_layout}_{b_layout}{fast}", [shape])
    )


@pytest.mark.parametrize("b_layout", LAYOUTS)
def test_linear_beside_every_layout_of_weights(device, b_layout):
    for a_layout in ("row", "tensor"):
        shapes = [(3, 136, 400), (140, 136, 272)]
        assert_right(varied_gemms(device, "linear", f"{a_layout}_{b_layout}", shapes))


@every_main_loop
@pytest.mark.parametrize("kind", ["grouped", "masked"])
@pytest.mark.parametrize(
    "counts",
    [
        pytest.param(range(18), id="to-17"),
        pytest.param(range(66), id="to-65"),
        pytest.param([0, 0, *ROWS, 0, 0], id="every-height"),
        pytest.param([0] * 40 + [300] + [0] * 40, id="one-of-many"),
    ],
)
def test_groups_of_every_size_in_one_call(device, kind, pair, counts):
    counts = [counts[index] for index in torch.randperm(len(counts))]
    n, k = (264, 272) if device.type == "cuda" else (24, 64)
    for max_sms in thinned(device, [None, 3], 1):
        assert_right(varied_gemms(device, kind, pair, [(counts, n, k)], max_sms=max_sms))


@pytest.mark.parametrize("pair", [*MAIN_PAIRS, *WEIGHT_ONLY_PAIRS])
@pytest.mark.parametrize("kind", ["grouped", "banded", "masked"])
@pytest.mark.parametrize("groups", [1, 31, 33, 257, 1024])
def test_many_groups(device, kind, pair, groups):
    counts = (torch.randint(1, 6, (groups,)) * (torch.rand(groups) < 50 / groups)).tolist()
    counts[-1] = 20
    assert_right(varied_gemms(device, kind, pair, [(counts, 8, 64)]))


@pytest.mark.parametrize("pair", [*MAIN_PAIRS, *WEIGHT_ONLY_PAIRS])
@pytest.mark.parametrize("kind", ["grouped", "banded", "masked"])
@pytest.mark.parametrize("expected_rows", [1, 20, 100, 10**6])
def test_a_wrong_hint_never_changes_what_is_computed(device, kind, pair, expected_rows):
    shapes = [([3, 0, 270, 70], 136, 144)]
    assert_right(varied_gemms(device, kind, pair, shapes, expected_rows=expected_rows))


@pytest.mark.parametrize("pair", [*MAIN_PAIRS, *WEIGHT_ONLY_PAIRS])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("kind", ["grouped", "banded", "masked"])
def test_counts_and_offsets_are_clamped(device, kind, pair, dtype):
    # Cut to 32 bits, the first two int64 values would be small, valid numbers.
    huge, negative = (2**31 - 1, -(2**31)) if dtype == torch.int32 else (2**32 + 1, 2 - 2**32)
    most = torch.iinfo(dtype).max
    entries = {
        "grouped": [
            [0, 0, 0, 0, 0],
            [7, 20, 20, 150, 160],
            [-5, 30, 10, 140, 9999],
            [negative, 3, huge, 5, most],
            [100, 50, 20, 0, 130],
            [huge] * 5,
        ],
        "banded": [[-1] * 5, [3, 3, 0, 3, 0], [4, 2, -2, huge, 1], [negative, most, 1, 1024, -1]],
        "masked": [[0] * 4, [140] * 4, [141, -1, 9999, 3], [huge, negative, most, -most]],
    }[kind]
    assert_right(
        random_gemm(device, kind, pair, 140, 72, 144)
        .but(groups=torch.tensor(values, dtype=dtype, device=device), note=f"groups {values}")
        .with_unused_parts_poisoned()
        for values in entries
    )


@pytest.mark.parametrize("pair", [*MAIN_PAIRS, *WEIGHT_ONLY_PAIRS])
def test_a_large_buffer_with_few_live_rows(device, pair):
    for kind, expected_rows in itertools.product(["grouped", "masked"], [None, 4]):
        call = random_gemm(device, kind, pair, [5, 0, 17, 1], 136, 144, spare=1007)
        assert_right(call.with_unused_parts_poisoned().with_options(expected_rows=expected_rows))


@every_kind
@pytest.mark.parametrize("pair", ["group_block", "row_int4"])
def test_no_rows(device, kind, pair):
    call = random_gemm(device, kind, pair, 3, 24, 128)
    call = call.but(a=sliced(call.a, (..., slice(0), slice(None))))
    if kind == "banded":
        call = call.but(groups=call.groups[:0])
    for _, forced in [(None, call), *call.under_every_plan()]:
        out = forced.run()
        assert (out.shape, out.dtype, out.device) == (call.out_shape, torch.bfloat16, call.device)
        assert forced.run(out) is out


@pytest.mark.parametrize("leading", [(), (1,), (2, 5), (2, 1, 3), (0, 4)], ids=str)
def test_linear_keeps_the_leading_axes(device, leading):
    call = random_gemm(device, "linear", "group_block", 10, 24, 144)
    rows = torch.Size(leading).numel()
    out = ng.linear(call.a[:rows].view(*leading, 144), call.b)
    assert torch.equal(out, call.expected()[:rows].view(*leading, 24).bfloat16())
