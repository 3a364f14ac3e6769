"""Quantising a model in memory."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from transformers import PreTrainedModel

import narrowgauge as ng
from narrowgauge._bounds import HALF_DTYPES, MAX_EXPERTS, WIDTH_MULTIPLE
from narrowgauge._checks import require_choice, require_flag
from narrowgauge._library import Device
from narrowgauge._qtensor import Block
from narrowgauge.checkpoint._scheme import PER_MX_GROUP
from narrowgauge.transformers._blocks import fuse_blocks
from narrowgauge.transformers._experts import (
    UnsupportedExpertsError,
    biases_of,
    find_gate,
    in_place_of,
    is_experts,
    is_llama4_experts,
    stacks_of,
)
from narrowgauge.transformers._load import Progress
from narrowgauge.transformers._plain import reason_for_wide_weight
from narrowgauge.transformers._quantizer import (
    NarrowgaugeConfig,
    count_quantised_weights,
    logger,
    mark_quantised,
)

# For each scheme: its format, its block, and what K must be a multiple of.
_SCHEMES = {
    "fp8-block": ("e4m3", ng.PER_BLOCK, WIDTH_MULTIPLE),
    "fp8-channel": ("e4m3", ng.PER_ROW, WIDTH_MULTIPLE),
    "w4a8": ("int4", (1, 128), 64),
    "mxfp4": ("e2m1", PER_MX_GROUP, PER_MX_GROUP[1]),
}
_ROUTERS = ("gate", "router", "shared_expert_gate")


def quantize(
    model: PreTrainedModel,
    scheme: str,
    *,
    skip: Sequence[str] = (),
    device: Device | None = None,
    quantize_inputs: bool | None = None,
    progress: Progress = iter,
) -> PreTrainedModel:
    """Rounds the weights of a 16-bit model's linears and experts to nearest, in place, and returns the model.

    `model.config.quantization_config.left_alone` then says which layers were not quantised and why. Those that
    narrowgauge cannot run are also logged.

    Args:
        scheme: "fp8-block", "fp8-channel", "mxfp4" or "w4a8" (int4 in groups of 128, or of 64 where only that
            divides K).
        skip: shell patterns of modules to leave alone, such as "model.layers.0.*".
        device: moves the model there a layer at a time, so it need fit only once quantised.
        quantize_inputs: True for FP8 inputs, False for 16-bit ones. By default only "mxfp4" keeps 16 bits.
        progress: wraps the list of layers as they are quantised, as `tqdm` does.
    """
    require_choice("scheme", scheme, _SCHEMES)
    quantize_inputs = scheme != "mxfp4" if quantize_inputs is None else quantize_inputs
    require_flag("quantize_inputs", quantize_inputs)
    _require_unquantised(model)
    if device is not None:
        ng.init(device)
    chosen, left_alone = choose_layers(model, scheme, skip)
    mark_quantised(model, NarrowgaugeConfig(scheme, chosen, left_alone))
    for name in progress(chosen):
        model.set_submodule(name, _quantised(model.get_submodule(name).to(device), scheme, quantize_inputs))
    count_quantised_weights(model)
    fuse_blocks(model if device is None else model.to(device))
    return model.eval().requires_grad_(False)


def choose_layers(
    model: PreTrainedModel, scheme: str, skip: Sequence[str], part: torch.nn.Module | None = None
) -> tuple[list[str], dict[str, str]]:
    """The modules to quantise, and why each other one that holds matrices is left alone.

    Only modules within `part` are chosen.
    """
    within = set((model if part is None else part).modules())
    names = [name for name, module in model.named_modules() if _holds_matrices(module)]
    patterns = [skip] if isinstance(skip, str) else skip
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"skip has {pattern!r}, which matches no layer; they have names such as {names[0]!r}"
            )

    left_alone = {}
    for name in names:
        if reason := _reason_to_keep(model, name, patterns):
            left_alone[name] = reason
        elif model.get_submodule(name) not in within:
            left_alone[name] = "it is outside the text model"
        elif reason := _obstacle(model.get_submodule(name), scheme):
            left_alone[name] = reason
            logger.warning("%s is not quantised: %s", name, reason)
    return [name for name in names if name not in left_alone], left_alone


def weight_layout(scheme: str, modules: Sequence[torch.nn.Module]) -> tuple[str, Block]:
    """A format and a block that suit all the modules."""
    format, block, multiple = _SCHEMES[scheme]
    depths = (weight.shape[-1] for module in modules for weight in _weights(module))
    return format, (1, multiple) if format == "int4" and any(depth % block[1] for depth in depths) else block


def quantize_weight(weight: torch.Tensor, format: str, block: Block) -> ng.QTensor:
    weight = weight.detach().contiguous()
    if format == "e2m1":
        return ng.quantize_mxfp4(weight)
    return ng.quantize(weight, block) if format == "e4m3" else ng.quantize_int4(weight, block[1])


def _require_unquantised(model: PreTrainedModel) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is a {type(model).__name__}; it must be a transformers model")
    if getattr(model, "is_quantized", False):
        raise ValueError("model is already quantised; quantising it again would lose accuracy")
    if model.dtype not in HALF_DTYPES:
        raise ValueError(f"model has dtype {model.dtype}; load it with dtype=torch.bfloat16 or torch.float16")
    for name, weight in model.named_parameters():
        if weight.is_meta:
            raise ValueError(f"model's {name} is on the meta device; every weight must be loaded")


def _holds_matrices(module: torch.nn.Module) -> bool:
    weights = module.parameters(recurse=False)
    return not isinstance(module, torch.nn.Embedding) and any(weight.dim() > 1 for weight in weights)


def _reason_to_keep(model: PreTrainedModel, name: str, skip: Sequence[str]) -> str | None:
    if any(fnmatchcase(name, pattern) for pattern in skip):
        return "it is in skip"
    if model.get_submodule(name) is model.get_output_embeddings():
        return "it is the output layer"
    if name.rpartition(".")[2] in _ROUTERS:
        return "it is a router"
    return reason_for_wide_weight(model, name)


def _obstacle(module: Any, scheme: str) -> str | None:
    if is_experts(module) or is_llama4_experts(module):
        try:
            gate = find_gate(module)
        except UnsupportedExpertsError as error:
            return str(error)
        if gate.interleaved and _SCHEMES[scheme][1] == ng.PER_BLOCK:
            return "its gate and up rows alternate, which 128 x 128 blocks do not allow"
        if len(module.down_proj) > MAX_EXPERTS:
            return f"it has {len(module.down_proj)} experts, and narrowgauge runs at most {MAX_EXPERTS}"
    elif type(module) is not torch.nn.Linear:
        return f"it is a {type(module).__name__}, not a torch.nn.Linear"
    multiple = _SCHEMES[scheme][2]
    for weight in _weights(module):
        if weight.dtype not in HALF_DTYPES:
            return f"the model keeps it in {weight.dtype}"
        if weight.shape[-1] % multiple:
            return f"K is {weight.shape[-1]}, not a multiple of {multiple}"
    return None


def _weights(module: Any) -> list[torch.Tensor]:
    return stacks_of(module) if is_experts(module) or is_llama4_experts(module) else [module.weight]


def _quantised(module: Any, scheme: str, quantize_inputs: bool) -> torch.nn.Module:
    layout = weight_layout(scheme, [module])
    if isinstance(module, torch.nn.Linear):
        bias = None if module.bias is None else module.bias.detach()
        return ng.nn.Linear(quantize_weight(module.weight, *layout), bias, quantize_inputs=quantize_inputs)
    first, second = [bias.detach().float() for bias in biases_of(module)] or (None, None)
    weights = (quantize_weight(stack, *layout) for stack in stacks_of(module))
    gate = vars(find_gate(module))
    return in_place_of(
        module, ng.Experts(*weights, biases=(first, second), quantize_inputs=quantize_inputs, **gate)
    )
