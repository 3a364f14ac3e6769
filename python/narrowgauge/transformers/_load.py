"""A checkpoint as a transformers model."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from narrowgauge._bounds import HALF_DTYPES
from narrowgauge._checks import require_flag
from narrowgauge._library import Device, init
from narrowgauge.checkpoint import Checkpoint, Layer
from narrowgauge.transformers._blocks import fuse_blocks
from narrowgauge.transformers._experts import in_place_of
from narrowgauge.transformers._fit import fit
from narrowgauge.transformers._frame import load_frame
from narrowgauge.transformers._quantizer import count_quantised_weights, logger
from narrowgauge.transformers._settings import generation_config, model_config, open_model

Progress = Callable[[Sequence[str]], Iterable[str]]


def load(
    path_or_hub_id: str | os.PathLike[str] | Checkpoint,
    device: Device = "cpu",
    *,
    dtype: torch.dtype | None = None,
    attn_implementation: str | None = None,
    quantize_inputs: bool | None = None,
    progress: Progress = iter,
) -> PreTrainedModel:
    """A causal language model whose quantised linears and experts run on narrowgauge, as they are stored.

    A quantised matrix that is no plain linear layer, such as an embedding, is dequantised, and that is logged.

    Args:
        path_or_hub_id: what `checkpoint.open` takes, or what it returned.
        device: where the whole model goes.
        dtype: of activations and unquantised weights. By default float16 if the config says so, else bfloat16.
        attn_implementation: as for from_pretrained.
        quantize_inputs: True for FP8 inputs, False for 16-bit ones, or None for each format's default.
        progress: wraps the list of quantised layers as they are read, as `tqdm` does.

    Raises:
        CheckpointError: if any part of the model is missing, damaged or in a format that is not run.
    """
    if dtype not in (None, *HALF_DTYPES):
        raise ValueError(f"dtype is {dtype}; it must be torch.bfloat16 or torch.float16")
    if quantize_inputs is not None:
        require_flag("quantize_inputs", quantize_inputs)
    init(device)
    if isinstance(path_or_hub_id, Checkpoint):
        source = path_or_hub_id._with_inputs(quantize_inputs)
    else:
        source = open_model(path_or_hub_id, None, quantize_inputs)
    config, generation = model_config(source.folder), generation_config(source.folder)
    found = fit(source, config, source.layers())
    if quantize_inputs and not found.skeleton.hf_quantizer.vacated:
        raise ValueError(f"quantize_inputs is True, but {source.folder} has no layer that narrowgauge runs")
    dtype = dtype or (torch.float16 if config.dtype == torch.float16 else torch.bfloat16)

    for reason in dict.fromkeys(found.dequantised.values()):
        first, *others = (name for name, why in found.dequantised.items() if why == reason)
        more = f" (and {len(others)} more)" if others else ""
        logger.warning("%s%s is dequantised, and torch runs it: %s", first, more, reason)
    model = load_frame(source, config, found.layers, found.dequantised, dtype, attn_implementation)
    model.to(device)
    vacated = model.hf_quantizer.vacated if getattr(model, "hf_quantizer", None) else {}
    for stored_name in progress(list(vacated)):
        name, original = vacated.pop(stored_name)
        if gate := found.gates.get(stored_name):
            model.set_submodule(name, in_place_of(original, source._read_experts(stored_name, gate, device)))
        else:
            model.set_submodule(name, source.linear(stored_name, device=device))
    fuse_blocks(model)
    if generation is not None:
        model.generation_config = generation
    if getattr(model, "is_quantized", False):
        count_quantised_weights(model)
    return model.eval().requires_grad_(False)


def rehearse(source: Checkpoint, layers: list[Layer], progress: Progress = iter) -> list[Layer]:
    """Those of the checkpoint's layers that `load` takes, or else its refusal. Reads scales, but no weights."""
    config = model_config(source.folder)
    generation_config(source.folder)
    found = fit(source, config, layers)
    for name in progress([layer.name for layer in found.layers if layer.kind != "unquantised"]):
        source._check_scales(name)
    # transformers does not report what a model expects to be left over, such as a vision tower.
    place_of = found.skeleton.hf_quantizer.place_of
    return [
        _in_floats(source, layer) if layer.name in found.dequantised else layer
        for layer in found.layers
        if layer.kind != "unquantised" or place_of(source._tensor_names(layer.name)[0])[0] is not None
    ]


def _in_floats(source: Checkpoint, layer: Layer) -> Layer:
    nbytes = 2 * math.prod(source._find_linear(layer.name).shape)
    return replace(layer, kind="unquantised", description=f"{layer.description}; dequantised", nbytes=nbytes)
