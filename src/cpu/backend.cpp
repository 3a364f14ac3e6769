#include "core/backend.hpp"

#include "cpu/kernels.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"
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
        [&](const auto* problem) { return plan::list_cpu_plans(problem->options, instructions_); }, any);
  }

  [[nodiscard]] size_t workspace_bytes(AnyProblem any) const override {
    return std::visit([&](const auto* problem) { return bytes_for(*problem); }, any);
  }

  void run(AnyProblem any, const Context& context) const override {
    std::visit([&](const auto* problem) { run_one(*problem, context); }, any);
  }

 private:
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
