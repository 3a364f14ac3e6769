"""`masked_moe`. What it shares with the GEMMs is tested beside them, in test_gemm_*.py."""

import dataclasses
import functools
import itertools

import pytest
import torch

from support.calls import (
    ACTIVATIONS,
    FP8_LAYOUTS,
    MAIN_SCHEMES,
    SCHEMES,
    MaskedCall,
    quantized,
    random_experts,
    random_masked_call,
    random_values,
    static_scales,
    unit_call,
    whole_groups,
)
from support.checks import (
    assert_result_is_right,
    assert_right,
    assert_rows_equal,
    assert_same_bits,
    run_into_poison,
)
from support.gemms import ROWS, thinned
from support.memory import bits, laid_out, overwrite, poison, poison_rows, tensors_in, transposed, unchanged
from support.reference import E4M3
from support.streams import captured, wait_for

main_schemes = pytest.mark.parametrize("scheme", MAIN_SCHEMES)

# Each has enough rows for the promise about the median.
FEW_ROWS_EACH = [8, 3, 0, 7, 1, 8, 5, 6, 8, 0, 4, 8, 7]
MANY_ROWS_EACH = [70, 0, 150, 1]


def poisoned_call(device, counts, **settings):
    return random_masked_call(device, counts, **settings).with_unused_parts_poisoned()


def few_and_many_rows(device, **settings):
    return (
        poisoned_call(device, counts, **settings)
        for counts in thinned(device, [FEW_ROWS_EACH, MANY_ROWS_EACH], 1)
    )


@pytest.mark.parametrize("scheme", [pytest.param(scheme, marks=pytest.mark.sanitize) for scheme in SCHEMES])
def test_every_scheme(device, scheme):
    assert_right(poisoned_call(device, counts, scheme=scheme) for counts in (FEW_ROWS_EACH, MANY_ROWS_EACH))


@main_schemes
def test_fp16_tokens(device, scheme):
    assert_right(few_and_many_rows(device, scheme=scheme, tokens="float16"))


@main_schemes
@pytest.mark.parametrize("layout", FP8_LAYOUTS)
def test_quantized_tokens_are_used_as_given(device, layout, scheme):
    for call in few_and_many_rows(device, scheme=scheme, tokens=layout):
        # Divided after quantising, so that the data does not fill e4m3's range and requantising would change it.
        x = laid_out(call.x, lambda data: (data.float() / 3).to(E4M3), lambda scale: scale * 3)
        assert_right(call.but(x=x))


@main_schemes
@pytest.mark.parametrize("expected_rows", [None, 2, 300])
def test_deep_ep_buffers_as_they_arrive(device, expected_rows, scheme):
    for call in few_and_many_rows(device, scheme=scheme, tokens="group", capacity=256, hidden=256):
        call = call.but(x=laid_out(call.x, unchanged, transposed))
        assert call.x.scale.stride() == (512, 1, 256)
        assert_right(call.with_options(expected_rows=expected_rows))


@pytest.mark.parametrize("scheme", ["block", "tensor", "int4"])
@pytest.mark.parametrize("scales", [(0.02, None), (None, 0.1), (0.02, 0.1), (0.003, 0.002)], ids=str)
def test_static_scales(device, scales, scheme):
    # The last pair is small enough for many values to saturate.
    input_scales = static_scales(device, *scales)
    assert_right(
        call.with_experts(input_scales=input_scales) for call in few_and_many_rows(device, scheme=scheme)
    )


def test_quantized_tokens_do_not_take_the_static_scale(device):
    call = poisoned_call(device, MANY_ROWS_EACH, scheme="int4", tokens="group")
    assert_right(call.with_experts(input_scales=static_scales(device, 0.003, 0.1)))


@pytest.mark.parametrize("limit", [None, 0.75])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, activation, limit):
    calls = itertools.chain(few_and_many_rows(device), few_and_many_rows(device, scheme="int4g64"))
    assert_right(call.with_experts(activation=activation, limit=limit) for call in calls)


@pytest.mark.parametrize("scheme", ["block", "row", "tensor", "int4"])
def test_fast_accumulate_on_normal_data(device, scheme):
    call = poisoned_call(device, [64, 30], hidden=1280, intermediate=384, scheme=scheme)
    assert_right(call.with_options(fast_accumulate=True))


@main_schemes
def test_every_count_of_rows_for_an_expert(device, scheme):
    sizes = {} if device.type == "cuda" else {"hidden": 48, "intermediate": 16}
    for counts, max_sms in thinned(device, itertools.product([range(18), range(66), ROWS], [None, 3]), 2):
        shuffled = [counts[index] for index in torch.randperm(len(counts))]
        assert_right(poisoned_call(device, shuffled, scheme=scheme, **sizes).with_options(max_sms=max_sms))


@main_schemes
def test_every_capacity(device, scheme):
    assert_right(
        poisoned_call(device, [rows, rows // 2, 0, rows], scheme=scheme) for rows in thinned(device, ROWS, 3)
    )


@main_schemes
def test_every_ragged_width_and_k_from_one_block_to_more_than_a_pipeline_holds(device, scheme):
    # Up's first row then lies at every multiple of 16 within a scale block.
    sizes = [(400 - width, width) for width in range(16, 272, 16)]
    sizes += [size for k in range(128, 13 * 128 + 1, 128) for size in [(k, 128), (128, k)]]
    sizes = sorted({tuple(whole_groups(length, scheme) for length in size) for size in sizes})
    cases = thinned(device, zip(sizes, itertools.cycle([FEW_ROWS_EACH, MANY_ROWS_EACH, [40, 33]])), 3)
    assert_right(
        poisoned_call(device, counts, hidden=h, intermediate=i, scheme=scheme) for (h, i), counts in cases
    )


@main_schemes
@pytest.mark.parametrize("max_sms", [1, 2, 5])
def test_few_sms_are_enough(device, max_sms, scheme):
    calls = few_and_many_rows(
        device, scheme=scheme, hidden=656, intermediate=400 if device.type == "cuda" else 48
    )
    assert_right(call.with_options(max_sms=max_sms) for call in calls)


@pytest.mark.parametrize("experts", [1, 33, 1024])
def test_many_experts(device, experts):
    counts = (torch.randint(1, 4, (experts,)) * (torch.rand(experts) < 50 / experts)).tolist()
    assert_right(poisoned_call(device, [*counts[1:], 3], hidden=48, intermediate=16))


@pytest.mark.parametrize("scheme", ["block", "int4"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_counts_are_clamped(device, dtype, scheme):
    huge, negative = (2**31 - 1, -(2**31)) if dtype == torch.int32 else (2**32 + 1, 2 - 2**32)
    assert_right(
        random_masked_call(device, [40] * 4, scheme=scheme)
        .but(counts=torch.tensor(counts, dtype=dtype, device=device), note=f"counts {counts}")
        .with_unused_parts_poisoned()
        for counts in ([0] * 4, [41, -1, 9999, 3], [huge, negative, torch.iinfo(dtype).max, 40])
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_no_router_weight_is_applied(device, scheme):
    unit = unit_call(device, repeat=4 * 9, scheme=scheme)
    call = MaskedCall(unit.x.view(4, 9, 128), unit.experts, torch.full((4,), 9, device=device))
    for _, forced in call.under_every_plan():
        assert_rows_equal(run_into_poison(forced).flatten(1), [1, 2, 3, 4], forced)


def test_no_capacity(device):
    call = random_masked_call(device, [1, 1])
    out = call.but(x=call.x[:, :0]).run()
    assert (out.shape, out.dtype, out.device) == ((2, 0, 272), torch.bfloat16, call.device)


@main_schemes
def test_out_may_be_x(device, scheme):
    for call in few_and_many_rows(device, scheme=scheme, hidden=656):
        for _, forced in call.with_options(max_sms=3).under_every_plan():
            x = call.x.clone()
            assert_same_bits(forced.but(x=x).run(x), run_into_poison(forced), forced)


@pytest.mark.usefixtures("release_memory")
@pytest.mark.parametrize("scheme", ["int4", "block"])
def test_one_graph_serves_changing_counts_and_moved_experts(device, scheme):
    count, capacity, hidden, intermediate = (
        (32, 160, 7168, 2048) if device.type == "cuda" else (4, 70, 256, 128)
    )
    experts = random_experts(device, count, hidden, intermediate, scheme)
    experts = dataclasses.replace(experts, input_scales=static_scales(device, None, 0.1))
    tokens = quantized(random_values((count, capacity, hidden), device), FP8_LAYOUTS["group"])
    counts = torch.zeros(count, dtype=torch.int32, device=device)
    call = MaskedCall(laid_out(tokens, torch.clone, transposed), experts, counts).with_options(
        expected_rows=8
    )
    out = call.poisoned_out()
    replay = captured(device, functools.partial(call.run, out))

    def replay_with(new_counts):
        counts.copy_(torch.as_tensor(new_counts))
        for tensor, value in zip(tensors_in(call.x), tensors_in(tokens), strict=True):
            overwrite(tensor, value)
        poison_rows(call.x, ~call.live_rows())
        poison(out)
        replay()
        wait_for(call)
        assert_result_is_right(call.but(note=f"counts {counts.tolist()}"), out)

    replay_with(torch.randint(17, (count,)))
    replay_with([0] * count)
    replay_with([capacity] * count)
    replay_with([0] * (count - 1) + [1])
    uneven = (torch.rand(count).pow(3) * capacity).int() + 1
    replay_with(uneven)
    for tensor in tensors_in(experts.gate_up, experts.down):
        bits(tensor)[[0, count - 1]] = bits(tensor)[[count - 1, 0]]
    replay_with(uneven)
