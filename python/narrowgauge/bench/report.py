"""What a benchmark run found, and its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from narrowgauge.bench.limits import Limits
from narrowgauge.bench.models import Model


@dataclass(frozen=True)
class Result:
    """One implementation on one cell. It has a time only if its output passed the check."""

    time_us: float | None = None  # the median of runs_us
    runs_us: list[float] = field(default_factory=list)
    error: float | None = None  # the worst sampled row's, in relative L2
    failure: str | None = None


@dataclass
class Cell:
    """One model at one batch size. Bytes, FLOP and times are per call."""

    model: Model
    tokens: int
    ours: Result = field(default_factory=lambda: Result(failure="not run"))
    calls: int = 0
    cycled_bytes: int = 0
    bytes_moved: float = 0.0
    flop: int = 0
    limit_us: float = 0.0
    host_us: float | None = None
    plan: str | None = None  # the one that `ours` ran
    plans: list[str] = field(default_factory=list)  # the library's choice first
    by_plan: dict[str, Result] = field(default_factory=dict)
    peers: dict[str, Result] = field(default_factory=dict)

    @property
    def speedup(self) -> float | None:
        """The best peer's time over ours."""
        times = [peer.time_us for peer in self.peers.values() if peer.time_us]
        return min(times) / self.ours.time_us if times and self.ours.time_us else None


@dataclass
class Report:
    """A whole run."""

    device: str
    back_end: str
    versions: dict[str, str]
    routing: str
    runs: int
    batch_invariant: bool
    cold_bytes: int  # of weights that each cell should cycle through
    limits: Limits
    cells: list[Cell]
    peers: dict[str, str] = field(default_factory=dict)  # what each computes
    missing_peers: dict[str, str] = field(default_factory=dict)  # why each did not run

    @property
    def passed(self) -> bool:
        """Whether all of our own results ran and were right. Peers do not count."""
        return not any(
            result.failure for cell in self.cells for result in (cell.ours, *cell.by_plan.values())
        )

    def by_model(self) -> dict[Model, list[Cell]]:
        """The cells of each model, in the order they ran."""
        models: dict[Model, list[Cell]] = {}
        for cell in self.cells:
            models.setdefault(cell.model, []).append(cell)
        return models

    def to_json(self) -> str:
        """The text that `load_report` reads."""
        return json.dumps(asdict(self), indent=1) + "\n"


def load_report(path: Path) -> Report:
    """Reads a report that `--json` saved."""
    try:
        saved = json.loads(path.read_bytes())
        parts = {"limits": Limits(**saved["limits"]), "cells": [_load_cell(cell) for cell in saved["cells"]]}
        return Report(**saved | parts)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a report saved by --json ({type(error).__name__}: {error})"
        ) from None


def _load_cell(saved: dict[str, Any]) -> Cell:
    parts: dict[str, Any] = {"model": Model(**saved["model"]), "ours": Result(**saved["ours"])}
    for group in ("by_plan", "peers"):
        parts[group] = {name: Result(**result) for name, result in saved[group].items()}
    return Cell(**saved | parts)
