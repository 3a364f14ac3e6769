"""Promise 3: the same inputs give the same bits, and with batch_invariant so does the same token."""

import pytest
import torch

from support.calls import SCHEMES_OF_32, WEIGHT_ONLY_SCHEMES, random_call
from support.checks import assert_same_bits, outputs_by_plan, run_guarded


@pytest.mark.parametrize("tokens", [1, 16, 600])
@pytest.mark.parametrize("scheme", ["block", "row", "int4g64", *SCHEMES_OF_32, *WEIGHT_ONLY_SCHEMES])
def test_runs_give_the_same_bits(device, scheme, tokens):
    call = random_call(
        device, tokens=tokens, experts=12, top_k=8, hidden=1040, intermediate=80, scheme=scheme
    )
    for plan, forced in call.under_every_plan():
        first, *others = (forced.run() for _ in range(20 if device.type == "cuda" else 2))
        for out in others:
            assert_same_bits(out, first, plan)


def assert_parts_equal_the_whole(call, parts):
    """For the plans that the library chooses, and for each forced one. A part is (start, stop, batch)."""
    call = call.with_options(batch_invariant=True)
    chosen = call.run()
    forced = {plan: run_guarded(call.with_options(plan=plan)) for plan in call.plans()}
    for start, stop, batch in parts:
        part = call.rows(start, stop)
        assert_same_bits(run_guarded(part, batch), chosen[start:stop], f"chosen for {batch} tokens")
        for plan, out in outputs_by_plan(part, batch):
            assert_same_bits(out, forced.get(plan, chosen)[start:stop], plan)


def test_a_token_has_the_same_bits_in_any_batch(device):
    call = random_call(device, tokens=200, experts=4, top_k=3, hidden=4096, intermediate=128)
    assert_parts_equal_the_whole(call, [(197, 200, 1), (5, 36, 31), (40, 72, 32), (100, 133, 33)])


@pytest.mark.parametrize("scheme", ["row", "tensor", "int4", "int4g64", *SCHEMES_OF_32])
def test_other_schemes_give_the_same_bits_in_any_batch(device, scheme):
    call = random_call(device, tokens=280, experts=4, scheme=scheme)
    assert_parts_equal_the_whole(call, [(0, 4, 1), (5, 36, 31), (100, 250, 150)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_decode_and_prefill_give_the_same_bits(device, dtype):
    call = random_call(device, tokens=2000, experts=16, top_k=4, hidden=272, intermediate=144, dtype=dtype)
    call = call.but(add=torch.randn_like(call.x), routed_scale=2.5)
    assert_parts_equal_the_whole(call, [(0, 16, 1), (0, 64, 8), (0, 600, 150)])


def test_a_token_has_the_same_bits_beside_any_others(device):
    call = random_call(device, tokens=200).with_options(batch_invariant=True)
    before = dict(outputs_by_plan(call))
    others = torch.arange(200, device=device) % 10 != 0
    call.x[others] *= 1000
    for expert in (0, -1):
        call.ids[others] = expert
        for plan, out in outputs_by_plan(call):
            assert_same_bits(out[::10], before[plan][::10], plan)


def test_the_first_plan_is_the_one_that_runs(device):
    call = random_call(device, tokens=4, hidden=2048)
    assert_same_bits(run_guarded(call), run_guarded(call.with_options(plan=call.plans()[0])))
