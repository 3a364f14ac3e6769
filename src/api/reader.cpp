#include "api/reader.hpp"

#include <cmath>
#include <limits>
#include <string>

#include "api/sized.hpp"

namespace ng::api {
namespace {

// More than any address space holds, and small enough that sums of byte offsets cannot overflow.
constexpr int64_t kMaxElements = int64_t{1} << 54;
constexpr int kRowAlignment = 16;
constexpr int64_t kDepthMultiple = 16;
constexpr int64_t kMaxDepth = int64_t{1} << 20;  // keeps one token's workspace under 1 GB

bool holds(const FormatInfo& info, ng_format dtype) { return dtype_of(info.decoder) == dtype; }

bool allows(const Kind& kind, ng_format dtype) {
  return kind.dtypes.has(dtype) ||
         std::ranges::any_of(kind.formats, [&](const FormatInfo& info) { return holds(info, dtype); });
}

// `subject` is what an error starts with, before "has dtype".
ng_format read_dtype(int64_t number, const Kind& kind, const auto&... subject) {
  const bool known = number >= 1 && number <= kLastDtype;
  if (known && allows(kind, static_cast<ng_format>(number))) return static_cast<ng_format>(number);
  std::string choices;
  for (int32_t choice = 1; choice <= kLastDtype; ++choice) {
    const auto dtype = static_cast<ng_format>(choice);
    if (allows(kind, dtype)) choices += concat(choices.empty() ? "" : " or ", info_of(dtype).name);
  }
  fail(NG_INVALID_ARGUMENT, subject..., " has dtype ",
       known ? info_of(static_cast<ng_format>(number)).name : concat(number), "; it must be ", choices);
}

// The one place where a dtype and a block become a format.
const FormatInfo& find_format(const Tensor& tensor, const Kind& kind) {
  const auto [height, width] = tensor.block;
  const auto lists = [](const auto& sides, int64_t side) {
    return side != 0 && std::ranges::count(sides, side) > 0;
  };
  for (const FormatInfo& info : kind.formats) {
    if (holds(info, tensor.dtype) && lists(info.block_n, height) && lists(info.block_k, width)) return info;
  }
  std::string choices;
  for (const FormatInfo& info : kind.formats) {
    if (!holds(info, tensor.dtype)) continue;
    for (const int n : info.block_n) {
      for (const int k : info.block_k) {
        if (n != 0 && k != 0) choices += concat(choices.empty() ? "(" : " or (", n, ", ", k, ")");
      }
    }
  }
  fail(NG_INVALID_ARGUMENT, tensor.name, " has block (", height, ", ", width, "); its ",
       info_of(tensor.dtype).name, " block must be ", choices);
}

std::string shape_text(const Axes& lengths, int rank) {
  std::string text;
  for (const int64_t length : std::span(lengths).last(rank)) text += concat(text.empty() ? "" : ", ", length);
  return "[" + text + "]";
}

Axes read_lengths(const ng_tensor& given, const char* name) {
  Axes shape{1, 1, 1};
  std::copy_n(given.shape, given.rank, shape.end() - given.rank);
  int64_t elements = 1;
  for (const int64_t length : shape) {
    require(length >= 0, name, " has an axis of length ", length, "; lengths must not be negative");
    const bool overflow = __builtin_mul_overflow(elements, std::max<int64_t>(length, 1), &elements);
    require(!overflow && elements <= kMaxElements, name, " has an axis of length ", length,
            "; a tensor must have at most 2^54 elements");
  }
  return shape;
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

const FormatInfo& read_scales(Tensor& tensor, const ng_tensor& given, const Kind& kind) {
  tensor.block = std::to_array(given.block);
  const FormatInfo& info = find_format(tensor, kind);
  tensor.format = info.format;
  const ng_format dtype = read_dtype(given.scale_format == 0 ? int64_t{NG_FLOAT32} : given.scale_format,
                                     {info.scale_dtypes}, tensor.name, " is ", info.name, " and its scale");
  require(!is_group_scaled(tensor.format) || tensor.cols % given.block[1] == 0, tensor.name, " has ",
          tensor.cols, " columns; they must be a multiple of its group size, ", given.block[1]);
  require(tensor.format != WeightFormat::kNvfp4 || tensor.cols % 32 == 0, tensor.name, " is NVFP4 and has ",
          tensor.cols, " columns; they must be a multiple of 32");
  require_alignment(given.scale, info_of(dtype).bits / 8, tensor.name, ".scale");
  const int64_t block_rows =
      given.block[0] == NG_WHOLE_AXIS ? std::max<int64_t>(tensor.rows, 1) : given.block[0];
  const int64_t block_cols =
      given.block[1] == NG_WHOLE_AXIS ? std::max<int64_t>(tensor.cols, 1) : given.block[1];
  const Axes blocks{tensor.groups, ceil_div(tensor.rows, block_rows), ceil_div(tensor.cols, block_cols)};
  const Axes strides = read_strides(given.scale_strides, given.rank, blocks, tensor.name, ".scale_strides");
  tensor.scales = {given.scale, strides[0], strides[1], strides[2], block_rows, block_cols, dtype};
  return info;
}

Scales as_scales(const Tensor& table, int64_t block_rows, int64_t block_cols) {
  return {table.data, table.group_stride, table.row_stride, table.cols > 1 ? table.col_stride : 0,
          block_rows, block_cols,         table.dtype};
}

ng_tensor bytes_at(const void* start, size_t bytes) {
  ng_tensor tensor{};
  tensor.data = const_cast<void*>(start);
  tensor.format = NG_E4M3;
  tensor.rank = 1;
  tensor.shape[0] = static_cast<int64_t>(bytes);
  tensor.strides[0] = 1;
  return tensor;
}

// All but the scales. `noted` is marked as having none if its dtype has none.
Tensor read_elements(ng_tensor& noted, const char* name, const Kind& kind, const Shape& shape) {
  const ng_format dtype = read_dtype(noted.format, kind, name);
  if (noted.rank < shape.min_rank || noted.rank > shape.max_rank) {
    fail(NG_INVALID_ARGUMENT, name, " has rank ", noted.rank, "; it must have rank ", shape.min_rank,
         shape.min_rank == shape.max_rank ? "" : concat(" or ", shape.max_rank));
  }
  const Axes lengths = read_lengths(noted, name);
  const Axes strides = read_strides(noted.strides, noted.rank, lengths, name, ".strides");
  const View view{noted.data, dtype, lengths[0], lengths[1], lengths[2], strides[0], strides[1], strides[2]};
  Tensor result{{view}, name, noted.rank};
  if (result.cols == 1 || result.empty()) result.col_stride = 1;
  if (kind.dtypes.has(dtype)) {
    noted.block[0] = 0;
    require_alignment(result.data, info_of(dtype).bits / 8, name, "");
  }
  return result;
}

}  // namespace

Tensor Reader::tensor(const ng_tensor* given, const char* name, const Kind& kind, const Shape& shape,
                      Access access) {
  ng_tensor& noted = arguments_.add(name, access, read_sized(given, name));
  Tensor result = read_elements(noted, name, kind, shape);
  if (!kind.dtypes.has(result.dtype))
    read_zeros_and_global_scales(result, noted, read_scales(result, noted, kind));
  if (info_of(result.dtype).bits < 8) require_aligned_rows(result);
  require_shape(result, shape);
  return result;
}

void Reader::read_zeros_and_global_scales(Tensor& weights, const ng_tensor& given, const FormatInfo& info) {
  const int rank = weights.rank;
  const auto table = [&](const ng_tensor* part, const char* name, ng_format dtype) {
    return read_elements(arguments_.add(name, Access::kRead, read_sized(part, name)), name, only(dtype),
                         any_shape(rank));
  };
  if (given.zero != nullptr) {
    require(info.zero_point, weights.name, " is ", info.name, " and has zero points; only int4 weights may");
    const int64_t group = weights.scales.block_cols;
    const Tensor zeros = table(given.zero, "zero", NG_INT8);
    require_shape(zeros,
                  {"the scales' shape", rank, rank, {weights.groups, weights.rows, weights.cols / group}});
    weights.zeros = as_scales(zeros, 1, group);
  }
  if (given.global_scale != nullptr) {
    require(info.global_scale, weights.name, " is ", info.name,
            " and has a global scale; only NVFP4 weights may");
    const Tensor scales = table(given.global_scale, "global_scale", NG_FLOAT32);
    const bool by_row = scales.rows != 1;
    require_shape(
        scales,
        {"[..., 1, 1] or [..., rows, 1]", rank, rank, {weights.groups, by_row ? weights.rows : 1, 1}});
    weights.global_scales = as_scales(scales, by_row ? 1 : std::max<int64_t>(weights.rows, 1),
                                      std::max<int64_t>(weights.cols, 1));
  }
}

StaticScale Reader::static_scale(const float* scale, const char* name) {
  require_alignment(scale, sizeof(float), name, "");
  if (scale != nullptr) arguments_.add(name, Access::kRead, bytes_at(scale, sizeof(float)));
  return {scale};
}

InputScaling input_scaling(const Tensor& activations, const Tensor& weights, StaticScale scale,
                           const char* name, bool weight_only) {
  if (weight_only) {
    require(!activations.has_scales(), "the call is weight-only (quantize_inputs=False) and ",
            activations.name, " is e4m3; it must be bfloat16 or float16");
    require(!scale.present(), "the call is weight-only (quantize_inputs=False) and ", name,
            " is set; nothing would be quantised with it");
    return {.static_scale = {}, .weight_only = true};
  }
  require_takes_e4m3(weights);
  require(!scale.present() || !activations.has_scales(), name, " is set and ", activations.name, " is ",
          info_of(activations.dtype).name, "; quantised activations bring their own scales");
  return {.static_scale = scale,
          .per_group = weights.block[0] == kScaleBlock && weights.block[1] == kScaleBlock};
}

void require_takes_e4m3(const Tensor& weights) {
  const FormatInfo& info = kFormats[static_cast<size_t>(weights.format)];
  require(info.mma_types.has(MmaType::kE4m3) && !weights.zeros, weights.name, " is ", info.name,
          weights.zeros ? " with zero points" : "",
          "; it needs 16-bit activations, in a weight-only call (quantize_inputs=False)");
}

void Reader::check_memory(const Context& context) {
  if (touches_nothing) return;
  for (const auto& [name, access, tensor] : arguments_.all()) {
    if (is_empty(tensor)) continue;
    require(tensor.data != nullptr, name, ".data is NULL; only an empty tensor may have no data");
    require(tensor.block[0] == 0 || tensor.scale != nullptr, name, ".scale is NULL; an ",
            info_of(static_cast<ng_format>(tensor.format)).name, " tensor must have scales");
  }
  if (!ignores_workspace) {
    require(context.workspace_bytes <= size_t{1} << 57, "workspace has ", context.workspace_bytes,
            " bytes; it must have at most 2^57");
    arguments_.add("workspace", Access::kWrite, bytes_at(context.workspace, context.workspace_bytes));
  }
  arguments_.require_apart();
}

void require_shape(const Tensor& tensor, const Shape& shape) {
  const Axes actual{tensor.groups, tensor.rows, tensor.cols};
  Axes wanted{};
  std::ranges::transform(shape.lengths, actual, wanted.begin(),
                         [](int64_t length, int64_t own) { return length == kAny ? own : length; });
  if (actual != wanted) {
    fail(NG_INVALID_ARGUMENT, tensor.name, " has shape ", shape_text(actual, tensor.rank), "; it must be ",
         shape.meaning, " = ", shape_text(wanted, tensor.rank));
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
    const int bits = info_of(tensor.dtype).bits;
    const int unit_bits = std::min(bits, 8);
    const int64_t step = stride * (bits / unit_bits);
    const int multiple = kRowAlignment * 8 / unit_bits;
    require(step >= 0 && step % multiple == 0, "the ", axis, " stride of ", tensor.name, " is ", step,
            unit_bits == 4 ? " nibbles" : " bytes", "; it must be a non-negative multiple of ", multiple);
  };
  check("row", tensor.row_stride);
  check("expert", tensor.group_stride);
}

void require_depth(const Tensor& tensor, int64_t depth, const char* meaning) {
  require(depth > 0 && depth % kDepthMultiple == 0 && depth <= kMaxDepth, tensor.name, " has ", meaning,
          " = ", depth, "; it must be a positive multiple of ", kDepthMultiple, ", at most ", kMaxDepth);
}

void require_group_count(const Tensor& weights, const char* noun) {
  require(weights.groups >= 1 && weights.groups <= kMaxExperts, weights.name, " has ", weights.groups, " ",
          noun, "; it must have 1 to ", kMaxExperts);
}

void require_countable_rows(const Tensor& tensor) {
  const int64_t rows = tensor.groups * tensor.rows;
  require(rows <= std::numeric_limits<int32_t>::max(), tensor.name, " has ", rows,
          " rows in all; it must have fewer than 2^31");
}

Options read_options(const ng_options* options) {
  if (options == nullptr) return {};
  const ng_options given = read_sized(options, "options");
  require(given.max_sms >= 0, "max_sms is ", given.max_sms, "; it must be positive, or 0 for all");
  require(given.expected_rows >= 0, "expected_rows is ", given.expected_rows,
          "; it must be positive, or 0 if unknown");
  require(given.plan == nullptr || *given.plan != '\0', "plan is \"\"; it must be one of this call's plans");
  return {.batch_invariant = given.batch_invariant != 0,
          .fast_accumulate = given.fast_accumulate != 0,
          .max_sms = given.max_sms,
          .expected_rows = given.expected_rows,
          .plan = given.plan == nullptr ? std::string_view() : std::string_view(given.plan)};
}

Activation read_activation(int32_t activation, float limit, bool limit_after, const float* alpha,
                           const float* beta) {
  require(activation >= NG_SILU && activation <= NG_SITU, "activation is ", activation,
          "; it must be an ng_activation, 0 to ", static_cast<int>(NG_SITU));
  require(read_limit(limit, "limit") > 0.0F || !limit_after,
          "limit_after is set without a limit; it needs one");
  const bool situ = activation == NG_SITU;
  const auto parameter = [&](const float* given, const char* name, float usual) {
    if (given == nullptr) return usual;
    require(situ || activation == NG_SWIGLU_OAI, name, " is ", *given, " and activation is ", activation,
            "; only swiglu_oai (4) and situ (5) have parameters");
    require(situ ? std::isnormal(*given) && *given > 0.0F : std::isfinite(*given), name, " is ", *given,
            "; it must be finite", situ ? " and positive" : "");
    return *given;
  };
  return {.kind = static_cast<ActivationKind>(activation),
          .limit = limit > 0.0F ? limit : Activation().limit,
          .alpha = parameter(alpha, "alpha", situ ? 4.0F : 1.702F),
          .beta = parameter(beta, "beta", situ ? 25.0F : 1.0F),
          .limit_after = limit_after};
}

float read_limit(float limit, const char* name) {
  require(limit >= 0.0F, name, " is ", limit, "; it must be positive, or 0 for none");
  return limit;
}

}  // namespace ng::api
