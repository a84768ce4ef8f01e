#pragma once

#include <chrono>
#include <vector>

#include "bench/blaslt.hpp"
#include "commands.hpp"
#include "random_fill.hpp"

namespace wavesmith::cli {

// How times are taken.
struct Method {
  double rotated_bytes = 200 << 20;     // Input sets take turns, so that L2 holds none of them.
  double graph_seconds = 0.005;         // Enough to drown the cost of starting a graph.
  std::chrono::milliseconds pause{20};  // So that no contender inherits the heat of the one before.
  int search_rounds = 3;
  int rounds = 7;

  // The simulator has neither a cache nor a temperature, and is slow.
  static Method on(const Device& device) {
    return device.is_simulated() ? Method{0, 0, std::chrono::milliseconds(0), 1, 3} : Method();
  }
};

// One shape's random inputs on a device, and the timing of products over them.
class Workload {
 public:
  Workload(const Device& device, Stream stream, const RandomFill& random, const Shape& shape,
           const Formats& formats);

  // The first input set. All share one C.
  [[nodiscard]] const GemmArguments& first() const { return sets_.front(); }

  // The median seconds of one product, for each contender. They take turns in each round.
  [[nodiscard]] std::vector<double> time(const std::vector<Multiply>& contenders, int rounds) const;

 private:
  [[nodiscard]] Graph record(const Multiply& multiply, std::int64_t launches) const;

  Stream stream_;
  Method method_;
  std::vector<GemmArguments> sets_;
};

}  // namespace wavesmith::cli
