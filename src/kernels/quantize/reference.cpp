// The reference of "quantize" and "quantize_mx". A scale may differ from the exact one by the error of a
// fused norm or gate, and so by a whole power of two. So the scales are compared with the exact ones, and the
// values with the exact quotients by the device's own scales.
#include <algorithm>
#include <cmath>

#include "kernels/gated_activation/halves.hpp"
#include "kernels/quantize/definition.hpp"

namespace wavesmith::kernels {
namespace {

using ExactRow = std::vector<Expected>;

// MX's fp6 and fp4, in which every code is a number.
struct PackedFloat {
  [[nodiscard]] long double decode(std::uint64_t code) const {
    const int exponent = static_cast<int>(code % sign >> mantissa_bits);
    const auto mantissa =
        static_cast<long double>(code % (1U << mantissa_bits) + (exponent > 0 ? 1U << mantissa_bits : 0));
    return std::ldexp(code >= sign ? -mantissa : mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  }
  // Ties go to the even code, and NaN to 0.
  [[nodiscard]] std::uint64_t nearest(long double x) const {
    std::uint64_t code = 0;
    for (; code + 1 < sign; ++code) {
      const long double middle = (decode(code) + decode(code + 1)) / 2;
      if (!(code % 2 == 0 ? std::abs(x) > middle : std::abs(x) >= middle)) break;
    }
    return x < 0 ? code + sign : code;
  }

  std::uint64_t sign;
  int mantissa_bits, bias;
};

class QuantizeReference {
 public:
  QuantizeReference(const Call& call, Comparison& comparison) : call_(call), comparison_(comparison) {}

  void compare() const {
    const std::int64_t rows = call_.axis("rows");
    std::int64_t height = quantizer_.scaling == Scaling::block ? 128 : 1;
    if (quantizer_.scaling == Scaling::tensor) height = rows;
    const auto chosen = comparison_.choose({call_.axis("batch"), scales_.extents[1]},
                                           200.0 * static_cast<double>(height * width_));
    for (const std::int64_t batch : chosen[0]) {
      for (const std::int64_t band : chosen[1])
        compare_band(batch, band, band * height, std::min((band + 1) * height, rows));
    }
  }

 private:
  // The rows that share their scales.
  void compare_band(std::int64_t batch, std::int64_t band, std::int64_t first, std::int64_t end) const {
    std::vector<ExactRow> rows;
    std::vector<std::pair<long double, long double>> magnitudes(scales_.extents[2]);
    for (std::int64_t row = first; row < end; ++row) {
      const ExactRow& values = rows.emplace_back(exact_row(batch, row));
      for (std::int64_t i = 0; i < width_; ++i) {
        auto& [least, most] = magnitudes[i / group_];
        const bool is_finite = std::isfinite(values[i].value);
        least = is_finite ? std::max(least, std::abs(values[i].value) - values[i].error) : INFINITY;
        most = is_finite ? std::max(most, std::abs(values[i].value) + values[i].error) : INFINITY;
      }
    }
    for (std::int64_t i = 0; i < std::ssize(magnitudes); ++i) {
      const long double least = scale_for(magnitudes[i].first), most = scale_for(magnitudes[i].second);
      comparison_.expect("scales", {batch, band, i},
                         {(least + most) / 2, (most - least) / 2 * (1 + 0x1p-40L)});
    }
    for (std::int64_t row = first; row < end; ++row) {
      ExactRow& quotients = rows[row - first];
      for (std::int64_t i = 0; i < width_; ++i) {
        long double scale = scales_(batch, band, i / group_);
        if (quantizer_.is_mx()) scale = scale == 255 ? NAN : std::exp2(scale - 127);
        const long double quotient = quotients[i].value / scale;
        quotients[i] = {quotient, quotients[i].error / std::abs(scale) + 0x1p-23L * std::abs(quotient)};
      }
      compare_codes(batch, row, quotients);
    }
  }

  [[nodiscard]] ExactRow exact_row(std::int64_t batch, std::int64_t row) const {
    if (call_.flag("gated")) return gated_exactly(call_, comparison_, {batch, row});
    ExactRow values(width_);
    long double squares = 0;
    for (std::int64_t i = 0; i < width_; ++i) {
      double x = comparison_.input("x")(batch, row, i);
      if (call_.has("residual")) {
        const double sum = decode(f32, encode(f32, x + comparison_.input("residual")(batch, row, i)));
        x = decode(call_.dtype("x"), encode(call_.dtype("x"), sum));
        if (call_.has("sum")) comparison_.expect("sum", {batch, row, i}, {x});
      }
      values[i] = {x};
      squares += values[i].value * x;
    }
    if (!call_.has("norm_weight")) return values;
    const long double rms = std::sqrt(squares / width_ + call_.number("epsilon"));
    const long double ulps = 32 + std::sqrt(static_cast<long double>(width_)) / 8;
    for (std::int64_t i = 0; i < width_; ++i) {
      const long double weight = comparison_.input("norm_weight")(i), y = values[i].value / rms * weight;
      values[i] = {y, ulps * 0x1p-24L * std::abs(y) + 0x1p-100L * std::abs(weight) + 0x1p-149L};
    }
    return values;
  }

  // For MX it is the scale's byte.
  [[nodiscard]] long double scale_for(long double magnitude) const {
    if (!quantizer_.is_mx() && call_.has("fixed_scale")) return comparison_.input("fixed_scale")(0);
    if (magnitude >= 0x1p128L) return quantizer_.is_mx() ? 255 : NAN;
    const long double top = quantizer_.largest(), least = quantizer_.is_mx() ? 0x1p-127L : 0x1p-126L;
    const long double scale = std::max(magnitude / top, least);
    if (quantizer_.rounding == ScaleRounding::none) return scale;
    int exponent = std::ilogb(scale) + (scale > std::exp2(std::logb(scale)) ? 1 : 0);
    if (quantizer_.rounding == ScaleRounding::down)
      exponent = std::max(std::ilogb(std::max(magnitude, least)) - std::ilogb(top), -127);
    return quantizer_.is_mx() ? exponent + 127 : std::ldexp(1.0L, exponent);
  }

  void compare_codes(std::int64_t batch, std::int64_t row, const ExactRow& quotients) const {
    if (quantizer_.bits() < 8) return compare_packed(batch, row, quotients);
    const bool is_integer = quantizer_.element == i8;
    const long double top = quantizer_.largest(), bottom = is_integer ? -128 : -top;
    for (std::int64_t i = 0; i < width_; ++i) {
      Expected code = quotients[i];
      if (code.value > top || code.value < bottom) code = {std::clamp(code.value, bottom, top)};
      if (is_integer) code = std::isnan(code.value) ? Expected{0} : Expected{code.value, code.error + 0.5L};
      comparison_.expect("y", {batch, row, i}, code);
    }
  }

  // A byte is expected to hold the device's own codes where they are right, and the nearest where they are
  // not.
  void compare_packed(std::int64_t batch, std::int64_t row, const ExactRow& quotients) const {
    const int bits = quantizer_.bits();
    PackedFloat format{8, 1, 1};
    if (bits == 6)
      format = quantizer_.scaling == Scaling::mx_e2m3 ? PackedFloat{32, 3, 1} : PackedFloat{32, 2, 3};
    const int bytes = bits / 2;  // Of four codes.
    for (std::int64_t first = 0; first < width_; first += 4) {
      std::uint64_t found = 0, right = 0;
      for (int i = 0; i < bytes; ++i)
        found |= static_cast<std::uint64_t>(y_(batch, row, first / 4 * bytes + i)) << (8 * i);
      for (int i = 0; i < 4; ++i) {
        const Expected& q = quotients[first + i];
        const std::uint64_t code = found >> (bits * i) & ((1U << bits) - 1);
        const bool is_right = format.decode(format.nearest(q.value - q.error)) <= format.decode(code) &&
                              format.decode(code) <= format.decode(format.nearest(q.value + q.error));
        right |= (is_right ? code : format.nearest(q.value)) << (bits * i);
      }
      for (int i = 0; i < bytes; ++i)
        comparison_.expect("y", {batch, row, first / 4 * bytes + i},
                           {static_cast<long double>(right >> (8 * i) & 255)});
    }
  }

  const Call& call_;
  Comparison& comparison_;
  Quantizer quantizer_ = quantizer_of(call_);
  std::int64_t width_ = call_.axis("width");
  std::int64_t group_ = quantizer_.group().value_or(static_cast<int>(width_));
  HostTensor y_ = HostTensor::download(call_.tensor("y"));
  HostTensor scales_ = HostTensor::download(call_.tensor("scales"));
};

}  // namespace

void compare_quantized(const Call& call, Comparison& comparison) {
  QuantizeReference(call, comparison).compare();
}

}  // namespace wavesmith::kernels
