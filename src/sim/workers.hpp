#pragma once

#include <cstdint>
#include <functional>

namespace wavesmith::sim {

// Gives one thread's way to do a task. The task must call `check_interrupt` now and then, which may throw.
using WorkerFactory =
    std::function<std::function<void(std::int64_t task)>(const std::function<void()>& check_interrupt)>;

// Does the tasks from `first` up to `end`, on the calling thread and on one more for each further core, or on
// as many as WAVESMITH_SIM_THREADS says. Only the calling thread calls `check_interrupt`, which may be null.
// If tasks throw, the exception is that of the lowest, as it would be on one thread.
void run_on_all_cores(std::int64_t first, std::int64_t end, const std::function<void()>& check_interrupt,
                      const WorkerFactory& make_worker);

}  // namespace wavesmith::sim
