"""Check and time the library's calls, beside the device's roofline and the peers that are installed."""

import argparse
import functools
import importlib.util
import re
import time
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from narrowgauge._bounds import WIDTH_MULTIPLE
from narrowgauge.bench.models import PRESETS, find_model
from narrowgauge.bench.operands import SCHEMES, Stock
from narrowgauge.bench.peers import PEERS
from narrowgauge.bench.report import Report, load_report
from narrowgauge.bench.runner import Benchmark, Settings
from narrowgauge.bench.suites import SUITES
from narrowgauge.bench.suites.grouped import COUNTS
from narrowgauge.bench.suites.moe import ROUTINGS
from narrowgauge.bench.suites.request import FORMATS, Request
from narrowgauge.bench.table import print_report
from narrowgauge.cli.devices import choose_device, default_device, probe_all
from narrowgauge.cli.numbers import is_positive, positive

_DEFAULT_PEERS = {"cuda": list(PEERS), "cpu": []}
_DEFAULT_RUNS = 5
_STANDARD_OUTPUT = Path("-")
_SHARE_SPENT_SAVING = 0.05

# None of these has a default in the parser, so that --load can tell that one was given.
_SUITE_OPTIONS = tuple(dict.fromkeys(name for suite in SUITES.values() for name in suite.options))
_TIMING_OPTIONS = ("suite", "tokens", "device", "peers", "runs", *_SUITE_OPTIONS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    option = parser.add_argument_group("what to time").add_argument
    listed = functools.partial(option, nargs="+", action="extend")
    listed("--suite", help=f"all, or some of: {', '.join(SUITES)} (default: moe)")
    listed("--format", help=f"of the weights: {', '.join(FORMATS)} (default: fp8)")
    listed("--scheme", help=f"of the activations and scales: {', '.join(SCHEMES)} (default: the suite's)")
    listed("--tokens", metavar="T", help="tokens, rows, or rows in each group, such as 1,64,4096")
    listed("--shape", metavar="NxK", help="a GEMM's weights, such as 4096x7168")
    listed("--counts", help=f"of the rows in each group: {', '.join(COUNTS)}")
    listed("--columns", metavar="C", help="of the result of quantize or act_and_mul")
    listed("--model", help=f"a config.json, its folder, or one of: {', '.join(PRESETS)}")
    option(
        "--tp",
        type=positive,
        metavar="N",
        help="time one of N tensor-parallel ranks (default: the preset's, or 1)",
    )
    option("--routing", choices=ROUTINGS, help="skewed sends half of all tokens to the same top-k experts")
    option("--device", help="cpu, cuda or cuda:N (default: the one that `narrowgauge info` names)")
    listed(
        "--peers",
        metavar="PEER",
        help=f"none, or some of: {', '.join(PEERS)} (default: all on a GPU)",
    )
    option(
        "--runs", type=positive, metavar="N", help=f"report the median of N runs (default: {_DEFAULT_RUNS})"
    )

    option = parser.add_argument_group("plans").add_argument
    option("--explain", action="store_true", help="list each cell's plans, the library's choice first")
    option("--plan", help="force a plan, by its text or its number in --explain")
    option("--all-plans", action="store_true", help="also time and check every plan")
    option("--batch-invariant", action="store_true", help="time with Options(batch_invariant=True)")

    option = parser.add_argument_group("files").add_argument
    option(
        "--json",
        nargs="?",
        type=Path,
        const=_STANDARD_OUTPUT,
        metavar="FILE",
        help="save the results (default: to standard output)",
    )
    option(
        "--plot",
        nargs="?",
        type=Path,
        const=Path("bench.png"),
        metavar="FILE",
        help="draw the results (default: %(const)s)",
    )
    option("--load", type=Path, metavar="FILE", help="time nothing: print or plot results that --json saved")


def run(args: argparse.Namespace) -> int:
    """Returns 1 if one of the library's own results failed, and 0 otherwise."""
    # Whatever can be refused is refused before the first cell is timed.
    for flag, path in (("--json", args.json), ("--plot", args.plot)):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{flag} is {path}; it must name a file in a folder that exists")
    save_plot = _plotter(args.plot) if args.plot else None
    json_on_stdout = args.json == _STANDARD_OUTPUT
    console = Console(stderr=json_on_stdout, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def save(report: Report) -> None:
        if args.json and not json_on_stdout:
            _replace_file(args.json, report.to_json())

    report = _load(args) if args.load else _time(_settings(args, console), save)
    save(report)
    if json_on_stdout:
        print(report.to_json(), end="")
    print_report(report, console, explain=args.explain)
    if save_plot:
        save_plot(report, args.plot)
    return 0 if report.passed else 1


def _replace_file(path: Path, text: str) -> None:
    """A process that is killed meanwhile leaves the earlier text whole."""
    if path.exists() and not path.is_file():
        path.write_text(text)
        return
    target = path.resolve()
    draft = target.with_name(f".{target.name}.draft")
    draft.write_text(text)
    draft.replace(target)


def _time(settings: Settings, save: Callable[[Report], None]) -> Report:
    console = Console(stderr=True)
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # No refresh thread: it would take the interpreter's lock during the timing of eager calls.
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("measuring the device's roofline", total=None)
        benchmark = Benchmark(settings)
        next_save = 0.0
        try:
            for done, description in enumerate(benchmark.run()):
                if (start := time.monotonic()) >= next_save:
                    save(benchmark.report)  # so that a crash or a hang loses little
                    next_save = start + (time.monotonic() - start) / _SHARE_SPENT_SAVING
                if console.is_terminal:
                    steps = benchmark.steps
                    progress.update(task, description=description, completed=done, total=steps, refresh=True)
        except KeyboardInterrupt:
            save(benchmark.report)
            raise
    return benchmark.report


def _load(args: argparse.Namespace) -> Report:
    for name in _TIMING_OPTIONS:
        if getattr(args, name):
            raise ValueError(f"--load times nothing, so it cannot go with {_flag(name)}")
    return load_report(args.load)


def _plotter(path: Path) -> Callable[[Report, Path], None]:
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib, which is not installed")
    from narrowgauge.bench import plot

    if path.suffix[1:].lower() not in plot.FORMATS:
        raise ValueError(f"--plot is {path}; it must end in an image format's suffix, such as .png or .svg")
    return plot.save_plot


def _settings(args: argparse.Namespace, console: Console) -> Settings:
    suites = list(SUITES) if args.suite == ["all"] else _choices("--suite", args.suite, SUITES) or ["moe"]
    for name in _SUITE_OPTIONS:
        takers = [suite for suite in SUITES if name in SUITES[suite].options]
        if getattr(args, name) and not set(takers) & set(suites):
            raise ValueError(f"{_flag(name)} needs --suite to name one of {', '.join(takers)}")
    device = _device(args.device, console)
    request = Request(
        stock=Stock(device),
        sizes=_positives("--tokens", args.tokens),
        formats=_choices("--format", args.format, FORMATS) or ["fp8"],
        schemes=_choices("--scheme", args.scheme, SCHEMES),
        models=list(dict.fromkeys(find_model(source, args.tp) for source in args.model or [])),
        tp=args.tp,
        routing=args.routing or "uniform",
        shapes=[_shape(item) for item in _items(args.shape or [])],
        counts=_choices("--counts", args.counts, COUNTS),
        columns=_positives("--columns", args.columns),
    )
    return Settings(
        suites=suites,
        request=request,
        peers=_peers(args.peers) if args.peers else _DEFAULT_PEERS[device.type],
        runs=args.runs or _DEFAULT_RUNS,
        plan_runs=args.runs or 1,
        plan=args.plan,
        all_plans=args.all_plans,
        batch_invariant=args.batch_invariant,
    )


def _device(name: str | None, console: Console) -> torch.device:
    if name is not None:
        return choose_device(name)
    device, why = default_device(probe_all())
    if device.type == "cpu":
        console.print(f"Running on the CPU, because {why}.")
    return device


def _items(words: list[str]) -> list[str]:
    """A list's items, separated by spaces or commas, without repeats."""
    return list(dict.fromkeys(" ".join(words).replace(",", " ").split()))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _positives(flag: str, words: list[str] | None) -> list[int]:
    items = _items(words or [])
    if words and not (items and all(map(is_positive, items))):
        raise ValueError(f"{flag} is {' '.join(words)!r}; it must list positive integers")
    return list(dict.fromkeys(map(int, items)))


def _choices(flag: str, words: list[str] | None, known: Collection[str]) -> list[str]:
    items = _items(words or [])
    if words and not (items and set(items) <= set(known)):
        raise ValueError(f"{flag} is {' '.join(words)!r}; it must list some of {', '.join(known)}")
    return items


def _peers(words: list[str]) -> list[str]:
    return [] if _items(words) == ["none"] else _choices("--peers", words, PEERS)


def _shape(text: str) -> tuple[int, int]:
    sides = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if sides is None or int(sides[2]) % WIDTH_MULTIPLE:
        raise ValueError(f"--shape is {text!r}; it must be NxK, with K a multiple of {WIDTH_MULTIPLE}")
    return int(sides[1]), int(sides[2])
