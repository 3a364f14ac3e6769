// Launching the GEMM kernel: once, or twice for a masked layer.
#include <limits>
#include <span>

#include "cuda/quantize/quantize.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/convert.hpp"
#include "cuda/sm90/gemm_params.hpp"
#include "cuda/sm90/instances.hpp"
#include "cuda/sm90/prelude.hpp"
#include "cuda/sm90/run.hpp"
#include "plan/activations.hpp"

namespace ng::sm90 {
namespace {

template <int kCount>
void add_box(Boxes<kCount>& boxes, std::span<CUtensorMap> maps, const View& operand, int64_t rows,
             int row_step = 1) {
  if (rows <= (boxes.count > 0 ? boxes.rows.at(boxes.count - 1) : 0)) return;
  boxes.rows.at(boxes.count) = static_cast<int>(rows);
  maps[boxes.count++] = gpu::tensor_map(operand, static_cast<int>(rows), 256, row_step);
}

// In rising order. Only where the rows are counted on the device are they not known exactly.
std::array<int, 5> tile_heights(const GemmProblem& problem, const GemmSchedule& schedule) {
  if (is_counted(problem.grouping) && schedule.row_tiling.tile_m == kTallTileM)
    return {kStepM, 2 * kStepM, kSmallTileM, kFullTileM, kTallTileM};
  if (is_counted(problem.grouping) && needs_decoding(kind_for(problem).format))
    return {kStepM, 2 * kStepM, kSmallTileM, 6 * kStepM, kMaxTileM};
  if (is_counted(problem.grouping)) return {kStepM, 2 * kStepM, kSmallTileM, kFullTileM, kMaxTileM};
  const int first = schedule.dense_tile(0).rows;
  const int last = schedule.rows - (schedule.m_tiles - 1) * schedule.row_tiling.step.value;
  return {std::min(first, last), std::max(first, last)};
}

// All but where the result goes. problem.a is in the MMA's type. `layer`: the GEMM is the first of this
// masked layer.
GemmParams params_for(const GemmPlan& plan, const GemmProblem& problem, const Device& device,
                      const Experts* layer) {
  const bool gated = layer != nullptr;
  const Weights& weights = problem.b;
  GemmParams params{};
  params.schedule = schedule_for(plan, problem, device, gated ? layer->intermediate() : 0);
  params.layout = layout_for(plan, problem, gated);
  if (gated || plan.multicast > 1) {
    add_box(params.weight_boxes, params.weight_maps, weights, plan.tile_n / 2,
            gated ? layer->channel_step() : 1);
  } else if (folds_scales(plan.kernel->kind())) {
    // Rows past the last must be zeros, or they would send their warp down the slow path.
    add_box(params.weight_boxes, params.weight_maps, weights, plan.tile_n);
  } else {
    add_box(params.weight_boxes, params.weight_maps, weights, (weights.rows - 1) % plan.tile_n + 1);
    add_box(params.weight_boxes, params.weight_maps, weights, std::min<int64_t>(weights.rows, plan.tile_n));
  }
  View tokens = problem.a;
  if (folds_scales(plan.kernel->kind())) tokens.cols = round_up(tokens.cols, kTileK);
  for (const int rows : tile_heights(problem, params.schedule))
    add_box(params.token_boxes, params.token_maps, tokens,
            std::min<int64_t>({rows, plan.tile_m, problem.a.rows}));
  params.grouping = problem.grouping;
  params.groups = problem.groups;
  params.gemm = gpu::Gemm(problem.a, weights, problem.bias);
  params.gemm.epilogue.late_token_scales = !problem.weight_only() && !scales_vary_along_k(problem.a);
  params.gemm.epilogue.late_weight_scales = weights.has_late_scales();
  if (problem.weight_only()) params.gemm.set_late_scales_apart(weights);
  params.weight_data = static_cast<const uint8_t*>(weights.data);
  params.weight_row_bytes = bytes_of(weights.dtype, weights.row_stride);
  params.loads_scales = plan.kernel->family != Family::kLargeM || params.layout.stages.batch_bytes != 0;
  params.block_scaled = scales_vary_along_k(problem.a) && problem.a.scales.block_rows == 1 &&
                        !weights.has_late_scales() && !weights.has_row_scales() &&
                        weights.scales.dtype == NG_FLOAT32;
  params.has_late_step = has_late_step(problem);
  params.late_by_token =
      !problem.bias.present() && (!weights.has_late_scales() || weights.scales.block_rows >= weights.rows);
  params.prefetch = problem.grouping == Grouping::kNone ? plan.prefetch : 0;
  params.pdl_trigger = plan.pdl_trigger;
  params.lookahead = plan.lookahead;
  return params;
}

void launch(const GemmPlan& plan, const GemmParams& params, const gpu::Placement& placement) {
  gpu::Grid grid = placement.grid(params.schedule.wave * plan.split_k, kCtaThreads, params.layout.end);
  grid.cluster = plan.multicast * plan.split_k;
  gpu::launch(functions_of(*plan.kernel).main, grid, placement.stream, &params);
}

void multiply(const GemmPlan& plan, const GemmProblem& problem, int* tickets, const Device& device,
              const gpu::Placement& placement) {
  const View& out = problem.out;
  GemmParams params = params_for(plan, problem, device, nullptr);
  params.tickets = tickets;
  params.out = out;
  params.out_is_aligned =
      has_vector_rows(out) && bytes_of(out.dtype, out.cols) <= std::numeric_limits<int>::max();
  if (plan.kernel->has(kTransposed)) {
    params.has_store_warp = true;
    params.tile_out_map = gpu::tensor_map(out, kSmallTileM);
  } else if (params.out_is_aligned && plan.has_full_tiles()) {
    params.warp_out_map = gpu::tensor_map(out, kStepM);
    const bool one_wave =
        problem.grouping == Grouping::kNone && params.schedule.dense_tiles() <= params.schedule.wave;
    params.has_store_warp = out.dtype != NG_FLOAT32 && !one_wave;
    if (params.has_store_warp) params.tile_out_map = gpu::tensor_map(out, kFullTileM);
  }
  launch(plan, params, placement);
}

// A GEMM whose tokens are as the kernel takes them, and two zeroed counters if the plan draws tickets.
struct Prepared {
  GemmProblem problem;
  int* tickets;
};

Prepared prepare(const GemmPlan& plan, const GemmProblem& given, void* workspace,
                 const gpu::Placement& placement) {
  Prelude prelude;
  if (plan.lookahead > 0) {
    prelude.tickets = static_cast<int*>(workspace);
    workspace = static_cast<uint8_t*>(workspace) + kTicketBytes;
  }
  if (!folds_scales(plan.kernel->kind())) {
    launch_prelude(prelude, placement);
    return {gpu::with_quantized_a(given, workspace, placement), prelude.tickets};
  }
  GemmProblem problem = gpu::with_quantized_a(given, workspace, placement);
  prelude.tokens = problem.a;
  if (problem.grouping == Grouping::kCounts) prelude.counts = problem.groups;
  prelude.reordered = plan::quantized_view(problem.a, {}, workspace);
  prelude.reordered.scales = problem.a.scales;
  launch_prelude(prelude, placement);
  problem.a = prelude.reordered;
  return {problem, prelude.tickets};
}

// Only a dense GEMM has large clusters, and its workspace does not depend on its plan.
GemmPlan fitted_to(Stream stream, const GemmPlan& plan, const GemmProblem& problem, Device device) {
  if (gpu::has_room_for_cluster(stream, plan.split_k * plan.multicast)) return plan;
  std::fill(device.clusters.begin() + gpu::kSureCluster + 1, device.clusters.end(), 0);
  return choose_plan(problem, device);
}

}  // namespace

void run(const GemmPlan& chosen, const GemmProblem& problem, const Device& device, const Context& context) {
  if (is_empty(problem)) return;
  const GemmPlan plan = fitted_to(context.stream, chosen, problem, device);
  const gpu::Placement placement(context.stream, problem.options, device.sms);
  const auto [prepared, tickets] = prepare(plan, problem, context.workspace, placement);
  multiply(plan, prepared, tickets, device, placement);
}

void run(const ConvertPlan& plan, const GemmProblem& given, const Device& device, const Context& context) {
  if (is_empty(given)) return;
  if (!has_vector_rows(given.out)) {
    require(given.options.plan.empty(), "out is at ", given.out.data, "; under ", ConvertPlan::kName,
            " it must be aligned to 16 bytes");
    GemmProblem decoded = given;
    decoded.options.plan = "sm90-gemm split_k=1";  // which has the same bits, and needs no more workspace
    return run(choose_plan(decoded, device), given, device, context);
  }
  const gpu::Placement placement(context.stream, given.options, device.sms);
  const GemmProblem problem = gpu::with_quantized_a(given, context.workspace, placement);
  void* memory = context.after(converted_offset(given)).workspace;
  for (int64_t first = 0; first < problem.b.rows; first += plan.pass_rows) {
    const GemmProblem swapped = swapped_pass(plan, problem, first, memory);
    convert_weights(problem.b, first, swapped.a, placement);
    multiply(choose_transposed_plan(swapped, device), swapped, nullptr, device, placement);
  }
}

void run(const GemmPlan& plan, const MaskedMoeProblem& problem, const Device& device,
         const Context& context) {
  if (problem.x.rows == 0) return;
  const gpu::Placement placement(context.stream, problem.options, device.sms);
  const GemmProblem up = plan::up_gemm(problem);
  uint8_t* hidden = static_cast<uint8_t*>(context.workspace) + workspace_bytes(plan, up);
  const auto [prepared, tickets] = prepare(plan, up, context.workspace, placement);

  GemmParams params = params_for(plan, prepared, device, &problem);
  params.tickets = tickets;
  params.gemm.gate(problem, plan::hidden_view(problem, hidden));
  launch(plan, params, placement);
  multiply(plan_of_down(plan), plan::down_gemm(problem, hidden), tickets == nullptr ? nullptr : tickets + 1,
           device, placement);
}

}  // namespace ng::sm90
