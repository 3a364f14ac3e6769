#include "cuda/sm90/instances.cuh"

NG_COMPILE(kInt4G32, kFloat16, kSmallM);
NG_COMPILE(kInt4G32, kFloat16, kVariableM);
NG_COMPILE(kInt4G32, kFloat16, kMoe);
NG_COMPILE(kInt4G32, kFloat16, kDecodeUp);
