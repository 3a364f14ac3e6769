#include "plan/portable_workspace.hpp"

#include <utility>

#include "core/rows.hpp"
#include "plan/activations.hpp"

namespace ng::portable {
namespace {

constexpr int kAlignment = 256;

template <class Bytes>
size_t take(Workspace& workspace, Bytes bytes) {
  return std::exchange(workspace.bytes, workspace.bytes + round_up(static_cast<size_t>(bytes), kAlignment));
}

// The two GEMMs take turns with the parts.
Workspace layer_workspace(const LayerPlan& plan, const GemmProblem& up, const GemmProblem& down,
                          const View& tokens) {
  Workspace workspace;
  workspace.parts = take(workspace, std::max(parts_bytes(up, static_cast<int>(down.b.cols), plan.up_split_k),
                                             parts_bytes(down, 0, plan.down_split_k)));
  workspace.tokens = take(workspace, plan::input_bytes(tokens, up.a_scaling));
  workspace.hidden = take(workspace, plan::hidden_bytes(down.a));
  return workspace;
}

}  // namespace

int64_t part_columns(const GemmProblem& problem, int channels) {
  return channels > 0 ? 2 * round_up(int64_t{channels}, kTileN) : round_up(problem.b.rows, kTileN);
}

size_t parts_bytes(const GemmProblem& problem, int channels, int split_k) {
  if (split_k == 1) return 0;
  return sizeof(float) * split_k * problem.a.groups * problem.a.rows * part_columns(problem, channels);
}

Workspace workspace_for(const GemmPlan& plan, const GemmProblem& problem) {
  Workspace workspace;
  if (is_empty(problem)) return workspace;
  workspace.parts = take(workspace, parts_bytes(problem, 0, plan.split_k));
  workspace.tokens = take(workspace, plan::input_bytes(problem.a, problem.a_scaling));
  return workspace;
}

Workspace workspace_for(const LayerPlan& plan, const MaskedMoeProblem& problem) {
  return layer_workspace(plan, plan::up_gemm(problem), plan::down_gemm(problem, nullptr), problem.x);
}

Workspace workspace_for(const MoePlan& plan, const MoeProblem& problem) {
  if (problem.tokens() == 0) return {};
  const auto [up, down] = pass_gemms(problem, plan.pass_tokens);
  View tokens = problem.x;
  tokens.rows = plan.pass_tokens;
  const int64_t pairs = up.a.rows;
  Workspace workspace = layer_workspace(plan, up, down, tokens);
  workspace.sort = take(workspace, kMaxSortCtas * problem.experts() * 4);
  workspace.offsets = take(workspace, (problem.experts() + 1) * 4);
  workspace.pair_rows = take(workspace, pairs * 4);
  workspace.row_tokens = take(workspace, pairs * 4);
  // Tokens that differ by pair lie here first. Only the padding of short rows makes them the larger.
  const size_t pair_tokens = problem.has_tokens_by_pair() ? plan::quantized_bytes(up.a, {}) : 0;
  workspace.expert_outputs =
      take(workspace, std::max<size_t>(bytes_of(NG_BFLOAT16, pairs * problem.hidden()), pair_tokens));
  return workspace;
}

PassGemms pass_gemms(const MoeProblem& problem, int64_t tokens) {
  const int64_t pairs = tokens * problem.top_k();
  GemmProblem up;
  const ng_format unquantized = problem.weight_on_input ? NG_BFLOAT16 : problem.x.dtype;
  up.a = {.dtype = problem.weight_only() ? unquantized : NG_E4M3, .rows = pairs, .cols = problem.hidden()};
  up.b = problem.gate_up;
  up.bias = problem.gate_up_bias;
  up.grouping = Grouping::kOffsets;
  up.a_scaling = problem.token_scaling;
  up.options = problem.options;

  GemmProblem down = up;
  down.a = plan::hidden_rows(problem, 1, pairs, nullptr);
  down.b = problem.down;
  down.bias = problem.down_bias;
  down.out = {.dtype = NG_BFLOAT16, .rows = pairs, .cols = problem.hidden(), .row_stride = problem.hidden()};
  return {up, down};
}

}  // namespace ng::portable
