"""Which devices the library can serve here, and which one the commands use."""

from dataclasses import dataclass

import torch

from narrowgauge._library import describe_device


@dataclass(frozen=True)
class Probe:
    """A device, and either its back end or the reason why it has none."""

    device: torch.device
    usable: bool
    detail: str


def probe(device: torch.device) -> Probe:
    """A GPU is usable if both the library and torch can use it."""
    try:
        back_end = describe_device(device)
    except RuntimeError as error:
        return Probe(device, False, str(error))
    if device.type == "cuda" and not torch.cuda.is_available():
        reason = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        return Probe(device, False, f"torch {torch.__version__} {reason}")
    return Probe(device, True, back_end)


def probe_all() -> list[Probe]:
    """Every GPU and then the CPU. The first GPU is asked for even if there is none, to learn why."""
    gpus = [torch.device("cuda", index) for index in range(max(torch.cuda.device_count(), 1))]
    return [probe(device) for device in (*gpus, torch.device("cpu"))]


def default_device(probes: list[Probe]) -> tuple[torch.device, str]:
    """The first usable device, and why it is the one."""
    device = next(found.device for found in probes if found.usable)
    if device.type == "cuda":
        return device, "the first GPU that the library serves"
    return device, f"no GPU can be used: {probes[0].detail}"


def choose_device(name: str | None) -> torch.device:
    """The device that a --device option names, or the default one."""
    if name is None:
        return default_device(probe_all())[0]
    kind, colon, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and (index.isdecimal() or not colon)):
        raise ValueError(f"--device is {name!r}; it must be cpu, cuda or cuda:N")
    found = probe(torch.device("cpu") if name == "cpu" else torch.device("cuda", int(index or 0)))
    if not found.usable:
        raise ValueError(f"--device is {name}, which cannot be used: {found.detail}")
    return found.device
