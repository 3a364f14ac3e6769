"""A checkpoint as a transformers model."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from narrowgauge import checkpoint, nn
from narrowgauge._bounds import HALF_DTYPES
from narrowgauge._library import Device, init
from narrowgauge.checkpoint import Checkpoint, CheckpointError, Layer
from narrowgauge.checkpoint._files import read_json
from narrowgauge.checkpoint._formats import CONFIG
from narrowgauge.checkpoint._matrix import UNUSED_LEAVES
from narrowgauge.transformers._experts import (
    QuantizedExperts,
    UnsupportedExpertsError,
    gate_settings,
)
from narrowgauge.transformers._quantizer import NarrowgaugeConfig

Progress = Callable[[Sequence[str]], Iterable[str]]

_DECODER_LAYER = re.compile(r"model\.layers\.(\d+)\.")

# Settings that narrowgauge has taken over, and those by which a config can name code to download.
_WITHHELD = (
    "quantization_config",
    "compression_config",
    "auto_map",
    "attn_implementation",
    "experts_implementation",
)


def load(
    path_or_hub_id: str | os.PathLike[str] | Checkpoint,
    device: Device = "cpu",
    *,
    dtype: torch.dtype | None = None,
    attn_implementation: str | None = None,
    progress: Progress = iter,
) -> PreTrainedModel:
    """A causal language model whose quantised linears and experts run on narrowgauge, as they are stored.

    Args:
        path_or_hub_id: what `checkpoint.open` takes, or what it returned.
        device: where the whole model goes.
        dtype: of activations and unquantised weights. By default float16 if the config says so, else bfloat16.
        attn_implementation: as for from_pretrained.
        progress: wraps the list of quantised layers as they are read, as `tqdm` does.

    Raises:
        CheckpointError: if any part of the model is missing, damaged or in a format that is not run.
    """
    if dtype not in (None, *HALF_DTYPES):
        raise ValueError(f"dtype is {dtype}; it must be torch.bfloat16 or torch.float16")
    init(device)
    source = path_or_hub_id if isinstance(path_or_hub_id, Checkpoint) else checkpoint.open(path_or_hub_id)
    config, generation = model_config(source), _generation_config(source)
    layers = {layer.name: layer for layer in source.layers() if not _is_draft(layer, config)}
    for layer in layers.values():
        if layer.kind == "refused":
            raise CheckpointError(layer.description)
    dtype = dtype or (torch.float16 if config.dtype == torch.float16 else torch.bfloat16)

    model = _load_unquantised_part(source, config, layers.values(), dtype, attn_implementation)
    model.to(device)
    vacated = model.hf_quantizer.vacated if getattr(model, "hf_quantizer", None) else {}
    for stored_name in progress(list(vacated)):
        name, original = vacated.pop(stored_name)
        read = _read_linear if layers[stored_name].kind == "linear" else _read_experts
        model.set_submodule(name, read(source, stored_name, original, device))
    if generation is not None:
        model.generation_config = generation
    return model.eval().requires_grad_(False)


def model_config(source: Checkpoint) -> PreTrainedConfig:
    path, model_type = source.folder / CONFIG, source.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{path}: model_type is {model_type!r}, which transformers {transformers.__version__} does not have; "
            "a checkpoint's own code is never run"
        )
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(_without_withheld(source.config))
    except Exception as error:  # its validators raise types of their own
        raise CheckpointError(f"{path}: {error}") from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CheckpointError(f"{path}: model_type is {model_type!r}; it must be a causal language model")
    return config


def _generation_config(source: Checkpoint) -> transformers.GenerationConfig | None:
    if not (path := source.folder / "generation_config.json").exists():
        return None
    settings = read_json(path)
    try:
        return transformers.GenerationConfig.from_dict(settings)
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"{path}: {error}") from error


def _is_draft(layer: Layer, config: PreTrainedConfig) -> bool:
    """Layers for speculative decoding are numbered after the model's own, and transformers does not run them."""
    number = _DECODER_LAYER.match(layer.name)
    return number is not None and int(number[1]) >= getattr(config, "num_hidden_layers", math.inf)


def _without_withheld(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_withheld(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in _WITHHELD and not key.startswith("_")
    }


def _load_unquantised_part(
    source: Checkpoint,
    config: PreTrainedConfig,
    layers: Iterable[Layer],
    dtype: torch.dtype,
    attention: str | None,
) -> PreTrainedModel:
    quantised, tensors = [], {}
    for layer in layers:
        if layer.kind != "unquantised":
            quantised.append(layer.name)
            continue
        for name in source._tensor_names(layer.name):
            if name.rpartition(".")[2] not in UNUSED_LEAVES:
                tensors[name] = source._tensors.lazy(name)
    if "lm_head" in quantised:
        config.tie_word_embeddings = False

    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if model_class.config_class is not type(config):
        config = config.get_text_config()
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=dtype,
        attn_implementation=attention,
        quantization_config=NarrowgaugeConfig(source.format, quantised) if quantised else None,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )

    # transformers would carry on, with random weights.
    for name in sorted(report["missing_keys"]):
        raise source._tensors.error(
            name, f"is missing, or is quantised where {model_class.__name__} cannot be"
        )
    mismatched = list(report["mismatched_keys"])
    if quantised:  # some releases check no shapes once there is a quantiser
        shapes = model.hf_quantizer.shapes
        mismatched += [(n, t.shape, shapes[n]) for n, t in model.state_dict().items() if t.shape != shapes[n]]
    for name, stored, wanted in sorted(mismatched):
        raise source._tensors.error(name, f"has shape {list(stored)}; by {CONFIG} it must be {list(wanted)}")
    unused = list(report["unexpected_keys"])
    unused += [source._tensor_names(name)[0] for name in quantised if name not in model.hf_quantizer.vacated]
    modules = dict(model.named_modules())
    for name in sorted(unused):
        # A whole other part, such as a vision tower, may be left out. A piece of a decoder layer may not.
        if name.rpartition(".")[0] in modules or _DECODER_LAYER.match(name):
            raise source._tensors.error(name, f"cannot be applied: {model_class.__name__} has no such tensor")
    return model


def _read_linear(source: Checkpoint, name: str, original: torch.nn.Linear, device: Device) -> nn.Linear:
    linear = source.linear(name, device=device)
    stored, wanted = [linear.out_features, linear.in_features], list(original.weight.shape)
    if stored != wanted:
        raise _error(source, name, f"holds weights of shape {stored}; by {CONFIG} it must be {wanted}")
    if (linear.bias is None) != (original.bias is None):
        has = "no" if linear.bias is None else "a"
        raise _error(source, name, f"has {has} bias; {CONFIG} says otherwise")
    return linear


def _read_experts(source: Checkpoint, name: str, original: Any, device: Device) -> torch.nn.Module:
    try:
        settings = gate_settings(original)
    except UnsupportedExpertsError as cause:
        raise _error(source, name, f"cannot be run: {cause}") from cause
    stored = source._find_experts(name)
    shape, wanted = [stored.count, *stored.down[0].shape[-2:]], list(original.down_proj.shape)
    if shape != wanted:
        raise _error(source, name, f"has [E, H, I] = {shape}; by {CONFIG} it must be {wanted}")
    return QuantizedExperts(replace(source.experts(name, device=device), **settings))


def _error(source: Checkpoint, layer: str, cause: str) -> CheckpointError:
    return source._tensors.error(layer, cause, beside=source._tensor_names(layer)[0])
