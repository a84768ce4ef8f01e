// Conversions between number formats.
#include "sim/emulator/bit_operations.hpp"
#include "sim/emulator/vector_table.hpp"
#include "support/small_float.hpp"

namespace wavesmith::sim::emu {
namespace {

// Toward zero, saturating; NaN becomes 0.
template <typename T>
T to_integer(double value) {
  using Limits = std::numeric_limits<T>;
  return std::isnan(value) ? 0 : static_cast<T>(std::clamp<double>(value, Limits::min(), Limits::max()));
}

template <typename T>
U32 normalized(double value) {
  const double lowest = std::is_signed_v<T> ? -1 : 0;
  return static_cast<U16>(
      to_integer<T>(std::nearbyint(std::clamp(value, lowest, 1.0) * std::numeric_limits<T>::max())));
}

U32 half_toward_zero(float value) {
  const U16 nearest = Half::encode(value, {});
  return std::abs(Half::decode(nearest)) > std::abs(value) ? nearest - 1 : nearest;
}

U32 to_16_bits(Scalar format, double value, Mode mode) {
  if (format == f16) return Half::encode(value, mode);
  return std::isnan(value) ? 0x7FC0 : SmallFloat::of(bf16).encode(value);
}

U32 to_bf16(float value) { return std::isnan(value) ? 0x7FC0 : round_to_bf16(value); }

enum class Tiny : U8 { fp8, bf8, fp4 };

// The same mnemonics mean the FNUZ formats on gfx942.
SmallFloat format_of(Tiny tiny, Chip chip) {
  if (tiny == Tiny::fp4) return fp4_e2m1;
  if (chip == Chip::gfx942) return SmallFloat::of(tiny == Tiny::fp8 ? e4m3fnuz : e5m2fnuz);
  return SmallFloat::of(tiny == Tiny::fp8 ? e4m3 : e5m2);
}

// An overflow gives infinity or NaN where the format has one, unless the mode saturates it.
U32 narrow(const SmallFloat& format, double value, Mode mode) {
  const U64 code = format.encode(value);
  if (format.specials == SmallFloat::Specials::none || std::isnan(value)) return code;
  if (mode.saturates_narrow_floats() && std::isfinite(value)) return code;
  // Half of a value is rounded as the value is, and in range where the value only just is not.
  const bool overflows =
      std::abs(format.decode(format.encode(value / 2))) > format.decode(format.encode(HUGE_VAL)) / 2;
  if (!overflows) return code;
  return format.specials == SmallFloat::Specials::fnuz ? 0x80 : code + 1;
}

// Only the exponent of a scale counts.
double power_of(U32 scale) {
  const int exponent = static_cast<int>(bit_field(scale, 23, 8));
  return exponent == 255 ? NAN : power_of_two(exponent - 127);
}

constexpr U32 unscaled = 127 << 23;

template <Tiny tiny>
struct TinyCodes {
  static constexpr int bits = tiny == Tiny::fp4 ? 4 : 8;
  using Two = std::conditional_t<tiny == Tiny::fp4, U8, U16>;

  static double widen(const Lane& lane, U32 codes, int index, U32 scale) {
    return format_of(tiny, lane.chip).decode(bit_field(codes, bits * index, bits)) * power_of(scale);
  }
  static U64 to_floats(const Lane& lane, Two codes, U32 scale) {
    return bits_of(static_cast<float>(widen(lane, codes, 0, scale))) |
           bits_of(static_cast<float>(widen(lane, codes, 1, scale))) << 32;
  }
  static Two pack(const Lane& lane, double low, double high, U32 scale) {
    const SmallFloat format = format_of(tiny, lane.chip);
    return narrow(format, low / power_of(scale), lane.mode) |
           narrow(format, high / power_of(scale), lane.mode) << bits;
  }
};

template <Tiny tiny, Scalar wide>
void add_scaled_pairs(VectorTable& table, std::string_view name) {
  using Codes = TinyCodes<tiny>;
  table.add(
      "cvt_scalef32_pk_", fmt::format("{}_{}", name, name_of(wide)),
      [](Lane& lane, Pair<wide> a, U32 scale) { return Codes::pack(lane, a[0], a[1], scale); }, keeps_rest);
  table.add("cvt_scalef32_pk_", fmt::format("{}_{}", name_of(wide), name),
            [](Lane& lane, typename Codes::Two a, U32 scale) {
              return to_16_bits(wide, Codes::widen(lane, a, 0, scale), lane.mode) |
                     to_16_bits(wide, Codes::widen(lane, a, 1, scale), lane.mode) << 16;
            });
}

template <Tiny tiny>
void add_tiny(VectorTable& table, const std::string& name) {
  using Codes = TinyCodes<tiny>;
  using Two = typename Codes::Two;
  add_scaled_pairs<tiny, f16>(table, name);
  add_scaled_pairs<tiny, bf16>(table, name);
  table.add("cvt_scalef32_pk_f32_", name,
            [](Lane& l, Two a, U32 scale) { return Codes::to_floats(l, a, scale); });
  table.add(
      "cvt_scalef32_pk_", name + "_f32",
      [](Lane& l, float a, float b, U32 scale) { return Codes::pack(l, a, b, scale); }, keeps_rest);
  if constexpr (tiny != Tiny::fp4) {
    table.add("cvt_f32_", name, [](Lane& l, U8 a) -> float { return Codes::widen(l, a, 0, unscaled); });
    table.add("cvt_pk_f32_", name, [](Lane& l, Two a) { return Codes::to_floats(l, a, unscaled); });
    table.add(
        "cvt_pk_", name + "_f32", [](Lane& l, float a, float b) { return Codes::pack(l, a, b, unscaled); },
        keeps_rest);
    table.add("cvt_scalef32_f32_", name,
              [](Lane& l, U8 a, U32 scale) -> float { return Codes::widen(l, a, 0, scale); });
    table.add(
        "cvt_scalef32_f16_", name,
        [](Lane& l, U8 a, U32 scale) -> Half { return Codes::widen(l, a, 0, scale); }, keeps_rest);
  }
}

template <typename To, typename From>
void add_cast(VectorTable& table, std::string_view types) {
  table.add("cvt_", types, [](From a) -> To {
    if constexpr (std::is_integral_v<To>)
      return to_integer<To>(a);
    else
      return static_cast<To>(static_cast<double>(a));
  });
}

// One side of a conversion of 32 elements, which lie packed in a run of registers.
struct WideFormat {
  int bits;
  SmallFloat small;  // Unless it is f32.

  static std::optional<WideFormat> take(std::string_view& name) {
    if (take_prefix(name, "_f32")) return WideFormat{32, {}};
    if (take_prefix(name, "_f16")) return WideFormat{16, SmallFloat::of(f16)};
    if (take_prefix(name, "_bf16")) return WideFormat{16, SmallFloat::of(bf16)};
    if (take_prefix(name, "_fp6")) return WideFormat{6, fp6_e2m3};
    return take_prefix(name, "_bf6") ? std::optional(WideFormat{6, fp6_e3m2}) : std::nullopt;
  }
};

}  // namespace

void add_conversions(VectorTable& table) {
  add_cast<float, I32>(table, "f32_i32");
  add_cast<float, U32>(table, "f32_u32");
  add_cast<float, Half>(table, "f32_f16");
  add_cast<float, double>(table, "f32_f64");
  add_cast<double, I32>(table, "f64_i32");
  add_cast<double, U32>(table, "f64_u32");
  add_cast<double, float>(table, "f64_f32");
  add_cast<Half, I16>(table, "f16_i16");
  add_cast<Half, U16>(table, "f16_u16");
  add_cast<Half, float>(table, "f16_f32");
  add_cast<I32, float>(table, "i32_f32");
  add_cast<U32, float>(table, "u32_f32");
  add_cast<I32, double>(table, "i32_f64");
  add_cast<U32, double>(table, "u32_f64");
  add_cast<I16, Half>(table, "i16_f16");
  add_cast<U16, Half>(table, "u16_f16");
  table.add("cvt_f32", "_bf16", [](Pair<bf16> a) { return a[0]; });
  table.add("cvt_rpi_i32", "_f32", [](float a) { return to_integer<I32>(std::floor(a + 0.5)); });
  table.add("cvt_flr_i32", "_f32", [](float a) { return to_integer<I32>(std::floor(a)); });
  table.add("cvt_off_f32", "_i4", [](I32 a) { return static_cast<float>(bit_field(a, 0, 4)) / 16; });
  table.add("cvt_f32", "_ubyte0", [](U32 a) -> float { return bit_field(a, 0, 8); });
  table.add("cvt_f32", "_ubyte1", [](U32 a) -> float { return bit_field(a, 8, 8); });
  table.add("cvt_f32", "_ubyte2", [](U32 a) -> float { return bit_field(a, 16, 8); });
  table.add("cvt_f32", "_ubyte3", [](U32 a) -> float { return bit_field(a, 24, 8); });
  table.add("cvt_norm_i16", "_f16", [](Half a) -> U16 { return normalized<I16>(a); });
  table.add("cvt_norm_u16", "_f16", [](Half a) -> U16 { return normalized<U16>(a); });

  table.add("pack_b32", "_f16",
            [](Lane& l, Half, Half) -> U32 { return (l.sources[0] & 0xFFFF) | l.sources[1] << 16; });
  table.add("cvt_pkrtz_f16", "_f32",
            [](float a, float b) { return half_toward_zero(a) | half_toward_zero(b) << 16; });
  table.add("cvt_pk_f16", "_f32", [](Lane& l, float a, float b) {
    return to_16_bits(f16, a, l.mode) | to_16_bits(f16, b, l.mode) << 16;
  });
  table.add("cvt_pk_bf16", "_f32", [](float a, float b) { return to_bf16(a) | to_bf16(b) << 16; });
  table.add("cvt_pknorm_i16", "_f32",
            [](float a, float b) { return normalized<I16>(a) | normalized<I16>(b) << 16; });
  table.add("cvt_pknorm_u16", "_f32",
            [](float a, float b) { return normalized<U16>(a) | normalized<U16>(b) << 16; });
  table.add("cvt_pknorm_i16", "_f16",
            [](Half a, Half b) { return normalized<I16>(a) | normalized<I16>(b) << 16; });
  table.add("cvt_pknorm_u16", "_f16",
            [](Half a, Half b) { return normalized<U16>(a) | normalized<U16>(b) << 16; });
  table.add("cvt_pk_u16", "_u32",
            [](U32 a, U32 b) { return std::min(a, 0xFFFFU) | std::min(b, 0xFFFFU) << 16; });
  table.add("cvt_pk_i16", "_i32", [](I32 a, I32 b) -> U32 {
    return static_cast<U16>(to_integer<I16>(a)) | static_cast<U32>(to_integer<I16>(b)) << 16;
  });
  table.add("cvt_pk_u8", "_f32", [](float a, U32 byte, U32 rest) -> U32 {
    const U32 shift = 8 * (byte % 4);
    return (rest & ~(0xFFU << shift)) | U32{to_integer<U8>(std::nearbyint(a))} << shift;
  });
  add_tiny<Tiny::fp8>(table, "fp8");
  add_tiny<Tiny::bf8>(table, "bf8");
  add_tiny<Tiny::fp4>(table, "fp4");
}

// To and from the 6-bit formats. The "2xpk16" form interleaves two sources.
Execute decode_wide_conversion(Decoder& decoder) {
  std::string_view name = decoder.name;
  const bool interleaves = take_prefix(name, "v_cvt_scalef32_2xpk16");
  if (!interleaves && !take_prefix(name, "v_cvt_scalef32_pk32")) return nullptr;
  const std::optional<WideFormat> to = WideFormat::take(name);
  const std::optional<WideFormat> from = WideFormat::take(name);
  if (!to || !from) return nullptr;
  decoder.instruction.unit = Unit::vector;
  const Operand destination = decoder.vector_destination(to->bits);
  const Operand first = decoder.vector_source(interleaves ? 16 : from->bits);
  const Operand second = interleaves ? decoder.vector_source(16) : first;
  const Operand scale = decoder.source(1);
  return [=](EmulatedWave& wave) {
    for_each_lane(wave.active(), [&](int lane) {
      const double power = power_of(wave.read(scale, lane));
      std::array<U32, 33> in{};
      std::array<U32, 33> out{};
      for (int word = 0; word < from->bits; ++word)
        in[word] = (interleaves ? wave.vector(word % 2 == 0 ? first : second, word / 2)
                                : wave.vector(first, word))[lane];
      for (int element = 0; element < 32; ++element) {
        const int at = element * from->bits;
        const U64 code = bit_field(in[at / 32] | U64{in[at / 32 + 1]} << 32, at % 32, from->bits);
        double value = from->bits == 32 ? as_float(code) : from->small.decode(code);
        value = to->bits == 6 ? value / power : value * power;
        const int place = element * to->bits;
        const U64 bits = (to->bits == 32 ? bits_of(static_cast<float>(value)) : to->small.encode(value))
                         << (place % 32);
        out[place / 32] |= bits;
        out[place / 32 + 1] |= bits >> 32;
      }
      for (int word = 0; word < to->bits; ++word) wave.vector(destination, word)[lane] = out[word];
    });
  };
}

}  // namespace wavesmith::sim::emu
