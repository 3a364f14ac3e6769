"""A quantised model beside its original, and beside its own weights run by plain torch on 16-bit activations."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from narrowgauge import nn
from narrowgauge.checkpoint._gate import Gate
from narrowgauge.checkpoint._reshape import take
from narrowgauge.transformers._blocks import FusedBlock
from narrowgauge.transformers._experts import QuantizedExperts


@dataclass(frozen=True)
class Comparison:
    """Means over the predicted tokens. The divergence is of the model from the reference, in nats."""

    tokens: int
    perplexity: float
    reference_perplexity: float
    kl_divergence: float
    top1_agreement: float


@torch.no_grad()
def compare(model: PreTrainedModel, windows: Iterable[Tensor]) -> Comparison:
    """Predicts every token but the first of each window [1, T]."""
    measures = []
    for window in windows:
        ids = window.to(model.device)
        ours = _log_probabilities(model, ids)
        with _run_by_torch(model):
            reference = _log_probabilities(model, ids)
        losses = (functional.nll_loss(found, ids[0, 1:], reduction="none") for found in (ours, reference))
        divergence = functional.kl_div(ours, reference, reduction="none", log_target=True).sum(dim=1)
        measures.append(torch.stack([*losses, divergence, ours.argmax(dim=1) == reference.argmax(dim=1)]))
    every = torch.cat(measures, dim=1).double()
    means = every.mean(dim=1)
    return Comparison(every.shape[1], *means[:2].exp().tolist(), *means[2:].tolist())


@torch.no_grad()
def perplexity(model: PreTrainedModel, windows: Iterable[Tensor]) -> float:
    """Over the tokens that `compare` predicts."""
    on_device = (window.to(model.device) for window in windows)
    losses = [
        functional.nll_loss(_log_probabilities(model, ids), ids[0, 1:], reduction="none") for ids in on_device
    ]
    return torch.cat(losses).double().mean().exp().item()


def _log_probabilities(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return functional.log_softmax(model(ids, use_cache=False).logits[0, :-1].float(), dim=1)


@contextlib.contextmanager
def _run_by_torch(model: PreTrainedModel) -> Iterator[None]:
    """Each matrix is dequantised as it is needed, so the reference takes no memory of its own."""
    runs: list[tuple[torch.nn.Module, str, partial[Tensor]]] = []
    runs += [(m, "forward", partial(_linear, m)) for m in model.modules() if isinstance(m, nn.Linear)]
    runs += [(m, "routed", partial(_experts, m)) for m in model.modules() if isinstance(m, QuantizedExperts)]
    runs += [
        (m, "forward", partial(m.unfused.forward, m)) for m in model.modules() if isinstance(m, FusedBlock)
    ]
    for module, method, run in runs:
        vars(module)[method] = run
    try:
        yield
    finally:
        for module, method, _ in runs:
            del vars(module)[method]


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    bias = None if module.bias is None else module.bias.to(x.dtype)
    return functional.linear(x, module.w.dequantize(x.dtype), bias)


def _experts(module: QuantizedExperts, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    experts = module.experts
    gate, out = Gate.of(experts), torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, slots = torch.where(ids == expert)
        gate_up, down = (take(w, expert).dequantize(x.dtype) for w in (experts.gate_up, experts.down))
        first, second = (None if bias is None else bias[expert].to(x.dtype) for bias in experts.biases)
        result = functional.linear(gate(functional.linear(x[tokens], gate_up, first)), down, second)
        out.index_add_(0, tokens, result.float() * weights[tokens, slots, None])
    return out.to(x.dtype)
