// Reads the C ABI's structs, whichever release their caller was compiled against.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "core/error.hpp"

namespace ng::api {

// The size of each struct as first released. A new field goes after it, never into its trailing padding.
constexpr size_t first_size(const ng_tensor&) { return 120; }
constexpr size_t first_size(const ng_context&) { return 40; }
constexpr size_t first_size(const ng_options&) { return 32; }
constexpr size_t first_size(const ng_gemm_args&) { return 80; }
constexpr size_t first_size(const ng_expert_extras&) { return 80; }
constexpr size_t first_size(const ng_moe_args&) { return 112; }
constexpr size_t first_size(const ng_masked_moe_args&) { return 80; }
constexpr size_t first_size(const ng_quantize_args&) { return 48; }
constexpr size_t first_size(const ng_act_and_mul_args&) { return 48; }
constexpr size_t first_size(const ng_route_args&) { return 64; }
constexpr size_t first_size(const ng_experts&) { return 56; }
constexpr size_t first_size(const ng_moe_block_args&) { return 152; }
constexpr size_t first_size(const ng_sort_pairs_args&) { return 104; }
constexpr size_t first_size(const ng_scatter_rows_args&) { return 48; }
constexpr size_t first_size(const ng_gather_rows_args&) { return 48; }

// An older struct gets zeros for the fields that it lacks. A newer one must not set those that we lack.
template <class Struct>
Struct read_sized(const Struct* pointer, const char* name) {
  constexpr size_t kFirst = first_size(Struct{});
  constexpr size_t kLargestPlausible = 4096;  // beyond this the field was never set: do not read that far
  static_assert(kFirst <= sizeof(Struct));
  require(pointer != nullptr, name, " is NULL; it is required");
  const size_t size = pointer->size;
  if (size == sizeof(Struct)) return *pointer;
  require(size >= kFirst && size <= kLargestPlausible, name, ".size is ", size,
          "; it must be the size of the struct, ", sizeof(Struct), " in this release");
  const std::span bytes(reinterpret_cast<const unsigned char*>(pointer), size);
  const size_t known = std::min(size, sizeof(Struct));
  require(std::ranges::all_of(bytes.subspan(known), [](unsigned char byte) { return byte == 0; }), name,
          ".size is ", size, " and it sets a field that this release does not know; bytes past ", known,
          " must be zero");
  Struct result{};
  std::memcpy(&result, pointer, known - known % alignof(Struct));  // never half of a pointer
  return result;
}

}  // namespace ng::api
