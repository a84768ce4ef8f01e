#include "kernels/quantized_linear/codes.hpp"

#include <fmt/format.h>

#include "wavesmith/builder/assembly.hpp"
#include "wavesmith/builder/math.hpp"

namespace wavesmith::kernels {
namespace {

// The float whose last place is 1, so that a code in its low bits adds its own value.
std::uint32_t magic_pair(Scalar type) { return encode(type, type == f16 ? 1024 : 128) * 0x10001U; }

// ptxas would make two instructions of it, as one instruction holds only one constant.
Value masked_into(const Builder& b, const Value& word, std::uint32_t mask, std::uint32_t rest) {
  const auto meaning = [=] { return std::vector{(word & mask) | rest}; };
  if (!b.target().has(Feature::mma_sync)) return meaning()[0];
  return inline_assembly(b, {.text = fmt::format("lop3.b32 $0, $1, {}, {}, 0xEA;", mask, rest),
                             .results = {{u32}},
                             .inputs = {{word}},
                             .side_effects = false,
                             .convergent = false,
                             .meaning = meaning})[0];
}

Value eight_of(const std::vector<Value>& pairs, Scalar type) {
  return bitcast(concat(pairs), vector_of(type, 8));
}

// A word's eight 4-bit codes, each plus the magic number.
Value biased_codes(const Builder& b, const Value& word, Scalar to) {
  std::vector<Value> pairs(4);
  for (int i = 0; i < 4; ++i) pairs[i] = masked_into(b, word >> (4 * i), 0x000F000F, magic_pair(to));
  return eight_of(pairs, to);
}

Value integers_by_pairs(const Builder& b, int bits, const Value& words, const Value& zero_point, Scalar to) {
  const std::uint32_t magic = magic_pair(to);
  const auto bytes = [&](int pair) {
    return permute_bytes(words[pair / 2], magic, 0x5150 + 0x0202 * (pair % 2));
  };
  const Value biased =
      bits == 4 ? biased_codes(b, words, to) : eight_of({bytes(0), bytes(1), bytes(2), bytes(3)}, to);
  const Value offset = permute_bytes(zero_point, magic, 0x5050);
  return biased - eight_of({offset, offset, offset, offset}, to);
}

// The differences have at most 8 bits, so the upper half of each f32 is the bf16.
Value integers_by_f32(const PackedLayout& layout, const Value& words, const Value& zero_point) {
  constexpr std::uint32_t magic = 0x4B000000;
  const Value offset = bitcast(zero_point | magic, f32);
  const auto difference = [&](int element) {
    const int place = layout.place_of(element);
    const Value bytes = layout.bits() == 4 ? words >> (place % 2 * 4) & 0x0F0F0F0F : words[place / 4];
    const int byte = layout.bits() == 4 ? place / 2 : place % 4;
    return bitcast(bitcast(permute_bytes(bytes, magic, 0x7440 + byte), f32) - offset, u32);
  };
  std::vector<Value> pairs(4);
  for (int i = 0; i < 4; ++i) pairs[i] = permute_bytes(difference(2 * i), difference(2 * i + 1), 0x7632);
  return eight_of(pairs, bf16);
}

// The sign goes to the top, and the other three bits to where the exponent meets the mantissa. That is the
// value times a power of two, subnormals included. Multiplications do the shifts, since they have a pipe of
// their own.
Value e2m1_by_pairs(const Value& word, Scalar to) {
  std::vector<Value> pairs(4);
  for (int i = 0; i < 4; ++i) {
    const Value codes = word >> (i / 2 * 8);
    const int low = i % 2 * 4;
    const auto moved = [&](std::uint32_t mask, std::uint32_t factor) {
      return (codes & (mask * 0x10001U << low)) * (factor >> low);
    };
    pairs[i] = to == bf16 ? moved(0xF, 0x1040) & 0x81C081C0U : moved(0x7, 0x200) + moved(0x8, 0x1000);
  }
  return eight_of(pairs, to) * (to == bf16 ? 0x1p126 : 0x1p14);
}

}  // namespace

Value StepScales::load(const Builder& b, const PackedLayout& layout, const Value& entries) {
  const int bytes = layout.step_scale_bytes();
  if (bytes == 2) return cast(b.load(bitcast(entries, pointer_to(u16, entries.type().space))), u32);
  return b.load(bitcast(entries, pointer_to(u32, entries.type().space)), bytes / 4);
}

StepScales::StepScales(const Builder& b, const PackedLayout& layout, const Value& loaded)
    : b_(b), layout_(layout), words_(loaded) {}

Value StepScales::scale(int group) const {
  const int byte = group * layout_.entry_bytes();
  const Value word = words_[byte / 4];
  if (layout_.format.code == WeightCode::mxfp4) {
    // Exponent 0 is the subnormal 2^-127, and 255 is NaN.
    const Value exponent = word >> (8 * group) & 0xFF;
    const Value power = bitcast(max(exponent << 23, 0x00400000U), f32);
    return fma(power, 0.0F, power);
  }
  if (layout_.format.scale == f32) return bitcast(word, f32);
  return cast(bitcast(word, vector_of(layout_.format.scale, 2))[byte % 4 / 2], f32);
}

Value StepScales::zero_point(int group) const {
  if (!layout_.format.has_zero_points) return b_.constant(u32, 1 << (layout_.bits() - 1));
  return layout_.format.scale == f32 ? words_[2 * group + 1] : words_[group] >> 16;
}

Value StepScales::scaled(const Value& exact, int group) const {
  const Scalar type = exact.type().element;
  const int byte = group * layout_.entry_bytes();
  // f16 might hold the weights and not their scale.
  if (type == f16 && layout_.format.scale != f16) return cast(cast(exact, f32) * scale(group), f16);
  const Value pair =
      layout_.format.scale == type
          ? bitcast(permute_bytes(words_[byte / 4], 0, byte % 4 == 0 ? 0x1010 : 0x3232), vector_of(type, 2))
          : cast(concat({scale(group), scale(group)}), type);
  return exact * concat({pair, pair, pair, pair});
}

Value unpack_run(const Builder& b, const PackedLayout& layout, const Value& words, const Value& zero_point,
                 Scalar to) {
  if (layout.format.code == WeightCode::mxfp4)
    return layout.has_plain_nibbles ? unpack4(words, Format4::e2m1, to) : e2m1_by_pairs(words, to);
  // bf16 is too short for 8-bit codes beside the magic number, and chips with MFMA cannot subtract in it.
  if (to == bf16 && (layout.bits() == 8 || b.target().has(Feature::mfma)))
    return integers_by_f32(layout, words, zero_point);
  return integers_by_pairs(b, layout.bits(), words, zero_point, to);
}

}  // namespace wavesmith::kernels
