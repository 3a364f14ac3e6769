"""Calls and builders of the GEMMs: `gemm`, `linear`, `grouped_gemm`, `banded_gemm` and `masked_gemm`.

Most multiply small whole numbers. Every partial sum is then exact, in FP32 and in a tensor core, so a
result has one right value whatever the plan, and a single wrong term shows.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import narrowgauge as ng
from narrowgauge._gemm import banded_gemm
from narrowgauge.selftest import reference
from narrowgauge.selftest.calls import AnyCall, summary
from narrowgauge.selftest.checks import Checker, exact_checks, gemm_checks, unwritten_check
from narrowgauge.selftest.memory import (
    Layout,
    column_major,
    laid_out,
    padded,
    poison,
    poison_matrices,
    poison_rows,
    poison_where,
    tensors_in,
)
from narrowgauge.selftest.operands import HALVES, Data, operand, sent, sixteen_bit, unquantized, whole_groups
from narrowgauge.selftest.reference import Span

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "dense": ng.gemm,
    "linear": ng.linear,
    "grouped": ng.grouped_gemm,
    "banded": banded_gemm,
    "masked": ng.masked_gemm,
}
UNGROUPED_KINDS = ["dense", "linear"]
OUT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
BAND = 128


@dataclasses.dataclass(frozen=True, repr=False)
class Gemm(AnyCall):
    """The arguments of a GEMM, other than `out`."""

    kind: str
    a: Tensor | ng.QTensor
    b: ng.QTensor
    groups: Tensor | None = None  # the offsets, the bands' groups or the counts
    bias: Tensor | None = None
    input_scale: Tensor | None = None
    out_dtype: torch.dtype = torch.bfloat16
    exact: bool = False  # no sum needs rounding
    note: str = ""  # what the groups were made from, for messages
    weight_only: bool = False  # a is 16-bit, and is multiplied as it is
    add: Tensor | None = None  # of `linear`

    def __repr__(self) -> str:
        optional = {
            "groups": self.groups,
            "bias": self.bias,
            "input_scale": self.input_scale,
            "add": self.add,
        }
        parts = [
            f"M, N, K = {self.a.shape[-2]}, {self.b.shape[-2]}, {self.b.shape[-1]}",
            self.note,
            "weight-only" * self.weight_only,
            f"a {summary(self.a)}",
            f"b {summary(self.b)}",
            *(f"{name} {summary(value)}" for name, value in optional.items() if value is not None),
            f"out {self.out_dtype}",
            summary(self.options),
        ]
        return f"{self.function.__name__}({'; '.join(filter(None, parts))})"

    @property
    def function(self) -> Callable[..., Tensor]:
        return FUNCTIONS[self.kind]

    @property
    def args(self) -> tuple[Any, ...]:
        return (self.a, self.b) if self.groups is None else (self.a, self.b, self.groups)

    @property
    def keywords(self) -> dict[str, Any]:
        if self.kind == "linear":
            rarer = {"quantize_inputs": not self.weight_only, "add": self.add} if self._has_extras else {}
            return {"bias": self.bias, "input_scale": self.input_scale} | rarer
        return {"out_dtype": self.out_dtype} | ({} if self.kind == "banded" else {"bias": self.bias})

    @property
    def _has_extras(self) -> bool:
        return self.weight_only or self.add is not None

    @property
    def device(self) -> torch.device:
        return self.b.data.device

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.a.shape[:-1], self.b.shape[-2])

    @property
    def routing(self) -> Tensor:
        if self.groups is None:
            raise TypeError(f"a {self.kind} GEMM has no routing")
        return self.groups

    @property
    def activations(self) -> Tensor | ng.QTensor:
        return self.a

    def with_routing(self, routing: Tensor) -> "Gemm":
        return self.but(groups=routing, note="")

    def with_weights(self, change: Callable[[ng.QTensor], ng.QTensor]) -> "Gemm":
        return self.but(b=change(self.b))

    def with_activations(self, a: Tensor | ng.QTensor) -> "Gemm":
        return self.but(a=a)

    def with_layouts(self, layout: Layout, scale_layout: Layout = column_major) -> "Gemm":
        return self.but(
            a=laid_out(self.a, layout, scale_layout),
            b=laid_out(self.b, padded, scale_layout),
            groups=laid_out(self.groups, column_major),
            bias=laid_out(self.bias, column_major),
            add=laid_out(self.add, layout),
        )

    def terms(self) -> int:
        return math.prod(self.a.shape) * self.b.shape[-2]

    def tensors(self) -> list[Tensor]:
        return tensors_in(self.b, self.a, self.groups, self.bias, self.input_scale, self.add)

    def run(self, out: Tensor | None = None) -> Tensor:
        if self.kind != "linear" or self._has_extras:
            return super().run(out)
        result = ng.linear(*self.args, **self.keywords, options=self.options)
        if out is None:
            return result
        # With `out` it would be another op than most callers run. The allocator hands this memory to the next call.
        out.copy_(result)
        poison(result)
        return out

    def spans(self) -> list[Span]:
        """(group, first row, end) of each run of live rows, which are counted over all of a's leading axes."""
        rows = self.a.shape[-2]
        entries = [] if self.groups is None else self.groups.tolist()
        match self.kind:
            case "grouped":
                edges = itertools.accumulate((min(max(offset, 0), rows) for offset in entries), max)
                spans = [(group, *span) for group, span in enumerate(itertools.pairwise(edges))]
            case "banded":
                spans = [(g, BAND * i, min(BAND * (i + 1), rows)) for i, g in enumerate(entries)]
                spans = [span for span in spans if 0 <= span[0] < self.b.shape[0]]
            case "masked":
                spans = [(g, g * rows, g * rows + min(count, rows)) for g, count in enumerate(entries)]
            case _:
                spans = [(0, 0, math.prod(self.a.shape[:-1]))]
        return [(group, start, stop) for group, start, stop in spans if start < stop]

    def live_rows(self, spans: Sequence[Span] | None = None) -> Tensor:
        live = torch.zeros(self.a.shape[:-1], dtype=torch.bool)
        for _, start, stop in self.spans() if spans is None else spans:
            live.view(-1)[start:stop] = True
        return live.to(self.device, non_blocking=True)

    def with_unused_parts_poisoned(self) -> "Gemm":
        """In place: the rows of no group, and the groups that have no rows."""
        if self.groups is not None:
            spans = self.spans()
            poison_rows(self.a, ~self.live_rows(spans))
            used = {group for group, _, _ in spans}
            unused = sent([group not in used for group in range(self.b.shape[0])], torch.bool, self.device)
            poison_matrices(self.b, unused)
            if self.bias is not None and self.bias.dim() == 2:
                poison_where(self.bias, unused)
        return self

    def expected(self) -> Tensor:
        """In float64, without `add`."""
        spans = self.spans()
        return self._biased(self._gemm(*self._operands(), spans), spans)

    def checker(self) -> Checker:
        spans, (a, b) = self.spans(), self._operands()
        expected, live = self._biased(self._gemm(a, b, spans), spans), self.live_rows(spans)
        if self.add is not None:
            # A back end may round the GEMM's result before it adds.
            once, twice = (
                (sums.double() + self.add).to(self.out_dtype)
                for sums in (expected, expected.to(self.out_dtype))
            )
            return lambda out: exact_checks(out, torch.where(out == twice, twice, once), live)
        if self.exact:
            rounded = expected.to(self.out_dtype)
            return lambda out: [unwritten_check(out, live), *exact_checks(out, rounded, live)]
        magnitudes = self._gemm(a.abs(), b.abs(), spans)
        return lambda out: [unwritten_check(out, live), *gemm_checks(out, expected, magnitudes, live)]

    def _operands(self) -> tuple[Tensor, Tensor]:
        if self.weight_only and isinstance(self.a, Tensor):
            a = self.a.double()
        else:
            a = reference.activations(self.a, self.b, self.input_scale)
        b = reference.weight_values(self.b)
        return a.flatten(0, -2), b if b.dim() == 3 else b[None]

    def _gemm(self, a: Tensor, b: Tensor, spans: Sequence[Span]) -> Tensor:
        return reference.gemm(a, b, spans).view(self.out_shape)

    def _biased(self, sums: Tensor, spans: Sequence[Span]) -> Tensor:
        if self.bias is not None:
            for group, start, stop in spans:
                sums.flatten(0, -2)[start:stop] += self.bias[group] if self.bias.dim() == 2 else self.bias
        return sums


def counts_around(rows: int | Sequence[int]) -> list[int]:
    return [rows // 2 + 1, 0, rows, 1] if isinstance(rows, int) else list(rows)


def grouping(kind: str, rows: int | Sequence[int], spare: int) -> tuple[tuple[int, ...], list[int]]:
    """The leading axes of a, and the offsets, bands' groups or counts."""
    counts = counts_around(rows)
    match kind:
        case "grouped":
            return (sum(counts) + spare,), [0, *itertools.accumulate(counts)]
        case "masked":
            return (len(counts), max(counts) + spare), counts
        case _:
            # Bands. An empty group leaves a band of no group. The largest comes last, to make the last band ragged.
            order = sorted(range(len(counts)), key=counts.__getitem__)
            bands = [g if counts[g] else -1 for g in order for _ in range(math.ceil(counts[g] / BAND) or 1)]
            return (BAND * len(bands) - -max(counts) % BAND,), bands


def random_gemm(
    device: torch.device,
    kind: str,
    pair: str,
    rows: int | Sequence[int],
    n: int,
    k: int,
    *,
    data: Data = "whole",
    out_dtype: torch.dtype = torch.bfloat16,
    spare: int = 0,
) -> Gemm:
    """`rows` is M, or the groups' counts, or the largest of four counts. K is rounded up to whole groups.

    `pair` names the layouts of a and of b, and "_fast" after them sets fast_accumulate. A layout of
    "bf16" or "fp16" makes the call weight-only.
    `spare` adds rows of no group. `linear` takes a static scale where the pair has one scale for all of a.
    """
    a_layout, b_layout, *fast = pair.split("_")
    k = whole_groups(k, b_layout)
    leading: tuple[int, ...]
    b_shape: tuple[int, ...]
    a: Tensor | ng.QTensor
    if isinstance(rows, int) and kind in UNGROUPED_KINDS:
        leading, groups, note, b_shape = (rows,), None, "", (n, k)
    else:
        leading, entries = grouping(kind, rows, spare)
        groups, note = sent(entries, torch.int32, device), f"groups {entries[:24]}"
        b_shape = (len(counts_around(rows)), n, k)
    b, input_scale = operand(b_shape, device, b_layout, data, most=4), None
    if a_layout in HALVES:
        a = sixteen_bit((*leading, k), device, HALVES[a_layout], data)
        out_dtype = a.dtype if kind == "linear" else out_dtype
    elif kind == "linear":
        out_dtype = torch.bfloat16 if out_dtype == torch.float32 else out_dtype
        x, input_scale = unquantized((*leading, k), device, b, a_layout == "tensor", data)
        a = x.to(out_dtype)
    else:
        a = operand((*leading, k), device, a_layout, data, most=2)
    options = ng.Options(fast_accumulate=bool(fast))
    exact, weight_only = data in ("whole", "ones"), a_layout in HALVES
    return Gemm(kind, a, b, groups, None, input_scale, out_dtype, exact, note, weight_only, options=options)


def with_add(call: Gemm) -> Gemm:
    """For a `linear` whose sums are exact."""
    return call.but(add=(torch.randint(-99, 100, call.out_shape, device=call.device) / 4).to(call.out_dtype))


def with_bias(call: Gemm, dtype: torch.dtype = torch.float32) -> Gemm:
    """One for each group, about as large as the sums. A banded call takes none, and is returned as it is."""
    if call.kind == "banded":
        return call
    shape = call.b.shape[:-1]
    bias = torch.randint(-99, 100, shape, device=call.device) / 4
    if not call.exact:
        bias = torch.randn(shape, device=call.device) * call.expected().std(correction=0)
    return call.but(bias=bias.to(dtype))
