"""Promise 4 for GEMMs and the masked layer: rows do not touch, NaN stays visible, and zeros stay zeros."""

import math

import pytest
import torch

import narrowgauge as ng
from support.calls import rescale
from support.checks import assert_right, assert_same_bits, locate, run_into_poison
from support.gemms import KINDS, MAIN_PAIRS, OPERATIONS, WEIGHT_ONLY_PAIRS, random_operation, thinned
from support.memory import bits, laid_out, poison, poison_where, tensors_in
from support.reference import E8M0

main_pairs = pytest.mark.parametrize("pair", [*MAIN_PAIRS, *WEIGHT_ONLY_PAIRS])
every_operation = pytest.mark.parametrize("operation", OPERATIONS)


def small_and_large(device, operation, pair):
    for rows in thinned(device, [7, 140], 1):
        yield random_operation(device, operation, pair, rows, 80, 272, data="normal")


def assert_only_these_change(clean, spoiled, reached, *, become_nan=True):
    """`reached` is true for the output's elements that may change."""
    reached = reached.expand(clean.out_shape)
    for plan, forced in spoiled.under_every_plan():
        out, before = run_into_poison(forced), run_into_poison(clean.with_options(plan=plan))
        assert_same_bits(out.masked_fill(reached, 0), before.masked_fill(reached, 0), forced)
        if become_nan:
            hidden = reached & ~out.isnan()
            assert not hidden.any(), f"{forced} hid a NaN: {locate(hidden)}"


def every_third_row(call):
    live = call.live_rows()
    return torch.arange(live.numel(), device=call.device).view(live.shape) % 3 == 1


def copy_of(value):
    return laid_out(value, torch.clone, torch.clone)


@main_pairs
@every_operation
@pytest.mark.parametrize("column", [0, -1])
def test_nan_stays_in_its_row(device, column, operation, pair):
    # A ragged last block of K must not read on into the next row's first column.
    for clean in small_and_large(device, operation, pair):
        rows = every_third_row(clean)
        for part in range(len(tensors_in(clean.activations))):
            spoiled = copy_of(clean.activations)
            poison_where(tensors_in(spoiled)[part][..., column], rows)
            assert_only_these_change(clean, clean.with_activations(spoiled), rows[..., None])


@pytest.mark.parametrize("operation", ["linear", "masked_moe"])
@pytest.mark.parametrize("pair", ["group_block", "row_row"])
@pytest.mark.parametrize("garbage", [math.inf, -math.inf, 3e38])
def test_garbage_stays_in_its_row(device, garbage, pair, operation):
    for clean in small_and_large(device, operation, pair):
        rows = every_third_row(clean)[..., None]
        spoiled = clean.with_activations(clean.activations.masked_fill(rows, garbage))
        assert_only_these_change(clean, spoiled, rows, become_nan=False)


@pytest.mark.parametrize("pair", ["tensor_block", "tensor_tensor", "tensor_int4"])
def test_nan_survives_a_static_scale(device, pair):
    for clean in small_and_large(device, "linear", pair):
        rows, x = every_third_row(clean), clean.a.clone()
        x[rows, -1] = math.nan
        assert_only_these_change(clean, clean.but(a=x), rows[..., None])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("pair", [*MAIN_PAIRS, "row_int4"])
def test_nan_in_a_weight_reaches_its_own_column_and_group_only(device, pair, kind):
    for clean in small_and_large(device, kind, pair):
        b, (group, start, stop) = copy_of(clean.b), clean.spans()[0]
        tensor = b.data if b.format == "e4m3" else b.scale
        poison((tensor[group] if tensor.dim() == 3 else tensor)[41, 0])
        reached = torch.zeros(clean.out_shape, dtype=torch.bool, device=device)
        reached.view(-1, 80)[start:stop, 41] = True
        assert_only_these_change(clean, clean.but(b=b), reached)


@main_pairs
@every_operation
def test_zero_rows_and_blocks(device, operation, pair):
    for call in small_and_large(device, operation, pair):
        call = call if operation == "masked_moe" else call.but(bias=None)
        values = bits(tensors_in(call.activations)[0])
        values[..., 1::3, :] = 0
        values[..., 2::3, :128] = 0
        bits(call.tensors()[0])[..., :24, :] = 0
        assert_right(call)


@pytest.mark.parametrize("pair", MAIN_PAIRS)
@pytest.mark.parametrize("operation", ["dense", "linear", "masked", "masked_moe"])
@pytest.mark.parametrize("where", ["activations", "weights"])
def test_vanishing_scales_give_tiny_values_and_never_nan(device, where, operation, pair):
    for call in small_and_large(device, operation, pair):
        call = call if operation == "masked_moe" else call.but(bias=None)
        scaled = tensors_in(call.activations)[-1] if where == "activations" else call.tensors()[1]
        original, live = scaled.clone(), call.live_rows()
        for size in thinned(device, [0.0, 1e-44, 1e-38, 1e-30], 2):
            if scaled.dtype == E8M0:
                rescale(scaled, 0)  # to the least
            else:
                scaled.copy_(original.sign() * size)
            for _, forced in call.under_every_plan():
                assert (run_into_poison(forced)[live].abs() < 1e-20).all(), f"{forced} with scales of {size}"


@pytest.mark.parametrize("size", [0.0, 1e-44, 1e-38])
def test_a_vanishing_static_scale_gives_tiny_values(device, size):
    for call in small_and_large(device, "linear", "tensor_row"):
        call.a[0] = 0
        out = ng.linear(call.a, call.b, input_scale=torch.tensor([size], device=device))
        assert (out.abs() < 1e-20).all()
