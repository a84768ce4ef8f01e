#include "codegen/memory_guard.hpp"

#include <sys/mman.h>

#include "support/fail.hpp"

namespace wavesmith::codegen {
namespace {

constexpr std::size_t for_any_kernel = std::size_t{12} << 20;

void* map_untouched(std::size_t bytes) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

}  // namespace

bool has_room_for(std::size_t bytes) {
  void* start = map_untouched(for_any_kernel + bytes);
  return start != MAP_FAILED && munmap(start, for_any_kernel + bytes) == 0;
}

MemoryReserve::MemoryReserve(const Kernel& kernel) {
  constexpr std::size_t least = std::size_t{2} << 20;
  while (bytes_ > least && !has_room_for(bytes_ + bytes_ / 2)) bytes_ /= 2;
  start_ = map_untouched(bytes_);
  if (start_ == MAP_FAILED) fail_for_memory(kernel);
}

MemoryReserve::~MemoryReserve() { munmap(start_, bytes_); }

void require_memory(const Kernel& kernel, std::size_t bytes) {
  if (!has_room_for(bytes)) fail_for_memory(kernel);
}

void fail_for_memory(const Kernel& kernel) {
  fail(
      "out of memory while compiling kernel \"{}\" for {}.\n  Free some memory, raise the process's limit "
      "(`ulimit -v`), or make the kernel smaller.",
      kernel.name(), kernel.target().name);
}

}  // namespace wavesmith::codegen
