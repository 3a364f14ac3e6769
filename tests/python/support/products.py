"""The former names of support.gemms, for the tests that still use them."""

from support.gemms import *  # noqa: F403
from support.gemms import Gemm, random_gemm, varied_gemms

Product, random_product, varied_products = Gemm, random_gemm, varied_gemms
