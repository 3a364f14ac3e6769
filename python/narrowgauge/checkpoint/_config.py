"""A checkpoint's config.json, with errors that name the file and the key."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NoReturn, TypeVar

from narrowgauge.checkpoint._files import CheckpointError, read_json

CONFIG = "config.json"

T = TypeVar("T")


class Settings:
    """A JSON object whose values are checked as they are taken."""

    def __init__(self, file: Path, values: dict[str, Any], prefix: str = "") -> None:
        self.file, self.values, self._prefix = file, values, prefix

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.values.get(key)
        if value is not None and not isinstance(value, kind):
            self.refuse(key, f"its type must be {kind.__name__}")
        return value

    def names(self, key: str) -> list[str]:
        names = self.get(key, list) or []
        if not all(isinstance(name, str) for name in names):
            self.refuse(key, "it must be a list of names")
        return names

    def section(self, key: str) -> Settings:
        return Settings(self.file, self.get(key, dict) or {}, f"{self._prefix}{key}.")

    def choice(self, key: str, *allowed: Any) -> Any:
        value = self.values.get(key)
        if value not in allowed:
            self.refuse(key, f"narrowgauge runs {' or '.join(repr(v) for v in allowed if v is not None)}")
        return value

    def refuse(self, key: str, rule: str) -> NoReturn:
        raise CheckpointError(f"{self.file}: {self._prefix}{key} is {self.values.get(key)!r}; {rule}")


def read_text_config(folder: Path) -> Settings:
    """The language model's settings, which a model that also takes images nests."""
    config = Settings(folder / CONFIG, read_json(folder / CONFIG))
    return config.section("text_config") if config.values.get("text_config") else config
