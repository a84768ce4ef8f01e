// Without the vendors' device libraries LLVM cannot lower these functions, so they are expanded here, over
// the chips' approximate exp2, reciprocal and reciprocal square root. Each polynomial interpolates the
// function in its comment at Chebyshev nodes.
#include "wavesmith/builder/math.hpp"

#include <limits>
#include <numbers>

#include "builder/recorder.hpp"

namespace wavesmith {
namespace {

using detail::Call;
using ir::Opcode;

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();
constexpr float smallest_normal = 0x1p-126F;
constexpr float log2e_high = 0x1.715476p+0F;
constexpr float log2e_low = 0x1.4ae0cp-26F;

Value elementwise(Opcode opcode, std::initializer_list<std::reference_wrapper<const Operand>> operands) {
  const Call call(operands);
  const std::vector<Value> values = call.unify(operands);
  return call.value(opcode, values, values[0].type());
}

Value primitive(Opcode opcode, const Operand& x) { return elementwise(opcode, {x}); }

void require_one_type(const Call& call, std::string_view name, const std::vector<Value>& values) {
  for (const Value& value : values) {
    if (value.type() == values[0].type()) continue;
    call.fail("`{}` has operands of two types, {} and {}.\n  Convert one with `cast`.", name,
              values[0].type().to_string(), value.type().to_string());
  }
}

Value correctly_rounded(Opcode opcode,
                        std::initializer_list<std::reference_wrapper<const Operand>> operands) {
  const Call call(operands);
  const SourceScope scope = call.scope();
  std::vector<Value> values = call.unify(operands);
  const Scalar element = values[0].type().element;
  require_one_type(call, ir::info(opcode).name, values);
  if (element == f16 || element == bf16) {
    for (Value& value : values) value = cast(value, f32);
  }
  return cast(call.value(opcode, values, values[0].type()), element);
}

Value expand(std::string_view name, const Operand& x, const std::function<Value(const Value&)>& in_f32) {
  const Call call{x};
  const SourceScope scope = call.scope();
  const Value value = call.get(x);
  const Type type = value.type();
  if (!type.is_number() || (type.element != f16 && type.element != bf16 && type.element != f32)) {
    call.fail("`{}` takes f16, bf16 or f32, not {}.\n  Convert it with `cast`.", name, type.to_string());
  }
  return cast(in_f32(cast(value, f32)), type.element);
}

Value expand(std::string_view name, const Operand& a, const Operand& b,
             Value (*in_f32)(const Value&, const Value&)) {
  const Call call{a, b};
  const SourceScope scope = call.scope();
  const std::vector<Value> values = call.unify({a, b});
  require_one_type(call, name, values);
  return expand(name, values[0], [&](const Value& first) { return in_f32(first, cast(values[1], f32)); });
}

Value approximation(std::string_view name, Opcode opcode, const Operand& x) {
  return expand(name, x, [&](const Value& value) { return primitive(opcode, value); });
}

Value classify(std::string_view name, const Operand& x, Value (*test)(const Value&)) {
  const Call call{x};
  const SourceScope scope = call.scope();
  const Value value = call.get(x);
  const Type type = value.type();
  if (!type.is_number() || !is_float(type.element))
    call.fail("`{}` takes a float, not {}.", name, type.to_string());
  return test(is_fp8(type.element) ? cast(value, f32) : value);
}

Value as(Scalar element, const Value& value) {
  return bitcast(value, vector_of(element, value.type().length));
}

// The coefficients come lowest power first.
template <typename Number>
Value polynomial(const Value& x, std::initializer_list<Number> coefficients) {
  auto next = std::rbegin(coefficients);
  Value sum = fma(x, next[0], next[1]);
  for (next += 2; next != std::rend(coefficients); ++next) sum = fma(sum, x, *next);
  return sum;
}

Value with_sign_of(const Value& x, const Value& magnitude) {
  return as(f32, as(u32, magnitude) | (as(u32, x) & 0x80000000U));
}

Value exp2_f32(const Value& x) {
  // The chips flush subnormal results, so those are computed larger and scaled back.
  const Value tiny = x < -126.0F;
  return primitive(Opcode::approx_exp2, select(tiny, x + 32.0F, x)) * select(tiny, 0x1p-32F, 1.0F);
}

// A power of two may overflow or be subnormal where its root cannot, so large ones are applied as a square.
// Adding this to a number of at most 126 rounds it to a whole one, and leaves a biased exponent in the low
// bits.
constexpr float exponent_shifter = 0x1.8p23F + 127;

// 2^fraction · 4^n, where `shifted` is n + exponent_shifter.
Value scaled_exp2(const Value& fraction, const Value& shifted) {
  const Value root = as(f32, as(u32, shifted) << 23);
  return primitive(Opcode::approx_exp2, fraction) * root * root;
}

Value exp_f32(const Value& x) {
  // One rounding of x·log2(e) would cost up to 88 ulp, so its fraction is taken in two exact steps. That is
  // left unclamped, and so carries NaN and the infinities.
  const Value shifted = fma(min(max(x, -105.0F), 89.0F), log2e_high / 2, exponent_shifter);
  const Value minus_whole = fma(shifted, -2.0F, 2 * exponent_shifter);
  return scaled_exp2(fma(x, log2e_low, fma(x, log2e_high, minus_whole)), shifted);
}

// A positive x as 2^n · (1 + f), with 1 + f within [√½, √2). With s = f / (2 + f), log(1 + f) = 2 atanh(s).
// The chips' log2 has only an absolute bound near 1, so it is not used.
struct LogArgument {
  explicit LogArgument(const Value& x) {
    constexpr int sqrt_half_bits = 0x3f3504f3;
    const Value tiny = x < smallest_normal;
    const Value bits = as(i32, select(tiny, x * 0x1p24F, x));
    const Value exponent = (bits - sqrt_half_bits) >> 23;
    n = cast(exponent - select(tiny, 24, 0), f32);
    f = as(f32, bits - (exponent << 23)) - 1.0F;
    reciprocal = primitive(Opcode::approx_reciprocal, f + 2.0F);
    s = f * reciprocal;
  }

  // log(1 + f) = f - s · shortfall()
  [[nodiscard]] Value shortfall() const {
    return f - s * s * polynomial(s * s, {0.666666865F, 0.399887323F, 0.295821577F});  // 2 atanh(s)/s - 2
  }

  Value n;
  Value f;
  Value reciprocal;
  Value s;
};

Value with_special_logarithms(const Value& x, const Value& ordinary) {
  const Value special = select(x == 0.0F, -infinity, select(x < 0.0F, not_a_number, x));
  return select(x > 0.0F && x < infinity, ordinary, cast(special, ordinary.type().element));
}

Value log_f32(const Value& x) {
  const LogArgument a(x);
  return with_special_logarithms(
      x, fma(a.n, 0x1.62e43p-1F, fma(a.n, -0x1.05c61p-29F, fma(-a.s, a.shortfall(), a.f))));
}

Value log2_f32(const Value& x) {
  const LogArgument a(x);
  const Value small_terms = fma(a.s * a.shortfall(), -log2e_high, a.f * log2e_low);
  return with_special_logarithms(x, a.n + fma(a.f, log2e_high, small_terms));
}

// Good to 2^-39 of itself, since `pow` multiplies its error by up to 150.
Value log2_in_f64(const Value& x) {
  const LogArgument a(x);
  const Value f = cast(a.f, f64);
  const Value rough = cast(a.s, f64);
  const Value s = fma(fma(-rough, f + 2.0, f), cast(a.reciprocal, f64), rough);
  const Value series =
      polynomial(s * s, {1.0, 1.0 / 3, 1.0 / 5, 1.0 / 7, 1.0 / 9, 1.0 / 11, 1.0 / 13});  // Taylor's
  return with_special_logarithms(x, fma(s * series, 2 * std::numbers::log2e, cast(a.n, f64)));
}

Value pow_f32(const Value& x, const Value& y) {
  if (detail::Recorder::of(y)->constant_bits(y) == encode(f32, 2)) return x * x;
  const Value power = cast(y, f64) * log2_in_f64(abs(x));
  const Value shifted = fma(min(max(cast(power, f32), -152.0F), 130.0F), 0.5F, exponent_shifter);
  const Value fraction = cast(fma(cast(shifted - exponent_shifter, f64), -2.0, power), f32);
  const Value magnitude = select(y == 0.0F || abs(x) == 1.0F, 1.0F, scaled_exp2(fraction, shifted));
  const Value is_whole = floor(y) == y;
  const Value is_odd = is_whole && floor(y * 0.5F) != y * 0.5F;
  return select(x < 0.0F && x > -infinity && !is_whole, not_a_number,
                select(is_odd, with_sign_of(x, magnitude), magnitude));
}

Value rsqrt_f32(const Value& x) {
  const Value tiny = abs(x) < smallest_normal;
  return primitive(Opcode::approx_rsqrt, select(tiny, x * 0x1p24F, x)) * select(tiny, 0x1p12F, 1.0F);
}

Value tanh_f32(const Value& x) {
  const Value a = abs(x);
  const Value z = a * a;
  const Value series = polynomial(z, {-0.333333343F, 0.133333042F, -0.0539592579F, 0.0217689183F,
                                      -0.00834394526F, 0.00229274505F});    // (tanh(a)/a - 1) / z
  const Value growth = primitive(Opcode::approx_exp2, a * 0x1.715476p+1F);  // e^2a
  const Value far = fma(primitive(Opcode::approx_reciprocal, growth + 1.0F), -2.0F, 1.0F);
  return with_sign_of(x, select(a < 0.625F, fma(series * z, a, a), far));
}

Value erf_f32(const Value& x) {
  const Value a = abs(x);
  const Value series = polynomial(a * a, {0.128379166F, -0.37612626F, 0.112835944F, -0.0268542115F,
                                          0.00518908724F, -0.00080168643F, 7.87587487e-05F});  // erf(a)/a - 1
  const Value tail =
      polynomial(select(a > 4.0F, 4.0F, a) - 1.0F,
                 {-2.66841674F, -3.8072257F, -1.21634305F, -0.0599811152F, 0.0145392036F, -0.0029637299F,
                  0.000462008029F, -4.75524284e-05F, 2.36191022e-06F});  // log2(1 - erf(a))
  return with_sign_of(x, select(a < 1.0F, fma(series, a, a), 1.0F - primitive(Opcode::approx_exp2, tail)));
}

struct Angle {
  Value quarter_turns;  // i32; only its low two bits matter.
  Value remainder;      // Within about ±π/4.
};

// Cody and Waite's reduction, by π/2 in three parts.
Angle reduce_small(const Value& a) {
  const Value turns = round_even(a * 0.636619772F);
  const Value rest = fma(turns, 0x1.777a5cp-25F, fma(turns, -0x1.921fb6p+0F, a));
  return {cast(turns, i32), fma(turns, 0x1.ee59dap-50F, rest)};
}

// Payne and Hanek's reduction: the significand times the 96 bits of 2/π that matter at this exponent.
Angle reduce_large(const Builder& b, const Value& a) {
  constexpr std::array<std::uint64_t, 5> two_over_pi = {0, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0,
                                                        0xdb6295993c439041, 0xfe5163abdebbc561};
  const Value bits = cast(bitcast(a, u32), u64);
  const Value significand = (bits & 0x7fffff) | 0x800000;
  const Value first_bit = (bits >> 23) - 88;  // Earlier bits only add whole turns.
  const auto word = [&](int skip) {
    const auto at = [&](int index) { return b.constant(u64, two_over_pi.at(index + skip)); };
    return select(first_bit < 64, at(0), select(first_bit < 128, at(1), at(2)));
  };
  const auto window = [&](int skip) { return word(skip) << first_bit | word(skip + 1) >> 1 >> ~first_bit; };
  const Value turns = significand * window(0) + (significand * (window(1) >> 32) >> 32);  // 2.62 fixed point
  const Value nearest = (turns + (1ULL << 61)) >> 62;
  const Value rest = cast(bitcast(turns - (nearest << 62), i64), f64) * 0x1.921fb54442d18p-62;
  return {cast(nearest, i32), select(a < infinity, cast(rest, f32), not_a_number)};
}

// sin(|x| + extra_turns · π/2), of one element.
Value shifted_sine(const Builder& b, const Value& x, int extra_turns) {
  const Value a = abs(x);
  const Angle small = reduce_small(a);
  Var turns = b.var(small.quarter_turns);
  Var r = b.var(small.remainder);
  b.when(a > 32768.0F, [&] {
    const Angle large = reduce_large(b, a);
    turns = large.quarter_turns;
    r = large.remainder;
  });
  const Value z = r * r;
  const Value sine =
      fma(polynomial(z, {-0.166666672F, 0.00833333191F, -0.000198400361F, 2.7243409e-06F}) * z, r, r);
  const Value cosine = polynomial(z, {1.0F, -0.5F, 0.0416666493F, -0.0013887533F, 2.44566345e-05F});
  const Value quadrant = turns + extra_turns;
  const Value magnitude = select((quadrant & 1) == 0, sine, cosine);
  return select((quadrant & 2) == 0, magnitude, -magnitude);
}

Value shifted_sines(const Value& x, int extra_turns) {
  const Builder b = detail::Recorder::of(x)->builder();
  std::vector<Value> results(x.type().length);
  for (int i = 0; i < x.type().length; ++i) results[i] = shifted_sine(b, x[i], extra_turns);
  return concat(results);
}

}  // namespace

Value min(const Operand& a, const Operand& b) { return elementwise(Opcode::min, {a, b}); }
Value max(const Operand& a, const Operand& b) { return elementwise(Opcode::max, {a, b}); }
Value abs(const Operand& x) { return primitive(Opcode::abs, x); }
Value popcount(const Operand& x) { return primitive(Opcode::popcount, x); }
Value clz(const Operand& x) { return primitive(Opcode::clz, x); }
Value mul_hi(const Operand& a, const Operand& b) { return elementwise(Opcode::mul_hi, {a, b}); }
Value permute_bytes(const Operand& low, const Operand& high, const Operand& selector) {
  return elementwise(Opcode::permute_bytes, {low, high, selector});
}

Value isnan(const Operand& x) {
  // NOLINTNEXTLINE(misc-redundant-expression)
  return classify("isnan", x, [](const Value& value) { return value != value; });
}
Value isinf(const Operand& x) {
  return classify("isinf", x, [](const Value& value) { return abs(value) == infinity; });
}

Value ceil_div(const Operand& count, const Operand& size) {
  const Call call{count, size};
  const SourceScope scope = call.scope();
  const Value whole = count / size;
  const Value rest = count % size;
  // The division rounded toward zero, which is downward only where the rest has the divisor's sign.
  const bool divisor_has_no_sign = call.recorder().is_never_negative(call.get(size, whole.type()));
  const Value rounded_down =
      divisor_has_no_sign ? rest > 0 : select(call.get(size, whole.type()) < 0, rest < 0, rest > 0);
  return whole + cast(rounded_down, whole.type().element);
}

Value floor(const Operand& x) { return correctly_rounded(Opcode::floor, {x}); }
Value ceil(const Operand& x) { return correctly_rounded(Opcode::ceil, {x}); }
Value round_even(const Operand& x) { return correctly_rounded(Opcode::round_even, {x}); }
Value sqrt(const Operand& x) { return correctly_rounded(Opcode::sqrt, {x}); }
Value fma(const Operand& a, const Operand& b, const Operand& c) {
  return correctly_rounded(Opcode::fma, {a, b, c});
}

Value exp2(const Operand& x) { return expand("exp2", x, exp2_f32); }
Value exp(const Operand& x) { return expand("exp", x, exp_f32); }
Value log(const Operand& x) { return expand("log", x, log_f32); }
Value log2(const Operand& x) { return expand("log2", x, log2_f32); }
Value pow(const Operand& base, const Operand& exponent) { return expand("pow", base, exponent, pow_f32); }
Value rsqrt(const Operand& x) { return expand("rsqrt", x, rsqrt_f32); }
Value tanh(const Operand& x) { return expand("tanh", x, tanh_f32); }
Value erf(const Operand& x) { return expand("erf", x, erf_f32); }

Value fast_exp2(const Operand& x) { return approximation("fast_exp2", Opcode::approx_exp2, x); }
Value fast_log2(const Operand& x) { return approximation("fast_log2", Opcode::approx_log2, x); }
Value fast_sqrt(const Operand& x) { return approximation("fast_sqrt", Opcode::approx_sqrt, x); }
Value fast_rsqrt(const Operand& x) { return approximation("fast_rsqrt", Opcode::approx_rsqrt, x); }
Value fast_reciprocal(const Operand& x) {
  return approximation("fast_reciprocal", Opcode::approx_reciprocal, x);
}

Value fast_exp(const Operand& x) {
  return expand("fast_exp", x, [](const Value& value) { return fast_exp2(value * log2e_high); });
}

Value fast_log(const Operand& x) {
  return expand("fast_log", x,
                [](const Value& value) { return fast_log2(value) * std::numbers::ln2_v<float>; });
}

Value fast_divide(const Operand& a, const Operand& b) {
  return expand("fast_divide", a, b, [](const Value& x, const Value& y) { return x * fast_reciprocal(y); });
}

Value fast_sigmoid(const Operand& x) {
  return expand("fast_sigmoid", x, [](const Value& value) {
    return primitive(Opcode::approx_reciprocal, primitive(Opcode::approx_exp2, value * -log2e_high) + 1.0F);
  });
}

Value sin(const Operand& x) {
  return expand("sin", x, [](const Value& angle) {
    return as(f32, as(u32, shifted_sines(angle, 0)) ^ (as(u32, angle) & 0x80000000U));
  });
}

Value cos(const Operand& x) {
  return expand("cos", x, [](const Value& angle) { return shifted_sines(angle, 1); });
}

}  // namespace wavesmith
