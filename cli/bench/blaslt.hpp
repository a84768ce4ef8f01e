#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "wavesmith/kernels/gemm.hpp"

namespace wavesmith::cli {

// Queues one product on the benchmark's stream.
using Multiply = std::function<void(const GemmArguments&)>;

namespace blaslt {
struct Api;
}

// The GPU vendor's library, cuBLASLt or hipBLASLt, opened at run time.
class BlasLt {
 public:
  // Throws if it is not installed. It works on `stream`, which must not be the default one.
  BlasLt(const Device& device, Stream stream);

  // "cuBLASLt 13.1.0", or "hipBLASLt 1.1.0".
  [[nodiscard]] const std::string& name() const { return name_; }

  // Its top 8 heuristics for dense matrices like `product`'s, with 64 MB of workspace and f32 sums.
  // Empty if it has no kernel for them.
  [[nodiscard]] std::vector<Multiply> candidates(const GemmArguments& product, std::string_view layout,
                                                 bool fast_fp8_sums = false) const;

 private:
  const blaslt::Api& api_;
  Stream stream_;
  Buffer workspace_;
  std::shared_ptr<void> handle_;
  std::string name_;
};

}  // namespace wavesmith::cli
