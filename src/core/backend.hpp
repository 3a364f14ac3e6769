// What the C ABI asks of a device. Every method reports failure by throwing ng::Error.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "core/problem.hpp"
#include "core/rows.hpp"

namespace ng {

// The methods that run a call refuse a workspace smaller than the query's answer (see require_workspace)
// before they write anything. They are also called for empty problems, so that bad options are still refused.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string describe() const = 0;

  [[nodiscard]] virtual std::vector<std::string> gemm_plans(const GemmProblem& problem) const = 0;
  [[nodiscard]] virtual size_t gemm_workspace(const GemmProblem& problem) const = 0;
  virtual void gemm(const GemmProblem& problem, const Context& context) const = 0;

  [[nodiscard]] virtual std::vector<std::string> masked_moe_plans(const MaskedMoeProblem& problem) const = 0;
  [[nodiscard]] virtual size_t masked_moe_workspace(const MaskedMoeProblem& problem) const = 0;
  virtual void masked_moe(const MaskedMoeProblem& problem, const Context& context) const = 0;

  [[nodiscard]] virtual std::vector<std::string> moe_plans(const MoeProblem& problem) const = 0;
  [[nodiscard]] virtual size_t moe_workspace(const MoeProblem& problem) const = 0;
  virtual void moe(const MoeProblem& problem, const Context& context) const = 0;

  [[nodiscard]] virtual size_t quantize_workspace(const QuantizeProblem& problem) const = 0;
  virtual void quantize(const QuantizeProblem& problem, const Context& context) const = 0;

  [[nodiscard]] virtual size_t act_and_mul_workspace(const ActivationProblem& problem) const = 0;
  virtual void act_and_mul(const ActivationProblem& problem, const Context& context) const = 0;

  virtual void route(const RouteProblem& problem, const Context& context) const = 0;

  [[nodiscard]] virtual size_t sort_pairs_workspace(const SortProblem& problem) const = 0;
  virtual void sort_pairs(const SortProblem& problem, const Context& context) const = 0;
  virtual void scatter_rows(const ScatterProblem& problem, const Context& context) const = 0;
  virtual void gather_rows(const GatherProblem& problem, const Context& context) const = 0;
};

inline void require_workspace(const Context& context, size_t needed) {
  require(context.workspace_bytes >= needed, "workspace_bytes is ", context.workspace_bytes,
          "; this call needs ", needed);
}

// Each is ready to run when returned, and lives as long as the process.
const Backend& cpu_backend();
const Backend& cuda_backend(int device);  // only in builds with NG_WITH_CUDA

}  // namespace ng
