"""The parts of the self-test. Each is a function that makes one trial, and says what is wrong or returns None."""

from collections.abc import Callable
from typing import NamedTuple

from narrowgauge.selftest.parts import (
    cases,
    green_contexts,
    held_sms,
    long_batch,
    order,
    replays,
    threads,
    waiting,
)
from narrowgauge.selftest.trial import Trial


class Part(NamedTuple):
    run: Callable[[Trial], str | None]
    quick: int  # trials
    full: int
    runs: str = "calls"  # what its trials count
    needs_gpu: bool = False
    shares_gpu: bool = False  # it is bound by the host, so several processes may work on it
    on_cpu: str | None = None  # what it leaves out there
    environment: dict[str, str] | None = None  # read at a device's first use, so it takes a new process


PARTS = {
    "cases": Part(cases.run, 330, 10_000, shares_gpu=True),
    "replays": Part(
        replays.run, 9, 100, "replays", on_cpu="the CPU has no graphs, so these were eager calls"
    ),
    "threads": Part(threads.run, 10, 80, on_cpu="the CPU has no streams"),
    "rival": Part(held_sms.run, 10, 80, needs_gpu=True),
    "green": Part(green_contexts.run, 12, 99, needs_gpu=True),
    "order": Part(order.run, 11, 66, needs_gpu=True),
    "waiting": Part(waiting.run, 1, 3, needs_gpu=True, environment=waiting.ENVIRONMENT),
    "long": Part(long_batch.run, 1, 3, needs_gpu=True),
}
