#include "api/layer.hpp"

#include <array>

#include "core/error.hpp"

namespace ng::api {
namespace {

// The width of a block tells its kind, once check_block has passed: per row and per tensor are one kind.
int64_t kind_of_block(const ng_tensor& weights) { return weights.block[1]; }

void check_block(const ng_tensor& weights, const char* name) {
  const auto [height, width] = weights.block;
  require(
      weights.format == NG_INT4 || (height == kScaleBlock) == (width == kScaleBlock), name, " has block (",
      height, ", ", width,
      "); e4m3 expert weights must have 128 x 128 blocks, a scale per row (1, -1) or per expert (-1, -1)");
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.format == b.format && a.group_stride == b.group_stride &&
         a.row_stride == b.row_stride;
}

}  // namespace

void Layer::read_expert_weights(const ng_tensor* given_gate_up, const ng_tensor* given_down) {
  experts.gate_up = gate_up = read_weights(given_gate_up, "gate_up", 3);
  experts.down = down = read_weights(given_down, "down", 3);
  require(down.format == gate_up.format, "down has format ", name_of(down.format),
          "; it must have gate_up's format, ", name_of(gate_up.format));
  check_block(*given_gate_up, "gate_up");
  check_block(*given_down, "down");
  require(kind_of_block(*given_down) == kind_of_block(*given_gate_up), "down has block (",
          given_down->block[0], ", ", given_down->block[1], ") and gate_up has block (",
          given_gate_up->block[0], ", ", given_gate_up->block[1],
          "); they must be the same, or else one per row and the other per expert");
  require_group_count(down, "experts");
  require_depth(down, down.rows, "hidden size H");
  require_depth(down, down.cols, "intermediate size I");
  require_shape(gate_up, {down.groups, 2 * down.cols, down.rows}, "[E, 2I, H]");
}

void Layer::check_alignment() const {
  for (const Tensor* tensor : {&x, &gate_up, &down, &out}) require_aligned_rows(*tensor);
}

void Layer::check_memory(std::span<const Tensor> routing, const Tensor& add, const Context& context) const {
  for (const Tensor* tensor : {&x, &gate_up, &down, &add, &out}) require_data(*tensor);
  for (const Tensor& tensor : routing) require_data(tensor);
  const Writes writes(out, context);
  writes.require_apart_from(
      std::array{Footprint::of_scales(x), Footprint::of_data(gate_up), Footprint::of_scales(gate_up),
                 Footprint::of_data(down), Footprint::of_scales(down),
                 Footprint::of_static_scale(experts.token_scaling.static_scale, "token_scale"),
                 Footprint::of_static_scale(experts.hidden_scale, "hidden_scale")});
  for (const Tensor& tensor : routing) writes.require_apart_from(Footprint::of_data(tensor));
  for (const Tensor* reusable : {&x, &add}) {
    if (!is_same_view(*reusable, out)) writes.require_apart_from(Footprint::of_data(*reusable));
  }
}

}  // namespace ng::api
