// What ng_moe and ng_masked_moe have in common: tokens go through experts into an output of their shape.
#pragma once

#include <span>

#include "api/footprint.hpp"
#include "api/operands.hpp"

namespace ng::api {

class Layer {
 public:
  // `rank` is that of x and out. The caller checks their shapes.
  template <class Args>
  Layer(const Args& args, int rank) : x(read_activations(args.x, "x", rank)) {
    read_expert_weights(args.gate_up, args.down);
    out = read_tensor(args.out, "out", only(x.format == NG_E4M3 ? NG_BFLOAT16 : x.format), rank);
    experts.token_scaling = read_input_scaling(x, *args.gate_up, args.token_scale, "token_scale");
    experts.hidden_scale = read_static_scale(args.hidden_scale, "hidden_scale");
    experts.activation = read_activation(args.activation);
    experts.limit = read_limit(args.limit, "limit");
  }

  void check_alignment() const;

  // `out` may be exactly x or `add`, which may be absent. `routing` is what else the call reads.
  void check_memory(std::span<const Tensor> routing, const Tensor& add, const Context& context) const;

  Tensor x, gate_up, down, out;
  Experts experts;

 private:
  void read_expert_weights(const ng_tensor* given_gate_up, const ng_tensor* given_down);
};

}  // namespace ng::api
