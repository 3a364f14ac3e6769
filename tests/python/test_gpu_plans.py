"""Plans that the GPU's back end may choose for some shape, beyond the few that `plans` lists for each."""

import itertools

import pytest
import torch

import narrowgauge as ng
from support.calls import random_call, random_values, random_weight
from support.checks import assert_right, assert_same_bits, run_guarded, run_into_poison
from support.gemms import PAIRS, QUANTIZED_KINDS, random_gemm, random_operation, varied_gemms
from support.memory import misaligned, padded

HOPPER_TILES = [f"tile_m={w} tile_n={c}" for w in [16, 32, 64, 128, 144] for c in [128, 192, 256]]
HOPPER_TILES += [f"tile_m=128 tile_n={c}" for c in [64, 96, 160]]
HOPPER_TILES += ["tile_m=96 tile_n=256"]
PORTABLE_TILES = [f"tile_m={w}" for w in [16, 32, 64, 128]]

# For each kind of plan, the fields to combine.
SPLITS = {
    "sm90-gemm": [
        HOPPER_TILES,
        [f"split_k={split}" for split in range(1, 5)],
        ["multicast=1", "multicast=2"],
    ],
    "portable-gemm": [PORTABLE_TILES, [f"split_k={split}" for split in [1, 2, 3, 4, 8, 13]]],
}
PIPELINES = {
    "sm90-gemm": [HOPPER_TILES, ["split_k=1"], ["stages=3 ctas=2", "stages=4 ctas=6 raster=3"]],
    "portable-gemm": [PORTABLE_TILES, ["stages=2 split_k=1", "stages=2 split_k=3", "stages=3 split_k=1"]],
    "portable-layer": [
        PORTABLE_TILES,
        ["stages=2", "stages=3"],
        ["up_split_k=1 down_split_k=1", "up_split_k=1 down_split_k=2", "up_split_k=3 down_split_k=1"],
    ],
}
RINGS = {
    "sm90-gemm": [HOPPER_TILES, ["multicast=1", "multicast=2"], ["stages=3 ctas=4", "stages=4 ctas=2"]],
    "portable-gemm": [PORTABLE_TILES, ["stages=2", "stages=3"]],
}


def kind_of_plan(call):
    chosen = call.plans()[0].split()[0]
    return chosen if chosen.startswith("portable") else "sm90-gemm"


def those_that_serve(fields):
    """Returns a function that completes each combination of the fields, for a call that it can serve."""

    def plans(call):
        kind, served = kind_of_plan(call), set()
        for combination in itertools.product(*fields[kind]):
            try:
                served.add(call.with_options(plan=" ".join([kind, *combination])).plans()[0])
            except ValueError as error:
                assert "cannot serve" in str(error)
        assert served, f"no plan serves {call}"
        return sorted(served)

    return plans


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("shape", [(5, 264, 1040), (70, 135, 1552), (200, 136, 1024)], ids=str)
def test_every_tile_and_split(gpu, shape, pair):
    assert_right(varied_gemms(gpu, "dense", pair, [shape]), plans=those_that_serve(SPLITS))


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("kind", [*QUANTIZED_KINDS, "masked_moe"])
def test_every_tile_with_a_short_pipeline_and_few_ctas(gpu, kind, pair):
    call = random_operation(gpu, kind, pair, 530, 400, 656)
    if kind_of_plan(call).startswith("portable"):
        # A split's sums must fit the workspace, and these plans have no field for the number of blocks.
        call = random_operation(gpu, kind, pair, 200, 400, 656).with_options(max_sms=3)
    assert_right(call.with_unused_parts_poisoned(), plans=those_that_serve(PIPELINES))


@pytest.mark.parametrize("k", [128, 256, 384, 640])
@pytest.mark.parametrize("pair", ["group_block", "row_row"])
@pytest.mark.parametrize("kind", QUANTIZED_KINDS)
def test_tiles_that_follow_each_other_closely(gpu, kind, pair, k):
    """A tile's output leaves through its last stage, while the next ones are loaded and multiplied."""
    call = random_gemm(gpu, kind, pair, 530, 1000, k).with_unused_parts_poisoned()
    call = call.with_options(batch_invariant=True)
    assert_right(call, plans=lambda call: call.plans()[:1])
    expected = run_into_poison(call)
    for plan in those_that_serve(RINGS)(call):
        assert_same_bits(run_into_poison(call.with_options(plan=plan)), expected, plan)


def lean_plans(call):
    """Where there is none, as on the portable back end or for strided scales, the chosen plan."""
    if not any(plan.startswith("sm90-lean") for plan in call.plans()):
        return call.plans()[:1]
    shapes = [
        "",
        " strips=16 stages=2",
        " strips=3 split_k=5 stages=4 prefetch=0",
        " strips=2 split_k=1 stages=1",
    ]
    return [f"sm90-lean{fields}" for fields in [*shapes, " strips=2 split_k=8 stages=2"]]


def gemv_plans(call):
    """On the portable back end, the chosen plan."""
    if kind_of_plan(call) != "sm90-gemm":
        return call.plans()[:1]
    return ["sm90-gemv", "sm90-gemv depth=2"]


LEAN_SHAPES = [(1, 1, 16), (1, 135, 4112), (8, 40, 2064), (9, 150, 400), (16, 33, 1040)]


@pytest.mark.parametrize("pair", ["group_block", "row_row", "tensor_tensor", "block_group"])
@pytest.mark.parametrize("kind", ["dense", "linear"])
def test_the_lean_kernel_at_each_height_and_edge(gpu, kind, pair):
    assert_right(
        varied_gemms(gpu, kind, pair, [*LEAN_SHAPES, (17, 33, 144), (32, 130, 656)]), plans=lean_plans
    )


@pytest.mark.parametrize(
    "pair",
    [f"{a}_{b}" for a in ("group", "bf16", "fp16") for b in ("block", "int4", "int4g64", "int4g32", "mxfp4")]
    + [
        f"{a}_{b}"
        for a in ("bf16", "fp16")
        for b in ("row", "int4z", "int4g64z", "int4g32z", "nvfp4", "nvfp4r")
    ],
)
def test_the_lean_kernel_in_each_format_with_scales_in_poison(gpu, pair):
    calls = (
        random_gemm(gpu, "dense", pair, *shape).with_layouts(padded, misaligned) for shape in LEAN_SHAPES
    )
    assert_right(calls, plans=lean_plans)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("layout", "block"), [("block", ng.PER_GROUP), ("row", ng.PER_ROW), ("tensor", ng.PER_TENSOR)]
)
@pytest.mark.parametrize(("plans", "rows"), [(lean_plans, 7), (gemv_plans, 1)], ids=["lean", "gemv"])
def test_small_kernels_quantise_as_quantize_does(gpu, plans, rows, layout, block, dtype):
    """Through an identity matrix, so that no order of sums can matter."""
    call = random_gemm(gpu, "linear", "group_block", rows, 80, 2560)
    x, w = random_values((7, 2560), gpu, dtype), random_weight((2560, 2560), gpu, layout)
    w.data.copy_(torch.eye(2560, device=gpu))
    w.scale.fill_(1)
    x[1], x[2, 2300], x[3, 5], x[4, :128] = 0, torch.nan, torch.inf, 1e-7
    scale = torch.tensor(-0.004, device=gpu) if block == ng.PER_TENSOR else None
    options = ng.Options(plan=plans(call)[0])
    for part in x.split(rows):
        apart = ng.gemm(ng.quantize(part, block, scale=scale), w, out_dtype=dtype)
        fused = ng.linear(part, w, input_scale=scale, options=options)
        torch.testing.assert_close(fused, apart, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("pair", ["row_int4", "tensor_int4"])
@pytest.mark.parametrize("kind", ["dense", "linear"])
@pytest.mark.parametrize(
    "shape", [(1, 8, 256), (70, 136, 256), (530, 1000, 640), (2100, 2568, 1152)], ids=str
)
def test_converted_weights_give_the_bits_of_decoded_ones(gpu, shape, kind, pair, out_dtype):
    call = random_gemm(gpu, kind, pair, *shape, data="normal", out_dtype=out_dtype)
    call = call.with_options(batch_invariant=True)
    assert_right(call)
    if kind_of_plan(call) == "sm90-gemm":
        expected = run_into_poison(call.with_options(plan="sm90-gemm"))
        for plan, sms in itertools.product(["sm90-convert", "sm90-convert pass=384"], [None, 5]):
            assert_same_bits(run_into_poison(call.with_options(plan=plan, max_sms=sms)), expected, plan)


@pytest.mark.parametrize("pair", ["group_block", "row_row", "tensor_tensor"])
def test_the_gemv_kernel_at_each_depth(gpu, pair):
    shapes = [(1, 16, 512), (1, 272, 4096), (1, 144, 8192)]
    assert_right(varied_gemms(gpu, "linear", pair, shapes), plans=gemv_plans)


def slice_plans(call):
    """On the portable back end, and beside scales that are not FP32, the chosen plan."""
    if not any(plan.startswith("sm90-slices") for plan in call.plans()):
        return call.plans()[:1]
    splits = [2] if call.a.shape[1] > 4096 else [1, 2]
    widest = 48 if call.a.shape[0] > 32 else 64
    return [f"sm90-slices tile_n={tile_n} split_k={split}" for tile_n in (8, 24, widest) for split in splits]


@pytest.mark.parametrize("pair", ["group_block", "row_row", "tensor_tensor", "block_group"])
@pytest.mark.parametrize("kind", ["dense", "linear"])
def test_the_slice_kernel_at_each_height_and_edge(gpu, kind, pair):
    shapes = [
        (1, 1, 16),
        (3, 135, 4112),
        (8, 40, 2064),
        (9, 150, 400),
        (16, 264, 128),
        (17, 33, 144),
        (32, 136, 1680),
        (33, 135, 272),
        (50, 8, 128),
        (64, 200, 1168),
    ]
    assert_right(varied_gemms(gpu, kind, pair, shapes), plans=slice_plans)
    calls = (
        random_gemm(gpu, kind, pair, rows, 136, 640).with_layouts(padded, misaligned) for rows in (25, 41)
    )
    assert_right(calls, misaligned, slice_plans)


@pytest.mark.parametrize("top_k", [1, 3, 8])
@pytest.mark.parametrize("extra", [-500, 0, 1])
def test_wide_slabs_give_the_same_bits_for_any_share_of_live_pairs(gpu, top_k, extra):
    """The ring has two N tiles for every pair, so with up to a third of them live it has room for six."""
    call = random_call(gpu, tokens=3000, top_k=top_k, experts=8, hidden=1792, intermediate=128)
    dead = torch.randperm(call.ids.numel(), device=gpu).view_as(call.ids) >= 1000 * top_k + extra
    call = call.but(ids=call.ids.masked_fill(dead, -1)).with_unused_parts_poisoned()
    assert_right(call, plans=lambda call: call.plans()[:1])
    if call.plans()[0].startswith("sm90"):
        expected = run_into_poison(call)
        for fields in [
            "",
            " sorters=1 in_l2=1",
            " sorters=7 combine=3 count_first=0",
            " sorters=40 count_first=1",
        ]:
            plan = f"sm90-tiles slab=1 ring=2 sparse_slab=3{fields}"
            assert_same_bits(run_guarded(call.with_options(plan=plan)), expected, plan)


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("tokens", "experts"), [(102, 7), (103, 1023), (512, 1024), (513, 130)])
def test_every_way_to_sort_gives_the_same_bits(gpu, tokens, experts, id_dtype):
    """One CTA takes up to 2560 pairs in rounds of 512. Here a fifth of them are dead."""
    call = random_call(gpu, tokens=tokens, top_k=5, experts=experts, hidden=128, intermediate=128)
    dead = torch.rand(call.ids.shape, device=gpu) < 0.2
    call = call.but(ids=call.ids.masked_fill(dead, -1).to(id_dtype))
    assert_right(call, plans=lambda call: call.plans()[:1])
    if call.plans()[0].startswith("sm90"):
        expected = run_into_poison(call)
        for fields in ["sorters=1 tile_m=16 combine=2", "sorters=2", "sorters=1 count_first=1"]:
            plan = f"sm90-tiles {fields}"
            assert_same_bits(run_guarded(call.with_options(plan=plan)), expected, plan)


def test_many_rows_of_int4_may_go_to_a_misaligned_output(gpu):
    """The plan that converts the weights once is chosen for these, and cannot store there."""
    call = random_gemm(gpu, "dense", "row_int4", 8192, 4096, 2048, data="normal")
    out = torch.empty(4 + 8192 * 4096, dtype=torch.bfloat16, device=gpu)[4:].view(8192, 4096)
    assert_same_bits(run_into_poison(call, out), run_into_poison(call))
