// The parts of `quantize_weights`, the round-to-nearest weight quantiser.
#pragma once

#include "wavesmith/operator/verify.hpp"

namespace wavesmith::kernels {

struct WeightQuantizerSpec {
  bool has_whole_vectors = false;  ///< Each 8 weights along K exist, and are contiguous and aligned.

  void fields(auto visit) { visit("whole_vectors", has_whole_vectors); }
};

/// What the kernel and the reference read of a call.
struct WeightRounding {
  explicit WeightRounding(const Bindings& bindings);

  [[nodiscard]] int largest_code() const { return (1 << bits) - 1; }
  /// A scale is never 0, so that dividing by it is safe.
  [[nodiscard]] float least_scale() const { return scale_type == f16 ? 0x1p-24F : 0x1p-126F; }

  bool is_mxfp4;
  bool has_zero_points;
  int bits;
  std::int64_t group_size;  ///< 0 stands for all of K.
  Scalar scale_type;
};

std::vector<BundleVariant> build_weight_quantizer(const Target& target, const Specialization& spec,
                                                  const Settings& configuration);
void compare_quantized_weights(const Call& call, Comparison& comparison);

}  // namespace wavesmith::kernels
