#include "runtime/hip/fill.hpp"

#include <algorithm>
#include <map>
#include <mutex>

#include "support/fail.hpp"

namespace wavesmith::hip {
namespace {

struct FillKernel {
  std::string_view chip;
  std::string_view code_object;
};

// The run-time library has no compiler, so scripts/embed_fill_kernel.py has compiled these.
using namespace std::string_view_literals;
constexpr std::array fill_kernels = {
#include "runtime/hip/fill_kernels.inc"
};

constexpr int fill_threads = 256;
constexpr std::uint64_t vector_bytes = 16;

// The bytes are cut into whole, aligned vectors, and fewer than a vector's on either side.
struct FillArguments {
  Address head;
  Address body;
  Address tail;
  std::uint64_t vectors;
  std::uint32_t head_bytes;
  std::uint32_t tail_bytes;
  std::uint32_t pattern;
};

// It is never unloaded, as a graph may outlive every device.
Handle fill_function(int ordinal, const Target& target) {
  const ForkDelay delay;
  static std::mutex mutex;
  struct Loaded {
    std::string image;  // A string literal is not aligned as an ELF header is, and HIP may go on reading it.
    Handle module = nullptr;
    Handle function = nullptr;
  };
  static auto& by_ordinal = *new std::map<int, Loaded>;
  const std::scoped_lock lock(mutex);
  auto& [image, module, function] = by_ordinal[ordinal];
  if (function != nullptr) return function;
  const auto* kernel = std::ranges::find(fill_kernels, target.name, &FillKernel::chip);
  if (kernel == fill_kernels.end()) fail("this library has no kernel to fill memory on {}.", target.name);
  if (module == nullptr) {
    image = kernel->code_object;
    driver().load_module(&module, image.data());
  }
  driver().find_function(&function, module, "fill");
  return function;
}

}  // namespace

void fill_with_kernel(int ordinal, const Target& target, Address address, std::uint64_t bytes,
                      std::uint8_t value, Handle stream) {
  constexpr std::uint64_t most_blocks = 1024;
  const std::uint64_t head_bytes = std::min(bytes, -address % vector_bytes);
  const std::uint64_t vectors = (bytes - head_bytes) / vector_bytes;
  const std::uint64_t tail_bytes = (bytes - head_bytes) % vector_bytes;
  FillArguments arguments{address,
                          address + head_bytes,
                          address + bytes - tail_bytes,
                          vectors,
                          static_cast<std::uint32_t>(head_bytes),
                          static_cast<std::uint32_t>(tail_bytes),
                          value * 0x01010101U};
  const int blocks = static_cast<int>(std::min(vectors / fill_threads + 1, most_blocks));
  launch(fill_function(ordinal, target), {blocks, 1, 1}, {fill_threads, 1, 1}, 0,
         std::as_writable_bytes(std::span(&arguments, 1)).first(offsetof(FillArguments, pattern) + 4),
         stream);
}

}  // namespace wavesmith::hip
