"""From what a user calls a model to a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from narrowgauge.checkpoint._files import INDEX, INPUT_SCALES_FILE, SINGLE_FILE, CheckpointError, read_index
from narrowgauge.checkpoint._formats import read_format

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SETTINGS_AND_TOKENIZER = ("*.json", "*.jinja", "*.txt", "*.model")


def find_folder(path_or_hub_id: str | os.PathLike[str], revision: str | None) -> Path:
    path = Path(path_or_hub_id).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"revision is {revision!r}; it must be None for a folder, such as {path}")
        return path
    if path.exists():
        raise CheckpointError(f"{path}: is a file; name the folder that holds config.json")
    if not isinstance(path_or_hub_id, str) or not _HUB_ID.fullmatch(path_or_hub_id):
        raise CheckpointError(f"{path}: there is no such folder")

    folder = _download(path_or_hub_id, revision, _SETTINGS_AND_TOKENIZER)
    read_format(folder)  # a refusal should come before the long download
    shards = read_index(folder / INDEX).values() if (folder / INDEX).exists() else [SINGLE_FILE]
    return _download(path_or_hub_id, revision, {*shards, INPUT_SCALES_FILE})


def _download(hub_id: str, revision: str | None, patterns: Iterable[str]) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=[*patterns]))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{hub_id}: is not a folder, and the hub did not supply it: {error}") from error
