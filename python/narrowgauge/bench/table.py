"""Prints a report."""

import statistics
import sys
from collections.abc import Callable, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from narrowgauge.bench.report import Cell, Report, Result, peers_of
from narrowgauge.bench.roofline import LAUNCH_US, Roofline

_RECORDED_ON = "H100 80GB HBM3"  # the card behind every `Cell.recorded`


def print_report(report: Report, console: Console, *, explain: bool) -> None:
    """A table for each shape and scheme, then what the figures mean and what went wrong."""
    roofline = report.limits
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    console.print(f"{report.back_end}; {versions}")
    console.print(
        f"Measured in this run: reads at {_figure(roofline.read_tb_per_s)} TB/s ({roofline.read_by}), "
        f"GEMMs at {_figure(roofline.peak_tflop_per_s)} TFLOP/s ({roofline.peak_by}), "
        f"copies at {_figure(roofline.copy_tb_per_s)} TB/s ({roofline.copy_by})"
    )
    for title, cells in report.tables().items():
        invariant = ", batch-invariant" if report.batch_invariant and cells[0].plans else ""
        console.print(f"\n{title}{invariant}", style="bold")
        table = _table(cells, roofline)
        # Narrowing the table to the terminal would cut digits off.
        table.width = console.measure(table, options=console.options.update_width(sys.maxsize)).maximum
        console.print(table, crop=False)
        for cell in cells:
            if cell.plans and (explain or (cell.by_plan and cell.suite != "plans")):
                _print_plans(cell, console)
    console.print()
    for note in _notes(report):
        console.print(note)
    for problem in _problems(report):
        console.print(problem, style="red")


def _figure(value: float | None) -> str:
    if not value:
        return "-"
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


def _time(result: Result | None) -> Text:
    if result is not None and result.failure:
        return Text("failed", style="red")
    return Text(_figure(result.time_us if result else None))


def _ratio(amount: float | None, divisor: float | None) -> str:
    return _figure(amount / divisor if amount and divisor else None)


def _row(cell: Cell, peers: Sequence[str], roofline: Roofline) -> dict[str, str | Text]:
    time = cell.ours.time_us
    row: dict[str, str | Text] = {
        cell.axis: str(cell.tokens),
        "time\nus": _time(cell.ours),
        "TB/s": _ratio(cell.bytes_moved / 1e6, time),
        "TFLOP/s": _ratio(cell.flop / 1e6, time),
        "of a\ncopy": _ratio(0 if cell.flop else cell.bytes_moved / roofline.copy_tb_per_s / 1e6, time),
        "roofline\nus": _figure(cell.limit_us),
        "time/\nroofline": _ratio(time, cell.limit_us),
        "error": "-" if cell.ours.error is None else f"{cell.ours.error:.3f}",
        "host\nus": _figure(cell.host_us),
    }
    for name, result in cell.beside.items():
        row[f"{name}\nus"] = _time(result)
        if name == "gemm":
            row["extra\nus"] = f"{time - result.time_us:.1f}" if time and result.time_us else "-"
        else:
            row[f"time/\n{name}"] = _ratio(time, result.time_us)
    if cell.best_plan:
        row["best\nplan"] = f"{cell.plans.index(cell.best_plan)} of {len(cell.plans)}"
        row["time/\nbest"] = _figure(cell.over_best_plan)
    row |= {f"{peer}\nus": _time(cell.peers.get(peer)) for peer in peers}
    row["speed-\nup"] = _figure(cell.speedup)
    row["recorded\nus"] = _figure(min(cell.recorded.values(), default=None))
    row["over\nrecorded"] = _figure(cell.recorded_speedup)
    return row


def _table(cells: Sequence[Cell], roofline: Roofline) -> Table:
    peers = peers_of(cells)
    rows = [_row(cell, peers, roofline) for cell in cells]
    # A column with nothing in it is left out.
    headers = [name for name in max(rows, key=len) if any(str(row.get(name, "-")) != "-" for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for header in headers:
        table.add_column(header, justify="right")
    for row in rows:
        table.add_row(*(row.get(header, "-") for header in headers))
    return table


def _print_plans(cell: Cell, console: Console) -> None:
    console.print(f"Plans at {cell.place} (* is in the table):")
    for number, plan in enumerate(cell.plans):
        time = f"{_time(cell.by_plan.get(plan)).plain:>7} us  " if cell.by_plan else ""
        console.print(f"  {'*' if plan == cell.plan else ' '}{number:>2}  {time}{plan}")


# What is summed up for each suite and scheme, and how its worst value is found.
_SUMMARIES: tuple[tuple[str, Callable[[Cell], float | None], Callable[[list[float]], float]], ...] = (
    ("time/roofline", lambda cell: cell.ours.time_us and cell.ours.time_us / cell.limit_us, max),
    ("speed-up", lambda cell: cell.speedup, min),
    ("over recorded", lambda cell: cell.recorded_speedup, min),
    ("time/best", lambda cell: cell.over_best_plan, max),
)


def _summaries(report: Report) -> Iterable[str]:
    kinds: dict[str, list[Cell]] = {}
    for cell in report.cells:
        if cell.flop:
            kinds.setdefault(f"{cell.suite}, {cell.variant}", []).append(cell)
    if kinds:
        yield "Geometric means, and the worst rows:"
    for kind, cells in kinds.items():
        parts = []
        for name, figure, worst in _SUMMARIES:
            if values := [value for cell in cells if (value := figure(cell))]:
                parts.append(f"{name} {statistics.geometric_mean(values):.2f} ({worst(values):.2f})")
        yield f"  {kind}: {', '.join(parts) or 'no times'}"


def _notes(report: Report) -> Iterable[str]:
    yield from _summaries(report)
    yield f"roofline: the larger of bytes / bandwidth + {LAUNCH_US} us and FLOP / peak"
    yield "error: the worst sampled row against float32, in relative L2"
    if spacers := [cell.spacer_us for cell in report.cells if cell.spacer_us]:
        yield f"apart: a torch kernel runs between the calls, and its {statistics.fmean(spacers):.2f} us are taken off"
    if sources := list(dict.fromkeys(peer for cell in report.cells for peer in cell.recorded)):
        yield f"recorded: not from this run; the least time on an {_RECORDED_ON} of: {'; '.join(sources)}"
    for name, description in report.peers.items():
        yield f"{name}: {description}"
    for name, reason in report.missing_peers.items():
        yield f"{name}: not run ({reason})"


def _problems(report: Report) -> Iterable[str]:
    places: dict[tuple[str, str], list[str]] = {}
    for cell in report.cells:
        found = [
            f"{name} failed: {result.failure}"
            for name, result in (cell.own_results | cell.peers).items()
            if result.failure
        ]
        if 0 < cell.cycled_bytes < report.cold_bytes:
            found.append("too few weights to be sure that none came from L2")
        for problem in found:
            places.setdefault((f"{cell.title}: {problem}", cell.axis), []).append(str(cell.tokens))
    return (f"{problem} ({axis} = {', '.join(sizes)})" for (problem, axis), sizes in places.items())
