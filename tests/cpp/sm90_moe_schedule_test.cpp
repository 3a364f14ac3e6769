// The ticket schedule of an MoE layer, executed on the host one ticket at a time.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <string>
#include <vector>

#include "plan/sm90_moe_plan.hpp"
#include "sm90_problems.hpp"
#include "tile_cover.hpp"

namespace ng::sm90 {
namespace {

constexpr int kNone = -1;

struct Sizes {
  int experts, top_k, hidden, intermediate, tokens;
  Encoding weights = test::kPerBlock;
};

enum class Routing { kNoLivePair, kOneLivePair, kOneExpert, kUniform, kSkewed, kHalfDropped };
constexpr std::array kRoutings{Routing::kNoLivePair, Routing::kOneLivePair, Routing::kOneExpert,
                               Routing::kUniform,    Routing::kSkewed,      Routing::kHalfDropped};

// Each pair's expert, or kNone.
std::vector<int> route(Routing routing, int pairs, int experts, std::mt19937& random) {
  const int favourite = between(random, 0, experts - 1);
  std::vector<int> ids(pairs, kNone);
  for (int& id : ids) {
    const int any = between(random, 0, experts - 1);
    const bool heads = random() % 2 == 0;
    if (routing == Routing::kOneExpert) id = favourite;
    if (routing == Routing::kUniform) id = any;
    if (routing == Routing::kSkewed) id = heads ? any : (favourite + any % 3) % experts;
    if (routing == Routing::kHalfDropped && heads) id = any;
  }
  if (routing == Routing::kOneLivePair) ids[between(random, 0, pairs - 1)] = favourite;
  return ids;
}

// The plan that the device follows for this routing.
TilePlan followed(const TilePlan& plan, const MoeProblem& problem, const std::vector<int>& ids) {
  const auto sparse = sparse_plan(plan, problem, kH100.sms);
  const auto live = std::ssize(ids) - std::ranges::count(ids, kNone);
  return sparse && live <= most_live_pairs(*sparse, plan, problem) ? *sparse : plan;
}

// One pass of a layer. Where the kernel's buffers hold numbers, these hold the counter that announced them.
class Walk {
 public:
  Walk(const TilePlan& plan, const MoeProblem& problem, int tokens, const std::vector<int>& ids)
      : schedule_(schedule_for(followed(plan, problem, ids), problem, tokens)),
        top_k_(problem.top_k()),
        up_n_tiles_(ceil_div(problem.intermediate(), kScaleBlock)),
        k_tiles_(ceil_div(problem.hidden(), kScaleBlock)),
        down_n_tiles_(ceil_div(problem.hidden(), kMaxTileN)),
        tile_m_(plan.tile_m),
        stage_bytes_(stages_for(plan, problem).stage_bytes),
        ids_(ids),
        row_begin_(problem.experts() + 1),
        tile_begin_(problem.experts() + 1),
        counters_(schedule_for(plan, problem, tokens).counter_count()),
        awaited_(counters_.size()) {
    for (int pair = 0; pair < std::ssize(ids); ++pair) {
      ranks_.push_back(static_cast<int>(sorted_.size()));
      if (ids[pair] == kNone) continue;
      sorted_.push_back(pair);
      ++row_begin_[ids[pair] + 1];
    }
    std::ranges::stable_sort(sorted_, {}, [&](int pair) { return ids[pair]; });
    for (int expert = 0; expert < problem.experts(); ++expert) {
      tile_begin_[expert + 1] =
          tile_begin_[expert] + RowTiling::of(tile_m_).tiles_for(row_begin_[expert + 1]);
      row_begin_[expert + 1] += row_begin_[expert];
    }
    const TileWorkspace workspace = workspace_for(plan, problem);
    ring_.resize((workspace.bytes - TileWorkspace::kAlignment - workspace.expert_outputs) /
                 kExpertOutputBytes);
    hidden_.assign(up_n_tiles_, std::vector<int>(sorted_.size(), kNone));
    multiplied_.assign(down_n_tiles_, std::vector<int>(sorted_.size()));
    combined_.assign(down_n_tiles_, std::vector<int>(tokens));
  }

  void run() {
    int ticket = 0;
    for (; work_of(ticket).kind != WorkKind::kStop; ++ticket) {
      const Work work = work_of(ticket);
      execute(work);
      ASSERT_FALSE(testing::Test::HasFatalFailure()) << "ticket " << ticket;
    }
    // Every CTA draws one ticket too many.
    for (int extra = 1; extra <= 400; ++extra) ASSERT_EQ(work_of(ticket + extra).kind, WorkKind::kStop);

    for (const auto& column : hidden_) ASSERT_EQ(std::ranges::count(column, kNone), 0);
    for (const auto& column : multiplied_) ASSERT_EQ(std::ranges::count(column, 1), std::ssize(column));
    for (const auto& column : combined_) ASSERT_EQ(std::ranges::count(column, 1), std::ssize(column));
    // The kernel takes this many raises to mean that no down tile needs to wait any more.
    ASSERT_EQ(up_tiles_, schedule_.up_tickets(tile_begin_.back()));
  }

 private:
  struct Output {
    int column = kNone;
    int written_by = kNone;
    int read_by = kNone;
  };

  [[nodiscard]] Work work_of(int ticket) const {
    return schedule_.work(ticket, {row_begin_.data(), tile_begin_.data()}, group_finder(tile_begin_));
  }

  Output& output_of(const Work& work, int tile, int pair) {
    return ring_.at((work.place + tile) * work.live_pairs + ranks_[pair]);
  }

  // The condition must hold already, so the ticket waits only for earlier ones. It must hold only just, and
  // the counter must never rise again, so in any other order it fails until all who raise it have finished.
  void await(Condition condition) {
    if (condition.target == 0) return;
    ASSERT_EQ(counters_.at(condition.counter), condition.target);
    awaited_[condition.counter] = true;
  }

  static bool covers(Condition condition, int counter) {
    return condition.target > 0 && condition.counter == counter;
  }

  void execute(const Work& work) {
    ASSERT_GE(work.rows, 1);
    await(work.input);
    if (work.kind == WorkKind::kCombine) {
      ASSERT_GE(work.n_tiles, 1);
      for (int tile = 0; tile < work.n_tiles; ++tile) combine(work, tile);
    } else {
      ASSERT_LE(work.rows, tile_m_);
      ASSERT_GE(work.first_row, row_begin_.at(work.expert));
      ASSERT_LE(work.first_row + work.rows, row_begin_.at(work.expert + 1));
      work.kind == WorkKind::kUp ? up(work) : down(work);
    }
    ASSERT_NE(work.finished, MoeSchedule::kTicketCounter);
    ASSERT_NE(work.finished, MoeSchedule::kAllUpCounter);
    ASSERT_FALSE(awaited_.at(work.finished));
    ++counters_[work.finished];
  }

  void up(const Work& work) {
    ASSERT_EQ(work.stages, k_tiles_);
    ASSERT_EQ(work.input.target, 0);
    ++up_tiles_;
    for (int row = work.first_row; row < work.first_row + work.rows; ++row) {
      int& written_by = hidden_.at(work.n_tile)[row];
      ASSERT_EQ(written_by, kNone);
      written_by = work.finished;
    }
  }

  void down(const Work& work) {
    ASSERT_EQ(work.stages, up_n_tiles_);
    // A CTA checks the ring only when it meets a later slab.
    ASSERT_GE(work.slab, latest_slab_);
    latest_slab_ = work.slab;
    const Condition free = work.room;
    await(free);
    for (int row = work.first_row; row < work.first_row + work.rows; ++row) {
      for (const auto& column : hidden_) ASSERT_TRUE(covers(work.input, column[row]));
      for (int i = 0; i < work.n_tiles; ++i) {
        Output& output = output_of(work, i, sorted_[row]);
        ASSERT_TRUE(output.column == kNone || covers(free, output.read_by)) << "overwritten too early";
        output = {.column = work.n_tile + i, .written_by = work.finished};
        ++multiplied_.at(work.n_tile + i)[row];
      }
    }
  }

  void combine(const Work& work, int tile) {
    ASSERT_LE(schedule_.stage_tokens.value * top_k_, kMaxStagePairs);
    ASSERT_LE(schedule_.stage_tokens.value * top_k_ * kExpertOutputBytes, stage_bytes_);
    ASSERT_EQ(work.stages, ceil_div(work.rows, schedule_.stage_tokens.value));
    ASSERT_LE(work.stages, kMaxCombineStages);
    for (int token = work.first_row; token < work.first_row + work.rows; ++token) {
      ASSERT_EQ(++combined_.at(work.n_tile + tile).at(token), 1);
      for (int pair = token * top_k_; pair < (token + 1) * top_k_; ++pair) {
        if (ids_[pair] == kNone) continue;
        Output& output = output_of(work, tile, pair);
        ASSERT_EQ(output.column, work.n_tile + tile);
        ASSERT_TRUE(covers(work.input, output.written_by));
        output.read_by = work.finished;
      }
    }
  }

  MoeSchedule schedule_;
  int top_k_, up_n_tiles_, k_tiles_, down_n_tiles_, tile_m_, stage_bytes_;
  std::vector<int> ids_, ranks_, sorted_, row_begin_, tile_begin_, counters_;
  std::vector<bool> awaited_;
  std::vector<std::vector<int>> hidden_;      // [up column][sorted row]
  std::vector<std::vector<int>> multiplied_;  // [down column][sorted row], how often
  std::vector<std::vector<int>> combined_;    // [down column][token], how often
  std::vector<Output> ring_;                  // [place][rank]
  int up_tiles_ = 0, latest_slab_ = 0;
};

// Walks the call's last pass, which may be shorter than the plan's.
void walk(const Sizes& sizes, const std::string& text, Routing routing, std::mt19937& random) {
  MoeProblem problem =
      layer_of({sizes.experts, sizes.top_k, sizes.hidden, sizes.intermediate, sizes.weights}, sizes.tokens);
  if (sizes.experts > 1 && sizes.top_k > 1 && random() % 3 == 0)
    problem.shared = &problem;  // whose up tiles go first
  const auto plan = std::get<TilePlan>(forced(problem, text));
  SCOPED_TRACE(concat("down: ", describe(problem.down), ", k=", sizes.top_k, " T=", sizes.tokens, " routing ",
                      static_cast<int>(routing), ", ", plan::print(plan)));
  const int tokens = (sizes.tokens - 1) % plan.pass_tokens + 1;
  Walk(plan, problem, tokens, route(routing, tokens * sizes.top_k, sizes.experts, random)).run();
}

// Forces most fields, and leaves the rest to be chosen.
std::string random_plan(std::mt19937& random, const Encoding& weights = test::kPerBlock) {
  const WeightFormat format = test::weights_of(weights, 1, 128, 128).format;
  std::string text(TilePlan::kName);
  const auto force = [&](const char* field, std::initializer_list<int> values) {
    if (random() % 5 != 0) text += concat(' ', field, '=', one_of(random, values));
  };
  force("tile_m", {16, 32, 48, 64, find_kernel({format, MmaType::kE4m3}, Family::kMoe)->max_tile_m()});
  const Weights stored = test::weights_of(weights, 1, 256, 256);
  if (!stored.has_late_scales()) force("run", {1, 2, 3, 4, 64});
  force("slab", {1, 1, 2, 3, 5, 1 << 20});
  if (text.ends_with(" slab=1")) force("sparse_slab", {2, 3, 1 << 20});
  force("ring", {1, 2, 2, 3, 4, 1 << 20});
  force("delay", {0, 1, 2, 7, 66, 264, 1 << 20});
  force("spread", {0, 1, 2, 5, 100, 1 << 20});
  force("combine", {1, 2, 3, 4});
  force("combine_run", {1, 2, 3, 64});
  return text;
}

TEST(Sm90Schedule, RandomShapesRoutingsAndPlans) {
  for (unsigned seed = 0; seed < 3000; ++seed) {
    std::mt19937 random(seed);
    const Sizes sizes{.experts = one_of(random, {1, 2, 3, 8, 33, 256, 1024}),
                      .top_k = one_of(random, {1, 2, 3, 6, 8, 22, 32}),
                      .hidden = 16 * between(random, 1, 240),
                      .intermediate = 16 * between(random, 1, 40),
                      .tokens = between(random, 1, one_of(random, {3, 40, 400})),
                      .weights = kExpertEncodings[random() % kExpertEncodings.size()]};
    const std::string text = random_plan(random, sizes.weights) + (seed % 5 == 0 ? " pass=50" : "");
    ASSERT_NO_FATAL_FAILURE(walk(sizes, text, kRoutings[seed % kRoutings.size()], random)) << "seed " << seed;
  }
}

TEST(Sm90Schedule, EveryRowCountOfOneExpert) {
  std::mt19937 random(1);
  for (const int tile_m : {16, 32, 48, 64, 128, 144}) {
    const Encoding weights = tile_m == 128 ? test::kInt4By128 : test::kPerBlock;
    for (int rows = 1; rows <= 420; ++rows) {
      ASSERT_NO_FATAL_FAILURE(walk({3, 1, 768, 256, rows, weights},
                                   concat("sm90-tiles slab=2 tile_m=", tile_m), Routing::kOneExpert, random));
    }
  }
}

TEST(Sm90Schedule, ThousandsOfRowsOnAnExpertSpanSeveralRasterGroups) {
  std::mt19937 random(2);
  constexpr int kRowsInRaster = kRaster * kFullTileM;
  for (const int tokens :
       {kRowsInRaster, kRowsInRaster + 16, kRowsInRaster + 17, 2 * kRowsInRaster + 1, 9001}) {
    for (int repeat = 0; repeat < 8; ++repeat) {
      const std::string text = random_plan(random);
      ASSERT_NO_FATAL_FAILURE(walk({5, 1, 1808, 400, tokens}, text, Routing::kOneExpert, random));
      ASSERT_NO_FATAL_FAILURE(walk({64, 4, 1808, 400, tokens}, text, Routing::kSkewed, random));
    }
  }
}

TEST(Sm90Schedule, WideSlabsFitTheRingForAsManyLivePairsAsTakeThem) {
  const MoeProblem problem = layer_of({8, 4, 7 * kMaxTileN, 256}, 100);
  const auto plan = std::get<TilePlan>(forced(problem, "sm90-tiles slab=1 ring=2 sparse_slab=3"));
  for (const int live : {0, 1, 133, 134}) {
    std::vector<int> ids(400, kNone);
    for (int i = 0; i < live; ++i) ids[3 * i] = i % 8;
    EXPECT_EQ(followed(plan, problem, ids).slab, live <= 133 ? 3 : 1);
    ASSERT_NO_FATAL_FAILURE(Walk(plan, problem, 100, ids).run());
  }
}

TEST(Sm90Schedule, ChosenPlansOfRealModels) {
  std::mt19937 random(3);
  for (const int tokens : {1, 16, 128, 1024, 4096}) {
    for (const Sizes& sizes :
         {Sizes{256, 8, 7168, 256, tokens}, Sizes{128, 8, 2048, 768, tokens},
          Sizes{8, 2, 4096, 14336, tokens}, Sizes{256, 8, 7168, 256, tokens, test::kInt4By128}}) {
      for (const Routing routing : {Routing::kUniform, Routing::kSkewed}) {
        ASSERT_NO_FATAL_FAILURE(walk(sizes, "sm90-tiles", routing, random));
      }
    }
  }
}

// Mixing multiplies a count of tickets by a count of combines: both sides of where that is given up.
TEST(Sm90Schedule, ManyCombinesInASlab) {
  std::mt19937 random(4);
  for (const int tokens : {8192, 8194}) {
    ASSERT_NO_FATAL_FAILURE(walk({1024, 32, 1280, 16, tokens},
                                 "sm90-tiles tile_m=16 slab=4 ring=2 delay=0 spread=1048576 combine=1",
                                 Routing::kUniform, random));
  }
}

}  // namespace
}  // namespace ng::sm90
