// A child of `fork` has only the thread that called it, so a lock that another thread held would stay held
// for ever. Brief work holds forks off; long work, or work that calls the user's code, takes a ForkSafeMutex.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace wavesmith {

// While one lives, a `fork` in another thread waits. So the child finds whole whatever is changed meanwhile,
// and finds free the locks that are taken meanwhile. They nest. The holder must not call the user's code, nor
// wait for a thread that makes one.
class ForkDelay {
 public:
  ForkDelay();
  ForkDelay(const ForkDelay&) = delete;
  ForkDelay& operator=(const ForkDelay&) = delete;
  ~ForkDelay();

  // By this thread.
  static bool is_held();
  // Until the delays that other threads hold now have ended.
  static void wait_for_others();
};

// Where std::mutex would hang, locking this throws an Error: in a child that was forked while another thread
// held it, and in the thread that holds it already. A destructor should use `try_lock`, which never throws.
class ForkSafeMutex {
 public:
  void lock();
  bool try_lock() noexcept;
  bool try_lock_for(std::chrono::milliseconds patience);
  void unlock() noexcept;

 private:
  std::atomic<std::uint32_t> holder_ = 0;  // A thread's number, or 0.
  std::atomic<int> waiters_ = 0;
};

}  // namespace wavesmith
