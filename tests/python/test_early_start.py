"""Kernels that start early keep stream order, and with NARROWGAUGE_EARLY_START=0 hold up no other stream."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from narrowgauge.cli import main
from narrowgauge.selftest.driver import has_pdl


@pytest.mark.whole_gpu("it makes streams of its own")
@pytest.mark.parametrize("part", ["order", "waiting"])
def test_calls_beside_foreign_kernels_that_trigger_early(gpu, capsys, part):
    if not has_pdl(gpu):
        pytest.skip("no kernel can start early before Hopper")
    status = main(["selftest", "--device", "cuda", "--workers", "0", "--part", part])
    text = capsys.readouterr().out
    assert status == 0 and "passed" in text, text


@pytest.mark.whole_gpu("it starts a process of its own")
@pytest.mark.parametrize(("setting", "counts"), [("1", [1, 3, 1, 1]), ("0", [0, 2, 0, 0])])
def test_without_early_starts_a_captured_call_overlaps_only_our_own(gpu, setting, counts):
    if torch.cuda.get_device_capability(gpu) != (9, 0):
        pytest.skip("only Hopper's kernels start early")
    result = subprocess.run(
        [sys.executable, "-m", "support.early_starts"],
        cwd=Path(__file__).parent,
        env=os.environ | {"NARROWGAUGE_EARLY_START": setting, "NARROWGAUGE_BACKEND": "auto"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert list(json.loads(result.stdout).values()) == counts, result.stdout
