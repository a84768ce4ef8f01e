#pragma once

#include "wavesmith/builder/value.hpp"
#include "wavesmith/runtime/device.hpp"

namespace wavesmith::cli {

// Fills buffers with normal random numbers on the device, where a gigabyte takes a millisecond.
class RandomFill {
 public:
  RandomFill(const Device& device, Scalar element);

  // Waits for the work. A sequence always gives the same numbers.
  [[nodiscard]] Buffer make(std::int64_t count, int sequence) const;

 private:
  Device device_;
  Scalar element_;
  Program program_;
};

// 64 random bits for each u64 `counter`.
Value random_bits(const Value& counter);

}  // namespace wavesmith::cli
