#include "cpu/product.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace ng::cpu {

using plan::InstructionSet;

#ifdef __x86_64__

namespace {

// Older compilers have no name for F16C in __builtin_cpu_supports.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

}  // namespace

InstructionSet best_instruction_set() {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c()) {
    return InstructionSet::kPortable;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  return avx512 ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
}

void multiply(InstructionSet instructions, const Product& product) {
  switch (instructions) {
    case InstructionSet::kAvx512:
      return multiply_avx512(product);
    case InstructionSet::kAvx2:
      return multiply_avx2(product);
    case InstructionSet::kPortable:
      return multiply_portable(product);
  }
}

#else

InstructionSet best_instruction_set() { return InstructionSet::kPortable; }

void multiply(InstructionSet /*instructions*/, const Product& product) { multiply_portable(product); }

#endif

}  // namespace ng::cpu
