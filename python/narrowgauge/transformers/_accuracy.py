"""A quantised model beside its own weights, dequantised and run by plain torch on 16-bit activations."""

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
from narrowgauge.checkpoint._reshape import take
from narrowgauge.transformers._experts import QuantizedExperts, gated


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


def _log_probabilities(model: PreTrainedModel, ids: Tensor) -> Tensor:
    return functional.log_softmax(model(ids, use_cache=False).logits[0, :-1].float(), dim=1)


@contextlib.contextmanager
def _run_by_torch(model: PreTrainedModel) -> Iterator[None]:
    """Each matrix is dequantised as it is needed, so the reference takes no memory of its own."""
    modules = [module for module in model.modules() if isinstance(module, (nn.Linear, QuantizedExperts))]
    for module in modules:
        vars(module)["forward"] = (
            partial(_linear, module) if isinstance(module, nn.Linear) else partial(_experts, module)
        )
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["forward"]


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    bias = None if module.bias is None else module.bias.to(x.dtype)
    return functional.linear(x, module.w.dequantize(x.dtype), bias)


def _experts(
    module: QuantizedExperts, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    experts, dtype = module.experts, hidden_states.dtype
    out = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert in top_k_index.unique().tolist():
        tokens, slots = torch.where(top_k_index == expert)
        gate_up, down = (take(weight, expert).dequantize(dtype) for weight in (experts.gate_up, experts.down))
        hidden = gated(hidden_states[tokens] @ gate_up.T, experts.activation, experts.limit)
        out.index_add_(0, tokens, (hidden @ down.T).float() * top_k_weights[tokens, slots, None])
    return out.to(dtype)
