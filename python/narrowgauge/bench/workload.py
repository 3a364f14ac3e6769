"""Seeded weights, tokens and routings, laid out so that no timed call finds its weights in the cache."""

import math
from dataclasses import dataclass

import torch

import narrowgauge as ng
from narrowgauge.bench.models import Model, scale_blocks

ROUTINGS = ("uniform", "skewed")
E4M3_MAX = 448.0

_WEIGHT_SEED = 0
# The largest of a block's 16384 normal values lies about four deviations out, and is stored as 448.
_STORED_DEVIATION = E4M3_MAX / 4
_MAX_PERIOD = 256


class Layer:
    """A model's random weights on one device. Copies are made when a workload first needs them."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model = model
        self.device = device
        self._generator = torch.Generator(device).manual_seed(_WEIGHT_SEED)
        self._copies: list[ng.Experts] = []

    def copy(self, index: int) -> ng.Experts:
        """One of any number of sets of experts, each in its own memory."""
        hidden, intermediate = self.model.hidden, self.model.rank_intermediate
        while len(self._copies) <= index:
            gate_up = self._random_weights(2 * intermediate, hidden)
            self._copies.append(ng.Experts(gate_up, self._random_weights(hidden, intermediate)))
        return self._copies[index]

    def _random_weights(self, rows: int, cols: int) -> ng.QTensor:
        data = torch.empty(self.model.experts, rows, cols, dtype=torch.float8_e4m3fn, device=self.device)
        values = torch.empty(rows, cols, device=self.device)
        for expert in data:
            values.normal_(std=_STORED_DEVIATION, generator=self._generator)
            expert.copy_(values.clamp_(-E4M3_MAX, E4M3_MAX))
        # Scales differ from block to block, so that a product that reads the wrong one fails its check.
        scale = torch.empty(self.model.experts, scale_blocks(rows), scale_blocks(cols), device=self.device)
        scale.uniform_(0.75, 1.25, generator=self._generator)
        return ng.QTensor(data, scale / (_STORED_DEVIATION * math.sqrt(cols)), ng.PER_BLOCK)


@dataclass(frozen=True)
class Call:
    """The arguments of one call of the layer."""

    x: torch.Tensor
    experts: ng.Experts
    weights: torch.Tensor
    ids: torch.Tensor


@dataclass(frozen=True)
class Workload:
    """The calls that are timed back to back, and the least work that they need."""

    calls: list[Call]
    bytes_moved: list[int]  # by each call
    flop: int  # of any one call
    cycled_bytes: int  # of weights read before any is read again


def draw_ids(model: Model, tokens: int, routing: str, generator: torch.Generator) -> torch.Tensor:
    """Uniform top-k without repeats. If skewed, every other token goes to the first token's experts."""
    scores = torch.rand(tokens, model.experts, device=generator.device, generator=generator)
    ids = scores.topk(model.top_k).indices
    if routing == "skewed":
        ids[2::2] = ids[0]
    return ids


def make_workload(layer: Layer, tokens: int, routing: str, cold_bytes: int) -> Workload:
    """Calls that read at least `cold_bytes` of weights before they return to any expert."""
    model, device = layer.model, layer.device
    generator = torch.Generator(device).manual_seed(tokens)
    routings: list[torch.Tensor] = []
    hits: list[int] = []
    count = 4 if tokens > 1024 or device.type == "cpu" else 8 if tokens > 64 else 16
    period = 1  # a power of two, so that it divides the count and the cycle runs on into the next replay
    while len(routings) < max(count, period):
        routings.append(draw_ids(model, tokens, routing, generator))
        hits.append(routings[-1].unique().numel())
        while period * min(hits) * model.expert_bytes < cold_bytes and period < _MAX_PERIOD:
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
        calls.append(Call(x, layer.copy(copy), weights / weights.sum(1, keepdim=True), ids.int()))

    token_bytes = 2 * calls[0].x.nbytes + calls[0].weights.nbytes + calls[0].ids.nbytes
    return Workload(
        calls=calls,
        bytes_moved=[hit * model.expert_bytes + token_bytes for hit in hits],
        flop=6 * tokens * model.top_k * model.hidden * model.rank_intermediate,
        cycled_bytes=period * min(hits) * model.expert_bytes,
    )
