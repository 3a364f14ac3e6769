"""8-bit and 4-bit GEMMs and Mixture-of-Experts layers for LLM inference."""

from narrowgauge import _fakes, _library, nn  # noqa: F401  (importing _fakes registers them)
from narrowgauge._activation import act_and_mul
from narrowgauge._block import moe_block
from narrowgauge._experts import Experts
from narrowgauge._gemm import gemm, grouped_gemm, linear, masked_gemm
from narrowgauge._int4 import pack_int4, quantize_int4
from narrowgauge._library import init
from narrowgauge._moe import masked_moe, moe
from narrowgauge._mxfp4 import quantize_mxfp4
from narrowgauge._options import Options
from narrowgauge._plans import plans
from narrowgauge._qtensor import PER_BLOCK, PER_GROUP, PER_ROW, PER_TENSOR, QTensor
from narrowgauge._quantize import quantize
from narrowgauge._route import Router, route

__version__: str = _library.ops.version()

__all__ = [
    "PER_BLOCK",
    "PER_GROUP",
    "PER_ROW",
    "PER_TENSOR",
    "Experts",
    "Options",
    "QTensor",
    "Router",
    "__version__",
    "act_and_mul",
    "gemm",
    "grouped_gemm",
    "init",
    "linear",
    "masked_gemm",
    "masked_moe",
    "moe",
    "moe_block",
    "nn",
    "pack_int4",
    "plans",
    "quantize",
    "quantize_int4",
    "quantize_mxfp4",
    "route",
]
