// The MoE layer on the CPU. Quantised activations are kept as FP32 values that are exactly code times scale.
#include <algorithm>
#include <array>
#include <cstddef>
#include <span>

#include "cpu/elements.hpp"
#include "cpu/operations.hpp"
#include "cpu/product.hpp"
#include "cpu/threads.hpp"
#include "cpu/vectors.hpp"

namespace ng::cpu {
namespace {

constexpr int kTaskRows = 96;  // bounds a task's stack and its share of L2
constexpr int kTaskCols =
    kScaleBlock;  // a task owns whole groups of hidden activations, so it can quantise them
constexpr int32_t kNoExpert = -1;

void quantize_group(std::span<float> values, const float* static_scale) {
  round_to_e4m3(values, static_scale != nullptr ? *static_scale : scale_for(largest_magnitude(values)));
}

// Runs the layer on a range of tokens. It reads all of their x before it writes their out, which may be x.
class Pass {
 public:
  Pass(const MoeProblem& problem, const plan::CpuMoePlan& plan, void* workspace, int64_t first_token)
      : problem_(problem),
        instructions_(plan.instructions),
        first_token_(first_token),
        token_count_(static_cast<int>(std::min(plan.pass_tokens, problem.tokens() - first_token))),
        tokens_(part<float>(workspace, plan.layout.tokens)),
        hidden_(part<float>(workspace, plan.layout.hidden)),
        expert_out_(part<float>(workspace, plan.layout.expert_out)),
        token_of_row_(part<int32_t>(workspace, plan.layout.token_of_row)),
        row_of_slot_(part<int32_t>(workspace, plan.layout.row_of_slot)) {}

  void run() {
    sort_by_expert();
    const int64_t hidden = problem_.hidden();
    const int64_t intermediate = problem_.intermediate();
    const int64_t bands = first_band_[problem_.experts()];
    const auto values = static_cast<double>(token_count_ * hidden) * problem_.top_k();
    const int row_threads = threads_for(values, problem_.options.max_sms);
    const int product_threads =
        threads_for(values * static_cast<double>(intermediate) / 4, problem_.options.max_sms);

    parallel_for(row_threads, token_count_, [&](int64_t token) { load_token(token); });
    parallel_for(product_threads, bands * ceil_div(intermediate, kTaskCols),
                 [&](int64_t task) { compute_hidden(tile_of(task, intermediate)); });
    parallel_for(product_threads, bands * ceil_div(hidden, kTaskCols),
                 [&](int64_t task) { compute_expert_out(tile_of(task, hidden)); });
    parallel_for(row_threads, token_count_, [&](int64_t token) { combine(token); });
  }

 private:
  struct Tile {
    int expert;
    int64_t first_row;
    int rows;
    int64_t first_col;
    int cols;
  };

  template <class Element>
  static Element* part(void* workspace, size_t offset) {
    const size_t padding = -reinterpret_cast<uintptr_t>(workspace) % plan::CpuMoeLayout::kAlignment;
    return reinterpret_cast<Element*>(static_cast<std::byte*>(workspace) + padding + offset);
  }

  [[nodiscard]] int32_t expert_of(int64_t token, int choice) const {
    int64_t id = index_at(problem_.ids, first_token_ + token, choice);
    if (problem_.expert_map.present()) {
      if (id < 0 || id >= problem_.expert_map.cols) return kNoExpert;
      id = index_at(problem_.expert_map, 0, id);
    }
    return id >= 0 && id < problem_.experts() ? static_cast<int32_t>(id) : kNoExpert;
  }

  // A counting sort. Each expert's rows are then cut into bands of at most kTaskRows.
  void sort_by_expert() {
    const int top_k = problem_.top_k();
    const int slots = token_count_ * top_k;
    std::array<int32_t, kMaxExperts> cursor{};
    for (int slot = 0; slot < slots; ++slot) {
      const int32_t expert = expert_of(slot / top_k, slot % top_k);
      row_of_slot_[slot] = expert;
      if (expert != kNoExpert) ++cursor[expert];
    }
    for (int expert = 0; expert < problem_.experts(); ++expert) {
      first_row_[expert + 1] = first_row_[expert] + cursor[expert];
      first_band_[expert + 1] = first_band_[expert] + ceil_div(cursor[expert], kTaskRows);
      cursor[expert] = first_row_[expert];
    }
    for (int slot = 0; slot < slots; ++slot) {
      if (row_of_slot_[slot] == kNoExpert) continue;
      row_of_slot_[slot] = cursor[row_of_slot_[slot]]++;
      token_of_row_[row_of_slot_[slot]] = slot / top_k;
    }
  }

  [[nodiscard]] Tile tile_of(int64_t task, int64_t width) const {
    const int64_t tiles_per_band = ceil_div(width, kTaskCols);
    const int64_t band = task / tiles_per_band;
    const int64_t first_col = task % tiles_per_band * kTaskCols;
    const int32_t* band_ends = first_band_.data() + 1;
    const auto expert =
        static_cast<int>(std::upper_bound(band_ends, band_ends + problem_.experts(), band) - band_ends);
    // Bands of equal height, so that none decodes the weights for the sake of a few rows.
    const int64_t rows = first_row_[expert + 1] - first_row_[expert];
    const int64_t bands = first_band_[expert + 1] - first_band_[expert];
    const int64_t index = band - first_band_[expert];
    const int64_t begin = rows * index / bands;
    const int64_t end = rows * (index + 1) / bands;
    return {expert, first_row_[expert] + begin, static_cast<int>(end - begin), first_col,
            static_cast<int>(std::min<int64_t>(kTaskCols, width - first_col))};
  }

  void load_token(int64_t token) const {
    const View& x = problem_.x;
    for (int64_t col = 0; col < x.cols; col += kScaleBlock) {
      const std::span<float> values(tokens_ + token * x.cols + col,
                                    std::min<int64_t>(kScaleBlock, x.cols - col));
      load_floats(address_of(x, 0, first_token_ + token, col), x.format, values);
      if (x.format == NG_E4M3) {
        scale_floats(values, scale_of(x, 0, first_token_ + token, col));
      } else {
        quantize_group(values, problem_.token_scale);
      }
    }
  }

  void compute_hidden(const Tile& tile) const {
    const int64_t intermediate = problem_.intermediate();
    float* gate = hidden_ + tile.first_row * intermediate + tile.first_col;
    Product product{.input = tokens_,
                    .input_rows = token_of_row_ + tile.first_row,
                    .rows = tile.rows,
                    .weights = &problem_.gate_up,
                    .group = tile.expert,
                    .first_row = tile.first_col,
                    .cols = tile.cols,
                    .out = gate,
                    .out_stride = intermediate};
    multiply(instructions_, product);

    alignas(64) std::array<float, size_t{kTaskRows} * kTaskCols> up;
    product.first_row += intermediate;
    product.out = up.data();
    product.out_stride = kTaskCols;
    multiply(instructions_, product);

    for (int64_t row = 0; row < tile.rows; ++row) {
      const std::span<float> values(gate + row * intermediate, tile.cols);
      activate_and_multiply(values, &up[row * kTaskCols], problem_.activation, problem_.limit);
      quantize_group(values, problem_.hidden_scale);
    }
  }

  void compute_expert_out(const Tile& tile) const {
    multiply(instructions_, {.input = hidden_ + tile.first_row * problem_.intermediate(),
                             .rows = tile.rows,
                             .weights = &problem_.down,
                             .group = tile.expert,
                             .first_row = tile.first_col,
                             .cols = tile.cols,
                             .out = expert_out_ + tile.first_row * problem_.hidden() + tile.first_col,
                             .out_stride = problem_.hidden()});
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
        if (rows[choice] == kNoExpert) continue;
        add_scaled(sums, expert_out_ + rows[choice] * hidden + col,
                   float_at(problem_.weights, out_row, choice));
      }
      scale_floats(sums, problem_.routed_scale);
      if (problem_.add.present()) {
        load_floats(address_of(problem_.add, 0, out_row, col), problem_.add.format,
                    {addend.data(), sums.size()});
        add_scaled(sums, addend.data(), 1.0F);
      }
      store_halves(sums, problem_.out.format, address_of<uint16_t>(problem_.out, 0, out_row, col));
    }
  }

  const MoeProblem& problem_;
  plan::InstructionSet instructions_;
  int64_t first_token_;
  int token_count_;
  float* tokens_;
  float* hidden_;
  float* expert_out_;
  int32_t* token_of_row_;
  int32_t* row_of_slot_;
  std::array<int32_t, kMaxExperts + 1> first_row_{};
  std::array<int32_t, kMaxExperts + 1> first_band_{};
};

}  // namespace

void moe(const MoeProblem& problem, const plan::CpuMoePlan& plan, void* workspace) {
  for (int64_t first_token = 0; first_token < problem.tokens(); first_token += plan.pass_tokens) {
    Pass(problem, plan, workspace, first_token).run();
  }
}

}  // namespace ng::cpu
