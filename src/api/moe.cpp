// ng_moe and its queries.
#include <array>
#include <limits>
#include <string>

#include "api/boundary.hpp"
#include "api/footprint.hpp"
#include "api/tensor.hpp"

namespace ng::api {
namespace {

constexpr int64_t kWidthMultiple = 16;
constexpr int64_t kMaxWidth = int64_t{1} << 20;  // keeps one token's workspace under 1 GB

struct MoeTensors {
  Tensor x, gate_up, down, weights, ids, expert_map, add, out;
};

Tensor read_expert_weights(const ng_tensor* given, const char* name) {
  Tensor tensor = read_tensor(given, name, only(NG_E4M3), 3);
  const auto acts_as_block = [](int64_t side, int64_t length) {
    return side == kScaleBlock || (side == NG_WHOLE_AXIS && length <= kScaleBlock);
  };
  require(acts_as_block(given->block[0], tensor.rows) && acts_as_block(given->block[1], tensor.cols), name,
          " has block (", given->block[0], ", ", given->block[1],
          "); for now, expert weights must have 128 x 128 blocks");
  tensor.scales.block_rows = tensor.scales.block_cols = kScaleBlock;
  return tensor;
}

void check_width(int64_t width, const char* meaning) {
  require(width > 0 && width % kWidthMultiple == 0 && width <= kMaxWidth, "down has ", meaning, " = ", width,
          "; it must be a positive multiple of ", kWidthMultiple, ", at most ", kMaxWidth);
}

void check_shapes(const MoeTensors& tensors) {
  const int64_t experts = tensors.down.groups;
  const int64_t hidden = tensors.down.rows;
  const int64_t intermediate = tensors.down.cols;
  const int64_t tokens = tensors.x.rows;
  const int64_t top_k = tensors.ids.cols;
  require(experts >= 1 && experts <= kMaxExperts, "down has ", experts, " experts; it must have 1 to ",
          kMaxExperts);
  check_width(hidden, "hidden size H");
  check_width(intermediate, "intermediate size I");
  require_shape(tensors.gate_up, {experts, 2 * intermediate, hidden}, "[E, 2I, H]");
  require_shape(tensors.x, {tokens, hidden}, "[T, H]");
  require(top_k >= 1 && top_k <= kMaxTopK, "ids has top_k = ", top_k, " columns; top_k must be 1 to ",
          kMaxTopK);
  require(tokens * top_k <= std::numeric_limits<int32_t>::max(), "x has ", tokens, " tokens and top_k is ",
          top_k, "; T x top_k must be below 2^31");
  require_shape(tensors.ids, {tokens, top_k}, "[T, top_k]");
  require_shape(tensors.weights, {tokens, top_k}, "[T, top_k]");
  require_shape(tensors.out, {tokens, hidden}, "[T, H]");
}

MoeTensors read_tensors(const ng_moe_args& args) {
  MoeTensors tensors;
  tensors.x = read_tensor(args.x, "x", kHalfFormats | only(NG_E4M3), 2);
  const bool prequantized = tensors.x.format == NG_E4M3;
  const Formats out_format = only(prequantized ? NG_BFLOAT16 : tensors.x.format);
  tensors.gate_up = read_expert_weights(args.gate_up, "gate_up");
  tensors.down = read_expert_weights(args.down, "down");
  tensors.weights = read_tensor(args.weights, "weights", kFloatFormats, 2);
  tensors.ids = read_tensor(args.ids, "ids", kIndexFormats, 2);
  tensors.out = read_tensor(args.out, "out", out_format, 2);
  check_shapes(tensors);
  if (prequantized) {
    require(args.x->block[1] != 1, "x has block (", args.x->block[0],
            ", 1); a scale of x must cover 128 columns or the whole row");
    require(args.token_scale == nullptr,
            "token_scale is set and x is e4m3; e4m3 tokens bring their own scales");
  }
  if (args.expert_map != nullptr) {
    tensors.expert_map = read_tensor(args.expert_map, "expert_map", kIndexFormats, 1);
    require(tensors.expert_map.present(),
            "expert_map has length 0; it must have an entry for each global expert");
  }
  if (args.add != nullptr) {
    tensors.add = read_tensor(args.add, "add", out_format, 2);
    require_shape(tensors.add, {tensors.out.rows, tensors.out.cols}, "[T, H]");
  }
  for (const Tensor* tensor : {&tensors.x, &tensors.gate_up, &tensors.down, &tensors.add, &tensors.out}) {
    require_aligned_rows(*tensor);
  }
  return tensors;
}

const float* read_static_scale(const float* scale, const char* name) {
  require(reinterpret_cast<uintptr_t>(scale) % sizeof(float) == 0, name, " is at ", scale,
          "; it must be aligned to 4 bytes");
  return scale;
}

MoeProblem make_problem(const ng_moe_args& args, const MoeTensors& tensors) {
  require(args.activation >= NG_SILU && args.activation <= NG_GELU_TANH, "activation is ", args.activation,
          "; it must be NG_SILU (0), NG_GELU (1) or NG_GELU_TANH (2)");
  require(args.limit >= 0.0F, "limit is ", args.limit, "; it must be positive, or 0 for none");
  return {.x = tensors.x,
          .gate_up = tensors.gate_up,
          .down = tensors.down,
          .weights = tensors.weights,
          .ids = tensors.ids,
          .expert_map = tensors.expert_map,
          .add = tensors.add,
          .out = tensors.out,
          .token_scale = read_static_scale(args.token_scale, "token_scale"),
          .hidden_scale = read_static_scale(args.hidden_scale, "hidden_scale"),
          .routed_scale = args.routed_scale == nullptr ? 1.0F : *args.routed_scale,
          .activation = static_cast<ng_activation>(args.activation),
          .limit = args.limit,
          .options = read_options(args.options)};
}

MoeProblem read_query(const ng_moe_args* args) {
  const ng_moe_args& given = read_sized(args, "args");
  return make_problem(given, read_tensors(given));
}

void check_memory(const ng_moe_args& args, const MoeTensors& tensors, const Context& context) {
  for (const Tensor* tensor : {&tensors.x, &tensors.gate_up, &tensors.down, &tensors.weights, &tensors.ids,
                               &tensors.expert_map, &tensors.add, &tensors.out}) {
    require_data(*tensor);
  }
  const std::array inputs{Footprint::of_scales(tensors.x),
                          Footprint::of_data(tensors.gate_up),
                          Footprint::of_scales(tensors.gate_up),
                          Footprint::of_data(tensors.down),
                          Footprint::of_scales(tensors.down),
                          Footprint::of_data(tensors.weights),
                          Footprint::of_data(tensors.ids),
                          Footprint::of_data(tensors.expert_map),
                          Footprint::of_bytes(args.token_scale, sizeof(float), "token_scale"),
                          Footprint::of_bytes(args.hidden_scale, sizeof(float), "hidden_scale")};
  const auto out = Footprint::of_data(tensors.out);
  const auto workspace = Footprint::of_workspace(context);
  out.require_distinct_elements();
  out.require_apart_from(inputs);
  out.require_apart_from(workspace);
  workspace.require_apart_from(inputs);
  for (const Tensor* reusable : {&tensors.x, &tensors.add}) {
    const bool is_out = reusable->data == tensors.out.data && reusable->format == tensors.out.format &&
                        reusable->row_stride == tensors.out.row_stride;
    if (is_out) continue;
    const auto input = Footprint::of_data(*reusable);
    out.require_apart_from(input);
    workspace.require_apart_from(input);
  }
}

}  // namespace
}  // namespace ng::api

ng_status ng_moe_workspace(const ng_moe_args* args, int32_t device, size_t* bytes) {
  using namespace ng::api;
  return guarded([&] {
    const ng::MoeProblem problem = read_query(args);
    result_slot(bytes, "bytes") = backend_for(device).moe_workspace(problem);
  });
}

ng_status ng_moe_plans(const ng_moe_args* args, int32_t device, const char** text) {
  using namespace ng::api;
  return guarded([&] {
    const ng::MoeProblem problem = read_query(args);
    const char*& result = result_slot(text, "text");
    std::string lines;
    for (const std::string& plan : backend_for(device).moe_plans(problem)) {
      lines += lines.empty() ? plan : "\n" + plan;
    }
    result = keep_text(lines);
  });
}

ng_status ng_moe(const ng_moe_args* args, const ng_context* context) {
  using namespace ng::api;
  return guarded([&] {
    const ng_moe_args& given = read_sized(args, "args");
    const ng::Context where = read_context(context);
    const MoeTensors tensors = read_tensors(given);
    const ng::MoeProblem problem = make_problem(given, tensors);
    if (problem.tokens() > 0) check_memory(given, tensors, where);
    backend_for(where.device).moe(problem, where);
  });
}
