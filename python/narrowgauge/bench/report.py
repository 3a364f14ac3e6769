"""What a benchmark run found. The fields are the keys of its JSON form, so they keep their names."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from narrowgauge.bench.models import Model
from narrowgauge.bench.roofline import Roofline


@dataclass(frozen=True)
class Result:
    """One implementation on one cell. It is timed only if its output passed the check."""

    time_us: float | None = None  # the median of runs_us
    runs_us: list[float] = field(default_factory=list)
    error: float | None = None  # the worst sampled row's, in relative L2
    failure: str | None = None


@dataclass
class Cell:
    """One row of a table. Bytes, FLOP and times are per call."""

    suite: str
    shape: str
    variant: str
    axis: str  # what `tokens` counts
    tokens: int
    model: Model | None = None
    ours: Result = field(default_factory=lambda: Result(failure="not run"))
    calls: int = 0
    cycled_bytes: int = 0
    bytes_moved: float = 0.0
    flop: int = 0
    limit_us: float = 0.0  # the roofline
    host_us: float | None = None
    spacer_us: float | None = None  # taken off each time, where the calls were timed apart
    plan: str | None = None  # the one that `ours` ran
    plans: list[str] = field(default_factory=list)  # the library's choice first
    by_plan: dict[str, Result] = field(default_factory=dict)
    beside: dict[str, Result] = field(default_factory=dict)  # other calls of the library's
    peers: dict[str, Result] = field(default_factory=dict)
    recorded: dict[str, float] = field(default_factory=dict)  # stored peers' times, in files of release 0.1.0

    @property
    def title(self) -> str:
        """Of the cell's table."""
        return f"{self.suite}, {self.variant}; {self.shape}"

    @property
    def place(self) -> str:
        """Which row of it this is."""
        return f"{self.axis} = {self.tokens}"

    @property
    def own_results(self) -> dict[str, Result]:
        """Every result of the library's, by name."""
        plans = {f"plan {plan!r}": result for plan, result in self.by_plan.items()}
        return {"narrowgauge": self.ours} | self.beside | plans

    @property
    def best_plan(self) -> str | None:
        """The fastest of those that were timed."""
        times = [(result.time_us, plan) for plan, result in self.by_plan.items() if result.time_us]
        return min(times)[1] if times else None

    @property
    def over_best_plan(self) -> float | None:
        """The time of the plan in the table over the fastest one's, both as forced."""
        own, best = (self.by_plan.get(plan or "", Result()).time_us for plan in (self.plan, self.best_plan))
        return own / best if own and best else None

    @property
    def recorded_speedup(self) -> float | None:
        """The best recorded time over ours."""
        return (
            min(self.recorded.values()) / self.ours.time_us if self.recorded and self.ours.time_us else None
        )

    @property
    def speedup(self) -> float | None:
        """The best peer's time over ours."""
        times = [peer.time_us for peer in self.peers.values() if peer.time_us]
        return min(times) / self.ours.time_us if times and self.ours.time_us else None


def peers_of(cells: Sequence[Cell]) -> list[str]:
    """Those that were tried on any of the cells."""
    return list(dict.fromkeys(peer for cell in cells for peer in cell.peers))


@dataclass
class Report:
    """A whole run."""

    device: str
    back_end: str
    versions: dict[str, str]
    runs: int
    batch_invariant: bool
    cold_bytes: int  # of weights that each cell should cycle through
    limits: Roofline
    cells: list[Cell]
    peers: dict[str, str] = field(default_factory=dict)  # what each computes
    missing_peers: dict[str, str] = field(default_factory=dict)  # why each did not run

    @property
    def passed(self) -> bool:
        """Whether all of our own results ran and were right. Peers do not count."""
        return not any(result.failure for cell in self.cells for result in cell.own_results.values())

    def tables(self) -> dict[str, list[Cell]]:
        """The cells under each title, in the order they ran."""
        tables: dict[str, list[Cell]] = {}
        for cell in self.cells:
            tables.setdefault(cell.title, []).append(cell)
        return tables

    def to_json(self) -> str:
        """The text that `load_report` reads."""
        return json.dumps(asdict(self), indent=1) + "\n"


def load_report(path: Path) -> Report:
    """Reads a report that `--json` saved."""
    try:
        saved = json.loads(path.read_bytes())
        parts = {
            "limits": Roofline(**saved["limits"]),
            "cells": [_load_cell(cell) for cell in saved["cells"]],
        }
        return Report(**saved | parts)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a report saved by --json ({type(error).__name__}: {error})"
        ) from None


def _load_cell(saved: dict[str, Any]) -> Cell:
    parts: dict[str, Any] = {
        "model": saved["model"] and Model(**saved["model"]),
        "ours": Result(**saved["ours"]),
    }
    for group in ("by_plan", "beside", "peers"):
        parts[group] = {name: Result(**result) for name, result in saved[group].items()}
    return Cell(**saved | parts)
