#pragma once

#include <optional>
#include <string>

#include "wavesmith/kernels/gemm.hpp"

namespace wavesmith::cli {

// Checks a product of finite inputs without copying it to the host. Every element of C must be a number, and
// up to 65,536 of them, one from each of as many equal runs, must agree with f64 within the ErrorBound.
class DeviceCheck {
 public:
  // With `swiglu`, C is that of the product's two halves, which may have been rounded to its type first.
  DeviceCheck(const Device& device, Scalar input, Scalar output, bool swiglu = false,
              bool fast_fp8_sums = false);

  // Describes the first wrong element, if there is one. The tensors have two axes, and C is dense.
  [[nodiscard]] std::optional<std::string> find_error(const GemmArguments& product) const;

 private:
  Device device_;
  Program program_;
  double lost_per_magnitude_;  // By sums that are shorter than f32.
};

}  // namespace wavesmith::cli
