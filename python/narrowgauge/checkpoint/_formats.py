"""What a checkpoint's settings say about how its matrices are stored.

The tensors themselves say which layers are quantised, so skip lists, whose patterns each engine matches in its
own way, matter only where they choose between schemes.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from narrowgauge._formats import NVFP4_BLOCK
from narrowgauge._qtensor import PER_BLOCK
from narrowgauge.checkpoint._compressed import read_compressed_tensors
from narrowgauge.checkpoint._config import Settings, model_type, read_config, text_config
from narrowgauge.checkpoint._files import read_json
from narrowgauge.checkpoint._gptq import read_awq, read_gptq
from narrowgauge.checkpoint._scheme import (
    MXFP4,
    MXFP8,
    NVFP4,
    PER_MX_BLOCK,
    PER_MX_GROUP,
    Format,
    Scheme,
    UnsupportedError,
)

MODELOPT_CONFIG = "hf_quant_config.json"
GPTQ_CONFIG = "quantize_config.json"

_E4M3 = ("e4m3", "e4m3fn", "float8_e4m3fn", "fp8_e4m3")
_MODELOPT = {
    "FP8": Scheme("e4m3", None, "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("e4m3", None, "dynamic"),
    "FP8_PB_WO": Scheme("e4m3", PER_BLOCK, "dynamic"),
    "FP8_BLOCK_SCALES": Scheme("e4m3", PER_BLOCK, "dynamic"),
    "MXFP8": MXFP8,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": replace(NVFP4, inputs="unquantised"),
}


def read_format(folder: Path) -> Format:
    config = read_config(folder)
    for settings in (
        config.section("quantization_config"),
        text_config(config).section("quantization_config"),
        config.section("compression_config"),
    ):
        is_modelopt = "quant_algo" in settings.values
        if settings.values.get("moe_quant_algo") and not is_modelopt:
            settings.refuse("moe_quant_algo", "narrowgauge reads it only beside ModelOpt's quantized_layers")
        if settings.values:
            # DeepSeek-V4 states it outside, or leaves it to its model code.
            text = text_config(config)
            usual = "fp4" if model_type(text).startswith("deepseek_v4") else None
            settings.values = {"expert_dtype": text.values.get("expert_dtype", usual)} | settings.values
        if is_modelopt:
            return _modelopt(settings)
        if settings.values.get("quant_method") == "modelopt" and (folder / MODELOPT_CONFIG).exists():
            break
        if settings.values:
            format = _READERS[settings.choice("quant_method", *_READERS)](settings)
            return (_with_gptq_config(folder, settings) or format) if format.name == "gptq" else format
    if (file := folder / MODELOPT_CONFIG).exists():
        return _modelopt(Settings(file, read_json(file)).section("quantization"))
    if found := _with_gptq_config(folder, Settings(config.file, {})):
        return found

    def no_scheme(module: str, dtype: str) -> Scheme:
        raise UnsupportedError("there is no quantization_config to say how")

    return Format("unquantised", config.file, no_scheme)


def _with_gptq_config(folder: Path, stated: Settings) -> Format | None:
    """The format, if GPTQ's own file adds to the settings that config.json has stated."""
    file = folder / GPTQ_CONFIG
    if not file.exists() or (own := read_json(file)).keys() <= stated.values.keys():
        return None
    settings = Settings(file, own | stated.values)
    return _READERS[settings.choice("quant_method", None, "gptq", "awq") or "gptq"](settings)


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
            return replace(MXFP4, inputs=scheme.inputs)
        return scheme

    return Format("fp8", settings.file, scheme_of)


def _mxfp4(settings: Settings) -> Format:
    return Format("mxfp4", settings.file, lambda module, dtype: MXFP4)


def _mxfp8(settings: Settings) -> Format:
    settings.choice("fmt", None, *_E4M3)
    settings.choice("weight_block_size", None, list(PER_MX_GROUP))
    settings.choice("activation_scheme", None, "dynamic")
    return Format("mxfp8", settings.file, lambda module, dtype: MXFP8)


def _w4afp8(settings: Settings) -> Format:
    experts = Scheme("int4", (1, settings.choice("group_size", None, 32, 64, 128) or 128), "static if stored")
    others = Scheme("e4m3", PER_BLOCK, "dynamic")

    def scheme_of(module: str, dtype: str) -> Scheme:
        return experts if ".experts." in f".{module}" and dtype != "F8_E4M3" else others

    return Format("w4afp8", settings.file, scheme_of)


def _modelopt(settings: Settings) -> Format:
    algorithm = _algorithm(settings, "MIXED_PRECISION")
    layers = settings.section("quantized_layers")
    names = () if algorithm in _MODELOPT else layers.values
    listed = {name: _algorithm(layers.section(name), "W4A8_AWQ") for name in names}
    if (of_experts := settings.values.get("moe_quant_algo")) and of_experts not in (
        algorithm,
        *listed.values(),
    ):
        settings.refuse("moe_quant_algo", "neither quant_algo nor quantized_layers has it")
    if algorithm in _MODELOPT:
        return Format("modelopt", settings.file, lambda module, dtype: _MODELOPT[algorithm])
    if set(listed.values()) <= {"W4A8_AWQ", "FP8_BLOCK_SCALES"}:
        return _w4afp8(settings)
    # A conversion of an FP8 checkpoint's experts leaves its other layers, and their settings, as they were.
    others = _fp8(settings) if settings.values.get("quant_method") == "fp8" else None

    def scheme_of(module: str, dtype: str) -> Scheme:
        name = module
        while name and name not in listed:  # an entry may name all the experts of a layer
            name = name.rpartition(".")[0]
        if name:
            return _MODELOPT.get(listed[name]) or _w4afp8(layers.section(name)).scheme_of(module, dtype)
        if others is None:
            raise UnsupportedError("quantized_layers does not list it")
        return others.scheme_of(module, dtype)

    return Format("modelopt", settings.file, scheme_of)


def _algorithm(settings: Settings, other: str) -> str:
    algorithm: str = settings.choice("quant_algo", *_MODELOPT, other)
    if algorithm.endswith("NVFP4"):
        settings.choice("group_size", None, NVFP4_BLOCK[1])
    return algorithm


_READERS = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "mxfp8": _mxfp8,
    "w4afp8": _w4afp8,
    "compressed-tensors": read_compressed_tensors,
    "awq": read_awq,
    "gptq": read_gptq,
    "modelopt": _modelopt,
}
