// The MoE layer, routed and masked, on the CPU.
#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

#include "cpu/elements.hpp"
#include "cpu/operations.hpp"
#include "cpu/steps.hpp"
#include "cpu/threads.hpp"
#include "cpu/vectors.hpp"

namespace ng::cpu {
namespace {

// Runs the layer on a range of tokens. It reads all of their x before it writes their out, which may be x.
class Pass {
 public:
  Pass(const MoeProblem& problem, const plan::CpuPlan& plan, void* workspace, int64_t first_token)
      : problem_(problem),
        kernel_(kernel_for(plan.instructions, problem.down.format)),
        first_token_(first_token),
        token_count_(static_cast<int>(std::min(plan.pass_tokens, problem.tokens() - first_token))),
        tokens_(plan::CpuLayout::part<float>(workspace, plan.layout.tokens)),
        hidden_(plan::CpuLayout::part<float>(workspace, plan.layout.hidden)),
        expert_out_(plan::CpuLayout::part<float>(workspace, plan.layout.expert_out)),
        token_of_row_(plan::CpuLayout::part<int32_t>(workspace, plan.layout.token_of_row)),
        row_of_slot_(plan::CpuLayout::part<int32_t>(workspace, plan.layout.row_of_slot)) {}

  void run() {
    sort_by_expert();
    const int64_t hidden = problem_.hidden();
    const int64_t intermediate = problem_.intermediate();
    const int max_threads = problem_.options.max_sms;
    const int row_threads =
        threads_for(static_cast<double>(token_count_ * hidden) * problem_.top_k(), max_threads);

    // Tokens that differ by pair borrow the rows of the experts' outputs, which the first GEMM does not need.
    const bool by_pair = problem_.has_tokens_by_pair();
    parallel_for(row_threads, token_count_, [&](int64_t token) {
      if (by_pair) return load_pairs(token);
      load_row(problem_.x, {0, first_token_ + token}, problem_.token_scaling, tokens_ + token * hidden);
    });
    runs_.for_each_tile(intermediate, hidden, max_threads, [&](const Tile& tile) {
      compute_hidden(kernel_, problem_, tile, by_pair ? expert_out_ : tokens_,
                     by_pair ? nullptr : token_of_row_, hidden_);
    });
    runs_.for_each_tile(hidden, intermediate, max_threads, [&](const Tile& tile) {
      compute_sums(kernel_, tile, hidden_, problem_.down, problem_.down_bias,
                   expert_out_ + tile.first_row * hidden + tile.first_col, hidden);
    });
    parallel_for(row_threads, token_count_, [&](int64_t token) { combine(token); });
  }

 private:
  // A counting sort.
  void sort_by_expert() {
    const int top_k = problem_.top_k();
    const int slots = token_count_ * top_k;
    std::array<int32_t, kMaxExperts> cursor{};
    for (int slot = 0; slot < slots; ++slot) {
      const int64_t id = index_at(problem_.ids, first_token_ + slot / top_k, slot % top_k);
      const int32_t expert = mapped_id(id, problem_.expert_map, problem_.experts());
      row_of_slot_[slot] = expert;
      if (expert != kNoId) ++cursor[expert];
    }
    for (int expert = 0; expert < problem_.experts(); ++expert) {
      const int32_t first_row = runs_.rows();
      runs_.add(expert, 0, cursor[expert]);
      cursor[expert] = first_row;
    }
    for (int slot = 0; slot < slots; ++slot) {
      if (row_of_slot_[slot] == kNoId) continue;
      row_of_slot_[slot] = cursor[row_of_slot_[slot]]++;
      token_of_row_[row_of_slot_[slot]] = slot / top_k;
    }
  }

  void load_pairs(int64_t token) const {
    for (int choice = 0; choice < problem_.top_k(); ++choice) {
      const int64_t row = row_of_slot_[token * problem_.top_k() + choice];
      if (row == kNoId) continue;
      const float weight =
          problem_.weight_on_input ? float_at(problem_.weights, first_token_ + token, choice) : 1.0F;
      const std::span values(expert_out_ + row * problem_.hidden(), static_cast<size_t>(problem_.hidden()));
      load_row(problem_.x, {runs_.origin_of(row).group, first_token_ + token}, problem_.token_scaling,
               values.data(), weight);
      if (problem_.weight_on_input && problem_.weight_only()) {
        for (float& value : values) value = from_bfloat16(to_bfloat16(value));
      }
    }
  }

  void combine(int64_t token) const {
    constexpr int64_t kStep = 512;
    const int64_t hidden = problem_.hidden();
    const int64_t out_row = first_token_ + token;
    const int32_t* rows = row_of_slot_ + token * problem_.top_k();
    alignas(64) std::array<float, kStep> sum_buffer;
    alignas(64) std::array<float, kStep> addend;
    for (int64_t col = 0; col < hidden; col += kStep) {
      const std::span<float> sums(sum_buffer.data(), std::min(kStep, hidden - col));
      std::fill(sums.begin(), sums.end(), 0.0F);
      for (int choice = 0; choice < problem_.top_k(); ++choice) {
        if (rows[choice] == kNoId) continue;
        add_scaled(sums, expert_out_ + rows[choice] * hidden + col,
                   problem_.weight_on_input ? 1.0F : float_at(problem_.weights, out_row, choice));
      }
      scale_floats(sums, problem_.routed_scale);
      if (problem_.add.present()) {
        load_floats(address_of(problem_.add, 0, out_row, col), problem_.add.dtype,
                    {addend.data(), sums.size()});
        add_scaled(sums, addend.data(), 1.0F);
      }
      store_floats(sums, problem_.out.dtype, address_of(problem_.out, 0, out_row, col));
    }
  }

  const MoeProblem& problem_;
  Kernel kernel_;
  int64_t first_token_;
  int token_count_;
  float* tokens_;
  float* hidden_;
  float* expert_out_;
  int32_t* token_of_row_;
  int32_t* row_of_slot_;
  Runs runs_;
};

}  // namespace

void run(const MoeProblem& problem, const plan::CpuPlan& plan, void* workspace) {
  for (int64_t first_token = 0; first_token < problem.tokens(); first_token += plan.pass_tokens) {
    Pass(problem, plan, workspace, first_token).run();
  }
}

// A pass reads all its rows of x before it writes them in out, which may be x.
void run(const MaskedMoeProblem& problem, const plan::CpuPlan& plan, void* workspace) {
  const Kernel kernel = kernel_for(plan.instructions, problem.down.format);
  const int max_threads = problem.options.max_sms;
  const auto pass = [&](const Runs& runs) {
    auto* tokens = plan::CpuLayout::part<float>(workspace, plan.layout.tokens);
    auto* hidden = plan::CpuLayout::part<float>(workspace, plan.layout.hidden);
    load_rows(problem.x, runs, problem.token_scaling, max_threads, tokens);
    runs.for_each_tile(problem.intermediate(), problem.hidden(), max_threads, [&](const Tile& tile) {
      compute_hidden(kernel, problem, tile, tokens, nullptr, hidden);
    });
    runs.for_each_tile(problem.hidden(), problem.intermediate(), max_threads, [&](const Tile& tile) {
      compute_output(kernel, tile, hidden, problem.down, problem.down_bias, problem.out);
    });
  };
  for_each_pass(problem.x, Grouping::kCounts, problem.counts, problem.experts(), plan.pass_tokens, pass);
}

}  // namespace ng::cpu
