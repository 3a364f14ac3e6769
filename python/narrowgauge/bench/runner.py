"""Times and checks every cell, first with the library and then with each peer."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

import narrowgauge as ng
from narrowgauge._library import describe_device
from narrowgauge.bench.check import TOLERANCE, Reference
from narrowgauge.bench.limits import measure_limits
from narrowgauge.bench.models import Model
from narrowgauge.bench.peers import PEERS
from narrowgauge.bench.report import Cell, Report, Result
from narrowgauge.bench.timing import Step, host_time_us, time_steps
from narrowgauge.bench.workload import Call, Layer, Workload, make_workload

_GPU_COLD_BYTES = 200_000_000  # four times an H100's L2


@dataclass(frozen=True)
class Settings:
    """What to time."""

    device: torch.device
    models: Sequence[Model]
    tokens: Sequence[int]
    peers: Sequence[str]
    routing: str
    runs: int
    plan: str | None  # a plan's text, or its position in the cell's list
    all_plans: bool
    batch_invariant: bool


class Benchmark:
    """Measures the device's limits when it is made; `run` fills in the rest of `report`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        device = settings.device
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        ng.init(device)
        self._layers = {model: Layer(model, device) for model in settings.models}
        self.report = Report(
            device=torch.cuda.get_device_name(device) if on_gpu else "CPU",
            back_end=describe_device(device),
            versions={"narrowgauge": ng.__version__, "torch": str(torch.__version__)},
            routing=settings.routing,
            runs=settings.runs,
            batch_invariant=settings.batch_invariant,
            cold_bytes=_GPU_COLD_BYTES if on_gpu else 0,
            limits=measure_limits(device),
            cells=[Cell(model, tokens) for model in self._layers for tokens in settings.tokens],
        )

    @property
    def steps(self) -> int:
        """How many times `run` yields, if no more peers turn out to be missing."""
        return len(self.report.cells) * (1 + len(self._settings.peers) - len(self.report.missing_peers))

    def run(self) -> Iterator[str]:
        """Yields a description before each step. A step that fails is recorded, and the rest go on."""
        for cell in self.report.cells:
            yield f"narrowgauge: {cell.model.title}, T = {cell.tokens}"
            try:
                self._time_ours(cell)
            except Exception as error:
                cell.ours = Result(failure=_reason(error))
        # Peers come last, because a kernel that faults takes the CUDA context with it.
        for name in self._settings.peers:
            yield from self._time_peer(name)

    def _workload(self, cell: Cell) -> Workload:
        return make_workload(
            self._layers[cell.model], cell.tokens, self.report.routing, self.report.cold_bytes
        )

    def _time_ours(self, cell: Cell) -> None:
        settings = self._settings
        workload = self._workload(cell)
        cell.calls, cell.cycled_bytes, cell.flop = len(workload.calls), workload.cycled_bytes, workload.flop
        cell.bytes_moved = statistics.fmean(workload.bytes_moved)
        cell.limit_us = self.report.limits.time_us(workload)
        reference = Reference(workload.calls)

        def prepare(plan: str | None, call: Call) -> Step:
            plain = plan is None and not settings.batch_invariant  # as most callers do it, for the host time
            options = None if plain else ng.Options(batch_invariant=settings.batch_invariant, plan=plan)
            return functools.partial(ng.moe, call.x, call.experts, call.weights, call.ids, options=options)

        first = workload.calls[0]
        options = ng.Options(batch_invariant=settings.batch_invariant)
        cell.plans = ng.plans(ng.moe, first.x, first.experts, first.weights, first.ids, options=options)
        forced = _forced_plan(settings.plan, cell.plans)
        cell.plan = forced or cell.plans[0]
        cell.ours = self._measure(functools.partial(prepare, forced), workload, reference)
        if settings.device.type == "cuda" and not cell.ours.failure:
            cell.host_us = host_time_us(prepare(forced, first), settings.device)
        if settings.all_plans:
            for plan in cell.plans:
                cell.by_plan[plan] = self._measure(functools.partial(prepare, plan), workload, reference)

    def _time_peer(self, name: str) -> Iterator[str]:
        if PEERS[name].needs_gpu and self._settings.device.type != "cuda":
            self.report.missing_peers[name] = "needs a GPU"
            return
        try:
            peer = PEERS[name]()
        except Exception as error:
            self.report.missing_peers[name] = _reason(error)
            return
        self.report.peers[name] = peer.description
        for cell in self.report.cells:
            yield f"{name}: {cell.model.title}, T = {cell.tokens}"
            try:
                workload = self._workload(cell)
                cell.peers[name] = self._measure(peer.prepare, workload, Reference(workload.calls))
            except Exception as error:
                cell.peers[name] = Result(failure=_reason(error))

    def _measure(self, prepare: Callable[[Call], Step], workload: Workload, reference: Reference) -> Result:
        try:
            steps = [prepare(call) for call in workload.calls]
            times, outputs = time_steps(steps, self._settings.device, self._settings.runs)
            worst = reference.worst_error(outputs)
        except Exception as error:
            return Result(failure=_reason(error))
        if not worst <= TOLERANCE:  # true of NaN too
            return Result(
                runs_us=times, failure=f"wrong result: a row's error is {worst:.3g}, over {TOLERANCE}"
            )
        return Result(time_us=statistics.median(times), runs_us=times, error=worst)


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
