#pragma once

namespace wavesmith::detail {

// The calling thread's own T. Unlike a plain `thread_local`, it may still be used by the destructors that run
// after its own, as a program's statics do; they get a new one, which is never freed.
template <typename T>
T& per_thread() {
  thread_local T* own = nullptr;
  struct Owner {
    ~Owner() {
      delete own;
      own = nullptr;
    }
  };
  if (own == nullptr) {
    own = new T();
    thread_local const Owner owner;
  }
  return *own;
}

}  // namespace wavesmith::detail
