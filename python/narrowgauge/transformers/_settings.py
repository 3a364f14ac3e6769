"""What transformers makes of a checkpoint's JSON files, which is known before its weights are downloaded."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationConfig, PreTrainedConfig

from narrowgauge import checkpoint
from narrowgauge.checkpoint import Checkpoint, CheckpointError
from narrowgauge.checkpoint._config import CONFIG, read_text_config
from narrowgauge.checkpoint._files import read_json
from narrowgauge.checkpoint._formats import read_format
from narrowgauge.checkpoint._hub import find_settings, is_hub_id
from narrowgauge.checkpoint._screening import refuse_by_index

_DECODER_LAYER = re.compile(r"(?:model\.|language_model\.)*layers\.(\d+)\.")
_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
# Settings that narrowgauge has taken over, and those by which a config can name code to download.
_WITHHELD = (
    "quantization_config",
    "compression_config",
    "auto_map",
    "attn_implementation",
    "experts_implementation",
)


def open_model(path_or_hub_id: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """`checkpoint.open`, except that a hub model's weights are not downloaded if its settings rule it out."""
    if is_hub_id(path_or_hub_id):
        folder = find_settings(path_or_hub_id, revision)
        config = model_config(folder)
        generation_config(folder)
        refuse_by_index(folder, read_format(folder), lambda name: place_after_last(name, config) is None)
    return checkpoint.open(path_or_hub_id, revision=revision)


def model_config(folder: Path) -> PreTrainedConfig:
    settings = read_json(path := folder / CONFIG)
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{path}: model_type is {model_type!r}, which transformers {transformers.__version__} does not have; "
            "a checkpoint's own code is never run"
        )
    try:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(_without_withheld(settings))
    except Exception as error:  # its validators raise types of their own
        raise CheckpointError(f"{path}: {error}") from error
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CheckpointError(f"{path}: model_type is {model_type!r}; it must be a causal language model")
    return config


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
    settings = read_text_config(folder)
    return max(settings.get(key, int) or 0 for key in _DRAFT_COUNTS)


def _without_withheld(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_withheld(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in _WITHHELD and not key.startswith("_")
    }
