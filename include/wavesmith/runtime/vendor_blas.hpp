// The GPU vendor's own GEMM, as a baseline for timing the library's kernels or yours.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "wavesmith/runtime/device.hpp"

namespace wavesmith::blaslt {
struct Api;
}

namespace WAVESMITH_API wavesmith {

/// cuBLASLt or hipBLASLt, opened at run time. Nothing else in the library uses it.
class VendorBlas {
 public:
  /// Queues C = A·B on the stream, for matrices with the types and layouts that it was found for.
  using Gemm = std::function<void(const Buffer& a, const Buffer& b, const Buffer& c)>;

  /// It is an Error if the library is not installed, or the device is simulated. The stream must not be the
  /// default one.
  VendorBlas(const Device& device, Stream stream);

  /// "cuBLASLt 13.1.0", or "hipBLASLt 1.1.0".
  [[nodiscard]] const std::string& name() const { return name_; }

  /// Its top 8 heuristics, with 64 MB of workspace and an f32 accumulator; none if it has no such kernel.
  /// Each matrix has two axes and no gaps, and starts its buffer. A and B may be transposed.
  [[nodiscard]] std::vector<Gemm> gemm_candidates(const Tensor& a, const Tensor& b, const Tensor& c,
                                                  bool fast_fp8_accumulation = false) const;

 private:
  const blaslt::Api* api_;
  Stream stream_;
  Buffer workspace_;
  std::shared_ptr<void> handle_;
  std::string name_;
};

}  // namespace wavesmith
