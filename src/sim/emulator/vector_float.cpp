// The vector unit's floating-point arithmetic. The chips' approximations (exp, rcp and the like) are good to
// about one ulp; these are correctly rounded.
#include <numbers>

#include "sim/emulator/vector_table.hpp"

namespace wavesmith::sim::emu {
namespace {

// The type in which T is computed.
template <typename T>
using Number = std::conditional_t<std::is_same_v<T, float>, float, double>;

template <typename T>
bool is_signaling(T value) {
  return std::isnan(value) && !has_bit(bits_of(value), std::numeric_limits<T>::digits - 2);
}

// The chip's roundings quiet a signalling NaN, and LLVM relies on that. GCC's inlined ones pass it on.
template <typename T>
T quieted(T a) {
  return is_signaling(a) ? a + a : a;
}

// A quiet NaN loses to a number, and -0 is below +0.
template <typename T>
T lesser(const Lane& lane, T a, T b) {
  if (lane.mode.is_ieee() && (is_signaling(a) || is_signaling(b))) return a + b;
  if (std::isnan(a) || std::isnan(b)) return std::isnan(a) ? b : a;
  return a < b || (a == b && std::signbit(a)) ? a : b;
}
template <typename T>
T greater(const Lane& lane, T a, T b) {
  return -lesser<T>(lane, -a, -b);
}

template <typename T>
T median(const Lane& lane, T a, T b, T c) {
  if (std::isnan(a) || std::isnan(b) || std::isnan(c)) return lesser(lane, lesser(lane, a, b), c);
  return greater(lane, lesser(lane, a, b), lesser(lane, greater(lane, a, b), c));
}

// Bits 0 to 9 of the mask: the two NaNs, then from -infinity through the zeros to +infinity.
bool is_in_class(U64 bits, int width, int mantissa_bits, U32 mask) {
  const U64 mantissa = bits & low_bits(mantissa_bits);
  const U64 exponent = (bits & low_bits(width - 1)) >> mantissa_bits;
  const bool is_top = exponent == low_bits(width - 1 - mantissa_bits);
  if (is_top && mantissa != 0) return has_bit(mask, has_bit(mantissa, mantissa_bits - 1) ? 1 : 0);
  const int size = is_top ? 3 : exponent != 0 ? 2 : mantissa != 0 ? 1 : 0;
  return has_bit(mask, has_bit(bits, width - 1) ? 5 - size : 6 + size);
}

template <typename T>
void add_comparisons(VectorTable& table, std::string_view type) {
  const auto add_pair = [&]<typename Test>(std::string_view name, std::string_view opposite, Test test) {
    table.add(name, type, test);
    table.add(opposite, type, [](T a, T b) { return !Test{}(a, b); });
  };
  add_pair("cmp_f", "cmp_tru", [](T, T) { return false; });
  add_pair("cmp_lt", "cmp_nlt", [](T a, T b) { return a < b; });
  add_pair("cmp_eq", "cmp_neq", [](T a, T b) { return a == b; });
  add_pair("cmp_le", "cmp_nle", [](T a, T b) { return a <= b; });
  add_pair("cmp_gt", "cmp_ngt", [](T a, T b) { return a > b; });
  add_pair("cmp_ge", "cmp_nge", [](T a, T b) { return a >= b; });
  add_pair("cmp_lg", "cmp_nlg", [](T a, T b) { return a < b || a > b; });
  add_pair("cmp_u", "cmp_o", [](T a, T b) { return std::isunordered(Number<T>(a), Number<T>(b)); });
}

// The f32 approximations take and give no denormals, whatever the mode.
template <typename T, typename Exactly>
void add_approximation(VectorTable& table, std::string_view name, std::string_view type,
                       Exactly /*exactly*/) {
  table.add(
      name, type,
      [](T a) -> T {
        const auto flushed = [](double value) {
          return std::is_same_v<T, float> && std::abs(value) < 0x1p-126 ? std::copysign(0.0, value) : value;
        };
        return static_cast<T>(flushed(static_cast<Number<T>>(Exactly{}(flushed(a)))));
      },
      std::is_same_v<T, double> ? 0 : transcendental);
}

// Their argument counts turns. Whole quarters are taken off exactly, so that their zeros are zeros.
double sine_of_turns(double turns, int quarters_ahead) {
  int quarters = 0;
  const double angle = 2 * std::numbers::pi * std::remquo(turns, 0.25, &quarters);
  const int quadrant = (quarters + quarters_ahead) & 3;
  const double value = quadrant % 2 == 0 ? std::sin(angle) : std::cos(angle);
  return quadrant >= 2 ? 0 - value : value;
}

// 53 bits of 2/π, for the reduction of a large angle. Those before them would only add whole turns.
double two_over_pi_segment(double angle, U32 segment) {
  static constexpr std::array<U64, 19> fraction = {
      0xA2F9836E4E441529, 0xFC2757D1F534DDC0, 0xDB6295993C439041, 0xFE5163ABDEBBC561, 0xB7246E3A424DD2E0,
      0x06492EEA09D1921C, 0xFE1DEB1CB129A73E, 0xE88235F52EBB4484, 0xE99C7026B45F7E41, 0x3991D639835339F4,
      0x9C845F8BBDF9283B, 0x1FF897FFDE05980F, 0xEF2F118B5A0A6D1F, 0x6D367ECF27CB09B7, 0x4F463F669E5FEA2D,
      0x7527BAC7EBE5F17B, 0x3D0739F78A5292EA, 0x6BFB5FB11F8D5D08, 0x56033046FC7B0000};
  const int exponent = static_cast<int>(bits_of(angle) >> 52) & 2047;
  const int first = 53 * static_cast<int>(segment & 31) + std::max(exponent - 1077, 0);
  U64 bits = 0;
  for (int at = first; at < first + 53; ++at)
    bits = bits << 1 | (at / 64 < std::ssize(fraction) ? (fraction[at / 64] >> (63 - at % 64)) & 1 : 0);
  return std::ldexp(static_cast<double>(bits), -53 - first + (exponent >= 1968 ? 128 : 0));
}

// Gives a quotient its sign, and replaces it where an operand is special.
template <typename T>
T fix_quotient(T quotient, T denominator, T numerator) {
  const auto is_special = [](T value) { return value == 0 || !std::isfinite(value); };
  if (is_special(denominator) || is_special(numerator)) return numerator / denominator;
  using Limits = std::numeric_limits<T>;
  const bool underflows =
      std::ilogb(numerator) - std::ilogb(denominator) < Limits::min_exponent - Limits::digits - 2;
  const T magnitude = underflows ? 0 : std::isnan(quotient) ? Limits::infinity() : std::abs(quotient);
  return std::signbit(denominator) != std::signbit(numerator) ? -magnitude : magnitude;
}

template <typename T>
constexpr int division_scale = sizeof(T) == 4 ? 64 : 128;

// Scales one operand of a division so that Newton's steps meet no denormal. The flag says that the quotient
// must be scaled back.
template <typename T>
T scale_for_division(Lane& lane, T value, T denominator, T numerator) {
  using Limits = std::numeric_limits<T>;
  constexpr int scale = division_scale<T>;
  const auto exponent = [](T x) {
    return static_cast<int>((bits_of(x) & low_bits(8 * sizeof(T) - 1)) >> (Limits::digits - 1));
  };
  const auto only = [&](T operand, int power) {
    lane.flag = true;
    return value == operand ? std::ldexp(value, power) : value;
  };
  lane.flag = false;
  if (numerator == 0 || denominator == 0) return Limits::quiet_NaN();
  if (exponent(numerator) - exponent(denominator) >= (sizeof(T) == 4 ? 96 : 768))
    return only(denominator, scale);
  if (exponent(denominator) == 0) return std::ldexp(value, scale);
  const bool quotient_is_tiny = std::abs(numerator / denominator) < Limits::min();
  if (std::abs(1 / denominator) < Limits::min())
    return quotient_is_tiny ? only(denominator, -scale) : std::ldexp(value, -scale);
  if (quotient_is_tiny) return only(numerator, scale);
  return exponent(numerator) <= (sizeof(T) == 4 ? 23 : 53) ? std::ldexp(value, scale) : value;
}

// The last step of a division, which scales back before it rounds.
template <typename T>
T finish_division(const Lane& lane, T a, T b, T c) {
  const T sum = std::fma(a, b, c);
  if (!lane.flag) return sum;
  if (std::abs(c) >= 1) return std::ldexp(sum, division_scale<T>);
  // A nudge toward the exact sum keeps a denormal result from being rounded twice.
  const T error = std::fma(a, b, c - sum);
  const long double nudge = error == 0 ? 0 : std::copysign(std::ldexp(1.0L * sum, -60), 1.0L * error);
  return static_cast<T>(std::ldexp(sum + nudge, -division_scale<T>));
}

template <typename T>
void add_arithmetic(VectorTable& table, std::string_view type) {
  using N = Number<T>;
  constexpr bool is_half = std::is_same_v<T, Half>;
  constexpr unsigned keeps = is_half ? keeps_rest : 0;
  add_comparisons<T>(table, type);
  table.add("add", type, [](T a, T b) -> T { return a + b; });
  table.add("sub", type, [](T a, T b) -> T { return a - b; });
  table.add("subrev", type, [](T a, T b) -> T { return b - a; });
  table.add("mul", type, [](T a, T b) -> T { return a * b; });
  const auto fused = [](T a, T b, T c) -> T { return std::fma(N(a), N(b), N(c)); };
  table.add("fma", type, fused, keeps);
  table.add("fmac", type, fused, accumulates);
  for (const char* name : {"fmamk", "fmaak", "fma_legacy"}) table.add(name, type, fused);
  table.add("min", type, [](Lane& l, T a, T b) -> T { return lesser<N>(l, a, b); });
  table.add("max", type, [](Lane& l, T a, T b) -> T { return greater<N>(l, a, b); });
  table.add("trunc", type, [](T a) -> T { return std::trunc(quieted<N>(a)); });
  table.add("ceil", type, [](T a) -> T { return std::ceil(quieted<N>(a)); });
  table.add("floor", type, [](T a) -> T { return std::floor(quieted<N>(a)); });
  table.add("rndne", type, [](T a) -> T { return std::nearbyint(quieted<N>(a)); });
  table.add("fract", type, [](T a) -> T {
    return std::min<N>(a - std::floor(N(a)), 1 - (is_half ? 0x1p-11 : std::numeric_limits<N>::epsilon() / 2));
  });
  using Exponent = std::conditional_t<is_half, I16, I32>;
  table.add("ldexp", type,
            [](T a, Exponent b) -> T { return std::ldexp(N(a), is_half ? std::clamp<int>(b, -99, 99) : b); });
  table.add("frexp_mant", type, [](T a) -> T {
    int exponent = 0;
    return std::frexp(N(a), &exponent);
  });
  table.add(is_half ? "frexp_exp_i16" : "frexp_exp_i32", type,
            [](T a) -> Exponent { return a == 0 || !std::isfinite(N(a)) ? 0 : std::ilogb(N(a)) + 1; });
  const auto fix = [](T a, T b, T c) -> T { return fix_quotient<N>(a, b, c); };
  table.add("div_fixup", type, fix, keeps);
  table.add("div_fixup_legacy", type, fix);
  add_approximation<T>(table, "rcp", type, [](double a) { return 1 / a; });
  add_approximation<T>(table, "rsq", type, [](double a) { return 1 / std::sqrt(a); });
  add_approximation<T>(table, "sqrt", type, [](double a) { return std::sqrt(a); });
  if constexpr (!is_half) {
    table.add(
        "div_scale", type, [](Lane& l, T a, T b, T c) { return scale_for_division(l, a, b, c); },
        writes_flag);
    table.add(
        "div_fmas", type, [](Lane& l, T a, T b, T c) { return finish_division(l, a, b, c); }, reads_vcc);
  }
  if constexpr (!std::is_same_v<T, double>) {
    table.add(
        "min3", type, [](Lane& l, T a, T b, T c) -> T { return lesser<N>(l, lesser<N>(l, a, b), c); }, keeps);
    table.add(
        "max3", type, [](Lane& l, T a, T b, T c) -> T { return greater<N>(l, greater<N>(l, a, b), c); },
        keeps);
    table.add("med3", type, [](Lane& l, T a, T b, T c) -> T { return median<N>(l, a, b, c); }, keeps);
    table.add("minimum3", type, [](Lane& l, T a, T b, T c) -> T {
      return std::isunordered(N(a), N(b)) || std::isnan(N(c)) ? a + b + c
                                                              : lesser<N>(l, lesser<N>(l, a, b), c);
    });
    table.add("maximum3", type, [](Lane& l, T a, T b, T c) -> T {
      return std::isunordered(N(a), N(b)) || std::isnan(N(c)) ? a + b + c
                                                              : greater<N>(l, greater<N>(l, a, b), c);
    });
    add_approximation<T>(table, "exp", type, [](double a) { return std::exp2(a); });
    add_approximation<T>(table, "log", type, [](double a) { return std::log2(a); });
    add_approximation<T>(table, "sin", type, [](double a) { return sine_of_turns(a, 0); });
    add_approximation<T>(table, "cos", type, [](double a) { return sine_of_turns(a, 1); });
  }
}

// The order of rounding is not documented.
template <Scalar format>
void add_dot_products(VectorTable& table, std::string_view type) {
  const auto function = [](Pair<format> a, Pair<format> b, float c) {
    return static_cast<float>(1.0 * a[0] * b[0] + 1.0 * a[1] * b[1] + c);
  };
  table.add("dot2_f32", type, function, dot);
  table.add("dot2c_f32", type, function, dot | accumulates);
}

}  // namespace

void add_float_operations(VectorTable& table) {
  add_arithmetic<Half>(table, "_f16");
  add_arithmetic<float>(table, "_f32");
  add_arithmetic<double>(table, "_f64");
  add_dot_products<f16>(table, "_f16");
  add_dot_products<bf16>(table, "_bf16");
  // A class is that of the bits, whether or not the mode flushes them.
  table.add("cmp_class", "_f16", [](U16 a, U32 mask) { return is_in_class(a, 16, 10, mask); });
  table.add("cmp_class", "_f32", [](U32 a, U32 mask) { return is_in_class(a, 32, 23, mask); });
  table.add("cmp_class", "_f64", [](U64 a, U32 mask) { return is_in_class(a, 64, 52, mask); });
  add_approximation<float>(table, "rcp_iflag", "_f32", [](double a) { return 1 / a; });
  table.add("trig_preop", "_f64", [](double a, U32 b) { return two_over_pi_segment(a, b); });
  table.add("mul_legacy", "_f32", [](float a, float b) { return a == 0 || b == 0 ? 0 : a * b; });

  const auto unfused = [](Lane& lane, Half a, Half b, Half c) -> Half {
    return Half::decode(Half::encode(a * b, lane.mode)) + c;
  };
  table.add("mad", "_f16", unfused, keeps_rest);
  table.add("mac", "_f16", unfused, accumulates);
  for (const char* name : {"madmk", "madak", "mad_legacy"}) table.add(name, "_f16", unfused);

  // Only CDNA2 has these. They know no denormals, whatever the mode.
  const auto unfused_f32 = [](float a, float b, float c) {
    const auto flushed = [](float value) {
      return std::abs(value) < 0x1p-126F ? std::copysign(0.0F, value) : value;
    };
    return flushed(flushed(flushed(a) * flushed(b)) + flushed(c));
  };
  table.add("mac", "_f32", unfused_f32, accumulates);
  for (const char* name : {"mad", "madmk", "madak"}) table.add(name, "_f32", unfused_f32);

  table.add("fma_mix", "_f32", [](float a, float b, float c) { return std::fma(a, b, c); });
  const auto to_half = [](float a, float b, float c) -> Half { return std::fma(a, b, c); };
  for (const char* name : {"fma_mixlo", "fma_mixhi"}) table.add(name, "_f16", to_half, keeps_rest);
}

}  // namespace wavesmith::sim::emu
