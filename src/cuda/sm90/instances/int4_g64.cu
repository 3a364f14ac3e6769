#include "cuda/formats/int4.cuh"
#include "cuda/sm90/instances.cuh"

NG_COMPILE(kInt4G64, kE4m3, kSmallM);
NG_COMPILE(kInt4G64, kE4m3, kVariableM);
NG_COMPILE(kInt4G64, kE4m3, kMoe);
NG_COMPILE(kInt4G64, kE4m3, kDecodeUp);
NG_COMPILE(kInt4G64, kE4m3, kDecodeDown);
