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


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def find_settings(path_or_hub_id: str | os.PathLike[str], revision: str | None) -> Path:
    """The model's folder. Of a hub model only the settings and the tokenizer are downloaded."""
    if is_hub_id(path_or_hub_id):
        folder = _download(str(path_or_hub_id), revision, _SETTINGS_AND_TOKENIZER)
        format = read_format(folder)  # a refusal should come before the long download
        if format.obstacle:
            raise CheckpointError(f"{format.file}: {format.obstacle}")
        return folder
    path = Path(path_or_hub_id).expanduser()
    if not path.exists():
        raise CheckpointError(f"{path}: there is no such folder")
    if not path.is_dir():
        raise CheckpointError(f"{path}: is a file; name the folder that holds config.json")
    if revision is not None:
        raise ValueError(f"revision is {revision!r}; it must be None for a folder, such as {path}")
    return path


def find_folder(path_or_hub_id: str | os.PathLike[str], revision: str | None) -> Path:
    folder = find_settings(path_or_hub_id, revision)
    if not is_hub_id(path_or_hub_id):
        return folder
    # The single file is asked for first, because an index beside it is stale.
    folder = _download(str(path_or_hub_id), revision, (SINGLE_FILE, INPUT_SCALES_FILE))
    if (folder / SINGLE_FILE).is_file() or not (folder / INDEX).exists():
        return folder
    return _download(str(path_or_hub_id), revision, set(read_index(folder / INDEX).values()))


def _download(hub_id: str, revision: str | None, patterns: Iterable[str]) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=[*patterns]))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{hub_id}: is not a folder, and the hub did not supply it: {error}") from error
