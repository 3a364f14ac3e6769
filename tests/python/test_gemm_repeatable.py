"""Promise 3 for GEMMs and the masked layer: the same bits every time and, if asked, in any batch."""

import pytest
import torch

import narrowgauge as ng
from support.checks import assert_same_bits, run_into_poison
from support.gemms import (
    MAIN_PAIRS,
    OPERATIONS,
    PAIRS,
    WEIGHT_ONLY_PAIRS,
    random_gemm,
    random_operation,
    thinned,
)
from support.memory import sliced


@pytest.mark.parametrize("pair", [*MAIN_PAIRS, *WEIGHT_ONLY_PAIRS])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_runs_give_the_same_bits(device, operation, pair):
    # A race between the warps of a CTA, or the CTAs of a cluster, shows here first.
    shapes = (
        [(3, 1024, 4096), (40, 528, 2064), (700, 2064, 1040)] if device.type == "cuda" else [(9, 48, 400)]
    )
    for shape in shapes:
        call = random_operation(device, operation, pair, *shape, data="normal")
        for _, forced in call.under_every_plan():
            first = run_into_poison(forced)
            outs = torch.stack([call.poisoned_out()] * (12 if device.type == "cuda" else 2))
            for out in outs:
                forced.run(out)
            assert_same_bits(outs, first.expand_as(outs), forced)


@pytest.mark.whole_gpu("in a green context a GEMM may take another plan than the first")
@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_first_plan_is_the_one_that_runs(device, operation):
    call = random_operation(device, operation, "group_block", 4, 48, 2048, data="normal")
    plans = call.plans()
    assert len(set(plans)) == len(plans) > 0
    assert all(plan and plan.isprintable() for plan in plans)
    assert all(forced.plans()[0] == plan for plan, forced in call.under_every_plan())
    assert_same_bits(run_into_poison(call), run_into_poison(call.with_options(plan=plans[0])))


def invariant(call):
    """In FP32 where the call can, since rounding to bf16 would hide most differences."""
    if getattr(call, "kind", None) in ("dense", "grouped", "masked"):
        call = call.but(out_dtype=torch.float32)
    return call.with_options(batch_invariant=True)


def assert_same_bits_as_the_whole(part, rows, whole):
    """Any plan that a GPU lists may be its choice for some batch. A CPU's choice is its instruction set."""
    for _, forced in [(None, part), *(part.under_every_plan() if part.device.type == "cuda" else [])]:
        assert_same_bits(run_into_poison(forced)[rows], whole, forced)


@pytest.mark.parametrize("pair", [*PAIRS, "row_row_fast"])
@pytest.mark.parametrize("kind", ["dense", "linear"])
def test_a_row_has_the_same_bits_in_any_batch(device, kind, pair):
    rows, n = (2100, 256) if device.type == "cuda" else (200, 24)
    call = invariant(random_operation(device, kind, pair, rows, n, 4096, data="normal"))
    whole = call.run()
    for start, batch in thinned(
        device, [(197, 1), (5, 8), (5, 31), (40, 32), (100, 33), (3, 65), (0, 200)], 3
    ):
        part = slice(start, start + batch)
        a = call.a[part] if kind == "linear" else rows_of(call.a, part)
        assert_same_bits_as_the_whole(call.but(a=a), slice(None), whole[part])


def rows_of(a, rows):
    if a.block == ng.PER_TENSOR:
        return ng.QTensor(a.data[..., rows, :], a.scale, a.block)
    return sliced(a, (..., rows, slice(None)))


@pytest.mark.parametrize("pair", MAIN_PAIRS)
@pytest.mark.parametrize("operation", ["masked", "masked_moe"])
def test_a_masked_row_has_the_same_bits_with_any_counts_capacity_and_hint(device, operation, pair):
    call = invariant(random_operation(device, operation, pair, [150, 150], 80, 1040, data="normal"))
    whole = call.run()
    for count, capacity, hint in thinned(
        device, [(1, 1, None), (9, 150, 4), (33, 40, 500), (70, 70, None)], 2
    ):
        counts = {"groups" if operation == "masked" else "counts": torch.tensor([0, count], device=device)}
        part = call.with_activations(sliced(call.activations, (slice(None), slice(capacity))))
        part = part.but(**counts).with_options(expected_rows=hint)
        assert_same_bits_as_the_whole(part, (1, slice(count)), whole[1, :count])


@pytest.mark.parametrize("pair", MAIN_PAIRS)
def test_a_grouped_row_has_the_same_bits_at_any_offset(device, pair):
    call = invariant(random_gemm(device, "grouped", pair, [0, 300, 0], 72, 1040, data="normal"))
    whole = call.run()
    for start, stop, rows in thinned(device, [(0, 1, 1), (3, 20, 24), (77, 150, 300), (299, 300, 300)], 2):
        offsets = torch.tensor([0, start, stop, rows], device=device)
        part = call.but(a=rows_of(call.a, slice(rows)), groups=offsets, note=f"rows {start} to {stop}")
        assert_same_bits_as_the_whole(part, slice(start, stop), whole[start:stop])
