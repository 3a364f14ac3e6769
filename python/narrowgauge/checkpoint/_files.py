"""A checkpoint's JSON files, and the tensors in its safetensors files."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
INPUT_SCALES_FILE = "act_scales.safetensors"  # W4AFP8's, which the index may leave out

_MAX_DEPTH = 32  # of JSON, which is later copied and printed by recursion
_MAX_NAME = 1024  # of a tensor
_MAX_FILE_NAME = 255
_OPEN_FILES = 32
_UNREADABLE = ("F4", "F6_", "C")  # torch cannot turn these dtypes into floats


class CheckpointError(ValueError):
    """A checkpoint is damaged, or holds something that narrowgauge does not run."""


def brief(value: object) -> str:
    """A value from a file, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}... ({len(text)} characters)"


def read_json(path: Path) -> dict[str, Any]:
    too_deep = CheckpointError(f"{path}: is nested more than {_MAX_DEPTH} deep")
    try:
        content = json.loads(path.read_bytes())  # given bytes, json handles a byte-order mark
    except RecursionError:
        raise too_deep from None
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise CheckpointError(f"{path}: is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path}: holds a {type(content).__name__}; it must hold a JSON object")
    level: list[Any] = [content]
    for _ in range(_MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, (dict, list))]
    if level:
        raise too_deep
    return content


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's file, relative to the index's folder."""
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise CheckpointError(f"{path}: has no weight_map from tensors to files")
    checked = set()
    for tensor, file in files.items():
        _check_name(path, tensor)
        if not isinstance(file, str) or not file.endswith(".safetensors"):
            raise CheckpointError(f"{path}: {tensor} is in {brief(file)}; only .safetensors files are read")
        if file not in checked:
            if len(file.encode(errors="replace")) > _MAX_FILE_NAME or not file.isprintable():
                raise CheckpointError(
                    f"{path}: {tensor} is in {brief(file)}; a file's name must be printable, "
                    f"and at most {_MAX_FILE_NAME} bytes"
                )
            # Judged by the name alone, because a hub cache's files are links to another folder.
            if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
                raise CheckpointError(f"{path}: {tensor} is in {file!r}, outside the checkpoint's folder")
            checked.add(file)
    return files


def _check_name(path: Path, tensor: str) -> None:
    if len(tensor) > _MAX_NAME:
        raise CheckpointError(f"{path}: has {brief(tensor)}; a name must be at most {_MAX_NAME} characters")


class Header(NamedTuple):
    """What a file says of a tensor. `dtype` is safetensors' name, such as "F8_E4M3"."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith(("F", "BF")) and self.is_readable

    @property
    def is_readable(self) -> bool:
        return not self.dtype.startswith(_UNREADABLE)

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


class Tensors:
    """The tensors of a folder, by name. A file is opened when one of its tensors is first needed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Mapped pages would stay resident beside their copies, and double the peak of memory.
        # A handle closes its file when the cache drops it.
        self._handle = lru_cache(_OPEN_FILES)(partial(safe_open, framework="pt", backend="pread"))
        self._headers: dict[str, dict[str, Header]] = {}  # by file
        self._files: dict[str, str] = {}
        # As in transformers, the single file wins: merging shards often leaves their index behind.
        if (folder / INDEX).exists() and not (folder / SINGLE_FILE).is_file():
            self._files = read_index(folder / INDEX)
            unlisted = [INPUT_SCALES_FILE] if (folder / INPUT_SCALES_FILE).exists() else []
            for file in set(unlisted) - set(self._files.values()):
                self._files = dict.fromkeys(self._headers_of(file), file) | self._files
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

    def header(self, name: str) -> Header:
        if name not in self._files:
            raise self.error(name, "is missing")
        if (header := self._headers_of(self._files[name], name).get(name)) is None:
            raise self.error(name, f"is missing, though {INDEX} puts it in this file")
        return header

    def read(self, name: str) -> torch.Tensor:
        """The tensor in new CPU memory."""
        if not (header := self.header(name)).is_readable:
            raise self.error(name, f"has dtype {header.dtype}, which narrowgauge does not read")
        try:
            tensor: torch.Tensor = self._open(self._files[name], name).get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise self.error(name, f"cannot be read: {error}") from error
        return tensor

    def largest_file(self) -> int:
        """Its size in bytes."""
        return max((self._folder / file).stat().st_size for file in set(self._files.values()))

    def _list_without_index(self) -> None:
        files = sorted(path.name for path in self._folder.glob("[!.]*.safetensors"))
        if SINGLE_FILE in files:
            files = [file for file in files if file in (SINGLE_FILE, INPUT_SCALES_FILE)]
        if not files:
            raise CheckpointError(f"{self._folder}: has no .safetensors file; pickled weights are never read")
        for file in files:
            for name in self._headers_of(file):
                if self._files.setdefault(name, file) != file:
                    raise self.error(name, f"is also in {file}, and there is no {INDEX} to choose one")

    def _headers_of(self, file: str, wanted: str | None = None) -> dict[str, Header]:
        if file not in self._headers:
            handle, headers = self._open(file, wanted), {}
            for name in handle.keys():  # noqa: SIM118 (not a dict)
                _check_name(self._folder / file, name)
                tensor = handle.get_slice(name)
                headers[name] = Header(tensor.get_dtype(), tuple(tensor.get_shape()))
            self._headers[file] = headers
        return self._headers[file]

    def _open(self, file: str, wanted: str | None) -> Any:
        path = self._folder / file
        subject = f"{path}: {wanted} cannot be read: the file" if wanted else f"{path}: the file"
        if file not in self._headers and not path.is_file():
            raise CheckpointError(f"{subject} is missing")
        try:
            return self._handle(path)
        except (SafetensorError, OSError) as error:
            try:
                path.open("rb").close()  # safetensors does not pass on the system's reason
            except OSError as cause:
                raise CheckpointError(f"{subject} cannot be opened: {cause.strerror}") from cause
            raise CheckpointError(f"{subject} is truncated or is not safetensors ({error})") from error
