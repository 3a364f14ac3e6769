"""Runs trials in other processes. A kernel that faults or hangs spoils its process, and the rest must go on."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Generator, Iterable, Mapping
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import torch

import narrowgauge as ng
from narrowgauge.selftest.parts import PARTS
from narrowgauge.selftest.streams import synchronize
from narrowgauge.selftest.trial import Trial

_SECONDS_TO_START = 60  # to import torch and load its kernels


class Task(NamedTuple):
    device: torch.device
    seed: int
    part: str
    number: int


class Outcome(NamedTuple):
    task: Task
    fault: str | None
    runs: int = 0
    notes: tuple[str, ...] = ()
    fatal: bool = False  # to its process


def attempt(task: Task) -> Outcome:
    """Makes one trial in this process."""
    device, trial = task.device, None
    try:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            ng.init(device)
            trial = Trial(*task)
            fault = PARTS[task.part].run(trial)
            synchronize(device)
        return Outcome(task, fault, trial.runs, tuple(trial.notes))
    except Exception:
        subject = trial.subject if trial else None
        fault = f"{subject or 'before any call'}\n{traceback.format_exc().rstrip()}"
    try:
        synchronize(device)
    except RuntimeError:
        return Outcome(task, fault, fatal=True)
    return Outcome(task, fault)


def _serve(pipe: Connection, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            task = pipe.recv()
            if task.device.type == "cuda":
                torch.set_num_threads(1)  # idle threads would spin on the other workers' cores
            pipe.send(attempt(task))


class _Worker:
    def __init__(self, environment: Mapping[str, str]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, environment), daemon=True)
        self.process.start()
        theirs.close()
        self._grace = _SECONDS_TO_START

    def begin(self, task: Task, seconds: float) -> None:
        self._task, self._seconds = task, seconds + self._grace
        self.deadline, self._grace = time.monotonic() + self._seconds, 0
        with contextlib.suppress(ConnectionError):  # `outcome` reports a process that has ended
            self.pipe.send(task)

    def outcome(self) -> Outcome:
        """Once the pipe is ready or the deadline has passed."""
        if not self.pipe.poll():
            return Outcome(self._task, f"it did not finish in {self._seconds:g} s", fatal=True)
        try:
            outcome: Outcome = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return Outcome(self._task, f"its process ended with status {self.process.exitcode}", fatal=True)
        return outcome


def _end(workers: list[_Worker]) -> None:
    for worker in workers:
        worker.process.kill()
    for worker in workers:
        worker.process.join()
        worker.pipe.close()


class Workers:
    """Starts processes as they are needed, and keeps one from part to part."""

    def __init__(self, seconds_for_a_hang: float, environment: Mapping[str, str] | None = None) -> None:
        self._seconds, self._environment = seconds_for_a_hang, environment or {}
        self._idle: list[_Worker] = []

    def run(self, tasks: Iterable[Task], processes: int) -> Generator[Outcome, None, None]:
        """Yields outcomes as they come. With no processes, the trials are made in this one."""
        if processes == 0:
            yield from map(attempt, tasks)
            return
        waiting, busy = iter(tasks), list[_Worker]()
        try:
            while True:
                while len(busy) < processes and (task := next(waiting, None)):
                    busy.append(self._idle.pop() if self._idle else _Worker(self._environment))
                    busy[-1].begin(task, self._seconds)
                if not busy:
                    return
                soonest = min(busy, key=lambda worker: worker.deadline)
                ready = wait([worker.pipe for worker in busy], max(soonest.deadline - time.monotonic(), 0))
                for worker in [worker for worker in busy if worker.pipe in ready] or [soonest]:
                    outcome = worker.outcome()
                    busy.remove(worker)
                    if outcome.fatal:
                        _end([worker])
                    else:
                        self._idle.append(worker)
                    yield outcome
        finally:
            _end(busy + self._idle[1:])
            del self._idle[1:]

    def close(self) -> None:
        _end(self._idle)
        self._idle.clear()
