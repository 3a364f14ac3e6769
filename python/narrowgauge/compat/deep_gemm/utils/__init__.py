"""DeepGEMM's alignment, layout and cast helpers."""

from narrowgauge.compat.deep_gemm import _upstream
from narrowgauge.compat.deep_gemm.utils import layout, math
from narrowgauge.compat.deep_gemm.utils.layout import *  # noqa: F403
from narrowgauge.compat.deep_gemm.utils.math import *  # noqa: F403

__getattr__ = _upstream.forwarder("deep_gemm.utils")

__all__ = ["layout", "math"]
__all__ += layout.__all__
__all__ += math.__all__
