#include "cpu/threads.hpp"

#include <algorithm>
#include <atomic>
#include <cfenv>

#ifdef _OPENMP
// Declared here because tools that parse this file, such as clang-tidy, often lack the compiler's omp.h.
extern "C" int omp_get_max_threads() noexcept;
#endif

namespace ng::cpu {
namespace {

class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

}  // namespace

int available_threads() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

// One thread or all of them: libgomp ends and restarts threads whenever the size of a team changes.
int threads_for(double cycles, int cap) {
  constexpr double kWorthWakingThreads = 5e4;
  if (cycles < kWorthWakingThreads) return 1;
  return cap > 0 ? std::min(cap, available_threads()) : available_threads();
}

void run_tasks(int threads, int64_t count, TaskFunction function, const void* closure) {
  constexpr int64_t kClaimsPerThread = 64;  // enough to even out the load, too few to contend
  const int64_t claim = std::max<int64_t>(count / (threads * kClaimsPerThread), 1);
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    const DefaultFloatMode mode;
    for (int64_t first = next.fetch_add(claim); first < count; first = next.fetch_add(claim)) {
      for (int64_t index = first; index < std::min(first + claim, count); ++index) function(closure, index);
    }
  };
  if (threads == 1 || count <= 1) return work();
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
#endif
  work();
}

}  // namespace ng::cpu
