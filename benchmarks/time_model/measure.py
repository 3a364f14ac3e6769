"""Times every sensible plan of a range of calls on a Hopper GPU, and writes the tables that fit.cpp reads.

The method is that of `narrowgauge bench`, with one run for each plan. It takes about two minutes.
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
from narrowgauge.bench.operands import SCHEMES, Stock
from narrowgauge.bench.suites import dense, grouped, moe
from narrowgauge.bench.suites.request import Request
from narrowgauge.bench.timing import replay_of
from narrowgauge.bench.workload import Call, Workload

DEVICE = torch.device("cuda", 0)
SHAPE_FIELDS = ("tile_m", "tile_n", "split_k", "multicast", "promote")

WEIGHTS = [(4096, 7168), (7168, 2048), (24576, 1536), (4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336)]
WEIGHTS += [(576, 7168), (2112, 7168), (10944, 2048), (5120, 2048), (2048, 4096)]
SCHEMES_AND_ROWS = [
    (SCHEMES["block"], (1, 16, 32, 64, 128, 140, 256, 512, 1024, 4096)),
    (SCHEMES["row"], (64, 256, 1024)),
    (SCHEMES["tensor-fast"], (256, 4096)),
    (replace(SCHEMES["row"], int4=True), (1, 16, 32, 64, 128, 256, 1024)),
]
MODELS = [PRESETS[name] for name in ("deepseek-v3", "kimi-k2", "qwen3-30b-a3b", "qwen3-235b", "glm-4.5-air")]
MODELS += [
    Model("Mixtral-8x7B", hidden=4096, intermediate=14336, experts=8, top_k=2, tp=4),
    Model("Qwen3-Next", hidden=2048, intermediate=512, experts=512, top_k=10),
    Model("MiniMax-M2", hidden=3072, intermediate=1536, experts=256, top_k=8),
    Model("Llama-4-Scout", hidden=5120, intermediate=8192, experts=16, top_k=1, tp=8),
]


def time_us(workload: Workload[Call], plan: str) -> float | None:
    """None if the plan cannot serve the calls."""
    options = replace(workload.options or ng.Options(), plan=plan)
    steps = [functools.partial(call.bind(), options=options) for call in workload.calls]
    try:
        ng.plans(steps[0].func, *steps[0].args, **steps[0].keywords)
    except ValueError:
        return None
    return round(replay_of(steps, DEVICE).times_us(1)[0], 2)


def shapes_for(rows: int, fast_accumulate: bool) -> Iterator[tuple[int, ...]]:
    """Leaves out tiles that are far too small or too large for the rows."""
    heights = [m for m in (16, 32, 64) if rows <= 4 * m < max(8 * rows, 65)] + ([128, 144] if rows >= 64 else [])
    promotes = (0, 1) if fast_accumulate else (1,)
    return itertools.product(heights, (64, 96, 128, 160, 192, 256), range(1, 5), (1, 2), promotes)


def gemm_rows() -> Iterator[list[object]]:
    def rows_for(workload: Workload[Call], *problem: object, rows: int, fast: bool) -> Iterator[list[object]]:
        for shape in shapes_for(rows, fast):
            fields = (f"{name}={value}" for name, value in zip(SHAPE_FIELDS, shape, strict=True))
            if time := time_us(workload, " ".join(["sm90-gemm", *fields])):
                yield [*problem, *shape, time]

    for n, k in WEIGHTS:
        request = Request(Stock(DEVICE))
        for scheme, sizes in SCHEMES_AND_ROWS:
            for m in sizes:
                workload = dense.make_workload(request, n, k, scheme, m)
                yield from rows_for(workload, scheme.label, 0, m, n, k, rows=m, fast=scheme.fast_accumulate)

    request = Request(Stock(DEVICE))
    rank = grouped.rank_of(request)
    schemes = (SCHEMES_AND_ROWS[0][0], SCHEMES_AND_ROWS[-1][0])
    for (n, k), scheme, m in itertools.product(rank.shapes, schemes, rank.sizes):
        masked = grouped.make_workload(request, n, k, "poisson", scheme, m, masked=True)
        yield from rows_for(masked, scheme.label, rank.groups, m, n, k, rows=max(2 * m, 64), fast=False)


def layer_rows() -> Iterator[list[object]]:
    for model, int4 in itertools.product(MODELS, (False, True)):
        request = Request(Stock(DEVICE))
        scheme = replace(SCHEMES["row"], int4=True) if int4 else SCHEMES["block"]
        layer = moe.Layer(model, request.stock, scheme)
        sizes = (model.experts, model.top_k, model.hidden, model.rank_intermediate)
        for tokens, routing in itertools.product((1, 2, 3, 4, 6, 8, 12, 16), moe.ROUTINGS):
            workload = moe.make_workload(layer, tokens, routing, request.cold_bytes)
            if pairs := time_us(workload, "sm90-pairs"):
                yield [scheme.label, routing, *sizes, tokens, pairs, time_us(workload, "sm90-tiles")]


def write(path: Path, header: list[str], rows: Iterator[list[object]]) -> None:
    with path.open("w", buffering=1) as file:
        csv.writer(file, lineterminator="\n").writerows(itertools.chain([header], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent)
    folder = parser.parse_args().folder
    layer = ["scheme", "routing", "experts", "top_k", "hidden", "intermediate", "tokens"]
    write(folder / "layers.csv", [*layer, "pairs_us", "tiles_us"], layer_rows())
    write(folder / "gemms.csv", ["scheme", "masked_groups", "m", "n", "k", *SHAPE_FIELDS, "us"], gemm_rows())


if __name__ == "__main__":
    main()
