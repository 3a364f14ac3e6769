"""One rank's layer in expert-parallel prefill, beside its two grouped GEMMs alone."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

import narrowgauge as ng
from narrowgauge.bench.check import float_rows, layer_output, spread_rows
from narrowgauge.bench.models import Model
from narrowgauge.bench.operands import Scheme, bytes_of, first_rows
from narrowgauge.bench.suites.grouped import GroupedCall
from narrowgauge.bench.suites.moe import Layer, draw_ids
from narrowgauge.bench.suites.request import Request, require_usable
from narrowgauge.bench.workload import Bound, Call, Series, Workload, calls_in_graph, cycle

RANKS = 8

_GPU_MODELS = ("deepseek-v3",)
_GPU_TOKENS = (8192, 32768)  # over all ranks
_CPU_TOKENS = (16, 128)


@dataclass(frozen=True)
class ReceivedCall(Call):
    """ng.moe on the tokens that pick one of this rank's experts. Their other ids are -1."""

    x: torch.Tensor | ng.QTensor
    experts: ng.Experts
    weights: torch.Tensor
    ids: torch.Tensor
    counts: list[int]  # of each expert's rows

    def bind(self) -> Bound:
        return functools.partial(ng.moe, self.x, self.experts, self.weights, self.ids)

    def rows(self) -> tuple[list[int], ...]:
        return (spread_rows(len(self.ids)),)

    def expected(self) -> torch.Tensor:
        rows = self.rows()
        return layer_output(self.experts, float_rows(self.x, rows), self.weights[rows], self.ids[rows])


@dataclass(frozen=True)
class BareGemms(Call):
    """Both GEMMs, each on rows that are already sorted and quantised. The second one's result is checked."""

    up: GroupedCall
    down: GroupedCall

    def bind(self) -> Bound:
        return functools.partial(_run_both, self.up.bind(), self.down.bind())

    def rows(self) -> tuple[list[int], ...]:
        return self.down.rows()

    def expected(self) -> torch.Tensor:
        return self.down.expected()


def _run_both(up: Bound, down: Bound, options: ng.Options | None = None) -> torch.Tensor:
    up(options=options)
    out: torch.Tensor = down(options=options)
    return out


def draw_received_ids(model: Model, local: int, tokens: int, generator: torch.Generator) -> torch.Tensor:
    """What the rank with the first `local` experts receives of `tokens`: the first of them, at least."""
    ids = draw_ids(model, tokens, "uniform", generator)
    ids = (ids - ids[0, 0]) % model.experts
    ids = ids.masked_fill(ids >= local, -1)
    return ids[(ids >= 0).any(1)].int()


def make_workload(request: Request, model: Model, layer: Layer, tokens: int) -> Workload[ReceivedCall]:
    """`layer` holds the rank's part of the model's experts."""
    stock, local = request.stock, layer.model.experts
    generator = torch.Generator(stock.device).manual_seed(tokens)
    room = stock.activations((tokens, model.hidden), layer.scheme)
    copies = cycle(calls_in_graph(tokens, stock.device), local * layer.expert_bytes, request.cold_bytes)
    calls = []
    for copy in copies:
        ids = draw_received_ids(model, local, tokens, generator)
        weights = (torch.rand(ids.shape, device=stock.device, generator=generator) + 0.5) / model.top_k
        counts = ids[ids >= 0].bincount(minlength=local).tolist()
        calls.append(ReceivedCall(first_rows(room, len(ids)), layer.copy(copy), weights, ids, counts))

    token_bytes = bytes_of(room) // tokens + 2 * model.hidden + 8 * model.top_k
    weight_bytes = [layer.expert_bytes * sum(count > 0 for count in call.counts) for call in calls]
    expected_rows = math.ceil(tokens * model.top_k / model.experts)  # the hint that ng.parallel gives
    return Workload(
        calls=calls,
        bytes_moved=[
            read + token_bytes * len(call.ids) for read, call in zip(weight_bytes, calls, strict=True)
        ],
        flop=6 * model.hidden * layer.intermediate * sum(sum(call.counts) for call in calls) // len(calls),
        cycled_bytes=len(set(copies)) * min(weight_bytes),
        tolerance=layer.tolerance,
        options=ng.Options(fast_accumulate=layer.scheme.fast_accumulate, expected_rows=expected_rows),
    )


def _bare_gemms(layer: Layer, workload: Workload[ReceivedCall]) -> Workload[Call]:
    most_rows = max(sum(call.counts) for call in workload.calls)

    def gemm(counts: list[int], weights: ng.QTensor) -> GroupedCall:
        room = layer.stock.activations((most_rows, weights.shape[2]), layer.scheme)
        offsets = torch.tensor(
            [0, *itertools.accumulate(counts)], dtype=torch.int32, device=layer.stock.device
        )
        return GroupedCall(
            first_rows(room, sum(counts)), weights, counts, offsets, sum(counts) // len(counts)
        )

    return workload.with_calls(
        lambda call: BareGemms(gemm(call.counts, call.experts.gate_up), gemm(call.counts, call.experts.down))
    )


def _table(request: Request, model: Model, scheme: Scheme) -> Series:
    require_usable(scheme, "ep", model.hidden, model.intermediate)
    local = math.ceil(model.experts / RANKS)
    layer = Layer(replace(model, experts=local, top_k=1), request.stock, scheme)
    make = functools.partial(make_workload, request, model, layer)
    facts = ", ".join([model.sizes(), *layer.gating.notes])
    return Series(
        suite="ep",
        shape=f"{model.name} at EP {RANKS}: {facts}, {local} experts on this rank",
        variant=scheme.label,
        axis="tokens sent",
        sizes=request.sizes or (_GPU_TOKENS if request.on_gpu else _CPU_TOKENS),
        make=make,
        scheme=scheme,
        model=model,
        beside={"gemms": lambda tokens: _bare_gemms(layer, make(tokens))},
    )


def series(request: Request) -> Iterator[Series]:
    """Each model in each scheme. A rank holds whole experts, so no model is split along I."""
    for scheme in request.chosen_schemes("block"):
        for model in request.chosen_models(*_GPU_MODELS):
            yield _table(request, replace(model, tp=1), scheme)
