"""A kernel that keeps whole SMs to itself, as a collective on another stream does."""

import contextlib
import ctypes
import functools
import time
from collections.abc import Callable, Iterator

import torch

from narrowgauge.selftest.driver import driver, launch, load_kernel

HOLDING = 1
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # CUfunction_attribute
MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97  # CUdevice_attribute

# CTA b sets state[1 + b] to HOLDING until the host sets state[0], or for two seconds at most.
PTX = b"""
.version 7.8
.target TARGET
.address_size 64

.visible .entry hold(.param .u64 state)
{
  .reg .pred waiting;
  .reg .u32 cta_id, released, value;
  .reg .u64 flag, mine, now, deadline;

  TRIGGER
  ld.param.u64 flag, [state];
  mov.u32 cta_id, %ctaid.x;
  mad.wide.u32 mine, cta_id, 4, flag;
  mov.u32 value, 1;
  st.volatile.u32 [mine + 4], value;
  fence.sc.sys;
  mov.u64 deadline, %globaltimer;
  add.u64 deadline, deadline, 2000000000;
WAIT:
  nanosleep.u32 20000;
  ld.volatile.u32 released, [flag];
  mov.u64 now, %globaltimer;
  setp.eq.u32 waiting, released, 0;
  setp.lt.and.u64 waiting, now, deadline, waiting;
  @waiting bra WAIT;
  mov.u32 value, 0;
  st.volatile.u32 [mine + 4], value;
  ret;
}
"""


@functools.cache
def _load(triggers: bool) -> tuple[ctypes.c_void_p, int]:
    """Returns the kernel, and the shared memory that leaves room for nothing else on its SM."""
    target, trigger = (b"sm_90", b"griddepcontrol.launch_dependents;") if triggers else (b"sm_80", b"")
    kernel = load_kernel(PTX.replace(b"TARGET", target).replace(b"TRIGGER", trigger), b"hold")
    device, shared = ctypes.c_int(), ctypes.c_int()
    driver("cuCtxGetDevice", ctypes.byref(device))
    driver("cuDeviceGetAttribute", ctypes.byref(shared), MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device)
    driver("cuFuncSetAttribute", kernel, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
    return kernel, shared.value


@contextlib.contextmanager
def holding_sms(count: int, *, ahead: bool = False) -> Iterator[Callable[[], bool]]:
    """Yields, once the SMs are taken, a function that says whether all of them still are.

    With `ahead` the kernel runs on the current stream, and lets the next one start early. That needs Hopper.
    """
    kernel, shared = _load(ahead)
    state = torch.zeros(1 + count, dtype=torch.int32, pin_memory=True)
    stream = torch.cuda.current_stream() if ahead else torch.cuda.Stream()
    torch.cuda.synchronize()
    launch(kernel, stream, state.data_ptr(), ctas=count, threads=1, shared_bytes=shared)

    def still_held() -> bool:
        return bool((state[1:] == HOLDING).all())

    try:
        stream.query()  # submits the launch, where the driver batches them
        deadline = time.monotonic() + 1
        while not still_held():
            if time.monotonic() > deadline:
                raise RuntimeError("the rival kernel did not start")
        yield still_held
    finally:
        state[0] = 1
        stream.synchronize()
