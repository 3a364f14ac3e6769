// Choosing each token's experts on the CPU, where logits come in one part.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <span>

#include "cpu/elements.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace ng::cpu {
namespace {

using Scores = std::array<float, kMaxExperts>;

// A value and its index as one integer. Larger is better: the larger value, NaN last, then the lower index.
using Rank = uint64_t;
using Ranks = std::array<Rank, kMaxExperts>;

Rank rank_of(float value, int index) {
  const uint32_t bits = bits_of(value + 0.0F);  // the sum turns -0 into +0
  const uint32_t ordered = (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
  return (Rank{is_nan(value) ? 0 : ordered} << 32) | ~static_cast<uint32_t>(index);
}

int index_of(Rank rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

void move_best_to_front(std::span<Rank> ranks, int count) {
  std::partial_sort(ranks.begin(), ranks.begin() + count, ranks.end(), std::greater<>());
}

float sigmoid(float value) { return 1.0F / (1.0F + std::exp(-value)); }

void apply_scoring(ng_scoring scoring, std::span<float> values) {
  if (scoring == NG_SIGMOID) {
    for (float& value : values) value = sigmoid(value);
    return;
  }
  if (scoring == NG_SQRT_SOFTPLUS) {
    for (float& value : values)
      value = std::sqrt(value > kLinearSoftplus ? value : std::log1p(std::exp(value)));
    return;
  }
  float largest = -std::numeric_limits<float>::infinity();
  for (const float value : values) largest = std::max(largest, value);
  double sum = 0.0;
  for (float& value : values) {
    value = std::exp(value - largest);
    sum += value;
  }
  for (float& value : values) value /= static_cast<float>(sum);
}

// Fills `candidates` with the experts of the best groups, and returns how many there are.
int gather_candidates(const RouteProblem& problem, const Scores& choice, Ranks& candidates) {
  const int group_size = static_cast<int>(problem.logits.cols) / problem.groups;
  const auto rank_group = [&](int group, int place) {
    for (int i = 0; i < group_size; ++i) {
      const int expert = group * group_size + i;
      candidates[place + i] = rank_of(choice[expert], expert);
    }
  };
  if (problem.groups == 1) {
    rank_group(0, 0);
    return group_size;
  }
  Ranks groups;
  for (int group = 0; group < problem.groups; ++group) {
    rank_group(group, 0);
    move_best_to_front(std::span(candidates).first(group_size), std::min(group_size, 2));
    const float second =
        group_size > 1 && problem.group_scoring == NG_GROUP_TOP2 ? choice[index_of(candidates[1])] : 0.0F;
    groups[group] = rank_of(choice[index_of(candidates[0])] + second, group);
  }
  move_best_to_front(std::span(groups).first(problem.groups), problem.top_groups);
  for (int kept = 0; kept < problem.top_groups; ++kept) rank_group(index_of(groups[kept]), kept * group_size);
  return problem.top_groups * group_size;
}

void route_token(const RouteProblem& problem, int64_t token) {
  const auto experts = static_cast<int>(problem.logits.cols);
  const int top_k = problem.top_k;
  Scores scores;
  Scores choice;
  for (int expert = 0; expert < experts; ++expert) {
    const float bias = problem.logit_bias.present() ? float_at(problem.logit_bias, 0, expert) : 0.0F;
    scores[expert] = choice[expert] = float_at(problem.logits, token, expert) + bias;
  }
  apply_scoring(problem.scoring, std::span(scores).first(experts));
  if (!problem.ranks_logits()) {
    for (int expert = 0; expert < experts; ++expert) {
      choice[expert] = scores[expert] + (problem.bias.present() ? float_at(problem.bias, 0, expert) : 0.0F);
    }
  }

  const LayerRouting& layers = problem.layers;
  const bool is_padding = layers.padding_of(token) != 0;
  const auto tell_layers = [&](int slot, int32_t id, float weight) {
    if (layers.ids == nullptr) return;
    layers.ids[token * (top_k + 1) + slot] = is_padding ? -1 : id;
    layers.weights[token * (top_k + 1) + slot] = weight;
  };
  Ranks best;
  move_best_to_front(std::span(best).first(gather_candidates(problem, choice, best)), top_k);
  float sum = 0.0F;
  for (int slot = 0; slot < top_k; ++slot) sum += scores[index_of(best[slot])];
  const float divisor = problem.renormalize ? sum + 1e-20F : 1.0F;
  for (int slot = 0; slot < top_k; ++slot) {
    const int expert = index_of(best[slot]);
    const float weight = scores[expert] / divisor * problem.scale;
    if (problem.ids.present()) *address_of<int32_t>(problem.ids, 0, token, slot) = is_padding ? -1 : expert;
    if (problem.weights.present()) *address_of<float>(problem.weights, 0, token, slot) = weight;
    tell_layers(slot, mapped_id(expert, layers.expert_map, layers.experts), weight);
  }
  tell_layers(top_k, layers.shared_id,
              layers.gate_logits.present() ? sigmoid(float_at(layers.gate_logits, token, 0)) : 1.0F);
}

}  // namespace

void run(const RouteProblem& problem, int max_threads) {
  constexpr double kCyclesPerLogit = 30;
  const int threads = threads_for(
      kCyclesPerLogit * static_cast<double>(problem.logits.rows * problem.logits.cols), max_threads);
  parallel_for(threads, problem.logits.rows, [&](int64_t token) { route_token(problem, token); });
}

}  // namespace ng::cpu
