// An MoE call with everything it points to, run through the C ABI on the CPU.
#pragma once

#include <string>
#include <vector>

#include "host_tensor.hpp"

namespace ng::test {

struct LayerShape {
  int64_t tokens = 2, top_k = 2, experts = 4, hidden = 128, intermediate = 128;
  ng_format format = NG_BFLOAT16;
  Encoding gate_up = kPerBlock, down = gate_up;
  bool ungated = false;
};

struct Layer {
  // The unit layer: tokens and weights are 1 and, at the default sizes, expert e returns e + 1 in every
  // column. Token t picks experts 0, 1, ... with weight 1/2 each. The output starts as NaN.
  explicit Layer(const LayerShape& sizes = {});
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;

  // Normal tokens and weights, uneven scales, and routing with repeats and ids that name no expert.
  void randomize(unsigned seed);

  [[nodiscard]] ng_status run() const { return run_guarded(args, ng_moe_workspace, ng_moe); }
  [[nodiscard]] std::vector<std::string> plans() const { return plans_of(args, ng_moe_plans); }
  [[nodiscard]] std::vector<double> out_row(int64_t token) const { return out.row(0, token); }

  // The layer in float64, quantising at the same two points.
  [[nodiscard]] std::vector<double> model_row(int64_t token) const;

  LayerShape shape;
  HostTensor x, gate_up, down, weights, ids, out;
  ng_options options{.size = sizeof(ng_options)};
  ng_expert_extras extras;
  ng_moe_args args;
};

// The same layer as a masked call: each expert has `tokens` rows, all live, and `flat` sends each row to that
// expert alone, with weight 1.
struct MaskedLayer {
  explicit MaskedLayer(const LayerShape& sizes = {});

  void randomize(unsigned seed);
  [[nodiscard]] ng_status run() const { return run_guarded(args, ng_masked_moe_workspace, ng_masked_moe); }

  Layer flat;
  HostTensor x, counts, out;
  ng_masked_moe_args args;

 private:
  void route_flat();
};

}  // namespace ng::test
