#pragma once

#include <exception>
#include <functional>

#include <ucontext.h>

namespace wavesmith::python {

/// A C++ call on a stack of its own, so that it can stop inside a callback while Python goes on. Unlike a
/// thread it keeps the GIL, and leaves nothing to join at a fork or at the program's exit. No Python code may
/// run on that stack, since the interpreter watches the bounds of its own.
class Fiber {
 public:
  explicit Fiber(std::function<void()> work) : work_(std::move(work)) {}
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  /// Runs the work up to its next `pause`, and says whether there was one. Throws what the work throws.
  bool resume();
  /// Unwinds the work, if it is paused.
  void cancel() noexcept;

  /// For the work to call.
  void pause();
  /// Runs `errand` on Python's stack, whether or not the caller is on a fiber's.
  static void on_python_stack(const std::function<void()>& errand);

 private:
  enum class State { fresh, running, paused, ended };

  static void enter();
  void allocate_stack();
  void free_stack();

  std::function<void()> work_;
  State state_ = State::fresh;
  bool is_cancelled_ = false;
  const std::function<void()>* errand_ = nullptr;
  std::exception_ptr thrown_;  // On one stack, for the other.
  void* stack_ = nullptr;
  ucontext_t own_{};
  ucontext_t python_{};
};

}  // namespace wavesmith::python
