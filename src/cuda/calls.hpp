// Each kind of call on a GPU, once it is planned: the workspace that it needs, and its launches.
#pragma once

#include <optional>
#include <type_traits>
#include <variant>

#include "core/backend.hpp"
#include "cuda/moe/route.hpp"
#include "cuda/portable/run.hpp"
#include "cuda/quantize/quantize.hpp"
#include "cuda/rows/rows.hpp"
#include "cuda/sm90/gemv/run.hpp"
#include "cuda/sm90/lean/run.hpp"
#include "cuda/sm90/run.hpp"
#include "cuda/sm90/slice/run.hpp"
#include "plan/activations.hpp"
#include "plan/block_steps.hpp"

namespace ng::gpu {

// Each kind of Device has its plans, and the kernels that run them, in its own namespace.
template <class Device>
struct Gpu {
  static constexpr bool kPortable = std::is_same_v<Device, portable::Device>;

  Device own;
  portable::Device portable;  // serves the weight-only calls that Hopper's kernels do not
};

inline bool is_for_hopper(const GemmProblem& problem) {
  return sm90::has_kernels(kind_for(problem), problem.b, problem.options);
}
inline bool is_for_hopper(const MaskedMoeProblem& layer) {
  return is_for_hopper(plan::up_gemm(layer)) && is_for_hopper(plan::down_gemm(layer, nullptr)) &&
         sm90::is_accurate_enough(layer, layer.options);
}
inline bool is_for_hopper(const MoeProblem& layer) {
  const KernelKind kind = kind_for(layer);
  return sm90::has_kernels(kind, layer.gate_up, layer.options) &&
         sm90::has_kernels(kind.of_down(), layer.down, layer.options) &&
         sm90::is_accurate_enough(layer, layer.options);
}

template <class Device, class Problem>
struct PlanOn {
  const Device& device;
  decltype(choose_plan(std::declval<Problem>(), std::declval<Device>())) plan;
};

// The plan of a GEMM or a layer. It serves any problem that differs only in where its workspace is.
template <class Device, class Problem>
class Chosen {
 public:
  Chosen(const Gpu<Device>& gpu, const Problem& problem) : on_(choose(gpu, problem)) {}

  [[nodiscard]] std::vector<std::string> plans(const Problem& problem) const {
    return std::visit([&](const auto& on) { return list_plans(problem, on.device); }, on_);
  }
  [[nodiscard]] size_t bytes(const Problem& problem) const {
    return std::visit([&](const auto& on) { return workspace_bytes(on.plan, problem); }, on_);
  }
  void launch(const Problem& problem, Context context) const {
    context.stream.portable |= on_.index() == 1;
    std::visit([&](const auto& on) { run(on.plan, problem, on.device, context); }, on_);
  }

 private:
  using Own = PlanOn<Device, Problem>;
  using Portable = PlanOn<portable::Device, Problem>;
  using On = std::variant<Own, Portable>;

  static On choose(const Gpu<Device>& gpu, const Problem& problem) {
    if (problem.weight_only() && !is_for_hopper(problem))
      return On(std::in_place_index<1>, Portable{gpu.portable, choose_plan(problem, gpu.portable)});
    return On(std::in_place_index<0>, Own{gpu.own, choose_plan(problem, gpu.own)});
  }

  On on_;
};

// The calls that have the same kernels on every GPU, and no plans.
template <class Device, class Problem>
struct Call {
  const Gpu<Device>& gpu;
  const Problem& problem;

  [[nodiscard]] size_t bytes() const {
    if constexpr (std::is_same_v<Problem, SortProblem>)
      return workspace_bytes(problem, Gpu<Device>::kPortable);
    if constexpr (requires { workspace_bytes(problem); }) return workspace_bytes(problem);
    return 0;
  }
  void run(const Context& context) const {
    ng::gpu::run(problem, Placement(context.stream, {}, gpu.own.sms), context.workspace);
  }
};

template <class Device, std::derived_from<Experts> Layer>
class Call<Device, Layer> {
 public:
  Call(const Gpu<Device>& gpu, const Layer& layer) : layer_(layer), chosen_(gpu, layer) {}

  [[nodiscard]] std::vector<std::string> plans() const { return chosen_.plans(layer_); }
  [[nodiscard]] size_t bytes() const { return chosen_.bytes(layer_); }
  void run(const Context& context) const { chosen_.launch(layer_, context); }

 private:
  const Layer& layer_;
  Chosen<Device, Layer> chosen_;
};

// A GEMM by the kernels that serve any shape. Those know nothing of `add`, which another kernel adds.
template <class Device>
class TiledGemm {
 public:
  TiledGemm(const Gpu<Device>& gpu, const GemmProblem& problem)
      : problem_(problem),
        before_add_(problem.add.present() ? std::optional(plan::before_add(problem, nullptr)) : std::nullopt),
        chosen_(gpu, product()),
        sms_(gpu.own.sms) {}

  [[nodiscard]] std::vector<std::string> plans() const { return chosen_.plans(product()); }
  [[nodiscard]] size_t bytes() const { return product_bytes() + chosen_.bytes(product()); }

  void run(const Context& context) const {
    if (!before_add_) return chosen_.launch(problem_, context);
    const GemmProblem first = plan::before_add(problem_, context.workspace);
    chosen_.launch(first, context.after(product_bytes()));
    gather_rows({{.x = first.out, .rows = {}, .weights = {}, .out = problem_.out}, 1.0F, problem_.add, true},
                Placement(context.stream, problem_.options, sms_));
  }

 private:
  [[nodiscard]] const GemmProblem& product() const { return before_add_ ? *before_add_ : problem_; }
  [[nodiscard]] size_t product_bytes() const { return before_add_ ? plan::before_add_bytes(problem_) : 0; }

  const GemmProblem& problem_;
  std::optional<GemmProblem> before_add_;
  Chosen<Device, GemmProblem> chosen_;
  int sms_;
};

template <>
struct Call<portable::Device, GemmProblem> : TiledGemm<portable::Device> {
  using TiledGemm::TiledGemm;
};

// Hopper has plans of other kinds for the smallest and the largest dense GEMMs.
template <>
class Call<sm90::Device, GemmProblem> {
 public:
  Call(const Gpu<sm90::Device>& gpu, const GemmProblem& problem)
      : gpu_(gpu), problem_(problem), other_(choose_other(problem, gpu.own)) {
    if (!other_) tiled_.emplace(gpu, problem);
  }

  [[nodiscard]] std::vector<std::string> plans() const {
    GemmProblem tiled = problem_;
    if (other_) tiled.options.plan = {};
    std::vector<std::string> plans = TiledGemm(gpu_, tiled).plans();
    if (other_)
      plans.insert(plans.begin(), std::visit([](const auto& kind) { return plan::print(kind); }, *other_));
    const auto list = [&](const auto& best) {
      if (best) plan::add_once(plans, plan::print(*best));
    };
    list(sm90::best_gemv_plan(problem_, gpu_.own));
    list(sm90::best_slice_plan(problem_, gpu_.own));
    list(sm90::best_lean_plan(problem_, gpu_.own));
    list(sm90::best_convert_plan(problem_));
    return plans;
  }

  [[nodiscard]] size_t bytes() const {
    const auto needed = [&](const auto& kind) -> size_t {
      if constexpr (requires { workspace_bytes(kind, problem_); }) return workspace_bytes(kind, problem_);
      return 0;
    };
    return tiled_ ? tiled_->bytes() : other_ ? std::visit(needed, *other_) : 0;
  }

  void run(const Context& context) const {
    if (other_) std::visit([&](const auto& kind) { sm90::run(kind, problem_, gpu_.own, context); }, *other_);
    if (tiled_) tiled_->run(context);
  }

 private:
  using Other = std::variant<sm90::GemvPlan, sm90::SlicePlan, sm90::LeanPlan, sm90::ConvertPlan>;

  static std::optional<Other> choose_other(const GemmProblem& problem, const sm90::Device& device) {
    if (const auto gemv = sm90::choose_gemv_plan(problem, device)) return *gemv;
    if (const auto slices = sm90::choose_slice_plan(problem, device)) return *slices;
    if (const auto lean = sm90::choose_lean_plan(problem, device)) return *lean;
    if (const auto convert = sm90::choose_convert_plan(problem, device)) return *convert;
    return std::nullopt;
  }

  const Gpu<sm90::Device>& gpu_;
  const GemmProblem& problem_;
  std::optional<Other> other_;
  std::optional<TiledGemm<sm90::Device>> tiled_;
};

template <class Device>
class Call<Device, BlockProblem> {
 public:
  Call(const Gpu<Device>& gpu, const BlockProblem& block)
      : block_(block),
        sms_(gpu.own.sms),
        router_(plan::choose_router_plan(block.router, block.routed.options, sms_)),
        shared_joins_(!Gpu<Device>::kPortable && plan::shared_can_join(block)),
        steps_(plan::steps_of(block, router_.parts, shared_joins_, nullptr)),
        routed_(gpu, steps_.routed) {
    if (steps_.shared) shared_.emplace(gpu, *steps_.shared);
  }

  [[nodiscard]] std::vector<std::string> plans() const { return routed_.plans(steps_.routed); }
  [[nodiscard]] size_t bytes() const {
    return steps_.bytes + std::max(routed_.bytes(steps_.routed),
                                   shared_ && steps_.shared ? shared_->bytes(*steps_.shared) : 0);
  }

  void run(const Context& context) const {
    const plan::BlockSteps steps = plan::steps_of(block_, router_.parts, shared_joins_, context.workspace);
    const Placement placement(context.stream, block_.routed.options, sms_);
    ng::gpu::run(router_, steps.router, placement);
    ng::gpu::run(steps.route, placement);
    if (shared_ && steps.shared) shared_->launch(*steps.shared, context.after(steps.bytes));
    routed_.launch(steps.routed, context.after(steps.bytes));
  }

 private:
  const BlockProblem& block_;
  int sms_;
  plan::RouterPlan router_;
  bool shared_joins_;
  plan::BlockSteps steps_;
  Chosen<Device, MoeProblem> routed_;
  std::optional<Chosen<Device, MoeProblem>> shared_;
};

}  // namespace ng::gpu
