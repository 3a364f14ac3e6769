"""Writing a checkpoint's folder, in the formats that transformers and the engines read."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from narrowgauge._qtensor import PER_BLOCK, Block, QTensor
from narrowgauge.checkpoint._config import CONFIG
from narrowgauge.checkpoint._files import INDEX

Named = tuple[str, torch.Tensor]

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".index.json")
_TEMPLATES = "additional_chat_templates"


def stored_as(name: str, weight: QTensor) -> list[Named]:
    """The tensors that stand for the matrix or stack `name`."""
    if weight.format == "e4m3":
        suffix = "_scale_inv" if weight.block == PER_BLOCK else "_scale"
        return [(name, weight.data), (name + suffix, weight.scale)]
    if weight.format == "e2m1":
        return [(f"{name}_packed", weight.data), (f"{name}_scale", weight.scale.view(torch.uint8))]
    words = (weight.data.view(torch.uint8) ^ 0x88).view(torch.int32)  # of q + 8
    shape = torch.tensor(weight.shape)
    return [(f"{name}_packed", words), (f"{name}_scale", weight.scale), (f"{name}_shape", shape)]


def stored_as_gpt_oss(name: str, stack: QTensor) -> list[Named]:
    """An MXFP4 stack in the one format in which that model's readers take it."""
    blocks = stack.data.unflatten(-1, (stack.scale.shape[-1], -1))
    return [(f"{name}_blocks", blocks), (f"{name}_scales", stack.scale.view(torch.uint8))]


def gpt_oss_config(unquantised: list[str]) -> dict[str, Any]:
    return {"quant_method": "mxfp4", "modules_to_not_convert": unquantised}


def quantization_config(format: str, block: Block, unquantised: list[str]) -> dict[str, Any]:
    if block == PER_BLOCK:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(PER_BLOCK),
            "modules_to_not_convert": unquantised,
        }
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    grouped = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": block[1]}
    storage, weights = {
        "e4m3": ("float-quantized", fp8 | {"strategy": "channel"}),
        "int4": ("pack-quantized", grouped | {"type": "int"}),
        "e2m1": ("mxfp4-pack-quantized", grouped | {"type": "float", "scale_dtype": "torch.uint8"}),
    }[format]
    group = {
        "targets": ["Linear"],
        "format": storage,
        "weights": weights | {"dynamic": False},
        # MXFP4 is published for its weights alone, and each engine chooses its activations.
        "input_activations": None if format == "e2m1" else fp8 | {"strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": unquantised,
    }


def require_vacant(out: Path, source: Path) -> None:
    if out.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"{out}: is within {source}, which is never changed; name another folder")
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out}: is a file; name a new or empty folder")
    if out.exists() and (held := next(out.iterdir(), None)):
        raise ValueError(f"{out}: already holds {held.name}; name a new or empty folder")


def write_folder(
    out: Path, source: Path, config: dict[str, Any], tensors: Iterable[Named], shard_bytes: int
) -> int:
    """Writes the tensors as they come, beside copies of `source`'s other files. Returns the tensors' bytes."""
    require_vacant(out, source)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=out) as temporary:
        stage = Path(temporary)
        _copy_other_files(source, stage)
        size = _write_shards(stage, tensors, shard_bytes)
        (stage / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        # No reader takes a folder without a config for a model, so that comes last.
        for path in sorted(stage.iterdir(), key=lambda path: path.name == CONFIG):
            if path.suffix == ".safetensors":
                shutil.copymode(stage / CONFIG, path)  # safetensors makes its files private
            path.rename(out / path.name)
    return size


def _copy_other_files(source: Path, out: Path) -> None:
    for path in (*source.glob("[!.]*"), *source.glob(f"{_TEMPLATES}/*.jinja")):
        if path.is_file() and path.name != CONFIG and not path.name.endswith(_WEIGHT_SUFFIXES):
            copy = out / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def _write_shards(folder: Path, tensors: Iterable[Named], shard_bytes: int) -> int:
    contents: list[list[str]] = []
    size = 0
    for shard in _shards(tensors, shard_bytes):
        try:
            save_file(shard, folder / str(len(contents)), metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"{folder.parent}: cannot be written: {error}") from error
        contents.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()  # or it would stay in memory beside the next
    files: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    return size


def _shards(tensors: Iterable[Named], shard_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
    shard: dict[str, torch.Tensor] = {}
    size, module = 0, ""
    for name, tensor in tensors:
        # Some readers need a weight and its scale in one file.
        previous, module = module, name.rpartition(".")[0]
        if shard and size + tensor.nbytes > shard_bytes and module != previous:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.contiguous()
        size += tensor.nbytes
    yield shard
