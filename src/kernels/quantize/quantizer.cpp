#include "kernels/quantize/quantizer.hpp"

#include <bit>
#include <cmath>

#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/microscaling.hpp"
#include "wavesmith/support/conversion.hpp"

namespace wavesmith::kernels {
namespace {

Value zeros_if(const Value& condition, const Value& codes) {
  return bitcast(select(condition, 0, bitcast(codes, vector_of(u32, codes.type().bytes() / 4))),
                 codes.type());
}

// One correction of x · inverse gives the rounded quotient, without a true division's branch and cost.
// Quotients of 16-bit floats often lie on a tie of the narrow format, where their last bit decides.
Value corrected_quotient(const Value& x, const Operand& divisor, const Operand& inverse) {
  const Value estimate = x * inverse;
  return fma(-fma(estimate, divisor, -x), inverse, estimate);
}

}  // namespace

int Quantizer::bits() const {
  if (scaling == Scaling::mx_e2m1) return 4;
  return scaling == Scaling::mx_e2m3 || scaling == Scaling::mx_e3m2 ? 6 : 8;
}

std::optional<int> Quantizer::group() const {
  if (scaling == Scaling::tensor || scaling == Scaling::row) return std::nullopt;
  return is_mx() ? 32 : 128;
}

double Quantizer::largest() const {
  if (scaling == Scaling::mx_e2m1) return 6;
  if (scaling == Scaling::mx_e2m3) return 7.5;
  if (scaling == Scaling::mx_e3m2) return 28;
  return element == i8 ? 127 : largest_value(element);
}

Value Quantizer::magnitude(const Value& values) {
  const Value bits = bitcast(values, vector_of(u32, values.type().length)) & 0x7FFFFFFF;
  Value highest = bits[0];
  for (int i = 1; i < values.type().length; ++i) highest = max(highest, bits[i]);
  return highest;
}

Value Quantizer::scale(const Value& magnitude) const {
  const Value is_finite = magnitude < 0x7F800000;
  // The least scale is normal, so that its reciprocal is finite.
  if (rounding == ScaleRounding::none)
    return select(is_finite,
                  max(corrected_quotient(bitcast(magnitude, f32), largest(), 1 / largest()), 0x1p-126F), NAN);
  // The exponent goes up by one exactly if the mantissa exceeds that of the largest number.
  const auto top = std::bit_cast<std::int32_t>(static_cast<float>(largest()));
  const int carry = rounding == ScaleRounding::up ? 0x7FFFFF - (top & 0x7FFFFF) : 0;
  const Value exponent = cast((magnitude + carry) >> 23, i32) - ((top >> 23) - 127);
  if (is_mx()) return cast(select(is_finite, max(exponent, 0), 255), u8);
  return select(is_finite, bitcast(max(exponent, 1) << 23, f32), NAN);
}

Value Quantizer::encode(const Value& values, const Value& scale) const {
  if (bits() < 8) {
    const amd::MxFormat six = scaling == Scaling::mx_e2m3 ? amd::MxFormat::e2m3 : amd::MxFormat::e3m2;
    return zeros_if(scale == 255, pack_mx(values, bits() == 4 ? amd::MxFormat::e2m1 : six, scale));
  }
  if (is_mx())
    return cast(values * select(scale == 255, NAN, bitcast((254 - cast(scale, u32)) << 23, f32)), element);

  const Value rough = fast_reciprocal(scale), inverse = fma(fma(-scale, rough, 1.0F), rough, rough);
  const Value quotients =
      rounding == ScaleRounding::none ? corrected_quotient(values, scale, inverse) : values * inverse;
  if (element != i8) return cast(quotients, element);
  // The sum's last place is 1, so its low byte is the rounded quotient. A conversion would be slower.
  return zeros_if(isnan(scale),
                  cast(bitcast(quotients + 0x1.8p23F, vector_of(i32, values.type().length)), i8));
}

Value Quantizer::encode_saturating(const Value& values, const Value& scale) const {
  return cast(element == i8 ? round_even(values / scale) : values / scale, element);
}

}  // namespace wavesmith::kernels
