"""The MoE layer, with routings laid out so that no timed call finds its weights in the cache."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

import narrowgauge as ng
from narrowgauge.bench.check import TOLERANCE, WEIGHT_ONLY_TOLERANCE, layer_output, spread_rows
from narrowgauge.bench.models import Model, gating_of
from narrowgauge.bench.operands import NORMAL_AMAX, SCHEMES, Scheme, Stock, bytes_of
from narrowgauge.bench.suites.request import Request, other_schemes, require_usable
from narrowgauge.bench.workload import MAX_CALLS, Bound, Call, Series, Workload, calls_in_graph

ROUTINGS = ("uniform", "skewed")

_GPU_MODELS = ("deepseek-v3", "qwen3-30b-a3b")
_GPU_TOKENS = (1, 4, 16, 64, 256, 1024, 4096, 16384)
_CPU_TOKENS = (1, 4, 16, 64)

_Drawn = TypeVar("_Drawn")


class Layer:
    """A model's random weights. Copies are made when a workload first needs them."""

    def __init__(self, model: Model, stock: Stock, scheme: Scheme = SCHEMES["block"]) -> None:
        self.model = model
        self.stock = stock
        self.scheme = scheme
        self.intermediate = model.rank_intermediate(scheme.group)
        self.gating = gating_of(model, scheme.format)
        self.tolerance = WEIGHT_ONLY_TOLERANCE if scheme.weight_only else TOLERANCE

    @property
    def description(self) -> str:
        """The model, and the sizes and settings that are timed."""
        return f"{self.model.title}: {', '.join([self.model.sizes(self.scheme.group), *self.gating.notes])}"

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
            quantize_inputs=not self.scheme.weight_only,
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
        return layer_output(self.experts, self.x[rows].float(), self.weights[rows], self.ids[rows])


def draw_ids(model: Model, tokens: int, routing: str, generator: torch.Generator) -> torch.Tensor:
    """Uniform top-k without repeats. If skewed, every other token goes to the first token's experts."""
    scores = torch.rand(tokens, model.experts, device=generator.device, generator=generator)
    ids = scores.topk(model.top_k).indices
    if routing == "skewed":
        ids[2::2] = ids[0]
    return ids


def draw_until_cold(
    layer: Layer,
    tokens: int,
    cold_bytes: int,
    draw: Callable[[], _Drawn],
    ids_of: Callable[[_Drawn], torch.Tensor],
) -> tuple[list[_Drawn], list[int], int]:
    """A graph's routings, how many experts each hits, and how many calls in a row read `cold_bytes`."""
    routings: list[_Drawn] = []
    hits: list[int] = []
    count = calls_in_graph(tokens, layer.stock.device)
    period = 1  # a power of two, so that it divides the count and the cycle runs on into the next replay
    while len(routings) < max(count, period):
        routings.append(draw())
        hits.append(ids_of(routings[-1]).unique().numel())
        while period * min(hits) * layer.expert_bytes < cold_bytes and period < MAX_CALLS:
            period *= 2
    return routings, hits, period


def make_workload(layer: Layer, tokens: int, routing: str, cold_bytes: int) -> Workload[MoeCall]:
    """Calls that read at least `cold_bytes` of weights before they return to any expert."""
    model, device = layer.model, layer.stock.device
    generator = torch.Generator(device).manual_seed(tokens)
    routings, hits, period = draw_until_cold(
        layer, tokens, cold_bytes, lambda: draw_ids(model, tokens, routing, generator), lambda ids: ids
    )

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
        tolerance=layer.tolerance,
        options=ng.Options(fast_accumulate=layer.scheme.fast_accumulate),
    )


def layers_of(request: Request, suite: str, gpu_models: Sequence[str]) -> Iterator[Layer]:
    """Each model in each scheme, for a call that is given bf16 tokens."""
    for scheme in request.chosen_schemes("block"):
        for model in request.chosen_models(*gpu_models):
            require_usable(scheme, suite, model.hidden, model.rank_intermediate(scheme.group), quantizes=True)
            yield Layer(model, request.stock, scheme)


def series(request: Request) -> Iterator[Series]:
    """The other formats and bf16 activations are beside FP8."""

    def maker(layer: Layer) -> functools.partial[Workload[MoeCall]]:
        return functools.partial(make_workload, layer, routing=request.routing, cold_bytes=request.cold_bytes)

    for layer in layers_of(request, "moe", _GPU_MODELS):
        others = other_schemes(layer.scheme).items()
        yield Series(
            suite="moe",
            shape=f"{layer.description}, {request.routing} routing",
            variant=layer.scheme.label,
            axis="tokens",
            sizes=request.sizes or (_GPU_TOKENS if request.on_gpu else _CPU_TOKENS),
            make=maker(layer),
            scheme=layer.scheme,
            model=layer.model,
            beside={name: maker(Layer(layer.model, request.stock, other)) for name, other in others},
        )
