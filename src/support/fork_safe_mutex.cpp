#include "support/fork_safe_mutex.hpp"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "support/fail.hpp"
#include "wavesmith/support/interrupt.hpp"

namespace wavesmith {
namespace {

// A waiting fork goes before new delays, or threads that compile in turn could keep it out for ever.
constexpr pthread_rwlock_t open_gate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t fork_gate = open_gate;
thread_local int fork_delays = 0;

// Threads are numbered from 1. Those up to `last_before_fork` exist only in the parent, but for `survivor`.
std::atomic<std::uint32_t> last_thread = 0;
std::uint32_t last_before_fork = 0;
std::uint32_t survivor = 0;

std::uint32_t this_thread_number() {
  thread_local std::uint32_t number = 0;
  if (number == 0) number = ++last_thread;
  return number;
}

// A thread that forks under its own delay would wait for itself.
void before_fork() {
  if (fork_delays == 0) pthread_rwlock_wrlock(&fork_gate);
}

void after_fork_in_parent() {
  if (fork_delays == 0) pthread_rwlock_unlock(&fork_gate);
}

void after_fork_in_child() {
  fork_gate = open_gate;
  if (fork_delays > 0) pthread_rwlock_rdlock(&fork_gate);
  survivor = this_thread_number();
  last_before_fork = last_thread;
}

[[gnu::constructor]] void watch_forks() {
  pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

}  // namespace

ForkDelay::ForkDelay() {
  if (fork_delays++ == 0) pthread_rwlock_rdlock(&fork_gate);
}

ForkDelay::~ForkDelay() {
  if (--fork_delays == 0) pthread_rwlock_unlock(&fork_gate);
}

bool ForkDelay::is_held() { return fork_delays > 0; }

void ForkDelay::wait_for_others() {
  before_fork();
  after_fork_in_parent();
}

void ForkSafeMutex::lock() {
  while (!try_lock_for(wait_slice)) heed_interrupt();
}

bool ForkSafeMutex::try_lock() noexcept {
  std::uint32_t nobody = 0;
  return holder_.compare_exchange_strong(nobody, this_thread_number());
}

bool ForkSafeMutex::try_lock_for(std::chrono::milliseconds patience) {
  if (try_lock()) return true;
  const std::uint32_t holder = holder_;
  if (holder == 0) return try_lock();
  if (holder == this_thread_number())
    fail(
        "this was called from within other work on the same device, such as a callback or a signal handler.");
  if (holder <= last_before_fork && holder != survivor) {
    fail(
        "this process was forked while another thread was using the device, and that work cannot be "
        "finished here.\n  Open a new device in the child, or start the child with `spawn`.");
  }
  const timespec timeout{patience.count() / 1000, patience.count() % 1000 * 1'000'000};
  ++waiters_;
  syscall(SYS_futex, &holder_, FUTEX_WAIT_PRIVATE, holder, &timeout);
  --waiters_;
  return try_lock();
}

void ForkSafeMutex::unlock() noexcept {
  holder_ = 0;
  if (waiters_ > 0) syscall(SYS_futex, &holder_, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

}  // namespace wavesmith
