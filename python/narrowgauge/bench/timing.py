"""Clocks: CUDA graph replays on a GPU, the wall clock on the CPU, and the host's share of an eager call."""

import functools
import itertools
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

import narrowgauge as ng
from narrowgauge.bench.workload import MAX_CALLS, Output, Step

_WARM_UP_REPLAYS = 2
_TIMED_REPLAYS = 5
_EAGER_BURSTS = 5
# Enough that waking the host after a synchronisation counts for little, and fewer than the driver queues.
_CALLS_PER_BURST = 128


class Replay(ABC):
    """Steps that can be run back to back, again and again."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps

    @abstractmethod
    def outputs(self) -> list[Output]:
        """Runs the steps once, just as they are timed."""

    @abstractmethod
    def _run_us(self) -> list[float]:
        """The time of each of one run's replays."""

    def times_us(self, runs: int) -> list[float]:
        """Each run's microseconds per step."""
        return [statistics.median(self._run_us()[_WARM_UP_REPLAYS:]) / len(self._steps) for _ in range(runs)]


def replay_of(steps: Sequence[Step], device: torch.device) -> Replay:
    """A CUDA graph on a GPU, and eager calls on the CPU."""
    return _GraphReplay(steps, device) if device.type == "cuda" else _EagerReplay(steps)


class Spacer:
    """The shortest of torch's kernels. Between two calls it keeps them from overlapping, as an engine's kernels do."""

    def __init__(self, device: torch.device) -> None:
        self._counter = torch.zeros(1, device=device)

    def _run(self) -> torch.Tensor:
        return self._counter.add_(1)

    def before(self, step: Step) -> Step:
        """A step that runs the spacer first."""

        def spaced() -> Output:
            self._run()
            return step()

        return spaced

    def time_us(self, runs: int) -> float:
        """Its own, from so many in a row that the gap between replays counts for nothing."""
        return statistics.median(replay_of([self._run] * MAX_CALLS, self._counter.device).times_us(runs))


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


class _EagerReplay(Replay):
    def outputs(self) -> list[Output]:
        return [step() for step in self._steps]

    def _run_us(self) -> list[float]:
        marks = [time.perf_counter()]
        for _ in range(_WARM_UP_REPLAYS + _TIMED_REPLAYS):
            self.outputs()
            marks.append(time.perf_counter())
        return [(end - start) * 1e6 for start, end in itertools.pairwise(marks)]


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    # Always the same one, because cuBLAS keeps a workspace for every stream that it has seen.
    return torch.cuda.Stream(device)


class _GraphReplay(Replay):
    def __init__(self, steps: Sequence[Step], device: torch.device) -> None:
        super().__init__(steps)
        self._graph = torch.cuda.CUDAGraph()
        stream = _capture_stream(device)
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            steps[0]()  # whatever is loaded or compiled on first use must not be captured
            with torch.cuda.graph(self._graph, stream=stream):
                self._outputs = [step() for step in steps]

    def outputs(self) -> list[Output]:
        # Their memory may still hold another implementation's right answer. These bytes are NaN in any float.
        for output in (self._outputs[0], self._outputs[-1]):
            (output.data if isinstance(output, ng.QTensor) else output).view(torch.uint8).fill_(0xFF)
        self._graph.replay()
        return self._outputs

    def _run_us(self) -> list[float]:
        # Nothing waits between replays, so the host runs ahead and its launch time is not counted.
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_WARM_UP_REPLAYS + _TIMED_REPLAYS + 1)]
        marks[0].record()
        for mark in marks[1:]:
            self._graph.replay()
            mark.record()
        marks[-1].synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(marks)]
