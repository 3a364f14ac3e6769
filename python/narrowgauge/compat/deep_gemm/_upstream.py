"""Hands what narrowgauge lacks to a real DeepGEMM, which is imported only then."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

# The argument of each setter that has been called, for a DeepGEMM that is imported later.
settings: dict[str, Any] = {}

_real: Any = None


def _load() -> None:
    global _real
    if _real is None:
        module = importlib.import_module("deep_gemm")
        if module.__name__.startswith("narrowgauge"):
            raise ImportError("the name deep_gemm stands for narrowgauge's own module")
        for setter, value in settings.items():
            getattr(module, setter)(value)
        _real = module


def remember(setter: str, value: object) -> None:
    if _real is not None:
        getattr(_real, setter)(value)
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
        found = sys.modules["deep_gemm"]
        for name in path.split(".")[1:]:
            found = getattr(found, name)
        return found


def submodule(name: str) -> ModuleType:
    with _standing_in(name, ModuleNotFoundError):
        return importlib.import_module(name)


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
