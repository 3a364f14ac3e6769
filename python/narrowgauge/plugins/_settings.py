"""Finds the settings of an engine that the hooks were not written for, since any of them may change a result."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping, Set
from typing import Any

import torch

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _field_default(field: dataclasses.Field[object]) -> object:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return None if field.default is dataclasses.MISSING else field.default


@functools.cache
def _parameters(kind: type) -> dict[str, object]:
    if dataclasses.is_dataclass(kind):  # its signature would hide factories, and fields that are set later
        return {field.name: _field_default(field) for field in dataclasses.fields(kind)}
    found = inspect.signature(kind).parameters.values()
    return {p.name: None if p.default is p.empty else p.default for p in found if p.kind not in _VARIADIC}


def _defaults(kind: Any) -> Mapping[str, object]:
    # A NamedTuple comes with each call, where torch.compile may be tracing, and cannot follow `inspect`.
    if hasattr(kind, "_field_defaults"):
        return {name: kind._field_defaults.get(name) for name in kind._fields}
    return _parameters(kind)


def _is_set(value: object, default: object) -> bool:
    if value is default or (value is None and default is False):  # vLLM has flags that are None when off
        return False
    return isinstance(value, torch.Tensor) or value != default


def _reason(owner: str, unknown: Iterator[str]) -> str | None:
    found = ", ".join(unknown)
    return f"it does not know {found}, set in {owner}" if found else None


def unknown_setting(record: object, known: Set[str], kind: type | None = None) -> str | None:
    """Why to decline, if a setting beyond `known` is not at its default.

    The settings are the fields of its class (or of `kind`), or the arguments that it keeps under their names.
    """
    if record is None:
        return None
    kind = kind or type(record)
    others = ((name, default) for name, default in _defaults(kind).items() if name not in known)
    unknown = (name for name, default in others if _is_set(getattr(record, name, default), default))
    return _reason(kind.__name__, unknown)


def unknown_argument(function: str, arguments: Mapping[str, object], known: Set[str]) -> str | None:
    """Why to decline, if a keyword beyond `known` is neither None nor False."""
    others = ((name, value) for name, value in arguments.items() if name not in known)
    unknown = (name for name, value in others if value is not None and value is not False)
    return _reason(f"the call of {function}", unknown)


def unknown_parameter(
    layer: torch.nn.Module, known: Set[str], prefixes: tuple[str, ...] = ("",)
) -> str | None:
    """Why to decline, if the layer holds a tensor beyond `known`, such as a zero point. Only `prefixes` count."""
    found = (name for name, _ in layer.named_parameters() if name.startswith(prefixes))
    return _reason(type(layer).__name__, (name for name in found if name not in known))
