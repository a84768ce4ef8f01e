#include "codegen/memory_guard.hpp"

#include <sys/mman.h>

#include "support/fail.hpp"

namespace wavesmith::codegen {

MemoryReserve::MemoryReserve(const Kernel& kernel, std::size_t bytes)
    : start_(
          mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
      bytes_(bytes) {
  if (start_ == MAP_FAILED) fail_for_memory(kernel);
}

MemoryReserve::~MemoryReserve() { munmap(start_, bytes_); }

void require_memory(const Kernel& kernel, std::size_t bytes) {
  constexpr std::size_t for_any_kernel = std::size_t{12} << 20;
  const MemoryReserve trial(kernel, for_any_kernel + bytes);
}

void fail_for_memory(const Kernel& kernel) {
  fail(
      "out of memory while compiling kernel \"{}\" for {}.\n  Free some memory, raise the process's limit "
      "(`ulimit -v`), or make the kernel smaller.",
      kernel.name(), kernel.target().name);
}

}  // namespace wavesmith::codegen
