#include "cuda/sm90/instances.cuh"

NG_COMPILE(kInt4G32, kBfloat16, kSmallM);
NG_COMPILE(kInt4G32, kBfloat16, kVariableM);
NG_COMPILE(kInt4G32, kBfloat16, kMoe);
NG_COMPILE(kInt4G32, kBfloat16, kDecodeUp);
NG_COMPILE(kInt4G32, kBfloat16, kDecodeDown);
