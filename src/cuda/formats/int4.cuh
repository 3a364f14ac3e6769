// int4 weights become e4m3 integers in registers, straight from the order in which checkpoints store them.
#pragma once

#include "cuda/formats/nibbles.cuh"

namespace ng::gpu {

template <WeightFormat kWeights>
requires(info_of(kWeights).decoder == Decoder::kInt4) struct Traits<kWeights> : Sizes<kWeights>, NibbleTable {
  // 0 to 7, and -8 to -1
  __device__ __forceinline__ Traits()
      : NibbleTable{0x44403800 * one(), 0x4E4C4A48, 0x65666768 * one(), 0x5C606264} {}
};

}  // namespace ng::gpu
