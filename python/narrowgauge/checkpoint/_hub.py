"""From what a user calls a model to a folder."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

from narrowgauge.checkpoint._config import CONFIG
from narrowgauge.checkpoint._files import INDEX, INPUT_SCALES_FILE, SINGLE_FILE, CheckpointError, read_index
from narrowgauge.checkpoint._formats import read_format

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SETTINGS_AND_TOKENIZER = ("*.json", "*.jinja", "*.txt", "*.model")


def is_hub_id(name: str | os.PathLike[str]) -> bool:
    return isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def find_settings(path_or_hub_id: str | os.PathLike[str], revision: str | None) -> Path:
    """The model's folder. Of a hub model only the settings and the tokenizer are downloaded."""
    if is_hub_id(path_or_hub_id):
        folder = _download(str(path_or_hub_id), revision, _SETTINGS_AND_TOKENIZER, needed=CONFIG)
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
    is_long = not any((folder / file).exists() for file in (SINGLE_FILE, INDEX))
    folder = _download(str(path_or_hub_id), revision, (SINGLE_FILE, INPUT_SCALES_FILE), is_long=is_long)
    if (folder / SINGLE_FILE).is_file() or not (folder / INDEX).exists():
        return folder
    shards = set(read_index(folder / INDEX).values())
    is_long = not all((folder / shard).exists() for shard in shards)
    return _download(str(path_or_hub_id), revision, shards, is_long=is_long)


def _download(
    hub_id: str,
    revision: str | None,
    patterns: Iterable[str],
    *,
    is_long: bool = False,
    needed: str | None = None,
) -> Path:
    """If the hub cannot be reached, a cache that has the `needed` file will do."""
    import huggingface_hub
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    with contextlib.ExitStack() as restore:
        if not (is_long and sys.stderr.isatty()) and not are_progress_bars_disabled():
            restore.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Cannot (dis|en)able progress bars")  # the environment decides
            disable_progress_bars()
            restore.callback(enable_progress_bars)
        try:
            return Path(
                huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=[*patterns])
            )
        except (OSError, ValueError) as error:
            cached = getattr(error, "snapshot_path", None)
            if needed and cached and Path(cached, needed).exists():
                return Path(cached)
            raise CheckpointError(
                f"{hub_id}: is not a folder, and the hub did not supply it: {error}"
            ) from error
