"""Promise 6: any shape, and every tile width, K length and count of column slabs."""

import pytest
import torch

from support.calls import MAIN_SCHEMES, WEIGHT_ONLY_SCHEMES, random_call, rows_for, unit_call, whole_groups
from support.checks import (
    assert_accurate,
    assert_accurate_under_every_plan,
    assert_rows_under_every_plan,
    outputs_by_plan,
)
from support.gemms import ROWS, thinned

other_schemes = pytest.mark.parametrize("scheme", [*MAIN_SCHEMES[1:], "tensor", *WEIGHT_ONLY_SCHEMES])


def call_with_rows_for_each_expert(device, counts, **settings):
    ids = torch.repeat_interleave(torch.tensor(counts)[torch.randperm(len(counts))])
    ids = ids[torch.randperm(len(ids)), None].to(device)
    call = random_call(device, tokens=len(ids), experts=len(counts), top_k=1, **settings)
    return call.but(ids=ids).with_unused_parts_poisoned()


@pytest.mark.parametrize("scheme", [*MAIN_SCHEMES, *WEIGHT_ONLY_SCHEMES])
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(8, 8, 8), (17, 3, 3), (32, 40, 8)])
def test_drafts_that_share_their_experts(device, scheme, tokens, experts, top_k):
    """Whole, ragged and several tiles of one expert in decode, and few CTAs that take many of them."""
    call = random_call(device, tokens=tokens, experts=experts, top_k=top_k, hidden=1168, scheme=scheme)
    call.ids[tokens // 2 :] = call.ids[0]
    for max_sms in thinned(device, [None, 7], 1):
        assert_accurate_under_every_plan(call.with_options(max_sms=max_sms))


@pytest.mark.parametrize(
    ("counts", "hidden", "intermediate"),
    [
        pytest.param(range(6), 272, 144, id="to-5"),
        pytest.param(range(18), 272, 144, id="to-17", marks=pytest.mark.sanitize),
        pytest.param(range(66), 272, 144, id="to-65"),
        pytest.param(range(1, 200, 8), 272, 144, id="each-tile-width", marks=pytest.mark.sanitize),
        pytest.param(range(341), 144, 48, id="to-340"),
    ],
)
def test_every_count_of_rows_for_an_expert(device, counts, hidden, intermediate):
    call = call_with_rows_for_each_expert(device, counts, hidden=hidden, intermediate=intermediate)
    assert_accurate_under_every_plan(call)


@other_schemes
@pytest.mark.parametrize("max_sms", [None, 3])
def test_counts_of_rows_in_other_schemes(device, scheme, max_sms):
    for counts in [range(6), range(18), range(66), ROWS][: None if device.type == "cuda" else 2]:
        call = call_with_rows_for_each_expert(device, counts, scheme=scheme)
        assert_accurate_under_every_plan(call.with_options(max_sms=max_sms))


@other_schemes
@pytest.mark.parametrize("batch", [8, 200])
def test_widths_in_other_schemes(device, scheme, batch):
    sizes = [(400 - width, width) for width in range(16, 272, 16)] + [(2880, 64), (64, 2880), (16, 16)]
    sizes += [size for k in range(128, 13 * 128 + 1, 128) for size in [(k, 128), (128, k)]]
    sizes = sorted({tuple(whole_groups(length, scheme) for length in size) for size in sizes})
    for hidden, intermediate in thinned(device, sizes, 3):
        call = random_call(
            device, tokens=rows_for(batch), experts=3, hidden=hidden, intermediate=intermediate, scheme=scheme
        )
        assert_accurate_under_every_plan(call, batch)


def test_every_batch_size_with_all_tokens_on_the_same_experts(device):
    call = random_call(device, tokens=340, experts=2, hidden=144, intermediate=48)
    expected = call.expected()
    for tokens in range(1, 341):
        for plan, out in outputs_by_plan(call.rows(0, tokens)):
            assert_accurate(out, expected[:tokens], f"{plan} at {tokens} tokens")


@pytest.mark.parametrize("batch", [8, 200])
@pytest.mark.parametrize("blocks", range(1, 11))
@pytest.mark.parametrize("axis", ["hidden", "intermediate"])
def test_k_from_one_block_to_more_than_a_pipeline_holds(device, axis, blocks, batch):
    sizes = {"hidden": 128, "intermediate": 128, axis: 128 * blocks}
    assert_accurate_under_every_plan(random_call(device, tokens=rows_for(batch), experts=3, **sizes), batch)


@pytest.mark.parametrize("length", range(128, 1281, 128))
def test_short_k_finishes_with_the_exact_sum(device, length):
    assert_rows_under_every_plan(unit_call(device, repeat=256, hidden=length, intermediate=length), 1.5)


@pytest.mark.parametrize("width", range(16, 272, 16))
def test_every_ragged_width(device, width):
    # Up's first row then lies at every multiple of 16 within a scale block.
    assert_accurate_under_every_plan(random_call(device, experts=3, hidden=400 - width, intermediate=width))


@pytest.mark.parametrize(
    ("hidden", "batch"),
    [
        pytest.param(2064, 16, marks=pytest.mark.sanitize),
        pytest.param(2064, 400, marks=pytest.mark.sanitize),
        (2880, 1),
        (4096, 2),
        (4096, 100),
        (5008, 700),
    ],
)
def test_wide_tokens(device, hidden, batch):
    call = random_call(device, tokens=rows_for(batch), experts=4, top_k=3, hidden=hidden, intermediate=80)
    assert_accurate_under_every_plan(call.but(add=torch.randn_like(call.x)), batch)


@pytest.mark.parametrize("batch", [1, 5, 64, pytest.param(300, marks=pytest.mark.sanitize)])
def test_most_experts_and_largest_top_k(device, batch):
    call = random_call(device, tokens=rows_for(batch), experts=1024, top_k=32, hidden=48, intermediate=16)
    call.ids[:, 0] = 1023
    assert_accurate_under_every_plan(call, batch)


@pytest.mark.parametrize("batch", [1, 70])
def test_smallest_layer(device, batch):
    call = random_call(device, tokens=rows_for(batch), experts=1, top_k=1, hidden=16, intermediate=16)
    assert_accurate_under_every_plan(call, batch)


@pytest.mark.parametrize(("counts", "width"), [((1, 0, 129, 7), 256), ((384, 384, 0, 0), 384)], ids=str)
def test_unpadded_groups_and_odd_numbers_of_tiles(device, counts, width):
    experts = [expert for expert, count in enumerate(counts) for _ in range(count)]
    call = unit_call(device, [[expert] for expert in experts], hidden=width, intermediate=width)
    assert_rows_under_every_plan(call, [0.5 * (expert + 1) for expert in experts])
