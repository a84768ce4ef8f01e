// The data gradient of a strided convolution, as convolutions of dy with a stride of 1.
//
// Along one axis, input i gets a term from tap t only if i + pad_before − t · dilation is a multiple of the
// stride. So the inputs fall into phases by their remainder, each with taps of its own, and no product is
// spent on the zeros that a dilated dy would have.
#pragma once

#include <numeric>

#include "kernels/conv2d/problem.hpp"
#include "kernels/division.hpp"

namespace wavesmith::kernels {

// Inputs of one axis, and the convolution of dy that gives them.
struct Phase {
  ConvWindow window;
  int first = 0;       // Its inputs are `first`, `first` + stride, and so on.
  int first_tap = 0;   // Of the forward's filter. Its taps are `AxisPhases::tap_step` apart.
  int extra_size = 0;  // How many more inputs it has than dy has outputs. It may be negative.
};

struct AxisPhases {
  ConvWindow forward;
  int output_padding = 0;  // The inputs, or zeros of the padding, that lie after the last window.

  [[nodiscard]] int tap_step() const { return forward.stride / std::gcd(forward.stride, forward.dilation); }
  // The distance in dy between the taps of a phase.
  [[nodiscard]] int phase_dilation() const { return forward.dilation / (forward.stride / tap_step()); }
  // Of the phases that have taps. The gradient of the others is zero.
  [[nodiscard]] int count() const { return std::min(tap_step(), forward.taps); }
  [[nodiscard]] int most_taps() const { return divided_up(forward.taps, tap_step()); }
  [[nodiscard]] bool covers_all() const { return count() == forward.stride; }

  [[nodiscard]] Phase phase(int index) const;
  // All the phases at once: the filter is padded to `most_taps` for each. Output o of phase p holds the input
  // (o + `first_merged_output`) · stride + p · dilation − pad_before. `first` means nothing.
  [[nodiscard]] Phase merged() const;
  [[nodiscard]] int first_merged_output() const;
};

struct Phases {
  ConvProblem forward;  // Its x and y are dx and dy.
  AxisPhases down;
  AxisPhases across;

  [[nodiscard]] int count() const { return down.count() * across.count(); }
  // Whether one convolution computes every phase as further channels, which a copy then puts in place.
  [[nodiscard]] bool are_merged() const;
  // The filter's taps, with the zeros that merging adds.
  [[nodiscard]] int padded_taps(const AxisPhases& axis) const {
    return are_merged() ? axis.count() * axis.most_taps() : axis.forward.taps;
  }
  // How many taps the phases before this one have, when they are not merged.
  [[nodiscard]] int taps_before(int row_phase, int column_phase) const;
};

// Writes the filters of the phases' convolutions, which have w's taps in reverse, and its channels and
// filters exchanged. Each is channels-last without gaps, and they follow each other.
BundleLaunch flip_filters(const Target& target, const Phases& phases, const BundleView& w,
                          const BundleView& to);

// Writes zeros to the elements of dx that no tap reaches. If the phases are merged, it copies the others from
// `merged`, the result of their convolution.
BundleLaunch place_phases(const Target& target, const Phases& phases, const BundleView& dx,
                          const std::optional<BundleView>& merged);

}  // namespace wavesmith::kernels
