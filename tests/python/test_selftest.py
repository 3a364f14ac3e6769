"""`narrowgauge selftest` passes a right library, and finds each kind of fault that is planted in one."""

import contextlib
import dataclasses
import itertools
import multiprocessing
import re
import types

import pytest
import torch

import narrowgauge as ng
from narrowgauge.cli import main
from narrowgauge.selftest import green, workers
from narrowgauge.selftest.calls import AnyCall
from narrowgauge.selftest.draws import Sizes, draw_call
from narrowgauge.selftest.gemms import random_gemm
from narrowgauge.selftest.memory import bits, overwrite, tensors_in
from narrowgauge.selftest.parts import PARTS, cases, green_contexts, held_sms, long_batch, order, waiting
from narrowgauge.selftest.trial import Trial
from narrowgauge.selftest.workers import Task, Workers, attempt

CPU = torch.device("cpu")


@pytest.fixture
def selftest(capsys):
    """Runs the command in this process, where faults can be planted. Returns its status and its text."""

    def run(options):
        status = main(["selftest", "--device", "cpu", "--workers", "0", *options.split()])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def plant(monkeypatch):
    """Has `spoil(call, out)` follow every GEMM and layer."""

    def plant(spoil):
        def run_and_spoil(call, out=None):
            out = run(call, out)
            spoil(call, out)
            return out

        run = AnyCall.run
        monkeypatch.setattr(AnyCall, "run", run_and_spoil)

    return plant


def one_case(kind):
    return f"--part cases --first {cases.KINDS.index(kind)} --count 1"


def write_past_the_end(_, out):
    last = out.storage_offset() + sum(
        (size - 1) * step for size, step in zip(out.shape, out.stride(), strict=True)
    )
    bits(out).as_strided((1,), (1,), last + 1).zero_()


def flipping_low_bits(*runs):
    """Far less than any tolerance of a layer, except for a row of zeros."""
    counter = itertools.count()
    return lambda _, out: bits(out[..., :1]).bitwise_xor_((out[..., :1] != 0) & (next(counter) in runs))


@pytest.mark.whole_gpu("the rival may take every SM of a green context")
def test_a_right_library_passes(device, selftest):
    status, text = selftest(f"--device {device} --part cases --count {2 * len(cases.KINDS)}")
    assert status == 0 and "No faults found" in text, text
    status, text = selftest(f"--device {device} --part replays,threads rival green --count 3")
    assert status == 0 and len(re.findall(r"passed +3 trials.* \d+\.\d s", text)) >= 2, text
    assert ("skipped: it needs a GPU" in text) == (device.type == "cpu")


@pytest.mark.parametrize("kind", ["dense", "grouped", "masked", "moe", "masked_moe", "moe_block"])
def test_a_wrong_value_is_found(selftest, plant, kind):
    plant(lambda _, out: out[..., -1:].add_(1000))
    status, text = selftest(one_case(kind))
    assert status == 1 and "should be" in text and "FAILED: cases" in text, text


def test_the_default_run_has_weight_only_gemms_and_layers_in_every_format():
    seen = {"gemm": set(), "layer": set()}
    for number in range(PARTS["cases"].quick):
        kind = cases.KINDS[number % len(cases.KINDS)]
        if kind.endswith("_a16"):
            call = draw_call(Trial(CPU, 0, "cases", number), kind, Sizes(64, 2**15, 2**19))
            w = call.experts.down if "moe" in kind else call.b
            assert not call.experts.quantize_inputs if "moe" in kind else call.weight_only
            seen["layer" if "moe" in kind else "gemm"].add((w.format, w.block, w.zero is not None))
    fp8 = {("e4m3", block, False) for block in (ng.PER_BLOCK, ng.PER_ROW, ng.PER_TENSOR, (1, 32), (32, 32))}
    int4 = {("int4", (1, group), zero) for group in (32, 64, 128) for zero in (False, True)}
    int8 = {("int8", block, False) for block in (ng.PER_ROW, ng.PER_GROUP)}
    fp4 = {("e2m1", (1, group), False) for group in (16, 32)}
    assert seen["gemm"] == seen["layer"] == fp8 | int4 | int8 | fp4


@pytest.mark.parametrize("kind", ["dense_a16", "moe_a16", "masked_moe_a16"])
def test_an_error_that_only_fp8_would_excuse_is_found_in_a_weight_only_call(selftest, plant, kind):
    plant(lambda _, out: out[..., :1, :].mul_(1.03))
    status, text = selftest(one_case(kind))
    assert status == 1 and "rows 0;" in text, text


@pytest.mark.parametrize(
    ("kind", "lose"),
    [
        ("linear_a16", lambda call: call.but(add=None)),
        ("moe_block", lambda call: call.but(shared_gate=None)),
        ("moe_block", lambda call: call.but(router=dataclasses.replace(call.router, logit_bias=None))),
    ],
)
def test_an_ignored_argument_is_found(monkeypatch, kind, lose):
    run = AnyCall.run
    monkeypatch.setattr(AnyCall, "run", lambda call, out=None: run(lose(call), out))
    numbers = range(cases.KINDS.index(kind), PARTS["cases"].quick, len(cases.KINDS))
    assert any("should be" in (attempt(Task(CPU, 0, "cases", number)).fault or "") for number in numbers)


def test_a_fault_of_one_plan_is_named_and_repeated_by_the_printed_command(selftest, plant):
    def spoil(call, out):
        if call.options.plan == call.with_options(plan=None).plans()[0]:
            out.mul_(1.25)

    plant(spoil)
    _, text = selftest("--part cases --seed 8 --count 2")
    failure, options = re.search(
        r"(?s)(cases: trial 1 of seed 8 .*?)To repeat it: narrowgauge selftest (.*?)\n", text
    ).groups()
    assert re.search(r"the library's choice.*: right", failure)
    status, again = selftest(options)
    assert status == 1 and failure in again and "1 trial," in again


@pytest.mark.parametrize("options", [one_case("dense"), one_case("moe"), "--part replays", "--part threads"])
def test_a_write_past_the_end_is_found(selftest, plant, options):
    plant(write_past_the_end)
    status, text = selftest(f"{options} --count 1")
    assert status == 1 and "wrote outside its output" in text, text


def test_a_write_to_a_row_past_a_count_is_found(selftest, plant):
    plant(lambda _, out: out.nan_to_num_())
    status, text = selftest(f"--part cases --count {len(cases.KINDS)}")
    assert status == 1 and "wrote rows of no group" in text, text


@pytest.mark.parametrize(
    ("options", "runs", "message"),
    [
        (one_case("moe"), [2], "a second run gave other bits"),
        ("--part replays", [20], "replays 13 gave other bits"),  # after 7 eager runs
        ("--part threads", [5], "other bits than it gave alone"),
    ],
)
def test_bits_that_do_not_repeat_are_found(selftest, plant, monkeypatch, options, runs, message):
    monkeypatch.setattr(AnyCall, "most_plans", 1)
    plant(flipping_low_bits(*runs))
    status, text = selftest(f"{options} --count 1")
    assert status == 1 and message in text, text


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("quantize", "quantize"),
        ("int4", "quantize_int4"),
        ("mxfp4", "quantize_mxfp4"),
        ("act_and_mul", "act_and_mul"),
        ("route", "route"),
    ],
)
def test_a_wrong_conversion_is_found(selftest, monkeypatch, kind, name):
    def spoiled(*args, **kwargs):
        result = function(*args, **kwargs)
        bits(result[1] if name == "route" else tensors_in(result)[0])[..., 0].bitwise_xor_(
            4 if kind == "mxfp4" else 64
        )
        return result

    function = getattr(ng, name)
    monkeypatch.setattr(ng, name, spoiled)
    status, text = selftest(one_case(kind))
    assert status == 1 and "columns 0" in text, text


def test_an_exception_names_its_call_and_stops_no_other_part(selftest, plant):
    def spoil(call, _):
        raise RuntimeError("planted")

    plant(spoil)
    status, text = selftest("--part cases threads --count 30")
    assert status == 1 and "FAILED: cases, threads" in text and "stopped after 10 of 30" in text
    assert re.search(r"(?s)gemm\(M, N, K.*RuntimeError: planted", text)


@pytest.fixture
def stand_in_gpu(monkeypatch):
    """Lets the parts that need a GPU run on the CPU, with small calls."""
    gpu = types.SimpleNamespace(multi_processor_count=132, synchronize=lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    for part in (held_sms, green_contexts, order):
        monkeypatch.setattr(part, "GPU_SIZES", Sizes(100, 2**15, 2**19))
    monkeypatch.setattr(held_sms, "LARGE_SIZES", Sizes(100, 2**16, 2**20, least=64))
    for part in (held_sms, green_contexts):
        monkeypatch.setattr(
            part, "split_gemm", lambda _: random_gemm(CPU, "linear", "group_block", 16, 32, 256)
        )
    monkeypatch.setattr(waiting, "_SIDE", 128)
    monkeypatch.setattr(waiting, "_HIDDEN", 128)


def rival_that(still_holds):
    return lambda *_, **__: contextlib.nullcontext(lambda: still_holds)


@pytest.mark.parametrize(("number", "sms"), [(0, "(66|8)"), (1, "119")])
def test_a_call_that_waits_for_a_rival_is_found(stand_in_gpu, monkeypatch, number, sms):
    monkeypatch.setattr(held_sms, "holding_sms", rival_that(True))
    outcome = attempt(Task(CPU, 0, "rival", number))
    assert outcome.fault is None and outcome.runs
    monkeypatch.setattr(held_sms, "holding_sms", rival_that(False))
    assert re.search(f"waited for the {sms} SMs", attempt(Task(CPU, 0, "rival", number)).fault)


def test_a_wrong_result_in_a_green_context_is_found(stand_in_gpu, monkeypatch, plant):
    shares = []
    monkeypatch.setattr(green_contexts, "green_stream", shares.append)
    assert [attempt(Task(CPU, 0, "green", number)).fault for number in range(3)] == [None] * 3
    assert shares == [8, "left-over", 64]
    plant(lambda _, out: out[..., -1:].add_(1000))
    assert "in a green context of 8 SMs" in attempt(Task(CPU, 0, "green", 0)).fault


def test_plans_with_large_clusters_are_not_forced_in_a_green_context(monkeypatch):
    fit = ["sm90-gemm tile_m=16 split_k=2 multicast=1", "sm90-lean split_k=8", "portable-gemm split_k=4"]
    plans = ["sm90-gemm split_k=3 multicast=1", "sm90-gemm split_k=2 multicast=2", *fit]
    assert green.runnable(plans, CPU) == plans
    monkeypatch.setattr(green, "is_green", lambda _: True)
    assert green.runnable(plans, CPU) == fit


def test_a_call_that_overtakes_its_predecessor_is_found(stand_in_gpu, monkeypatch):
    def copy(target, source, delay_us=0):
        assert target.is_contiguous() and source.is_contiguous() and target.nbytes == source.nbytes
        overwrite(target, source)

    monkeypatch.setattr(order, "pdl_copy", copy)
    for number in range(PARTS["order"].quick):
        outcome = attempt(Task(CPU, 0, "order", number))
        assert outcome.fault is None and outcome.runs
    monkeypatch.setattr(
        order, "pdl_copy", lambda target, source, delay_us=0: delay_us or copy(target, source)
    )
    assert "written late: other bits" in attempt(Task(CPU, 0, "order", 0)).fault


def test_a_waiting_call_that_holds_up_another_stream_is_found(stand_in_gpu, monkeypatch):
    monkeypatch.setattr(waiting, "holding_sms", rival_that(True))
    outcome = attempt(Task(CPU, 0, "waiting", 0))
    assert (outcome.fault, outcome.runs) == (None, 6) and "ms at most" in outcome.notes[0]
    monkeypatch.setattr(waiting, "holding_sms", rival_that(False))
    assert "held up a matmul" in attempt(Task(CPU, 0, "waiting", 0)).fault


def test_a_part_with_an_environment_gets_a_process_of_its_own(selftest, monkeypatch):
    started, start = [], workers._Worker
    monkeypatch.setattr(
        workers, "_Worker", lambda environment: started.append(environment) or start(environment)
    )
    monkeypatch.setitem(PARTS, "threads", PARTS["threads"]._replace(environment=waiting.ENVIRONMENT))
    others = set(multiprocessing.active_children())
    status, text = selftest("--part cases threads --count 1")
    assert status == 0 and started == [{"NARROWGAUGE_EARLY_START": "0"}], text
    assert set(multiprocessing.active_children()) == others


@pytest.fixture
def small_long_batch(monkeypatch):
    """Returns a function that makes a trial of 1024 tokens, with room for so many."""
    sizes = {
        "TOKENS": 1024,
        "DISTINCT_TOKENS": 64,
        "EXPERTS": 8,
        "TOP_K": 1,
        "HIDDEN": 128,
        "INTERMEDIATE": 128,
    }
    for name, value in (sizes | {"_FIXED_BYTES": 0, "_TIMINGS": 1}).items():
        monkeypatch.setattr(long_batch, name, value)

    def run(room=1024, most_time_ratio=1e9):
        monkeypatch.setattr(long_batch, "free_bytes", lambda _: 6 * 128 * room)
        monkeypatch.setattr(long_batch, "_MOST_TIME_RATIO", most_time_ratio)
        return attempt(Task(CPU, 0, "long", 1))

    return run


@pytest.mark.parametrize(
    ("room", "note"), [(1024, "1,024 tokens in"), (1000, "cut to 512"), (511, "not run")]
)
def test_a_long_batch_is_cut_to_the_memory_that_is_free(small_long_batch, room, note):
    outcome = small_long_batch(room)
    assert outcome.fault is None and note in outcome.notes[0]


def test_a_long_batch_is_checked_to_its_last_row(small_long_batch, plant):
    plant(lambda _, out: out[-1].neg_())
    assert re.search("rows from 960: .* rows 63;", small_long_batch().fault)


def test_time_that_is_not_linear_is_found(small_long_batch, plant, monkeypatch):
    seconds = []
    monkeypatch.setattr(long_batch, "time", types.SimpleNamespace(perf_counter=lambda: sum(seconds)))
    plant(lambda _, out: seconds.append(len(out) ** 1.25))
    assert "not linear" in small_long_batch(most_time_ratio=1.5).fault


def test_a_process_that_hangs_or_dies_is_reported_and_replaced(monkeypatch):
    def tasks():
        yield Task(CPU, 0, "cases", 0)
        (child,) = set(multiprocessing.active_children()) - others
        child.kill()
        yield Task(CPU, 0, "cases", 1)
        monkeypatch.setattr(workers, "_SECONDS_TO_START", -60)
        yield Task(CPU, 0, "cases", 2)

    others = set(multiprocessing.active_children())
    with contextlib.closing(Workers(60)) as pool:
        faults = [outcome.fault for outcome in pool.run(tasks(), 1)]
    assert faults == [None, "its process ended with status -9", "it did not finish in 0 s"]
    assert set(multiprocessing.active_children()) == others


def test_an_unknown_part_is_refused(selftest):
    status, text = selftest("--part cases,everything")
    assert status == 2 and "--part is 'everything'" in text
