"""The float64 model, which `narrowgauge selftest` shares."""

from narrowgauge.selftest.reference import *  # noqa: F403
from narrowgauge.selftest.reference import gemm

product = gemm  # its former name
