#include "cuda/formats/int4.cuh"
#include "cuda/sm90/instances.cuh"

NG_COMPILE(kInt4G64, kSmallM);
NG_COMPILE(kInt4G64, kVariableM);
NG_COMPILE(kInt4G64, kMoe);
