#include "api/tensor.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <string>

#include "api/boundary.hpp"

namespace ng::api {
namespace {

using Axes = std::array<int64_t, NG_MAX_RANK>;

// More than any address space holds, and small enough that sums of byte offsets cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 54;
constexpr int kRowAlignment = 16;

constexpr std::array kFormatNames{"", "float32", "bfloat16", "float16", "e4m3", "int32", "int64", "int4"};

bool is_format(int32_t format) { return format >= NG_FLOAT32 && format <= NG_INT4; }

[[noreturn]] void refuse_format(const char* name, int32_t format, Formats formats) {
  std::string choices;
  for (int32_t choice = NG_FLOAT32; is_format(choice); ++choice) {
    if ((formats & only(static_cast<ng_format>(choice))) == 0) continue;
    choices += concat(choices.empty() ? "" : " or ", kFormatNames[choice]);
  }
  fail(NG_INVALID_ARGUMENT, name, " has format ", is_format(format) ? kFormatNames[format] : concat(format),
       "; it must be ", choices);
}

std::string list_text(std::span<const int64_t> values) {
  std::string text;
  for (const int64_t value : values) text += concat(text.empty() ? "" : ", ", value);
  return "[" + text + "]";
}

Axes right_aligned(const int64_t* values, int rank, int64_t filler) {
  Axes axes{filler, filler, filler};
  for (int axis = 0; axis < rank; ++axis) axes[NG_MAX_RANK - rank + axis] = values[axis];
  return axes;
}

void check_lengths(const Axes& shape, const char* name) {
  int64_t elements = 1;
  for (const int64_t length : shape) {
    require(length >= 0, name, " has an axis of length ", length, "; lengths must not be negative");
    const bool overflow = __builtin_mul_overflow(elements, std::max<int64_t>(length, 1), &elements);
    require(!overflow && elements <= kMaxElements, name, " has an axis of length ", length,
            "; a tensor must have at most 2^54 elements");
  }
}

// A stride that is never stepped along may hold anything, so it is cleared rather than checked.
Axes read_strides(const int64_t* given, int rank, const Axes& shape, const char* name, const char* field) {
  Axes strides{};
  if (shape[0] == 0 || shape[1] == 0 || shape[2] == 0) return strides;
  for (int axis = NG_MAX_RANK - rank; axis < NG_MAX_RANK; ++axis) {
    if (shape[axis] == 1) continue;
    strides[axis] = given[axis - (NG_MAX_RANK - rank)];
    int64_t reach = 0;
    const bool overflow = __builtin_mul_overflow(strides[axis], shape[axis] - 1, &reach);
    require(!overflow && reach <= kMaxElements && reach >= -kMaxElements, name, field, " holds ",
            strides[axis], "; an axis must span at most 2^54 elements");
  }
  return strides;
}

void require_alignment(const void* pointer, int bytes, const char* name, const char* field) {
  require((reinterpret_cast<uintptr_t>(pointer) & (bytes - 1)) == 0, name, field, " is at ", pointer,
          "; it must be aligned to ", bytes, " bytes");
}

void check_block(const ng_tensor& given, int64_t cols, const char* name) {
  const auto [height, width] = given.block;
  if (given.format == NG_INT4) {
    require(height == 1 && (width == kScaleBlock || width == kScaleBlock / 2), name, " has block (", height,
            ", ", width, "); an int4 block must be (1, 128) or (1, 64)");
    require(cols % width == 0, name, " has ", cols, " columns; they must be a multiple of its group size, ",
            width);
    return;
  }
  for (const int64_t side : given.block) {
    require(side == 1 || side == kScaleBlock || side == NG_WHOLE_AXIS, name, " has block (", height, ", ",
            width, "); each side must be 1, 128 or -1 (the whole axis)");
  }
}

Scales read_scales(const ng_tensor& given, const Axes& shape, const char* name) {
  check_block(given, shape[2], name);
  require_alignment(given.scale, sizeof(float), name, ".scale");
  const int64_t block_rows =
      given.block[0] == NG_WHOLE_AXIS ? std::max<int64_t>(shape[1], 1) : given.block[0];
  const int64_t block_cols =
      given.block[1] == NG_WHOLE_AXIS ? std::max<int64_t>(shape[2], 1) : given.block[1];
  const Axes blocks{shape[0], ceil_div(shape[1], block_rows), ceil_div(shape[2], block_cols)};
  const Axes strides = read_strides(given.scale_strides, given.rank, blocks, name, ".scale_strides");
  return {given.scale, strides[0], strides[1], strides[2], block_rows, block_cols};
}

}  // namespace

Tensor read_tensor(const ng_tensor* tensor, const char* name, Formats formats, int min_rank, int max_rank) {
  const ng_tensor& given = read_sized(tensor, name);
  if (!is_format(given.format) || (formats & only(static_cast<ng_format>(given.format))) == 0) {
    refuse_format(name, given.format, formats);
  }
  if (given.rank < min_rank || given.rank > max_rank) {
    fail(NG_INVALID_ARGUMENT, name, " has rank ", given.rank, "; it must have rank ", min_rank,
         min_rank == max_rank ? "" : concat(" or ", max_rank));
  }
  const Axes shape = right_aligned(given.shape, given.rank, 1);
  check_lengths(shape, name);
  const Axes strides = read_strides(given.strides, given.rank, shape, name, ".strides");

  Tensor result;
  result.name = name;
  result.rank = given.rank;
  result.data = given.data;
  result.format = static_cast<ng_format>(given.format);
  result.groups = shape[0];
  result.rows = shape[1];
  result.cols = shape[2];
  result.group_stride = strides[0];
  result.row_stride = strides[1];
  result.col_stride = result.cols == 1 || result.empty() ? 1 : strides[2];
  if (result.has_scales()) {
    result.scales = read_scales(given, shape, name);
  } else {
    require_alignment(result.data, element_bytes(result.format), name, "");
  }
  if (result.format == NG_INT4) require_aligned_rows(result);
  return result;
}

void require_shape(const Tensor& tensor, std::initializer_list<int64_t> shape, const char* meaning) {
  const Axes axes{tensor.groups, tensor.rows, tensor.cols};
  const auto actual = std::span(axes).last(tensor.rank);
  if (!std::equal(actual.begin(), actual.end(), shape.begin(), shape.end())) {
    fail(NG_INVALID_ARGUMENT, tensor.name, " has shape ", list_text(actual), "; it must be ", meaning, " = ",
         list_text({shape.begin(), shape.size()}));
  }
}

void require_rows_of(const Tensor& tensor, const Tensor& model, int64_t cols, const char* meaning) {
  if (model.rank == 2) {
    require_shape(tensor, {model.rows, cols}, meaning);
  } else {
    require_shape(tensor, {model.groups, model.rows, cols}, meaning);
  }
}

void require_contiguous_rows(const Tensor& tensor) {
  require(tensor.col_stride == 1, "the last stride of ", tensor.name, " is ", tensor.col_stride,
          "; its rows must be contiguous");
}

void require_aligned_rows(const Tensor& tensor) {
  if (tensor.empty()) return;
  require_contiguous_rows(tensor);
  require_alignment(tensor.data, kRowAlignment, tensor.name, "");
  const auto check = [&](const char* axis, int64_t stride) {
    const bool nibbles = tensor.format == NG_INT4;
    const int64_t step = nibbles ? stride : bytes_of(tensor.format, stride);
    const int multiple = nibbles ? 2 * kRowAlignment : kRowAlignment;
    require(step >= 0 && step % multiple == 0, "the ", axis, " stride of ", tensor.name, " is ", step,
            nibbles ? " nibbles" : " bytes", "; it must be a non-negative multiple of ", multiple);
  };
  check("row", tensor.row_stride);
  check("expert", tensor.group_stride);
}

void require_data(const Tensor& tensor) {
  if (tensor.empty()) return;
  require(tensor.data != nullptr, tensor.name, ".data is NULL; only an empty tensor may have no data");
  require(!tensor.has_scales() || tensor.scales.data != nullptr, tensor.name, ".scale is NULL; an ",
          name_of(tensor.format), " tensor must have scales");
}

const char* name_of(ng_format format) { return kFormatNames[format]; }

}  // namespace ng::api
