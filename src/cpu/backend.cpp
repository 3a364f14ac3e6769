#include "core/backend.hpp"

#include "cpu/operations.hpp"
#include "cpu/product.hpp"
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

  [[nodiscard]] std::vector<std::string> gemm_plans(const GemmProblem& problem) const override {
    return plan::list_cpu_plans(problem.options, instructions_);
  }

  [[nodiscard]] size_t gemm_workspace(const GemmProblem& problem) const override {
    return plan::choose_cpu_plan(problem, instructions_).layout.bytes;
  }

  void gemm(const GemmProblem& problem, const Context& context) const override {
    cpu::gemm(problem, plan_within(problem, context), context.workspace);
  }

  [[nodiscard]] std::vector<std::string> masked_moe_plans(const MaskedMoeProblem& problem) const override {
    return plan::list_cpu_plans(problem.options, instructions_);
  }

  [[nodiscard]] size_t masked_moe_workspace(const MaskedMoeProblem& problem) const override {
    return plan::choose_cpu_plan(problem, instructions_).layout.bytes;
  }

  void masked_moe(const MaskedMoeProblem& problem, const Context& context) const override {
    cpu::masked_moe(problem, plan_within(problem, context), context.workspace);
  }

  [[nodiscard]] std::vector<std::string> moe_plans(const MoeProblem& problem) const override {
    return plan::list_cpu_plans(problem.options, instructions_);
  }

  [[nodiscard]] size_t moe_workspace(const MoeProblem& problem) const override {
    return plan::choose_cpu_plan(problem, instructions_).layout.bytes;
  }

  void moe(const MoeProblem& problem, const Context& context) const override {
    cpu::moe(problem, plan_within(problem, context), context.workspace);
  }

  [[nodiscard]] size_t quantize_workspace(const QuantizeProblem& /*problem*/) const override { return 0; }

  void quantize(const QuantizeProblem& problem, const Context& /*context*/) const override {
    cpu::quantize(problem);
  }

  [[nodiscard]] size_t act_and_mul_workspace(const ActivationProblem& /*problem*/) const override {
    return 0;
  }

  void act_and_mul(const ActivationProblem& problem, const Context& /*context*/) const override {
    cpu::act_and_mul(problem);
  }

  void route(const RouteProblem& problem, const Context& /*context*/) const override { cpu::route(problem); }

  [[nodiscard]] size_t sort_pairs_workspace(const SortProblem& /*problem*/) const override { return 0; }

  void sort_pairs(const SortProblem& problem, const Context& /*context*/) const override {
    cpu::sort_pairs(problem);
  }

  void scatter_rows(const ScatterProblem& problem, const Context& /*context*/) const override {
    cpu::scatter_rows(problem);
  }

  void gather_rows(const GatherProblem& problem, const Context& /*context*/) const override {
    cpu::gather_rows(problem);
  }

 private:
  template <class Problem>
  [[nodiscard]] plan::CpuPlan plan_within(const Problem& problem, const Context& context) const {
    const plan::CpuPlan chosen = plan::choose_cpu_plan(problem, instructions_);
    require_workspace(context, chosen.layout.bytes);
    return chosen;
  }

  plan::InstructionSet instructions_ = cpu::best_instruction_set();
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace ng
