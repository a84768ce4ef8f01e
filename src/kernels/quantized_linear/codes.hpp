// From packed codes to matrix operands, in a lane's registers.
#pragma once

#include "kernels/pack_weights/layout.hpp"

namespace wavesmith::kernels {

/// One row's scales and zero points for one step.
class StepScales {
 public:
  /// Loads the entries at a u8 pointer, as a value that a `Var` can hold.
  static Value load(const Builder& b, const PackedLayout& layout, const Value& entries);
  StepScales(const Builder& b, const PackedLayout& layout, const Value& loaded);

  /// As f32.
  [[nodiscard]] Value scale(int group) const;
  /// As a u32 from 0 to 255.
  [[nodiscard]] Value zero_point(int group) const;
  /// What `unpack_run` gave, times the scale, in the same type.
  [[nodiscard]] Value scaled(const Value& exact, int group) const;

 private:
  Builder b_;
  PackedLayout layout_;
  Value words_;
};

/// A lane's 8 elements of one run, less the zero point but not scaled, which bf16 and f16 hold exactly.
/// `words` are the run's one or two u32.
Value unpack_run(const Builder& b, const PackedLayout& layout, const Value& words, const Value& zero_point,
                 Scalar to);

}  // namespace wavesmith::kernels
