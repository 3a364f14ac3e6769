"""The settings of compressed-tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from narrowgauge._formats import MX_GROUP, NVFP4_BLOCK
from narrowgauge._qtensor import PER_BLOCK, WHOLE_AXIS
from narrowgauge.checkpoint._config import Settings
from narrowgauge.checkpoint._patterns import Targets
from narrowgauge.checkpoint._scheme import (
    MXFP4,
    MXFP8,
    NVFP4,
    Format,
    Scheme,
    UnsupportedError,
    int4_scheme,
    int8_scheme,
)

_EMBEDDINGS = ("embed_tokens", "embed", "embeddings", "embed_in", "wte", "word_embeddings", "tok_embeddings")

_FP8 = {"type": "float", "num_bits": 8}
_FP4 = {"type": "float", "num_bits": 4}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
_MX = {"strategy": "group", "group_size": MX_GROUP}
_NV = {"strategy": "tensor_group", "group_size": NVFP4_BLOCK[1]}
_DYNAMIC = _FP8 | {"dynamic": True}
# The weights and the inputs of the presets that narrowgauge runs.
_PRESETS: dict[str, tuple[dict[str, Any] | None, dict[str, Any] | None]] = {
    "UNQUANTIZED": (None, None),
    "W4A16": (_INT4, None),
    "W4A16_ASYM": (_INT4 | {"symmetric": False}, None),
    "W8A16": (_INT4 | {"num_bits": 8}, None),
    "W4AFP8": (_INT4, _DYNAMIC),
    "FP8": (_FP8 | {"strategy": "tensor"}, _FP8),
    "FP8_DYNAMIC": (_FP8 | {"strategy": "channel"}, _DYNAMIC),
    "FP8_BLOCK": (_FP8 | {"strategy": "block", "block_structure": list(PER_BLOCK)}, _DYNAMIC),
    "NVFP4": (_FP4 | _NV, _FP4),
    "NVFP4A16": (_FP4 | _NV, None),
    "MXFP4": (_FP4 | _MX, _FP4),
    "MXFP4A16": (_FP4 | _MX, None),
    "MXFP4XFP8": (_FP4 | _MX, _DYNAMIC),
    "MXFP8": (_FP8 | _MX, _DYNAMIC),
    "MXFP8A16": (_FP8 | _MX, None),
}


def read_compressed_tensors(settings: Settings) -> Format:
    settings.section("sparsity_config").choice("format", None, "dense")
    for key in ("transform_config", "moe_sparsity_config"):
        if settings.values.get(key):
            settings.refuse(key, "narrowgauge runs only checkpoints without one")
    ignored = Targets(settings, "ignore", settings.names("ignore"))
    groups = _spelled_out(settings.section("config_groups"))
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


def _spelled_out(groups: Settings) -> Settings:
    """A group may be a preset's name with a list of targets."""
    values = dict(groups.values)
    for name, targets in groups.values.items():
        if isinstance(targets, list):
            if name.upper() not in _PRESETS:
                groups.refuse(name, f"that names a preset, and narrowgauge runs {', '.join(_PRESETS)}")
            weights, inputs = _PRESETS[name.upper()]
            values[name] = {"targets": targets, "weights": weights, "input_activations": inputs}
    return Settings(groups.file, values, groups.prefix)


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
    if inputs.get("symmetric", bool) is False:
        raise UnsupportedError("its activations are asymmetric, and narrowgauge's have no zero points")
    if weights.values.get("actorder") in (True, "group", "dynamic"):
        raise UnsupportedError("narrowgauge does not run groups in activation order (actorder)")

    scheme = _weight_scheme(weights, format)
    if not inputs.values:
        return scheme
    number = _number_type(inputs)
    if scheme.format == "int8":
        raise UnsupportedError(
            f"it has int8 weights and {number} activations; narrowgauge runs int8 weights with 16-bit ones"
        )
    if number == "float4" and scheme.format == "e2m1":
        return replace(scheme, inputs="fp4")
    if number != "float8":
        raise UnsupportedError(f"it has {number} activations, and narrowgauge runs FP8 or 16-bit ones")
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
    zero_points = weights.get("symmetric", bool) is False
    if number in ("int4", "int8") and (strategy == "channel" or (strategy == "group" and group)):
        unpacked = format in ("naive-quantized", "int-quantized")
        if number == "int8":
            return int8_scheme("int8-bytes" if unpacked else "int8-words", group or WHOLE_AXIS, zero_points)
        scheme = int4_scheme("int4-bytes" if unpacked else "int4-words", group or WHOLE_AXIS, zero_points)
        return replace(scheme, rounds_unasked=group in (64, 128) and not zero_points)
    if zero_points and number.startswith("float"):
        raise UnsupportedError(f"it has asymmetric {number} weights, and only int4 may have zero points")
    if number == "float8" and strategy in ("tensor", "channel"):
        return Scheme("e4m3", None, "unquantised", rounds_unasked=True)
    if number == "float8" and strategy == "block" and block in (list(PER_BLOCK), "128x128"):
        return Scheme("e4m3", PER_BLOCK, "unquantised", rounds_unasked=True)
    if number in ("float8", "float4") and strategy == "group" and group == MX_GROUP:
        return replace(MXFP8 if number == "float8" else MXFP4, inputs="unquantised")
    if number == "float4" and strategy == "tensor_group" and group == NVFP4_BLOCK[1]:
        return replace(NVFP4, inputs="unquantised", global_divides=True)
    size = f" of {group or block}" if strategy in ("group", "tensor_group", "block") else ""
    raise UnsupportedError(
        f"it has {number} weights with a scale per {strategy}{size}; narrowgauge runs FP8 with a scale per "
        "tensor, channel or 128 x 128 block, int4 and int8 per group or channel, NVFP4, MXFP4 and MXFP8"
    )


def _number_type(settings: Settings) -> str:
    return f"{settings.get('type', str) or 'int'}{settings.get('num_bits', int) or 8}"
