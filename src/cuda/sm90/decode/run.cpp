#include "cuda/sm90/decode/run.hpp"

#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/decode/params.hpp"
#include "cuda/sm90/instances.hpp"

namespace ng::sm90 {
namespace {

// Nothing, unless the rows follow each other and would stay in L2.
Span span_of(const Weights& weights) {
  constexpr int kMost = 8 << 20;
  const bool stays = bytes_of(weights.dtype, weights.groups * weights.rows * weights.cols) <= kMost;
  return stays ? gpu::first_bytes_of(weights, kMost) : Span{};
}

// `count` of its elements belong to a K tile, and `last` to the last.
RowTable rows_of(const gpu::ScaleTable& table, int count, int last) {
  const auto bytes = [&](int64_t elements) { return static_cast<int>(elements * (1 << table.shift)); };
  return {.data = static_cast<const uint8_t*>(table.data),
          .expert_bytes = bytes(table.group_stride),
          .row_bytes = bytes(table.row_stride),
          .k_tile_bytes = bytes(table.k_stride * count),
          .row_shift = table.row_shift,
          .wanted = bytes(count),
          .wanted_last = bytes(last),
          .shift = table.shift,
          .dtype = table.dtype};
}

// What differs between the two GEMMs. map_of(experts) makes the tensor map of their `matrix`.
void describe(DecodeParams& params, const MoeProblem& problem, Weights Experts::*matrix, const View& bias,
              auto map_of) {
  const Weights& weights = problem.*matrix;
  gpu::Gemm gemm({}, weights, bias);
  gemm.gate(problem, {});
  params.n = gemm.n;
  params.k = gemm.k;
  params.k_tiles = Divisor::of(ceil_div(gemm.k, kTileK));
  params.epilogue = gemm.epilogue;
  params.straddles = straddles_fetches(weights);
  const int groups = scales_in_k_tile(weights.format),
            last = (gemm.k - 1) % kTileK / group_k_of(weights.format) + 1;
  params.scales = rows_of(gemm.weight_scales, groups, last);
  params.seconds = weights.zeros ? rows_of(gemm.zeros, groups, last) : rows_of(gemm.global_scales, 1, 1);
  if (problem.shared == nullptr) {
    params.map = map_of(problem);
    return;
  }
  Experts routed = problem;
  (routed.*matrix).groups = params.shared_id;
  params.map = map_of(routed);
  params.shared_map = map_of(*problem.shared);
  params.shared_scales = static_cast<const uint8_t*>((problem.shared->*matrix).scales.data);
}

void describe_up(DecodeParams& params, const MoeProblem& problem) {
  describe(params, problem, &Experts::gate_up, problem.gate_up_bias,
           [](const Experts& experts) { return gpu::gate_up_tensor_map(experts, kStripRows / 2); });
}

void describe_down(DecodeParams& params, const MoeProblem& problem) {
  describe(params, problem, &Experts::down, problem.down_bias,
           [](const Experts& experts) { return gpu::tensor_map(experts.down, kStripRows); });
}

// What both GEMMs have in common.
DecodeParams params_for(const MoeProblem& problem, void* workspace) {
  DecodeParams params{};
  params.tokens = static_cast<int>(problem.tokens());
  params.pairs = params.tokens * problem.top_k();
  params.top_k = Divisor::of(problem.top_k());
  params.shared_id = problem.shared != nullptr ? problem.experts() - 1 : -1;
  if (problem.shared != nullptr) {
    params.shared_weights[0] = span_of(problem.shared->gate_up);
    params.shared_weights[1] = span_of(problem.shared->down);
  }
  params.inputs = gpu::Inputs::of(problem, 0);
  params.hidden = static_cast<float*>(workspace);
  params.routed_scale = problem.routed_scale;
  params.out_dtype = problem.out.dtype;
  params.out = static_cast<uint16_t*>(problem.out.data);
  params.add = problem.add.present() ? static_cast<const uint16_t*>(problem.add.data) : nullptr;
  params.out_stride = problem.out.row_stride;
  params.add_stride = problem.add.row_stride;
  return params;
}

}  // namespace

void run_plan(const PairPlan& plan, const MoeProblem& problem, const gpu::Placement& placement,
              void* workspace) {
  DecodeParams params = params_for(problem, workspace);
  params.pdl_trigger = plan.pdl_trigger;
  params.strips = plan.strips;
  params.quantizes_early = params.tokens == 1 && !problem.has_tokens_by_pair() && params.inputs.row_scales &&
                           !problem.weight_only();

  describe_up(params, problem);
  params.stages = plan.up_stages;
  const int up_bytes = pair_up_shared_bytes(plan.up->kind(), problem.hidden(), plan.up_stages);
  gpu::launch(functions_of(*plan.up).main, placement.grid(placement.sms, kCtaThreads, up_bytes),
              placement.stream, &params);

  describe_down(params, problem);
  params.stages = plan.down_stages;
  const int down_bytes = pair_down_shared_bytes(plan.down->kind(), plan.down_stages);
  gpu::launch(functions_of(*plan.down).main, placement.grid(plan.down_ctas(problem), kCtaThreads, down_bytes),
              placement.stream, &params);
}

// Under max_sms no kernel may start beside another, but each can still follow the last more closely.
void run_plan(const ExpertPlan& plan, const MoeProblem& problem, const gpu::Placement& placement,
              void* workspace) {
  DecodeParams params = params_for(problem, workspace);
  params.pdl_trigger = placement.whole_device ? plan.pdl_trigger : kNoTrigger;
  params.ctas = Divisor::of(placement.sms);
  params.late_scales = has_late_scales(problem);
  params.expert_outputs = reinterpret_cast<uint16_t*>(params.hidden + params.pairs * problem.intermediate());
  params.progress = reinterpret_cast<int*>(params.expert_outputs + params.pairs * problem.hidden());
  const auto launch = [&](const Kernel& kernel, int stages, int n_tiles) {
    const bool up = kernel.family == Family::kDecodeUp;
    params.stages = stages;
    params.n_tiles = Divisor::of(n_tiles);
    gpu::Grid grid = placement.grid(placement.sms, expert_threads(up),
                                    expert_shared_bytes(kernel.kind(), params.k, stages));
    grid.starts_early |= !up;
    gpu::launch(functions_of(kernel).by_expert, grid, placement.stream, &params);
  };

  describe_up(params, problem);
  launch(*plan.up, plan.up_stages, ceil_div(problem.intermediate(), kExpertTileChannels));
  describe_down(params, problem);
  launch(*plan.down, plan.down_stages, ceil_div(problem.hidden(), kHalfN));
}

}  // namespace ng::sm90
