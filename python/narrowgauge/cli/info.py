"""Say which back end this machine gets, and why."""

import torch

import narrowgauge as ng
from narrowgauge._library import library_path
from narrowgauge.cli.devices import default_device, probe_all


def run() -> int:
    """Prints a line for each fact."""
    probes = probe_all()
    device, why = default_device(probes)
    facts = {
        "narrowgauge": f"{ng.__version__} ({library_path()})",
        "torch": f"{torch.__version__} ({f'CUDA {torch.version.cuda}' if torch.version.cuda else 'no CUDA'})",
        **{
            str(found.device): found.detail if found.usable else f"unusable: {found.detail}"
            for found in probes
        },
        "default": f"{device} ({why})",
    }
    for name, fact in facts.items():
        print(f"{name:<13}{fact}")
    return 0
