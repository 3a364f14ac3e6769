"""Masked and grouped GEMMs, on the experts that one expert-parallel rank holds."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import narrowgauge as ng
from narrowgauge.bench.check import dequantize_expert, float_rows, spread_live_rows
from narrowgauge.bench.operands import Scheme, bytes_of, first_rows
from narrowgauge.bench.suites.dense import GEMM_TOLERANCE
from narrowgauge.bench.suites.request import Request, other_schemes, require_usable
from narrowgauge.bench.workload import Bound, Call, Series, Workload, cycle

COUNTS = ("poisson", "exact")

_CALLS = 4


@dataclass(frozen=True)
class Rank:
    """The groups of one rank, and the shapes that are timed by default."""

    groups: int
    capacity: int  # rows; more where a workload needs them
    shapes: tuple[tuple[int, int], ...]
    sizes: tuple[int, ...]


def rank_of(request: Request) -> Rank:
    """On a GPU, one of DeepSeek-V3's eight."""
    if request.on_gpu:
        return Rank(32, 1024, ((4096, 7168), (7168, 2048)), (4, 16, 64, 128, 512))
    return Rank(4, 32, ((128, 256),), (2, 16))


@dataclass(frozen=True)
class GroupedCall(Call):
    """ng.masked_gemm where `a` has three axes, and ng.grouped_gemm where its rows are packed."""

    a: torch.Tensor | ng.QTensor
    b: ng.QTensor
    counts: list[int]
    bounds: torch.Tensor  # on the device: the counts, or the offsets of packed rows
    expected_rows: int

    @property
    def masked(self) -> bool:
        """Whether each group has its own matrix of rows."""
        return len(self.a.shape) == 3

    def bind(self) -> Bound:
        if self.masked:
            return functools.partial(ng.masked_gemm, self.a, self.b, self.bounds)
        return functools.partial(ng.grouped_gemm, self.a, self.b, self.bounds)

    def rows(self) -> tuple[list[int], ...]:
        groups, rows = spread_live_rows(self.counts)
        if self.masked:
            return groups, rows
        return ([sum(self.counts[:group]) + row for group, row in zip(groups, rows, strict=True)],)

    def expected(self) -> torch.Tensor:
        pairs = zip(spread_live_rows(self.counts)[0], float_rows(self.a, self.rows()), strict=True)
        return torch.stack([dequantize_expert(self.b, group) @ row for group, row in pairs])


def draw_counts(groups: int, rows: int, kind: str, generator: torch.Generator) -> list[int]:
    """`rows` in each group, exactly or on average. Some group always has a row."""
    if kind == "exact":
        return [rows] * groups
    counts: list[int] = torch.poisson(torch.full((groups,), float(rows)), generator).long().tolist()
    return counts if any(counts) else draw_counts(groups, rows, kind, generator)


def make_workload(
    request: Request, n: int, k: int, kind: str, scheme: Scheme, rows: int, *, masked: bool
) -> Workload[GroupedCall]:
    """Each call has its own counts, which are the same in both layouts and in every scheme."""
    stock, rank = request.stock, rank_of(request)
    shape = (rank.groups, n, k)
    group_bytes = bytes_of(stock.weights(shape, scheme, 0)) // rank.groups
    copies = cycle(_CALLS, group_bytes * rank.groups, request.cold_bytes)
    generator = torch.Generator().manual_seed(rows)
    drawn = [draw_counts(rank.groups, rows, kind, generator) for _ in copies]
    capacity = rank.capacity * -(-max(map(max, drawn)) // rank.capacity)
    room = stock.activations((rank.groups, capacity, k) if masked else (rank.groups * capacity, k), scheme)

    def call(copy: int, counts: list[int]) -> GroupedCall:
        a = room if masked else first_rows(room, sum(counts))
        bounds = counts if masked else [0, *itertools.accumulate(counts)]
        on_device = torch.tensor(bounds, dtype=torch.int32, device=stock.device)
        return GroupedCall(a, stock.weights(shape, scheme, copy), counts, on_device, rows)

    row_bytes = bytes_of(room) // (rank.groups * capacity) + 2 * n
    weight_bytes = [group_bytes * sum(count > 0 for count in counts) for counts in drawn]
    return Workload(
        calls=[call(copy, counts) for copy, counts in zip(copies, drawn, strict=True)],
        bytes_moved=[
            read + row_bytes * sum(counts) for read, counts in zip(weight_bytes, drawn, strict=True)
        ],
        flop=2 * n * k * sum(map(sum, drawn)) // len(drawn),
        cycled_bytes=len(set(copies)) * min(weight_bytes),
        tolerance=GEMM_TOLERANCE,
        options=ng.Options(fast_accumulate=scheme.fast_accumulate, expected_rows=rows if masked else None),
    )


def _series(suite: str, request: Request) -> Iterator[Series]:
    rank = rank_of(request)
    masked = suite == "masked"
    for scheme in request.chosen_schemes("block"):
        kinds = request.counts or (["poisson"] if scheme.format == "fp8" else COUNTS)
        for kind, (n, k) in itertools.product(kinds, request.shapes or rank.shapes):
            require_usable(scheme, suite, k)
            make = functools.partial(make_workload, request, n, k, kind)
            others = other_schemes(scheme) if masked else {"masked": scheme}
            yield Series(
                suite=suite,
                shape=f"{rank.groups} groups, N = {n}, K = {k}",
                variant=f"{scheme.label}, {kind} counts",
                axis="rows each",
                sizes=request.sizes or rank.sizes,
                make=functools.partial(make, scheme, masked=masked),
                scheme=scheme,
                beside={name: functools.partial(make, other, masked=True) for name, other in others.items()},
            )


def masked_series(request: Request) -> Iterator[Series]:
    """The other formats and bf16 rows are beside FP8."""
    return _series("masked", request)


def grouped_series(request: Request) -> Iterator[Series]:
    """Beside the masked GEMM with the same counts."""
    return _series("grouped", request)
