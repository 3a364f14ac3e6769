"""Dense GEMMs: ng.gemm, ng.linear on bf16 rows, small GEMMs timed apart, and the sweep over plans."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import narrowgauge as ng
from narrowgauge.bench.check import TOLERANCE, float_rows, spread_rows
from narrowgauge.bench.operands import NORMAL_AMAX, Scheme, bytes_of
from narrowgauge.bench.suites.request import Request, other_schemes, require_usable
from narrowgauge.bench.workload import Bound, Call, MakeWorkload, Series, Workload, calls_in_graph, cycle

GEMM_TOLERANCE = 0.01  # rounding the output to bf16 costs 0.002, and so may fast accumulation


@dataclass(frozen=True)
class _Defaults:
    shapes: tuple[tuple[int, int], ...]
    sizes: tuple[int, ...]


_ROWS = (1, 16, 64, 256, 1024, 4096)
_DEEPSEEK = ((4096, 7168), (7168, 2048), (24576, 1536))
_LLAMA_8B = ((6144, 4096), (28672, 4096), (4096, 14336))
_ON_GPU = {
    "dense": _Defaults((*_DEEPSEEK, *_LLAMA_8B), _ROWS),
    "linear": _Defaults(((4096, 4096), *_LLAMA_8B), _ROWS),
    # The attention projections of Qwen3-30B-A3B and of DeepSeek-V3 at TP 8, in decode.
    "small": _Defaults(((5120, 2048), (2048, 4096), (2112, 7168), (7168, 2048)), (1, 32)),
    # Widths that fill no tile evenly, and rows on both sides of the tiles' edges.
    "plans": _Defaults(
        ((576, 7168), (2112, 7168), (10944, 2048)),
        (1, 8, 16, 17, 32, 33, 64, 65, 96, 128, 129, 192, 256, 257, 384, 512),
    ),
}
_ON_CPU = _Defaults(((384, 512),), (1, 16, 64))


@dataclass(frozen=True)
class DenseCall(Call):
    """ng.gemm, or ng.linear of bf16 rows."""

    a: torch.Tensor | ng.QTensor
    b: ng.QTensor
    input_scale: torch.Tensor | None
    scheme: Scheme
    linear: bool

    def bind(self) -> Bound:
        if not self.linear:
            return functools.partial(ng.gemm, self.a, self.b)
        assert isinstance(self.a, torch.Tensor)
        if self.scheme.weight_only:
            return functools.partial(ng.linear, self.a, self.b, quantize_inputs=False)
        return functools.partial(ng.linear, self.a, self.b, input_scale=self.input_scale)

    def rows(self) -> tuple[list[int], ...]:
        return (spread_rows(self.a.shape[0]),)

    def expected(self) -> torch.Tensor:
        return float_rows(self.a, self.rows()) @ self.b.dequantize().T


def make_workload(
    request: Request, n: int, k: int, scheme: Scheme, m: int, *, from_bf16: bool = False, apart: bool = False
) -> Workload[DenseCall]:
    """The same rows against one copy of the weights after another."""
    stock = request.stock
    a = stock.normal((m, k)) if from_bf16 else stock.activations((m, k), scheme)
    input_scale = scheme.input_scale(NORMAL_AMAX, stock.device) if from_bf16 else None
    weight_bytes = bytes_of(stock.weights((n, k), scheme, 0))
    copies = cycle(calls_in_graph(m, stock.device), weight_bytes, request.cold_bytes)
    return Workload(
        calls=[
            DenseCall(a, stock.weights((n, k), scheme, copy), input_scale, scheme, from_bf16)
            for copy in copies
        ],
        bytes_moved=[bytes_of(a) + weight_bytes + 2 * m * n] * len(copies),
        flop=2 * m * n * k,
        cycled_bytes=len(set(copies)) * weight_bytes,
        tolerance=TOLERANCE if from_bf16 and not scheme.weight_only else GEMM_TOLERANCE,
        options=ng.Options(fast_accumulate=scheme.fast_accumulate),
        apart=apart,
    )


def _series(suite: str, request: Request, *schemes: str) -> Iterator[Series]:
    defaults = _ON_GPU[suite] if request.on_gpu else _ON_CPU
    from_bf16, apart = suite == "linear", suite == "small"
    for scheme in request.chosen_schemes(*schemes):
        for n, k in request.shapes or defaults.shapes:
            require_usable(scheme, suite, k, quantizes=from_bf16)
            make = functools.partial(make_workload, request, n, k)
            beside: dict[str, MakeWorkload] = {}
            if from_bf16:
                beside["gemm"] = functools.partial(make, scheme)
            elif apart:
                beside["back to back"] = functools.partial(make, scheme)
                beside["linear"] = functools.partial(make, scheme, from_bf16=True, apart=True)
            elif suite == "dense":
                beside = {
                    name: functools.partial(make, other) for name, other in other_schemes(scheme).items()
                }
            yield Series(
                suite=suite,
                shape=f"N = {n}, K = {k}",
                variant=f"{scheme.label}, apart" if apart else scheme.label,
                axis="M",
                sizes=request.sizes or defaults.sizes,
                make=functools.partial(make, scheme, from_bf16=from_bf16, apart=apart),
                scheme=scheme,
                beside=beside,
            )


def gemm_series(request: Request) -> Iterator[Series]:
    """Layers of DeepSeek-V3 and Llama-3.1-8B."""
    return _series("dense", request, "block", "row", "tensor", "tensor-fast")


def linear_series(request: Request) -> Iterator[Series]:
    """Llama-3.1-8B's layers, beside the GEMM alone."""
    return _series("linear", request, "block", "row", "tensor")


def small_series(request: Request) -> Iterator[Series]:
    """Calls so short that it matters whether one overlaps the next."""
    return _series("small", request, "block")


def plan_series(request: Request) -> Iterator[Series]:
    """Awkward shapes, on which the runner times every plan."""
    return _series("plans", request, "block")
