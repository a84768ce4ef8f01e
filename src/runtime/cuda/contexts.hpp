// Which CUDA context a call works in. Memory and modules live in the GPU's primary context, which every other
// context of that GPU can use, so they survive the caller's contexts. Work goes where the caller's own would.
#pragma once

#include <functional>

#include "runtime/cuda/driver.hpp"

namespace wavesmith::cuda {

// Holds a GPU's primary context.
class Contexts {
 public:
  explicit Contexts(int device);
  Contexts(const Contexts&) = delete;
  Contexts& operator=(const Contexts&) = delete;
  ~Contexts();

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] Handle primary() const { return primary_; }

  // Resetting the primary context frees our memory, whose addresses then pass to others.
  [[nodiscard]] bool was_reset() const;
  void require_no_reset() const;

  // Whether a context is alive and of this GPU. If so, `wait_for_all` waits for it from now on.
  [[nodiscard]] bool admit(Handle context) const { return context == primary_ || admit_other(context); }
  void wait_for_all() const;
  // cuMemFree waits only for the context that the memory was allocated in, and its green contexts. This waits
  // for the others, and unlike `wait_for_all` it spoils no capture that is under way.
  void wait_before_freeing() const;
  // Gives a test of whether the current context, and so what was made in it, still exists.
  [[nodiscard]] std::function<bool()> watch_current() const;

 private:
  [[nodiscard]] bool admit_other(Handle context) const;

  int device_;
  Handle primary_ = nullptr;
  unsigned long long primary_id_ = 0;
};

// Makes a context current for one call.
class InContext {
 public:
  using Context = const Contexts*;

  explicit InContext(Handle context);
  // The stream's own. For a default stream, the calling thread's if that is of this GPU, else the primary
  // one.
  explicit InContext(const Contexts* contexts, Handle stream = nullptr);
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext();

  [[nodiscard]] Handle context() const { return context_; }

 private:
  void enter(Handle current);

  Handle context_ = nullptr;
  bool pushed_ = false;
};

}  // namespace wavesmith::cuda
