// The vector unit's moves, bit operations and integer arithmetic.
#include "sim/emulator/bit_operations.hpp"
#include "sim/emulator/vector_table.hpp"

namespace wavesmith::sim::emu {
namespace {

template <typename T>
void add_integer_comparisons(VectorTable& table, std::string_view type) {
  table.add("cmp_f", type, [](T, T) { return false; });
  table.add("cmp_lt", type, [](T a, T b) { return a < b; });
  table.add("cmp_eq", type, [](T a, T b) { return a == b; });
  table.add("cmp_le", type, [](T a, T b) { return a <= b; });
  table.add("cmp_gt", type, [](T a, T b) { return a > b; });
  table.add("cmp_ne", type, [](T a, T b) { return a != b; });
  table.add("cmp_ge", type, [](T a, T b) { return a >= b; });
  table.add("cmp_t", type, [](T, T) { return true; });
}

template <typename T>
void add_integer_arithmetic(VectorTable& table, std::string_view type) {
  add_integer_comparisons<T>(table, type);
  // The 16-bit instructions that have only the long encoding keep the other half.
  constexpr unsigned keeps = sizeof(T) == 2 ? keeps_rest : 0;
  table.add("add", type, [](T a, T b) { return Exact<T>{I64{a} + b}; }, std::is_signed_v<T> ? keeps : 0);
  table.add("sub", type, [](T a, T b) { return Exact<T>{I64{a} - b}; }, std::is_signed_v<T> ? keeps : 0);
  table.add("subrev", type, [](T a, T b) { return Exact<T>{I64{b} - a}; });
  table.add("min", type, [](T a, T b) { return std::min(a, b); });
  table.add("max", type, [](T a, T b) { return std::max(a, b); });
  table.add("min3", type, [](T a, T b, T c) { return std::min({a, b, c}); }, keeps);
  table.add("max3", type, [](T a, T b, T c) { return std::max({a, b, c}); }, keeps);
  table.add("med3", type, [](T a, T b, T c) { return std::clamp(c, std::min(a, b), std::max(a, b)); }, keeps);
  if constexpr (sizeof(T) == 2) {
    const auto multiply_add = [](T a, T b, T c) { return Exact<T>{I64{a} * b + c}; };
    table.add("mad", type, multiply_add, keeps);
    table.add("mad_legacy", type, multiply_add);
  } else {
    table.add("mul_hi", type,
              [](T a, T b) { return static_cast<T>(static_cast<U64>(a) * static_cast<U64>(b) >> 32); });
  }
}

template <typename T>
I64 product24(T a, T b) {
  return I64{bit_field(a, 0, 24)} * bit_field(b, 0, 24);
}

template <typename T>
void add_products(VectorTable& table, char sign) {
  using Narrow = std::conditional_t<std::is_signed_v<T>, I16, U16>;
  const auto type = [&](int from) { return fmt::format("_{0}32_{0}{1}", sign, from); };
  table.add("mul", type(24), [](T a, T b) { return Exact<T>{product24(a, b)}; });
  table.add("mul_hi", type(24), [](T a, T b) { return static_cast<T>(product24(a, b) >> 32); });
  table.add("mad", type(24), [](T a, T b, T c) { return Exact<T>{product24(a, b) + c}; });
  table.add("mad", type(16), [](Narrow a, Narrow b, T c) { return Exact<T>{I64{a} * b + c}; });
  const auto add_dot = [&]<int bits>(std::integral_constant<int, bits>) {
    const auto function = [](T a, T b, T c) {
      I64 sum = c;
      for (U32 at = 0; at < 32; at += bits) sum += I64{bit_field(a, at, bits)} * bit_field(b, at, bits);
      return Exact<T>{sum};
    };
    table.add(fmt::format("dot{}", 32 / bits), type(bits), function, dot);
    table.add(fmt::format("dot{}c", 32 / bits), type(bits), function, dot | accumulates);
  };
  add_dot(std::integral_constant<int, 16>());
  add_dot(std::integral_constant<int, 8>());
  add_dot(std::integral_constant<int, 4>());
}

Exact<U32> with_carry(Lane& lane, I64 exact) {
  lane.flag = exact != static_cast<U32>(exact);
  return {exact};
}

void add_carries(VectorTable& table) {
  constexpr unsigned chained = writes_flag | reads_flag;
  table.add("add_co", "_u32", [](Lane& l, U32 a, U32 b) { return with_carry(l, I64{a} + b); }, writes_flag);
  table.add("sub_co", "_u32", [](Lane& l, U32 a, U32 b) { return with_carry(l, I64{a} - b); }, writes_flag);
  table.add(
      "subrev_co", "_u32", [](Lane& l, U32 a, U32 b) { return with_carry(l, I64{b} - a); }, writes_flag);
  table.add(
      "addc_co", "_u32", [](Lane& l, U32 a, U32 b) { return with_carry(l, I64{a} + b + l.flag); }, chained);
  table.add(
      "subb_co", "_u32", [](Lane& l, U32 a, U32 b) { return with_carry(l, I64{a} - b - l.flag); }, chained);
  table.add(
      "subbrev_co", "_u32", [](Lane& l, U32 a, U32 b) { return with_carry(l, I64{b} - a - l.flag); },
      chained);
  // The flag is bit 64 of the exact result.
  table.add(
      "mad_u64", "_u32",
      [](Lane& lane, U32 a, U32 b, U64 c) {
        lane.flag = __builtin_add_overflow(U64{a} * b, c, &c);
        return c;
      },
      writes_flag);
  table.add(
      "mad_i64", "_i32",
      [](Lane& lane, I32 a, I32 b, I64 c) {
        const bool overflows = __builtin_add_overflow(I64{a} * b, c, &c);
        lane.flag = overflows != (c < 0);
        return c;
      },
      writes_flag);
}

template <typename T>
T by_truth_table(const Lane& lane, T a, T b, T c) {
  U32 result = 0;
  for_each_lane(lane.truth_table, [&](int row) {
    result |= (has_bit(row, 2) ? a : ~a) & (has_bit(row, 1) ? b : ~b) & (has_bit(row, 0) ? c : ~c);
  });
  return static_cast<T>(result);
}

// A selector picks one of eight bytes, one of four signs, or a constant.
U32 permute_bytes(U32 high, U32 low, U32 selectors) {
  const U64 bytes = U64{high} << 32 | low;
  U32 result = 0;
  for (U32 at = 0; at < 32; at += 8) {
    const int selector = static_cast<int>(bit_field(selectors, at, 8));
    const bool is_ones =
        selector > 12 || (selector >= 8 && selector < 12 && has_bit(bytes, 16 * (selector - 8) + 15));
    result |= (selector < 8 ? bit_field(bytes, 8 * selector, 8) : is_ones ? 0xFF : 0) << at;
  }
  return result;
}

I64 sum_of_differences(U32 a, U32 b, U32 bits, bool skips_zeros = false) {
  I64 sum = 0;
  for (U32 at = 0; at < 32; at += bits) {
    const I64 reference = bit_field(b, at, bits);
    if (!skips_zeros || reference != 0) sum += std::abs(bit_field(a, at, bits) - reference);
  }
  return sum;
}

U16 saturated_bytes(I32 low, I32 high, I32 least, I32 most) {
  return (std::clamp(low, least, most) & 0xFF) | (std::clamp(high, least, most) & 0xFF) << 8;
}

void add_bitwise(VectorTable& table) {
  const auto move = [](U32 a) { return a; };
  for (const char* name : {"mov", "accvgpr_read", "accvgpr_write", "accvgpr_mov"})
    table.add(name, "_b32", move);
  table.add("mov", "_b64", [](U64 a) { return a; });
  table.add("cndmask", "_b32", [](Lane& lane, U32 a, U32 b) { return lane.flag ? b : a; }, reads_flag);
  table.add("not", "_b32", [](U32 a) { return ~a; });
  table.add("and", "_b32", [](U32 a, U32 b) { return a & b; });
  table.add("or", "_b32", [](U32 a, U32 b) { return a | b; });
  table.add("xor", "_b32", [](U32 a, U32 b) { return a ^ b; });
  table.add("xnor", "_b32", [](U32 a, U32 b) { return ~(a ^ b); });
  table.add("or3", "_b32", [](U32 a, U32 b, U32 c) { return a | b | c; });
  table.add("and_or", "_b32", [](U32 a, U32 b, U32 c) { return (a & b) | c; });
  table.add(
      "bitop3", "_b32", [](Lane& l, U32 a, U32 b, U32 c) { return by_truth_table(l, a, b, c); },
      has_truth_table);
  table.add(
      "bitop3", "_b16", [](Lane& l, U16 a, U16 b, U16 c) { return by_truth_table(l, a, b, c); },
      has_truth_table | keeps_rest);
  table.add("lshlrev", "_b16", [](U16 a, U16 b) -> U16 { return b << (a & 15); });
  table.add("lshrrev", "_b16", [](U16 a, U16 b) -> U16 { return b >> (a & 15); });
  table.add("ashrrev", "_i16", [](U16 a, I16 b) -> I16 { return b >> (a & 15); });
  table.add("lshlrev", "_b32", [](U32 a, U32 b) { return b << (a & 31); });
  table.add("lshrrev", "_b32", [](U32 a, U32 b) { return b >> (a & 31); });
  table.add("ashrrev", "_i32", [](U32 a, I32 b) { return b >> (a & 31); });
  table.add("lshlrev", "_b64", [](U32 a, U64 b) { return b << (a & 63); });
  table.add("lshrrev", "_b64", [](U32 a, U64 b) { return b >> (a & 63); });
  table.add("ashrrev", "_i64", [](U32 a, I64 b) { return b >> (a & 63); });
  table.add("lshl_or", "_b32", [](U32 a, U32 b, U32 c) { return a << (b & 31) | c; });
  table.add("bfe", "_u32", [](U32 a, U32 b, U32 c) { return bit_field(a, b, c & 31); });
  table.add("bfe", "_i32", [](I32 a, U32 b, U32 c) { return bit_field(a, b, c & 31); });
  table.add("bfi", "_b32", [](U32 a, U32 b, U32 c) { return (a & b) | (~a & c); });
  table.add("bfm", "_b32", [](U32 a, U32 b) { return ((1U << (a & 31)) - 1) << (b & 31); });
  table.add("bfrev", "_b32", [](U32 a) { return reversed(a); });
  table.add("alignbit", "_b32", [](U32 a, U32 b, U32 c) -> U32 { return (U64{a} << 32 | b) >> (c & 31); });
  table.add("alignbyte", "_b32",
            [](U32 a, U32 b, U32 c) -> U32 { return (U64{a} << 32 | b) >> (8 * (c & 3)); });
  table.add("perm", "_b32", [](U32 a, U32 b, U32 c) { return permute_bytes(a, b, c); });
  table.add("ffbh", "_u32", [](U32 a) { return highest_one_from_top(a); });
  table.add("ffbh", "_i32", [](I32 a) { return first_unlike_sign(a); });
  table.add("ffbl", "_b32", [](U32 a) { return lowest_one(a); });
  table.add("bcnt_u32", "_b32", [](U32 a, U32 b) -> U32 { return std::popcount(a) + b; });
  table.add("mbcnt_lo_u32", "_b32",
            [](Lane& l, U32 a, U32 b) -> U32 { return std::popcount(a & low_bits(l.index)) + b; });
  table.add("mbcnt_hi_u32", "_b32",
            [](Lane& l, U32 a, U32 b) -> U32 { return std::popcount(a & low_bits(l.index) >> 32) + b; });
  table.add("prng", "_b32", [](U32 a) { return a << 1 ^ (has_bit(a, 31) ? 197 : 0); });
}

}  // namespace

void add_integer_operations(VectorTable& table) {
  add_bitwise(table);
  add_carries(table);
  add_integer_arithmetic<U16>(table, "_u16");
  add_integer_arithmetic<I16>(table, "_i16");
  add_integer_arithmetic<U32>(table, "_u32");
  add_integer_arithmetic<I32>(table, "_i32");
  add_integer_comparisons<U64>(table, "_u64");
  add_integer_comparisons<I64>(table, "_i64");
  add_products<U32>(table, 'u');
  add_products<I32>(table, 'i');
  table.add("mul_lo", "_u16", [](U16 a, U16 b) -> U16 { return U32{a} * b; });
  table.add("mul_lo", "_u32", [](U32 a, U32 b) { return a * b; });
  table.add("add3", "_u32", [](U32 a, U32 b, U32 c) { return a + b + c; });
  table.add("xad", "_u32", [](U32 a, U32 b, U32 c) { return (a ^ b) + c; });
  table.add("add_lshl", "_u32", [](U32 a, U32 b, U32 c) { return (a + b) << (c & 31); });
  table.add("lshl_add", "_u32", [](U32 a, U32 b, U32 c) { return (a << (b & 31)) + c; });
  table.add("lshl_add", "_u64", [](U64 a, U32 b, U64 c) {
    if ((b & 7) > 4) fault("the chip shifts by at most 4 here, not by {}.", b & 7);
    return (a << (b & 7)) + c;
  });
  table.add("sad", "_u8", [](U32 a, U32 b, U32 c) { return Exact<U32>{sum_of_differences(a, b, 8) + c}; });
  table.add("sad_hi", "_u8",
            [](U32 a, U32 b, U32 c) { return Exact<U32>{(sum_of_differences(a, b, 8) << 16) + c}; });
  table.add("msad", "_u8",
            [](U32 a, U32 b, U32 c) { return Exact<U32>{sum_of_differences(a, b, 8, true) + c}; });
  table.add("sad", "_u16", [](U32 a, U32 b, U32 c) { return Exact<U32>{sum_of_differences(a, b, 16) + c}; });
  table.add("sad", "_u32", [](U32 a, U32 b, U32 c) { return Exact<U32>{sum_of_differences(a, b, 32) + c}; });
  table.add("lerp", "_u8", [](U32 a, U32 b, U32 c) {
    U32 result = 0;
    for (U32 at = 0; at < 32; at += 8)
      result |= (bit_field(a, at, 8) + bit_field(b, at, 8) + bit_field(c, at, 1)) / 2 << at;
    return result;
  });
  table.add("sat_pk_u8", "_i16", [](I32 a) { return saturated_bytes(bit_field(a, 0, 16), a >> 16, 0, 255); });
  table.add(
      "ashr_pk_i8", "_i32",
      [](I32 a, I32 b, U32 c) { return saturated_bytes(a >> (c & 31), b >> (c & 31), -128, 127); },
      keeps_rest);
  table.add(
      "ashr_pk_u8", "_i32",
      [](I32 a, I32 b, U32 c) { return saturated_bytes(a >> (c & 31), b >> (c & 31), 0, 255); }, keeps_rest);
}

}  // namespace wavesmith::sim::emu
