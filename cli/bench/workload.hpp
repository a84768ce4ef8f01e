#pragma once

#include <vector>

#include "bench/blaslt.hpp"
#include "commands.hpp"
#include "wavesmith/kernels/measure.hpp"

namespace wavesmith::cli {

// One shape's random inputs on a device, and the timing of products over them.
class Workload {
 public:
  // With `gated`, C has half of B's columns.
  Workload(const Device& device, Stream stream, const RandomFill& random, const Shape& shape,
           const Formats& formats, bool gated = false);

  // The first input set. All share one C.
  [[nodiscard]] const GemmArguments& first() const { return sets_.front(); }

  // The median seconds of one product, for each contender. They take turns in each round.
  [[nodiscard]] std::vector<double> time(const std::vector<Multiply>& contenders,
                                         const TimingMethod& method) const;
  // The quickest of them, by a search.
  [[nodiscard]] Multiply fastest(const std::vector<Multiply>& contenders, const TimingMethod& method) const;

 private:
  Stream stream_;
  std::vector<GemmArguments> sets_;
};

}  // namespace wavesmith::cli
