"""Promises 1 and 2: the checkpoint's own arithmetic, and accuracy against float64."""

import pytest
import torch

import narrowgauge as ng
from support.calls import (
    ACTIVATIONS,
    BLOCKS,
    MAIN_SCHEMES,
    SCHEMES,
    quantized,
    random_call,
    rows_for,
    static_scales,
    unit_call,
)
from support.checks import assert_accurate_under_every_plan, assert_rows_under_every_plan
from support.memory import bits
from support.reference import E4M3

# A decode batch and a batch of several tiles take different paths on a GPU.
small_and_large_batches = pytest.mark.parametrize("batch", [4, 300])


@small_and_large_batches
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_floating_tokens(device, dtype, batch):
    assert_accurate_under_every_plan(random_call(device, tokens=rows_for(batch), dtype=dtype), batch)


@small_and_large_batches
@pytest.mark.parametrize(
    "scheme",
    [pytest.param(name, marks=[pytest.mark.sanitize] * (name in MAIN_SCHEMES)) for name in SCHEMES[1:]],
)
def test_every_scheme_of_weights(device, scheme, batch):
    dtype = torch.bfloat16 if scheme in MAIN_SCHEMES else torch.float16
    call = random_call(device, tokens=rows_for(batch), dtype=dtype, scheme=scheme)
    assert_accurate_under_every_plan(call, batch)


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_tokens_are_quantised_by_group_only_beside_blocks(device, scheme, tokens):
    # A scale for the whole row rounds the second group of x, the only one that counts, to zero.
    call = unit_call(device, repeat=tokens, hidden=256, scheme=scheme)
    call.x[:, 0] = 2.0**30
    bits(call.experts.gate_up.data).chunk(2, dim=2)[0].zero_()
    call.experts.gate_up.scale.mul_(2)
    assert_rows_under_every_plan(call, 1.5 if scheme == "block" else 0)


@small_and_large_batches
@pytest.mark.parametrize(
    ("scheme", "block"),
    [("block", block) for block in [*BLOCKS.values(), (128, -1), (-1, 128)]]
    + [(scheme, BLOCKS[name]) for scheme in MAIN_SCHEMES[1:] for name in ("tensor", "group")],
    ids=str,
)
def test_quantized_tokens_are_used_as_given(device, scheme, block, batch):
    call = random_call(device, tokens=rows_for(batch), scheme=scheme)
    # Tripled after quantising, so that the data does not fill e4m3's range and requantising would change it.
    x = quantized(call.x, block)
    x = ng.QTensor((x.data.float() / 3).to(E4M3), x.scale * 3, block)
    # A static scale for the tokens has nothing to act on.
    call = call.with_experts(input_scales=static_scales(device, None if scheme == "block" else 0.003, None))
    assert_accurate_under_every_plan(call.but(x=x), batch)


@pytest.mark.parametrize("limit", [None, 0.75])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, activation, limit):
    call = random_call(device, tokens=128).with_experts(activation=activation, limit=limit)
    assert_accurate_under_every_plan(call)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_negative_gates_tell_the_activations_apart(device, activation):
    # The two GELUs agree within the tolerance on ordinary data. At a gate of -2.75 they are 7% apart.
    call = unit_call(device, repeat=64).with_experts(activation=activation)
    call.experts.gate_up.scale[:, 0] = -2.75 / 128
    call.experts.down.scale.mul_(0.7)
    assert_accurate_under_every_plan(call.but(weights=torch.rand_like(call.weights) + 0.5))


def test_limit_caps_the_gate_above_and_up_on_both_sides(device):
    call = unit_call(device, [[0], [1]]).with_experts(limit=32.0)
    call.experts.gate_up.scale.mul_(4)
    call.experts.gate_up.scale[1, 1].neg_()
    assert_rows_under_every_plan(call, [0.5 * 4, -0.5 * 2 * 4])


@small_and_large_batches
@pytest.mark.parametrize(
    ("scheme", "scales"),
    [("block", scales) for scales in [(0.02, None), (None, 0.1), (0.02, 0.1), (0.003, 0.002)]]
    + [("tensor", (0.02, 0.1)), ("row", (None, 0.002)), ("int4", (0.02, 0.1)), ("int4g64", (0.003, None))],
    ids=str,
)
def test_static_scales(device, scheme, scales, batch):
    # 0.003 and 0.002 are small enough for many values to saturate.
    call = random_call(device, tokens=rows_for(batch), scheme=scheme).with_experts(
        input_scales=static_scales(device, *scales)
    )
    assert_accurate_under_every_plan(call, batch)


@small_and_large_batches
@pytest.mark.parametrize("routed_scale", [2.5, -1.0, 0.0])
def test_routed_scale_applies_to_the_sum_and_not_to_add(device, routed_scale, batch):
    call = random_call(device, tokens=rows_for(batch))
    assert_accurate_under_every_plan(call.but(routed_scale=routed_scale, add=torch.randn_like(call.x)), batch)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_router_weights(device, dtype):
    call = random_call(device)
    assert_accurate_under_every_plan(call.but(weights=call.weights.to(dtype)))


@pytest.mark.parametrize("scheme", ["block", "row", "tensor", "int4"])
def test_fast_accumulate_on_normal_data(device, scheme):
    call = random_call(device, experts=2, hidden=1280, intermediate=384, scheme=scheme)
    assert_accurate_under_every_plan(call.with_options(fast_accumulate=True))


@pytest.mark.parametrize("scheme", MAIN_SCHEMES)
def test_scales_are_not_rounded(device, scheme):
    # bf16 would round each of these down by 0.38%, and the three products together by 1.1%.
    call = random_call(device, scheme=scheme)
    for weight in (call.experts.gate_up, call.experts.down):
        bits(weight.scale).bitwise_and_(0x7F800000)
        weight.scale.mul_(1.0038)
    assert_accurate_under_every_plan(call)


def test_subnormal_weights_are_used_as_stored(device):
    call = random_call(device)
    for weight in (call.experts.gate_up, call.experts.down):
        bits(weight.data).bitwise_and_(0x87)
        weight.scale.mul_(12_000)
    assert_accurate_under_every_plan(call)


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("gemm", ["gate_up", "down"])
@pytest.mark.parametrize("scheme", ["block", "row", "tensor"])
def test_sums_are_carried_in_fp32_between_blocks(device, scheme, gemm, tokens):
    # The outer blocks of K cancel. A tensor core's narrow accumulator would lose the middle one beside them.
    call = unit_call(
        device, repeat=tokens, scheme=scheme, **{"hidden" if gemm == "gate_up" else "intermediate": 384}
    )
    weight = getattr(call.experts, gemm)
    bits(weight.data).copy_(bits(torch.tensor([256.0, 0.25, -256.0]).repeat_interleave(128).to(E4M3)))
    weight.scale.fill_(0.5 if gemm == "gate_up" else 2.0**-13)
    assert_rows_under_every_plan(call, 1.5 if gemm == "gate_up" else 1.0)


@pytest.mark.parametrize("tokens", [1, 300])
def test_small_scales(device, tokens):
    call = unit_call(device, repeat=tokens)
    call.experts.gate_up.scale[:, 1] = 2.0**-27
    call.experts.down.scale.mul_(2.0**24)
    assert_rows_under_every_plan(call, 1.5)


@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("factor", [2.0**20, 2.0**-30])
def test_nothing_is_held_in_fp16(device, factor, tokens):
    # Up, the hidden activations and each expert's result all lie outside fp16's range; the output does not.
    call = unit_call(device, repeat=tokens)
    call.experts.gate_up.scale[:, 1] *= factor
    assert_rows_under_every_plan(call.but(x=call.x.half(), routed_scale=1 / factor), 1.5)
    assert_rows_under_every_plan(call.but(x=call.x.half(), weights=call.weights / factor), 1.5)
