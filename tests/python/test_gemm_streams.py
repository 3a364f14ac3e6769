"""Promises 1, 7 and 8 for GEMMs and the masked layer: stream order, graphs, threads, and no hangs."""

import functools

import pytest
import torch

import narrowgauge as ng
from support.checks import (
    assert_a_graph_survives,
    assert_result_is_right,
    assert_rows_equal,
    assert_same_bits,
    judge_of,
    run_beside_a_rival,
)
from support.gemms import (
    MAIN_PAIRS,
    OPERATIONS,
    PAIRS_OF_32,
    WEIGHT_ONLY_PAIRS,
    random_gemm,
    random_operation,
    thinned,
)
from support.memory import overwrite, poison, poisoned, transposed
from support.streams import (
    captured,
    new_stream,
    run_back_to_back,
    run_between_writes,
    run_on_two_threads,
    stall,
    synchronize,
    wait_for,
    without_waiting,
)

every_operation = pytest.mark.parametrize("operation", OPERATIONS)
each_format = pytest.mark.parametrize("pair", ["group_block", "tensor_int4", *PAIRS_OF_32])
eager_and_in_a_graph = pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])


def sample_of_plans(call, count):
    """The chosen plan, and others spread over the list: a capture or a stall costs milliseconds."""
    plans = [forced for _, forced in call.under_every_plan()]
    return plans[:: -(-len(plans) // (count if call.device.type == "cuda" else 1))]


@pytest.mark.parametrize("pair", MAIN_PAIRS)
@eager_and_in_a_graph
@pytest.mark.parametrize("rows", [2, 200])
def test_a_model_of_chained_calls(device, rows, in_graph, pair):
    up, down = (random_gemm(device, "linear", pair, rows, n, 256, data="normal") for n in (512, 256))
    experts = random_operation(device, "masked_moe", pair, [1, 1], 128, 256).with_experts(limit=1.0).experts
    counts = torch.tensor([rows // 2] * 2, device=device)

    def model(result, between=lambda: None):
        steps = [
            lambda x: ng.linear(x, up.b),
            lambda x: ng.act_and_mul(x, limit=1.0, block=ng.PER_GROUP),
            lambda x: ng.gemm(x, down.b),
            lambda x: ng.linear(x, down.b),
            lambda x: ng.masked_moe(x.view(2, -1, 256), experts, counts),
            lambda x: ng.masked_gemm(ng.quantize(x, ng.PER_ROW), experts.gate_up, counts).flatten(0, 1),
        ]
        x = up.a
        for step in steps * 2:
            x = step(x)
            between()
        result.copy_(x)

    one_by_one, back_to_back = poisoned((2, rows, 256), torch.bfloat16, device)
    model(one_by_one, lambda: synchronize(device))
    run_back_to_back(device, functools.partial(model, back_to_back), in_graph)
    assert one_by_one.isfinite().all() and one_by_one.any()
    assert_same_bits(back_to_back, one_by_one)


@every_operation
@each_format
@eager_and_in_a_graph
def test_inputs_written_just_before_and_just_after_a_call(device, in_graph, pair, operation):
    for rows in thinned(device, [2, 140], 1):
        call = random_operation(device, operation, pair, rows, 144, 528)
        pairs = [(tensor, tensor.clone()) for tensor in call.tensors()]
        for forced in sample_of_plans(call, 3):
            outs = poisoned((len(pairs), *call.out_shape), call.out_dtype, device)
            run_back_to_back(device, functools.partial(run_between_writes, forced, pairs, outs), in_graph)
            assert_result_is_right(forced, outs[0])
            assert_same_bits(outs, outs[0].expand_as(outs), forced)


@pytest.mark.parametrize("pair", [pair for pair in MAIN_PAIRS if "mxfp8" not in pair])
def test_a_gemm_reads_the_weights_that_the_call_before_it_wrote(device, pair):
    # The library's own kernels let their successors start early, which torch's do not.
    source = torch.randn(4096 if device.type == "cuda" else 24, 2048, device=device)
    call = random_gemm(device, "dense", pair, 4, 8, 2048, data="normal")

    def requantised(factor):
        w = source * factor
        if call.b.format == "int4":
            return ng.quantize_int4(w, call.b.block[1])
        return ng.quantize_mxfp4(w) if call.b.format == "e2m1" else ng.quantize(w, call.b.block)

    factors = [1.0, -3.0, 0.7, -0.1]
    stall(device)
    outs = [call.but(b=requantised(factor)).run() for factor in factors]
    for factor, out in zip(factors, outs, strict=True):
        assert_result_is_right(call.but(b=requantised(factor)), out)


@every_operation
@pytest.mark.parametrize("pair", [*MAIN_PAIRS, "tensor_int4", *WEIGHT_ONLY_PAIRS])
def test_a_graph_replays_with_other_groups_activations_and_weights(device, pair, operation):
    for most in thinned(device, [12, 150], 1):
        call, *others = (random_operation(device, operation, pair, most, 80, 272) for _ in range(5))
        if operation not in ("dense", "linear"):
            groups = [other.args[2] for other in others]
            groups[0].copy_(groups[0].flip(0) if operation != "grouped" else groups[0] // 3)
            groups[1].fill_(-1 if operation == "banded" else 0)
            groups[2][1:] = 3 if operation == "banded" else 10**6
        judges = [judge_of(other.with_unused_parts_poisoned()) for other in others]
        for forced in sample_of_plans(call, 4):
            out = call.poisoned_out()
            replay = captured(device, functools.partial(forced.run, out))
            for number, (other, judge) in enumerate(zip(others, judges, strict=True)):
                for tensor, value in zip(call.tensors(), other.tensors(), strict=True):
                    overwrite(tensor, value)
                poison(out)
                replay()
                wait_for(forced)
                assert not (fault := judge(out)), f"{forced}, replay {number} with {other.args[2:]}: {fault}"


def test_a_graph_survives_a_larger_eager_call(device):
    small, large = (
        random_gemm(device, "linear", "group_block", m, 256, 4096, data="ones") for m in (4, 2048)
    )
    assert_a_graph_survives(small, large, 4096)


@pytest.mark.whole_gpu("only one thread at a time may use a green context")
def test_k_split_a_thousand_times_on_each_of_two_streams(device):
    calls = [random_gemm(device, "dense", "group_block", 1, 128, 8192, data="ones") for _ in range(2)]
    calls[1].b.scale.mul_(2)
    for plan in calls[0].plans_to_test():
        outs = run_on_two_threads([call.with_options(plan=plan) for call in calls], gpu_repeats=1000)
        assert_rows_equal(outs.flatten(1), [8192, 16384], plan)


@every_operation
@each_format
@pytest.mark.whole_gpu("only one thread at a time may use a green context")
def test_two_threads_on_their_own_streams(device, pair, operation):
    calls = [random_operation(device, operation, pair, rows, 144, 528) for rows in (70, 70)]
    for call, outs in zip(calls, run_on_two_threads(calls, gpu_repeats=40), strict=True):
        assert_result_is_right(call, outs[0])
        assert_same_bits(outs, outs[0].expand_as(outs), call)


@pytest.mark.whole_gpu("it makes a stream of its own")
def test_work_goes_to_the_current_stream_and_the_host_does_not_wait(gpu):
    calls = [
        random_operation(gpu, operation, pair, rows, 144, 528)
        for operation in OPERATIONS
        for pair in [*MAIN_PAIRS, *WEIGHT_ONLY_PAIRS]
        for rows in (1, 300)
    ]
    calls += [call.with_layouts(transposed) for call in calls[1::2]]
    outs, w = [call.poisoned_out() for call in calls], torch.randn(64, 256, device=gpu)

    def work():
        q = ng.quantize_int4(w)
        ng.pack_int4(q.data, q.scale.bfloat16())
        ng.quantize_mxfp4(w)
        ng.act_and_mul(w, block=ng.PER_GROUP)
        for call, out in zip(calls, outs, strict=True):
            call.run(out)

    synchronize(gpu)
    with new_stream(gpu):
        work()  # fills the allocator's cache for this stream
        with without_waiting(gpu):
            for out in outs:
                poison(out)
            work()
    synchronize(gpu)
    for call, out in zip(calls, outs, strict=True):
        assert_result_is_right(call, out)


def test_calls_run_on_the_tensors_device(gpu):
    current = torch.cuda.current_device()
    for index in (0, torch.cuda.device_count() - 1, 0):
        out = random_gemm(
            torch.device(gpu.type, index), "dense", "group_block", 4, 256, 256, data="ones"
        ).run()
        assert (out.device.index, torch.cuda.current_device()) == (index, current)
        assert_rows_equal(out, 256)


@every_operation
@each_format
@pytest.mark.parametrize("share", [0.0625, 0.5])
@pytest.mark.whole_gpu("the rival may take every SM of a green context")
def test_a_call_finishes_while_a_rival_holds_sms(gpu, share, pair, operation):
    # With half of the SMs free, some GPC has room for the largest cluster.
    sms = int(share * torch.cuda.get_device_properties(gpu).multi_processor_count)
    for shape in [(2048, 2048, 256), (1, 128, 8192), (16, 2048, 2048)]:
        call = random_operation(gpu, operation, pair, *shape)
        judge = judge_of(call)
        for _, forced in call.under_every_plan():
            out = run_beside_a_rival(forced, sms)
            assert not (fault := judge(out)), f"{forced}: {fault}"


@pytest.mark.parametrize("rows", [1, 16, 64])
@pytest.mark.whole_gpu("the rival may take every SM of a green context")
def test_a_split_gemm_finishes_beside_a_rival_on_nine_tenths_of_the_sms(gpu, rows):
    call = random_operation(gpu, "linear", "group_block", rows, 1024, 4096)
    out = run_beside_a_rival(call, round(0.9 * torch.cuda.get_device_properties(gpu).multi_processor_count))
    assert not (fault := judge_of(call)(out)), fault


@each_format
@pytest.mark.parametrize("free", [1, 2, 13, 16, 32, 48])
@pytest.mark.whole_gpu("the rival may take every SM of a green context")
def test_a_gemm_under_max_sms_finishes_while_a_rival_holds_the_rest(gpu, pair, free):
    held = torch.cuda.get_device_properties(gpu).multi_processor_count - free
    for shape in [(1, 128, 8192), (16, 512, 4096), (64, 1024, 4096), (256, 256, 8192), (2048, 2048, 256)]:
        call = random_operation(gpu, "linear", pair, *shape).with_options(max_sms=free)
        out = run_beside_a_rival(call, held)
        assert not (fault := judge_of(call)(out)), f"{call}: {fault}"
