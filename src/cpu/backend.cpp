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

  [[nodiscard]] std::vector<std::string> moe_plans(const MoeProblem& problem) const override {
    return plan::list_cpu_moe_plans(problem, instructions_);
  }

  [[nodiscard]] size_t moe_workspace(const MoeProblem& problem) const override {
    return plan::choose_cpu_moe_plan(problem, instructions_).layout.bytes;
  }

  void moe(const MoeProblem& problem, const Context& context) const override {
    const plan::CpuMoePlan chosen = plan::choose_cpu_moe_plan(problem, instructions_);
    require_workspace(context, chosen.layout.bytes);
    cpu::moe(problem, chosen, context.workspace);
  }

  [[nodiscard]] size_t quantize_workspace(const QuantizeProblem& /*problem*/) const override { return 0; }

  void quantize(const QuantizeProblem& problem, const Context& /*context*/) const override {
    cpu::quantize(problem);
  }

  void route(const RouteProblem& problem, const Context& /*context*/) const override { cpu::route(problem); }

 private:
  plan::InstructionSet instructions_ = cpu::best_instruction_set();
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace ng
