"""The quantiser and the gated activation, whose roofline is the speed of a copy."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

import narrowgauge as ng
from narrowgauge.bench.check import spread_live_rows, spread_rows, swiglu
from narrowgauge.bench.operands import E4M3_MAX, GROUP_FORMATS, NORMAL_AMAX
from narrowgauge.bench.suites.grouped import rank_of
from narrowgauge.bench.suites.request import Request
from narrowgauge.bench.workload import (
    Bound,
    Call,
    MakeWorkload,
    Output,
    Series,
    Workload,
    calls_in_graph,
    cycle,
)

_GPU_ROWS = (16, 128, 4096, 16384)
_CPU_ROWS = (16, 128)
_GPU_COLUMNS = (7168,)
_CPU_COLUMNS = (512,)
_MASKED_COPIES = 4  # each is mostly dead rows


@dataclass(frozen=True)
class _Format:
    value_bytes: float
    tolerance: float


_BF16 = _Format(2, 0.01)
_E4M3 = _Format(1, 0.05)  # its rounding costs 0.03
_FOUR_BITS = _Format(0.5, 0.2)  # and this one's 0.12


@dataclass(frozen=True)
class _Conversion:
    function: Callable[..., Output]  # of the input
    result: _Format
    scale_bytes: float = 0.0  # for each value, where they add up to something
    gated: bool = False
    masked: bool = False
    group: int = 1  # which divides the columns


@dataclass(frozen=True)
class ConversionCall(Call):
    """A result that must stand for its input, or for the input's SwiGLU."""

    step: Bound
    x: torch.Tensor
    gated: bool
    counts: list[int] | None

    def bind(self) -> Bound:
        return self.step

    def rows(self) -> tuple[list[int], ...]:
        return (spread_rows(len(self.x)),) if self.counts is None else spread_live_rows(self.counts)

    def expected(self) -> torch.Tensor:
        x = self.x[self.rows()].float()
        return swiglu(x) if self.gated else x


def _make_workload(
    request: Request, conversion: _Conversion, columns: int, rows: int
) -> Workload[ConversionCall]:
    stock, rank = request.stock, rank_of(request)
    width = 2 * columns if conversion.gated else columns
    shape: tuple[int, ...] = (rows, width)
    function, counts = conversion.function, None
    calls = most_copies = calls_in_graph(rows, stock.device)
    if conversion.masked:
        counts = [(rows + group) // rank.groups for group in range(rank.groups)]
        shape = (rank.groups, max(rank.capacity, *counts), width)
        function = functools.partial(function, counts=torch.tensor(counts, device=stock.device).int())
        most_copies = _MASKED_COPIES
    # Small inputs stay in L2, as they would after the kernel that wrote them.
    read = 2 * rows * width
    copies = cycle(calls, read, min(request.cold_bytes, most_copies * read))
    inputs = [stock.normal(shape, copy) for copy in copies]
    written = rows * columns * (conversion.result.value_bytes + conversion.scale_bytes)
    return Workload(
        calls=[ConversionCall(functools.partial(function, x), x, conversion.gated, counts) for x in inputs],
        bytes_moved=[read + int(written)] * len(inputs),
        flop=0,
        cycled_bytes=0,
        tolerance=conversion.result.tolerance,
        options=None,
    )


def _series(suite: str, request: Request, conversions: dict[str, _Conversion]) -> Iterator[Series]:
    widths = request.columns or (_GPU_COLUMNS if request.on_gpu else _CPU_COLUMNS)
    for columns, (name, conversion) in itertools.product(widths, conversions.items()):
        if columns % conversion.group:
            raise ValueError(f"--columns is {columns}; {name} needs a multiple of {conversion.group}")
        make: MakeWorkload = functools.partial(_make_workload, request, conversion, columns)
        sizes = request.sizes or (_GPU_ROWS if request.on_gpu else _CPU_ROWS)
        yield Series(suite, f"{columns} columns from bf16", name, "rows", sizes, make)


def _to_e4m3(function: Callable[..., Output], *, gated: bool) -> dict[str, _Conversion]:
    layouts = {"group": ng.PER_GROUP, "row": ng.PER_ROW, "block": ng.PER_BLOCK, "tensor": ng.PER_TENSOR}
    return {
        f"fp8 {name}": _Conversion(
            functools.partial(function, block=block), _E4M3, 4 / block[1] if name == "group" else 0, gated
        )
        for name, block in layouts.items()
    }


def quantize_series(request: Request) -> Iterator[Series]:
    """Dynamic scales in the four named layouts, a static scale, and groups among rows that are mostly dead."""
    conversions = {}
    if "fp8" in request.formats:
        conversions = _to_e4m3(ng.quantize, gated=False)
        scale = torch.tensor(NORMAL_AMAX / E4M3_MAX, device=request.stock.device)
        static = functools.partial(ng.quantize, block=ng.PER_TENSOR, scale=scale)
        group = conversions["fp8 group"]
        conversions["fp8 static"] = _Conversion(static, _E4M3)
        conversions["fp8 group, masked"] = _Conversion(group.function, _E4M3, group.scale_bytes, masked=True)
    for name, format in GROUP_FORMATS.items():
        if name not in request.formats or format.global_scale:
            continue
        if format.elements == "int4":
            function = functools.partial(ng.quantize_int4, group=format.group)
            conversions[name] = _Conversion(function, _FOUR_BITS, 4 / format.group, group=format.group)
        elif format.elements == "e2m1":
            conversions[name] = _Conversion(
                ng.quantize_mxfp4, _FOUR_BITS, 1 / format.group, group=format.group
            )
    if not conversions:
        formats = " or ".join(request.formats)
        raise ValueError(
            f"--format is {formats}, which has no quantiser; --suite quantize needs another format"
        )
    return _series("quantize", request, conversions)


def activation_series(request: Request) -> Iterator[Series]:
    """SwiGLU to bf16, and to e4m3 in the four named layouts."""
    conversions = {"bf16": _Conversion(ng.act_and_mul, _BF16, gated=True)}
    return _series("act_and_mul", request, conversions | _to_e4m3(ng.act_and_mul, gated=True))
