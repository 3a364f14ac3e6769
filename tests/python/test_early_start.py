"""NARROWGAUGE_EARLY_START=0: a call that waits for its stream leaves the GPU to the others."""

import os
import subprocess
import sys

import pytest
import torch

# The setting is read at a device's first use, so this needs a process of its own.
WAITING_CALLS = """
import time
import torch
import narrowgauge as ng
from narrowgauge.selftest.rival import holding_sms
from support.calls import random_call
from support.gemms import random_operation

gpu, own, other = torch.device("cuda"), torch.cuda.Stream(), torch.cuda.Stream()
square = torch.randn(4096, 4096, device=gpu, dtype=torch.bfloat16)
calls = [random_call(gpu, tokens=tokens, hidden=2048, intermediate=256).run for tokens in (1, 16, 640)]
calls += [random_operation(gpu, "dense", "group_block", rows, 4096, 1024).run for rows in (1, 1024)]
calls += [lambda: ng.quantize(square, ng.PER_GROUP)]

def matmul_seconds():
    start = time.perf_counter()
    with torch.cuda.stream(other):
        square @ square
    other.synchronize()
    return time.perf_counter() - start

torch.cuda.synchronize()
matmul_seconds()
with torch.cuda.stream(own):
    for index, call in enumerate(calls):
        call()
        with holding_sms(1, ahead=True) as still_held:
            alone = min(matmul_seconds() for _ in range(3))
            call()
            beside = min(matmul_seconds() for _ in range(3))
            assert still_held(), f"the matmul waited for call {index}"
        print(f"call {index} delays the matmul by {1e3 * (beside - alone):.3f} ms")
"""


def test_a_call_behind_a_collective_holds_up_no_other_stream(gpu):
    if torch.cuda.get_device_capability(gpu) < (9, 0):
        pytest.skip("no kernel can start early before Hopper")
    environment = os.environ | {"NARROWGAUGE_EARLY_START": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", WAITING_CALLS], env=environment, text=True, capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("delays the matmul") == 6
