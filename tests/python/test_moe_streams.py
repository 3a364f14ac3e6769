"""Promises 7 and 8: stream order, graphs, threads, no host synchronisation, and no hangs."""

import functools

import pytest
import torch

import narrowgauge as ng
from support.calls import SCHEMES_OF_32, WEIGHT_ONLY_SCHEMES, random_call, unit_call
from support.checks import (
    assert_a_graph_survives,
    assert_accurate,
    assert_accurate_under_every_plan,
    assert_rows_equal,
    assert_same_bits,
    run_beside_a_rival,
)
from support.memory import overwrite, poison, poisoned
from support.streams import (
    captured,
    new_stream,
    run_back_to_back,
    run_between_writes,
    run_on_two_threads,
    synchronize,
    without_waiting,
)

small_and_large_batches = pytest.mark.parametrize("tokens", [2, 200])
eager_and_in_a_graph = pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])


@small_and_large_batches
@eager_and_in_a_graph
def test_calls_chained_output_to_input(device, in_graph, tokens):
    call = random_call(device, tokens=tokens, hidden=1040, intermediate=80).with_experts(limit=1.0)

    def chain(layer, states, between=lambda: None):
        for x, out in zip(states[:-1], states[1:], strict=True):
            layer.but(x=x, add=x).run(out)
            between()

    for plan, forced in call.under_every_plan():
        one_by_one, back_to_back = poisoned((2, 7, *call.x.shape), call.x.dtype, device)
        one_by_one[0] = back_to_back[0] = call.x
        chain(forced, one_by_one, lambda: synchronize(device))
        run_back_to_back(device, functools.partial(chain, forced, back_to_back), in_graph)
        assert one_by_one.isfinite().all(), f"plan {plan!r}"
        assert_same_bits(back_to_back, one_by_one, plan)


@small_and_large_batches
@eager_and_in_a_graph
def test_router_quantiser_and_layer_chained(device, in_graph, tokens):
    experts = random_call(device, experts=16).with_experts(limit=1.0).experts
    first = torch.randn(tokens, 272, device=device).bfloat16()

    def model(result, between=lambda: None):
        x = first
        for _ in range(4):
            weights, ids = ng.route(x[:, :16], 4)
            between()
            quantized = ng.quantize(x, ng.PER_GROUP)
            between()
            x = ng.moe(quantized, experts, weights, ids, add=x)
            between()
        result.copy_(x)

    one_by_one, back_to_back = poisoned((2, tokens, 272), torch.bfloat16, device)
    model(one_by_one, lambda: synchronize(device))
    run_back_to_back(device, functools.partial(model, back_to_back), in_graph)
    assert one_by_one.isfinite().all()
    assert_same_bits(back_to_back, one_by_one)


@small_and_large_batches
@eager_and_in_a_graph
@pytest.mark.parametrize("scheme", ["block", "int4g64", *SCHEMES_OF_32, *WEIGHT_ONLY_SCHEMES])
def test_inputs_written_just_before_and_just_after_a_call(device, scheme, in_graph, tokens):
    source, call = (random_call(device, tokens=tokens, scheme=scheme) for _ in range(2))
    pairs = list(zip(call.tensors(), source.tensors(), strict=True))
    expected = source.expected()

    for tensor, value in pairs:
        overwrite(tensor, value)
    for plan, forced in call.under_every_plan():
        outs = poisoned((len(pairs), *call.x.shape), call.x.dtype, device)
        run_back_to_back(device, functools.partial(run_between_writes, forced, pairs, outs), in_graph)
        assert_accurate(outs[0], expected, plan)
        assert_same_bits(outs, outs[0].expand_as(outs), plan)


@small_and_large_batches
@pytest.mark.parametrize("scheme", ["block", "row_tensor", "int4", *SCHEMES_OF_32, *WEIGHT_ONLY_SCHEMES])
def test_a_graph_replays_with_other_routing_tokens_and_weights(device, scheme, tokens):
    call, *others = (random_call(device, tokens=tokens, scheme=scheme) for _ in range(5))
    others[1].ids.fill_(5)
    others[2].ids.fill_(-1)
    expected = [other.expected() for other in others]
    for plan, forced in call.under_every_plan():
        out = call.poisoned_out()
        replay = captured(device, functools.partial(forced.run, out))
        for other, wanted in zip(others, expected, strict=True):
            for tensor, value in zip(call.tensors(), other.tensors(), strict=True):
                overwrite(tensor, value)
            poison(out)
            replay()
            assert_accurate(out, wanted, plan)


def test_a_graph_sees_scales_and_the_expert_map_change_in_place(device):
    call = unit_call(device).but(expert_map=torch.arange(4, device=device))
    call = call.with_experts(input_scales=(torch.ones(1, device=device), torch.ones(1, device=device)))
    out = call.poisoned_out()
    replay = captured(device, functools.partial(call.run, out))
    changes = [
        (lambda: None, 1.5),
        (lambda: call.experts.down.scale.mul_(2), 3),
        (lambda: call.expert_map.add_(2), 7),
        (lambda: call.experts.input_scales[1].fill_(0.25), 7 * 112 / 256),  # hidden activations saturate
        (lambda: call.experts.input_scales[0].zero_(), 0),
    ]
    for change, value in changes:
        change()
        replay()
        assert_rows_equal(out, value)


def test_a_graph_survives_a_larger_eager_call(device):
    small, large = (unit_call(device, repeat=tokens, hidden=4096) for tokens in (4, 2048))
    assert_a_graph_survives(small, large, 1.5)


@pytest.mark.parametrize(("tokens", "hidden", "gpu_repeats"), [(1, 8192, 1000), (300, 512, 50)])
@pytest.mark.whole_gpu("only one thread at a time may use a green context")
def test_two_threads_on_their_own_streams(device, tokens, hidden, gpu_repeats):
    calls = [unit_call(device, ids, repeat=tokens, hidden=hidden) for ids in ([[0, 1]], [[2, 3]])]
    for plan in calls[0].plans():
        outs = run_on_two_threads([call.with_options(plan=plan) for call in calls], gpu_repeats)
        assert_rows_equal(outs.flatten(1), [1.5, 3.5], plan)


@pytest.mark.whole_gpu("it makes a stream of its own")
def test_work_goes_to_the_current_stream_and_the_host_does_not_wait(gpu):
    calls = [forced for tokens in (1, 300) for _, forced in unit_call(gpu, repeat=tokens).under_every_plan()]
    logits = torch.randn(300, 4, device=gpu)

    def work():
        ng.route(logits, 2)
        ng.quantize(logits, ng.PER_TENSOR)
        return [call.run() for call in calls]

    synchronize(gpu)
    with new_stream(gpu):
        for call in calls:
            call.x.fill_(1)
        work()  # fills the allocator's cache for this stream
        with without_waiting(gpu):
            for call in calls:
                call.x.fill_(2)
            outs = work()
    synchronize(gpu)
    for call, out in zip(calls, outs, strict=True):
        assert_rows_equal(out, 6, call.options.plan)


def test_calls_run_on_the_tensors_device(gpu):
    current = torch.cuda.current_device()
    for index in (0, torch.cuda.device_count() - 1, 0):
        out = unit_call(torch.device(gpu.type, index), repeat=4, hidden=256).run()
        assert (out.device.index, torch.cuda.current_device()) == (index, current)
        assert_rows_equal(out, 1.5)


@pytest.mark.parametrize("tokens", [4, 300])
@pytest.mark.parametrize("max_sms", [1, 2, pytest.param(7, marks=pytest.mark.sanitize), 10_000])
def test_few_sms_are_enough(device, max_sms, tokens):
    call = random_call(device, tokens=tokens, hidden=1296).with_options(max_sms=max_sms)
    assert_accurate_under_every_plan(call)


@pytest.mark.parametrize("share", [0.0625, 0.75])
@pytest.mark.parametrize(("tokens", "hidden"), [(4096, 128), (1, 8192), (2048, 4096)])
@pytest.mark.parametrize("scheme", ["block", "int4", *SCHEMES_OF_32])
@pytest.mark.whole_gpu("the rival may take every SM of a green context")
def test_a_call_finishes_while_a_rival_holds_sms(gpu, scheme, tokens, hidden, share):
    call = unit_call(gpu, repeat=tokens, hidden=hidden, scheme=scheme)
    sms = int(share * torch.cuda.get_device_properties(gpu).multi_processor_count)
    for plan, forced in call.under_every_plan():
        out = run_beside_a_rival(forced, sms)
        assert_rows_equal(out, 1.5, plan)
