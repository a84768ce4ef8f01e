// Random inputs for timing your own kernels, made on the device.
#pragma once

#include "wavesmith/builder/value.hpp"
#include "wavesmith/operator/timing.hpp"

namespace WAVESMITH_API wavesmith {

/// Fills buffers with normal random numbers on the device. Benchmarks need them, because a chip that
/// multiplies zeros draws less power and runs faster than it would on real data.
class RandomFill {
 public:
  RandomFill(const Device& device, Scalar element);

  /// Returns a new buffer once it is filled. Each `sequence`, from 0 to 255, always gives the same numbers.
  [[nodiscard]] Buffer make(std::int64_t count, int sequence) const;

 private:
  Device device_;
  Scalar element_;
  Program program_;
};

/// 64 random bits for each u64 `counter`.
Value random_bits(const Value& counter);

}  // namespace wavesmith
