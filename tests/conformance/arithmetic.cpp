// The elementwise operations, over every pair of edge values and then over random ones.
#include <bit>
#include <cmath>

#include "conformance/probe.hpp"

namespace wavesmith::test {
namespace {

using Wide = __int128;

constexpr std::array integers = {i8, i16, i32, i64, u8, u16, u32, u64};
constexpr std::array floats = {f16, bf16, f32, f64};

Bits all_ones(Scalar type) { return ~Bits{0} >> (64 - bit_width(type)); }
Bits top_bit(Scalar type) { return Bits{1} << (bit_width(type) - 1); }

Wide integer_of(Scalar type, Bits bits) {
  return is_signed_integer(type) && (bits & top_bit(type)) != 0 ? Wide{bits} - all_ones(type) - 1 : bits;
}

std::vector<Bits> edges(Scalar type) {
  const Bits top = top_bit(type);
  const Bits ones = all_ones(type);
  const Bits width = bit_width(type);
  if (!is_float(type))
    return {0, 1, 2, 3, 7, width - 1, width, width + 1, top - 1, top, top + 1, ones - 6, ones - 1, ones};
  const Bits infinity = encode(type, INFINITY);
  const Bits one = encode(type, 1);
  const Bits smallest_normal = infinity & -infinity;
  std::vector<Bits> list = {
      0, 1, smallest_normal - 1, smallest_normal, one - 1, one, encode(type, 2.5), infinity - 1, infinity};
  for (std::size_t i = 0, count = list.size(); i < count; ++i) list.push_back(list[i] | top);
  list.insert(list.end(), {ones, infinity + 1});  // A quiet NaN and a signalling one.
  return list;
}

// Few significant bits make ties, and the exponents reach past the range of every integer and of fp8.
Bits random_operand(Probe& p, Scalar type) {
  const Bits bits = p.random() & all_ones(type);
  if (p.random() % 3 == 0) return bits;
  if (!is_float(type)) return bits >> (p.random() % bit_width(type));
  const int digits = 1 + static_cast<int>(p.random() % 26);
  const int exponent =
      p.random() % 4 == 0 ? static_cast<int>(p.random() % 96) - 28 : static_cast<int>(p.random() % 20) - 10;
  const double magnitude = std::ldexp(static_cast<double>(p.random() >> (64 - digits)), exponent - digits);
  return encode(type, bits % 2 == 0 ? magnitude : -magnitude);
}

// A kernel's operand, and the host's copy of it.
struct Column {
  std::vector<Bits> bits;
  Value value;
};

Column load_column(Probe& p, Scalar type, std::vector<Bits> first) {
  while (std::ssize(first) < p.threads()) first.push_back(random_operand(p, type));
  return {first, p.load_bits(type, [&](int t, int) { return first[t]; })};
}

std::pair<Column, Column> load_pairs(Probe& p, Scalar type) {
  std::vector<Bits> left;
  std::vector<Bits> right;
  for (const Bits a : edges(type)) {
    for (const Bits b : edges(type)) {
      left.push_back(a);
      right.push_back(b);
    }
  }
  return {load_column(p, type, left), load_column(p, type, right)};
}

// These take an expression in the kernel's `a` and `b`, and one in the host's `x` and `y`.
#define CHECK(in_kernel, on_host)                                                                       \
  check(#in_kernel, in_kernel,                                                                          \
        []([[maybe_unused]] Number x, [[maybe_unused]] Number y, [[maybe_unused]] Scalar t) -> Number { \
          return on_host;                                                                               \
        })
#define CHECK_COMPARISONS() \
  CHECK(a == b, x == y);    \
  CHECK(a != b, x != y);    \
  CHECK(a < b, x < y);      \
  CHECK(a <= b, x <= y);    \
  CHECK(a > b, x > y);      \
  CHECK(a >= b, x >= y);    \
  CHECK(select(a < b, b, a), x < y ? y : x)

Wide safe_divisor(Wide x, Wide y, Scalar type) {
  return y == 0 || (y == -1 && x == -Wide{top_bit(type)}) ? 1 : y;
}

void integer_operations(Probe& p, Scalar type) {
  using Number = Wide;
  const std::pair<Column, Column> columns = load_pairs(p, type);
  const Value a = columns.first.value;
  const Value b = columns.second.value;
  const auto on_host = [&](Number (*rule)(Number, Number, Scalar)) -> BitsAt {
    return [&, rule](int t, int) {
      return static_cast<Bits>(
          rule(integer_of(type, columns.first.bits[t]), integer_of(type, columns.second.bits[t]), type));
    };
  };
  const auto check = [&](const char* text, const Value& value, Number (*rule)(Number, Number, Scalar)) {
    p.expect_bits(fmt::format("{} in {}", text, name_of(type)), value, on_host(rule));
  };
  const Value divisor = p.load_bits(type, on_host(safe_divisor));
  CHECK(a + b, x + y);
  CHECK(a - b, x - y);
  CHECK(a * b, static_cast<Bits>(x) * static_cast<Bits>(y));
  CHECK(a / divisor, x / safe_divisor(x, y, t));
  CHECK(a % divisor, x % safe_divisor(x, y, t));
  CHECK(a / 7, x / 7);
  CHECK(a % 8, x % 8);
  CHECK(min(a, b), x < y ? x : y);
  CHECK(max(a, b), x < y ? y : x);
  CHECK(a & b, x & y);
  CHECK(a | b, x | y);
  CHECK(a ^ b, x ^ y);
  CHECK(a << b, static_cast<Bits>(x) << static_cast<Bits>(y) % bit_width(t));
  CHECK(a >> b, x >> static_cast<Bits>(y) % bit_width(t));
  CHECK(a >> 67, x >> 3);
  CHECK(-a, -x);
  CHECK(~a, ~x);
  CHECK(abs(a), x < 0 ? -x : x);
  CHECK(abs(a) < 0, x == -Wide{top_bit(t)});
  CHECK(a + 1 > a, x != (is_signed_integer(t) ? top_bit(t) - 1 : all_ones(t)));
  CHECK(popcount(a), std::popcount(static_cast<Bits>(x) & all_ones(t)));
  CHECK(clz(a), std::countl_zero(static_cast<Bits>(x) & all_ones(t)) + bit_width(t) - 64);
  CHECK(mul_hi(a, b), static_cast<__uint128_t>(x) * y >> bit_width(t));
  CHECK_COMPARISONS();
}

void mixed_widths(Probe& p) {
  for (const auto& [narrow, wide] : {std::pair(i32, i64), {u32, i64}, {u8, u32}, {i8, i16}}) {
    const Column x = load_column(p, narrow, edges(narrow));
    const Column y = load_column(p, wide, {});
    const auto left = [&, type = narrow](int t) { return integer_of(type, x.bits[t]); };
    const auto right = [&, type = wide](int t) { return integer_of(type, y.bits[t]); };
    const std::string label = fmt::format(" of {} and {}", name_of(narrow), name_of(wide));
    p.expect_bits("product" + label, x.value * y.value, [&](int t, int) { return left(t) * right(t); });
    p.expect_bits("order" + label, y.value < concat({x.value, x.value}),
                  [&](int t, int) { return right(t) < left(t); });
    Var held = p.b.var(y.value);
    held = x.value;
    p.expect_bits("a variable" + label, held, [&](int t, int) { return left(t); });
  }
}

void byte_permutations(Probe& p) {
  const Column both = load_column(p, u64, p.random_bits(u64, p.threads()));
  const Column any = load_column(p, u32, p.random_bits(u32, p.threads()));
  const Value words = bitcast(both.value, vector_of(u32, 2));
  const auto check = [&](const Operand& selector, const std::function<Bits(int)>& digits) {
    p.expect_bits("permute_bytes", bitcast(permute_bytes(words[0], words[1], selector), vector_of(u8, 4)),
                  [&](int t, int e) { return both.bits[t] >> 8 * ((digits(t) >> 4 * e) % 8); });
  };
  check(any.value, [&](int t) { return any.bits[t]; });
  for (const Bits selector : {0x0123, 0x7531, 0xFC98}) check(selector, [&](int) { return selector; });
}

double nibble_value(Format4 format, Bits code) {
  constexpr std::array magnitudes = {0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  if (format == Format4::e2m1) return code < 8 ? magnitudes.at(code) : -magnitudes.at(code - 8);
  return static_cast<double>(code) - (format == Format4::int4 && code >= 8 ? 16 : 0);
}

Bits nearest_nibble(Format4 format, double x) {
  if (std::isnan(x)) return 0;
  const Bits first = format == Format4::e2m1 && std::signbit(x) ? 8 : 0;
  const auto distance = [&](Bits code) {
    return std::pair(std::abs(nibble_value(format, code) - std::clamp(x, -99.0, 99.0)), code % 2);
  };
  Bits best = first;
  for (Bits code = first; code < first + (format == Format4::e2m1 ? 8 : 16); ++code)
    best = distance(code) < distance(best) ? code : best;
  return best;
}

void four_bit_formats(Probe& p) {
  const std::vector<Bits> codes = p.random_bits(u64, p.threads());
  for (const Scalar type : {f16, bf16, f32}) {
    // Each tie, and its neighbours.
    std::vector<Bits> floats = edges(type);
    for (int i = 0; std::ssize(floats) < p.threads() * 10; ++i)
      floats.push_back((encode(type, (i / 3 % 141 - 70) / 4.0) + i % 3 - 1) & all_ones(type));
    const Value loaded = p.load_bits(vector_of(type, 10), [&](int t, int e) { return floats[10 * t + e]; });
    for (const Format4 format : {Format4::int4, Format4::uint4, Format4::e2m1}) {
      const std::string label =
          fmt::format("4-bit format {} and {}", static_cast<int>(format), name_of(type));
      const Value packed = p.load_bits(vector_of(u8, 5), [&](int t, int e) { return codes[t] >> 8 * e; });
      p.expect("unpack4 of " + label, unpack4(packed, format, type),
               [&](int t, int e) { return nibble_value(format, codes[t] >> 4 * e & 15); });
      p.expect_bits("pack4 of " + label, pack4(loaded, format), [&](int t, int e) {
        const auto code = [&](int half) {
          return nearest_nibble(format, decode(type, floats[10 * t + 2 * e + half]));
        };
        return code(0) | code(1) << 4;
      });
    }
  }
}

double lesser(double x, double y) {
  if (x == 0 && y == 0) return std::signbit(x) ? x : y;
  return std::isnan(x) || y < x ? y : x;
}

double rounded(Scalar type, double x) { return decode(type, encode(type, x)); }

double fused(Scalar type, double x, double y, double z) {
  return type == f64 ? std::fma(x, y, z)
                     : std::fma(static_cast<float>(x), static_cast<float>(y), static_cast<float>(z));
}

// A double has more than twice the digits of the other formats, so rounding its result again is harmless.
void float_operations(Probe& p, Scalar type) {
  using Number = double;
  const std::pair<Column, Column> columns = load_pairs(p, type);
  const Value a = columns.first.value;
  const Value b = columns.second.value;
  const auto check = [&](const char* text, const Value& value, Number (*rule)(Number, Number, Scalar)) {
    p.expect(fmt::format("{} in {}", text, name_of(type)), value, [&](int t, int) {
      return rule(decode(type, columns.first.bits[t]), decode(type, columns.second.bits[t]), type);
    });
  };
  CHECK(a + b, x + y);
  CHECK(a - b, x - y);
  CHECK(a * b, x * y);
  CHECK(a / b, x / y);
  CHECK(1 / b, 1 / y);
  CHECK(a + 0, x + 0.0);
  CHECK(a * a - b, rounded(t, x * x) - y);
  CHECK(fma(a, a, -b), fused(t, x, x, -y));
  CHECK(min(a, b), lesser(x, y));
  CHECK(max(a, b), -lesser(-x, -y));
  CHECK(-a, -x);
  CHECK(abs(a), std::abs(x));
  CHECK(sqrt(a), std::sqrt(x));
  CHECK(floor(a), std::floor(x));
  CHECK(ceil(a), std::ceil(x));
  CHECK(isnan(a), std::isnan(x));
  CHECK(isinf(a), std::isinf(x));
  CHECK(round_even(a), std::nearbyint(x));
  CHECK(select(a < 0, a, 0), x < 0 ? x : 0.0);  // Unlike a minimum, it never gives -0.
  CHECK(select(a > -0.0, a, -0.0), x > 0 ? x : -0.0);
  CHECK_COMPARISONS();
  if (bit_width(type) == 16) {
    p.expect(fmt::format("{} as the other 16-bit float is 0", name_of(type)),
             bitcast(b, type == f16 ? bf16 : f16) == 0,
             [&](int t, int) { return columns.second.bits[t] % 0x8000 == 0; });
  }
}

// The back ends do these two at a time.
void paired_floats(Probe& p, Scalar type) {
  using Number = double;
  const std::pair<Column, Column> columns = load_pairs(p, type);
  const auto paired = [&](const Column& column) {
    return p.load_bits(vector_of(type, 2), [&](int t, int e) { return column.bits[t ^ 37 * e]; });
  };
  const Value a = paired(columns.first);
  const Value b = paired(columns.second);
  const auto check = [&](const char* text, const Value& value, Number (*rule)(Number, Number, Scalar)) {
    p.expect(fmt::format("{} in pairs of {}", text, name_of(type)), value, [&](int t, int e) {
      return rule(decode(type, columns.first.bits[t ^ 37 * e]), decode(type, columns.second.bits[t ^ 37 * e]),
                  type);
    });
  };
  CHECK(a + b, x + y);
  CHECK(a * a - b, rounded(t, x * x) - y);
  CHECK(fma(a, a, -b), fused(t, x, x, -y));
  CHECK(-abs(a) * 3, -std::abs(x) * 3);
  CHECK(a * -0.0, x * -0.0);
  CHECK(min(a, b), lesser(x, y));
  CHECK(max(a, b), -lesser(-x, -y));
}

// A signalling NaN loses too, wherever it stands among three, for which AMD has one instruction.
void signalling_nans(Probe& p, Scalar type) {
  const auto loaded = [&](int place) {
    return p.load_bits(type, [&](int t, int) {
      return t % 3 == place ? encode(type, INFINITY) + 1 : encode(type, place + 1);
    });
  };
  const std::array x = {loaded(0), loaded(1), loaded(2)};
  for (const Scalar wide : {type, type == f64 ? f64 : f32}) {
    const std::array y = {cast(x[0], wide), cast(x[1], wide), cast(x[2], wide)};
    const std::string label = fmt::format("of three {} in {}", name_of(type), name_of(wide));
    p.expect("min " + label, min(min(y[0], y[1]), y[2]), [](int t, int) { return t % 3 == 0 ? 2 : 1; });
    p.expect("max " + label, max(max(y[2], y[1]), y[0]), [](int t, int) { return t % 3 == 2 ? 2 : 3; });
    if (byte_size(wide) < 4) continue;
    p.expect("max after floor " + label, max(floor(y[0]), y[1]),
             [](int t, int) { return t % 3 == 1 ? 1 : 2; });
  }
}

// ptxas 13.0 would not let the most negative integer wrap.
void negated_minimum(Probe& p) {
  for (const Scalar type : {i8, i16, i32, i64}) {
    const double least = -std::ldexp(1, bit_width(type) - 1);
    const auto x = [&] { return p.load(type, [&](int t, int) { return t % 2 == 0 ? least : -5; }); };
    const auto wrapped = [&](int t, int) { return t % 2 == 0 ? least : 5; };
    const auto is_least = [](int t, int) { return t % 2 == 0; };
    p.expect("-x, widened", cast(-x(), i64), wrapped);
    p.expect("abs(x), widened", cast(abs(x()), i64), wrapped);
    p.expect("-x < y", -x() < p.load(type, [](int, int) { return 0; }), is_least);
    p.expect("abs(x) < -3", abs(x()) < -3, is_least);
    p.expect("the sign of abs(x)", abs(x()) >> (bit_width(type) - 1), [](int t, int) { return t % 2 - 1; });
  }
}

// LLVM 22 would fuse these on AMD, and give +0.
void narrowed_products(Probe& p) {
  const auto x = [&] { return p.load(f32, [](int t, int) { return -t; }); };
  const auto zero = [&] { return p.load(f32, [](int, int) { return 0; }); };
  const auto negative_zero = [](int t, int) { return t == 0 ? 0 : 0x8000; };
  p.expect_bits("f16(x * 0)", bitcast(cast(x() * zero(), f16), u16), negative_zero);
  p.expect_bits("a pair of them", bitcast(cast(concat({x() * zero(), x() * zero()}), f16), vector_of(u16, 2)),
                negative_zero);
}

// Each result has operands of its own, as only then does LLVM make it one permutation or packing.
void joined_bytes(Probe& p) {
  const auto x = [](int t, int) { return (t % 2 == 0 ? -1 : 1) * (0x1234567 + t * 0x10101); };
  const auto top = [&](int t, int shift) { return x(t, 0) >> shift; };
  const auto word = [&] { return p.load(i32, x); };
  const auto high_half = [&] { return p.load(i32, [](int t, int) { return t; }) << 16; };
  const auto beside = [&](const char* label, const Value& low, const std::function<int(int)>& at) {
    p.expect(label, low | high_half(), [&](int t, int) { return at(t) | t << 16; });
  };
  beside("x >> 16", word() >> 16, [&](int t) { return top(t, 16); });
  beside("x >> 24", word() >> 24, [&](int t) { return top(t, 24); });
  beside("x >> 24 & 0xFFFF", word() >> 24 & 0xFFFF, [&](int t) { return top(t, 24) & 0xFFFF; });
  beside("x / 65536", word() / 65536, [&](int t) { return x(t, 0) / 65536; });
  beside("i64 >> 48", cast(p.load(i64, [&](int t, int) { return x(t, 0) * 0x1p32; }) >> 48, i32),
         [&](int t) { return top(t, 16); });
  for (const Type type : {vector_of(i16, 2), vector_of(i8, 4)}) {
    const int shift = 32 - bit_width(type.element);
    const Value parts = p.load(type, [&](int t, int) { return top(t, shift); });
    p.expect("the first part", parts[0], [&](int t, int) { return top(t, shift); });
    beside("the last part", cast(parts[type.length - 1], i32), [&](int t) { return top(t, shift); });
  }
  const auto half = [&] { return p.load(i16, [&](int t, int) { return top(t, 16); }); };
  p.expect("a pair of i16 >> 8", concat({half() >> 8, half() >> 8}), [&](int t, int) { return top(t, 24); });
  p.expect("a pair of i32 >> 24", cast(concat({word() >> 24, word() >> 24}), i16),
           [&](int t, int) { return top(t, 24); });
  for (const Scalar type : {f16, bf16}) {
    const Value zero = p.b.constant(type, -0.0);
    const auto one = [&] { return p.load(type, [](int, int) { return 1; }); };
    p.expect("-0 beside 1", concat({one(), zero, zero, one()}),
             [](int, int e) { return e % 3 == 0 ? 1 : -0.0; });
  }
}

void flag_operations(Probe& p) {
  using Number = bool;
  const Value a = p.load(i1, [](int t, int) { return t & 1; });
  const Value b = p.load(i1, [](int t, int) { return t & 2; });
  const auto check = [&](const char* text, const Value& value, Number (*rule)(Number, Number, Scalar)) {
    p.expect(text, value, [&](int t, int) { return rule((t & 1) != 0, (t & 2) != 0, i1); });
  };
  CHECK(a && b, x && y);
  CHECK(a || b, x || y);
  CHECK(a ^ b, x != y);
  CHECK(!a, !x);
  CHECK(~a, !x);
  CHECK(a == b, x == y);
  CHECK(a != b, x != y);
  CHECK(select(a, b, !b), x == y);
}

Bits converted(Scalar from, Scalar to, Bits bits) {
  if (from == to) return bits;
  if (!is_float(from)) {
    const Wide x = integer_of(from, bits);
    if (to == i1) return x != 0 ? 1 : 0;
    if (!is_float(to)) return static_cast<Bits>(x);
    return encode(to, to == f64 ? static_cast<double>(x) : static_cast<float>(x));
  }
  const double x = decode(from, bits);
  if (to == i1) return x != 0 ? 1 : 0;
  if (is_float(to)) return encode(to, is_fp8(to) ? static_cast<float>(x) : x);
  if (std::isnan(x)) return 0;
  const Wide lowest = is_signed_integer(to) ? -Wide{top_bit(to)} : 0;
  return static_cast<Bits>(
      std::clamp(static_cast<Wide>(std::clamp(x, -1e30, 1e30)), lowest, lowest + all_ones(to)));
}

std::vector<Bits> cast_inputs(Scalar type) {
  std::vector<Bits> list;
  if (bit_width(type) <= 8) {
    for (Bits bits = 0; bits <= all_ones(type); ++bits) list.push_back(bits);
    return list;
  }
  list = edges(type);
  // Either side of each format's limits and of its ties, where rounding twice would show.
  for (const double x :
       {0.5,           127.0,     128.0,   240.0,   248.0,         256.0,   257.0,   448.0,   464.0,
        2049.0,        32768.0,   57344.0, 61440.0, 65520.0,       65536.0, 0x1p-10, 0x1p-17, 0x1p-25,
        0x1.000001p24, 0x1.01p30, 0x1p31,  0x1p32,  0x1.000001p60, 0x1p63,  0x1p64}) {
    for (const int step : {-1, 0, 1}) {
      for (const double sign : {1, -1}) list.push_back((encode(type, sign * x) + step) & all_ones(type));
    }
  }
  return list;
}

void casts_from(Probe& p, const std::vector<Scalar>& sources) {
  std::vector<Scalar> all = {i1, p.b.target().native_e4m3, p.b.target().native_e5m2};
  all.insert(all.end(), integers.begin(), integers.end());
  all.insert(all.end(), floats.begin(), floats.end());
  for (const Scalar from : sources) {
    const Column column = load_column(p, from, cast_inputs(from));
    for (const Scalar to : all) {
      p.expect_bits(fmt::format("cast of {} to {}", name_of(from), name_of(to)), cast(column.value, to),
                    [&](int t, int) { return converted(from, to, column.bits[t]); });
    }
  }
}

// The back ends narrow floats in pairs, so an odd length leaves one over.
void vector_casts(Probe& p) {
  for (const Scalar narrow : {f16, bf16, p.b.target().native_e4m3, p.b.target().native_e5m2}) {
    for (const int length : {2, 3, 8}) {
      std::vector<Bits> bits = cast_inputs(f32);
      while (std::ssize(bits) < p.threads() * length) bits.push_back(random_operand(p, f32));
      const auto wide = [&](int t, int e) { return bits[t * length + e]; };
      const auto narrowed = [&](int t, int e) { return converted(f32, narrow, wide(t, e)); };
      const Type type = vector_of(narrow, length);
      p.expect_bits("cast to " + type.to_string(), cast(p.load_bits(vector_of(f32, length), wide), narrow),
                    narrowed);
      p.expect("cast from " + type.to_string(), cast(p.load_bits(type, narrowed), f32),
               [&](int t, int e) { return decode(narrow, narrowed(t, e)); });
      if (length != 3) continue;
      const Value any = p.load_bits(type, [](int t, int e) { return t + e; });
      p.expect("isnan + 2 isinf of " + type.to_string(), cast(isnan(any), u8) + 2 * cast(isinf(any), u8),
               [&](int t, int e) {
                 const double x = decode(narrow, (t + e) & all_ones(narrow));
                 return std::isnan(x) ? 1 : std::isinf(x) ? 2 : 0;
               });
    }
  }
}

void vectors_of(Probe& p, Type type) {
  const int n = type.length;
  const std::vector<double> numbers = p.small_integers(p.threads() * n);
  const auto x = [&](int t, int e) { return numbers[t * n + e] + 3; };
  const auto label = [&](const char* text) { return fmt::format("{} of {}", text, type.to_string()); };
  const Value v = p.load(type, x);
  p.expect(label("v * v + v[0]"), v * v + v[0], [&](int t, int e) { return x(t, e) * x(t, e) + x(t, 0); });
  p.expect(label("select by element"), select(v < 3, v, 9),
           [&](int t, int e) { return x(t, e) < 3 ? x(t, e) : 9; });
  p.expect(label("select by thread"), select(p.thread < 9, v, 1),
           [&](int t, int e) { return t < 9 ? x(t, e) : 1; });
  const Value rotated = concat({slice(v, 1, n - 1), v[0]});
  p.expect(label("rotation"), rotated, [&](int t, int e) { return x(t, (e + 1) % n); });
  const int size = byte_size(type.element);
  p.expect_bits(label("bytes"), bitcast(v, vector_of(u8, type.bytes())),
                [&](int t, int e) { return encode(type.element, x(t, e / size)) >> (8 * (e % size)); });
  p.expect(label("shuffle"), shuffle_xor(v, 5), [&](int t, int e) { return x(t ^ 5, e); });
  Var sum = p.b.var(v);
  p.b.for_range(0, p.thread % 4, [&](const Value&) { sum += rotated; });
  p.expect(label("loop"), sum, [&](int t, int e) { return x(t, e) + t % 4 * x(t, (e + 1) % n); });
}

void expansions(Probe& p) {
  const Column column = load_column(p, f32, edges(f32));
  const auto check = [&](const char* name, Value (*in_kernel)(const Operand&), double (*exact)(double),
                         int ulps) {
    p.expect(
        name, in_kernel(column.value), [&](int t, int) { return exact(decode(f32, column.bits[t])); }, ulps);
    const auto narrow = [&](int t, int e) { return rounded(bf16, decode(f32, column.bits[t ^ e])); };
    p.expect(
        fmt::format("{} of bf16x3", name), in_kernel(p.load(vector_of(bf16, 3), narrow)),
        [&](int t, int e) { return exact(narrow(t, e)); }, 1);
  };
  check("exp2", exp2, std::exp2, 3);
  check("exp", exp, std::exp, 3);
  check("log", log, std::log, 2);
  check("rsqrt", rsqrt, [](double x) { return 1 / std::sqrt(x); }, 3);
  check("tanh", tanh, std::tanh, 3);
  check("erf", erf, std::erf, 3);
  check("sin", sin, std::sin, 2);
  check("cos", cos, std::cos, 2);
  check("log2", log2, std::log2, 2);

  const Value whole = p.load(f32, [](int t, int) { return std::ldexp(1, t % 277 - 149); });
  p.expect("log2 of a power of two", log2(whole), [](int t, int) { return t % 277 - 149; });
  const auto ordinary = [](int t, int) { return 2 + t / 8.0; };
  const Value x = p.load(f32, ordinary);
  p.expect("fast_log2", fast_log2(x), [&](int t, int) { return std::log2(ordinary(t, 0)); }, 3);
  p.expect("fast_sqrt", fast_sqrt(x), [&](int t, int) { return std::sqrt(ordinary(t, 0)); }, 3);
  const std::pair<Column, Column> pairs = load_pairs(p, f32);
  p.expect(
      "pow", pow(pairs.first.value, pairs.second.value),
      [&](int t, int) {
        return std::pow(decode(f32, pairs.first.bits[t]), decode(f32, pairs.second.bits[t]));
      },
      4);
}

}  // namespace

std::vector<Recipe> arithmetic_recipes() {
  std::vector<Recipe> recipes = {
      {"signed_integers",
       [](Probe& p) {
         for (const Scalar type : {i8, i16, i32, i64}) integer_operations(p, type);
       }},
      {"unsigned_integers",
       [](Probe& p) {
         for (const Scalar type : {u8, u16, u32, u64}) integer_operations(p, type);
       }},
      {"floats",
       [](Probe& p) {
         for (const Scalar type : floats) float_operations(p, type);
       }},
      {"paired_floats",
       [](Probe& p) {
         for (const Scalar type : {f16, bf16, f32}) paired_floats(p, type);
       }},
      {"mixed_widths", mixed_widths},
      {"byte_permutations", byte_permutations},
      {"flags", flag_operations},
      {"casts_from_integers", [](Probe& p) { casts_from(p, {i1, i8, i16, i32, i64, u8, u16, u32, u64}); }},
      {"casts_from_floats",
       [](Probe& p) {
         casts_from(p, {f16, bf16, f32, f64, p.b.target().native_e4m3, p.b.target().native_e5m2});
       }},
      {"signalling_nans",
       [](Probe& p) {
         for (const Scalar type : {f16, bf16, f32, f64}) signalling_nans(p, type);
       }},
      {"joined_bytes", joined_bytes},
      {"negated_minimum", negated_minimum},
      {"narrowed_products", narrowed_products},
      {"vector_casts", vector_casts},
      {"vectors",
       [](Probe& p) {
         for (const Type type :
              {vector_of(u8, 3), vector_of(i8, 4), vector_of(u8, 13), vector_of(i16, 6), vector_of(f16, 2),
               vector_of(f16, 7), vector_of(bf16, 3), vector_of(bf16, 8), vector_of(f32, 3),
               vector_of(i32, 17), vector_of(f64, 3), vector_of(u64, 2)}) {
           vectors_of(p, type);
         }
       }},
      {"expansions", expansions},
  };
  for (Recipe& recipe : recipes) recipe.blocks = 4;
  recipes.push_back({"four_bit_formats", four_bit_formats, {.threads = 128}});
  return recipes;
}

}  // namespace wavesmith::test
