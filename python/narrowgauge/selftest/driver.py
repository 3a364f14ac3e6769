"""CUDA's driver, for what torch does not offer. Kernels are PTX, so that they need no toolkit."""

import ctypes
import functools
from typing import ClassVar

import torch

_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # CUlaunchAttributeID


class _Attribute(ctypes.Structure):  # CUlaunchAttribute
    _fields_: ClassVar = [("id", ctypes.c_uint64), ("value", ctypes.c_int * 16)]


class _Config(ctypes.Structure):  # CUlaunchConfig
    _fields_: ClassVar = [
        ("grid", ctypes.c_uint * 3),
        ("cta", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    ]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def driver(function: str, *args: object) -> None:
    status = getattr(_library(), function)(*args)
    if status != 0:
        raise RuntimeError(f"{function} returned {status}")


def has_pdl(device: torch.device) -> bool:
    """Whether a kernel can start before its stream's previous one has ended."""
    return torch.cuda.get_device_capability(device) >= (9, 0)


def load_kernel(ptx: bytes, name: bytes) -> ctypes.c_void_p:
    torch.cuda.synchronize()  # makes torch's context current
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    driver("cuModuleLoadData", ctypes.byref(module), ptx)
    driver("cuModuleGetFunction", ctypes.byref(kernel), module, name)
    return kernel


def launch(
    kernel: ctypes.c_void_p,
    stream: torch.cuda.Stream,
    *parameters: int,
    ctas: int,
    threads: int,
    shared_bytes: int = 0,
    pdl: bool = False,
) -> None:
    """Each parameter has 64 bits."""
    values = [ctypes.c_uint64(parameter) for parameter in parameters]
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    attribute = _Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
    config = _Config(
        (ctas, 1, 1), (threads, 1, 1), shared_bytes, stream.cuda_stream, ctypes.pointer(attribute), int(pdl)
    )
    driver("cuLaunchKernelEx", ctypes.byref(config), kernel, addresses, None)
