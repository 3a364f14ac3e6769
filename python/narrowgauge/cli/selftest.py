"""Stress the library on this machine, and check every result against float64."""

import argparse
import contextlib
import math
import os
import time

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import narrowgauge as ng
from narrowgauge.cli.devices import choose_device, probe
from narrowgauge.cli.numbers import positive
from narrowgauge.selftest.parts import PARTS
from narrowgauge.selftest.workers import Task, Workers

_FAILED = 1
_MOST_FAILURES = 10  # in one part
_MOST_FATAL_FAILURES = 3  # each costs a new process, and a hang its whole time limit
_MOST_WORKERS = 6  # they take turns on the GPU
_TRIALS_PER_WORKER = 500  # fewer would not pay for its start
_GPU_BYTES_PER_WORKER = 6 << 30
_SECONDS_BETWEEN_LINES = 10  # of progress, where there is no terminal for a bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("--full", action="store_true", help="10,000 cases and 100,000 replays, instead of a sample")
    option("--device", help="cpu, cuda or cuda:N (default: the one that `narrowgauge info` names)")
    option("--part", nargs="+", action="extend", help=f"some of: {', '.join(PARTS)} (default: all)")
    option("--count", type=positive, metavar="N", help="trials in each part (default: the part's)")
    option("--first", type=_natural, default=0, metavar="N", help="the first trial's number (default: 0)")
    option("--seed", type=_natural, default=0, metavar="N", help="another gives other trials (default: 0)")
    option(
        "--workers",
        type=_natural,
        metavar="N",
        help=f"processes for the cases; 0 runs every part but `waiting` in this one (default: up to {_MOST_WORKERS})",
    )
    option(
        "--timeout",
        type=positive,
        default=30,
        metavar="SECONDS",
        help="after which a trial counts as hung (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    """Returns 1 if a trial fails."""
    names = [name for given in args.part or PARTS for name in given.split(",")]
    if unknown := [name for name in names if name not in PARTS]:
        raise ValueError(f"--part is {unknown[0]!r}; it must be one of {', '.join(PARTS)}")
    device, start = choose_device(args.device), time.monotonic()
    print(f"narrowgauge {ng.__version__} on {device} ({probe(device).detail}), seed {args.seed}", flush=True)
    with contextlib.closing(Workers(args.timeout)) as workers:
        failed = [name for name in PARTS if name in names and not _run_part(name, device, workers, args)]
    verdict = f"FAILED: {', '.join(failed)}" if failed else "No faults found"
    print(f"{verdict} ({time.monotonic() - start:.1f} s)")
    return _FAILED if failed else 0


def _natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def _run_part(name: str, device: torch.device, workers: Workers, args: argparse.Namespace) -> bool:
    """Prints its failures as they come, and then its line. Returns whether it had none."""
    part, on_cpu = PARTS[name], device.type == "cpu"
    if part.needs_gpu and on_cpu:
        print(f"{name:<9}skipped: it needs a GPU", flush=True)
        return True
    count = args.count or (part.full if args.full else part.quick)
    tasks = (Task(device, args.seed, name, number) for number in range(args.first, args.first + count))
    processes = _default_workers(device, count) if args.workers is None else args.workers
    if part.environment:
        workers, processes = Workers(args.timeout, part.environment), 1
    outcomes = workers.run(tasks, processes if part.shares_gpu else min(processes, 1))

    notes = [part.on_cpu] if on_cpu and part.on_cpu else []
    done = runs = failures = fatal = 0
    start = shown = time.monotonic()
    console = Console()
    columns = TextColumn(name), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    own_workers = contextlib.closing(workers) if part.environment else contextlib.nullcontext()
    with progress, own_workers, contextlib.closing(outcomes):
        bar = progress.add_task(name, total=count)
        for outcome in outcomes:
            progress.advance(bar)
            done, runs = done + 1, runs + outcome.runs
            notes += outcome.notes
            if outcome.fault:
                failures, fatal = failures + 1, fatal + outcome.fatal
                console.out(_failure(outcome.task, outcome.fault), highlight=False)
            if done < count and (failures == _MOST_FAILURES or fatal == _MOST_FATAL_FAILURES):
                notes.append(f"stopped after {done:,} of {count:,} trials")
                break
            if not console.is_terminal and time.monotonic() > shown + _SECONDS_BETWEEN_LINES:
                shown = time.monotonic()
                print(f"{name:<9}{done:,} of {count:,}", flush=True)

    verdict = f"{failures} FAILED" if failures else "passed" if runs else "skipped"
    tally = f"{done:,} trial{'s' * (done != 1)}, {runs:,} {part.runs.removesuffix('s' * (runs == 1))}"
    lines = [f"{name:<9}{verdict:<11}{tally:<32}{time.monotonic() - start:6.1f} s", *notes]
    print(f"\n{'':<9}".join(lines), flush=True)
    return not failures


def _default_workers(device: torch.device, trials: int) -> int:
    if device.type == "cpu":  # its back end uses every core
        return 1
    room = torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_PER_WORKER
    cores = len(os.sched_getaffinity(0)) - 1
    return max(min(_MOST_WORKERS, math.ceil(trials / _TRIALS_PER_WORKER), int(room), cores), 1)


def _failure(task: Task, fault: str) -> str:
    return (
        f"\n{task.part}: trial {task.number} of seed {task.seed} failed\n  {fault}\n  To repeat it: narrowgauge "
        f"selftest --device {task.device} --seed {task.seed} --part {task.part} --first {task.number} --count 1\n"
    )
