"""Time and check the MoE layer, beside the device's limit and the peers that are installed."""

import argparse
import importlib.util
from collections.abc import Callable
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from narrowgauge.bench.models import PRESETS, find_model
from narrowgauge.bench.peers import PEERS
from narrowgauge.bench.report import Report, load_report
from narrowgauge.bench.runner import Benchmark, Settings
from narrowgauge.bench.table import print_report
from narrowgauge.bench.workload import ROUTINGS
from narrowgauge.cli.devices import default_device, probe, probe_all

_DEFAULT_MODELS = {"cuda": ["deepseek-v3", "qwen3-30b-a3b"], "cpu": ["small"]}
_DEFAULT_TOKENS = {"cuda": [1, 4, 16, 64, 256, 1024, 4096, 16384], "cpu": [1, 4, 16, 64]}
_DEFAULT_PEERS = {"cuda": list(PEERS), "cpu": []}
_DEFAULT_RUNS = 5
_STANDARD_OUTPUT = Path("-")

# None of these has a default in the parser, so that --load can tell that one was given.
_TIMING_OPTIONS = (
    "model",
    "tp",
    "tokens",
    "routing",
    "device",
    "peers",
    "runs",
    "plan",
    "all_plans",
    "batch_invariant",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    option = parser.add_argument_group("what to time").add_argument
    option(
        "--model",
        nargs="+",
        action="extend",
        help=f"a config.json, its folder, or one of: {', '.join(PRESETS)}",
    )
    option(
        "--tp",
        type=_positive,
        metavar="N",
        help="time one of N tensor-parallel ranks (default: the preset's, or 1)",
    )
    option("--tokens", nargs="+", action="extend", metavar="T", help="batch sizes, such as 1,64,4096")
    option("--routing", choices=ROUTINGS, help="skewed sends half of all tokens to the same top-k experts")
    option("--device", help="cpu, cuda or cuda:N (default: the one that `narrowgauge info` names)")
    option(
        "--peers",
        nargs="+",
        action="extend",
        metavar="PEER",
        help=f"none, or some of: {', '.join(PEERS)} (default: all on a GPU)",
    )
    option(
        "--runs", type=_positive, metavar="N", help=f"report the median of N runs (default: {_DEFAULT_RUNS})"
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
            args.json.write_text(report.to_json())

    report = _load(args) if args.load else _time(_settings(args, console), save)
    save(report)
    if json_on_stdout:
        print(report.to_json(), end="")
    print_report(report, console, explain=args.explain)
    if save_plot:
        save_plot(report, args.plot)
    return 0 if report.passed else 1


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
        task = progress.add_task("measuring the device's limits", total=None)
        benchmark = Benchmark(settings)
        for done, description in enumerate(benchmark.run()):
            save(benchmark.report)  # so that a crash or a hang loses one step at most
            progress.update(
                task, description=description, completed=done, total=benchmark.steps, refresh=True
            )
    return benchmark.report


def _load(args: argparse.Namespace) -> Report:
    for name in _TIMING_OPTIONS:
        if getattr(args, name):
            raise ValueError(f"--load times nothing, so it cannot go with --{name.replace('_', '-')}")
    return load_report(args.load)


def _plotter(path: Path) -> Callable[[Report, Path], None]:
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib, which is not installed")
    from narrowgauge.bench.plot import FORMATS, save_plot

    if path.suffix[1:].lower() not in FORMATS:
        raise ValueError(f"--plot is {path}; it must end in an image format's suffix, such as .png or .svg")
    return save_plot


def _settings(args: argparse.Namespace, console: Console) -> Settings:
    device = _device(args.device, console)
    return Settings(
        device=device,
        models=[find_model(source, args.tp) for source in args.model or _DEFAULT_MODELS[device.type]],
        tokens=_tokens(args.tokens) if args.tokens else _DEFAULT_TOKENS[device.type],
        peers=_peers(args.peers) if args.peers else _DEFAULT_PEERS[device.type],
        routing=args.routing or "uniform",
        runs=args.runs or _DEFAULT_RUNS,
        plan=args.plan,
        all_plans=args.all_plans,
        batch_invariant=args.batch_invariant,
    )


def _device(name: str | None, console: Console) -> torch.device:
    if name is None:
        device, why = default_device(probe_all())
        if device.type == "cpu":
            console.print(f"Running on the CPU, because {why}.")
        return device
    kind, colon, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (index.isdecimal() or not colon)):
        raise ValueError(f"--device is {name!r}; it must be cpu, cuda or cuda:N")
    found = probe(torch.device("cpu") if name == "cpu" else torch.device("cuda", int(index or 0)))
    if not found.usable:
        raise ValueError(f"--device is {name}, which cannot be used: {found.detail}")
    return found.device


def _items(words: list[str]) -> list[str]:
    """A list's items, separated by spaces or commas, without repeats."""
    return list(dict.fromkeys(" ".join(words).replace(",", " ").split()))


def _is_positive(text: str) -> bool:
    return text.isdecimal() and int(text) > 0


def _positive(text: str) -> int:
    if not _is_positive(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _tokens(words: list[str]) -> list[int]:
    items = _items(words)
    if not items or not all(map(_is_positive, items)):
        raise ValueError(f"--tokens is {' '.join(words)!r}; it must list positive integers")
    return [int(item) for item in items]


def _peers(words: list[str]) -> list[str]:
    items = _items(words)
    if items == ["none"]:
        return []
    if not set(items) <= set(PEERS):
        raise ValueError(
            f"--peers is {' '.join(words)!r}; it must be none, or list some of {', '.join(PEERS)}"
        )
    return items
