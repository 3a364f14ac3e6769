#include "cpu/kernels.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace ng::cpu {

using plan::InstructionSet;

#ifdef __x86_64__

constexpr std::array kKernels{&kPortableKernels, &kAvx2Kernels, &kAvx512Kernels};  // by InstructionSet

InstructionSet best_instruction_set() {
  // Older compilers have no name for F16C in __builtin_cpu_supports.
  unsigned unused = 0;
  unsigned features = 0;
  const bool f16c = __get_cpuid(1, &unused, &unused, &features, &unused) != 0 && (features & bit_F16C) != 0;
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !f16c)
    return InstructionSet::kPortable;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  return avx512 ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
}

#else

constexpr std::array kKernels{&kPortableKernels};

InstructionSet best_instruction_set() { return InstructionSet::kPortable; }

#endif

Kernel kernel_for(InstructionSet instructions, WeightFormat format) {
  return kKernels.at(static_cast<size_t>(instructions))->at(static_cast<size_t>(format));
}

}  // namespace ng::cpu
