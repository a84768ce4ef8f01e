#pragma once

#include <optional>
#include <string>

#include "wavesmith/kernels/gemm.hpp"

namespace wavesmith::cli {

// Checks a product of finite inputs without copying it to the host. Every element of C must be a number, and
// up to 65,536 of them, one from each of as many equal runs, must agree with f64 within the ErrorBound.
class DeviceCheck {
 public:
  DeviceCheck(const Device& device, Scalar input, Scalar output);

  // Describes the first wrong element, if there is one. The tensors have two axes, and C is dense.
  [[nodiscard]] std::optional<std::string> find_error(const GemmArguments& product) const;

 private:
  Device device_;
  Program program_;
};

}  // namespace wavesmith::cli
