"""Promise 4: rows do not touch, NaN stays visible, and zeros stay zeros."""

import math

import pytest
import torch

import narrowgauge as ng
from support.calls import SCHEMES_OF_32, WEIGHT_ONLY_SCHEMES, quantized, random_call, static_scales
from support.checks import assert_accurate_under_every_plan, assert_same_bits, outputs_by_plan, run_guarded
from support.memory import POISON, bits, laid_out, poison, unchanged

small_and_large_batches = pytest.mark.parametrize("tokens", [7, 300])


def assert_only_rows_change(clean, spoiled, rows, *, become_nan=True):
    for plan, out in outputs_by_plan(spoiled):
        assert_same_bits(out[~rows], run_guarded(clean.with_options(plan=plan))[~rows], plan)
        if become_nan:
            assert out[rows].isnan().any(dim=1).all(), f"plan {plan!r} hid a NaN"


def every_third_row(call):
    return torch.arange(len(call.ids), device=call.device) % 3 == 1


@small_and_large_batches
@pytest.mark.parametrize("limit", [None, 1.0])
@pytest.mark.parametrize("scales", [(None, None), (0.02, 0.1)], ids=["dynamic", "static"])
@pytest.mark.parametrize("scheme", ["block", "int4g64", *SCHEMES_OF_32])
def test_nan_in_a_token_survives_every_clamp_and_stays_in_its_row(device, scheme, scales, limit, tokens):
    clean = random_call(device, tokens=tokens, scheme=scheme).with_experts(
        limit=limit, input_scales=static_scales(device, *scales)
    )
    rows, x = every_third_row(clean), clean.x.clone()
    x[rows, -1] = math.nan
    assert_only_rows_change(clean, clean.but(x=x), rows)


@small_and_large_batches
@pytest.mark.parametrize("garbage", [math.inf, -math.inf, 3e38])
def test_garbage_in_a_token_stays_in_its_row(device, garbage, tokens):
    clean = random_call(device, tokens=tokens)
    rows, x = every_third_row(clean), clean.x.clone()
    x[rows] = garbage
    assert_only_rows_change(clean, clean.but(x=x), rows, become_nan=False)


@small_and_large_batches
@pytest.mark.parametrize("part", ["data", "scale"])
def test_nan_in_a_quantized_token_stays_in_its_row(device, part, tokens):
    call = random_call(device, tokens=tokens)
    rows, x = every_third_row(call), quantized(call.x, ng.PER_GROUP)
    bits(getattr(x, part))[rows, 0] = POISON if part == "data" else -1
    assert_only_rows_change(call.but(x=quantized(call.x, ng.PER_GROUP)), call.but(x=x), rows)


@small_and_large_batches
@pytest.mark.parametrize("argument", ["weights", "add"])
def test_nan_in_a_router_weight_or_in_add_stays_in_its_row(device, argument, tokens):
    clean = random_call(device, tokens=tokens)
    clean = clean.but(add=torch.randn_like(clean.x))
    rows, spoiled = every_third_row(clean), getattr(clean, argument).clone()
    spoiled[rows, 1] = math.nan
    assert_only_rows_change(clean, clean.but(**{argument: spoiled}), rows)


@small_and_large_batches
@pytest.mark.parametrize(
    ("name", "row"), [("gate_up", 0), ("gate_up", -1), ("down", 0)], ids=["gate", "up", "down"]
)
def test_nan_in_an_expert_reaches_its_own_tokens_only(device, name, row, tokens):
    clean = random_call(device, tokens=tokens).with_experts(limit=1.0)
    clean.ids[0, 0] = 3
    weight = getattr(clean.experts, name)
    data = weight.data.clone()
    bits(data)[3, row, 0] = POISON
    spoiled = clean.with_experts(**{name: ng.QTensor(data, weight.scale, weight.block)})
    assert_only_rows_change(clean, spoiled, (clean.ids == 3).any(dim=1))


@small_and_large_batches
@pytest.mark.parametrize("scheme", ["row", "tensor", "int4g64", *SCHEMES_OF_32])
@pytest.mark.parametrize(("name", "row"), [("gate_up", -1), ("down", 0)], ids=["up", "down"])
def test_nan_in_an_experts_scale_reaches_its_own_tokens_only(device, name, row, scheme, tokens):
    clean = random_call(device, tokens=tokens, scheme=scheme)
    clean.ids[0, 0] = 3
    weight = laid_out(getattr(clean.experts, name), unchanged, torch.clone)
    poison(weight.scale[3, row, row])
    assert_only_rows_change(clean, clean.with_experts(**{name: weight}), (clean.ids == 3).any(dim=1))


@small_and_large_batches
@pytest.mark.parametrize("scheme", ["block", "row", "int4g64", *SCHEMES_OF_32, *WEIGHT_ONLY_SCHEMES])
def test_zero_rows_and_blocks(device, scheme, tokens):
    call = random_call(device, tokens=tokens, scheme=scheme)
    call.x[1::3] = 0
    call.x[2::3, :128] = 0
    bits(call.experts.gate_up.data)[0] = 0
    bits(call.experts.gate_up.data)[1, :128] = 0
    bits(call.experts.down.data)[2, :128, :128] = 0
    if scheme.startswith("mx"):  # whose scales cannot be zero
        bits(call.experts.gate_up.scale)[3, ::2, -1] = 0
        bits(call.experts.down.scale)[4] = bits(call.experts.down.data)[4] = 0
    else:
        call.experts.gate_up.scale[3, ::2, -1] = 0
        call.experts.down.scale[4] = 0
    assert_accurate_under_every_plan(call)


@small_and_large_batches
@pytest.mark.parametrize("size", [0.0, 1e-44, 1e-38, 1e-30])
@pytest.mark.parametrize("where", ["x", "x.scale", "gate_up", "down", "static tokens", "static hidden"])
def test_vanishing_scales_give_tiny_values_and_never_nan(device, where, size, tokens):
    call = random_call(device, tokens=tokens)
    call.x[0] = 0
    match where:
        case "x":
            call.x.mul_(size)
        case "x.scale":
            call = call.but(x=quantized(call.x, ng.PER_GROUP))
            call.x.scale.fill_(size)
        case "static tokens":
            call = call.with_experts(input_scales=static_scales(device, size, None))
        case "static hidden":
            call = call.with_experts(input_scales=static_scales(device, None, size))
        case _:
            getattr(call.experts, where).scale.fill_(size)
    for plan, out in outputs_by_plan(call):
        assert (out.abs() < 1e-20).all(), f"plan {plan!r}"


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swiglu_oai"])
def test_huge_gates_do_not_overflow_the_activation(device, activation):
    call = random_call(device).with_experts(activation=activation)
    call.x.mul_(2.0**44)
    assert_accurate_under_every_plan(call)
