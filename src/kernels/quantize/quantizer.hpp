// The arithmetic of quantisation, on a thread's own values. Any kernel that makes operands for `gemm` can use
// it: take the `magnitude` of each thread's values, their maximum over the threads that share a scale, the
// `scale` of that, and `encode` with it.
#pragma once

#include <cstdint>
#include <optional>

#include "wavesmith/builder/value.hpp"
#include "wavesmith/kernels/gemm.hpp"

namespace wavesmith::kernels {

enum class ScaleRounding : std::uint8_t {
  none,  // The largest magnitude becomes the format's largest number.
  up,    // To a power of two, so that nothing saturates.
  down,  // OCP's rule for MX: the largest magnitude lands in the format's top binade, and may saturate.
};

struct Quantizer {
  // The bits of the largest magnitude in a vector of f32, as a u32. As integers they put NaN above all else.
  static Value magnitude(const Value& values);
  // An f32, or for MX a u8. It is never 0, and it is NaN if the magnitude is not finite.
  [[nodiscard]] Value scale(const Value& magnitude) const;
  // Rounds values / scale to a vector of `element`. The scale must be that of a magnitude that covers them.
  // A NaN scale gives NaN, or 0 in a format that has none. The count must be a multiple of `run`.
  [[nodiscard]] Value encode(const Value& values, const Value& scale) const;
  // The same for any f32 scale, with saturation.
  [[nodiscard]] Value encode_saturating(const Value& values, const Value& scale) const;

  [[nodiscard]] bool is_mx() const { return scaling >= Scaling::mx_fp8; }
  [[nodiscard]] int bits() const;
  // How many adjacent values a thread takes at a time.
  [[nodiscard]] int run() const { return bits() == 6 ? 32 : 8; }
  // How many adjacent values of a row share a scale, unless all do.
  [[nodiscard]] std::optional<int> group() const;
  [[nodiscard]] double largest() const;

  Scalar element = e4m3;  // u8 for packed fp6 and fp4.
  Scaling scaling = Scaling::row;
  ScaleRounding rounding = ScaleRounding::none;  // MX needs a power of two.
};

}  // namespace wavesmith::kernels
