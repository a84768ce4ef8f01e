#include "operator/parallel.hpp"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

#include <sched.h>

#include "wavesmith/support/interrupt.hpp"

namespace wavesmith::detail {

int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

void for_each_in_parallel(int count, const std::function<void(int)>& work,
                          const std::function<void(int)>& progress) {
  std::atomic<int> next = 0;
  std::atomic<int> done = 0;
  const auto take_work = [&] {
    try {
      for (int index = next++; index < count; index = next++, ++done) work(index);
    } catch (...) {
      next = count;
      throw;
    }
  };
  // A future's destructor waits for its thread.
  std::vector<std::future<void>> workers;
  try {
    for (int i = 0; i < std::min(usable_cores(), count); ++i)
      workers.push_back(std::async(std::launch::async, take_work));
    int told = 0;
    for (std::future<void>& worker : workers) {
      for (bool is_ready = false; !is_ready;) {
        is_ready = worker.wait_for(wait_slice) == std::future_status::ready;
        heed_interrupt();
        if (const int now = done; progress && now > told) progress(told = now);
      }
      worker.get();
    }
  } catch (...) {
    next = count;
    throw;
  }
}

}  // namespace wavesmith::detail
