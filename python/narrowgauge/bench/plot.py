"""Draws a report: a panel for each table, with time above and time over the roofline below."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from narrowgauge.bench.report import Cell, Report, Result, peers_of

FORMATS = tuple(FigureCanvasBase.get_supported_filetypes())

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_OUR_COLOUR = "#0072B2"
_PEER_STYLES = (
    ("#E69F00", "s"),
    ("#009E73", "^"),
    ("#CC79A7", "D"),
    ("#D55E00", "v"),
    ("#56B4E9", "P"),
    ("#000000", "X"),
    ("#F0E442", "<"),
)
_PANELS_ACROSS = 3


def save_plot(report: Report, path: Path) -> None:
    """Writes the plot in the format that the path's suffix names."""
    tables = list(report.tables().values())
    across, down = min(len(tables), _PANELS_ACROSS), -(-len(tables) // _PANELS_ACROSS)
    figure = Figure(figsize=(max(5.2 * across, 7), 6.6 * down), layout="constrained")
    axes = figure.subplots(2 * down, across, sharey="row", squeeze=False, height_ratios=(3, 2) * down)
    for index, (times, ratios) in enumerate(zip(axes[0::2].flat, axes[1::2].flat, strict=True)):
        if index < len(tables):
            _draw_table(
                times, ratios, sorted(tables[index], key=lambda cell: cell.tokens), peers_of(report.cells)
            )
        else:
            times.remove()
            ratios.remove()
        if index % across == 0:
            times.set_ylabel("time per call, µs")
            ratios.set_ylabel("time / roofline")
    lines = {str(line.get_label()): line for axis in figure.axes for line in axis.lines}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.suptitle(f"narrowgauge on {report.device} (lower is better)")
    figure.savefig(path, dpi=130)


def _draw_table(times: Axes, ratios: Axes, cells: Sequence[Cell], peers: Sequence[str]) -> None:
    first = cells[0]
    times.set_title(f"{first.suite}, {first.variant}\n{first.shape}".replace(": ", "\n"), fontsize=10)
    tokens = [cell.tokens for cell in cells]
    gap = float("nan")
    rooflines = [cell.limit_us or gap for cell in cells]

    def draw(label: str, results: Sequence[Result], colour: str, marker: str, width: float) -> None:
        spent = [result.time_us or gap for result in results]
        relative = [time / roofline for time, roofline in zip(spent, rooflines, strict=True)]
        for axis, values in ((times, spent), (ratios, relative)):
            axis.plot(
                tokens, values, label=label, color=colour, marker=marker, markersize=4.5, linewidth=width
            )

    draw("narrowgauge", [cell.ours for cell in cells], _OUR_COLOUR, "o", 2.4)
    for index, peer in enumerate(peers):
        colour, marker = _PEER_STYLES[index % len(_PEER_STYLES)]
        if peer in peers_of(cells):
            draw(peer, [cell.peers.get(peer, Result()) for cell in cells], colour, marker, 1.2)

    for axis, floor in ((times, rooflines), (ratios, [1.0] * len(cells))):
        axis.plot(tokens, floor, label="roofline", color="0.35", linestyle="--", linewidth=1)
        axis.set(xscale="log", yscale="log")
        axis.set_xticks(tokens, [str(count) for count in tokens])
        axis.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.yaxis.set_major_formatter("{x:g}")
        axis.xaxis.set_minor_locator(NullLocator())
        axis.yaxis.set_minor_locator(NullLocator())
        axis.grid(color="0.92")
        axis.spines[["top", "right"]].set_visible(False)
    ratios.set_xlabel(first.axis)
