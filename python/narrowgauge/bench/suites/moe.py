"""The MoE layer, with routings laid out so that no timed call finds its weights in the cache."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import narrowgauge as ng
from narrowgauge.bench.check import TOLERANCE, expert_output, spread_rows
from narrowgauge.bench.models import Model, gating_of
from narrowgauge.bench.operands import NORMAL_AMAX, SCHEMES, Scheme, Stock, bytes_of
from narrowgauge.bench.suites.request import Request, require_usable
from narrowgauge.bench.workload import MAX_CALLS, Bound, Call, Series, Workload, calls_in_graph

ROUTINGS = ("uniform", "skewed")

_GPU_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
_CPU_TOKENS = (1, 4, 16, 64)


class Layer:
    """A model's random weights. Copies are made when a workload first needs them."""

    def __init__(self, model: Model, stock: Stock, scheme: Scheme = SCHEMES["block"]) -> None:
        self.model = model
        self.stock = stock
        self.scheme = scheme
        self.intermediate = model.rank_intermediate(scheme.group)
        self.gating = gating_of(model, scheme.format)

    def copy(self, index: int) -> ng.Experts:
        """One of any number of sets of experts, each in its own memory."""
        experts, hidden, intermediate = self.model.experts, self.model.hidden, self.intermediate
        scale = functools.partial(self.scheme.input_scale, device=self.stock.device)
        up_bias, down_bias = (
            self.stock.bias((experts, rows), index) if self.gating.biases else None
            for rows in (2 * intermediate, hidden)
        )
        return ng.Experts(
            self.stock.weights((experts, 2 * intermediate, hidden), self.scheme, index),
            self.stock.weights((experts, hidden, intermediate), self.scheme, index),
            input_scales=(scale(NORMAL_AMAX), scale(NORMAL_AMAX**2)),
            biases=(up_bias, down_bias),
            activation=self.gating.activation,
            limit=self.gating.limit,
            interleaved=self.gating.interleaved,
        )

    @functools.cached_property
    def expert_bytes(self) -> int:
        """One expert's weights, scales and biases."""
        experts = self.copy(0)
        tensors = (experts.gate_up, experts.down, *experts.biases)
        return sum(bytes_of(tensor) for tensor in tensors if tensor is not None) // self.model.experts


@dataclass(frozen=True)
class MoeCall(Call):
    """ng.moe, checked against a layer whose activations are never quantised."""

    x: torch.Tensor
    experts: ng.Experts
    weights: torch.Tensor
    ids: torch.Tensor

    def bind(self) -> Bound:
        return functools.partial(ng.moe, self.x, self.experts, self.weights, self.ids)

    def rows(self) -> tuple[list[int], ...]:
        return (spread_rows(len(self.x)),)

    def expected(self) -> torch.Tensor:
        rows = self.rows()
        x, weights, ids = self.x[rows].float(), self.weights[rows], self.ids[rows]
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            weight = (weights * (ids == expert)).sum(1, keepdim=True)
            out += weight * expert_output(self.experts, expert, x)
        return out


def draw_ids(model: Model, tokens: int, routing: str, generator: torch.Generator) -> torch.Tensor:
    """Uniform top-k without repeats. If skewed, every other token goes to the first token's experts."""
    scores = torch.rand(tokens, model.experts, device=generator.device, generator=generator)
    ids = scores.topk(model.top_k).indices
    if routing == "skewed":
        ids[2::2] = ids[0]
    return ids


def make_workload(layer: Layer, tokens: int, routing: str, cold_bytes: int) -> Workload[MoeCall]:
    """Calls that read at least `cold_bytes` of weights before they return to any expert."""
    model, device = layer.model, layer.stock.device
    generator = torch.Generator(device).manual_seed(tokens)
    routings: list[torch.Tensor] = []
    hits: list[int] = []
    count = calls_in_graph(tokens, device)
    period = 1  # a power of two, so that it divides the count and the cycle runs on into the next replay
    while len(routings) < max(count, period):
        routings.append(draw_ids(model, tokens, routing, generator))
        hits.append(routings[-1].unique().numel())
        while period * min(hits) * layer.expert_bytes < cold_bytes and period < MAX_CALLS:
            period *= 2

    # The calls of one period take different experts of a copy while there is room, and then another copy.
    width = max(hits)
    calls_per_copy = min(model.experts // width, period)
    shuffled = torch.randperm(model.experts, device=device, generator=generator)
    calls = []
    for index, drawn in enumerate(routings):
        copy, place = divmod(index % period, calls_per_copy)
        ids = drawn if calls_per_copy == 1 else shuffled[place * width + drawn.unique(return_inverse=True)[1]]
        x = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device=device, generator=generator)
        weights = torch.rand(tokens, model.top_k, device=device, generator=generator) + 0.5
        calls.append(MoeCall(x, layer.copy(copy), weights / weights.sum(1, keepdim=True), ids.int()))

    token_bytes = 2 * calls[0].x.nbytes + calls[0].weights.nbytes + calls[0].ids.nbytes
    return Workload(
        calls=calls,
        bytes_moved=[hit * layer.expert_bytes + token_bytes for hit in hits],
        flop=6 * tokens * model.top_k * model.hidden * layer.intermediate,
        cycled_bytes=period * min(hits) * layer.expert_bytes,
        tolerance=TOLERANCE,
        options=ng.Options(fast_accumulate=layer.scheme.fast_accumulate),
    )


def series(request: Request) -> Iterator[Series]:
    """Each model in each scheme; the other formats beside block-scaled FP8."""

    def maker(model: Model, scheme: Scheme) -> functools.partial[Workload[MoeCall]]:
        layer = Layer(model, request.stock, scheme)
        return functools.partial(make_workload, layer, routing=request.routing, cold_bytes=request.cold_bytes)

    for scheme in request.chosen_schemes("block"):
        for model in request.models:
            require_usable(scheme, "moe", model.hidden, model.rank_intermediate(scheme.group), quantizes=True)
            facts = [model.sizes(scheme.group), *gating_of(model, scheme.format).notes]
            yield Series(
                suite="moe",
                shape=f"{model.title}: {', '.join(facts)}, {request.routing} routing",
                variant=scheme.label,
                axis="tokens",
                sizes=request.sizes or (_GPU_TOKENS if request.on_gpu else _CPU_TOKENS),
                make=maker(model, scheme),
                scheme=scheme,
                model=model,
                beside={} if scheme.format == "fp8" else {"fp8": maker(model, SCHEMES["block"])},
            )
