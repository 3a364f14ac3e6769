// The row operations on the CPU.
#pragma once

#include "core/rows.hpp"

namespace ng::cpu {

void sort_pairs(const SortProblem& problem);
void scatter_rows(const ScatterProblem& problem);
void gather_rows(const GatherProblem& problem);

}  // namespace ng::cpu
