"""Promises 1, 4 and 7: the workspace is bounded, may hold any bytes, and holds no copy of the weights."""

import functools

import pytest
import torch

import narrowgauge as ng
from support import c_abi
from support.calls import SCHEMES_OF_32, WEIGHT_ONLY_SCHEMES, Call, random_call, unit_call
from support.checks import assert_rows_equal
from support.memory import Guarded, is_poison
from support.streams import captured
from support.workspaces import (
    assert_a_byte_too_few_is_refused,
    assert_any_bytes_will_do,
    assert_nothing_else_is_allocated,
    sizes_by_plan,
    without_data,
)


def call_without_data(tokens, experts, top_k, hidden, intermediate):
    gate_up = without_data((experts, 2 * intermediate, hidden), "block")
    down = without_data((experts, hidden, intermediate), "block")
    x = torch.empty(tokens, hidden, dtype=torch.bfloat16, device="meta")
    weights = torch.empty(tokens, top_k, device="meta")
    return Call(x, ng.Experts(gate_up, down), weights, weights.int())


@pytest.mark.parametrize(
    ("experts", "top_k", "hidden", "intermediate"),
    [
        (256, 8, 7168, 256),
        (256, 8, 7168, 2048),
        (128, 8, 2048, 768),
        (8, 2, 4096, 14336),
        (128, 4, 2880, 2880),
        (1024, 32, 16384, 16),
        (1024, 32, 16, 144),
        (1024, 1, 16, 16),
    ],
)
def test_size_is_within_the_bound_at_any_batch(device, experts, top_k, hidden, intermediate):
    for tokens in [0, 1, 2, 7, 16, 33, 64, 256, 1000, 4096, 8192, 56_000, 10**6, (2**31 - 1) // top_k]:
        bound = tokens * top_k * (2 * hidden + 1.1 * intermediate + 16) + 1.1 * tokens * hidden + 16e6
        call = call_without_data(tokens, experts, top_k, hidden, intermediate)
        for plan, size in sizes_by_plan(call, device).items():
            assert size <= bound and size < 1e9, f"plan {plan!r} takes {size} bytes for {tokens} tokens"


@pytest.mark.parametrize(
    "scheme",
    [pytest.param("block", marks=pytest.mark.sanitize), "int4g64", *SCHEMES_OF_32, *WEIGHT_ONLY_SCHEMES],
)
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 2064), (9, 272), (300, 1040)])
def test_it_may_hold_any_bytes_and_is_not_overrun(device, tokens, hidden, scheme):
    call = random_call(device, tokens=tokens, hidden=hidden, scheme=scheme)
    call.ids[::4, 0] = -1
    assert_any_bytes_will_do(call, offset=0)


def test_it_needs_only_16_byte_alignment(device):
    call = unit_call(device, repeat=200)
    for plan, forced in call.under_every_plan():
        out = call.poisoned_out()
        args = c_abi.moe_args(forced, out)
        workspace = Guarded((c_abi.workspace_bytes("moe", args, device) + 16,), torch.uint8, device)
        c_abi.run("moe", args, workspace.tensor[16:])
        assert_rows_equal(out, 1.5, plan)
        assert workspace.intact() and is_poison(workspace.tensor[:16]), f"plan {plan!r}"


def test_one_sized_from_shapes_serves_any_routing(device):
    call = unit_call(device, [[0, 1], [2, 3]], repeat=128)
    even = call.ids.clone()
    for plan, forced in call.under_every_plan():
        call.ids.copy_(even)
        out = call.poisoned_out()
        args = c_abi.moe_args(forced, out)
        workspace = Guarded((c_abi.workspace_bytes("moe", args, device),), torch.uint8, device)
        replay = captured(device, functools.partial(c_abi.run, "moe", args, workspace.tensor))
        replay()
        assert_rows_equal(out, [1.5, 3.5] * 128, plan)
        call.ids.copy_(even[1])
        replay()
        assert_rows_equal(out, 3.5, plan)
        assert workspace.intact(), f"plan {plan!r} wrote outside its workspace"


def test_a_short_one_is_refused(device):
    assert_a_byte_too_few_is_refused(unit_call(device, repeat=64))


@pytest.mark.parametrize("tokens", [1, 256])
@pytest.mark.parametrize("scheme", ["block", "row", "int4", *SCHEMES_OF_32, *WEIGHT_ONLY_SCHEMES])
def test_a_call_allocates_its_workspace_and_nothing_else(gpu, scheme, tokens):
    # 150 million weights
    call = random_call(gpu, tokens=tokens, experts=32, hidden=2048, intermediate=768, scheme=scheme)
    assert_nothing_else_is_allocated(call)
