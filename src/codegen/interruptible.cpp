#include "codegen/interruptible.hpp"

#include <cstdlib>
#include <future>
#include <thread>
#include <tuple>

#include "codegen/memory_guard.hpp"
#include "support/fork_safe_mutex.hpp"
#include "wavesmith/support/interrupt.hpp"

namespace wavesmith::codegen {
namespace {

// A thread reserves a stack and a heap of its own. Near the limit, the work itself needs that room more.
constexpr std::size_t room_for_a_thread = std::size_t{512} << 20;

}  // namespace

void run_interruptibly(const Abandonable& work) {
  const auto is_abandoned = std::make_shared<std::atomic<bool>>(false);
  if (!can_be_interrupted() || !has_room_for(room_for_a_thread)) return work(*is_abandoned);

  std::packaged_task<void()> task([work, is_abandoned] {
    // This allocates the thread's state for exceptions, which would abort once memory has run out.
    std::ignore = std::current_exception();
    if (!*is_abandoned) work(*is_abandoned);
  });
  std::future<void> done = task.get_future();
  try {
    std::thread([task = std::move(task)]() mutable {
      const ForkDelay delay;
      task();
    }).detach();
  } catch (const std::system_error&) {  // The process may have no more threads.
    return work(*is_abandoned);
  }
  try {
    while (done.wait_for(wait_slice) != std::future_status::ready) heed_interrupt();
  } catch (...) {
    *is_abandoned = true;
    // Registered now, it runs before LLVM's globals are destroyed.
    std::ignore = std::atexit(ForkDelay::wait_for_others);
    throw;
  }
  done.get();
}

}  // namespace wavesmith::codegen
