// Turns a call into a job, and gives it to the leanest kernel that can run it.
#include "cuda/quantize/quantize.hpp"

#include <limits>

#include "cuda/quantize/job.hpp"
#include "plan/activations.hpp"

namespace ng::gpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

float or_infinity(float limit) {
  if (limit > 0.0F) return limit;
  return kInfinity;
}

Job job_of(const QuantizeProblem& problem) {
  return {.x = problem.x,
          .out = problem.out,
          .counts = problem.counts,
          .source = {.data = problem.x.data, .dtype = problem.x.dtype},
          .rule = {.amax_floor = problem.amax_floor,
                   .amax_limit = or_infinity(problem.amax_limit),
                   .pow2 = problem.pow2},
          .static_scale = problem.static_scale};
}

Job job_of(const ActivationProblem& problem) {
  View gate = problem.gate_up;
  gate.cols = problem.out.cols;
  return {.x = gate,
          .out = problem.out,
          .counts = problem.counts,
          .source = {.data = gate.data,
                     .dtype = gate.dtype,
                     .up_offset = gate.cols,
                     .gate = Gate(problem.activation)},
          .rule = {.amax_floor = 0.0F, .amax_limit = kInfinity, .pow2 = problem.pow2}};
}

bool is_empty(const Job& job) { return job.x.groups == 0 || job.x.rows == 0 || job.x.cols == 0; }

// Alignment, which a query cannot see, decides between the kernels: so this is the general one's need.
size_t workspace_of(const Job& job) {
  return is_empty(job) || job.static_scale || job.out.dtype != NG_E4M3 ? 0 : blocks_workspace(job);
}

void run_job(Job job, const Placement& placement, void* workspace) {
  job.sms = placement.sms;
  job.max_ctas = placement.max_ctas();
  const Context context{.stream = placement.stream, .workspace = workspace};
  if (is_empty(job)) return;
  if (segments_can_run(job)) {
    run_segments(job, context);
  } else if (whole_can_run(job)) {
    run_whole(job, context);
  } else {
    run_blocks(job, context);
  }
}

}  // namespace

void load_quantize_kernels() {
  load_segment_kernels();
  load_whole_kernels();
  load_block_kernels();
}

size_t workspace_bytes(const QuantizeProblem& problem) { return workspace_of(job_of(problem)); }

size_t workspace_bytes(const ActivationProblem& problem) { return workspace_of(job_of(problem)); }

void run(const QuantizeProblem& problem, const Placement& placement, void* workspace) {
  run_job(job_of(problem), placement, workspace);
}

void run(const ActivationProblem& problem, const Placement& placement, void* workspace) {
  run_job(job_of(problem), placement, workspace);
}

GemmProblem with_quantized_a(GemmProblem problem, void* memory, const Placement& placement) {
  if (problem.a.dtype == NG_E4M3 || problem.weight_only()) return problem;
  const QuantizeProblem quantize{.x = problem.a,
                                 .out = plan::quantized_view(problem.a, problem.a_scaling, memory),
                                 .counts = problem.grouping == Grouping::kCounts ? problem.groups : View{},
                                 .static_scale = problem.a_scaling.static_scale.present()};
  run(quantize, placement,
      static_cast<uint8_t*>(memory) + plan::quantized_bytes(problem.a, problem.a_scaling));
  problem.a = quantize.out;
  return problem;
}

}  // namespace ng::gpu
