// Fits the time model's constants to the tables that measure.py wrote. docs/kernels.md has the commands.
//
//   fit_time_model FOLDER          reports how well the library's constants choose, and fails if badly
//   fit_time_model FOLDER HEADER   improves them, and rewrites their values in src/plan/sm90_time.hpp
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iostream>
#include <map>
#include <regex>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "plan/sm90_time.hpp"

namespace ng::sm90 {
namespace {

constexpr Device kH100{132, 232448, 50 << 20, {0, 132, 66, 39, 30}};
constexpr double kAcceptedMeanLoss = 1.015, kAcceptedWorstLoss = 1.25;

using Values = std::array<double, sizeof(Costs) / sizeof(double)>;
using Row = std::map<std::string, std::string>;

struct Timing {
  std::function<double(const Costs&)> estimate;
  double us;
};
using Calls = std::map<std::string, std::vector<Timing>>;  // each call's plans

// The rows of every format's table of one kind.
std::vector<Row> read_tables(const std::string& folder, std::string_view ending) {
  std::vector<Row> rows;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (!entry.path().string().ends_with(ending)) continue;
    std::ifstream file(entry.path());
    std::vector<std::string> names;
    for (std::string line; std::getline(file, line);) {
      std::istringstream cells(line);
      if (names.empty()) {
        for (std::string name; std::getline(cells, name, ',');) names.push_back(name);
      } else {
        Row& row = rows.emplace_back();
        for (const std::string& name : names) std::getline(cells, row[name], ',');
      }
    }
  }
  require(!rows.empty(), folder, " has no table named *", ending);
  return rows;
}

// A plan reads shapes alone. `scheme` is a label of `narrowgauge bench`, and so are the scales' dtypes.
Weights weights_of(const std::string& scheme, int groups, int n, int k) {
  struct Stored {
    WeightFormat format;
    ng_format dtype, scale_dtype;
  };
  static const std::map<std::string, Stored> kStored{
      {"fp8", {WeightFormat::kFp8, NG_E4M3, NG_FLOAT32}},
      {"int4", {WeightFormat::kInt4G128, NG_INT4, NG_BFLOAT16}},
      {"int4-g32", {WeightFormat::kInt4G32, NG_INT4, NG_BFLOAT16}},
      {"mxfp4", {WeightFormat::kMxfp4, NG_E2M1, NG_E8M0}},
      {"mxfp8", {WeightFormat::kMxfp8, NG_E4M3, NG_E8M0}}};
  const auto [format, dtype, scale_dtype] = kStored.at(scheme.substr(0, scheme.find(' ')));
  const bool block = scheme.ends_with("block");
  const int block_cols = block || is_group_scaled(format) ? group_k_of(format) : k;
  return {{.dtype = dtype,
           .groups = groups,
           .rows = n,
           .cols = k,
           .scales = {.row_stride = ceil_div(k, block_cols),
                      .col_stride = 1,
                      .block_rows = block                     ? kScaleBlock
                                    : scheme.ends_with("row") ? 1
                                                              : n,
                      .block_cols = block_cols,
                      .dtype = scale_dtype}},
          format};
}

Calls read_gemms(const std::string& folder) {
  constexpr int kMaskedCapacity = 1024;
  Calls calls;
  for (const Row& row : read_tables(folder, "_gemms.csv")) {
    const std::string& scheme = row.at("scheme");
    const int masked = std::stoi(row.at("masked_groups")), groups = std::max(masked, 1);
    const int m = std::stoi(row.at("m")), n = std::stoi(row.at("n")), k = std::stoi(row.at("k"));
    std::string text(GemmPlan::kName);
    for (const char* field : {"tile_m", "tile_n", "split_k", "multicast", "promote"})
      text += concat(' ', field, '=', row.at(field));
    const bool converts = row.at("tile_m").empty();
    if (converts) text = ConvertPlan::kName;
    GemmProblem problem{
        .a = {.dtype = scheme.ends_with("bf16") ? NG_BFLOAT16 : NG_E4M3,
              .groups = groups,
              .rows = masked > 0 ? kMaskedCapacity : m,
              .cols = k,
              .scales = {.block_cols = scheme.ends_with("block") ? kScaleBlock : k}},
        .b = weights_of(scheme, groups, n, k),
        .grouping = masked > 0 ? Grouping::kCounts : Grouping::kNone,
        .options = {.fast_accumulate = scheme.ends_with("fast"), .expected_rows = m, .plan = text}};
    problem.a_scaling.weight_only = scheme.ends_with("bf16");
    problem.out = {.dtype = NG_BFLOAT16, .rows = m, .cols = n, .row_stride = n};
    const auto add = [&](const auto& plan) {
      problem.options.plan = {};
      calls[concat(scheme, ' ', masked, " x ", m, " x ", n, " x ", k)].push_back(
          {[=](const Costs& costs) { return estimate_time(plan, problem, kH100, costs); },
           std::stod(row.at("us"))});
    };
    if (!converts) {
      add(choose_plan(problem, kH100));
    } else if (const auto plan = choose_convert_plan(problem, kH100)) {
      add(*plan);
    }
  }
  return calls;
}

// The planner does not know the routing, so a call's two routings are two calls with one estimate.
Calls read_layers(const std::string& folder) {
  Calls calls;
  for (const Row& row : read_tables(folder, "_layers.csv")) {
    const auto size = [&](const char* name) { return std::stoi(row.at(name)); };
    MoeProblem problem;
    problem.gate_up = weights_of(row.at("scheme"), size("experts"), 2 * size("intermediate"), size("hidden"));
    problem.down = weights_of(row.at("scheme"), size("experts"), size("hidden"), size("intermediate"));
    problem.token_scaling.weight_only = row.at("scheme").ends_with("bf16");
    problem.x.rows = size("tokens");
    problem.ids.cols = size("top_k");
    auto& plans = calls[concat(row.at("scheme"), " E=", size("experts"), " H=", size("hidden"),
                               " I=", size("intermediate"), " T=", size("tokens"), ' ', row.at("routing"))];
    for (const auto& [column, estimate] : {std::pair{"pairs_us", &estimate_pair_time},
                                           {"experts_us", &estimate_expert_time},
                                           {"tiles_us", &estimate_tile_time}}) {
      if (row.at(column).empty()) continue;
      plans.push_back({[problem, of = estimate](const Costs& costs) { return of(problem, kH100, costs); },
                       std::stod(row.at(column))});
    }
  }
  return calls;
}

double best_us(const std::vector<Timing>& plans) { return std::ranges::min(plans, {}, &Timing::us).us; }

// Choosing well matters most, so this is the time lost by a planner that is unsure of its estimates to within
// kDoubt. The error of the estimates counts a little, which keeps them microseconds.
double badness(const Calls& calls, const Costs& costs) {
  constexpr double kDoubt = 0.01, kErrorWeight = 0.5;
  double total = 0;
  std::vector<double> estimates;
  for (const auto& [name, plans] : calls) {
    estimates.clear();
    for (const Timing& plan : plans) estimates.push_back(std::log(plan.estimate(costs)));
    const double least_estimate = std::ranges::min(estimates), best = best_us(plans);
    double odds = 0, lost = 0, error = 0, relevance = 0;
    for (size_t i = 0; i < plans.size(); ++i) {
      const double chance = std::exp((least_estimate - estimates[i]) / kDoubt), ratio = plans[i].us / best;
      odds += chance;
      lost += chance * (ratio * ratio - 1) / 2;
      relevance += 1 / (ratio * ratio);
      error += std::pow(estimates[i] - std::log(plans[i].us), 2) / (ratio * ratio);
    }
    total += lost / odds + kErrorWeight * error / relevance;
  }
  return total / static_cast<double>(calls.size());
}

// Coordinate descent by factors, so that every constant stays positive.
Costs improve(const Calls& calls, const Costs& start) {
  auto values = std::bit_cast<Values>(start);
  // Few calls bear on some constants, so each has to earn a move from where it was.
  const auto score = [&, first = values] {
    constexpr double kPriceOfMoving = 0.003;
    double moved = 0;
    for (size_t i = 0; i < values.size(); ++i) moved += std::pow(std::log(values[i] / first[i]), 2);
    return badness(calls, std::bit_cast<Costs>(values)) + kPriceOfMoving * moved;
  };
  double least_badness = score();
  for (const double step : {1.1, 1.03, 1.01}) {
    for (bool moved = true; std::exchange(moved, false);) {
      for (double& value : values) {
        for (const double factor : {step, 1 / step}) {
          const double before = std::exchange(value, value * factor);
          const double tried = score();
          const bool better = tried < least_badness - 1e-6;
          if (better) least_badness = tried;
          if (!better) value = before;
          moved |= better;
        }
      }
    }
  }
  return std::bit_cast<Costs>(values);
}

// Prints the chosen plans' time over the best measured. Returns whether that is acceptable.
bool report(const char* title, const Calls& calls, const Costs& costs) {
  std::vector<std::pair<double, std::string>> losses;
  double sum = 0;
  for (const auto& [name, plans] : calls) {
    const Timing chosen =
        std::ranges::min(plans, {}, [&](const Timing& plan) { return plan.estimate(costs); });
    sum += std::log(losses.emplace_back(chosen.us / best_us(plans), name).first);
  }
  std::ranges::sort(losses, std::greater());
  const double mean = std::exp(sum / static_cast<double>(calls.size()));
  std::printf("%zu %s: the chosen plan takes %.4f of the best one's time; at worst\n", calls.size(), title,
              mean);
  for (size_t i = 0; i < 6; ++i) std::printf("  %.3f  %s\n", losses.at(i).first, losses.at(i).second.c_str());
  return mean <= kAcceptedMeanLoss && losses.front().first <= kAcceptedWorstLoss;
}

// The header declares the constants in the order in which Costs holds them.
void rewrite(const std::string& header, const Costs& costs) {
  std::ostringstream text, result;
  text << std::ifstream(header).rdbuf();
  std::string rest = text.str();
  const std::regex declaration(R"((\n  double \w+ = )[^;]+)");
  result.precision(3);
  for (const double value : std::bit_cast<Values>(costs)) {
    std::smatch found;
    require(std::regex_search(rest, found, declaration), header, " does not declare every constant of Costs");
    result << found.prefix() << found[1] << value;
    rest = found.suffix();
  }
  std::ofstream(header) << result.str() << rest;
}

bool run(const std::vector<std::string>& arguments) {
  require(arguments.size() == 1 || arguments.size() == 2, "usage: fit_time_model FOLDER [HEADER]");
  const Calls gemms = read_gemms(arguments[0]), layers = read_layers(arguments[0]);
  Costs costs;
  if (arguments.size() == 2) {
    costs = improve(layers, improve(gemms, costs));
    rewrite(arguments[1], costs);
  }
  const bool good_gemms = report("GEMMs", gemms, costs);
  return report("layers", layers, costs) && good_gemms;
}

}  // namespace
}  // namespace ng::sm90

int main(int count, char** arguments) try {
  return ng::sm90::run({arguments + 1, arguments + count}) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 2;
}
