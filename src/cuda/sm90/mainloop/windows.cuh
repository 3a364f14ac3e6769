// Which MXFP4 scales a row can fold: those in a window of twelve binades. The window moves when a group falls
// outside it, and what still does not fit is multiplied without the tensor cores. Both are rare, and depend
// on the row alone. A move scales the row's sums by a power of two, so it changes no bit of the result.
#pragma once

#include "cuda/formats/mxfp4.cuh"
#include "cuda/sm90/mainloop/k_walk.cuh"

namespace ng::sm90 {

using Mxfp4 = gpu::Traits<WeightFormat::kMxfp4>;

// Of a thread's two rows in one half.
class Windows {
 public:
  // A window moves only to scales from 2^-40 to 2^10, so that sums in its unit stay within FP32's range. If
  // any other falls outside it, the row is anchored to a unit of 1 from then on.
  static constexpr int kLeastScale = 127 - 40, kMostScale = 127 + 10;
  static constexpr int kHeadroom = 3;  // above the largest scale that has been seen

  __device__ __forceinline__ void open(const RowScales& rows, int half, const KTileScales& scales) {
    uint32_t top = *rows.address<Mxfp4>(half, 0, scales) | *rows.address<Mxfp4>(half, 1, scales) << 16;
    top = __vmaxu2(top, __shfl_xor_sync(gpu::kWholeWarp, top, 1));
    top = __vimax3_u16x2(top, __shfl_xor_sync(gpu::kWholeWarp, top, 2), kLeastScale * kBoth);
    floors_ = __vminu2(top, kMostScale * kBoth) - (Mxfp4::kMostRise - kHeadroom) * kBoth;
  }

  // Of a scale above the window's floor.
  __device__ __forceinline__ int rise(int row, int scale) const {
    int result;  // scale - floor
    asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(result) : "r"(floors_), "r"(0xFF << 16 * row), "r"(scale));
    return result;
  }
  __device__ __forceinline__ static bool holds(int rise) {
    return static_cast<unsigned>(rise) <= Mxfp4::kMostRise;
  }

  __device__ __forceinline__ void move(int row, int binades) { floors_ += binades * (1 << 16 * row); }
  __device__ __forceinline__ void anchor(int row, bool now) { floors_ |= now ? 0x100 << 16 * row : 0; }
  __device__ __forceinline__ bool is_anchored(int row) const { return (floors_ & 0x100 << 16 * row) != 0; }
  __device__ __forceinline__ int floor(int row) const { return static_cast<int>(floors_ >> 16 * row & 0xFF); }
  __device__ __forceinline__ float2 units() const {
    return {power_of_two(unit_exponent(0)), power_of_two(unit_exponent(1))};
  }
  __device__ __forceinline__ int unit_exponent(int row) const {
    return floor(row) - 127 + Mxfp4::kNaturalRise;
  }

  __device__ __forceinline__ static float power_of_two(int exponent) {
    return __int_as_float((127 + exponent) << 23);
  }

 private:
  static constexpr uint32_t kBoth = 0x10001;
  uint32_t floors_;  // 16 bits for each: its least e8m0 byte, and above that whether it is anchored
};

// A thread's group of weights in its two rows of one half.
struct OwnGroups {
  static constexpr int kHalfBytes = kHalfN * Mxfp4::kRowBytes;
  uint4 stored[2];
  int rises[2];

  // In the 64-byte swizzle.
  __device__ __forceinline__ static int offset(int row, int group) {
    return row * Mxfp4::kRowBytes + (group ^ row / 2 % 4) * 16;
  }
  __device__ __forceinline__ static int offset(int warp) {
    const int lane = lane_index();
    return 16 * warp * Mxfp4::kRowBytes + offset(lane / 4, lane % 4);
  }

  __device__ __forceinline__ void load(const uint8_t* own, const RowScales& rows, int half,
                                       const KTileScales& scales, const Windows& windows) {
#pragma unroll
    for (int r = 0; r < 2; ++r) rises[r] = windows.rise(r, *rows.address<Mxfp4>(half, r, scales));
#pragma unroll
    for (int r = 0; r < 2; ++r)
      stored[r] = *reinterpret_cast<const uint4*>(own + half * kHalfBytes + 8 * r * Mxfp4::kRowBytes);
  }

  __device__ __forceinline__ bool fit() const { return Windows::holds(rises[0]) & Windows::holds(rises[1]); }

  // Zeros decode rightly at any rise.
  __device__ __forceinline__ void decode(Fragment<kTileK>& fragment) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const gpu::NibbleTable table = Mxfp4::folded(rises[r]);
      const uint32_t words[] = {stored[r].x, stored[r].y, stored[r].z, stored[r].w};
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint2 eight = table.decode8(words[step]);
        fragment.steps[step][r] = eight.x;
        fragment.steps[step][2 + r] = eight.y;
      }
    }
    pin(fragment);
  }
};

// A group's unscaled weights times a token's values. Both are in the stage.
__device__ __forceinline__ float multiply_group(const uint8_t* weights, const uint8_t* tokens, int token,
                                                int group) {
  float sum = 0.0F;
#pragma unroll 1
  for (int word = 0; word < 8; ++word) {
    const uint32_t four_weights =
        Mxfp4::folded(Mxfp4::kNaturalRise).decode4(reinterpret_cast<const uint16_t*>(weights)[word]);
    const uint32_t four_values = *reinterpret_cast<const uint32_t*>(tokens + token * kTokenBytes +
                                                                    (word ^ token % 8) * 16 + 4 * group);
#pragma unroll
    for (int shift = 0; shift < 32; shift += 16) {
      const float2 a = gpu::unpack_e4m3(four_weights >> shift), b = gpu::unpack_e4m3(four_values >> shift);
      sum = fmaf(a.y, b.y, fmaf(a.x, b.x, sum));
    }
  }
  return sum;
}

// Adds what the groups that `far` names contribute. It has a bit for each lane of the warp, in each row.
template <int kSize, bool kTokenScales, class Tile>
__device__ __forceinline__ void add_far_groups(Tile& tile, int half, uint2 far, int2 own_scales,
                                               const Windows& windows, int rows, const KTileScales& scales,
                                               const uint8_t* stage) {
#pragma unroll 1
  for (int i = 0; i < kSize && i / 4 * 8 < rows; ++i) {
    const int r = i / 2 % 2, token = tile.own_m() + i / 4 * 8 + i % 2;
    const uint32_t lanes = r == 0 ? far.x : far.y;
    float sum = -0.0F;
#pragma unroll 1
    for (int group = 0; group < 4; ++group) {
      if ((lanes & 0x11111111 << group) == 0) continue;
      const uint8_t* weights = stage + OwnGroups::offset(half * kHalfN + tile.own_n() + 8 * r, group);
      float part = multiply_group(weights, stage + Tile::kTileN * Mxfp4::kRowBytes, token, group);
      if (kTokenScales) part *= scales.token(token);
      part *= gpu::decode_e8m0(__shfl_sync(gpu::kWholeWarp, r == 0 ? own_scales.x : own_scales.y, group, 4));
      sum += (lanes >> ((lane_index() & -4) + group) & 1) != 0 ? part : -0.0F;
    }
    sum *= Windows::power_of_two(-windows.unit_exponent(r));
#pragma unroll
    for (int j = 0; j < kSize; ++j) tile.accum[half * tile.kHalfSize + j] += j == i ? sum : -0.0F;
  }
}

// By a whole warp, if any of its groups is outside its window. Afterwards those that are hold only zeros.
template <int kSize, bool kTokenScales, class Tile>
__device__ __forceinline__ void refit(Tile& tile, int half, OwnGroups& groups, Windows& windows,
                                      const TileShape& shape, const KTileScales& scales,
                                      const uint8_t* stage) {
  int own_scales[2], moves[2];
  uint32_t far[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const uint4 bits = groups.stored[r];
    const int scale = own_scales[r] = groups.rises[r] + windows.floor(r);
    const bool matters = ((bits.x | bits.y | bits.z | bits.w) & 0x77777777) != 0 || scale == 255;
    // The quad's largest scale, and 255 less its smallest.
    uint32_t range = matters ? scale | (255 - scale) << 16 : 0;
    range = __vmaxu2(range, __shfl_xor_sync(gpu::kWholeWarp, range, 1));
    range = __vmaxu2(range, __shfl_xor_sync(gpu::kWholeWarp, range, 2));
    const int largest = range & 0xFFFF, smallest = 255 - (range >> 16);
    const int top = windows.rise(r, largest), bottom = windows.rise(r, smallest);
    // Which rows share this call depends on the tile, so one that fits must be left as it is.
    const bool fits = range == 0 || (Windows::holds(top) && Windows::holds(bottom));
    windows.anchor(r, !fits && (largest > Windows::kMostScale || smallest < Windows::kLeastScale));
    moves[r] =
        fits ? 0 : max(top, min(top + Windows::kHeadroom, bottom + Mxfp4::kMostRise)) - Mxfp4::kMostRise;
    if (windows.is_anchored(r)) moves[r] = -windows.unit_exponent(r);
    windows.move(r, moves[r]);
    groups.rises[r] -= moves[r];
    const bool is_far = matters && !Windows::holds(groups.rises[r]);
    if (is_far) groups.stored[r] = {};
    far[r] = __ballot_sync(gpu::kWholeWarp, is_far);
  }
  tile.template scale_rows<kSize>(half, {Windows::power_of_two(-moves[0]), Windows::power_of_two(-moves[1])});
  if ((far[0] | far[1]) != 0)
    add_far_groups<kSize, kTokenScales>(tile, half, {far[0], far[1]}, {own_scales[0], own_scales[1]}, windows,
                                        shape.rows, scales, stage);
}

}  // namespace ng::sm90
