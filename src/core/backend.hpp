// What the C ABI asks of a device. Every method reports failure by throwing ng::Error.
#pragma once

#include <cstddef>
#include <string>
#include <variant>
#include <vector>

#include "core/error.hpp"
#include "core/problem.hpp"
#include "core/routing.hpp"
#include "core/rows.hpp"

namespace ng {

using PlannedProblem =
    std::variant<const GemmProblem*, const MaskedMoeProblem*, const MoeProblem*, const BlockProblem*>;
using AnyProblem =
    std::variant<const GemmProblem*, const MaskedMoeProblem*, const MoeProblem*, const BlockProblem*,
                 const QuantizeProblem*, const ActivationProblem*, const RouteProblem*, const SortProblem*,
                 const ScatterProblem*, const GatherProblem*>;

template <class Problem>
concept Planned = requires(Problem problem) {
  problem.options.plan;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string describe() const = 0;
  [[nodiscard]] virtual std::vector<std::string> plans(PlannedProblem problem) const = 0;
  [[nodiscard]] virtual size_t workspace_bytes(AnyProblem problem) const = 0;

  // Plans once, and calls with_workspace before it writes anything. It is also called for empty problems, so
  // that bad options are still refused.
  virtual void run(AnyProblem problem, const Context& context) const = 0;
};

// The context with a workspace of at least `needed` bytes: its own, or else one from its allocator.
inline Context with_workspace(Context context, size_t needed) {
  if (context.workspace_bytes >= needed) return context;
  require(context.allocate != nullptr, "workspace_bytes is ", context.workspace_bytes, "; this call needs ",
          needed);
  context.workspace = context.allocate(context.allocator, needed);
  context.workspace_bytes = needed;
  if (context.workspace == nullptr)
    fail(NG_RUNTIME_ERROR, "out of memory for a workspace of ", needed, " bytes");
  require(reinterpret_cast<uintptr_t>(context.workspace) % 16 == 0, "allocate returned ", context.workspace,
          "; a workspace must be aligned to 16 bytes");
  return context;
}

// Each is ready to run when returned, and lives as long as the process.
const Backend& cpu_backend();
const Backend& cuda_backend(int device);  // only in builds with NG_WITH_CUDA

}  // namespace ng
