#include "sim/workers.hpp"

#include <atomic>
#include <charconv>
#include <cstdlib>
#include <future>
#include <mutex>

#include <sched.h>

#include "sim/machine.hpp"
#include "support/fail.hpp"
#include "support/fork_safe_mutex.hpp"

namespace wavesmith::sim {
namespace {

int worker_count() {
  if (ForkDelay::is_held()) return 1;  // Its holder may not wait for other threads.
  const char* setting = std::getenv("WAVESMITH_SIM_THREADS");
  if (const std::string_view text = setting != nullptr ? setting : ""; !text.empty()) {
    int count = 0;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
    if (error != std::errc() || end != text.end() || count < 1 || count > 1024)
      fail("WAVESMITH_SIM_THREADS must be a number from 1 to 1024, not \"{}\".", text);
    return count;
  }
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

// Hands the tasks out in order, and keeps the failure of the lowest.
class Tasks {
 public:
  static constexpr std::int64_t before_all = -1;

  Tasks(std::int64_t first, std::int64_t end) : next_(first), end_(end) {}

  // A failure of `check_interrupt` ends every task.
  void work(const WorkerFactory& make_worker, const std::function<void()>& check_interrupt) noexcept {
    std::int64_t task = before_all;
    try {
      const auto worker = make_worker([&] {
        heed(check_interrupt);
        if (task > end_) throw Error("an earlier task has failed.");
      });
      while ((task = next_++) < end_) worker(task);
    } catch (...) {
      note_failure(task);
    }
  }

  void heed(const std::function<void()>& check_interrupt) noexcept {
    try {
      if (check_interrupt && end_ != before_all) check_interrupt();
    } catch (...) {
      note_failure(before_all);
    }
  }

  void throw_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  void note_failure(std::int64_t task) {
    const std::scoped_lock lock(mutex_);
    if (task >= end_) return;
    end_ = task;
    failure_ = std::current_exception();
  }

  std::atomic<std::int64_t> next_;
  std::atomic<std::int64_t> end_;  // After a failure, its task.
  std::mutex mutex_;
  std::exception_ptr failure_;
};

}  // namespace

void run_on_all_cores(std::int64_t first, std::int64_t end, const std::function<void()>& check_interrupt,
                      const WorkerFactory& make_worker) {
  const std::int64_t count = std::min<std::int64_t>(worker_count(), end - first);
  Tasks tasks(first, end);
  std::vector<std::future<void>> others;
  others.reserve(count);
  for (std::int64_t i = 1; i < count; ++i) {
    try {
      others.push_back(std::async(std::launch::async, [&] { tasks.work(make_worker, nullptr); }));
    } catch (const std::system_error&) {
      break;  // The threads that there are will do.
    }
  }
  tasks.work(make_worker, check_interrupt);
  for (const std::future<void>& other : others) {
    while (other.wait_for(interrupt_interval) != std::future_status::ready) tasks.heed(check_interrupt);
  }
  tasks.throw_failure();
}

}  // namespace wavesmith::sim
