#pragma once

#include "wavesmith/runtime/device.hpp"

namespace wavesmith::cli {

// The second half of the baseline for a fused SwiGLU: silu(gate) · up, as a kernel of its own.
class SwigluKernel {
 public:
  // For results with rows of `columns` elements.
  SwigluKernel(const Device& device, Scalar element, std::int64_t columns);

  // Both are dense. Each row of `product` is the gates and then the ups.
  void run(const Tensor& product, const Tensor& result, const Stream& stream) const;

 private:
  int vector_;
  Program program_;
};

}  // namespace wavesmith::cli
