"""FP8 Mixture-of-Experts layers for LLM inference."""

from narrowgauge import _fakes, _library, nn  # noqa: F401  (importing _fakes registers them)
from narrowgauge._experts import Experts
from narrowgauge._library import init
from narrowgauge._moe import moe
from narrowgauge._options import Options
from narrowgauge._plans import plans
from narrowgauge._qtensor import PER_BLOCK, PER_GROUP, PER_ROW, PER_TENSOR, QTensor
from narrowgauge._quantize import quantize
from narrowgauge._route import route

__version__: str = _library.ops.version()

__all__ = [
    "PER_BLOCK",
    "PER_GROUP",
    "PER_ROW",
    "PER_TENSOR",
    "Experts",
    "Options",
    "QTensor",
    "__version__",
    "init",
    "moe",
    "nn",
    "plans",
    "quantize",
    "route",
]
