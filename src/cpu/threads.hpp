// Spreads independent tasks over OpenMP's threads, which a host program such as torch shares with us.
#pragma once

#include <cstdint>

namespace ng::cpu {

int available_threads();

// How many threads to give a job of about `cycles` on one core. A `cap` of 0 is none.
int threads_for(double cycles, int cap = 0);

using TaskFunction = void (*)(const void* closure, int64_t index);
void run_tasks(int threads, int64_t count, TaskFunction function, const void* closure);

// Calls task(0) to task(count - 1) in any order and waits for them. Tasks must not throw. They run with
// default rounding and subnormals, whatever mode the host program left each thread in.
template <class Task>
void parallel_for(int threads, int64_t count, const Task& task) {
  const auto call = [](const void* closure, int64_t index) { (*static_cast<const Task*>(closure))(index); };
  run_tasks(threads, count, call, &task);
}

}  // namespace ng::cpu
