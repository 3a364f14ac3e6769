"""Graphs and streams. On the CPU each does nothing, so the same tests run there."""

import contextlib
import time

import pytest
import torch

from narrowgauge.selftest.streams import *  # noqa: F403
from narrowgauge.selftest.streams import captured, run_at_once, stall, synchronize
from support.memory import overwrite, poison, poisoned

SECONDS_FOR_A_HANG = 20

# Set by a kernel that faults or hangs. Every later test would fail or hang too, so conftest ends the run.
gpu_is_lost = False


def wait_for(call):
    """Waits for the current stream, so that a fault or a hang is reported with the call and plan that caused it."""
    global gpu_is_lost
    if call.device.type == "cpu":
        return
    stream, deadline = torch.cuda.current_stream(), time.monotonic() + SECONDS_FOR_A_HANG
    try:
        while time.monotonic() < deadline:
            if stream.query():
                return
        reason = f"it did not finish in {SECONDS_FOR_A_HANG} s"
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
    gpu_is_lost = True
    pytest.fail(f"{call}: {reason}", pytrace=False)  # a traceback would print tensors, and wait for the GPU


def run_back_to_back(device, work, in_graph):
    if in_graph:
        work = captured(device, work)
    stall(device)
    work()
    synchronize(device)  # before the graph and its memory go


def run_between_writes(call, inputs, outs):
    """Makes each (tensor, value) in turn the last thing written before a call, and the first spoiled after it."""
    for (tensor, value), out in zip(inputs, outs, strict=True):
        poison(tensor)
        overwrite(tensor, value)
        call.run(out)
        poison(tensor)
        overwrite(tensor, value)


def run_on_two_threads(calls, gpu_repeats):
    """Repeats two calls of one shape, each on a thread and a stream of its own. Returns every output."""
    device = calls[0].device
    repeats = gpu_repeats if device.type == "cuda" else 4
    outs = poisoned((2, repeats, *calls[0].out_shape), calls[0].out_dtype, device)
    run_at_once(calls, outs, wait_for)
    return outs


@contextlib.contextmanager
def without_waiting(gpu):
    """Fails if the body waits for the current stream, which is held up meanwhile."""
    synchronize(gpu)
    stall(gpu, 400)
    stalled = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not stalled.query(), "a call waited for the stream"
