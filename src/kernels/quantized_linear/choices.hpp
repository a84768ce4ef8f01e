// What the cost models of this folder share.
#pragma once

#include <fmt/format.h>

#include "wavesmith/operator/settings.hpp"

namespace wavesmith::kernels {

template <std::integral T>
constexpr T divided_up(T count, std::integral auto size) {
  return static_cast<T>((count + size - 1) / size);
}

/// A cluster must lie within one group of 16 or 18 compute units, so large ones leave some of those idle.
constexpr int usable_units(int units, int cluster) {
  return cluster > 2 ? std::max(units / 11 * 10 / cluster, 1) * cluster : units;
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
