#include "cuda/sm90/gemm/gemm.hpp"

#include <limits>
#include <span>

#include "cuda/quantize/quantize.hpp"
#include "cuda/runtime/launch.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/gemm/gemm_kernel.hpp"
#include "plan/activations.hpp"

namespace ng::sm90 {
namespace {

GemmKernel full_kernel(int columns) {
  return columns <= 192 ? fp8_thin_full_kernel(columns) : fp8_wide_full_kernel();
}

GemmKernel kernel_for(const GemmPlan& plan, const View& weights) {
  const bool slim = plan.is_slim();
  if (has_half_groups(weights)) return slim ? int4_half_group_slim_kernel() : int4_half_group_mixed_kernel();
  if (weights.format == NG_INT4) return slim ? int4_slim_kernel() : int4_mixed_kernel();
  if (!plan.is_full(weights)) return slim ? fp8_slim_kernel() : fp8_mixed_kernel();
  return plan.promote != 0 ? full_kernel(plan.columns) : fp8_unpromoted_kernel(plan.columns);
}

bool suits_tensor_map(const View& out) {
  return has_vector_rows(out) && bytes_of(out.format, out.cols) <= std::numeric_limits<int>::max();
}

template <int kCount>
void add_box(Boxes<kCount>& boxes, std::span<CUtensorMap> maps, const View& operand, int64_t rows) {
  if (rows <= (boxes.count > 0 ? boxes.rows.at(boxes.count - 1) : 0)) return;
  boxes.rows.at(boxes.count) = static_cast<int>(rows);
  maps[boxes.count++] = gpu::tensor_map(operand, static_cast<int>(rows));
}

// In rising order. Only where the rows are counted on the device are they not known exactly.
std::array<int, 5> tile_heights(const GemmProblem& problem, const GemmSchedule& schedule) {
  if (is_counted(problem.grouping)) return {kRowStep, 2 * kRowStep, kNarrowWidth, kFullRows, kMaxWidth};
  const int first = schedule.dense_tile(0).rows;
  const int last = schedule.rows - (schedule.row_tiles - 1) * std::min(schedule.width, kFullRows);
  return {std::min(first, last), std::max(first, last)};
}

// All but where the result goes. problem.a is e4m3.
GemmParams params_for(const GemmPlan& plan, const GemmProblem& problem, const Device& device, bool gated) {
  GemmParams params{};
  params.schedule = schedule_for(plan, problem, device, gated);
  params.layout = layout_for(plan, problem, gated);
  if (gated || plan.pair > 1) {
    add_box(params.weight_boxes, params.weight_maps, problem.b, plan.columns / 2);
  } else {
    add_box(params.weight_boxes, params.weight_maps, problem.b, (problem.b.rows - 1) % plan.columns + 1);
    add_box(params.weight_boxes, params.weight_maps, problem.b,
            std::min<int64_t>(problem.b.rows, plan.columns));
  }
  for (const int rows : tile_heights(problem, params.schedule))
    add_box(params.token_boxes, params.token_maps, problem.a,
            std::min<int64_t>({rows, plan.width, problem.a.rows}));
  params.grouping = problem.grouping;
  params.groups = problem.groups;
  params.tokens = {gpu::ScaleTable(problem.a), !scales_vary_along_k(problem.a)};
  params.weights = {gpu::ScaleTable(problem.b), !scales_vary_along_k(problem.b)};
  params.weight_data = static_cast<const uint8_t*>(problem.b.data);
  params.weight_row_bytes = bytes_of(problem.b.format, problem.b.row_stride);
  params.weight_rows = static_cast<int>(problem.b.rows);
  params.k = static_cast<int>(problem.b.cols);
  params.bias = problem.bias;
  params.loads_scales = !(plan.is_full(problem.b) && params.layout.stages.batch_bytes == 0);
  params.block_scaled = !params.tokens.scales_last && params.tokens.scales.row_shift == 0 &&
                        !params.weights.scales_last && !promotes_by_row(problem.b);
  params.has_factors = has_factors(problem);
  params.factors_by_token = !problem.bias.present() &&
                            (!params.weights.scales_last || problem.b.scales.block_rows >= problem.b.rows);
  params.gated = gated;
  params.prefetch = problem.grouping == Grouping::kNone ? plan.prefetch : 0;
  params.handover = plan.handover;
  params.lookahead = plan.lookahead;
  return params;
}

void launch(const GemmPlan& plan, const GemmParams& params, const GemmProblem& problem, const Device& device,
            Stream stream) {
  const GemmSchedule& schedule = params.schedule;
  gpu::launch(kernel_for(plan, problem.b),
              {.blocks = static_cast<unsigned>(schedule.teams * plan.split),
               .threads = kBlockThreads,
               .shared_bytes = params.layout.end,
               .starts_early = device.blocks_for(problem.options) == device.sms,
               .cluster = static_cast<unsigned>(plan.pair * plan.split)},
              stream, params);
}

void multiply(const GemmPlan& plan, const GemmProblem& problem, int* tickets, const Device& device,
              Stream stream) {
  GemmParams params = params_for(plan, problem, device, false);
  params.tickets = tickets;
  params.out = problem.out;
  params.out_is_aligned = suits_tensor_map(problem.out);
  if (params.out_is_aligned && plan.has_full_tiles(problem.b)) {
    params.warp_out_map = gpu::tensor_map(problem.out, kRowStep);
    const bool one_wave =
        problem.grouping == Grouping::kNone && params.schedule.dense_tiles() <= params.schedule.teams;
    params.hands_off = problem.out.format != NG_FLOAT32 && !one_wave;
    if (params.hands_off) params.tile_out_map = gpu::tensor_map(problem.out, kFullRows);
  }
  launch(plan, params, problem, device, stream);
}

// Takes two zeroed counters from the front of the workspace, if the plan draws tickets.
int* take_tickets(const GemmPlan& plan, const Options& options, const Device& device, Context& context) {
  if (plan.lookahead == 0) return nullptr;
  int* counters = static_cast<int*>(context.workspace);
  context.workspace = static_cast<uint8_t*>(context.workspace) + kTicketBytes;
  gpu::launch(zero_tickets_kernel(),
              {.blocks = 1, .threads = 2, .starts_early = device.blocks_for(options) == device.sms},
              context.stream, counters);
  return counters;
}

}  // namespace

void load_gemm_kernels(const Device& device) {
  for (const GemmKernel kernel :
       {fp8_slim_kernel(), fp8_mixed_kernel(), int4_slim_kernel(), int4_mixed_kernel(),
        int4_half_group_slim_kernel(), int4_half_group_mixed_kernel()}) {
    gpu::load_kernel(kernel, device.shared_bytes);
  }
  gpu::load_kernel(zero_tickets_kernel(), 1);  // with any shared memory, it can share an SM with a product
  for (const int columns : kFullColumns) {
    gpu::load_kernel(full_kernel(columns), device.shared_bytes);
    gpu::load_kernel(fp8_unpromoted_kernel(columns), device.shared_bytes);
  }
}

std::array<int, kMaxCluster + 1> count_clusters(const Device& device) {
  std::array<int, kMaxCluster + 1> clusters{0, device.sms};
  for (unsigned size = 2; size <= kMaxCluster; ++size) {
    gpu::with_config(
        {size, kBlockThreads, device.shared_bytes, false, size}, {}, [&](const cudaLaunchConfig_t& config) {
          // A partition of a GPU may have no room for a size at all.
          if (cudaOccupancyMaxActiveClusters(&clusters.at(size),
                                             reinterpret_cast<const void*>(full_kernel(kTileColumns)),
                                             &config) != cudaSuccess)
            cudaGetLastError();
        });
  }
  return clusters;
}

void run(const GemmPlan& plan, const GemmProblem& problem, const Device& device, const Context& context) {
  if (is_empty(problem)) return;
  const gpu::Placement placement(context.stream, problem.options, device.sms);
  Context rest = context;
  int* tickets = take_tickets(plan, problem.options, device, rest);
  multiply(plan, gpu::with_quantized_a(problem, rest.workspace, placement), tickets, device, context.stream);
}

void run(const GemmPlan& plan, const MaskedMoeProblem& problem, const Device& device,
         const Context& context) {
  if (problem.x.rows == 0) return;
  GemmProblem up = plan::up_product(problem);
  uint8_t* hidden_memory = static_cast<uint8_t*>(context.workspace) + workspace_bytes(plan, up);
  const GemmProblem down = plan::down_product(problem, hidden_memory);
  const gpu::Placement placement(context.stream, problem.options, device.sms);
  Context rest = context;
  int* tickets = take_tickets(plan, problem.options, device, rest);
  up = gpu::with_quantized_a(up, rest.workspace, placement);

  GemmParams params = params_for(plan, up, device, true);
  params.tickets = tickets;
  params.gating = gpu::gating_of(problem);
  params.hidden = gpu::group_rows(plan::hidden_view(problem, hidden_memory));
  launch(plan, params, up, device, context.stream);
  multiply(plan, down, tickets == nullptr ? nullptr : tickets + 1, device, context.stream);
}

}  // namespace ng::sm90
