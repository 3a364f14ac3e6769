"""Hands what narrowgauge lacks to a real DeepGEMM, which is imported only then."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

# The argument of each setter that has been called, for a DeepGEMM that is imported later.
settings: dict[str, Any] = {}

_real: Any = None

# What the real package is imported as, where a program has put ours in sys.modules under its name.
_DISPLACED = "_displaced_deep_gemm"


def is_displaced() -> bool:
    return getattr(sys.modules.get("deep_gemm"), "__name__", None) == __package__


def _import_displaced() -> ModuleType:
    if _DISPLACED in sys.modules:  # it is being imported, and has asked us for one of its own names
        return sys.modules[_DISPLACED]
    ours = sys.modules.pop("deep_gemm")
    try:
        found = importlib.util.find_spec("deep_gemm")
    finally:
        sys.modules["deep_gemm"] = ours
    spec = found and importlib.util.spec_from_file_location(_DISPLACED, found.origin)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("No module named 'deep_gemm'")
    module = sys.modules[_DISPLACED] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[_DISPLACED]
        raise
    return module


def _apply(module: ModuleType, setter: str, value: object) -> None:
    if value or hasattr(module, setter):  # a version that lacks a setting behaves as if it were off
        getattr(module, setter)(value)


def _load() -> None:
    global _real
    if _real is None:
        module = _import_displaced() if is_displaced() else importlib.import_module("deep_gemm")
        for setter, value in settings.items():
            _apply(module, setter, value)
        _real = module


def remember(setter: str, value: object) -> None:
    if _real is not None:
        _apply(_real, setter, value)
    settings[setter] = value


@contextmanager
def _standing_in(lack: str, refusal: type[Exception]) -> Iterator[None]:
    try:
        _load()
        yield
    # DeepGEMM asserts that it has found a CUDA toolkit.
    except (ImportError, OSError, RuntimeError, AttributeError, AssertionError) as error:
        raise refusal(f"narrowgauge lacks {lack}, and no installed DeepGEMM can stand in: {error}") from error


def _find(path: str, lack: str, refusal: type[Exception]) -> Any:
    with _standing_in(lack, refusal):
        found = _real
        for name in path.split(".")[1:]:
            found = getattr(found, name)
        return found


def submodule(name: str) -> ModuleType:
    with _standing_in(name, ModuleNotFoundError):
        return importlib.import_module(_real.__name__ + name.removeprefix("deep_gemm"))


def function(name: str, variant: str) -> Any:
    """The real DeepGEMM's function, for a `variant` of the call that narrowgauge lacks."""
    return _find(f"deep_gemm.{name}", f"deep_gemm.{name} with {variant}", NotImplementedError)


def forwarder(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module that stands in for `module`."""

    def forward(name: str) -> Any:
        if name.startswith("__") and name != "__version__":  # tools probe every module for these
            raise AttributeError(name)
        return _find(f"{module}.{name}", f"{module}.{name}", AttributeError)

    return forward
