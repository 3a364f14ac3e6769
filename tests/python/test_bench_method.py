"""The benchmark times what it says it times, and its check catches wrong results."""

import pytest
import torch

import narrowgauge as ng
from narrowgauge.bench.check import TOLERANCE, Reference
from narrowgauge.bench.limits import Limits
from narrowgauge.bench.models import Model
from narrowgauge.bench.workload import Layer, Workload, draw_ids, make_workload

MODEL = Model("test", hidden=144, intermediate=80, experts=32, top_k=4)


@pytest.fixture
def layer():
    return Layer(MODEL, torch.device("cpu"))


def experts_read(call):
    return {(call.experts.down.data.data_ptr(), expert) for expert in call.ids.flatten().tolist()}


def test_uniform_routing_is_even_and_has_no_repeats():
    ids = draw_ids(MODEL, 4096, "uniform", torch.Generator().manual_seed(0))
    assert (ids.sort().values.diff() > 0).all()
    assert (ids.flatten().bincount() - 512).abs().max() < 100


def test_skewed_routing_sends_half_of_the_tokens_to_the_same_experts():
    ids = draw_ids(MODEL, 64, "skewed", torch.Generator().manual_seed(0))
    assert (ids == ids[0]).all(1).sum() == 32


@pytest.mark.parametrize("tokens", [1, 3, 8, 100])
@pytest.mark.parametrize("cold_experts", [1, 20, 100])
def test_no_expert_is_read_again_before_enough_others(layer, tokens, cold_experts):
    workload = make_workload(layer, tokens, "uniform", cold_experts * MODEL.expert_bytes)
    assert workload.cycled_bytes >= cold_experts * MODEL.expert_bytes
    reads = [experts_read(call) for call in workload.calls]
    for start in range(len(reads)):  # a window may run on into the next replay
        seen = set()
        for read in reads[start:] + reads[:start]:
            if len(seen) >= cold_experts:
                break
            assert not seen & read
            seen |= read
        assert len(seen) >= cold_experts


def test_bytes_and_flop_follow_the_routing_that_is_timed(layer):
    workload = make_workload(layer, 3, "uniform", 40 * MODEL.expert_bytes)
    for call, moved in zip(workload.calls, workload.bytes_moved, strict=True):
        matrices = call.experts.gate_up, call.experts.down
        expert_bytes = sum(matrix.data[0].nbytes + matrix.scale[0].nbytes for matrix in matrices)
        assert moved == len(experts_read(call)) * expert_bytes + 3 * (2 * 144 * 2 + 4 * 8)
    assert workload.flop == 2 * 3 * 4 * (160 * 144 + 144 * 80)


def test_a_workload_is_the_same_every_time(layer):
    first, again = (make_workload(layer, 5, "skewed", 0).calls for _ in range(2))
    assert all(torch.equal(a.x, b.x) and torch.equal(a.ids, b.ids) for a, b in zip(first, again, strict=True))
    assert not torch.equal(first[0].ids, first[1].ids)


def test_the_limit_is_the_slower_of_memory_and_arithmetic():
    limits = Limits(read_tb_per_s=2.0, read_by="", peak_tflop_per_s=1000.0, peak_by="")
    assert limits.time_us(Workload([], [20_000_000, 40_000_000], 10**9, 0)) == pytest.approx(16.2)
    assert limits.time_us(Workload([], [20_000_000], 10**11, 0)) == pytest.approx(100)


def test_the_check_catches_a_lost_expert_and_a_nan(layer):
    calls = make_workload(layer, 20, "uniform", 0).calls
    reference = Reference(calls)
    outputs = [ng.moe(call.x, call.experts, call.weights, call.ids) for call in calls]
    assert reference.worst_error(outputs) < TOLERANCE

    last = calls[-1]
    last.ids[-1, 0] = -1
    outputs[-1] = ng.moe(last.x, last.experts, last.weights, last.ids)
    assert reference.worst_error(outputs) > TOLERANCE
    outputs[0][0, 7] = torch.nan
    assert not reference.worst_error(outputs) <= 1e9
