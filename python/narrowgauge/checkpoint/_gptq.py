"""The settings of GPTQ, and of AWQ, which took over its tensors' names."""

from __future__ import annotations

from narrowgauge._qtensor import WHOLE_AXIS
from narrowgauge.checkpoint._config import Settings
from narrowgauge.checkpoint._patterns import Targets
from narrowgauge.checkpoint._scheme import Format, Scheme, Storage, UnsupportedError, int4_scheme, int8_scheme

# Each changes the weights' meaning, or adds to the layer.
_EXTENSIONS = ("rotation", "adapter", "is_marlin_format")
_GPTQ_LAYOUTS: dict[str, Storage] = {"gptq": "int4-gptq", "gptq_v2": "int4-gptq_v2"}
_IN_8_BITS: dict[Storage, Storage] = {"int4-gptq": "int8-gptq", "int4-gptq_v2": "int8-gptq_v2"}


def read_awq(settings: Settings) -> Format:
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, None, "gemm")
    if settings.values.get("backend") == "llm-awq":
        settings.refuse("backend", "narrowgauge reads the order of AutoAWQ's GEMM version")
    return _format("awq", settings, "int4-awq")


def read_gptq(settings: Settings) -> Format:
    older, newer = (settings.choice(key, None, *_GPTQ_LAYOUTS) for key in ("checkpoint_format", "format"))
    if older and newer and older != newer:
        settings.refuse("format", f"checkpoint_format is {older!r}, so the zero points could be either's")
    return _format("gptq", settings, _GPTQ_LAYOUTS[older or newer or "gptq"])


def _format(name: str, settings: Settings, storage: Storage) -> Format:
    # GPTQModel's patterns: the first that matches changes a module's settings. "-:" marks unquantised ones.
    dynamic = settings.section("dynamic")
    changes = {
        f"re:{pattern.removeprefix('+:')}": dynamic.section(pattern)
        for pattern, value in dynamic.values.items()
        if isinstance(value, dict) and not pattern.startswith("-:")
    }
    targets = Targets(settings, "dynamic", changes, in_order=True)

    def scheme_of(module: str, dtype: str) -> Scheme:
        if (target := targets.first(module, "")) is None:
            return _scheme(settings, storage)
        own = changes[target]
        return _scheme(Settings(own.file, settings.values | own.values, own.prefix), storage)

    try:
        _scheme(settings, storage)
    except UnsupportedError as error:
        if not any(change.values for change in changes.values()):
            return Format(name, settings.file, scheme_of, f"its {name.upper()} cannot be run: {error}")
    return Format(name, settings.file, scheme_of)


def _scheme(settings: Settings, storage: Storage) -> Scheme:
    for key in _EXTENSIONS:
        if settings.values.get(key):
            settings.refuse(key, "narrowgauge runs only checkpoints without one")
    bits = settings.get("bits", int)
    if bits not in (None, 4) and not (bits == 8 and storage in _IN_8_BITS):
        raise UnsupportedError(
            f"it has int{bits} weights; narrowgauge runs AWQ's int4, and GPTQ's int4 and int8"
        )
    group = settings.get("group_size", int) or 128
    # With one group to a row, or with static groups, the order is undone before the weights are stored.
    if settings.get("desc_act", bool) and not settings.get("static_groups", bool) and group != WHOLE_AXIS:
        raise UnsupportedError("narrowgauge does not run groups in activation order (desc_act)")
    if storage == "int4-awq":
        return int4_scheme(storage, group, settings.get("zero_point", bool) is not False)
    zero_points = settings.get("sym", bool) is False
    if bits == 8:
        return int8_scheme(_IN_8_BITS[storage], group, zero_points)
    return int4_scheme(storage, group, zero_points)
