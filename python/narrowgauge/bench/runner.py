"""Checks and times every cell, first with the library and then with each peer."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

import narrowgauge as ng
from narrowgauge._library import describe_device
from narrowgauge.bench.check import TOLERANCE, Reference
from narrowgauge.bench.peers import PEERS
from narrowgauge.bench.report import Cell, Report, Result
from narrowgauge.bench.roofline import measure_roofline
from narrowgauge.bench.suites import SUITES
from narrowgauge.bench.suites.request import Request
from narrowgauge.bench.timing import Spacer, host_time_us, replay_of
from narrowgauge.bench.workload import Bound, Call, Series, Step, Workload

_LONGEST_HOST_TIMED_US = 250  # the bursts would take seconds, and the host's time no longer matters
_SPACER_RUNS = 3


@dataclass(frozen=True)
class Settings:
    """What to time."""

    suites: Sequence[str]
    request: Request
    peers: Sequence[str]
    runs: int
    plan_runs: int  # for each of a cell's plans
    plan: str | None  # a plan's text, or its position in the cell's list
    all_plans: bool
    batch_invariant: bool


class _Trial:
    """A workload with its right answer."""

    def __init__(self, workload: Workload[Call], device: torch.device) -> None:
        self.workload = workload
        self._device = device
        self._reference = Reference(workload.calls)
        self._spacer = Spacer(device) if workload.apart else None
        self.spacer_us = None if self._spacer is None else self._spacer.time_us(_SPACER_RUNS)

    def measure(self, prepare: Callable[[Call], Step], runs: int, tolerance: float) -> Result:
        try:
            steps = [prepare(call) for call in self.workload.calls]
            if self._spacer is not None:
                steps = [self._spacer.before(step) for step in steps]
            replay = replay_of(steps, self._device)
            worst = self._reference.worst_error(replay.outputs())
            if not worst <= tolerance:  # true of NaN too
                return Result(failure=f"wrong result: a row's error is {worst:.3g}, over {tolerance}")
            times = [time - (self.spacer_us or 0) for time in replay.times_us(runs)]
            if min(times) <= 0:
                return Result(failure="too short to time: the spacer alone took as long")
        except Exception as error:
            return Result(failure=_reason(error))
        return Result(time_us=statistics.median(times), runs_us=times, error=worst)


class Benchmark:
    """Measures the device's roofline when it is made; `run` fills in the rest of `report`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._device = device = settings.request.stock.device
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        tables = [series for suite in settings.suites for series in SUITES[suite].series(settings.request)]
        self._cells = [(series, _empty_cell(series, size)) for series in tables for size in series.sizes]
        self._for_peers: list[tuple[Series, Cell, _Trial]] = []
        ng.init(device)
        self.report = Report(
            device=torch.cuda.get_device_name(device) if on_gpu else "CPU",
            back_end=describe_device(device),
            versions={"narrowgauge": ng.__version__, "torch": str(torch.__version__)},
            runs=settings.runs,
            batch_invariant=settings.batch_invariant,
            cold_bytes=settings.request.cold_bytes,
            limits=measure_roofline(device),
            cells=[cell for _, cell in self._cells],
        )

    @property
    def steps(self) -> int:
        """How many times `run` yields, if no more peers turn out to be missing."""
        return sum(1 + len(self._peers_of(series)) for series, _ in self._cells)

    def run(self) -> Iterator[str]:
        """Yields a description before each step. A step that fails is recorded, and the rest go on."""
        for series, cell in self._cells:
            yield f"narrowgauge: {cell.title}, {cell.place}"
            try:
                trial = _Trial(series.make(cell.tokens), self._device)
                if self._peers_of(series):
                    self._for_peers.append((series, cell, trial))
                self._time_ours(series, cell, trial)
            except Exception as error:
                cell.ours = Result(failure=_reason(error))
        # Peers come last, because a kernel that faults takes the CUDA context with it.
        for name in self._settings.peers:
            yield from self._time_peer(name)

    def _peers_of(self, series: Series) -> list[str]:
        present = (name for name in self._settings.peers if name not in self.report.missing_peers)
        return [name for name in present if PEERS[name].takes(series)]

    def _our_step(self, workload: Workload[Call], plan: str | None, call: Call) -> Bound:
        if workload.options is None:
            return call.bind()
        options = replace(workload.options, batch_invariant=self._settings.batch_invariant, plan=plan)
        # Most callers give none, which matters to the host's time.
        return call.bind() if options == ng.Options() else functools.partial(call.bind(), options=options)

    def _measure_ours(self, trial: _Trial, plan: str | None, runs: int) -> Result:
        prepare = functools.partial(self._our_step, trial.workload, plan)
        return trial.measure(prepare, runs, trial.workload.tolerance)

    def _time_ours(self, series: Series, cell: Cell, trial: _Trial) -> None:
        settings, workload = self._settings, trial.workload
        cell.calls, cell.cycled_bytes, cell.flop = len(workload.calls), workload.cycled_bytes, workload.flop
        cell.bytes_moved, cell.spacer_us = statistics.fmean(workload.bytes_moved), trial.spacer_us
        cell.limit_us = self.report.limits.time_us(workload.bytes_moved, workload.flop)

        forced = None
        if workload.options is not None:
            first = self._our_step(workload, None, workload.calls[0])
            cell.plans = ng.plans(first.func, *first.args, **first.keywords)
            forced = _forced_plan(settings.plan, cell.plans)
            cell.plan = forced or cell.plans[0]
        cell.ours = self._measure_ours(trial, forced, settings.runs)

        short = cell.ours.time_us is not None and cell.ours.time_us < _LONGEST_HOST_TIMED_US
        if (
            self._device.type == "cuda"
            and short
            and (series.suite == "moe" or cell.tokens == series.sizes[0])
        ):
            cell.host_us = host_time_us(self._our_step(workload, forced, workload.calls[0]), self._device)
        for name, make in series.beside.items():
            try:
                other = _Trial(make(cell.tokens), self._device)
                cell.beside[name] = self._measure_ours(other, None, settings.runs)
            except Exception as error:  # the cell keeps its own time
                cell.beside[name] = Result(failure=_reason(error))
        if settings.all_plans or series.suite == "plans":
            for plan in cell.plans:
                cell.by_plan[plan] = self._measure_ours(trial, plan, settings.plan_runs)

    def _time_peer(self, name: str) -> Iterator[str]:
        taken = [entry for entry in self._for_peers if PEERS[name].takes(entry[0])]
        if not taken:
            self.report.missing_peers[name] = "takes none of these calls"
            return
        if PEERS[name].needs_gpu and self._device.type != "cuda":
            self.report.missing_peers[name] = "needs a GPU"
            return
        try:
            peer = PEERS[name]()
        except Exception as error:
            self.report.missing_peers[name] = _reason(error)
            return
        for series, cell, trial in taken:
            self.report.peers[f"{name}, in {series.suite}"] = peer.descriptions[series.peer_suite]
            yield f"{name}: {cell.title}, {cell.place}"
            try:
                ways = peer.configurations(trial.workload.calls[0])
            except Exception as error:
                cell.peers[name] = Result(failure=_reason(error))
                continue
            runs = self._settings.runs
            cell.peers |= _fastest(name, {way: trial.measure(ways[way], runs, TOLERANCE) for way in ways})


def _fastest(peer: str, results: dict[str, Result]) -> dict[str, Result]:
    """The best configuration under the peer's name, and each failed one, which might have been better, under its own."""
    if not results:
        return {peer: Result(failure="it has no kernel for this shape")}
    best = min(results.values(), key=lambda result: result.time_us or math.inf)
    failed = {
        f"{peer} ({way})": result for way, result in results.items() if result.failure and result is not best
    }
    return {peer: best} | failed


def _empty_cell(series: Series, size: int) -> Cell:
    return Cell(series.suite, series.shape, series.variant, series.axis, size, series.model)


def _forced_plan(request: str | None, plans: Sequence[str]) -> str | None:
    if request is None or not request.isdecimal():
        return request
    if int(request) >= len(plans):
        raise ValueError(f"plan is {request}; this call's plans are numbered 0 to {len(plans) - 1}")
    return plans[int(request)]


def _reason(error: Exception) -> str:
    # An error inside a capture also makes the capture fail, which says less than the first error did.
    first = error.__context__ if error.__context__ and not error.__suppress_context__ else error
    first_line = str(first).strip().partition("\n")[0]
    return f"{type(first).__name__}: {first_line}"
