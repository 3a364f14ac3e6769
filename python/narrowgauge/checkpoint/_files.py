"""A checkpoint's JSON files, and the tensors in its safetensors files."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
INPUT_SCALES_FILE = "act_scales.safetensors"  # W4AFP8's, which the index may leave out


class CheckpointError(ValueError):
    """A checkpoint is damaged, or holds something that narrowgauge does not run."""


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # given bytes, json handles a byte-order mark
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise CheckpointError(f"{path}: is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path}: holds a {type(content).__name__}; it must hold a JSON object")
    return content


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's file, relative to the index's folder."""
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise CheckpointError(f"{path}: has no weight_map from tensors to files")
    checked = set()
    for tensor, file in files.items():
        if not isinstance(file, str) or not file.endswith(".safetensors"):
            raise CheckpointError(f"{path}: {tensor} is in {file!r}; only .safetensors files are read")
        if file not in checked:
            # Judged by the name alone, because a hub cache's files are links to another folder.
            if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
                raise CheckpointError(f"{path}: {tensor} is in {file!r}, outside the checkpoint's folder")
            checked.add(file)
    return files


class Header(NamedTuple):
    """What a file says of a tensor. `dtype` is safetensors' name, such as "F8_E4M3"."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("F", "BF"))

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


class Tensors:
    """The tensors of a folder, by name. A file is opened when one of its tensors is first needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._handles: dict[str, Any] = {}
        self._files: dict[str, str] = {}
        # As in transformers, the single file wins: merging shards often leaves their index behind.
        if (folder / INDEX).exists() and not (folder / SINGLE_FILE).is_file():
            self._files = read_index(folder / INDEX)
            unlisted = [INPUT_SCALES_FILE] if (folder / INPUT_SCALES_FILE).exists() else []
            for file in set(unlisted) - set(self._files.values()):
                self._files = dict.fromkeys(self._open(file).keys(), file) | self._files
        else:
            self._list_without_index()
        self.leaves: dict[str, set[str]] = defaultdict(set)  # of "a.b.weight", "a.b" -> {"weight"}
        for name in self._files:
            module, _, leaf = name.rpartition(".")
            self.leaves[module].add(leaf)
        self.leaves = dict(self.leaves)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def error(self, name: str, cause: str, beside: str | None = None) -> CheckpointError:
        """Names the tensor's file, or for a missing tensor that of the one it belongs `beside`."""
        file = self._files.get(name) or self._files.get(beside or "", "")
        return CheckpointError(f"{self._folder / file}: {name} {cause}")

    def lazy(self, name: str) -> Any:
        """safetensors' handle to the tensor, which reads it when indexed."""
        if name not in self._files:
            raise self.error(name, "is missing")
        handle = self._open(self._files[name], name)
        try:
            return handle.get_slice(name)
        except SafetensorError as error:
            raise self.error(name, f"is missing, though {INDEX} puts it in this file") from error

    def header(self, name: str) -> Header:
        tensor = self.lazy(name)
        return Header(tensor.get_dtype(), tuple(tensor.get_shape()))

    def read(self, name: str) -> torch.Tensor:
        """The tensor in new CPU memory."""
        self.lazy(name)
        try:
            tensor: torch.Tensor = self._handles[self._files[name]].get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise self.error(name, f"cannot be read: {error}") from error
        return tensor

    def _list_without_index(self) -> None:
        files = sorted(path.name for path in self._folder.glob("[!.]*.safetensors"))
        if SINGLE_FILE in files:
            files = [file for file in files if file in (SINGLE_FILE, INPUT_SCALES_FILE)]
        if not files:
            raise CheckpointError(f"{self._folder}: has no .safetensors file; pickled weights are never read")
        for file in files:
            for name in self._open(file).keys():  # noqa: SIM118 (not a dict)
                if self._files.setdefault(name, file) != file:
                    raise self.error(name, f"is also in {file}, and there is no {INDEX} to choose one")

    def _open(self, file: str, wanted: str | None = None) -> Any:
        if file not in self._handles:
            path = self._folder / file
            subject = f"{path}: {wanted} cannot be read: the file" if wanted else f"{path}: the file"
            if not path.is_file():
                raise CheckpointError(f"{subject} is missing")
            try:
                # Mapped pages would stay resident beside their copies, and double the peak of memory.
                self._handles[file] = safe_open(path, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"{subject} is truncated or is not safetensors ({error})") from error
        return self._handles[file]
