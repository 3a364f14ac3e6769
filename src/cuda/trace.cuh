#pragma once
#ifdef NG_TRACING
// Each warp of each block has its own log, so tracing waits for nothing.
#define NG_TRACE(params, condition, event, value)                                                        \
  if ((params).trace && (condition)) {                                                                   \
    unsigned long long now;                                                                              \
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));                                              \
    (params).trace[((event) >= 100 ? 132 * 16 * 512 + min(blockIdx.x, 255) * 16 + (event)-100            \
                                   : (blockIdx.x * 16 + (event)) * 512 + min((int)(value) >> 3, 511))] = \
        now << 3 | ((value)&7);                                                                          \
  }
#define NG_SKIP(bit) ((params.flags & bit) != 0)
#else
#define NG_SKIP(bit) false
#define NG_TRACE(params, condition, event, value)
#endif
