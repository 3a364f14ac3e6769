// The GPUs for the tests of Hopper's plans.
#pragma once

#include <array>
#include <string>

#include "plan/sm90_device.hpp"
#include "plan_problems.hpp"

namespace ng::sm90 {

using namespace test;
using test::describe;

inline constexpr Device kH100{132, 232448, 50 << 20, {0, 132, 66, 40, 30}};
// Then a PCIe card, an H20, a partition with no room for the largest cluster, and one with a single SM.
inline constexpr std::array kDevices{kH100, Device{114, 232448, 50 << 20, {0, 114, 57, 35, 26}},
                                     Device{78, 232448, 60 << 20, {0, 78, 39, 24, 16}},
                                     Device{16, 232448, 25 << 18, {0, 16, 8, 4, 0}},
                                     Device{1, 232448, 1 << 20, {0, 1}}};

inline std::string describe(const GemmProblem& problem, const Device& device) {
  return concat(describe(problem), ", on ", device.ctas_for(problem.options), " of ", device.sms, " SMs");
}

template <class Problem>
auto forced(const Problem& problem, const std::string& text, const Device& device = kH100) {
  return test::forced(problem, text, device);
}

template <class Problem>
void expect_refusal(const Problem& problem, const std::string& text, const std::string& reason,
                    const Device& device = kH100) {
  test::expect_refusal(problem, text, reason, device);
}

}  // namespace ng::sm90
