// Launching an MoE layer: two kernels for each pass over the tokens.
#include "cuda/moe/prepare.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/instances.hpp"
#include "cuda/sm90/run.hpp"
#include "plan/activations.hpp"

namespace ng::sm90 {
namespace {

gpu::Inputs inputs_from(const MoeProblem& problem, int64_t first_token) {
  const InputScaling& scaling = problem.token_scaling;
  return {.x = from_row(problem.x, first_token),
          .weights = from_row(problem.weights, first_token),
          .ids = from_row(problem.ids, first_token),
          .expert_map = problem.expert_map,
          .token_scale = scaling.static_scale,
          .row_scales = problem.x.dtype != NG_E4M3 && !scaling.static_scale.present() && !scaling.per_group,
          .weight_on_input = problem.weight_on_input,
          .first_token = static_cast<int>(first_token),
          .experts = problem.experts()};
}

// Whether long rows start anywhere within a cache line.
bool straddles_fetches(const Weights& weights) {
  return weights.cols > kConsumerWarps * kTileK && bytes_of(weights.dtype, weights.row_stride) % 128 != 0;
}

// make(experts) gives the maps of the tensors that `experts` holds.
template <class Params>
void map_weights(Params& params, const MoeProblem& problem, auto make) {
  if (problem.shared == nullptr) {
    params.maps = make(problem);
    return;
  }
  Experts routed = problem;
  routed.gate_up.groups = routed.down.groups = problem.experts() - 1;
  params.maps = make(routed);
  params.shared_maps = make(*problem.shared);
}

// All but the tensor maps, whose boxes depend on the kernel. `tokens` and `hidden` are in the workspace, if
// anywhere.
void describe_layer(gpu::Layer& layer, const MoeProblem& problem, const View& tokens, const View& hidden) {
  layer.top_k = Divisor::of(problem.top_k());
  layer.routed_scale = problem.routed_scale;
  layer.shared_id = problem.shared != nullptr ? problem.experts() - 1 : -1;
  layer.up = gpu::Gemm(tokens, problem.gate_up, problem.gate_up_bias);
  layer.up.gate(problem, hidden);
  layer.down = gpu::Gemm(hidden, problem.down, problem.down_bias);
  layer.up_straddles = straddles_fetches(problem.gate_up);
  layer.down_straddles = straddles_fetches(problem.down);
  layer.add = problem.add;
  layer.out = problem.out;
}

void run_plan(const PairPlan& plan, const MoeProblem& problem, const gpu::Placement& placement,
              void* workspace) {
  gpu::PairParams params{};
  describe_layer(params, problem, {}, {});
  map_weights(params, problem, [](const Experts& experts) {
    return gpu::WeightMaps{gpu::gate_up_tensor_map(experts, kStripRows / 2),
                           gpu::tensor_map(experts.down, kStripRows)};
  });
  if (problem.shared != nullptr) {
    const auto distance = [&](const gpu::Gemm& gemm, const Weights& shared) {
      return reinterpret_cast<intptr_t>(shared.scales.data) -
             reinterpret_cast<intptr_t>(gemm.weight_scales.address(params.shared_id, 0));
    };
    params.shared_up_scales = distance(params.up, problem.shared->gate_up);
    params.shared_down_scales = distance(params.down, problem.shared->down);
  }
  params.inputs = inputs_from(problem, 0);
  params.hidden = static_cast<float*>(workspace);
  params.pairs = static_cast<int>(problem.tokens()) * problem.top_k();
  params.strips = plan.strips;
  params.pdl_trigger = plan.pdl_trigger;
  params.down_k_tiles = Divisor::of(ceil_div(problem.intermediate(), kTileK));

  params.stages = plan.up_stages;
  const int up_bytes = pair_up_shared_bytes(problem.down.format, problem.hidden(), plan.up_stages);
  gpu::launch(function_of(*plan.up), placement.grid(placement.sms, kCtaThreads, up_bytes), placement.stream,
              &params);
  params.stages = plan.down_stages;
  const int down_bytes = pair_down_shared_bytes(problem.down.format, plan.down_stages);
  gpu::launch(function_of(*plan.down), placement.grid(plan.down_ctas(problem), kCtaThreads, down_bytes),
              placement.stream, &params);
}

void run_plan(const TilePlan& plan, const MoeProblem& problem, const gpu::Placement& placement,
              void* workspace) {
  const TileWorkspace layout = workspace_for(plan, problem);
  const auto address = reinterpret_cast<uintptr_t>(workspace);
  uint8_t* base = static_cast<uint8_t*>(workspace) + (round_up(address, TileWorkspace::kAlignment) - address);
  const int token_rows = problem.has_tokens_by_pair() ? problem.top_k() : 1;
  const View tokens =
      plan::grouped_rows(1, plan.pass_tokens * token_rows, problem.hidden(), base + layout.tokens);
  const View hidden =
      plan::grouped_rows(1, plan.pass_tokens * problem.top_k(), problem.intermediate(), base + layout.hidden);

  gpu::PrepareParams prepare{};
  prepare.sort_ctas = plan.sort_ctas;
  prepare.by_pair = problem.has_tokens_by_pair();
  prepare.in_fragment_order = folds_scales(problem.down.format);
  gpu::MoeParams& params = prepare.moe;
  describe_layer(params, problem, tokens, hidden);
  map_weights(params, problem, [&](const Experts& experts) {
    return gpu::WeightMaps{gpu::tensor_map(experts.gate_up, kHalfN, plan.fetch, experts.channel_step()),
                           gpu::tensor_map(experts.down, kHalfN, plan.fetch)};
  });
  params.tokens = gpu::GroupRows(tokens);
  params.pairs_in_token_row = Divisor::of(problem.top_k() / token_rows);
  params.expert_table = reinterpret_cast<int*>(base + layout.expert_table);
  params.sorted_pairs = reinterpret_cast<int*>(base + layout.sorted_pairs);
  params.pair_weights = reinterpret_cast<uint32_t*>(base + layout.pair_weights);
  params.counters = reinterpret_cast<int*>(base + layout.counters);
  params.expert_outputs = base + layout.expert_outputs;
  params.stages = stages_for(plan, problem);
  // A stage has no room for a scale of each FP8 row. One for a whole expert costs nothing there.
  params.up.epilogue.late_weight_scales = params.down.epilogue.late_weight_scales =
      problem.down.has_late_scales() && (problem.gate_up.has_row_scales() || problem.down.has_row_scales());
  params.has_late_step =
      params.up.epilogue.late_weight_scales || problem.gate_up_bias.present() || problem.down_bias.present();
  params.first_bias = first_bias(plan, problem);
  params.burst = plan.burst;
  const InputScaling& scaling = problem.token_scaling;
  params.constant_token_scales = problem.x.dtype == NG_E4M3
                                     ? !scales_vary_along_k(problem.x)
                                     : scaling.static_scale.present() || !scaling.per_group;
  params.constant_hidden_scales = problem.hidden_scale.present();
  params.lookahead = plan.lookahead;
  params.outputs_in_l2 = plan.in_l2 != 0;
  if (problem.shared != nullptr) {
    params.shared_up = params.up;
    params.shared_up.weight_scales = gpu::ScaleTable(problem.shared->gate_up);
    params.shared_down = params.down;
    params.shared_down.weight_scales = gpu::ScaleTable(problem.shared->down);
  }

  const gpu::Grid grid = placement.grid(placement.sms, kCtaThreads, shared_bytes(plan, problem));
  for (int64_t first = 0; first < problem.tokens(); first += plan.pass_tokens) {
    prepare.inputs = inputs_from(problem, first);
    params.add = from_row(problem.add, first);
    params.out = from_row(problem.out, first);
    params.schedule = schedule_for(
        plan, problem, static_cast<int>(std::min<int64_t>(plan.pass_tokens, problem.tokens() - first)));
    gpu::launch_prepare(prepare, placement);
    gpu::launch(function_of(*plan.kernel), grid, placement.stream, &params);
  }
}

}  // namespace

void run(const MoePlan& plan, const MoeProblem& problem, const Device& device, const Context& context) {
  if (problem.tokens() == 0) return;
  const gpu::Placement placement(context.stream, problem.options, device.sms);
  std::visit([&](const auto& kind) { run_plan(kind, problem, placement, context.workspace); }, plan);
}

}  // namespace ng::sm90
