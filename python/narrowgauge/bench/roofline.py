"""Measures what the device can do at best, with no code of the library's."""

import contextlib
import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from narrowgauge.bench.timing import replay_of
from narrowgauge.bench.workload import Step

LAUNCH_US = 1.2  # what even the shortest kernel adds to a graph

_CALLS = 4
_GPU_READ_BYTES = 2**31
_CPU_READ_BYTES = 2**26
_GPU_GEMMS = ((1024, 4096, 14336), (4096, 4096, 8192))  # M, N, K at which cuBLAS does well
_CPU_GEMM_SIZE = 512


@dataclass(frozen=True)
class Roofline:
    """The fastest read, GEMM and copy seen, and what achieved them."""

    read_tb_per_s: float
    read_by: str
    peak_tflop_per_s: float
    peak_by: str
    copy_tb_per_s: float  # of bytes read and written
    copy_by: str

    def time_us(self, bytes_moved: Sequence[int], flop: int) -> float:
        """The least time that some calls could take, on average. One without FLOP is bound as a copy is."""
        compute_us = flop / self.peak_tflop_per_s / 1e6
        bandwidth = self.read_tb_per_s if flop else self.copy_tb_per_s
        return statistics.fmean(max(moved / bandwidth / 1e6 + LAUNCH_US, compute_us) for moved in bytes_moved)


def measure_roofline(device: torch.device) -> Roofline:
    """Times plain reads, dense GEMMs and copies on `device`."""
    generator = torch.Generator(device).manual_seed(0)
    size = _GPU_READ_BYTES if device.type == "cuda" else _CPU_READ_BYTES
    values = torch.rand(size // 4, device=device, generator=generator)
    return Roofline(*_fastest_read(values), *_fastest_gemm(generator), *_fastest_copy(values))


def _tera_per_second(amount: int, step: Step, device: torch.device) -> float:
    return amount / replay_of([step] * _CALLS, device).times_us(runs=1)[0] / 1e6


def _fastest_copy(values: torch.Tensor) -> tuple[float, str]:
    source, target = values.chunk(2)
    copies = {
        "Tensor.copy_": lambda: target.copy_(source),
        "torch.neg": lambda: torch.neg(source, out=target),
    }
    return max((_tera_per_second(values.nbytes, copy, values.device), name) for name, copy in copies.items())


def _fastest_read(values: torch.Tensor) -> tuple[float, str]:
    device, size = values.device, values.nbytes
    rates = [(_tera_per_second(size, values.sum, device), "torch.sum")]
    if device.type == "cuda":
        # Triton may be missing, or lack the C compiler that it needs. The result names the one that counted.
        with contextlib.suppress(Exception):
            from narrowgauge.bench.read_kernel import read_all

            rates.append((_tera_per_second(size, lambda: read_all(values), device), "a Triton kernel"))
    return max(rates)


def _fastest_gemm(generator: torch.Generator) -> tuple[float, str]:
    device = generator.device
    normal = functools.partial(torch.randn, device=device, generator=generator)
    if device.type == "cpu":
        square = normal(_CPU_GEMM_SIZE, _CPU_GEMM_SIZE)
        return _tera_per_second(2 * _CPU_GEMM_SIZE**3, lambda: square @ square, device), "float32 torch.mm"

    one = torch.ones((), device=device)
    rates = []
    for m, n, k in _GPU_GEMMS:
        a, b = normal(m, k).to(torch.float8_e4m3fn), normal(n, k).to(torch.float8_e4m3fn)
        gemm = functools.partial(
            torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
        )
        rates.append(_tera_per_second(2 * m * n * k, gemm, device))
    return max(rates), "FP8 torch._scaled_mm"
