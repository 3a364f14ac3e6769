"""`from_pretrained(..., experts_implementation="narrowgauge")`: transformers' own FP8 experts, read in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import narrowgauge as ng
from narrowgauge.checkpoint._gate import ACTIVATIONS
from narrowgauge.checkpoint._scheme import PER_MX_GROUP
from narrowgauge.checkpoint._stacks import with_half_scales
from narrowgauge.transformers._quantizer import METHOD, logger


def _settings(module: Any) -> dict[str, Any]:
    """FP8Experts' gate. It is read, and not found by trial, so that torch.compile can follow."""
    name = getattr(module.config, "hidden_activation", None) or module.config.hidden_act
    if name not in ACTIVATIONS or not module.has_gate:
        raise ValueError(
            f"these experts have activation {name!r} and has_gate={module.has_gate}; "
            f"experts_implementation={METHOD!r} runs gated experts with one of {', '.join(ACTIVATIONS)}"
        )
    if getattr(module, "gate_softcap", None) is not None:
        return {"activation": "situ", "alpha": module.gate_softcap, "beta": module.up_softcap}
    if module.swiglu_alpha is not None:
        return {"activation": "swiglu_oai", "alpha": module.swiglu_alpha, "limit": module.limit}
    after = module.limit is not None and bool(getattr(module, "limit_after_act", False))
    return {"activation": ACTIVATIONS[name], "limit": module.limit, "limit_after": after}


def _weight(module: Any, data: Tensor, scale: Tensor) -> ng.QTensor:
    data, scale = data.detach(), scale.detach()
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    if data.dtype == torch.int8:
        return ng.QTensor(data.view(torch.uint8), scale, PER_MX_GROUP, "e2m1")
    if module.block_size is not None:
        return ng.QTensor(data, scale, (module.block_size[0], module.block_size[1]))
    return (
        with_half_scales(data, scale) if scale.shape[1:] == (2, 1) else ng.QTensor(data, scale, ng.PER_TENSOR)
    )


def _fp8_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    settings = _settings(module)
    gate_up = _weight(module, module.gate_up_proj, module.gate_up_proj_scale_inv)
    down = _weight(module, module.down_proj, module.down_proj_scale_inv)
    tokens = hidden = None
    if module.activation_scheme == "static":
        scales = (module.gate_up_proj_activation_scale, module.down_proj_activation_scale)
        tokens, hidden = (scale.detach().flatten().float() for scale in scales)
    experts = ng.Experts(gate_up, down, input_scales=(tokens, hidden), **settings)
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
