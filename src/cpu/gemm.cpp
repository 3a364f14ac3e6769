// Dense, grouped and masked GEMMs on the CPU.
#include "cpu/operations.hpp"
#include "cpu/steps.hpp"

namespace ng::cpu {

void run(const GemmProblem& problem, const plan::CpuPlan& plan, void* workspace) {
  const Weights& b = problem.b;
  const Kernel kernel = kernel_for(plan.instructions, b.format);
  const int max_threads = problem.options.max_sms;
  for_each_pass(problem.a, problem.grouping, problem.groups, b.groups, plan.pass_tokens,
                [&](const Runs& runs) {
                  auto* rows = plan::CpuLayout::part<float>(workspace, plan.layout.tokens);
                  load_rows(problem.a, runs, problem.a_scaling, max_threads, rows);
                  runs.for_each_tile(b.rows, b.cols, max_threads, [&](const Tile& tile) {
                    compute_output(kernel, tile, rows, b, problem.bias, problem.out, problem.add);
                  });
                });
}

}  // namespace ng::cpu
