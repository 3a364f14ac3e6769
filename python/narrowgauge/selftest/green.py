"""Streams of green contexts, which have a share of the GPU's SMs."""

import ctypes
import functools
import math
import re
from collections.abc import Iterable
from typing import Literal

import torch

from narrowgauge.selftest.driver import driver

Share = int | Literal["left-over"]

# SMs. An H100 has 12 left over after 120, which need not be neighbours.
SHARES: list[Share] = [8, "left-over", 64]

_SM_RESOURCE = _OWN_DEFAULT_STREAM = _NON_BLOCKING = 1
_LARGEST_CLUSTER = 2

_handles: set[int] = set()  # of the streams that were made here


def green_stream(share: Share) -> torch.cuda.Stream:
    """On the current device. Its context lasts as long as the process."""
    return _stream_on(torch.cuda.current_device(), share)


@functools.cache
def _stream_on(device: int, share: Share) -> torch.cuda.Stream:
    whole, taken, rest = ((ctypes.c_uint64 * 128)() for _ in range(3))  # room for a CUdevResource
    description, context, handle = (ctypes.c_void_p() for _ in range(3))
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    wanted, used = ((sms - 8) // 8 * 8, rest) if share == "left-over" else (min(share, sms // 2), taken)
    driver("cuDeviceGetDevResource", device, whole, _SM_RESOURCE)
    driver("cuDevSmResourceSplitByCount", taken, ctypes.byref(ctypes.c_uint(1)), whole, rest, 0, wanted)
    driver("cuDevResourceGenerateDesc", ctypes.byref(description), used, 1)
    driver("cuGreenCtxCreate", ctypes.byref(context), description, device, _OWN_DEFAULT_STREAM)
    driver("cuGreenCtxStreamCreate", ctypes.byref(handle), context, _NON_BLOCKING, 0)
    stream: torch.cuda.Stream = torch.cuda.ExternalStream(handle.value)
    _handles.add(stream.cuda_stream)
    return stream


def is_green(device: torch.device) -> bool:
    """Whether the current stream is one of these."""
    return bool(_handles) and device.type == "cuda" and torch.cuda.current_stream().cuda_stream in _handles


def cluster_of(plan: str) -> int:
    """The most CTAs that a plan needs at once in one GPC."""
    if plan.startswith(("sm90-gemm", "sm90-slices")):
        return math.prod(map(int, re.findall(r"(?:split_k|multicast)=(\d+)", plan)))
    return 2 if plan.startswith("sm90-convert") else 1


def runnable(plans: Iterable[str], device: torch.device) -> list[str]:
    """`ng.plans` knows no stream, and a green context refuses a forced plan that has a large cluster."""
    if not is_green(device):
        return list(plans)
    return [plan for plan in plans if cluster_of(plan) <= _LARGEST_CLUSTER]
