"""Promise 5: any routing. The layers here have exact results; see `unit_call`."""

import math

import pytest
import torch

import narrowgauge as ng
from support.calls import quantized, random_call, unit_call
from support.checks import assert_accurate_under_every_plan, assert_rows_under_every_plan
from support.memory import transposed

alone_and_in_a_crowd = pytest.mark.parametrize("repeat", [1, 200])


@alone_and_in_a_crowd
@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("ids", "rows"),
    [
        pytest.param([[0, 1]], [1.5], id="plain"),
        pytest.param([[2, 2], [0, 1]], [3, 1.5], id="repeated"),
        pytest.param([[3] * 32], [64], id="always-the-same"),
        pytest.param([[3, -1], [-1, -1]], [2, 0], id="padding"),
        pytest.param([[-1, -1], [-1, -1]], [0, 0], id="only-padding"),
        pytest.param([[4, 0], [2**31 - 1, -(2**31)], [2**16 + 1, 1]], [0.5, 0, 1], id="out-of-range"),
    ],
)
def test_ids(device, ids, rows, repeat):
    call = unit_call(device, ids, repeat=repeat).with_unused_parts_poisoned()
    assert_rows_under_every_plan(call, rows * repeat)


@alone_and_in_a_crowd
def test_int64_ids_are_not_truncated(device, repeat):
    ids = torch.tensor([[2**32 + 1, 0], [-(2**32), 2**63 - 1], [-(2**63), 3]], device=device).repeat(
        repeat, 1
    )
    call = unit_call(device, repeat=len(ids)).but(ids=ids).with_unused_parts_poisoned()
    assert_rows_under_every_plan(call, [0.5, 0, 2] * repeat)


@alone_and_in_a_crowd
@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_expert_map(device, dtype, repeat):
    # Two global ids share local expert 3, and the map's last entries name no local expert.
    expert_map = torch.tensor([-1, 3, -1, 0, 3, 1, 4, 2**20], dtype=dtype, device=device)
    call = unit_call(device, [[1, 3], [0, 2], [4, 1], [5, 8], [-1, 5], [6, 7]], repeat=repeat)
    assert_rows_under_every_plan(
        call.but(expert_map=expert_map).with_unused_parts_poisoned(), [2.5, 0, 4, 1, 1, 0] * repeat
    )


def test_int64_expert_map_is_not_truncated(device):
    call = unit_call(device).but(expert_map=torch.tensor([2**32 + 1, 2], device=device))
    assert_rows_under_every_plan(call, 1.5)


def test_expert_map_may_be_longer_than_the_limit_on_local_experts(device):
    expert_map = torch.full((5000,), -1, device=device)
    expert_map[-4:] = torch.arange(4)
    assert_rows_under_every_plan(
        unit_call(device, [[4999, 4996], [0, 4997]]).but(expert_map=expert_map), [2.5, 1]
    )


@alone_and_in_a_crowd
def test_a_token_with_no_expert_gets_only_add(device, repeat):
    call = unit_call(device, [[-1, -1], [0, 1]], repeat=repeat)
    call.x[::2] = math.nan
    assert_rows_under_every_plan(call.but(add=torch.full_like(call.x, 7), routed_scale=2.0), [7, 10] * repeat)


@pytest.mark.parametrize("fp8", [False, True])
def test_no_tokens(device, fp8):
    call = unit_call(device, repeat=0)
    if fp8:
        x = quantized(torch.ones(1, 128, device=device), ng.PER_GROUP)
        call = call.but(x=ng.QTensor(x.data[:0], x.scale[:0], x.block))
    else:
        assert call.x.data_ptr() == 0
    for _, forced in [(None, call), *call.under_every_plan()]:
        out = forced.run()
        assert (out.shape, out.dtype, out.device) == ((0, 128), torch.bfloat16, call.device)
        assert forced.run(out) is out


def test_routing_from_nan_logits_is_safe_to_run(device):
    logits = torch.tensor([[math.nan] * 4, [0, 0, -math.inf, -math.inf]], device=device)
    weights, ids = ng.route(logits, 2)
    out = unit_call(device, repeat=2).but(weights=weights, ids=ids).run()
    assert (out[1] == 1.5).all()


@pytest.mark.parametrize("scheme", ["block", "int4"])
@pytest.mark.parametrize("top_k", [1, 3, 8, 22])
@pytest.mark.parametrize("block", [ng.PER_GROUP, ng.PER_ROW], ids=["groups", "rows"])
def test_tokens_as_an_expert_parallel_rank_receives_them(device, scheme, top_k, block):
    """In FP8, with from none to all of their ids live, so that a combine packs some runs of tokens and not others."""
    call = random_call(device, tokens=700, top_k=top_k, hidden=768, intermediate=128, scheme=scheme)
    share = torch.linspace(-0.2, 1.3, 700, device=device)[:, None]
    ids = call.ids.masked_fill(torch.rand(700, top_k, device=device) >= share, -1)
    x = quantized(call.x, block)
    x = ng.QTensor(x.data, transposed(x.scale), block)
    call = call.but(x=x, ids=ids, add=torch.randn_like(call.x) / 8)
    assert_accurate_under_every_plan(call.with_unused_parts_poisoned())
