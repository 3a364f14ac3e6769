"""What a checkpoint's settings say about how its matrices are stored.

The tensors themselves say which layers are quantised, so skip lists, whose patterns each engine matches in its
own way, matter only where they choose between schemes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from narrowgauge._formats import MX_GROUP
from narrowgauge._qtensor import PER_BLOCK, Block
from narrowgauge.checkpoint._config import Settings, model_type, read_config, text_config
from narrowgauge.checkpoint._files import read_json
from narrowgauge.checkpoint._patterns import Targets

MODELOPT_CONFIG = "hf_quant_config.json"
PER_MX_GROUP: Block = (1, MX_GROUP)
PER_MX_BLOCK: Block = (MX_GROUP, MX_GROUP)

_E4M3 = ("e4m3", "e4m3fn", "float8_e4m3fn", "fp8_e4m3")
_EMBEDDINGS = ("embed_tokens", "embed", "embeddings", "embed_in", "wte", "word_embeddings", "tok_embeddings")


@dataclass(frozen=True)
class Scheme:
    """How one matrix is stored, and how its inputs are scaled."""

    # "int4" is two weights in a byte, "int4-bytes" is one, and "int4-words" is eight of q + 8 in 32 bits.
    storage: Literal["e4m3", "int4", "int4-bytes", "int4-words", "e2m1"]
    block: Block | None  # None: one scale, or one for each row
    inputs: Literal["dynamic", "static", "static if stored", "unquantised"]
    exponent_scales: bool = False  # a scale stored as a byte b means 2^(b - 127)

    @property
    def format(self) -> str:
        """As QTensor calls it."""
        return self.storage.partition("-")[0]

    @property
    def is_mx(self) -> bool:
        """Whether every scale is a power of two, held in a byte."""
        return self.format != "int4" and self.block in (PER_MX_GROUP, PER_MX_BLOCK)


_MXFP4 = Scheme("e2m1", PER_MX_GROUP, "unquantised")
_MXFP8 = Scheme("e4m3", PER_MX_GROUP, "dynamic")


class UnsupportedError(Exception):
    """Why a module cannot be run; the caller adds the tensor's name."""


@dataclass(frozen=True)
class Format:
    name: str
    file: Path
    # Of a module whose weight is quantised, given that tensor's dtype. May raise UnsupportedError.
    scheme_of: Callable[[str, str], Scheme]
    obstacle: str | None = None  # why no module at all can be run, where the settings alone show it


def read_format(folder: Path) -> Format:
    config = read_config(folder)
    for settings in (
        config.section("quantization_config"),
        text_config(config).section("quantization_config"),
        config.section("compression_config"),
    ):
        if settings.values.get("moe_quant_algo"):
            settings.refuse("moe_quant_algo", "narrowgauge runs only checkpoints without one")
        if "quant_algo" in settings.values:
            return _modelopt(settings)
        if settings.values.get("quant_method") == "modelopt" and (folder / MODELOPT_CONFIG).exists():
            break
        if settings.values:
            # DeepSeek-V4 states it outside, or leaves it to its model code.
            text = text_config(config)
            usual = "fp4" if model_type(text).startswith("deepseek_v4") else None
            settings.values = {"expert_dtype": text.values.get("expert_dtype", usual)} | settings.values
            return _READERS[settings.choice("quant_method", *_READERS)](settings)
    if (file := folder / MODELOPT_CONFIG).exists():
        return _modelopt(Settings(file, read_json(file)).section("quantization"))

    def no_scheme(module: str, dtype: str) -> Scheme:
        raise UnsupportedError("there is no quantization_config to say how")

    return Format("unquantised", config.file, no_scheme)


def _fp8(settings: Settings) -> Format:
    settings.choice("fmt", None, *_E4M3)
    block = settings.choice("weight_block_size", None, *map(list, (PER_BLOCK, PER_MX_GROUP, PER_MX_BLOCK)))
    has_fp4_experts = settings.choice("expert_dtype", None, "fp8", "fp4") == "fp4"
    scheme = Scheme(
        "e4m3",
        (block[0], block[1]) if block else None,
        settings.choice("activation_scheme", None, "dynamic", "static") or "dynamic",
        settings.choice("scale_fmt", None, "float", "ue8m0") == "ue8m0",
    )

    def scheme_of(module: str, dtype: str) -> Scheme:
        # Conversions to FP8 have kept the setting, so the tensor decides.
        if has_fp4_experts and ".experts." in f".{module}" and dtype != "F8_E4M3":
            return replace(_MXFP4, inputs=scheme.inputs)
        return scheme

    return Format("fp8", settings.file, scheme_of)


def _mxfp4(settings: Settings) -> Format:
    return Format("mxfp4", settings.file, lambda module, dtype: _MXFP4)


def _mxfp8(settings: Settings) -> Format:
    settings.choice("fmt", None, *_E4M3)
    settings.choice("weight_block_size", None, list(PER_MX_GROUP))
    settings.choice("activation_scheme", None, "dynamic")
    return Format("mxfp8", settings.file, lambda module, dtype: _MXFP8)


def _w4afp8(settings: Settings) -> Format:
    experts = Scheme("int4", (1, settings.choice("group_size", None, 32, 64, 128) or 128), "static if stored")
    others = Scheme("e4m3", PER_BLOCK, "dynamic")

    def scheme_of(module: str, dtype: str) -> Scheme:
        return experts if ".experts." in f".{module}" and dtype != "F8_E4M3" else others

    return Format("w4afp8", settings.file, scheme_of)


def _modelopt(settings: Settings) -> Format:
    schemes = {
        "FP8": Scheme("e4m3", None, "static"),
        "FP8_PER_CHANNEL_PER_TOKEN": Scheme("e4m3", None, "dynamic"),
        "FP8_PB_WO": Scheme("e4m3", PER_BLOCK, "dynamic"),
        "FP8_BLOCK_SCALES": Scheme("e4m3", PER_BLOCK, "dynamic"),
        "MXFP8": _MXFP8,
    }
    algorithm = settings.choice("quant_algo", *schemes, "MIXED_PRECISION")
    if algorithm in schemes:
        return Format("modelopt", settings.file, lambda module, dtype: schemes[algorithm])
    layers = settings.section("quantized_layers")
    listed = {name: layers.section(name).choice("quant_algo", *schemes, "W4A8_AWQ") for name in layers.values}
    if set(listed.values()) <= {"W4A8_AWQ", "FP8_BLOCK_SCALES"}:
        return _w4afp8(settings)

    def scheme_of(module: str, dtype: str) -> Scheme:
        name = module
        while name and name not in listed:  # an entry may name all the experts of a layer
            name = name.rpartition(".")[0]
        if not name:
            raise UnsupportedError("quantized_layers does not list it")
        return schemes.get(listed[name]) or _w4afp8(layers.section(name)).scheme_of(module, dtype)

    return Format("modelopt", settings.file, scheme_of)


def _compressed_tensors(settings: Settings) -> Format:
    settings.section("sparsity_config").choice("format", None, "dense")
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.values.get(key):
            settings.refuse(key, "narrowgauge runs only checkpoints without one")
    ignored = Targets(settings, "ignore", settings.names("ignore"))
    groups = settings.section("config_groups")
    by_target = {t: group for group in map(groups.section, groups.values) for t in group.names("targets")}
    targets = Targets(settings, "config_groups", by_target)

    def scheme_of(module: str, dtype: str) -> Scheme:
        kind = "Embedding" if module.rpartition(".")[2] in _EMBEDDINGS else "Linear"
        if ignored.first(module, kind):
            raise UnsupportedError("the ignore list names it")
        if (target := targets.first(module, kind) or targets.first(module, "Linear")) is None:
            raise UnsupportedError("none of the config_groups targets it")
        group = by_target[target]
        return _group_scheme(group, group.get("format", str) or settings.get("format", str))

    return Format("compressed-tensors", settings.file, scheme_of, _obstacle_of_every(groups))


def _obstacle_of_every(groups: Settings) -> str | None:
    obstacle = None
    for name in groups.values:
        if groups.section(name).values.get("weights"):
            try:
                _group_scheme(groups.section(name), None)
            except UnsupportedError as error:
                obstacle = obstacle or f"{name} of config_groups cannot be run: {error}"
            else:
                return None
    return obstacle


def _group_scheme(group: Settings, format: str | None) -> Scheme:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not weights.values:
        raise UnsupportedError("its group has no settings for weights")
    if weights.get("symmetric", bool) is False or inputs.get("symmetric", bool) is False:
        raise UnsupportedError("it is asymmetric, and narrowgauge does not run zero points")
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        raise UnsupportedError("narrowgauge does not run groups in activation order (actorder)")

    scheme = _weight_scheme(weights, format)
    if not inputs.values:
        return scheme
    if (number := _number_type(inputs)) != "float8":
        raise UnsupportedError(f"it has {number} activations, and narrowgauge runs FP8 ones")
    if inputs.values.get("dynamic"):
        return replace(scheme, inputs="dynamic")
    if (strategy := inputs.get("strategy", str)) not in (None, "tensor"):
        raise UnsupportedError(
            f"it has a static input scale per {strategy}, and narrowgauge runs one per tensor"
        )
    return replace(scheme, inputs="static")


def _weight_scheme(weights: Settings, format: str | None) -> Scheme:
    number, strategy = _number_type(weights), weights.get("strategy", str)
    group, block = weights.get("group_size", int), weights.values.get("block_structure")
    if number == "float8" and strategy in ("tensor", "channel"):
        return Scheme("e4m3", None, "unquantised")
    if number == "float8" and strategy == "block" and block in (list(PER_BLOCK), "128x128"):
        return Scheme("e4m3", PER_BLOCK, "unquantised")
    if number in ("float8", "float4") and strategy == "group" and group == MX_GROUP:
        return replace(_MXFP8 if number == "float8" else _MXFP4, inputs="unquantised")
    if number == "int4" and strategy == "group" and group is not None and group in (32, 64, 128):
        unpacked = format in ("naive-quantized", "int-quantized")
        return Scheme("int4-bytes" if unpacked else "int4-words", (1, group), "unquantised")
    size = f" of {group or block}" if strategy in ("group", "tensor_group", "block") else ""
    size += " (NVFP4)" if (number, group) == ("float4", 16) else ""
    raise UnsupportedError(
        f"it has {number} weights with a scale per {strategy}{size}; narrowgauge runs FP8 with a scale per "
        "tensor, channel or 128 x 128 block, int4 in groups of 32, 64 or 128, MXFP4 and MXFP8"
    )


def _number_type(settings: Settings) -> str:
    return f"{settings.get('type', str) or 'int'}{settings.get('num_bits', int) or 8}"


_READERS = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "mxfp8": _mxfp8,
    "w4afp8": _w4afp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
