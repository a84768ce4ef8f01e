#include <cmath>

#include "fuzz/generator.hpp"
#include "support/bits.hpp"
#include "wavesmith/builder/math.hpp"

namespace wavesmith::test {
namespace {

Scalar unsigned_like(Scalar element) {
  return std::array{u8, u16, u32, u64}.at(std::countr_zero(static_cast<unsigned>(byte_size(element))));
}

}  // namespace

// Uniform bits would seldom meet an edge, be equal, or make a sum that rounds.
std::uint64_t Generator::telling_bits(Scalar element) {
  const int width = bit_width(element);
  const std::uint64_t noise = random_();
  const int kind = below(8);
  const std::int64_t nudge = below(3) - 1;
  if (kind == 0) return noise & low_bits(width);
  if (!is_float(element)) {
    const int bit = below(width);
    const std::array<std::uint64_t, 4> choices = {noise % 9 - 2, (1ULL << bit) + nudge, noise >> (63 - bit),
                                                  (1ULL << (width - 1)) + nudge};
    return choices.at(kind % 4) & low_bits(width);
  }
  const std::uint64_t sign = (noise & 1) << (width - 1);
  if (kind == 1) return sign | noise >> (64 - width / 2);  // Mostly subnormal.
  if (kind == 2) return sign | encode(element, one_of<double>({0, 0, 1, 0.5, 2, 4, INFINITY, NAN}));
  if (kind == 3) {
    const double limit = one_of<double>({127,    128,     240,      255.5,   448,     464,    32768,
                                         57344,  65504,   65520,    0x1p24,  0x1p31,  0x1p32, 0x1p63,
                                         0x1p64, 0x1p127, 0x1p-126, 0x1p-14, 0x1p-25, 0x1p-10});
    return (sign | (encode(element, limit) + nudge)) & low_bits(width);
  }
  if (kind == 4) {  // At or beside a tie of some narrower format.
    const double tie = 1 + std::ldexp(1 + 2 * below(2), -one_of({3, 4, 8, 11, 24}));
    return sign | (encode(element, tie) + nudge);
  }
  if (kind == 5) return sign | encode(element, below(20) / 2.0);
  return sign | encode(element, std::ldexp(static_cast<double>(noise >> 11), below(16) - 58));
}

// A kernel favours a few types, so that its operations build on each other.
Scalar Generator::any_scalar(const std::function<bool(Scalar)>& suits) {
  while (true) {
    Scalar element = one_of({i1, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64,
                             target_.native_e4m3, target_.native_e5m2});
    if (favourites_.size() < 3) favourites_.push_back(element);
    if (chance(70)) element = favourites_[below(static_cast<int>(favourites_.size()))];
    if (!suits || suits(element)) return element;
  }
}

Type Generator::any_type(const std::function<bool(Scalar)>& suits) {
  if (!items_.empty() && chance(50)) {
    const Type recent = items_.rbegin()[below(std::min(3, static_cast<int>(items_.size())))].value.type();
    if (!suits || suits(recent.element)) return recent;
  }
  const Scalar element = any_scalar(suits);
  return vector_of(element, chance(75) ? 1 : one_of({2, 2, 2, 2, 3, 4, 4, byte_size(element) <= 2 ? 8 : 2}));
}

Value Generator::take(Item& item) {
  item.used = true;
  drawn_ = std::max(drawn_, item.varies);
  return item.value;
}

Value Generator::operand(Type type) {
  const bool any_element = chance(20);
  for (auto item = items_.rbegin(); item != items_.rend(); ++item) {
    const Type held = item->value.type();
    if (item->varies > allowed_ || held.length != type.length || (held != type && !any_element)) continue;
    if (chance(item->used ? 35 : 80)) return cast(take(*item), type.element);
  }
  return input(type);
}

Value Generator::operand_or_constant(Type type) {
  if (chance(75)) return operand(type);
  const std::uint64_t bits = telling_bits(type.element);
  if (type.element == i1) return b_.constant(type, bits != 0);
  return bitcast(b_.constant(vector_of(unsigned_like(type.element), type.length), bits), type);
}

// An i32 from a thread's place, or from any integer so far.
Value Generator::index_below(int power_of_two) {
  Item* source =
      &items_[chance(75) ? 0 : below(3)];  // The first three are the thread, the wave and the block.
  if (Item& other = items_[below(static_cast<int>(items_.size()))];
      is_integer(other.value.type().element) && chance(40)) {
    source = &other;
  }
  if (source->varies > allowed_) source = &items_[allowed_ == Varies::by_wave ? 1 : 2];
  const Value value = take(*source);
  const Value scaled = cast(value.type().length == 1 ? value : value[0], i32) * one_of({1, 1, 1, 3, 37});
  return (scaled + below(power_of_two)) & (power_of_two - 1);
}

Value Generator::condition() {
  if (chance(40)) return comparison(1);
  if (chance(40)) return operand(i1);
  const Value index = index_below(one_of({2, 4, 128}));
  return index < one_of({1, 1, 2, 100});
}

// The type's own telling numbers, in the input.
Value Generator::table_of(Scalar element) {
  const int size = byte_size(element);
  const auto [table, is_new] = tables_.try_emplace(element, made_.input.size());
  if (is_new) {
    made_.input.resize(table->second + table_size * size);
    for (int i = 0; i < table_size; ++i)
      write_bits(&made_.input[table->second + i * size], size, telling_bits(element));
  }
  return bitcast(in_ + table->second, pointer_to(element));
}

Value Generator::input(Type type) {
  if (type.element == i1) return (input(vector_of(u8, type.length)) & 1) == 1;
  const Value table = table_of(type.element);
  const int stride = static_cast<int>(std::bit_ceil(static_cast<unsigned>(type.length)));
  const Value index = index_below(table_size / stride) * stride;
  const Value address = table + index;
  return chance(8) ? b_.load_if(index_below(4) != 0, address, type.length) : b_.load(address, type.length);
}

Value Generator::comparison(int length) {
  const Type type = vector_of(any_scalar([](Scalar element) { return !is_fp8(element); }), length);
  const Value x = operand(type);
  const Value y = operand_or_constant(type);
  if (type.element == i1) return one_of({x == y, x != y, x && y, x || y, !x, x ^ y});
  if (is_float(type.element) && chance(10)) return one_of({isnan(x), isinf(x)});
  return one_of({x == y, x != y, x<y, x <= y, x> y, x >= y, !(x < y)});
}

Value Generator::integer_arithmetic(Type type) {
  const Value x = operand(type);
  if (chance(15)) return one_of({-x, ~x, abs(x), popcount(x), clz(x)});
  const Value y = operand_or_constant(type);
  // Dividing 64 bits takes hundreds of instructions, and so most of a compilation's time.
  if (chance(bit_width(type.element) * type.length >= 64 ? 2 : 8)) {
    const Value undefined = is_signed_integer(type.element) ? y == 0 || y == -1 : y == 0;
    const Value divisor = select(undefined, b_.constant(type, 3), y);
    return one_of({x / divisor, x % divisor});
  }
  if (bit_width(type.element) == 32 && chance(10)) return permute_bytes(x, y, operand_or_constant(type));
  if (chance(25)) {  // Shapes that the chips have single instructions for.
    const Value z = operand_or_constant(type);
    const int count = below(bit_width(type.element));
    return one_of({x * y + z, x + y + z, (x << count) + y, (x << count) | y, (x & y) | z, (x & y) | (~x & z),
                   min(max(x, y), z), max(max(x, y), z), (x >> count) & 0x3F,
                   (x << count) | (y >> -b_.constant(type, count)), x ^ y ^ z, max(x, y) - min(x, y)});
  }
  return one_of(
      {x + y, x - y, x * y, x & y, x | y, x ^ y, x << y, x >> y, min(x, y), max(x, y), mul_hi(x, y)});
}

// The approximate functions are left out, as the chips' bits are not the simulator's.
Value Generator::float_arithmetic(Type type) {
  if (type.element != f64 && type.length % 2 == 0 && chance(10)) {
    const Value packed = operand(vector_of(u8, type.length / 2));
    return unpack4(packed, static_cast<Format4>(below(3)), type.element);
  }
  const Value x = operand(type);
  if (chance(25))
    return one_of({-x, abs(x), -abs(x), floor(x), ceil(x), round_even(x), sqrt(x), min(max(x, 0), 1)});
  const Value y = operand_or_constant(type);
  if (chance(25)) {
    const Value z = operand_or_constant(type);
    return one_of({fma(x, y, z), fma(-x, y, -z), x * y + z, min(max(x, y), z), max(max(x, y), z)});
  }
  return one_of({x + y, x - y, x * y, x / y, min(x, y), max(x, y), select(x < y, x, y)});
}

// Compilers fold logic of up to three inputs into one truth table, and terms that are shared make that hard.
// The optimiser simplifies most chains, so this sums several.
Value Generator::logic_chain() {
  const Scalar element = one_of({u32, u32, u32, i32, u16, u64, u64, u8, i1});
  const Type type = vector_of(element, one_of({1, 1, 1, 2}));
  Value all = operand(type);
  const Type narrow = vector_of(one_of({element, element, u32, u16, i8}), type.length);
  const std::vector<Value> inputs = {operand(type), input(type), cast(input(narrow), element),
                                     operand_or_constant(type)};
  const auto combine = [&](const Value& x, const Value& y) {
    const Value other = chance(15) ? (element == i1 ? !y : ~y) : y;
    return one_of({x & other, x | other, x ^ other});
  };
  for (int chains = 4 + below(8); chains > 0; --chains) {
    const int first = below(4);
    const auto any_input = [&] { return inputs[(first + below(3)) % 4]; };
    Value chain = combine(inputs[first], inputs[(first + 1) % 4]);
    for (int links = chance(75) ? 1 : 2 + below(6); links > 0; --links) {
      const Value left = combine(chain, inputs[(first + 2) % 4]);
      const Value right = chance(75) ? combine(chain, any_input()) : chain;
      chain = chance(50) ? combine(left, right) : combine(right, left);
    }
    all = element == i1 ? all ^ chain : all * 3 + chain;
  }
  return all;
}

Value Generator::rearrangement() {
  const Type type = any_type();
  const Value x = operand(type);
  if (type.element != i1 && chance(50)) {
    const Scalar to =
        any_scalar([&](Scalar element) { return element != i1 && type.bytes() % byte_size(element) == 0; });
    if (type.bytes() / byte_size(to) <= 8)
      return bitcast(without_nan_bits(x), vector_of(to, type.bytes() / byte_size(to)));
  }
  if (type.length > 1 && chance(60)) {
    const int first = below(type.length);
    return slice(x, first, 1 + below(type.length - first));
  }
  if (type.length > 3) return concat({slice(x, 1, type.length - 1), x[0]});
  const Value y = operand_or_constant(type.element);
  return chance(50) ? concat({x, y}) : concat({y, x});
}

// Nobody promises a NaN's sign or payload, so they must not reach an integer.
Value Generator::without_nan_bits(const Value& value) {
  const Type type = value.type();
  if (!is_float(type.element)) return value;
  const Value comparable = is_fp8(type.element) ? cast(value, f32) : value;
  const Type words = vector_of(unsigned_like(type.element), type.length);
  // NOLINTNEXTLINE(misc-redundant-expression)
  return select(comparable == comparable, bitcast(value, words), b_.constant(words, 0x55));
}

}  // namespace wavesmith::test
