#include "cuda/formats/mxfp8.cuh"
#include "cuda/sm90/instances.cuh"

NG_COMPILE(kMxfp8, kE4m3, kSmallM);
NG_COMPILE(kMxfp8, kE4m3, kVariableM);
NG_COMPILE(kMxfp8, kE4m3, kMoe);
NG_COMPILE(kMxfp8, kE4m3, kDecodeUp);
NG_COMPILE(kMxfp8, kE4m3, kDecodeDown);
