// What the tuner and the benchmarks measure with. It suits your own kernels too.
#pragma once

#include <functional>
#include <vector>

#include "wavesmith/builder/value.hpp"
#include "wavesmith/runtime/device.hpp"

namespace WAVESMITH_API wavesmith {

/// Fills buffers with normal random numbers on the device. A chip that multiplies zeros draws less power, and
/// runs faster than it would on real data.
class RandomFill {
 public:
  RandomFill(const Device& device, Scalar element);

  /// Waits for the work. A sequence, from 0 to 255, always gives the same numbers.
  [[nodiscard]] Buffer make(std::int64_t count, int sequence) const;

 private:
  Device device_;
  Scalar element_;
  Program program_;
};

/// 64 random bits for each u64 `counter`.
Value random_bits(const Value& counter);

/// Queues one launch on the stream, with the input set whose number it is given.
using Contender = std::function<void(int set)>;

/// How times are taken. Launches are replayed from a graph, and contenders take turns.
struct TimingMethod {
  double rotated_bytes = 200 << 20;  ///< Input sets take turns, so that L2 holds none of them.
  double graph_seconds = 0.005;      ///< Enough to drown the cost of starting a graph.
  double pause_seconds = 0.02;       ///< So that no contender inherits the heat of the one before.
  int rounds = 7;

  /// The defaults; but a simulator has neither a cache nor a temperature, and is slow.
  static TimingMethod on(const Device& device);
  /// About a sixth of the time, for finding the best of many. Time those afresh, as the least of many noisy
  /// figures is too low.
  [[nodiscard]] TimingMethod for_search() const;

  /// How many input sets of this size to make: 1 to 1,024.
  [[nodiscard]] int sets_for(double set_bytes) const;
  /// The median seconds of one launch, for each contender. The stream must not be the default one.
  [[nodiscard]] std::vector<double> time(const Stream& stream, const std::vector<Contender>& contenders,
                                         int sets) const;
};

}  // namespace wavesmith
