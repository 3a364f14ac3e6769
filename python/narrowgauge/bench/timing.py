"""Clocks: CUDA graph replays on a GPU, the wall clock on the CPU, and the host's share of an eager call."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Step = Callable[[], torch.Tensor]

_WARM_UP_REPLAYS = 2
_TIMED_REPLAYS = 5
_EAGER_BURSTS = 5
# Enough that waking the host after a synchronisation counts for little, and fewer than the driver queues.
_CALLS_PER_BURST = 128


def time_steps(
    steps: Sequence[Step], device: torch.device, runs: int
) -> tuple[list[float], list[torch.Tensor]]:
    """Each run's microseconds per step, and the outputs of the last replay."""
    replay = _GraphReplay(steps, device) if device.type == "cuda" else _EagerReplay(steps)
    times = [statistics.median(replay.run_us()[_WARM_UP_REPLAYS:]) / len(steps) for _ in range(runs)]
    return times, replay.outputs


def host_time_us(step: Step, device: torch.device) -> float:
    """How long the host takes to enqueue one eager call on a GPU."""
    bursts = []
    for _ in range(_EAGER_BURSTS):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(_CALLS_PER_BURST):
            step()
        bursts.append(time.perf_counter() - start)
    torch.cuda.synchronize(device)
    return statistics.median(bursts) / _CALLS_PER_BURST * 1e6


class _EagerReplay:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self.outputs: list[torch.Tensor] = []

    def run_us(self) -> list[float]:
        marks = [time.perf_counter()]
        for _ in range(_WARM_UP_REPLAYS + _TIMED_REPLAYS):
            self.outputs = [step() for step in self._steps]
            marks.append(time.perf_counter())
        return [(end - start) * 1e6 for start, end in itertools.pairwise(marks)]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    # Always the same one, because cuBLAS keeps a workspace for every stream that it has seen.
    return torch.cuda.Stream(device)


class _GraphReplay:
    def __init__(self, steps: Sequence[Step], device: torch.device) -> None:
        self._graph = torch.cuda.CUDAGraph()
        stream = _capture_stream(device)
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            steps[0]()  # whatever is loaded or compiled on first use must not be captured
            with torch.cuda.graph(self._graph, stream=stream):
                self.outputs = [step() for step in steps]

    def run_us(self) -> list[float]:
        # Nothing waits between replays, so the host runs ahead and its launch time is not counted.
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_WARM_UP_REPLAYS + _TIMED_REPLAYS + 1)]
        marks[0].record()
        for mark in marks[1:]:
            self._graph.replay()
            mark.record()
        marks[-1].synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(marks)]
