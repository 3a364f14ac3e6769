"""Measures what the device can do at best, with no code of the library's."""

import contextlib
import functools
import statistics
from dataclasses import dataclass

import torch

from narrowgauge.bench.timing import Step, time_steps
from narrowgauge.bench.workload import Workload

LAUNCH_US = 1.2  # what even the shortest kernel adds to a graph

_CALLS = 4
_GPU_READ_BYTES = 2**31
_CPU_READ_BYTES = 2**26
_GPU_PRODUCTS = ((1024, 4096, 14336), (4096, 4096, 8192))  # M, N, K at which cuBLAS does well
_CPU_PRODUCT_SIZE = 512


@dataclass(frozen=True)
class Limits:
    """The fastest read and the fastest matrix product seen, and what achieved them."""

    read_tb_per_s: float
    read_by: str
    peak_tflop_per_s: float
    peak_by: str

    def time_us(self, workload: Workload) -> float:
        """The least time that the workload's calls could take, on average."""
        compute_us = workload.flop / self.peak_tflop_per_s / 1e6
        return statistics.fmean(
            max(moved / self.read_tb_per_s / 1e6 + LAUNCH_US, compute_us) for moved in workload.bytes_moved
        )


def measure_limits(device: torch.device) -> Limits:
    """Times plain reads and dense products on `device`."""
    generator = torch.Generator(device).manual_seed(0)
    return Limits(*_fastest_read(generator), *_fastest_product(generator))


def _tera_per_second(amount: int, step: Step, device: torch.device) -> float:
    times, _ = time_steps([step] * _CALLS, device, runs=1)
    return amount / times[0] / 1e6


def _fastest_read(generator: torch.Generator) -> tuple[float, str]:
    device = generator.device
    size = _GPU_READ_BYTES if device.type == "cuda" else _CPU_READ_BYTES
    values = torch.rand(size // 4, device=device, generator=generator)
    rates = [(_tera_per_second(size, values.sum, device), "torch.sum")]
    if device.type == "cuda":
        # Triton may be missing, or lack the C compiler that it needs. The result names the one that counted.
        with contextlib.suppress(Exception):
            from narrowgauge.bench.read_kernel import read_all

            rates.append((_tera_per_second(size, lambda: read_all(values), device), "a Triton kernel"))
    return max(rates)


def _fastest_product(generator: torch.Generator) -> tuple[float, str]:
    device = generator.device
    normal = functools.partial(torch.randn, device=device, generator=generator)
    if device.type == "cpu":
        square = normal(_CPU_PRODUCT_SIZE, _CPU_PRODUCT_SIZE)
        return _tera_per_second(2 * _CPU_PRODUCT_SIZE**3, lambda: square @ square, device), "float32 torch.mm"

    one = torch.ones((), device=device)
    rates = []
    for m, n, k in _GPU_PRODUCTS:
        a, b = normal(m, k).to(torch.float8_e4m3fn), normal(n, k).to(torch.float8_e4m3fn)
        product = functools.partial(
            torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
        )
        rates.append(_tera_per_second(2 * m * n * k, product, device))
    return max(rates), "FP8 torch._scaled_mm"
