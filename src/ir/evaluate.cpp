#include "ir/evaluate.hpp"

#include <cmath>
#include <stdexcept>

#include "support/bits.hpp"
#include "support/small_float.hpp"

namespace wavesmith::ir {
namespace {

using Bits = std::uint64_t;

struct Arrays {
  std::array<const Bits*, 3> inputs;
  std::span<Bits> output;

  // Applies a function of one, two or three elements, which `read` and `write` convert.
  template <typename Read, typename Write, typename Apply>
  void map(Read read, Write write, Apply apply) const {
    using Element = decltype(read(Bits{}));
    const auto [a, b, c] = inputs;
    for (std::size_t i = 0; i < output.size(); ++i) {
      if constexpr (std::is_invocable_v<Apply, Element>) {
        output[i] = write(apply(read(a[i])));
      } else if constexpr (std::is_invocable_v<Apply, Element, Element>) {
        output[i] = write(apply(read(a[i]), read(b[i])));
      } else {
        output[i] = write(apply(read(a[i]), read(b[i]), read(c[i])));
      }
    }
  }
};

constexpr auto unchanged = [](Bits bits) { return bits; };

template <typename T, typename Read>
void compare(Opcode opcode, const Arrays& arrays, Read read) {
  switch (opcode) {
    case Opcode::equal: return arrays.map(read, unchanged, [](T a, T b) { return a == b; });
    case Opcode::not_equal: return arrays.map(read, unchanged, [](T a, T b) { return a != b; });
    case Opcode::less: return arrays.map(read, unchanged, [](T a, T b) { return a < b; });
    case Opcode::less_equal: return arrays.map(read, unchanged, [](T a, T b) { return a <= b; });
    default: throw std::logic_error("the verifier admitted an operation that its type lacks");
  }
}

Bits permuted_bytes(Bits low, Bits high, Bits selector) {
  const Bits bytes = high << 32 | low;
  Bits result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (8 * (selector >> (4 * i) & 7)) & 0xFF) << (8 * i);
  return result;
}

// T is int64_t or uint64_t. Whatever can overflow is done on the bits, and wraps.
template <typename T>
void evaluate_integer(Opcode opcode, Scalar type, const Arrays& arrays) {
  const int width = bit_width(type);
  const Bits mask = low_bits(width);
  const auto read = [width](Bits bits) {
    return static_cast<T>(std::is_signed_v<T> ? sign_extend(bits, width) : bits);
  };
  const auto write = [mask](Bits bits) { return bits & mask; };
  const auto on_bits = [&](auto apply) { arrays.map(unchanged, write, apply); };
  const auto on_values = [&](auto apply) { arrays.map(read, write, apply); };
  const auto defined = [&](Bits a, Bits b) { return integer_division_is_defined(type, a, b); };
  switch (opcode) {
    case Opcode::add: return on_bits([](Bits a, Bits b) { return a + b; });
    case Opcode::sub: return on_bits([](Bits a, Bits b) { return a - b; });
    case Opcode::mul: return on_bits([](Bits a, Bits b) { return a * b; });
    case Opcode::mul_hi:
      return on_values([&](T a, T b) { return static_cast<Bits>(static_cast<__uint128_t>(a) * b >> width); });
    case Opcode::div: return on_bits([&](Bits a, Bits b) { return defined(a, b) ? read(a) / read(b) : 0; });
    case Opcode::rem: return on_bits([&](Bits a, Bits b) { return defined(a, b) ? read(a) % read(b) : 0; });
    case Opcode::min: return on_values([](T a, T b) { return std::min(a, b); });
    case Opcode::max: return on_values([](T a, T b) { return std::max(a, b); });
    case Opcode::bit_and: return on_bits([](Bits a, Bits b) { return a & b; });
    case Opcode::bit_or: return on_bits([](Bits a, Bits b) { return a | b; });
    case Opcode::bit_xor: return on_bits([](Bits a, Bits b) { return a ^ b; });
    case Opcode::shl: return on_bits([&](Bits a, Bits b) { return a << (b & (width - 1)); });
    case Opcode::shr: return on_values([&](T a, T b) { return a >> (b & (width - 1)); });
    case Opcode::neg: return on_bits([](Bits a) { return -a; });
    case Opcode::abs: return on_bits([&](Bits a) { return read(a) > 0 ? a : std::is_signed_v<T> ? -a : a; });
    case Opcode::popcount: return on_bits([](Bits a) { return std::popcount(a); });
    case Opcode::clz: return on_bits([&](Bits a) { return std::countl_zero(a) - (64 - width); });
    case Opcode::permute_bytes: return on_bits(permuted_bytes);
    default: return compare<T>(opcode, arrays, read);
  }
}

// NaN loses to a number, and -0 is below +0.
template <typename T>
T float_min(T a, T b) {
  if (std::isnan(a) || std::isnan(b)) return std::isnan(a) ? b : a;
  return a < b || (a == b && std::signbit(a)) ? a : b;
}

template <typename T>
T flushed(T value) {
  return std::abs(value) < static_cast<T>(0x1p-126) ? std::copysign(T{0}, value) : value;
}

// 16-bit floats compute in double. It has more than twice their precision, so rounding twice is harmless.
template <typename T, typename Read, typename Write>
void evaluate_float(Opcode opcode, const Arrays& arrays, Read read, Write write) {
  const auto map = [&](auto apply) { arrays.map(read, write, apply); };
  const auto approximate = [&](auto exact) {
    map([&](T a) { return flushed(static_cast<T>(exact(static_cast<double>(flushed(a))))); });
  };
  switch (opcode) {
    case Opcode::add: return map([](T a, T b) { return a + b; });
    case Opcode::sub: return map([](T a, T b) { return a - b; });
    case Opcode::mul: return map([](T a, T b) { return a * b; });
    case Opcode::div: return map([](T a, T b) { return a / b; });
    case Opcode::min: return map([](T a, T b) { return float_min(a, b); });
    case Opcode::max: return map([](T a, T b) { return -float_min(-a, -b); });
    case Opcode::neg: return map([](T a) { return -a; });
    case Opcode::abs: return map([](T a) { return std::abs(a); });
    case Opcode::sqrt: return map([](T a) { return std::sqrt(a); });
    case Opcode::floor: return map([](T a) { return std::floor(a); });
    case Opcode::ceil: return map([](T a) { return std::ceil(a); });
    case Opcode::round_even: return map([](T a) { return std::nearbyint(a); });
    case Opcode::fma: return map([](T a, T b, T c) { return std::fma(a, b, c); });
    case Opcode::approx_exp2: return approximate([](double a) { return std::exp2(a); });
    case Opcode::approx_log2: return approximate([](double a) { return std::log2(a); });
    case Opcode::approx_sqrt: return approximate([](double a) { return std::sqrt(a); });
    case Opcode::approx_reciprocal: return approximate([](double a) { return 1 / a; });
    case Opcode::approx_rsqrt: return approximate([](double a) { return 1 / std::sqrt(a); });
    default: return compare<T>(opcode, arrays, read);
  }
}

void evaluate_cast(Scalar from, Scalar to, const Arrays& arrays) {
  const auto map = [&](auto apply) { arrays.map(unchanged, unchanged, apply); };
  if (from == bf16 && to == f32) return map([](Bits a) { return bits_of(decode_bf16(a & 0xFFFF)); });
  if (from == f32 && to == bf16)
    return map([](Bits a) { return std::isnan(as_float(a)) ? 0x7FFF : round_to_bf16(as_float(a)); });
  if (from == f16 && to == f32)
    return map([values = decode_table(f16)](Bits a) { return bits_of(values[a & 0xFFFF]); });
  if (is_float(from)) return map([&](Bits a) { return encode(to, decode(from, a)); });
  const auto convert = [&](auto read) {
    if (to == i1) return map([](Bits a) { return a != 0; });
    // Straight to f32: a 64-bit integer would round twice on its way through double.
    if (to == f32) return map([&](Bits a) { return bits_of(static_cast<float>(read(a))); });
    if (is_float(to)) return map([&](Bits a) { return encode(to, static_cast<double>(read(a))); });
    return map([&, mask = low_bits(bit_width(to))](Bits a) { return static_cast<Bits>(read(a)) & mask; });
  };
  if (!is_signed_integer(from)) return convert(unchanged);
  convert([width = bit_width(from)](Bits a) { return sign_extend(a, width); });
}

}  // namespace

bool integer_division_is_defined(Scalar type, Bits dividend, Bits divisor) {
  const int width = bit_width(type);
  return divisor != 0 &&
         !(is_signed_integer(type) && divisor == low_bits(width) && dividend == 1ULL << (width - 1));
}

void evaluate(Opcode opcode, Scalar operand, Scalar result, std::array<const Bits*, 3> inputs,
              std::span<Bits> output) {
  const Arrays arrays{inputs, output};
  if (opcode == Opcode::select) {
    arrays.map(unchanged, unchanged, [](Bits a, Bits b, Bits take_a) { return take_a != 0 ? a : b; });
  } else if (opcode == Opcode::cast) {
    evaluate_cast(operand, result, arrays);
  } else if (operand == f32) {
    evaluate_float<float>(
        opcode, arrays, [](Bits a) { return as_float(a); }, [](float a) { return bits_of(a); });
  } else if (is_float(operand)) {
    const float* values = operand == f64 ? nullptr : decode_table(operand);
    const Bits mask = low_bits(bit_width(operand));
    evaluate_float<double>(
        opcode, arrays,
        [&](Bits a) { return values == nullptr ? std::bit_cast<double>(a) : values[a & mask]; },
        [&](double a) { return encode(operand, a); });
  } else if (is_signed_integer(operand)) {
    evaluate_integer<std::int64_t>(opcode, operand, arrays);
  } else {
    evaluate_integer<Bits>(opcode, operand, arrays);
  }
}

}  // namespace wavesmith::ir
