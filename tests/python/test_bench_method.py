"""The benchmark times what it says it times, and its check catches wrong results."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import narrowgauge as ng
from narrowgauge.bench.check import TOLERANCE, Reference
from narrowgauge.bench.models import PRESETS, Model
from narrowgauge.bench.operands import SCHEMES, Stock
from narrowgauge.bench.roofline import Roofline
from narrowgauge.bench.suites import SUITES, block, dense, expert_parallel, grouped
from narrowgauge.bench.suites.moe import Layer, draw_ids, make_workload
from narrowgauge.bench.suites.request import Request
from narrowgauge.bench.workload import cycle

MODEL = Model("test", hidden=144, intermediate=80, experts=32, top_k=4)
CPU = torch.device("cpu")
INT4 = replace(SCHEMES["row"], format="int4")


@pytest.fixture
def layer():
    return Layer(MODEL, Stock(CPU))


def experts_read(call):
    return {(call.experts.down.data.data_ptr(), expert) for expert in call.ids.flatten().tolist()}


@pytest.mark.parametrize(("l2_mib", "cold_bytes"), [(50, 200_000_000), (96, 288 << 20), (126, 378 << 20)])
def test_more_weights_are_cycled_through_a_larger_l2(monkeypatch, l2_mib, cold_bytes):
    gpu = SimpleNamespace(L2_cache_size=l2_mib << 20)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    assert Request(Stock(torch.device("cuda"))).cold_bytes == cold_bytes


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
    workload = make_workload(layer, tokens, "uniform", cold_experts * layer.expert_bytes)
    assert workload.cycled_bytes >= cold_experts * layer.expert_bytes
    assert_cold([experts_read(call) for call in workload.calls], cold_experts)


@pytest.mark.parametrize(("tokens", "cold_experts"), [(1, 30), (3, 30), (40, 20)])
def test_a_blocks_router_picks_the_cold_experts_that_are_counted(monkeypatch, tokens, cold_experts):
    model = replace(PRESETS["deepseek-v3"], hidden=64, intermediate=16, tp=1)
    monkeypatch.setitem(PRESETS, "deepseek-v3", model)
    layer = Layer(model, Stock(CPU))
    workload = block.make_workload(layer, tokens, cold_experts * layer.expert_bytes)
    assert_cold([experts_read(call.routed) for call in workload.calls], cold_experts)
    for call, moved in zip(workload.calls, workload.bytes_moved, strict=True):
        ids = call.bind()(return_routing=True)[2]
        assert torch.equal(ids.sort().values, call.routed.ids.sort().values)
        assert all(len(groups.unique()) <= 4 for groups in ids // 32)
        assert moved == (len(ids.unique()) + 1) * layer.expert_bytes + 256 * (2 * 64 + 4) + tokens * 4 * 64
    own = [(call.router.weight.data_ptr(), call.shared.down.data.data_ptr()) for call in workload.calls]
    assert len({address for pair in own for address in pair}) == 2 * len(own)
    assert workload.flop == 2 * tokens * 64 * (256 + 9 * 3 * 16)


def test_an_expert_parallel_rank_receives_its_share_of_the_tokens():
    ids = expert_parallel.draw_received_ids(
        PRESETS["deepseek-v3"], 32, 8192, torch.Generator().manual_seed(0)
    )
    none_local = math.comb(224, 8) / math.comb(256, 8)
    assert len(ids) == pytest.approx(8192 * (1 - none_local), rel=0.02)
    assert int((ids >= 0).sum()) == pytest.approx(8192, rel=0.03)
    assert ids.unique().tolist() == list(range(-1, 32)) and (ids >= 0).any(1).all()


def test_the_bare_gemms_have_the_layers_live_rows_and_flop():
    series = first_series("ep", "fp8 block", models=[replace(MODEL, hidden=256, intermediate=128)])
    layers, gemms = series.make(40), series.beside["gemms"](40)
    flop = 0
    for layer, bare in zip(layers.calls, gemms.calls, strict=True):
        counts = [int((layer.ids == expert).sum()) for expert in range(4)]
        assert layer.x.block == ng.PER_GROUP and layer.experts.down.shape == (4, 256, 128)
        for gemm in (bare.up, bare.down):
            assert gemm.bounds.diff().tolist() == counts
            flop += 2 * gemm.a.shape.numel() * gemm.b.shape[1]
    assert layers.flop == flop // len(layers.calls)


def assert_cold(reads, cold_experts):
    for start in range(len(reads)):  # a window may run on into the next replay
        seen = set()
        for read in reads[start:] + reads[:start]:
            if len(seen) >= cold_experts:
                break
            assert not seen & read
            seen |= read
        assert len(seen) >= cold_experts


def test_bytes_and_flop_follow_the_routing_that_is_timed(layer):
    workload = make_workload(layer, 3, "uniform", 40 * layer.expert_bytes)
    for call, moved in zip(workload.calls, workload.bytes_moved, strict=True):
        matrices = call.experts.gate_up, call.experts.down
        expert_bytes = sum(matrix.data[0].nbytes + matrix.scale[0].nbytes for matrix in matrices)
        assert moved == len(experts_read(call)) * expert_bytes + 3 * (2 * 144 * 2 + 4 * 8)
    assert workload.flop == 2 * 3 * 4 * (160 * 144 + 144 * 80)


def test_a_workload_is_the_same_every_time(layer):
    first, again = (make_workload(layer, 5, "skewed", 0).calls for _ in range(2))
    assert all(torch.equal(a.x, b.x) and torch.equal(a.ids, b.ids) for a, b in zip(first, again, strict=True))
    assert not torch.equal(first[0].ids, first[1].ids)


def test_the_roofline_is_the_slower_of_memory_and_arithmetic():
    roofline = Roofline(2.0, "reads", 1000.0, "GEMMs", 1.0, "copies")
    assert roofline.time_us([20_000_000, 40_000_000], 10**9) == pytest.approx(16.2)
    assert roofline.time_us([20_000_000], 10**11) == pytest.approx(100)
    assert roofline.time_us([20_000_000], 0) == pytest.approx(21.2)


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


def first_series(suite, variant, **choices):
    request = Request(Stock(CPU), formats=["fp8", "int4"], **choices)
    return next(series for series in SUITES[suite].series(request) if series.variant == variant)


@pytest.mark.parametrize(
    ("suite", "variant"),
    [
        ("block", "fp8 block"),
        ("ep", "int4 row"),
        ("small", "fp8 block, apart"),
        ("dense", "fp8 block"),
        ("dense", "int4 row"),
        ("linear", "fp8 tensor"),
        ("masked", "fp8 block, poisson counts"),
        ("grouped", "int4 row, exact counts"),
        ("quantize", "fp8 group, masked"),
        ("quantize", "int4"),
        ("act_and_mul", "bf16"),
    ],
)
def test_every_suites_check_catches_a_lost_last_row(suite, variant):
    workload = first_series(suite, variant).make(9)
    reference = Reference(workload.calls)
    outputs = [call.bind()() for call in workload.calls]
    assert reference.worst_error(outputs) < workload.tolerance
    last_row = tuple(index[-1] for index in workload.calls[-1].rows())
    (outputs[-1].data if isinstance(outputs[-1], ng.QTensor) else outputs[-1])[last_row] = 0
    assert reference.worst_error(outputs) > workload.tolerance


@pytest.mark.parametrize(("copy_bytes", "copies", "calls"), [(300, 1, 16), (70, 3, 18), (5, 40, 40)])
def test_copies_are_read_in_turn_and_the_cycle_runs_on_into_the_next_replay(copy_bytes, copies, calls):
    assert cycle(16, copy_bytes, 200) == [call % copies for call in range(calls)]


def test_a_dense_gemm_cycles_through_weights_that_its_schemes_share(monkeypatch):
    monkeypatch.setattr(Request, "cold_bytes", 100_000)
    request = Request(Stock(CPU))
    block, row = (dense.make_workload(request, 128, 256, SCHEMES[name], 3) for name in ("block", "row"))
    addresses = [call.b.data.data_ptr() for call in block.calls]
    assert len(set(addresses)) == 4 and block.cycled_bytes == 4 * (128 * 256 + 2 * 4)
    assert addresses == [call.b.data.data_ptr() for call in row.calls]
    assert row.bytes_moved[0] == 128 * (256 + 4) + 3 * (256 + 4 + 2 * 128)
    assert row.flop == 2 * 3 * 128 * 256


def test_grouped_gemms_count_only_live_rows_and_the_weights_that_they_need():
    request = Request(Stock(CPU))
    masked, packed = (
        grouped.make_workload(request, 64, 128, "poisson", INT4, 1, masked=layout) for layout in (True, False)
    )
    counts = [call.counts for call in masked.calls]
    assert counts == [call.counts for call in packed.calls] and any(0 in each for each in counts)
    assert [call.bounds.diff().tolist() for call in packed.calls] == counts
    moved = [sum(map(bool, each)) * 64 * (64 + 2) + sum(each) * (128 + 4 + 2 * 64) for each in counts]
    assert masked.bytes_moved == packed.bytes_moved == moved


def test_the_capacity_grows_to_hold_the_counts():
    (call, *_) = first_series("masked", "int4 row, exact counts").make(33).calls
    assert call.counts == [33] * 4 and call.a.shape[1] >= 33


@pytest.mark.parametrize(
    ("suite", "variant", "row_bytes"),
    [
        ("quantize", "fp8 group, masked", 3 * 256 + 8),
        ("quantize", "fp8 static", 3 * 256),
        ("quantize", "int4", 2.5 * 256 + 8),
        ("act_and_mul", "bf16", 6 * 256),
        ("act_and_mul", "fp8 group", 5 * 256 + 8),
    ],
)
def test_a_conversion_moves_its_live_input_and_output_once(suite, variant, row_bytes):
    workload = first_series(suite, variant, columns=[256]).make(10)
    assert set(workload.bytes_moved) == {10 * row_bytes}
    assert sum(workload.calls[0].counts or [10]) == 10
