"""What a suite is asked for. Wherever a list is empty, the suite has its own default."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from narrowgauge.bench.models import Model
from narrowgauge.bench.operands import GROUP_FORMATS, SCHEMES, Scheme, Stock

FORMATS = ("fp8", *GROUP_FORMATS)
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
        return [
            replace(SCHEMES[name], format=weights)
            for weights in self.formats
            for name in self.schemes or (fp8_defaults if weights == "fp8" else ["row"])
        ]


def require_usable(scheme: Scheme, suite: str, *depths: int, quantizes: bool = False) -> None:
    """Refuses a format where the library could not take it. `quantizes`: the call is given bf16 rows."""
    if scheme.group is None:
        return
    if quantizes and scheme.name == "block":
        raise ValueError(
            f"--scheme is block; beside {scheme.format} weights, {suite} scales by row or by tensor"
        )
    for depth in depths:
        if depth % scheme.group:
            raise ValueError(
                f"{suite} has rows of {depth} weights; {scheme.format} needs a multiple of {scheme.group}"
            )
