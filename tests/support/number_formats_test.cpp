#include <bit>
#include <cmath>

#include "builder/refusal.hpp"
#include "support/small_float.hpp"

namespace wavesmith::test {
namespace {

struct Format {
  Scalar scalar;
  int mantissa_bits;
  int bias;
  std::uint64_t largest_code;
  double largest;
  int nan_codes;
};

constexpr std::array<Format, 6> formats = {{{f16, 10, 15, 0x7bff, 65504, 2046},
                                            {bf16, 7, 127, 0x7f7f, 0x1.fep127, 254},
                                            {e4m3, 3, 7, 0x7e, 448, 2},
                                            {e5m2, 2, 15, 0x7b, 57344, 6},
                                            {e4m3fnuz, 3, 8, 0x7f, 240, 1},
                                            {e5m2fnuz, 2, 16, 0x7f, 57344, 1}}};

std::uint64_t sign_of(const Format& format) { return 1ULL << (bit_width(format.scalar) - 1); }

TEST(NumberFormats, CodesClimbInStepsThatDoubleWithEachExponent) {
  for (const Format& format : formats) {
    SCOPED_TRACE(name_of(format.scalar));
    double value = 0;
    double step = std::ldexp(1.0, 1 - format.bias - format.mantissa_bits);
    for (std::uint64_t code = 1; code <= format.largest_code; ++code) {
      value += step;
      ASSERT_EQ(decode(format.scalar, code), value) << code;
      ASSERT_EQ(decode(format.scalar, code | sign_of(format)), -value) << code;
      ASSERT_EQ(encode(format.scalar, -value), code | sign_of(format));
      if (code % (1U << format.mantissa_bits) == 0 && code >> format.mantissa_bits > 1) step *= 2;
    }
    EXPECT_EQ(value, format.largest);
  }
}

TEST(NumberFormats, EveryTieGoesToTheEvenCode) {
  for (const Format& format : formats) {
    SCOPED_TRACE(name_of(format.scalar));
    for (std::uint64_t code = 0; code < format.largest_code; ++code) {
      const double tie = (decode(format.scalar, code) + decode(format.scalar, code + 1)) / 2;
      ASSERT_EQ(encode(format.scalar, std::nextafter(tie, 0)), code);
      ASSERT_EQ(encode(format.scalar, tie), code + code % 2);
      ASSERT_EQ(encode(format.scalar, std::nextafter(tie, HUGE_VAL)), code + 1);
    }
  }
}

TEST(NumberFormats, EachHasItsOwnNaNs) {
  for (const Format& format : formats) {
    int count = 0;
    for (std::uint64_t code = 0; code < 2 * sign_of(format); ++code)
      count += std::isnan(decode(format.scalar, code)) ? 1 : 0;
    EXPECT_EQ(count, format.nan_codes) << name_of(format.scalar);
    EXPECT_TRUE(std::isnan(decode(format.scalar, encode(format.scalar, NAN)))) << name_of(format.scalar);
  }
}

TEST(NumberFormats, Fp8SaturatesWhereWiderFormatsOverflow) {
  for (const Format& format : formats) {
    const double limit = is_fp8(format.scalar) ? format.largest : HUGE_VAL;
    for (const double x : {1.5 * format.largest, 1e300, HUGE_VAL}) {
      EXPECT_EQ(decode(format.scalar, encode(format.scalar, x)), limit) << name_of(format.scalar);
      EXPECT_EQ(decode(format.scalar, encode(format.scalar, -x)), -limit) << name_of(format.scalar);
    }
  }
  EXPECT_EQ(encode(f16, 65519.99), 0x7bff);
  EXPECT_EQ(encode(f16, 65520), 0x7c00);
  EXPECT_EQ(decode(e5m2, 0xfc), -HUGE_VAL);
}

TEST(NumberFormats, FnuzHasNoNegativeZeroAndHalfTheValue) {
  for (const double zero : {-0.0, -1e-30, -5e-324}) {
    EXPECT_EQ(encode(e4m3, zero), 0x80);
    EXPECT_EQ(encode(e4m3fnuz, zero), 0);
    EXPECT_EQ(encode(e5m2fnuz, zero), 0);
  }
  EXPECT_EQ(decode(e4m3, 0x38), 1);
  EXPECT_EQ(decode(e4m3fnuz, 0x38), 0.5);
}

TEST(NumberFormats, IntegersTruncateAndSaturate) {
  EXPECT_EQ(encode(i8, -1.9), 0xff);
  EXPECT_EQ(encode(i8, -129), 0x80);
  EXPECT_EQ(encode(i8, 128), 0x7f);
  EXPECT_EQ(encode(u16, -3), 0);
  EXPECT_EQ(encode(i32, NAN), 0);
  EXPECT_EQ(encode(i64, 0x1p63), INT64_MAX);
  EXPECT_EQ(encode(i64, -HUGE_VAL), 1ULL << 63);
  EXPECT_EQ(encode(u64, 0x1p63), 1ULL << 63);
  EXPECT_EQ(encode(u64, 0x1p64), UINT64_MAX);
  EXPECT_EQ(decode(i16, 0x8000), -32768);
  EXPECT_EQ(decode(u16, 0x8000), 32768);
}

TEST(NumberFormats, ArraysAreLittleEndian) {
  const std::vector<double> values = {1, -2.5};
  const std::vector<std::byte> bytes = {std::byte{0x80}, std::byte{0x3f}, std::byte{0x20}, std::byte{0xc0}};
  EXPECT_EQ(encode(bf16, values), bytes);
  EXPECT_EQ(decode(bf16, bytes), values);
}

TEST(NumberFormats, AreFoundByName) {
  for (int i = 0; i <= static_cast<int>(e5m2fnuz); ++i) {
    EXPECT_EQ(scalar_named(name_of(static_cast<Scalar>(i))), static_cast<Scalar>(i));
  }
  EXPECT_EQ(scalar_named("e4m3fnuz"), e4m3fnuz);
  EXPECT_INVALID(scalar_named("fp8"), "\"fp8\"", "bf16, f32");
}

TEST(Literals, IntegersMustFitExactly) {
  EXPECT_EQ(Literal(-128).bits_as(i8), 0x80);
  EXPECT_EQ(Literal(255).bits_as(u8), 0xff);
  EXPECT_EQ(Literal(INT64_MIN).bits_as(i64), 1ULL << 63);
  EXPECT_EQ(Literal(UINT64_MAX).bits_as(u64), UINT64_MAX);
  EXPECT_EQ(Literal(2048).bits_as(f16), 0x6800);
  EXPECT_EQ(Literal(true).bits_as(i1), 1);
  const std::vector<std::pair<Literal, Scalar>> misfits = {
      {128, i8},   {-129, i8},      {-1, u64},        {UINT64_MAX, i64}, {2, i1},
      {2049, f16}, {16777217, f32}, {INT64_MAX, f64}, {UINT64_MAX, f32}, {1.0, i32}};
  for (const auto& [literal, type] : misfits)
    EXPECT_EQ(literal.bits_as(type), std::nullopt) << literal.to_string();
}

TEST(Literals, FloatsMayRoundButNotOverflow) {
  EXPECT_EQ(Literal(0.1).bits_as(f32), 0x3dcccccd);
  EXPECT_EQ(Literal(0.1).bits_as(f64), 0x3fb999999999999a);
  EXPECT_EQ(Literal(-HUGE_VAL).bits_as(f16), 0xfc00);
  EXPECT_EQ(Literal(448.0).bits_as(e4m3), 0x7e);
  EXPECT_EQ(Literal(1e5).bits_as(f16), std::nullopt);
  EXPECT_EQ(Literal(1e39).bits_as(f32), std::nullopt);
  EXPECT_EQ(Literal(448.0).bits_as(e4m3fnuz), std::nullopt);
}

TEST(Literals, KeepTheirKindInTextAndType) {
  EXPECT_EQ(Literal(2.0).to_string(), "2.0");
  EXPECT_EQ(Literal(-2).to_string(), "-2");
  EXPECT_EQ(Literal(2.0).natural_type(), f32);
  EXPECT_EQ(Literal(2U).natural_type(), u32);
  EXPECT_EQ(Literal(std::int64_t{2}).natural_type(), i64);
}

TEST(NumberFormats, TheQuickFormsOfBf16AreExact) {
  for (std::uint32_t code = 0; code < 1 << 16; ++code) {
    const auto exact = static_cast<float>(decode(bf16, code));
    ASSERT_EQ(std::bit_cast<std::uint32_t>(decode_bf16(code)), std::bit_cast<std::uint32_t>(exact));
    for (const std::uint32_t rest : {0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF}) {
      const auto value = std::bit_cast<float>(code << 16 | rest);
      ASSERT_TRUE(std::isnan(value) || round_to_bf16(value) == encode(bf16, value)) << value;
    }
  }
}

TEST(CeilDiv, DoesNotOverflow) {
  EXPECT_EQ(ceil_div(0, 5), 0);
  EXPECT_EQ(ceil_div(11, 5), 3);
  EXPECT_EQ(ceil_div(INT64_MAX, 2), 1LL << 62);
}

TEST(Errors, NameTheFileWithoutItsFolders) {
  EXPECT_STREQ(Error({"/home/me/gemm.cpp", 41}, "no.").what(), "gemm.cpp:41: no.");
  EXPECT_STREQ(Error({"gemm.cpp", 41}, "no.").what(), "gemm.cpp:41: no.");
}

}  // namespace
}  // namespace wavesmith::test
