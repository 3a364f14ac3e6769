// Integer helpers and the library's bounds, for host and device code.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define NG_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define NG_HOST_DEVICE inline
#endif

namespace ng {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxTopK = 32;

template <class T, class U>
NG_HOST_DEVICE constexpr T ceil_div(T value, U divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
NG_HOST_DEVICE constexpr T round_up(T value, U multiple) {
  return static_cast<T>(ceil_div(value, multiple) * multiple);
}

// The size of a part, when `whole` is cut evenly into as few as have at most `most` each. It is at least 1.
constexpr int even_part(int64_t whole, int64_t most) {
  return static_cast<int>(ceil_div(whole, ceil_div(whole, most > 1 ? most : 1)));
}

// Unlike std::min it takes no references, so device code can give it a constant.
NG_HOST_DEVICE constexpr int least(int a, int b) { return a < b ? a : b; }

// Division is slow on a GPU. Where the host knows the divisor, this divides values below 2^31 by a
// multiplication.
struct Divisor {
  int value;
  uint32_t multiplier;
  int shift;

  static constexpr Divisor of(int value) {
    const int shift = 31 + static_cast<int>(std::bit_width(static_cast<unsigned>(value - 1)));
    return {value, static_cast<uint32_t>(ceil_div(uint64_t{1} << shift, value)), shift};
  }

  [[nodiscard]] NG_HOST_DEVICE constexpr int quotient(int dividend) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(dividend)} * multiplier >> shift);
  }
};

}  // namespace ng
