// Turns a call into a job, and gives it to the leanest kernel that can run it.
#include "cuda/quantize/quantize.hpp"

#include <limits>

#include "core/backend.hpp"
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
          .source = {.data = problem.x.data, .format = problem.x.format},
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
                     .format = gate.format,
                     .activation = problem.activation,
                     .up_offset = gate.cols,
                     .limit = or_infinity(problem.limit)},
          .rule = {.amax_floor = 0.0F, .amax_limit = kInfinity, .pow2 = problem.pow2}};
}

bool is_empty(const Job& job) { return job.x.groups == 0 || job.x.rows == 0 || job.x.cols == 0; }

// Alignment, which a query cannot see, decides between the kernels: so this is the general one's need.
size_t workspace_of(const Job& job) {
  return is_empty(job) || job.static_scale || job.out.format != NG_E4M3 ? 0 : blocks_workspace(job);
}

void run(Job job, const Context& context, int sms) {
  job.sms = sms;
  require_workspace(context, workspace_of(job));
  if (is_empty(job)) return;
  if (strips_can_run(job)) {
    run_strips(job, context);
  } else if (whole_can_run(job)) {
    run_whole(job, context);
  } else {
    run_blocks(job, context);
  }
}

}  // namespace

void load_quantize_kernels() {
  load_strip_kernels();
  load_whole_kernels();
  load_block_kernels();
}

size_t quantize_workspace(const QuantizeProblem& problem) { return workspace_of(job_of(problem)); }

size_t act_and_mul_workspace(const ActivationProblem& problem) { return workspace_of(job_of(problem)); }

void quantize(const QuantizeProblem& problem, const Context& context, int sms) {
  run(job_of(problem), context, sms);
}

void act_and_mul(const ActivationProblem& problem, const Context& context, int sms) {
  run(job_of(problem), context, sms);
}

GemmProblem with_quantized_a(GemmProblem problem, void* memory, const Placement& placement) {
  if (problem.a.format == NG_E4M3) return problem;
  Job job = job_of(QuantizeProblem{.x = problem.a,
                                   .out = plan::quantized_view(problem.a, problem.a_scaling, memory),
                                   .counts = problem.grouping == Grouping::kCounts ? problem.groups : View{},
                                   .static_scale = problem.a_scaling.static_scale != nullptr});
  job.max_blocks = placement.max_blocks();
  run(job,
      {.stream = placement.stream,
       .workspace = static_cast<uint8_t*>(memory) + plan::quantized_bytes(problem.a, problem.a_scaling),
       .workspace_bytes = plan::quantizer_bytes(problem.a, problem.a_scaling)},
      placement.sms);
  problem.a = job.out;
  return problem;
}

}  // namespace ng::gpu
