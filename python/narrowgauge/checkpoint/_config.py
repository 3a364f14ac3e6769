"""A checkpoint's config.json, with errors that name the file and the key."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from narrowgauge.checkpoint._files import CheckpointError, brief, read_json

CONFIG = "config.json"

T = TypeVar("T")

# Published names of architectures that transformers has under another.
MODEL_TYPES = {"kimi_k2": "deepseek_v3", "deepseek_ref": "deepseek_v4"}

_TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")


class Settings:
    """A JSON object whose values are checked as they are taken."""

    def __init__(self, file: Path, values: dict[str, Any], prefix: str = "") -> None:
        self.file, self.values, self.prefix = file, values, prefix

    def get(self, key: str, kind: type[T]) -> T | None:
        return self.checked(key, self.values.get(key), kind)

    def checked(self, key: str, value: Any, kind: type[T]) -> T | None:
        """`value` is the setting, or one of its entries. 128.0 will do for 128."""
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is not None and type(value) is not kind:
            self.refuse(key, f"its type must be {kind.__name__}")
        return value

    def names(self, key: str) -> list[str]:
        names = self.get(key, list) or []
        if not all(isinstance(name, str) for name in names):
            self.refuse(key, "it must be a list of names")
        return names

    def section(self, key: str) -> Settings:
        return Settings(self.file, self.get(key, dict) or {}, f"{self.prefix}{key}.")

    def choice(self, key: str, *allowed: Any) -> Any:
        """The allowed value that the setting equals, so 128 for 128.0, and "FP8" for "fp8"."""
        value = self.values.get(key)
        by_spelling = {option.lower(): option for option in allowed if isinstance(option, str)}
        value = by_spelling.get(value.lower(), value) if isinstance(value, str) else value
        if value not in allowed:
            self.refuse(key, f"narrowgauge runs {' or '.join(repr(v) for v in allowed if v is not None)}")
        return allowed[allowed.index(value)]

    def refuse(self, key: str, rule: str, error: type[CheckpointError] = CheckpointError) -> NoReturn:
        raise error(f"{self.file}: {self.prefix}{key} is {brief(self.values.get(key))}; {rule}")


def read_config(folder: Path) -> Settings:
    return Settings(folder / CONFIG, read_json(folder / CONFIG))


def text_config(config: Settings) -> Settings:
    """The language model's settings, which a model that also takes images or sound nests."""
    kind = config.values.get("model_type")
    for key in _TEXT_SECTIONS:
        if config.values.get(key):
            config = config.section(key)
    return Settings(config.file, {"model_type": kind} | config.values, config.prefix)


def model_type(config: Settings) -> str:
    name = config.get("model_type", str) or ""
    return MODEL_TYPES.get(name, name)


def layer_number(module: str) -> int | None:
    found = re.search(r"(?:^|\.)layers\.(\d+)\.", module)
    return int(found[1]) if found else None


def layer_config(config: Settings, module: str) -> Settings:
    """With what `per_layer_config` changes for the layer that holds `module`."""
    key = "mtp_per_layer_config" if "mtp" in module.split(".") else "per_layer_config"
    values, layer = config.values, layer_number(module)
    for number in (by_layer := config.section(key)).values:
        if number.lstrip("0") == str(layer).lstrip("0"):
            values = values | by_layer.section(number).values
    return Settings(config.file, values, config.prefix)
