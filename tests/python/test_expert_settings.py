"""What experts may have besides weights: biases, other activations and rows, and their own static scales."""

import math

import pytest
import torch

import narrowgauge as ng
from support import reference
from support.calls import (
    Call,
    MaskedCall,
    layers_of_each_kind,
    quantized,
    random_call,
    random_experts,
    static_scales,
    unit_call,
)
from support.checks import (
    assert_right,
    assert_rows_equal,
    assert_rows_under_every_plan,
    assert_same_bits,
    outputs_by_plan,
    refused,
    run_guarded,
    run_into_poison,
)
from support.memory import bits, padded
from support.settings import SETTINGS, cases_of, with_setting

decode_and_prefill = pytest.mark.parametrize("repeat", [1, 150])


@pytest.mark.parametrize(("setting", "format"), cases_of(["block", "row", "int4", "mxfp4"]))
def test_each_setting(device, setting, format):
    calls = layers_of_each_kind(device, format, (8, 150), hidden=272, intermediate=272)
    assert_right(
        with_setting(call, setting).with_unused_parts_poisoned()
        for call in calls
        if isinstance(call, Call) or "weight on input" not in setting
    )


@pytest.mark.parametrize("format", ["tensor", "int4g64", "int4g32", "mxfp8", "mxfp8b32"])
@pytest.mark.parametrize("setting", ["gpt-oss", "ungated relu2 with biases", "own static scales"])
def test_the_other_formats_with_strided_biases_and_scales(device, setting, format):
    calls = layers_of_each_kind(device, format, (8, 150), hidden=160, intermediate=288)
    assert_right(with_setting(call, setting).with_layouts(padded) for call in calls)


@pytest.mark.parametrize("format", ["block", "mxfp4"])
@pytest.mark.parametrize("block", [ng.PER_GROUP, ng.PER_ROW, ng.PER_TENSOR], ids=str)
@pytest.mark.parametrize("setting", ["weight on input", "weight on input, own static scales"])
def test_quantised_tokens_keep_their_codes_and_take_no_static_scale(device, setting, block, format):
    def call(tokens):
        call = with_setting(random_call(device, tokens=tokens, intermediate=272, scheme=format), setting)
        return call.but(x=quantized(call.x, block))

    assert_right([call(3), call(150)])


@pytest.mark.parametrize("format", ["row", "mxfp4"])
@pytest.mark.parametrize("setting", ["gpt-oss", "own static scales", "weight on input, static scales"])
def test_settings_follow_the_expert_map_and_leave_add_alone(device, setting, format):
    def mapped(call):
        # Ids 1 and 4 name no expert here.
        expert_map = torch.tensor([3, -1, 0, 5, -1, 2], device=device)
        call = call.but(expert_map=expert_map, add=torch.randn_like(call.x) / 8, routed_scale=-2.5)
        return with_setting(call, setting).with_unused_parts_poisoned()

    calls = layers_of_each_kind(device, format, (8, 150), intermediate=272)
    assert_right(mapped(call) for call in calls if isinstance(call, Call))


@pytest.mark.parametrize("format", ["row", "mxfp4"])
@pytest.mark.parametrize(
    "setting", ["gpt-oss", "ungated relu2 with biases", "weight on input, own static scales"]
)
def test_a_token_has_the_same_bits_in_any_batch(device, setting, format):
    call = with_setting(random_call(device, tokens=200, scheme=format), setting)
    call = call.with_options(batch_invariant=True)
    whole = run_guarded(call)
    for start, stop, batch in [(0, 3, 1), (5, 36, 31)]:
        assert_same_bits(run_guarded(call.rows(start, stop), batch), whole[start:stop], f"{call} by {batch}")


@pytest.mark.parametrize("tokens", [7, 150])
@pytest.mark.parametrize("setting", SETTINGS)
def test_nan_in_a_token_survives_and_stays_in_its_row(device, setting, tokens):
    clean = with_setting(random_call(device, tokens=tokens, scheme="row"), setting)
    rows, x = torch.arange(tokens, device=device) % 3 == 1, clean.x.clone()
    x[rows, -1] = math.nan
    for plan, out in outputs_by_plan(clean.but(x=x)):
        assert_same_bits(out[~rows], run_guarded(clean.with_options(plan=plan))[~rows], plan)
        assert out[rows].isnan().all(), f"plan {plan!r} hid a NaN in {clean}"


# ---- Four experts, in which gate and up are 16 and expert e returns e + 1.

unit_formats = pytest.mark.parametrize("format", ["block", "mxfp4"])


def assert_experts_return(call, values):
    """Each alone, in both layers. `call` has one token for each, with a weight of 0.5."""
    repeat = len(call.ids) // 4
    assert_rows_under_every_plan(call, [value / 2 for value in values] * repeat)
    masked = MaskedCall(
        call.x.view(4, repeat, -1), call.experts, torch.full((4,), repeat, device=call.device)
    )
    for _, forced in masked.under_every_plan():
        assert_rows_equal(run_into_poison(forced).flatten(1), values, forced)


def one_token_each(device, repeat, format):
    return unit_call(device, [[0], [1], [2], [3]], repeat=repeat, scheme=format)


@unit_formats
@decode_and_prefill
def test_a_limit_after_the_activation(device, repeat, format):
    call = unit_call(device, repeat=repeat, scheme=format)
    assert_rows_under_every_plan(call.with_experts(limit=4.0, limit_after=True), 0.09375)
    # Before it, the gate's factor is silu(4), which is 2% less.
    for plan, out in outputs_by_plan(call.with_experts(limit=4.0)):
        assert (out.float() - 0.09375 / (1 + math.exp(-4))).abs().max() < 5e-4, plan


@unit_formats
@decode_and_prefill
@pytest.mark.parametrize(
    ("settings", "hidden"),
    [
        ({"activation": "relu2"}, 16 * 16 * 16),
        ({"activation": "relu2", "limit": 8.0}, 8 * 8 * 8),
        ({"activation": "relu2", "limit": 8.0, "limit_after": True}, 8 * 8),
        ({"activation": "swiglu_oai", "limit": 15.0}, 15 * 16),
        ({"activation": "swiglu_oai", "alpha": 0.0, "beta": -12.0}, 8 * 4),
        ({"activation": "situ", "alpha": 0.5, "beta": 2.0}, 0.5 * 2),
    ],
    ids=str,
)
def test_each_activation_and_its_parameters(device, settings, hidden, repeat, format):
    call = one_token_each(device, repeat, format).with_experts(**settings)
    assert_experts_return(call, [hidden / 256 * factor for factor in (1, 2, 3, 4)])


@unit_formats
@decode_and_prefill
def test_without_a_gate_there_is_no_second_factor(device, repeat, format):
    call = one_token_each(device, repeat, format).without_gate()
    assert_experts_return(call, [1 / 16, 2 / 16, 3 / 16, 4 / 16])
    assert_experts_return(call.with_experts(activation="relu2"), [1, 2, 3, 4])


@pytest.mark.parametrize("format", ["row", "mxfp4"])
@pytest.mark.parametrize("interleaved", [False, True])
@decode_and_prefill
def test_each_bias_belongs_to_its_expert_and_row(device, repeat, interleaved, format):
    # The gate is 32 and up is 16, 8, -4 or 0. Taken for a gate, a negative up would give nothing.
    gate, up = torch.full((4, 128), 16.0), torch.tensor([0.0, -8, -20, -16])[:, None].expand(4, 128)
    up_bias = torch.stack([gate, up], dim=2 if interleaved else 1).flatten(1)
    down_bias = torch.tensor([10.0, 20, 30, 40])[:, None].repeat(1, 128)
    call = one_token_each(device, repeat, format).with_experts(
        biases=(up_bias.to(device), down_bias.to(device, torch.bfloat16)), interleaved=interleaved
    )
    assert_experts_return(call, [2 + 10, 2 + 20, -1.5 + 30, 40])


@unit_formats
@decode_and_prefill
@pytest.mark.parametrize("token_scale", [None, 2**-6])
def test_the_routers_weight_on_the_input_meets_both_gate_and_up(device, token_scale, repeat, format):
    call = unit_call(device, repeat=repeat, scheme=format)
    call = call.but(weights=torch.tensor([2.0, 4.0], device=device).repeat(repeat, 1))
    call = call.with_experts(weight_on_input=True, input_scales=static_scales(device, token_scale, None))
    assert_rows_under_every_plan(call, 1 * 2 * 2 + 2 * 4 * 4)
    # Down's bias is then added once for each expert, with no weight.
    assert_rows_under_every_plan(call.with_experts(biases=(None, torch.ones(4, 128, device=device))), 38)


@unit_formats
@decode_and_prefill
def test_each_expert_has_its_own_static_scales(device, repeat, format):
    # The tokens, which are 1, saturate in expert 2, and the hidden values, which are 256, in expert 3.
    tokens = torch.tensor([1, 2**-4, 2**-9, 64], device=device)
    hidden = torch.tensor([1, 1024, 7 / 16, 1 / 4], device=device)
    call = one_token_each(device, repeat, format).with_experts(input_scales=(tokens, hidden))
    assert_experts_return(call, [1, 2, 3 * (7 / 8) ** 2, 4 * 7 / 16])


def test_one_experts_large_scale_costs_the_others_nothing(device):
    call = random_call(device, experts=4, top_k=1, hidden=256, intermediate=256, scheme="row")
    gate_up, down = call.experts.gate_up, call.experts.down
    gate_up.scale[0, 256:] *= 4096
    down.scale[0] /= 4096
    own = torch.tensor([4096.0, 1, 1, 1], device=device) / 16
    x = reference.rounded_to_fp8(call.x, None, ng.PER_ROW)[:, None]
    gate, up = (x @ gate_up.dequantize(torch.float64)[call.ids[:, 0]].mT).chunk(2, dim=-1)
    exact = (reference.activate(gate, up) @ down.dequantize(torch.float64)[call.ids[:, 0]].mT)[:, 0]

    def median_errors(scale):
        for _, out in outputs_by_plan(call.with_experts(input_scales=(None, scale))):
            yield ((out / call.weights - exact).norm(dim=1) / exact.norm(dim=1)).median()

    assert max(median_errors(own)) < 0.04 and min(median_errors(own.max())) > 0.1


def test_biases_and_static_scales_are_read_in_place(device):
    biases = torch.zeros(4, 256, device=device), torch.zeros(4, 128, device=device)
    scales = torch.ones(4, device=device), torch.ones(4, device=device)
    call = unit_call(device).with_experts(biases=biases, input_scales=scales)
    assert_rows_under_every_plan(call, 1.5)
    biases[0][0, 128:], biases[1][1], scales[1][1] = 8, 3, 1 / 4
    assert_rows_under_every_plan(call, (1.5 + 2 * 7 / 16 + 3) / 2)


# ---- Shards, and refusals


@pytest.mark.parametrize(("intermediate", "world"), [(288, 3), (96, 4), (160, 32)])
@pytest.mark.parametrize(
    ("setting", "format"),
    cases_of(
        ["block", "tensor_row", "int4g32", "mxfp4", "mxfp8b32"],
        ["gpt-oss", "ungated relu2 with biases", "biases"],
    ),
)
def test_shards_add_up_to_the_layer(setting, format, intermediate, world):
    # With static scales, the hidden activations round alike however they are grouped, so the sum is exact.
    call = random_call(
        torch.device("cpu"), tokens=8, experts=3, hidden=32, intermediate=intermediate, scheme=format
    )
    call = with_setting(with_setting(call, setting), "weight on input, own static scales")
    shards = [call.but(experts=call.experts.shard(rank, world)) for rank in range(world)]
    total = sum(shard.expected() for shard in shards)
    torch.testing.assert_close(total, call.expected(), rtol=1e-9, atol=1e-9)
    assert [shard.experts.biases[1] is not None for shard in shards] == [True] + [False] * (world - 1)
    assert_right([shards[0], shards[-1]])


def test_to_moves_every_tensor_and_keeps_every_setting(device):
    call = with_setting(with_setting(random_call(device, scheme="mxfp4"), "gpt-oss"), "own static scales")
    moved = call.but(experts=call.experts.to("meta"))
    assert {tensor.device.type for tensor in moved.tensors()[:8]} == {"meta"}
    assert_same_bits(call.but(experts=call.experts.to("cpu").to(device)).run(), call.run())


@pytest.mark.parametrize(
    ("argument", "value", "settings"),
    [
        ("biases", "None.*pair", {"biases": None}),
        ("biases", r"\[2, 16\].*\[E, 2I\] = \[2, 32\]", {"biases": (torch.ones(2, 16), None)}),
        ("biases", r"\[48\].*\[E, H\] = \[2, 48\]", {"biases": (None, torch.ones(48))}),
        ("biases", "float64.*float32", {"biases": (None, torch.ones(2, 48).double())}),
        ("biases", "meta.*cpu", {"biases": (None, torch.ones(2, 48, device="meta"))}),
        ("input_scales", r"\[3\].*each expert, as \[2\]", {"input_scales": (torch.ones(3), None)}),
        ("input_scales", "bfloat16.*float32", {"input_scales": (None, torch.ones(2).bfloat16())}),
        ("gate_up", r"\[2, 32, 48\].*\[E, I, H\]", {"gated": False}),
        ("gated", "0.*True or False", {"gated": 0}),
        ("gated", "situ.*needs a gate", {"gated": False, "activation": "situ"}),
        ("interleaved", "gated is False", {"gated": False, "interleaved": True}),
        ("interleaved", r"\(128, 128\)", {"interleaved": True}),
        ("weight_on_input", "None", {"weight_on_input": None}),
        ("limit_after", "needs a limit", {"limit_after": True}),
        ("alpha", "2.0.*silu.*only", {"alpha": 2.0}),
        ("alpha", "nan.*finite", {"activation": "swiglu_oai", "alpha": math.nan}),
        ("beta", "1e.39.*finite", {"activation": "swiglu_oai", "beta": 1e39}),
        ("beta", "0.*positive", {"activation": "situ", "beta": 0}),
        ("beta", "str.*number", {"activation": "situ", "beta": "25"}),
    ],
)
def test_refusals(argument, value, settings):
    experts = random_experts("cpu", 2, 48, 16)
    with refused(argument, value):
        ng.Experts(experts.gate_up, experts.down, **settings)


def test_a_masked_layer_refuses_the_weight_on_the_input(device):
    call = unit_call(device, repeat=4).with_experts(weight_on_input=True)
    with refused("weight_on_input", "no router weights"):
        ng.masked_moe(call.x[:, None], call.experts, torch.ones(4, dtype=torch.int32, device=device))


def test_out_may_not_overlap_a_bias(device):
    call = unit_call(device, repeat=4).with_biases()
    before = bits(call.experts.biases[1]).clone()
    with refused("out", "bias"):
        call.run(call.experts.biases[1])
    assert torch.equal(bits(call.experts.biases[1]), before)
