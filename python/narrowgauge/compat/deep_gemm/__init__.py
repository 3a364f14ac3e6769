"""DeepGEMM v2's FP8 inference API: `import narrowgauge.compat.deep_gemm as deep_gemm`.

Every other name and submodule, and every variant of a call that narrowgauge lacks, goes to an installed DeepGEMM.
"""

from narrowgauge.compat.deep_gemm import _submodules, _upstream, utils
from narrowgauge.compat.deep_gemm._gemms import (
    fp8_gemm_nt,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
)
from narrowgauge.compat.deep_gemm._settings import (
    get_deterministic_algorithms,
    get_num_sms,
    get_pdl,
    set_num_sms,
    set_pdl,
    use_deterministic_algorithms,
)
from narrowgauge.compat.deep_gemm.utils import *  # noqa: F403

fp8_fp4_gemm_nt = fp8_gemm_nt
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked

__getattr__ = _upstream.forwarder("deep_gemm")
_submodules.install()

__all__ = [
    "fp8_fp4_gemm_nt",
    "fp8_gemm_nt",
    "fp8_m_grouped_gemm_nt_masked",
    "get_deterministic_algorithms",
    "get_num_sms",
    "get_pdl",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "set_num_sms",
    "set_pdl",
    "use_deterministic_algorithms",
    "utils",
]
__all__ += utils.__all__
