// The exact codes of `quantize_weights`. Its scales and quotients are defined as f32 operations, each of
// which rounds once, so there is no tolerance.
#include <algorithm>
#include <cmath>

#include "kernels/quantize_weights/definition.hpp"

namespace wavesmith::kernels {
namespace {

struct RoundedGroup {
  double scale = 0;  // For MXFP4, the exponent byte.
  std::uint32_t zero = 0;
  std::vector<std::uint32_t> codes;
};

bool are_all_finite(std::span<const double> weights) {
  return std::ranges::all_of(weights, [](double weight) { return std::isfinite(weight); });
}

RoundedGroup nearest_mxfp4(std::span<const double> weights) {
  constexpr std::array magnitudes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  if (!are_all_finite(weights)) return {.scale = 255, .codes = std::vector<std::uint32_t>(weights.size())};
  int exponent = -127;
  for (const double weight : weights) {
    while (std::abs(weight) > std::ldexp(6.0, exponent)) ++exponent;
  }
  RoundedGroup group{.scale = exponent + 127.0};
  for (const double weight : weights) {
    const double size = std::ldexp(std::abs(weight), -exponent);
    std::uint32_t code = 0;
    for (; code < 7; ++code) {
      const double midpoint = (magnitudes[code] + magnitudes[code + 1]) / 2;
      if (size < midpoint || (size == midpoint && code % 2 == 0)) break;
    }
    group.codes.push_back(std::signbit(weight) ? code + 8 : code);
  }
  return group;
}

RoundedGroup nearest_integers(std::span<const double> weights, const WeightRounding& rounding) {
  const auto largest = static_cast<float>(rounding.largest_code());
  float low = 0, high = 0;
  for (const double weight : weights) {
    low = std::min(low, static_cast<float>(weight));
    high = std::max(high, static_cast<float>(weight));
  }
  const float half_range = rounding.has_zero_points ? high / 2 - low / 2 : std::max(-low, high);
  const auto scale = static_cast<float>(
      decode(rounding.scale_type,
             encode(rounding.scale_type, std::max(half_range / (largest / 2), rounding.least_scale()))));
  if (!are_all_finite(weights) || std::isinf(scale))
    return {.scale = NAN, .codes = std::vector<std::uint32_t>(weights.size())};
  const float zero =
      rounding.has_zero_points ? std::min(std::nearbyint(-low / scale), largest) : (largest + 1) / 2;
  RoundedGroup group{scale, static_cast<std::uint32_t>(zero)};
  for (const double weight : weights) {
    const float steps = std::nearbyint(static_cast<float>(weight) / scale);
    group.codes.push_back(static_cast<std::uint32_t>(std::clamp(steps + zero, 0.0F, largest)));
  }
  return group;
}

}  // namespace

void compare_quantized_weights(const Call& call, Comparison& comparison) {
  const WeightRounding rounding(call);
  const std::int64_t n = call.axis("n"), k = call.axis("k"), groups = call.axis("groups");
  const std::int64_t per_word = call.axis("codes_per_word");
  const std::int64_t size = rounding.group_size == 0 ? k : rounding.group_size;
  const auto expect_words = [&](std::string_view output, std::int64_t expert, std::int64_t row,
                                const std::vector<std::uint32_t>& words) {
    for (std::int64_t i = 0; i < std::ssize(words); ++i)
      comparison.expect(output, {expert, row, i}, {.value = decode(i32, words[i])});
  };
  const auto chosen = comparison.choose({call.axis("experts"), ceil_div(n, per_word)},
                                        50 * static_cast<double>(per_word * k));
  for (const std::int64_t expert : chosen[0]) {
    for (const std::int64_t row_set : chosen[1]) {
      std::vector<std::uint32_t> zeros(groups);
      for (std::int64_t row = row_set * per_word; row < std::min(n, (row_set + 1) * per_word); ++row) {
        const std::vector<double> weights = comparison.input("weight").row({expert, row});
        std::vector<std::uint32_t> words(ceil_div(k, per_word));
        for (std::int64_t index = 0; index < groups; ++index) {
          const auto part = std::span(weights).subspan(index * size, std::min(size, k - index * size));
          const RoundedGroup group =
              rounding.is_mxfp4 ? nearest_mxfp4(part) : nearest_integers(part, rounding);
          comparison.expect("scales", {expert, row, index}, {.value = group.scale});
          zeros[index] |= group.zero << (row % per_word * rounding.bits);
          for (std::int64_t i = 0; i < std::ssize(part); ++i)
            words[(index * size + i) / per_word] |= group.codes[i] << (i % per_word * rounding.bits);
        }
        expect_words("qweight", expert, row, words);
      }
      if (rounding.has_zero_points) expect_words("qzeros", expert, row_set, zeros);
    }
  }
}

}  // namespace wavesmith::kernels
