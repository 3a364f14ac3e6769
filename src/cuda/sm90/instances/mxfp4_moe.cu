#include "cuda/formats/mxfp4.cuh"
#include "cuda/sm90/instances.cuh"

NG_COMPILE(kMxfp4, kMoe);
NG_COMPILE(kMxfp4, kPairUp);
NG_COMPILE(kMxfp4, kPairDown);
