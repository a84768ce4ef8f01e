// Packing of MX's fp6 and fp4. Unpacking is in four_bits.cpp.
#include "wavesmith/builder/microscaling.hpp"

#include <cmath>

#include "builder/mx_scale.hpp"
#include "support/small_float.hpp"
#include "wavesmith/builder/assembly.hpp"
#include "wavesmith/builder/math.hpp"

namespace wavesmith {
namespace {

// Adding a float whose last place is the format's rounds the magnitude, and leaves the count of those places
// in the low bits of the sum.
Value small_float_codes(const Value& floats, const SmallFloat& format) {
  const Type words = vector_of(u32, floats.type().length);
  const int dropped = 23 - format.mantissa_bits;
  const auto least_normal = static_cast<std::uint32_t>(128 - format.bias) << 23;
  const Value size = min(abs(floats), format.decode(format.encode(HUGE_VAL)));
  const Value binade = max(bitcast(size, words) & 0x7F800000, least_normal);
  const Value places = bitcast(size + bitcast(binade + (dropped << 23), floats.type()), words) & 0xFF;
  const Value sign = bitcast(floats, words) >> 31 << (format.width() - 1);
  return (places + ((binade - least_normal) >> dropped)) | sign;
}

Value packed_by_arithmetic(const Builder& b, const Value& floats, const SmallFloat& format,
                           const Value& field) {
  const Value inverse = detail::mx_power((254 << 23) - field);
  const Value codes = small_float_codes(floats * inverse, format);
  std::vector<Value> words(floats.type().length * format.width() / 32, b.constant(u32, 0));
  for (int i = 0; i < floats.type().length; ++i) {
    const int word = i * format.width() / 32, bit = i * format.width() % 32;
    words[word] = words[word] | codes[i] << bit;
    if (bit + format.width() > 32) words[word + 1] = codes[i] >> (32 - bit);
  }
  return concat(words);
}

// Of 8 values for fp4, and of 32 for fp6. The s_nops are for results that a transcendental instruction, or
// one that fills part of a register, has only just written.
Value packed_by_instruction(const Builder& b, const Value& floats, const SmallFloat& format,
                            const Value& field) {
  Assembly block{.text = "s_nop 0\n",
                 .results = {{vector_of(u32, floats.type().length * format.width() / 32)}},
                 .inputs = {{field}},
                 .side_effects = false,
                 .convergent = false,
                 .meaning = [&] { return std::vector{packed_by_arithmetic(b, floats, format, field)}; }};
  if (format.width() == 4) {
    for (int byte = 0; byte < 4; ++byte) {
      block.text += fmt::format("v_cvt_scalef32_pk_fp4_f32 $0, ${}, ${}, $1 op_sel:[0,0,{},{}]\ns_nop 0\n",
                                2 + 2 * byte, 3 + 2 * byte, byte % 2, byte / 2);
      block.inputs.insert(block.inputs.end(), {{floats[2 * byte]}, {floats[2 * byte + 1]}});
    }
  } else {
    block.text +=
        fmt::format("v_cvt_scalef32_2xpk16_{}_f32 $0, $2, $3, $1", format.exponent_bits == 2 ? "fp6" : "bf6");
    for (const int parity : {0, 1}) {  // The instruction interleaves its two sources.
      std::vector<Value> source(16);
      for (int i = 0; i < 16; ++i) source[i] = floats[2 * i + parity];
      block.inputs.push_back({concat(source)});
    }
  }
  return inline_assembly(b, block)[0];
}

}  // namespace

Value pack_mx(const Operand& values, amd::MxFormat format, const Operand& scale) {
  using enum amd::MxFormat;
  const detail::Call call{values, scale};
  const SourceScope scope = call.scope();
  if (format != e2m1 && format != e2m3 && format != e3m2)
    call.fail("`pack_mx` makes e2m1, e2m3 or e3m2.\n  For fp8, multiply and `cast`.");
  const SmallFloat small = format == e2m1 ? fp4_e2m1 : format == e2m3 ? fp6_e2m3 : fp6_e3m2;
  const int step = format == e2m1 ? 8 : 32;
  const Value floats = call.get(values);
  const Type type = floats.type();
  if (!type.is_number() || type.element != f32 || type.length % step != 0)
    call.fail("`pack_mx` takes a multiple of {} f32 for this format, not {}.", step, type.to_string());
  const Value field = detail::mx_scale_field(call, scale);
  const Builder& b = call.builder();
  const auto pack = b.target().has(Feature::mx_products) ? packed_by_instruction : packed_by_arithmetic;
  std::vector<Value> words;
  for (int first = 0; first < type.length; first += step)
    words.push_back(pack(b, slice(floats, first, step), small, field));
  return bitcast(concat(words), vector_of(u8, type.length * small.width() / 8));
}

}  // namespace wavesmith
