#include "core/backend.hpp"

#include "cpu/kernels.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"
#include "plan/block_steps.hpp"
#include "plan/cpu_plan.hpp"

namespace ng {
namespace {

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] std::string describe() const override {
    const int threads = cpu::available_threads();
    return concat("cpu: ", plan::name_of(instructions_), ", ", threads,
                  threads == 1 ? " thread" : " threads");
  }

  [[nodiscard]] std::vector<std::string> plans(PlannedProblem any) const override {
    return std::visit(
        [&](const auto* problem) { return plan::list_cpu_plans(options_of(*problem), instructions_); }, any);
  }

  [[nodiscard]] size_t workspace_bytes(AnyProblem any) const override {
    return std::visit([&](const auto* problem) { return bytes_for(*problem); }, any);
  }

  void run(AnyProblem any, const Context& context) const override {
    std::visit([&](const auto* problem) { run_one(*problem, context); }, any);
  }

 private:
  static const Options& options_of(const Planned auto& problem) { return problem.options; }
  static const Options& options_of(const BlockProblem& block) { return block.routed.options; }

  [[nodiscard]] size_t bytes_for(const BlockProblem& block) const {
    const plan::BlockSteps steps = plan::steps_of(block, 1, false, nullptr);
    return steps.bytes + std::max(bytes_for(steps.routed), steps.shared ? bytes_for(*steps.shared) : 0);
  }

  void run_one(const BlockProblem& block, const Context& given) const {
    const Context context = with_workspace(given, bytes_for(block));
    const plan::BlockSteps steps = plan::steps_of(block, 1, false, context.workspace);
    cpu::run(steps.router, block.routed.options.max_sms);
    cpu::run(steps.route, block.routed.options.max_sms);
    if (steps.shared) run_one(*steps.shared, context.after(steps.bytes));
    run_one(steps.routed, context.after(steps.bytes));
  }

  template <class Problem>
  [[nodiscard]] size_t bytes_for(const Problem& problem) const {
    if constexpr (Planned<Problem>) return plan::choose_cpu_plan(problem, instructions_).layout.bytes;
    return 0;
  }

  template <class Problem>
  void run_one(const Problem& problem, const Context& context) const {
    if constexpr (Planned<Problem>) {
      const plan::CpuPlan chosen = plan::choose_cpu_plan(problem, instructions_);
      cpu::run(problem, chosen, with_workspace(context, chosen.layout.bytes).workspace);
    } else {
      cpu::run(problem);
    }
  }

  plan::InstructionSet instructions_ = cpu::best_instruction_set();
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace ng
