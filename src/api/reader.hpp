// Checks a call's arguments and turns them into the parts of a problem.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "api/kinds.hpp"
#include "core/error.hpp"
#include "core/footprint.hpp"
#include "core/problem.hpp"

namespace ng::api {

using Axes = std::array<int64_t, NG_MAX_RANK>;  // groups, rows, cols

// A view with what error messages say of it. The default is an absent optional tensor.
struct Tensor : Weights {
  const char* name = "";
  int rank = 0;
  std::array<int64_t, 2> block{};  // as declared; zero without scales, and `format` then means nothing

  [[nodiscard]] bool empty() const { return groups == 0 || rows == 0 || cols == 0; }
  [[nodiscard]] bool has_scales() const { return block[0] != 0; }
};

inline constexpr int64_t kAny = -1;  // in a Shape

struct Shape {
  const char* meaning;  // in letters, as in "[T, H]"
  int min_rank, max_rank;
  Axes lengths{kAny, kAny, kAny};
};

constexpr Shape any_shape(int rank) { return {"", rank, rank}; }
inline constexpr Shape kMatrices{"", 2, 3};

constexpr Shape shape(const char* meaning, std::initializer_list<int64_t> lengths) {
  const auto rank = static_cast<int>(lengths.size());
  Shape result{meaning, rank, rank};
  std::ranges::copy(lengths, result.lengths.end() - rank);
  return result;
}

// The shape of `model`, but with `cols` columns.
constexpr Shape rows_of(const char* meaning, const Tensor& model, int64_t cols) {
  return {meaning, model.rank, model.rank, {model.groups, model.rows, cols}};
}

// Checks as far as a query can, and notes the memory that it sees for check_memory.
class Reader {
 public:
  // Elements of less than a byte must be in aligned rows (see below), so a tensor is made of whole bytes.
  Tensor tensor(const ng_tensor* given, const char* name, const Kind& kind, const Shape& shape,
                Access access = Access::kRead);
  Tensor optional(const ng_tensor* given, const char* name, const Kind& kind, const Shape& shape,
                  Access access = Access::kRead) {
    return given == nullptr ? Tensor() : tensor(given, name, kind, shape, access);
  }
  StaticScale static_scale(const float* scale, const char* name);

  // Refuses missing data and overlaps.
  void check_memory(const Context& context);

  bool touches_nothing = false;  // an empty call may leave out all its data
  bool ignores_workspace = false;

 private:
  void read_zeros_and_global_scales(Tensor& weights, const ng_tensor& given, const FormatInfo& info);

  Arguments arguments_;
};

void require_shape(const Tensor& tensor, const Shape& shape);
void require_contiguous_rows(const Tensor& tensor);

// Contiguous rows that start on 16-byte boundaries, with no negative stride.
void require_aligned_rows(const Tensor& tensor);

// For an axis that a GEMM sums over.
void require_depth(const Tensor& tensor, int64_t depth, const char* meaning);

// For the groups or experts of weights.
void require_group_count(const Tensor& weights, const char* noun);

// Rows are counted in 32 bits, over all groups.
void require_countable_rows(const Tensor& tensor);

// Goes by the block that the weights declare: a whole axis of length 128 does not count as 128.
InputScaling input_scaling(const Tensor& activations, const Tensor& weights, StaticScale scale,
                           const char* name, bool weight_only);

// Refuses weights that cannot be multiplied by e4m3.
void require_takes_e4m3(const Tensor& weights);

Options read_options(const ng_options* options);
Activation read_activation(int32_t activation, float limit, bool limit_after, const float* alpha,
                           const float* beta);
float read_limit(float limit, const char* name);

}  // namespace ng::api
