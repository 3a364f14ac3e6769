"""`from_pretrained(..., experts_implementation="narrowgauge")`: transformers' own FP8 experts, read in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import narrowgauge as ng
from narrowgauge.checkpoint._gate import ACTIVATIONS
from narrowgauge.checkpoint._stacks import with_half_scales
from narrowgauge.transformers._quantizer import METHOD, logger


def _settings(module: Any) -> tuple[str, float | None]:
    """FP8Experts' activation and limit. They are read, and not found by trial, so that torch.compile can follow."""
    name = getattr(module.config, "hidden_activation", None) or module.config.hidden_act
    variants = [
        key for key in ("swiglu_alpha", "limit_after_act", "gate_softcap") if getattr(module, key, None)
    ]
    if name not in ACTIVATIONS or variants or not module.has_gate:
        raise ValueError(
            f"these experts have activation {name!r}, has_gate={module.has_gate} and settings {variants}; "
            f"experts_implementation={METHOD!r} runs SiLU or GELU of gate times up, with or without a limit"
        )
    return ACTIVATIONS[name], module.limit


def _fp8_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    activation, limit = _settings(module)
    scales = (module.gate_up_proj_scale_inv, module.down_proj_scale_inv)
    gate_up_scale, down_scale = (scale.detach().float() for scale in scales)
    block = ng.PER_TENSOR if module.block_size is None else (module.block_size[0], module.block_size[1])
    if block == ng.PER_TENSOR and gate_up_scale.shape[1:] == (2, 1):
        gate_up = with_half_scales(module.gate_up_proj.detach(), gate_up_scale)
    else:
        gate_up = ng.QTensor(module.gate_up_proj.detach(), gate_up_scale, block)
    tokens = hidden = None
    if module.activation_scheme == "static":
        scales = (module.gate_up_proj_activation_scale, module.down_proj_activation_scale)
        tokens, hidden = (scale.detach().max().float() for scale in scales)
    down = ng.QTensor(module.down_proj.detach(), down_scale, block)
    experts = ng.Experts(gate_up, down, activation=activation, limit=limit, input_scales=(tokens, hidden))
    return ng.moe(hidden_states, experts, top_k_weights, top_k_index)


def _unquantised_experts(module: Any, *args: Tensor, **kwargs: Tensor) -> Any:
    # An FP8 model may leave some layers in bf16, and without a GPU transformers dequantises them all.
    if not torch.compiler.is_compiling():
        logger.warning_once(
            "These experts are not quantised, so transformers' grouped_mm runs them. "
            "narrowgauge.transformers.load and quantize give models that run on narrowgauge."
        )
    return ALL_EXPERTS_FUNCTIONS["grouped_mm"](module, *args, **kwargs)


ALL_FP8_EXPERTS_FUNCTIONS.register(METHOD, _fp8_experts)
ALL_EXPERTS_FUNCTIONS.register(METHOD, _unquantised_experts)
