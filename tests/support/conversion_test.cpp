#include "wavesmith/support/conversion.hpp"

#include <cmath>

#include "builder/refusal.hpp"

namespace wavesmith::test {
namespace {

std::optional<double> after_conversion(double value, Scalar to) {
  const auto bits = convert_element(f64, encode(f64, value), to);
  return bits ? std::optional(decode(to, *bits)) : std::nullopt;
}

TEST(Conversion, FloatsRoundUpToTheEdgeOfOverflow) {
  EXPECT_EQ(after_conversion(65519.9, f16), 65504);
  EXPECT_EQ(after_conversion(65520, f16), std::nullopt);
  EXPECT_EQ(after_conversion(-464, e4m3), -448);  // A tie, to even.
  EXPECT_EQ(after_conversion(-464.1, e4m3), std::nullopt);
  for (const Scalar format : {f16, bf16, f32, e4m3, e5m2, e4m3fnuz, e5m2fnuz}) {
    const double largest = largest_value(format);
    EXPECT_EQ(after_conversion(largest * (1 + 1e-9), format), largest) << name_of(format);
    for (const double value : {largest * 1.125, largest * -3, 1e300})
      EXPECT_EQ(after_conversion(value, format), std::nullopt) << name_of(format);
    EXPECT_TRUE(std::isnan(after_conversion(NAN, format).value_or(0))) << name_of(format);
  }
}

TEST(Conversion, AnInfinityNeedsAFormatThatHasOne) {
  for (const Scalar format : {f16, bf16, f32, e5m2})
    EXPECT_EQ(after_conversion(-HUGE_VAL, format), -HUGE_VAL);
  for (const Scalar format : {e4m3, e4m3fnuz, e5m2fnuz, i64, u8})
    EXPECT_EQ(after_conversion(HUGE_VAL, format), std::nullopt) << name_of(format);
}

TEST(Conversion, AnIntegerFormatTakesTheWholeNumbersOfItsRange) {
  EXPECT_EQ(after_conversion(255, u8), 255);
  EXPECT_EQ(after_conversion(-0x1p63, i64), -0x1p63);
  EXPECT_EQ(after_conversion(0x1p63, u64), 0x1p63);
  for (const double value : {256.0, -1.0, 1.7, -0.5, std::nan("")})
    EXPECT_EQ(after_conversion(value, u8), std::nullopt) << value;
  EXPECT_EQ(after_conversion(0x1p63, i64), std::nullopt);
  EXPECT_EQ(after_conversion(0x1p64, u64), std::nullopt);
  EXPECT_EQ(convert_element(i8, 0xff, i16), 0xffff);
  EXPECT_EQ(convert_element(i8, 0xff, u64), std::nullopt);
}

TEST(Conversion, IntegersAreExactInTheWideFloats) {
  EXPECT_EQ(convert_element(i64, 1LL << 60, f32), encode(f32, 0x1p60));
  EXPECT_EQ(convert_element(i32, (1 << 24) + 1, f32), std::nullopt);
  EXPECT_EQ(convert_element(i64, (1LL << 53) + 1, f64), std::nullopt);
  EXPECT_EQ(convert_element(i32, 257, bf16), encode(bf16, 256));
  EXPECT_EQ(convert_element(i32, 70000, f16), std::nullopt);
}

TEST(Conversion, AnUploadNamesTheValueThatDoesNotFit) {
  const Device device = Device::open("sim:gfx950");
  EXPECT_INVALID(device.upload(f16, {1, 1e6}), "holds 1000000.0, which overflows f16");
  EXPECT_INVALID(device.upload(e4m3, {500}), "whose largest value is 448");
  EXPECT_INVALID(device.upload(u8, {300, -1}), "do not fit u8, such as 300.0", "from 0 to 255");
  EXPECT_INVALID(device.upload(i32, {1.7}), "do not fit i32, such as 1.7");
}

}  // namespace
}  // namespace wavesmith::test
