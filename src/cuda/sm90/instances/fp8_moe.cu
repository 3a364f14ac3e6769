#include "cuda/formats/fp8.cuh"
#include "cuda/sm90/instances.cuh"

NG_COMPILE(kFp8, kE4m3, kMoe);
NG_COMPILE(kFp8, kE4m3, kDecodeUp);
NG_COMPILE(kFp8, kE4m3, kDecodeDown);
