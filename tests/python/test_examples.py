"""The examples run, on the CPU. test_real_layers.py has the one that needs trained weights."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_torchrun_loads_each_ranks_slice(tmp_path):
    pytest.importorskip("safetensors")
    from support.checkpoints import FP8_BLOCK, Files

    folder = Files(FP8_BLOCK).add_experts("add_fp8").write(tmp_path / "model")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, *loopback, EXAMPLES / "parallel_moe.py", folder],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("2 of the 4 experts") == 4


def test_parallel_overhead_reports_every_case(capsys):
    assert runpy.run_path(str(EXAMPLES / "parallel_overhead.py"))["main"](["--tiny"]) == 0
    report = capsys.readouterr().out
    assert [report.count(word) for word in ("scatter", "low_latency", "normal")] == [3, 8, 8]


def test_qwen3_moe_matches_its_twin_and_times_every_path(capsys):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    example = runpy.run_path(str(EXAMPLES / "qwen3_moe.py"))
    assert example["main"](["--tiny", "--tokens", "2", "--device", "cpu"]) == 0
    assert "does not run here" not in capsys.readouterr().out
