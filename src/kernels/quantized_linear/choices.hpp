// What the cost models of this folder share.
#pragma once

#include <cmath>

#include <fmt/format.h>

#include "kernels/division.hpp"
#include "wavesmith/operator/settings.hpp"

namespace wavesmith::kernels {

/// A cluster must lie within one group of compute units, so clusters of more than two leave some of those
/// idle.
constexpr int usable_units(int units, int cluster) {
  return cluster > 2 ? std::max(units * 7 / 8 / cluster, 1) * cluster : units;
}

/// The time of activities that mostly overlap. The higher the power, the more they do.
inline double soft_maximum(std::initializer_list<double> times, double power) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, power);
  return std::pow(sum, 1 / power);
}

/// Hopper's constants were fitted on an H200, whose memory is half as fast again as the usual card's.
inline double memory_cycles(const Target& target, double bytes) {
  const double faster = target.has(Feature::wgmma) ? 1.5 : 1;
  return bytes / (target.rates.terabytes_per_second * faster * 1e6) * target.rates.megahertz;
}

/// The values to try for each option: the one that the caller has pinned, or else the usual ones.
class Choices {
 public:
  explicit Choices(Settings pinned) : pinned_(std::move(pinned)) {}

  [[nodiscard]] std::vector<int> of(std::string_view name, std::vector<int> usual, int least = 1,
                                    int most = 64) const {
    if (pinned_.find(name) == nullptr) return usual;
    const int value = pinned_.get<int>(name);
    if (value < least || value > most)
      throw Error(fmt::format("the option \"{}\" must be from {} to {}, not {}.", name, least, most, value));
    return {value};
  }

 private:
  Settings pinned_;
};

}  // namespace wavesmith::kernels
