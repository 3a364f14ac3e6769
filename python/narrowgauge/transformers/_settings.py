"""What transformers makes of a checkpoint's JSON files, which is known before its weights are downloaded."""

from __future__ import annotations

import copy
import os
import re
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationConfig, PreTrainedConfig

from narrowgauge import checkpoint
from narrowgauge.checkpoint import Checkpoint, CheckpointError
from narrowgauge.checkpoint._config import CONFIG, MODEL_TYPES, Settings, read_config, text_config
from narrowgauge.checkpoint._files import brief, read_json
from narrowgauge.checkpoint._formats import read_format
from narrowgauge.checkpoint._hub import find_settings, is_hub_id
from narrowgauge.checkpoint._screening import refuse_by_index

_DECODER_LAYER = re.compile(r"(?:model\.|language_model\.)*layers\.(\d+)\.")
_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
# transformers builds what a config asks for before any tensor is looked at.
_LARGEST = {r"(num|n)_\w*layers?|depth": 1024, r"(num|n|moe_num)_\w*experts": 16384}
# Settings that narrowgauge has taken over, and those by which a config can name code to download.
_WITHHELD = (
    "quantization_config",
    "compression_config",
    "auto_map",
    "attn_implementation",
    "experts_implementation",
)


def open_model(
    path_or_hub_id: str | os.PathLike[str], revision: str | None = None, quantize_inputs: bool | None = None
) -> Checkpoint:
    """`checkpoint.open`, except that a hub model's weights are not downloaded if its settings rule it out."""
    if is_hub_id(path_or_hub_id):
        folder = find_settings(path_or_hub_id, revision)
        config = model_config(folder)
        generation_config(folder)
        format = read_format(folder).with_inputs(quantize_inputs)
        refuse_by_index(folder, format, lambda name: place_after_last(name, config) is None)
    return checkpoint.open(path_or_hub_id, revision=revision)._with_inputs(quantize_inputs)


def model_config(folder: Path) -> PreTrainedConfig:
    stored, path = read_config(folder), folder / CONFIG
    _refuse_vast(stored)
    # transformers writes infinity in a way of its own.
    settings = _for_transformers(PreTrainedConfig._decode_special_floats(stored.values))
    model_type = settings.get("model_type")
    if model_type == "minimax_m3" and model_type not in transformers.CONFIG_MAPPING:
        # It is no alias of minimax_m3_vl_text, which ignores settings such as use_gemma_norm and sparse_init_block.
        raise CheckpointError(
            f"{path}: model_type is 'minimax_m3'; transformers {transformers.__version__} reads MiniMax-M3's "
            "tensors only as part of 'minimax_m3_vl', if at all. narrowgauge.checkpoint.open reads its layers"
        )
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{path}: model_type is {brief(model_type)}, which transformers {transformers.__version__} does not have; "
            "a checkpoint's own code is never run"
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    try:
        config = config_class.from_dict(copy.deepcopy(settings))  # it changes what it is given
        depth = settings.get("num_hidden_layers")
        if depth and "text_config" not in settings and getattr(config, "text_config", None) is not None:
            # The text model's settings are not nested, and most classes would take their defaults instead.
            text = {k: v for k, v in settings.items() if k != "model_type" and not k.endswith("_config")}
            config = config_class.from_dict(settings | {"text_config": copy.deepcopy(text)})
    except Exception as error:  # its validators raise types of their own
        raise CheckpointError(f"{path}: {error}") from error
    if model_class(config) is None:
        raise CheckpointError(f"{path}: model_type is {model_type!r}; it must be a causal language model")
    return config


def model_class(config: PreTrainedConfig) -> Any:
    """The class for text alone if transformers has one for this config, or else the one that also takes images."""
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return None


def generation_config(folder: Path) -> GenerationConfig | None:
    if not (path := folder / "generation_config.json").exists():
        return None
    settings = read_json(path)
    try:
        return GenerationConfig.from_dict(settings)
    except (ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path}: {error}") from error


def place_after_last(name: str, config: PreTrainedConfig) -> int | None:
    """For a part of a decoder layer that is numbered after the model's own: 0 for the first such layer, and so on."""
    number, count = _DECODER_LAYER.match(name), getattr(config.get_text_config(), "num_hidden_layers", None)
    if number is None or count is None or int(number[1]) < count:
        return None
    return int(number[1]) - int(count)


def declared_drafts(folder: Path) -> int:
    """How many layers for speculative decoding may follow the model's own."""
    settings = text_config(read_config(folder))
    return max(settings.get(key, int) or 0 for key in _DRAFT_COUNTS)


def _refuse_vast(settings: Settings) -> None:
    for key, value in settings.values.items():
        if isinstance(value, dict) and key not in _WITHHELD:
            _refuse_vast(settings.section(key))
        for keys, largest in _LARGEST.items():
            if isinstance(value, (int, float)) and value > largest and re.fullmatch(keys, key):
                settings.refuse(key, f"it must be at most {largest}")


def _for_transformers(settings: dict[str, Any]) -> dict[str, Any]:
    kept = {
        key: _for_transformers(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in _WITHHELD and not key.startswith("_")
    }
    if isinstance(name := kept.get("model_type"), str) and name not in transformers.CONFIG_MAPPING:
        kept["model_type"] = MODEL_TYPES.get(name, name)
    return kept
