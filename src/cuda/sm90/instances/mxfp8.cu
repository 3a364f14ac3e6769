#include "cuda/formats/mxfp8.cuh"
#include "cuda/sm90/instances.cuh"

NG_COMPILE(kMxfp8, kSmallM);
NG_COMPILE(kMxfp8, kVariableM);
NG_COMPILE(kMxfp8, kMoe);
NG_COMPILE(kMxfp8, kPairUp);
NG_COMPILE(kMxfp8, kPairDown);
