// Conversions to and from 4-bit formats. Unpacking avoids the usual conversion instructions, as those are
// slow and take one element at a time.
#include "builder/mx_scale.hpp"
#include "support/bits.hpp"
#include "wavesmith/builder/assembly.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/microscaling.hpp"

namespace wavesmith {
namespace {

using detail::Call;

constexpr int unit_scale = 127;

void require_format(const Call& call, Format4 format) {
  if (format < Format4::int4 || format > Format4::e2m1) call.fail("a 4-bit format is int4, uint4 or e2m1.");
}

bool converts_with_nibbles(Scalar scalar) { return scalar == f16 || scalar == bf16 || scalar == f32; }

// Each of the next functions gives the eight numbers of one u32.

// A nibble in the low bits of a float whose last place is 1 adds its value to that float.
Value integers_as_f32(const Value& word, int zero_point) {
  std::vector<Value> bits(8);
  for (int i = 0; i < 8; ++i)
    bits[i] = permute_bytes(word >> (i % 2 * 4) & 0x0F0F0F0F, 0x4B000000, 0x7440 + i / 2);
  return bitcast(concat(bits), vector_of(f32, 8)) - (0x1p23 + zero_point);
}

Value integers_as_halves(const Value& word, int zero_point, Scalar to) {
  const int base = to == f16 ? 1024 : 128;
  std::vector<Value> pairs(4);
  for (int i = 0; i < 4; ++i)
    pairs[i] =
        (permute_bytes(word, word >> 4, 0x4400 + 0x1111 * i) & 0x000F000F) | encode(to, base) * 0x10001;
  return bitcast(concat(pairs), vector_of(to, 8)) - (base + zero_point);
}

// Of floats that bf16 holds exactly.
Value upper_halves(const Value& floats) {
  const Value bits = bitcast(floats, vector_of(u32, 8));
  std::vector<Value> pairs(4);
  for (int i = 0; i < 4; ++i) pairs[i] = permute_bytes(bits[2 * i], bits[2 * i + 1], 0x7632);
  return bitcast(concat(pairs), vector_of(bf16, 8));
}

// A permutation looks four magnitudes up at once, in a table of eight bytes.
Value e2m1_as_halves(const Value& word, Scalar to) {
  const auto look_up = [&](const Value& codes, int byte) {
    std::uint64_t table = 0;
    for (const double magnitude : {6.0, 4.0, 3.0, 2.0, 1.5, 1.0, 0.5, 0.0})
      table = table << 8 | (encode(to, magnitude) >> (8 * byte) & 0xFF);
    return permute_bytes(table & low_bits(32), table >> 32, codes);
  };
  std::vector<Value> pairs;
  for (const int half : {0, 1}) {
    const Value codes = word >> (16 * half);
    const Value signs = permute_bytes(word << 4, word, 0x5140 + 0x2222 * half) & 0x80808080U;
    const Value upper = look_up(codes, 1) | signs;
    for (const int selector : {0x5140, 0x7362})
      pairs.push_back(to == f16 ? permute_bytes(0, upper, selector)
                                : permute_bytes(look_up(codes, 0), upper, selector));
  }
  return bitcast(concat(pairs), vector_of(to, 8));
}

// `field` is an MX scale, as `mx_scale_field` gives it.
Value scaled_e2m1(const Builder& b, const Value& word, const Value& field, Scalar to) {
  const auto by_arithmetic = [&] {
    if (known_integer(field) == unit_scale << 23)
      return cast(e2m1_as_halves(word, to == f16 ? f16 : bf16), to);
    return cast(cast(e2m1_as_halves(word, bf16), f32) * detail::mx_power(field), to);
  };
  if (!b.target().has(Feature::mx_products)) return by_arithmetic();
  Assembly block{.text = "", .inputs = {{word}, {field}}, .side_effects = false, .convergent = false};
  for (int byte = 0; byte < 4; ++byte) {
    block.text += fmt::format("v_cvt_scalef32_pk_{}_fp4 ${}, $4, $5 op_sel:[{},{},0]\n", name_of(to), byte,
                              byte % 2, byte / 2);
    block.results.push_back({vector_of(to, 2)});
  }
  block.meaning = [&] {
    const Value all = by_arithmetic();
    return std::vector{slice(all, 0, 2), slice(all, 2, 2), slice(all, 4, 2), slice(all, 6, 2)};
  };
  return concat(inline_assembly(b, block));
}

Value unpack_integers(const Value& word, Format4 format, Scalar to, const Target& target) {
  const int zero_point = format == Format4::int4 ? 8 : 0;
  const Value biased = word ^ zero_point * 0x11111111U;
  if (to == f32) return integers_as_f32(biased, zero_point);
  if (to == bf16 && !target.has(Feature::bf16_arithmetic))
    return upper_halves(integers_as_f32(biased, zero_point));
  return integers_as_halves(biased, zero_point, to);
}

// For e2m1, the numbers are multiplied by the MX scale.
Value unpack_words(const Call& call, const Value& value, Format4 format, Scalar to, const Operand& scale) {
  const Type type = value.type();
  if (!type.is_number() || !is_integer(type.element))
    call.fail("`unpack4` takes integers, not {}.\n  Convert with `bitcast`.", type.to_string());
  if (!converts_with_nibbles(to)) call.fail("`unpack4` gives f16, bf16 or f32, not {}.", name_of(to));
  const Builder& b = call.builder();
  const int word_count = (type.bytes() + 3) / 4;
  Value padded = value;
  if (const int missing = (4 * word_count - type.bytes()) / byte_size(type.element); missing > 0)
    padded = concat({value, b.constant(vector_of(type.element, missing), 0)});
  const Value words = bitcast(padded, vector_of(u32, word_count));
  std::vector<Value> parts(word_count);
  for (int i = 0; i < word_count; ++i) {
    parts[i] = format == Format4::e2m1 ? scaled_e2m1(b, words[i], detail::mx_scale_field(call, scale), to)
                                       : unpack_integers(words[i], format, to, b.target());
  }
  return slice(concat(parts), 0, 2 * type.bytes());
}

}  // namespace

Value unpack4(const Operand& packed, Format4 format, Scalar to) {
  const Call call{packed};
  const SourceScope scope = call.scope();
  require_format(call, format);
  return unpack_words(call, call.get(packed), format, to, unit_scale);
}

Value unpack_mxfp4(const Operand& packed, const Operand& scale, Scalar to) {
  const Call call{packed, scale};
  const SourceScope scope = call.scope();
  return unpack_words(call, call.get(packed), Format4::e2m1, to, scale);
}

Value pack4(const Operand& values, Format4 format) {
  const Call call{values};
  const SourceScope scope = call.scope();
  const Value value = call.get(values);
  const Type type = value.type();
  require_format(call, format);
  if (!type.is_number() || !converts_with_nibbles(type.element) || type.length % 2 != 0)
    call.fail("`pack4` takes an even number of f16, bf16 or f32, not {}.", type.to_string());
  const Value floats = cast(value, f32);
  if (format == Format4::e2m1) {
    Value numbers = select(isnan(floats), 0.0F, floats);
    if (type.length % 8 != 0)
      numbers = concat({numbers, call.builder().constant(vector_of(f32, 8 - type.length % 8), 0)});
    return slice(pack_mx(numbers, amd::MxFormat::e2m1, unit_scale), 0, type.length / 2);
  }
  const int lowest = format == Format4::int4 ? -8 : 0;
  const Value nibbles = min(max(cast(round_even(floats), i32), lowest), lowest + 15) & 15;
  std::vector<Value> words((type.length + 7) / 8, call.builder().constant(i32, 0));
  for (int i = 0; i < type.length; ++i) words[i / 8] = words[i / 8] | nibbles[i] << (i % 8 * 4);
  return slice(bitcast(concat(words), vector_of(u8, 4 * static_cast<int>(words.size()))), 0, type.length / 2);
}

}  // namespace wavesmith
