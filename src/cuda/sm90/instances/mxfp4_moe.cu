#include "cuda/formats/mxfp4.cuh"
#include "cuda/sm90/instances.cuh"

NG_COMPILE(kMxfp4, kE4m3, kMoe);
NG_COMPILE(kMxfp4, kE4m3, kDecodeUp);
NG_COMPILE(kMxfp4, kE4m3, kDecodeDown);
