"""Loads the compiled library, and asks it about devices."""

from pathlib import Path

import torch

Device = torch.device | str | int

_FOLDER = Path(__file__).resolve().parent / "lib"
_CPU = -1  # NG_CPU


def _load() -> None:
    binding = _FOLDER / "libnarrowgauge_torch.so"
    if not binding.exists():
        raise ImportError(f"{binding} is missing; in a checkout, `make build` makes it")
    if torch.__version__ < "2.11.0a0":  # compares as a version
        raise ImportError(f"torch is version {torch.__version__}; narrowgauge needs 2.11 or later")
    torch.ops.load_library(str(binding))


_load()
ops = torch.ops.narrowgauge


def library_path() -> Path:
    """The shared library that exports the C ABI."""
    return _FOLDER / "libnarrowgauge.so"


def _device_number(device: Device) -> int:
    if not isinstance(device, Device):
        raise TypeError(f"device is {device!r}; it must be a torch.device, a string or a CUDA index")
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}; it must be the CPU or a CUDA device")
    if parsed.type == "cpu":
        return _CPU
    if parsed.index is not None:
        return parsed.index
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def init(device: Device) -> None:
    """Loads every kernel for `device` now; otherwise the first call on it does."""
    ops.init(_device_number(device))


def describe_device(device: Device) -> str:
    """Names the back end that serves `device`. Raises RuntimeError, with the reason, where none does."""
    number = _device_number(device)
    try:
        return str(ops.describe_device(number))
    except ValueError as error:
        raise RuntimeError(str(error)) from None
