"""Prints a report."""

import statistics
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from narrowgauge.bench.check import TOLERANCE
from narrowgauge.bench.limits import LAUNCH_US
from narrowgauge.bench.report import Cell, Report, Result


def print_report(report: Report, console: Console, *, explain: bool) -> None:
    """A table for each model, then what the figures mean and what went wrong."""
    limits = report.limits
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    console.print(f"{report.back_end}; {versions}")
    console.print(
        f"Measured in this run: reads at {_figure(limits.read_tb_per_s)} TB/s ({limits.read_by}), "
        f"products at {_figure(limits.peak_tflop_per_s)} TFLOP/s ({limits.peak_by})"
    )
    for model, cells in report.by_model().items():
        invariant = ", batch-invariant" if report.batch_invariant else ""
        console.print(f"\n{model.title}: {model.sizes}, {report.routing} routing{invariant}", style="bold")
        table = _table(cells, list(report.peers))
        # Narrowing the table to the terminal would cut digits off.
        table.width = console.measure(table, options=console.options.update_width(sys.maxsize)).maximum
        console.print(table, crop=False)
        for cell in cells:
            if explain or cell.by_plan:
                _print_plans(cell, console)
    console.print()
    for note in _notes(report):
        console.print(note)
    for problem in _problems(report):
        console.print(problem, style="red")


def _figure(value: float | None) -> str:
    if not value:
        return "-"
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _time(result: Result | None) -> Text:
    if result is not None and result.failure:
        return Text("failed", style="red")
    return Text(_figure(result.time_us if result else None))


def _table(cells: Sequence[Cell], peers: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    headers = ["tokens", "time\nus", "TB/s", "TFLOP/s", "limit\nus", "time/\nlimit", "error", "host\nus"]
    for header in headers + [f"{peer}\nus" for peer in peers] + ["speed-\nup"] * bool(peers):
        table.add_column(header, justify="right")
    for cell in cells:
        time = cell.ours.time_us
        table.add_row(
            str(cell.tokens),
            _time(cell.ours),
            _figure(time and cell.bytes_moved / time / 1e6),
            _figure(time and cell.flop / time / 1e6),
            _figure(cell.limit_us),
            _figure(time and time / cell.limit_us),
            "-" if cell.ours.error is None else f"{cell.ours.error:.3f}",
            _figure(cell.host_us),
            *(_time(cell.peers.get(peer)) for peer in peers),
            *[_figure(cell.speedup)] * bool(peers),
        )
    return table


def _print_plans(cell: Cell, console: Console) -> None:
    console.print(f"Plans at T = {cell.tokens} (* is in the table):")
    for number, plan in enumerate(cell.plans):
        time = f"{_time(cell.by_plan.get(plan)).plain:>7} us  " if cell.by_plan else ""
        console.print(f"  {'*' if plan == cell.plan else ' '}{number:>2}  {time}{plan}")


def _notes(report: Report) -> Iterable[str]:
    if ratios := [cell.ours.time_us / cell.limit_us for cell in report.cells if cell.ours.time_us]:
        yield f"time/limit: geometric mean {statistics.geometric_mean(ratios):.2f}"
    if speedups := [cell.speedup for cell in report.cells if cell.speedup]:
        mean = statistics.geometric_mean(speedups)
        yield f"speed-up over each row's best peer: geometric mean {mean:.2f}, least {min(speedups):.2f}"
    yield f"limit: the larger of bytes / read bandwidth + {LAUNCH_US} us and FLOP / peak"
    yield f"error: the worst sampled row against a float32 layer, in relative L2; over {TOLERANCE} fails"
    for name, description in report.peers.items():
        yield f"{name}: {description}"
    for name, reason in report.missing_peers.items():
        yield f"{name}: not run ({reason})"


def _problems(report: Report) -> Iterable[str]:
    places: dict[str, list[str]] = {}
    for cell in report.cells:
        plans = {f"plan {plan!r}": result for plan, result in cell.by_plan.items()}
        found = [
            f"{name} failed: {result.failure}"
            for name, result in ({"narrowgauge": cell.ours} | plans | cell.peers).items()
            if result.failure
        ]
        if 0 < cell.cycled_bytes < report.cold_bytes:
            found.append("too few weights to be sure that none came from L2")
        for problem in found:
            places.setdefault(f"{cell.model.title}: {problem}", []).append(str(cell.tokens))
    return (f"{problem} (T = {', '.join(tokens)})" for problem, tokens in places.items())
