// The simulator ends each launch before it starts the next. On a GPU with programmatic dependent launch (PDL)
// earlier kernels may still run, so this keeps what they write, and holds `declare_constant` to it.
#pragma once

#include <atomic>

#include "sim/interpreter/interpreter.hpp"

namespace wavesmith::detail {

class RunningKernels {
 public:
  // Throws if the kernel has declared constant what one of the others writes.
  void add(const sim::Interpreter& interpreter, std::span<const std::byte> arguments);
  // For whatever waits until they have all ended. Any thread may call it at any time.
  void clear() { have_ended_ = true; }

 private:
  struct Write {
    sim::BufferRange range;
    std::string kernel, parameter;
  };

  std::vector<Write> writes_;
  std::atomic<bool> have_ended_ = false;
};

}  // namespace wavesmith::detail
