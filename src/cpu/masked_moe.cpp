// The masked MoE layer on the CPU. A pass reads all its rows of x before it writes them in out, which may be
// x.
#include "cpu/operations.hpp"
#include "cpu/steps.hpp"

namespace ng::cpu {

void masked_moe(const MaskedMoeProblem& problem, const plan::CpuPlan& plan, void* workspace) {
  const int max_threads = problem.options.max_sms;
  const auto pass = [&](const Runs& runs) {
    auto* tokens = plan::CpuLayout::part<float>(workspace, plan.layout.tokens);
    auto* hidden = plan::CpuLayout::part<float>(workspace, plan.layout.hidden);
    load_rows(problem.x, runs, problem.token_scaling, max_threads, tokens);
    runs.for_each_tile(problem.intermediate(), problem.hidden(), max_threads, [&](const Tile& tile) {
      compute_hidden(plan.instructions, problem, tile, tokens, nullptr, hidden);
    });
    runs.for_each_tile(problem.hidden(), problem.intermediate(), max_threads, [&](const Tile& tile) {
      compute_output(plan.instructions, tile, hidden, problem.down, View(), problem.out);
    });
  };
  for_each_pass(problem.x, Grouping::kCounts, problem.counts, problem.experts(), plan.pass_tokens, pass);
}

}  // namespace ng::cpu
