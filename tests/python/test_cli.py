"""The `narrowgauge` command, as a user runs it."""

import json
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

import narrowgauge as ng
from narrowgauge.bench import runner, timing
from narrowgauge.bench.peers import PEERS, Peer
from narrowgauge.bench.roofline import Roofline
from narrowgauge.bench.suites import SUITES, moe
from narrowgauge.cli import main

TINY = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2}


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Runs a tiny benchmark on the CPU against fixed roofline. Returns its status, its JSON and its text."""
    (tmp_path / "tiny.json").write_text(json.dumps(TINY))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        runner, "measure_roofline", lambda device: Roofline(0.01, "reads", 0.1, "GEMMs", 0.01, "copies")
    )

    def run(*options):
        fixed = ["--device", "cpu", "--runs", "1", "--json", "saved.json"]
        model = [] if "--shape" in options else ["--model", "tiny.json"]
        status = main(["bench", *fixed, *model, *options])
        return status, json.loads((tmp_path / "saved.json").read_text()), capsys.readouterr().out

    return run


def test_info_names_the_back_end_and_the_reason():
    lines = subprocess.check_output([sys.executable, "-m", "narrowgauge", "info"], text=True).splitlines()
    facts = dict(line.split(maxsplit=1) for line in lines)
    assert facts["narrowgauge"].startswith(ng.__version__)
    assert "unusable" not in facts["cpu"]
    assert facts["default"].startswith("cpu (no GPU" if "unusable" in facts["cuda:0"] else "cuda:0")


def test_bench_on_the_cpu_puts_only_json_on_standard_output(capsys):
    assert main(["bench", "--device", "cpu", "--tokens", "1,3", "--runs", "3", "--json"]) == 0
    printed = capsys.readouterr()
    cells = json.loads(printed.out)["cells"]
    assert [cell["tokens"] for cell in cells] == [1, 3]
    for cell in cells:
        assert cell["ours"]["time_us"] == sorted(cell["ours"]["runs_us"])[1]
        assert 0 < cell["ours"]["error"] < 0.1 and cell["limit_us"] > 0
    assert all(heading in printed.err for heading in ("TB/s", "TFLOP/s", "roofline"))


def test_every_suite_runs_in_both_formats(bench):
    status, report, text = bench(
        *["--suite", "all", "--format", "fp8,int4", "--tokens", "3", "--peers", "torch-bf16"]
    )
    assert status == 0, text
    cells = {(cell["suite"], cell["variant"]): cell for cell in report["cells"]}
    assert {suite for suite, _ in cells} == set(SUITES)
    assert all(cell["ours"]["time_us"] > 0 and cell["limit_us"] > 0 for cell in cells.values())
    for name, other in [
        (("moe", "int4 row"), "fp8"),
        (("masked", "int4 row, exact counts"), "fp8"),
        (("grouped", "fp8 block, poisson counts"), "masked"),
        (("linear", "fp8 tensor"), "gemm"),
        (("block", "int4 row"), "separate"),
        (("block", "fp8 block"), "routed"),
        (("ep", "fp8 block"), "gemms"),
    ]:
        assert cells[name]["beside"][other]["time_us"] > 0
    assert cells["linear", "fp8 row"]["peers"]["torch-bf16"]["time_us"] > 0
    assert not cells["dense", "int4 row"]["peers"]
    swept = cells["plans", "fp8 block"]
    assert list(swept["by_plan"]) == swept["plans"] and "time/best" in text


@pytest.mark.parametrize("format", ["int4-g32", "mxfp4", "mxfp8"])
def test_the_formats_in_groups_of_32(bench, format):
    suites = ["moe", "dense", "linear", "masked", "grouped", *["quantize"] * (format != "mxfp8")]
    status, report, text = bench("--suite", *suites, "--format", format, "--tokens", "3")
    assert status == 0, text
    assert list(dict.fromkeys(cell["suite"] for cell in report["cells"])) == suites
    assert all(cell["variant"].startswith(format) and cell["ours"]["time_us"] > 0 for cell in report["cells"])


@pytest.mark.parametrize("format", ["fp8", "int4-g32", "nvfp4"])
def test_weight_only_calls_are_as_exact_as_bf16(bench, format):
    suites = ["moe", "block", "ep", "dense", "linear", "masked", "grouped"]
    choices = ["--format", format, "--scheme", "bf16", "--counts", "exact", "--model", "small"]
    status, report, text = bench("--suite", *suites, *choices, "--tokens", "2")
    assert status == 0 and {cell["suite"] for cell in report["cells"]} == set(suites), text
    assert all(0 < cell["ours"]["error"] < 4e-3 for cell in report["cells"])
    others = report["cells"][0]["beside"]
    assert not others if format == "nvfp4" else 0.02 < others["fp8 inputs"]["error"] < 0.1


def test_calls_that_are_timed_apart_lose_the_spacers_time(bench, monkeypatch):
    clock, gemm = [0.0], ng.gemm

    def taking(microseconds, function):
        def timed(*args, **kwargs):
            clock[0] += microseconds / 1e6
            return function(*args, **kwargs)

        return timed

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(timing.Spacer, "_run", taking(2, lambda _: None))
    monkeypatch.setattr(ng, "gemm", taking(5, gemm))
    monkeypatch.setattr(ng, "linear", taking(7, ng.linear))
    monkeypatch.setattr(torch.nn.functional, "linear", taking(10, torch.nn.functional.linear))
    monkeypatch.setattr(ng, "plans", lambda *args, **kwargs: ["a plan"])
    status, report, text = bench(
        "--suite", "small", "--shape", "64x128", "--tokens", "1", "--peers", "torch-bf16"
    )
    (cell,) = report["cells"]
    results = {"ours": cell["ours"]} | cell["beside"] | cell["peers"]
    times = {name: result["time_us"] for name, result in results.items()}
    assert times == pytest.approx({"ours": 5, "back to back": 5, "linear": 7, "torch-bf16": 10})
    assert status == 0 and cell["spacer_us"] == pytest.approx(2) and "its 2.00 us are taken off" in text


@pytest.mark.parametrize("scheme", ["row", "tensor-fast"])
def test_the_layer_in_other_schemes(bench, monkeypatch, scheme):
    seen = []
    layer = ng.moe

    def watched(x, experts, *routing, options=None):
        seen.append((experts.down.block, experts.input_scales[0] is not None, options))
        return layer(x, experts, *routing, options=options)

    monkeypatch.setattr(ng, "moe", watched)
    monkeypatch.setattr(ng, "plans", lambda *args, **kwargs: ["a plan"])
    assert bench("--tokens", "2", "--scheme", scheme)[0] == 0
    static = (ng.PER_TENSOR, True, ng.Options(fast_accumulate=True))
    assert set(seen) == {(ng.PER_ROW, False, None) if scheme == "row" else static}


def test_a_shape_of_ones_own(bench):
    status, report, text = bench(
        *["--suite", "dense", "--scheme", "block", "--shape", "40x48", "--tokens", "16,17"]
    )
    assert status == 0 and [cell["flop"] for cell in report["cells"]] == [2 * m * 40 * 48 for m in (16, 17)]
    assert "speed-" not in text and not report["cells"][0]["peers"]


def test_plans_can_be_listed_forced_and_all_timed(bench):
    status, report, text = bench("--tokens", "2", "--all-plans", "--batch-invariant")
    (cell,) = report["cells"]
    assert status == 0 and cell["plan"] == cell["plans"][0]
    assert all(cell["by_plan"][plan]["time_us"] and plan in text for plan in cell["plans"])
    last = cell["plans"][-1]
    for request in (last, str(len(cell["plans"]) - 1)):
        status, report, text = bench("--tokens", "2", "--plan", request, "--explain", "--batch-invariant")
        assert status == 0 and report["cells"][0]["plan"] == last and last in text


@pytest.mark.parametrize("plan", ["no such plan", "999"])
def test_an_unknown_plan_fails_the_run(bench, plan):
    status, _, text = bench("--tokens", "2", "--plan", plan)
    assert status == 1 and plan in text


def test_a_wrong_result_gets_no_time_and_fails_the_run(bench, monkeypatch):
    replay_of = runner.replay_of

    def spoil_two_tokens(steps, device):
        spoilt = [lambda step=step: -step() for step in steps]
        return replay_of(spoilt if len(steps[0]()) == 2 else steps, device)

    monkeypatch.setattr(runner, "replay_of", spoil_two_tokens)
    status, report, text = bench("--tokens", "1", "2", "3")
    assert status == 1 and "wrong result" in text
    assert [cell["ours"]["time_us"] is None for cell in report["cells"]] == [False, True, False]
    assert report["cells"][1]["ours"]["runs_us"] == []


def test_an_interrupted_run_keeps_the_finished_cells(bench, monkeypatch):
    make_workload = moe.make_workload

    def interrupt_two_tokens(layer, tokens, **rest):
        if tokens == 2:
            raise KeyboardInterrupt
        return make_workload(layer, tokens, **rest)

    monkeypatch.setattr(moe, "make_workload", interrupt_two_tokens)
    status, report, _ = bench("--tokens", "1,2")
    assert status == 130
    assert [cell["ours"]["failure"] for cell in report["cells"]] == [None, "not run"]


def test_peers_that_are_missing_or_fail_are_reported_and_stop_nothing(bench, monkeypatch):
    class Failing(Peer):
        descriptions, needs_gpu = {"moe": "always fails"}, False

        def prepare(self, call):
            raise RuntimeError("out of [memory]")

    class Missing(Failing):
        def __init__(self):
            raise ImportError("not installed")

    class Confused(Failing):
        def configurations(self, call):
            raise KeyError("tactics")

    monkeypatch.setitem(PEERS, "confused", Confused)
    monkeypatch.setitem(PEERS, "failing", Failing)
    monkeypatch.setitem(PEERS, "missing", Missing)
    status, report, text = bench("--tokens", "2", "--peers", "missing,confused,failing,vllm,torch-bf16")
    assert status == 0 and report["cells"][0]["peers"]["torch-bf16"]["time_us"] > 0
    assert report["missing_peers"] == {"missing": "ImportError: not installed", "vllm": "needs a GPU"}
    assert "failing failed: RuntimeError: out of [memory]" in text and "missing: not run" in text
    assert "confused failed: KeyError" in text


def test_a_peer_gets_its_fastest_right_configuration_and_a_wrong_one_is_reported(bench, monkeypatch):
    class Tunable(Peer):
        descriptions, needs_gpu = {"moe": "has three configurations"}, False

        def configurations(self, call):
            ways = {
                "slow": lambda call: lambda: time.sleep(0.02) or call.bind()(),
                "fast": lambda call: call.bind(),
                "wrong": lambda call: lambda: call.x,
            }
            return ways if len(call.x) == 2 else {}

    monkeypatch.setitem(PEERS, "tunable", Tunable)
    status, report, text = bench("--tokens", "2,3", "--peers", "tunable")
    tuned, unserved = (cell["peers"] for cell in report["cells"])
    assert status == 0 and list(tuned) == ["tunable", "tunable (wrong)"]
    assert tuned["tunable"]["time_us"] < 20_000 and "tunable (wrong) failed: wrong result" in text
    assert unserved["tunable"]["failure"] == "it has no kernel for this shape"


def test_saved_results_print_and_plot_without_timing(bench, tmp_path, capsys, monkeypatch):
    _, _, text = bench(
        *["--suite", "moe,linear", "--tokens", "1,4", "--routing", "skewed", "--peers", "torch-bf16"]
    )
    monkeypatch.delattr(runner, "replay_of")
    assert main(["bench", "--load", "saved.json", "--plot"]) == 0
    assert capsys.readouterr().out == text
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model nonesuch", "'nonesuch' is neither a file, a folder nor a preset (deepseek-v3,"),
        ("--model .", "config.json"),
        ("--model small --tp 3", "tp is 3; it must divide the intermediate size, 256"),
        ("--tokens 4,0", "--tokens is '4,0'"),
        ("--peers none,vllm", "--peers is 'none,vllm'"),
        ("--suite dense,sparse", "--suite is 'dense,sparse'; it must list some of moe, block,"),
        ("--format int3", "--format is 'int3'"),
        ("--shape 64x128", "--shape needs --suite to name one of dense, linear,"),
        ("--suite quantize --all-plans", "--all-plans needs --suite"),
        ("--suite dense --shape 64x100", "K a multiple of 16"),
        ("--suite masked --format int4 --shape 64x144", "144 weights; int4 needs a multiple of 128"),
        ("--suite dense --format mxfp4 --shape 64x144", "144 weights; mxfp4 needs a multiple of 32"),
        ("--suite quantize --format mxfp8", "mxfp8, which has no quantiser"),
        ("--format int4 --scheme block", "beside int4 weights, moe scales by row or by tensor"),
        ("--format nvfp4 --scheme row", "beside nvfp4 weights it must be bf16"),
        ("--suite dense --format nvfp4 --shape 64x144", "144 weights; nvfp4 needs a multiple of 32"),
        ("--suite ep --tp 2", "--tp needs --suite to name one of moe, block"),
        ("--suite quantize --format int4 --columns 100", "--columns is 100"),
        ("--device tpu", "--device is 'tpu'"),
        ("--device cuda:99", "cannot be used"),
        ("--json nowhere/out.json", "a folder that exists"),
        ("--plot out.txt", ".png"),
        ("--load empty.json", "not a report saved by --json"),
        ("--load empty.json --tokens 1", "cannot go with --tokens"),
    ],
)
def test_bad_options_are_refused_before_anything_is_timed(tmp_path, capsys, monkeypatch, options, message):
    (tmp_path / "empty.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(runner, "measure_roofline")
    assert main(["bench", *options.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_bench_on_the_gpu(capsys):
    options = "--device cuda --model qwen3-30b-a3b --tokens 1,256 --runs 1 --peers torch-bf16 --json"
    status = main(["bench", *options.split()])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    report = json.loads(printed.out)
    assert report["device"] == torch.cuda.get_device_name(0)
    assert report["cells"][0]["host_us"] > 0
    for cell in report["cells"]:
        assert cell["cycled_bytes"] >= 200e6
        assert cell["ours"]["time_us"] > 0 and cell["peers"]["torch-bf16"]["failure"] is None


@pytest.mark.gpu
def test_the_block_expert_parallel_and_small_suites_on_the_gpu(capsys):
    options = (
        "--suite block,ep,small --model qwen3-30b-a3b --shape 2048x4096 --tokens 4 --runs 1 --peers none"
    )
    status = main(["bench", "--device", "cuda", "--format", "fp8,nvfp4", "--json", *options.split()])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    for cell in json.loads(printed.out)["cells"]:
        assert cell["ours"]["time_us"] > 1 and (cell["spacer_us"] is not None) == (cell["suite"] == "small")


@pytest.mark.gpu
def test_every_other_suite_on_the_gpu(capsys):
    options = "--suite dense,linear,masked,grouped,quantize,act_and_mul --format fp8,int4,mxfp4 --scheme row"
    options += " --shape 2048x4096 --columns 512 --tokens 5 --counts poisson --runs 1 --peers none --json"
    status = main(["bench", "--device", "cuda", *options.split()])
    printed = capsys.readouterr()
    assert status == 0, printed.err
    for cell in json.loads(printed.out)["cells"]:
        assert cell["ours"]["time_us"] > 0 and (cell["cycled_bytes"] >= 190e6 or not cell["flop"])
