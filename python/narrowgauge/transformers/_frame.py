"""A model's frame: all that transformers loads by itself, with gaps where the quantised modules go."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging

from narrowgauge.checkpoint import Checkpoint, CheckpointError, Layer
from narrowgauge.checkpoint._config import CONFIG
from narrowgauge.checkpoint._matrix import BIASES, UNUSED_LEAVES, Matrix
from narrowgauge.checkpoint._stacks import STACKS, is_transposed
from narrowgauge.checkpoint._values import read_weight
from narrowgauge.transformers._quantizer import NarrowgaugeConfig, RehearsalConfig
from narrowgauge.transformers._settings import model_class


@dataclass(frozen=True)
class _Unread:
    """transformers indexes a tensor of a state dict to read it."""

    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.read()[index]


def load_frame(
    source: Checkpoint,
    config: PreTrainedConfig,
    layers: list[Layer],
    dequantised: Mapping[str, str],
    dtype: torch.dtype,
    attention: str | None,
) -> PreTrainedModel:
    """On the CPU. `layers` must be known to fit."""
    names = _quantised_names(layers, dequantised)
    settings = NarrowgaugeConfig(source.format, names, dequantised) if names else None
    tensors = _wide_tensors(source, config, layers, dequantised)
    with contextlib.nullcontext() if sys.stderr.isatty() else _without_bars():
        model, _ = _from_pretrained(config, tensors, settings, dtype=dtype, attn_implementation=attention)
    return model


def rehearse_frame(
    source: Checkpoint, config: PreTrainedConfig, layers: list[Layer], dequantised: Collection[str] = ()
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """The same steps on the meta device, and transformers' report of the tensors that did not fit."""
    unread = _wide_tensors(source, config, layers, dequantised)
    tensors = {name: torch.empty(tensor.shape, device="meta") for name, tensor in unread.items()}
    settings = RehearsalConfig(source.format, _quantised_names(layers, dequantised))
    try:
        with _quietly():
            return _from_pretrained(config, tensors, settings, dtype=torch.bfloat16)
    except Exception as error:  # a model's constructor can trip over a setting in any way
        source._refuse_uneven_experts()  # which transformers fails to stack, without saying where
        raise CheckpointError(
            f"{source.folder / CONFIG}: transformers cannot build this model: {type(error).__name__}: {error}"
        ) from error


def _quantised_names(layers: list[Layer], dequantised: Collection[str]) -> list[str]:
    return [layer.name for layer in layers if layer.kind != "unquantised" and layer.name not in dequantised]


def _wide_tensors(
    source: Checkpoint, config: PreTrainedConfig, layers: list[Layer], dequantised: Collection[str]
) -> dict[str, _Unread]:
    stored, names, tensors = source._tensors, [], {}
    for layer in layers:
        if layer.name in dequantised:
            matrix = source._find_linear(layer.name)
            tensors[f"{layer.name}.weight"] = _Unread(matrix.shape, partial(_dequantised, source, matrix))
            names += [name for leaf in BIASES if (name := f"{layer.name}.{leaf}") in stored]
        elif layer.kind == "unquantised":
            names += [
                n for n in source._tensor_names(layer.name) if n.rpartition(".")[2] not in UNUSED_LEAVES
            ]
    tensors |= {name: _Unread(stored.header(name).shape, partial(stored.read, name)) for name in names}
    # transformers turns Qwen3-VL's stacks round only if their shape is wrong, and so misses a square one.
    for layer in layers if config.model_type == "qwen3_vl_moe" else ():
        stacks = [f"{layer.name}.{stack}" for stack in STACKS]
        if all(name in tensors for name in stacks) and is_transposed(
            *(tensors[name].shape for name in stacks)
        ):
            for name in stacks:
                count, columns, rows = tensors[name].shape
                tensors[name] = _Unread((count, rows, columns), partial(_transposed, source, name))
    return tensors


def _dequantised(source: Checkpoint, matrix: Matrix) -> torch.Tensor:
    return read_weight(source._tensors, matrix).dequantize()


def _transposed(source: Checkpoint, name: str) -> torch.Tensor:
    return source._tensors.read(name).mT.contiguous()


def _from_pretrained(
    config: PreTrainedConfig, tensors: dict[str, Any], settings: NarrowgaugeConfig | None, **options: Any
) -> tuple[PreTrainedModel, dict[str, Any]]:
    architecture = model_class(config)
    config = copy.deepcopy(config if architecture.config_class is type(config) else config.get_text_config())
    if settings is not None and any(name.rpartition(".")[2] == "lm_head" for name in settings.layers):
        config.tie_word_embeddings = False
    model, report = architecture.from_pretrained(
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
def _without_bars() -> Iterator[None]:
    hook = logging.set_tqdm_hook(lambda factory, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """transformers would show a bar for weights that are not read, and say that it has initialised missing ones."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with _without_bars():
            yield
    finally:
        logging.set_verbosity(verbosity)
