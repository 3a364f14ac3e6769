"""A model's frame: all that transformers loads by itself, with gaps where the quantised modules go."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from narrowgauge.checkpoint import Checkpoint, CheckpointError, Layer
from narrowgauge.checkpoint._config import CONFIG
from narrowgauge.checkpoint._matrix import UNUSED_LEAVES
from narrowgauge.transformers._quantizer import NarrowgaugeConfig, RehearsalConfig


def load_frame(
    source: Checkpoint,
    config: PreTrainedConfig,
    layers: list[Layer],
    dtype: torch.dtype,
    attention: str | None,
) -> PreTrainedModel:
    """On the CPU. `layers` must be known to fit."""
    tensors = {name: source._tensors.lazy(name) for name in _unquantised_tensors(source, layers)}
    settings = NarrowgaugeConfig(source.format, names) if (names := _quantised_names(layers)) else None
    model, _ = _from_pretrained(config, tensors, settings, dtype=dtype, attn_implementation=attention)
    return model


def rehearse_frame(
    source: Checkpoint, config: PreTrainedConfig, layers: list[Layer]
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The same steps on the meta device, and transformers' report of the tensors that did not fit."""
    tensors = {
        name: torch.empty(source._tensors.header(name).shape, device="meta")
        for name in _unquantised_tensors(source, layers)
    }
    settings = RehearsalConfig(source.format, _quantised_names(layers))
    try:
        with _quietly():
            return _from_pretrained(config, tensors, settings, dtype=torch.bfloat16)
    except Exception as error:  # a model's constructor can trip over a setting in any way
        source._refuse_uneven_experts()  # which transformers fails to stack, without saying where
        raise CheckpointError(
            f"{source.folder / CONFIG}: transformers cannot build this model: {type(error).__name__}: {error}"
        ) from error


def _quantised_names(layers: list[Layer]) -> list[str]:
    return [layer.name for layer in layers if layer.kind != "unquantised"]


def _unquantised_tensors(source: Checkpoint, layers: list[Layer]) -> list[str]:
    return [
        name
        for layer in layers
        if layer.kind == "unquantised"
        for name in source._tensor_names(layer.name)
        if name.rpartition(".")[2] not in UNUSED_LEAVES
    ]


def _from_pretrained(
    config: PreTrainedConfig, tensors: dict[str, Any], settings: NarrowgaugeConfig | None, **options: Any
) -> tuple[PreTrainedModel, dict[str, Any]]:
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    config = copy.deepcopy(config if model_class.config_class is type(config) else config.get_text_config())
    if settings is not None and any(name.rpartition(".")[2] == "lm_head" for name in settings.layers):
        config.tie_word_embeddings = False
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        quantization_config=settings,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        use_kernels=False,  # they are code from the hub
        **options,
    )
    return model, report


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """transformers would show a bar for weights that are not read, and say that it has initialised missing ones."""
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda factory, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
