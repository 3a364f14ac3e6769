"""Times every sensible plan of a range of calls on a Hopper GPU, and writes the tables that fit.cpp reads.

The method is that of `narrowgauge bench`, with one run for each plan. It takes about half a minute for each format.
"""

import argparse
import csv
import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

import narrowgauge as ng
from narrowgauge.bench.models import PRESETS, Model
from narrowgauge.bench.operands import SCHEMES, Scheme, Stock
from narrowgauge.bench.suites import dense, grouped, moe
from narrowgauge.bench.suites.request import Request
from narrowgauge.bench.timing import replay_of
from narrowgauge.bench.workload import Call, Workload

DEVICE = torch.device("cuda", 0)
SHAPE_FIELDS = ("tile_m", "tile_n", "split_k", "multicast", "promote")

WEIGHTS = [
    (4096, 7168),
    (7168, 2048),
    (24576, 1536),
    (4096, 4096),
    (6144, 4096),
    (28672, 4096),
    (4096, 14336),
]
WEIGHTS += [(576, 7168), (2112, 7168), (10944, 2048), (5120, 2048), (2048, 4096)]
FP8_SCHEMES_AND_ROWS = [
    (SCHEMES["block"], (1, 16, 32, 64, 128, 140, 256, 512, 1024, 4096)),
    (SCHEMES["row"], (64, 256, 1024)),
    (SCHEMES["tensor-fast"], (256, 4096)),
]
OTHER_ROWS = (1, 16, 32, 64, 128, 256, 1024, 2048, 4096)
LAYER_PLANS = ("pairs", "experts", "tiles")
MODELS = [PRESETS[name] for name in ("deepseek-v3", "kimi-k2", "qwen3-30b-a3b", "qwen3-235b", "glm-4.5-air")]
MODELS += [
    Model("Mixtral-8x7B", hidden=4096, intermediate=14336, experts=8, top_k=2, tp=4),
    Model("Qwen3-Next", hidden=2048, intermediate=512, experts=512, top_k=10),
    Model("MiniMax-M2", hidden=3072, intermediate=1536, experts=256, top_k=8),
    Model("Llama-4-Scout", hidden=5120, intermediate=8192, experts=16, top_k=1, tp=8),
]
# Timed in the format that they are published in.
MORE_MODELS = {
    "int4-g32": ["kimi-k2.5"],
    "mxfp4": ["gpt-oss-120b", "deepseek-v4-flash", "deepseek-v4-pro"],
    "mxfp8": ["minimax-m3"],
}


# By the name of their tables.
TABLES = {"fp8": SCHEMES["block"]}
TABLES |= {name: replace(SCHEMES["row"], format=name) for name in ("int4", "int4-g32", "mxfp4", "mxfp8")}
TABLES |= {f"{name}-bf16": replace(SCHEMES["bf16"], format=name) for name in ("int4", "mxfp4")}


def time_us(workload: Workload[Call], plan: str) -> float | None:
    """None if the plan cannot serve the calls."""
    options = replace(workload.options or ng.Options(), plan=plan)
    steps = [functools.partial(call.bind(), options=options) for call in workload.calls]
    try:
        ng.plans(steps[0].func, *steps[0].args, **steps[0].keywords)
    except ValueError:
        return None
    return round(replay_of(steps, DEVICE).times_us(1)[0], 2)


def shapes_for(rows: int, scheme: Scheme) -> Iterator[tuple[int, ...]]:
    """Leaves out tiles that are far too small or too large for the rows."""
    heights = [m for m in (16, 32, 64) if rows <= 4 * m < max(8 * rows, 65)]
    if scheme.format == "fp8":
        heights += [128, 144] if rows >= 64 else []
        widths = [64, 96, 128, 160, 192, 256]
    else:
        heights += [m for m in (96, 128, 144, 256) if 2 * rows >= m]
        widths = [128, 256]
    return itertools.product(heights, widths, range(1, 5), (1, 2), (0, 1) if scheme.fast_accumulate else (1,))


def gemm_rows(main: Scheme) -> Iterator[list[object]]:
    def rows_for(
        workload: Workload[Call], scheme: Scheme, *problem: int, rows: int
    ) -> Iterator[list[object]]:
        for shape in shapes_for(rows, scheme):
            fields = (f"{name}={value}" for name, value in zip(SHAPE_FIELDS, shape, strict=True))
            if time := time_us(workload, " ".join(["sm90-gemm", *fields])):
                yield [scheme.label, *problem, *shape, time]
        if rows >= 1024 and (time := time_us(workload, "sm90-convert")):
            yield [scheme.label, *problem, *[None] * len(SHAPE_FIELDS), time]

    for n, k in WEIGHTS if main.format in ("fp8", "int4") else WEIGHTS[::3]:
        request = Request(Stock(DEVICE))
        for scheme, sizes in FP8_SCHEMES_AND_ROWS if main.format == "fp8" else [(main, OTHER_ROWS)]:
            for m in sizes:
                yield from rows_for(dense.make_workload(request, n, k, scheme, m), scheme, 0, m, n, k, rows=m)

    request = Request(Stock(DEVICE))
    rank = grouped.rank_of(request)
    for (n, k), m in itertools.product(rank.shapes, rank.sizes):
        masked = grouped.make_workload(request, n, k, "poisson", main, m, masked=True)
        yield from rows_for(masked, main, rank.groups, m, n, k, rows=max(2 * m, 64))


def layer_rows(scheme: Scheme) -> Iterator[list[object]]:
    for model in MODELS + [PRESETS[name] for name in MORE_MODELS.get(scheme.format, [])]:
        request = Request(Stock(DEVICE))
        layer = moe.Layer(model, request.stock, scheme)
        sizes = (model.experts, model.top_k, model.hidden, layer.intermediate)
        for tokens, routing in itertools.product((1, 2, 3, 4, 6, 8, 12, 16, 24), moe.ROUTINGS):
            workload = moe.make_workload(layer, tokens, routing, request.cold_bytes)
            times = [time_us(workload, f"sm90-{name}") for name in LAYER_PLANS]
            if any(times[:-1]):
                yield [scheme.label, routing, *sizes, tokens, *times]


def write(path: Path, header: list[str], rows: Iterator[list[object]]) -> None:
    with path.open("w", buffering=1) as file:
        csv.writer(file, lineterminator="\n").writerows(itertools.chain([header], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES, metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent, help="for the tables")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    layer = ["scheme", "routing", "experts", "top_k", "hidden", "intermediate", "tokens"]
    layer += [f"{name}_us" for name in LAYER_PLANS]
    gemm = ["scheme", "masked_groups", "m", "n", "k", *SHAPE_FIELDS, "us"]
    for name in args.tables:
        write(args.folder / f"{name}_gemms.csv", gemm, gemm_rows(TABLES[name]))
        write(args.folder / f"{name}_layers.csv", layer, layer_rows(TABLES[name]))


if __name__ == "__main__":
    main()
