// LLVM is built without exceptions. If an allocation fails inside it, all that it holds must be abandoned. So
// each step first checks that the memory which it is likely to need can be had.
#pragma once

#include <cstddef>

#include "wavesmith/ir/kernel.hpp"

namespace wavesmith::codegen {

// Address space that nothing else can take while this lives. It is never touched, so it takes no real memory.
class MemoryReserve {
 public:
  // Takes enough to compile a small kernel in later, or less if that is most of what there is.
  explicit MemoryReserve(const Kernel& kernel);
  MemoryReserve(const MemoryReserve&) = delete;
  MemoryReserve& operator=(const MemoryReserve&) = delete;
  ~MemoryReserve();

 private:
  void* start_ = nullptr;
  std::size_t bytes_ = std::size_t{32} << 20;
};

// These check for `bytes`, beyond what LLVM and LLD take for any kernel.
bool has_room_for(std::size_t bytes);
void require_memory(const Kernel& kernel, std::size_t bytes);

[[noreturn]] void fail_for_memory(const Kernel& kernel);

}  // namespace wavesmith::codegen
