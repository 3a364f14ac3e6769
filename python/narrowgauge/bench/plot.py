"""Draws a report: a column for each model, with time above and time over the limit below."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from narrowgauge.bench.report import Cell, Report, Result

FORMATS = tuple(FigureCanvasBase.get_supported_filetypes())

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
_OUR_COLOUR = "#0072B2"
_PEER_STYLES = (("#E69F00", "s"), ("#009E73", "^"), ("#CC79A7", "D"), ("#D55E00", "v"))


def save_plot(report: Report, path: Path) -> None:
    """Writes the plot in the format that the path's suffix names."""
    models = report.by_model()
    figure = Figure(figsize=(max(5.2 * len(models), 7), 6.6), layout="constrained")
    axes = figure.subplots(2, len(models), sharex="col", sharey="row", squeeze=False, height_ratios=(3, 2))
    for (model, cells), (times, ratios) in zip(models.items(), axes.T, strict=True):
        times.set_title(f"{model.title}\n{model.sizes}", fontsize=10)
        _draw_model(times, ratios, sorted(cells, key=lambda cell: cell.tokens), list(report.peers))
    axes[0, 0].set_ylabel("time per call, µs")
    axes[1, 0].set_ylabel("time / limit")
    handles, labels = axes[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.suptitle(f"FP8 MoE layer on {report.device}, {report.routing} routing (lower is better)")
    figure.savefig(path, dpi=130)


def _draw_model(times: Axes, ratios: Axes, cells: Sequence[Cell], peers: Sequence[str]) -> None:
    tokens = [cell.tokens for cell in cells]
    gap = float("nan")
    limits = [cell.limit_us or gap for cell in cells]

    def draw(label: str, results: Sequence[Result], colour: str, marker: str, width: float) -> None:
        spent = [result.time_us or gap for result in results]
        relative = [time / limit for time, limit in zip(spent, limits, strict=True)]
        for axis, values in ((times, spent), (ratios, relative)):
            axis.plot(
                tokens, values, label=label, color=colour, marker=marker, markersize=4.5, linewidth=width
            )

    draw("narrowgauge", [cell.ours for cell in cells], _OUR_COLOUR, "o", 2.4)
    for index, peer in enumerate(peers):
        colour, marker = _PEER_STYLES[index % len(_PEER_STYLES)]
        draw(peer, [cell.peers.get(peer, Result()) for cell in cells], colour, marker, 1.2)

    for axis, floor in ((times, limits), (ratios, [1.0] * len(cells))):
        axis.plot(tokens, floor, label="limit", color="0.35", linestyle="--", linewidth=1)
        axis.set(xscale="log", yscale="log")
        axis.set_xticks(tokens, [str(count) for count in tokens])
        axis.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.yaxis.set_major_formatter("{x:g}")
        axis.xaxis.set_minor_locator(NullLocator())
        axis.yaxis.set_minor_locator(NullLocator())
        axis.grid(color="0.92")
        axis.spines[["top", "right"]].set_visible(False)
    ratios.set_xlabel("tokens")
