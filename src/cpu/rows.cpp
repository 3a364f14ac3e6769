// The row operations on the CPU.
#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "cpu/elements.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"
#include "cpu/vectors.hpp"

namespace ng::cpu {
namespace {

constexpr int64_t kRunLength = 512;  // columns that are summed at a time

// Skips a column that the view does not have, and so all of an absent one.
void store_index(const View& view, int64_t row, int64_t col, int64_t value) {
  if (col >= view.cols) return;
  if (view.dtype == NG_INT32) {
    *address_of<int32_t>(view, 0, row, col) = static_cast<int32_t>(value);
  } else {
    *address_of<int64_t>(view, 0, row, col) = value;
  }
}

using Tally = std::array<int64_t, kMaxExperts + 1>;

// Calls visit(token, slot, bucket, place in the bucket) for each pair; the bucket is -1 for one that gets no
// row. Returns how many rows each bucket was asked for.
template <class Visit>
Tally rank_pairs(const SortProblem& problem, const Visit& visit) {
  Tally tally{};
  Tally last_token;
  last_token.fill(-1);
  for (int64_t token = 0; token < problem.ids.rows; ++token) {
    for (int64_t slot = 0; slot < problem.ids.cols; ++slot) {
      const int64_t bucket =
          mapped_id(index_at(problem.ids, token, slot), problem.bucket_map, problem.buckets);
      const bool repeat = bucket >= 0 && last_token[bucket] == token && problem.repeats != NG_SEPARATE_ROW;
      if (bucket < 0 || (repeat && problem.repeats == NG_NO_ROW)) {
        visit(token, slot, -1, 0);
        continue;
      }
      if (!repeat) ++tally[bucket];
      last_token[bucket] = token;
      visit(token, slot, bucket, tally[bucket] - 1);
    }
  }
  return tally;
}

void copy_row(const View& from, int64_t token, const View& to, int64_t row) {
  const int64_t run = from.col_stride == 1 && to.col_stride == 1 ? from.cols : 1;
  for (int64_t col = 0; col < from.cols; col += run) {
    std::memcpy(address_of(to, row / to.rows, row % to.rows, col), address_of(from, 0, token, col),
                bytes_of(from.dtype, run));
  }
}

void load_run(const View& view, int64_t row, int64_t first, std::span<float> values) {
  if (view.col_stride == 1) {
    load_floats(address_of(view, 0, row, first), view.dtype, values);
    return;
  }
  for (float& value : values) value = float_at(view, row, first++);
}

void store_run(std::span<const float> values, const View& view, int64_t row, int64_t first) {
  const size_t run = view.col_stride == 1 ? values.size() : 1;
  for (size_t done = 0; done < values.size(); done += run) {
    store_floats(values.subspan(done, run), view.dtype,
                 address_of(view, 0, row, first + static_cast<int64_t>(done)));
  }
}

void gather_token(const GatherProblem& problem, int64_t token) {
  for (int64_t first = 0; first < problem.out.cols; first += kRunLength) {
    const auto length = static_cast<size_t>(std::min(kRunLength, problem.out.cols - first));
    std::array<float, kRunLength> sums{};
    std::array<float, kRunLength> terms;
    for (int64_t slot = 0; slot < problem.rows.cols; ++slot) {
      const int64_t row = index_at(problem.rows, token, slot);
      if (row < 0 || row >= problem.x.rows) continue;
      if (problem.ids.present() && index_at(problem.ids, token, slot) < 0) continue;
      load_run(problem.x, row, first, std::span(terms).first(length));
      const float weight = problem.weights.present() ? float_at(problem.weights, token, slot) : 1.0F;
      add_scaled(std::span(sums).first(length), terms.data(), weight);
    }
    store_run(std::span(sums).first(length), problem.out, token, first);
  }
}

// A cycle for each element that moves.
int threads_to_move(const View& rows, const View& x) {
  return threads_for(static_cast<double>(rows.rows * rows.cols) * static_cast<double>(x.cols));
}

}  // namespace

void run(const SortProblem& problem) {
  const Tally wanted = rank_pairs(problem, [](auto...) {});
  Tally starts{};
  store_index(problem.offsets, 0, 0, 0);
  for (int bucket = 0; bucket < problem.buckets; ++bucket) {
    const View& capacities = problem.capacities;
    const int64_t size = capacities.present() ? clamp_rows(index_at(capacities, 0, bucket)) : wanted[bucket];
    starts[bucket + 1] = clamp_rows(starts[bucket] + size);
    store_index(problem.offsets, 0, bucket + 1, starts[bucket + 1]);
    const int64_t count = std::min(wanted[bucket], starts[bucket + 1] - starts[bucket]);
    store_index(problem.counts, 0, bucket, count);
    for (int axis = 0; axis < GemmSizes::kAxes; ++axis) {
      store_index(problem.gate_up.table, bucket, axis, problem.gate_up.along(axis, count));
      store_index(problem.down.table, bucket, axis, problem.down.along(axis, count));
    }
  }
  for (const View* labels : {&problem.row_tokens, &problem.row_buckets}) {
    for (int64_t row = 0; row < labels->cols; ++row) store_index(*labels, 0, row, -1);
  }
  rank_pairs(problem, [&](int64_t token, int64_t slot, int64_t bucket, int64_t place) {
    const bool fits = bucket >= 0 && place < starts[bucket + 1] - starts[bucket];
    const int64_t row = fits ? starts[bucket] + place : -1;
    store_index(problem.rows, token, slot, row);
    if (!fits) return;
    store_index(problem.row_tokens, 0, row, token);
    store_index(problem.row_buckets, 0, row, bucket);
  });
}

void run(const ScatterProblem& problem) {
  parallel_for(threads_to_move(problem.rows, problem.x), problem.rows.rows, [&](int64_t token) {
    for (int64_t slot = 0; slot < problem.rows.cols; ++slot) {
      const int64_t row = index_at(problem.rows, token, slot);
      if (row < 0 || row >= problem.out.groups * problem.out.rows) continue;
      copy_row(problem.x, token, problem.out, row);
      copy_row(problem.scales, token, problem.out_scales, row);
    }
  });
}

void run(const GatherProblem& problem) {
  parallel_for(threads_to_move(problem.rows, problem.x), problem.rows.rows,
               [&](int64_t token) { gather_token(problem, token); });
}

}  // namespace ng::cpu
