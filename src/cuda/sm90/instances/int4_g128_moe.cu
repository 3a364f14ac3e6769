#include "cuda/formats/int4.cuh"
#include "cuda/sm90/instances.cuh"

NG_COMPILE(kInt4G128, kMoe);
NG_COMPILE(kInt4G128, kPairUp);
NG_COMPILE(kInt4G128, kPairDown);
