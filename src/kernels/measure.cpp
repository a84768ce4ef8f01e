#include "wavesmith/kernels/measure.hpp"

#include <algorithm>
#include <numbers>

#include "wavesmith/builder/builder.hpp"
#include "wavesmith/builder/math.hpp"

namespace wavesmith {
namespace {

constexpr int threads = 256;
constexpr std::int64_t most_blocks = 1 << 16;

// In (0, 1], from the low 24 bits.
Value uniform_number(const Value& bits) { return cast(cast(bits & 0xFFFFFF, i32) + 1, f32) * 0x1p-24; }

// The Box-Muller transform.
Value normal_number(const Value& bits) {
  const Value radius = sqrt(log(uniform_number(bits)) * -2.0);
  return radius * cos(uniform_number(bits >> 32) * (2 * std::numbers::pi));
}

Kernel fill_kernel(const Target& target, Scalar element) {
  const Builder b("random_fill", target, {.threads = threads});
  const Value out = b.param("out", pointer_to(element));
  const Value count = b.param("count", i64);
  const Value sequence = b.param("sequence", u64);
  b.for_range(b.global_thread_id(), count, cast(b.grid_size(), i64) * threads, [&](const Value& i) {
    const Value bits = random_bits((sequence << 56) + cast(i, u64));
    // Quantised numbers fill their range, and a chip draws more power for those than for small ones.
    b.store(out + i, cast(element == i8 ? bits : normal_number(bits), element));
  });
  return b.finish();
}

}  // namespace

// SplitMix64, by Steele, Lea and Flood.
Value random_bits(const Value& counter) {
  Value bits = (counter + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31);
}

RandomFill::RandomFill(const Device& device, Scalar element)
    : device_(device), element_(element), program_(device.load(fill_kernel(device.target(), element))) {}

Buffer RandomFill::make(std::int64_t count, int sequence) const {
  Buffer buffer = device_.allocate(element_, count);
  program_.launch({.blocks = std::min(ceil_div(count, threads), most_blocks)}, buffer, count, sequence);
  device_.synchronize();
  return buffer;
}

}  // namespace wavesmith
