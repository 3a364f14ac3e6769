#include "cuda/sm90/instances.cuh"

NG_COMPILE(kNvfp4, kBfloat16, kSmallM);
NG_COMPILE(kNvfp4, kBfloat16, kVariableM);
NG_COMPILE(kNvfp4, kBfloat16, kMoe);
NG_COMPILE(kNvfp4, kBfloat16, kDecodeUp);
NG_COMPILE(kNvfp4, kBfloat16, kDecodeDown);
