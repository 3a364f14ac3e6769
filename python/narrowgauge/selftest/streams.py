"""Graphs and streams. On the CPU each does nothing, so the same code runs there."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from narrowgauge.selftest.calls import AnyCall
from narrowgauge.selftest.green import is_green


def captured(device: torch.device, work: Callable[[], object]) -> Callable[[], object]:
    """Returns a function that does the work again: on a GPU, by replaying a graph."""
    if device.type == "cpu":
        return work
    graph = torch.cuda.CUDAGraph()
    # A kernel keeps the SMs of the stream that captured it.
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream() if is_green(device) else None):
        work()
    return graph.replay


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def stall(device: torch.device, milliseconds: int = 5) -> None:
    """Holds up the current stream, so that what is launched next runs back to back and not at the host's pace."""
    if device.type == "cuda":
        torch.cuda._sleep(milliseconds * 2_000_000)


def new_stream(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A context whose work is not ordered with any other stream's."""
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext()


def run_at_once(
    calls: Sequence[AnyCall], outs: Iterable[torch.Tensor], wait_for: Callable[[AnyCall], None]
) -> None:
    """Repeats each call into each of its outputs, on a thread and a stream of its own."""
    device = calls[0].device
    start = threading.Barrier(len(calls), timeout=60)

    def serve(call: AnyCall, own_outs: torch.Tensor) -> None:
        with new_stream(device):
            start.wait()
            stall(device, 20)
            for out in own_outs:
                call.run(out)
            wait_for(call)

    synchronize(device)
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(serve, calls, outs))
