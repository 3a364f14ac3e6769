"""What a suite is asked for. Wherever a list is empty, the suite has its own default."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from narrowgauge.bench.models import Model, find_model
from narrowgauge.bench.operands import GROUP_FORMATS, SCHEMES, Scheme, Stock

FORMATS = ("fp8", *GROUP_FORMATS)
_WEIGHT_ONLY_FORMATS = tuple(name for name, format in GROUP_FORMATS.items() if format.global_scale)
_LEAST_DEPTH = 32  # 4-bit weights in 16 bytes, which rows are aligned to
_FEWEST_COLD_BYTES = 200_000_000  # four times an H100's L2
_FEWEST_L2_FILLS = 3  # Ada and Blackwell cards have up to 126 MB of L2


@dataclass(frozen=True)
class Request:
    """The choices that shape a suite's tables, and where their operands come from."""

    stock: Stock
    sizes: Sequence[int] = ()
    formats: Sequence[str] = ("fp8",)
    schemes: Sequence[str] = ()
    models: Sequence[Model] = ()
    tp: int | None = None  # for a suite's own models
    routing: str = "uniform"
    shapes: Sequence[tuple[int, int]] = ()  # N and K
    counts: Sequence[str] = ()
    columns: Sequence[int] = ()

    @property
    def on_gpu(self) -> bool:
        """The CPU's defaults are small."""
        return self.stock.device.type == "cuda"

    @property
    def cold_bytes(self) -> int:
        """Of weights that a workload should cycle through."""
        if not self.on_gpu:
            return 0
        l2_bytes: int = torch.cuda.get_device_properties(self.stock.device).L2_cache_size
        return max(_FEWEST_COLD_BYTES, _FEWEST_L2_FILLS * l2_bytes)

    def chosen_schemes(self, *fp8_defaults: str) -> list[Scheme]:
        """Each format in each scheme. Except for FP8, a scheme says only how activations are scaled."""
        defaults = {"fp8": fp8_defaults} | dict.fromkeys(_WEIGHT_ONLY_FORMATS, ("bf16",))
        return [
            replace(SCHEMES[name], format=weights)
            for weights in self.formats
            for name in self.schemes or defaults.get(weights, ["row"])
        ]

    def chosen_models(self, *gpu_defaults: str) -> Sequence[Model]:
        """The defaults are presets."""
        return self.models or [
            find_model(name, self.tp) for name in (gpu_defaults if self.on_gpu else ["small"])
        ]


def other_schemes(scheme: Scheme) -> dict[str, Scheme]:
    """What a format is timed beside: block-scaled FP8, or if it is weight-only, itself with FP8 activations."""
    if not scheme.weight_only:
        return {} if scheme.format == "fp8" else {"fp8": SCHEMES["block"]}
    if scheme.format in _WEIGHT_ONLY_FORMATS:
        return {}
    return {
        "fp8 inputs": replace(SCHEMES["block" if scheme.format == "fp8" else "row"], format=scheme.format)
    }


def require_usable(scheme: Scheme, suite: str, *depths: int, quantizes: bool = False) -> None:
    """Refuses a format where the library could not take it. `quantizes`: the call is given bf16 rows."""
    if scheme.group is None:
        return
    if quantizes and scheme.name == "block":
        raise ValueError(
            f"--scheme is block; beside {scheme.format} weights, {suite} scales by row or by tensor"
        )
    if scheme.format in _WEIGHT_ONLY_FORMATS and not scheme.weight_only:
        raise ValueError(f"--scheme is {scheme.name}; beside {scheme.format} weights it must be bf16")
    multiple = max(scheme.group, _LEAST_DEPTH)
    for depth in depths:
        if depth % multiple:
            raise ValueError(
                f"{suite} has rows of {depth} weights; {scheme.format} needs a multiple of {multiple}"
            )
