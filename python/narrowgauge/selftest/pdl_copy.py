"""A foreign kernel that uses PDL as far as the rules allow: it starts early, and triggers before it writes."""

import ctypes
import functools

import torch
from torch import Tensor

from narrowgauge.selftest.driver import launch, load_kernel

_CTAS, _THREADS = 16, 256  # few, to leave the next kernel room to start

PTX = b"""
.version 7.8
.target sm_90
.address_size 64

.visible .entry copy(.param .u64 target, .param .u64 source, .param .u64 bytes, .param .u64 nanoseconds)
{
  .reg .pred holds;
  .reg .u32 cta_id, ctas, thread, threads, value;
  .reg .u64 to, from, size, delay, now, deadline, index, step, address;

  ld.param.u64 to, [target];
  ld.param.u64 from, [source];
  ld.param.u64 size, [bytes];
  ld.param.u64 delay, [nanoseconds];
  mov.u32 cta_id, %ctaid.x;
  mov.u32 ctas, %nctaid.x;
  mov.u32 thread, %tid.x;
  mov.u32 threads, %ntid.x;
  cvt.u64.u32 index, thread;
  mad.wide.u32 index, cta_id, threads, index;
  mul.wide.u32 step, ctas, threads;

  griddepcontrol.wait;
  griddepcontrol.launch_dependents;
  mov.u64 deadline, %globaltimer;
  add.u64 deadline, deadline, delay;
DELAY:
  mov.u64 now, %globaltimer;
  setp.lt.u64 holds, now, deadline;
  @holds bra DELAY;
NEXT:
  setp.ge.u64 holds, index, size;
  @holds ret;
  add.u64 address, from, index;
  ld.volatile.u8 value, [address];
  add.u64 address, to, index;
  st.u8 [address], value;
  add.u64 index, index, step;
  bra NEXT;
}
"""


@functools.cache
def _load() -> ctypes.c_void_p:
    return load_kernel(PTX, b"copy")


def pdl_copy(target: Tensor, source: Tensor, delay_us: int = 0) -> None:
    """Of contiguous tensors, on the current stream. It needs Hopper or later."""
    parameters = target.data_ptr(), source.data_ptr(), source.nbytes, 1000 * delay_us
    launch(_load(), torch.cuda.current_stream(), *parameters, ctas=_CTAS, threads=_THREADS, pdl=True)
