// fp8's sums, the MX formats, the ready-made epilogues, and groups.
#include <cmath>
#include <numbers>

#include "kernels/gemm_problem.hpp"

namespace wavesmith::test {
namespace {

using testing::HasSubstr;

class GemmFeatures : public OnDevice {};
WAVESMITH_TEST_EVERYWHERE(GemmFeatures);

TEST_P(GemmFeatures, SmallFp8ProductsSurviveALargeOne) {
  WAVESMITH_SKIP_WITHOUT(fp8_products);
  // 2^14, and then 3968 products of 2^-6, each of which a 14-bit sum would drop.
  constexpr int k = 4096;
  std::vector<double> values(64UL * k);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = i % k == 0 ? 128 : i % k < 128 ? 0 : 0.125;
  const Tensor a = Tensor::dense(device().upload(target().native_e4m3, values), {64, k});
  const GemmArguments arguments{a, a.transposed(), filled(device(), f32, 64, 64, NAN)};
  GemmSpec spec = GemmSpec::of(arguments);
  GemmPlan(device(), spec, {.schedule = GemmSchedule::persistent}).run(arguments);
  EXPECT_TRUE(all_equal(arguments.c.buffer, 16384 + 62));

  // Only the chip itself loses them, which shows that the test can tell.
  // A later GPU that runs sm_89's code widens the fp8 first.
  if (!target().has(Feature::wgmma) || device().is_simulated()) return;
  spec.fast_fp8_sums = true;
  GemmPlan(device(), spec, {.schedule = GemmSchedule::persistent}).run(arguments);
  EXPECT_LT(arguments.c.buffer.values()[0], 16384 + 62);
}

TEST_P(GemmFeatures, TheReadyMadeEpiloguesMatchTheirFormulas) {
  // With A the identity, the sums are B itself.
  constexpr int side = 64;
  std::vector<double> identity(std::size_t{side} * side), values(std::size_t{side} * 2 * side);
  for (int i = 0; i < side; ++i) identity[i * side + i] = 1;
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = (static_cast<double>(i * 37 % 509) - 254) * (i % 7 == 0 ? 0.5 : 1.0 / 32);
  const Tensor a = Tensor::dense(device().upload(bf16, identity), {side, side});
  const Buffer b = device().upload(bf16, values);
  const auto silu = [](double x) { return x / (1 + std::exp(-x)); };
  const auto gelu_tanh = [](double x, double) {
    return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  };
  const std::vector<std::pair<Epilogue, std::function<double(double x, double other)>>> cases = {
      {Epilogue::gelu(), [](double x, double) { return x / 2 * std::erfc(-x / std::numbers::sqrt2); }},
      {Epilogue::gelu_tanh(), gelu_tanh},
      {Epilogue::silu(), [&](double x, double) { return silu(x); }},
      {Epilogue::residual(), [](double x, double other) { return x + other; }},
      {Epilogue::swiglu(), [&](double x, double other) { return silu(x) * other; }}};
  for (const auto& [epilogue, formula] : cases) {
    GemmArguments arguments{a,
                            {b, {side, epilogue.gated ? 2 * side : side}, {2 * side, 1}},
                            filled(device(), f32, side, side, NAN)};
    if (epilogue.inputs > 0) arguments.inputs = {{b, {side, side}, {2 * side, 1}, side}};
    gemm(device(), arguments, {}, epilogue);
    const std::vector<double> c = arguments.c.buffer.values();
    for (int i = 0; i < side * side; ++i) {
      const double x = values[i + i / side * side], expected = formula(x, values[i + i / side * side + side]);
      ASSERT_NEAR(c[i], expected, 1e-6 * (std::abs(expected) + 1)) << "x is " << x;
    }
  }
}

TEST_P(GemmFeatures, GroupsMayBeEmptyAndNeedNotFillTheRows) {
  for (const std::vector<int>& sizes :
       {std::vector{0, 70, 0, 0, 1, 129, 0}, std::vector{0, 0}, std::vector{200}}) {
    EXPECT_TRUE((GemmProblem{.m = 200,
                             .n = 136,
                             .k = 72,
                             .batches = std::ssize(sizes),
                             .output = bf16,
                             .bias = f32,
                             .group_sizes = sizes}
                     .is_exact_on(device())));
  }
}

TEST_P(GemmFeatures, TheHalvesOfAGatedBMayShareABlockOfScales) {
  WAVESMITH_SKIP_WITHOUT(fp8_products);
  const auto is_exact = [&](int half, const char* options) {
    return GemmProblem{.m = 9,
                       .n = 2L * half,
                       .k = 144,
                       .input = target().native_e4m3,
                       .options = GemmOptions::parse(options),
                       .a_scaling = Scaling::row_block,
                       .b_scaling = Scaling::block,
                       .has_epilogue = true,
                       .gated = true}
        .is_exact_on(device());
  };
  EXPECT_TRUE(is_exact(192, ""));
  EXPECT_TRUE(is_exact(192, "tile_n=256"));
  EXPECT_TRUE(is_exact(101, !target().has(Feature::wgmma) ? "tile_n=128" : "swapped=0 tile_n=128"));
}

TEST(GemmGatedScales, APlanForWholeBlocksRefusesOtherHalves) {
  const Device device = Device::open("sim:gfx950");
  const auto arguments = [&](int half) {
    return GemmArguments{.a = filled(device, e4m3, 8, 16, 1),
                         .b = filled(device, e4m3, 2L * half, 16, 1).transposed(),
                         .c = filled(device, f32, 8, half, 0),
                         .b_scales = {Scaling::block, filled(device, f32, 1, half / 64, 1)}};
  };
  const GemmPlan plan(device, GemmSpec::of(arguments(128), Epilogue::swiglu()));
  EXPECT_THAT(error_of([&] { plan.run(arguments(192)); }), HasSubstr("N is 384.\n  Make another"));
}

// These run compiled code, which has no `expect`.
class GemmBadGroups : public OnDevice {};
WAVESMITH_TEST_ON(GemmBadGroups, "emu:gfx942", "emu:gfx950", "cuda", "hip");

TEST_P(GemmBadGroups, MakeAllOfCNan) {
  std::vector<int> late(70, 0);
  late.back() = 65;
  for (const Scalar type : {bf16, f32}) {
    for (const std::vector<int>& sizes :
         {std::vector{40, 40}, {64, 1}, {-1, 8}, {64, -1, 1}, {INT32_MAX, INT32_MAX, 2}, late}) {
      const std::int64_t groups = std::ssize(sizes);
      const Tensor c = filled(device(), type, 64, 8, 0);
      // `max` would drop a NaN that came through the sums.
      gemm(device(),
           {.a = filled(device(), type, 64, 16, 1),
            .b = Tensor::dense(filled(device(), type, groups * 16, 8, 1).buffer, {groups, 16, 8}),
            .c = c,
            .group_sizes = device().upload(sizes)},
           {}, {[](const EpilogueValues& v) { return max(v.x, 0); }});
      EXPECT_THAT(c.buffer.values(), testing::Each(testing::IsNan())) << testing::PrintToString(sizes);
    }
  }
}

TEST(GemmGroups, SizesThatPassTheRowsAreReported) {
  for (const std::vector<int>& sizes : {std::vector{5, 4}, std::vector{-1, 4}}) {
    const Device device = Device::open("sim:sm_90a", {.sim = {.check = true}});
    const GemmArguments arguments{.a = filled(device, bf16, 8, 16, 1),
                                  .b = Tensor::dense(filled(device, bf16, 32, 8, 1).buffer, {2, 16, 8}),
                                  .c = filled(device, f32, 8, 8, 0),
                                  .group_sizes = device.upload(sizes)};
    EXPECT_THAT(
        error_of([&] { gemm(device, arguments); }, Error::Kind::fault),
        HasSubstr(sizes[0] < 0 ? "group 0 has -1 rows" : "group 1 has 4 rows from row 5, and A has 8"));
  }
}

TEST(GemmEpilogue, MistakesAreNamed) {
  const Device device = Device::open("sim:gfx950");
  const GemmArguments arguments{filled(device, bf16, 8, 16, 1), filled(device, bf16, 16, 8, 1),
                                filled(device, f32, 8, 8, 0)};
  const auto refusal = [&](const Epilogue& epilogue) {
    return error_of([&] { gemm(device, arguments, {}, epilogue); });
  };
  EXPECT_THAT(refusal(Epilogue::residual()), HasSubstr("reads 1 inputs, and 0 are given"));
  EXPECT_THAT(refusal(Epilogue::swiglu()), HasSubstr("axis \"n\" of \"c\" must be 4, and it is 8"));
  EXPECT_THAT(refusal({[](const EpilogueValues& v) { return v.x[0]; }}), HasSubstr("as long as `x`"));
  EXPECT_THAT(refusal({[](const EpilogueValues& v) { return v.x + v.row; }}),
              HasSubstr("gemm_features_test.cpp"));
}

// Rows of random codes of an MX format, packed, with a scale for each 32.
struct MxMatrix {
  MxMatrix(const Device& device, Scaling format, Scalar fp8, int rows, int k, std::mt19937& random) {
    const int bits = format == Scaling::mx_fp8 ? 8 : format == Scaling::mx_e2m1 ? 4 : 6;
    const int mantissa_bits = format == Scaling::mx_e2m3 ? 3 : format == Scaling::mx_e3m2 ? 2 : 1;
    const int bias = format == Scaling::mx_e3m2 ? 3 : 1;
    std::vector<std::uint8_t> bytes(rows * k * bits / 8), exponents(rows * k / 32);
    for (std::uint8_t& exponent : exponents) exponent = 126 + random() % 3;
    for (int i = 0; i < rows * k; ++i) {
      const auto code = static_cast<unsigned>(bits == 8 ? encode(fp8, static_cast<double>(random() % 9) - 4)
                                                        : random() % (1U << bits));
      const int exponent = static_cast<int>(code % (1U << (bits - 1)) >> mantissa_bits);
      const double fraction = std::ldexp(code % (1U << mantissa_bits), -mantissa_bits);
      const double magnitude =
          exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
      const double value = bits == 8 ? decode(fp8, code) : code >> (bits - 1) != 0 ? -magnitude : magnitude;
      values.push_back(std::ldexp(value, exponents[i / 32] - 127));
      for (int bit = 0; bit < bits; ++bit)
        bytes[(i * bits + bit) / 8] |= (code >> bit & 1) << (i * bits + bit) % 8;
    }
    tensor = Tensor::dense(device.upload(bytes).as(bits == 8 ? fp8 : u8), {rows, k * bits / 8});
    scales = {format, Tensor::dense(device.upload(exponents), {rows, k / 32})};
  }

  std::vector<double> values;
  Tensor tensor;
  GemmScales scales;
};

class GemmMx : public OnDevice {};
WAVESMITH_TEST_WITH_EMULATORS(GemmMx, "sim:gfx950");

TEST_P(GemmMx, EveryPairOfFormatsIsExactAndClean) {
  const std::array formats = {Scaling::mx_fp8, Scaling::mx_e2m3, Scaling::mx_e3m2, Scaling::mx_e2m1};
  const std::array options = {"", "tile_m=128 tile_n=128 blocks=1", "tile_m=16 splits=2 fix_up=last-block",
                              "tile_m=32 tile_n=192", "splits=3 fix_up=second-kernel"};
  for (unsigned pair = 0; pair < 16; ++pair) {
    const Device on = Device::open(GetParam(), {.sim = {.check = true, .seed = pair}});
    std::mt19937 random(pair);
    // With 11 blocks of K, the rows of fp6 are not aligned, and so are copied first.
    const int m = 37, n = 136, k = pair % 3 == 0 ? 352 : 640;
    const MxMatrix a(on, formats.at(pair / 4), e4m3, m, k, random),
        w(on, formats.at(pair % 4), e5m2, n, k, random);
    const Tensor c = filled(on, f32, m, n, NAN);
    gemm(on,
         {.a = a.tensor,
          .b = w.tensor.transposed(),
          .c = c,
          .a_scales = a.scales,
          .b_scales = {w.scales.scaling, w.scales.values.transposed()}},
         GemmOptions::parse(options.at(pair % options.size())));
    const std::vector<double> actual = c.buffer.values();
    for (int i = 0; i < m * n; ++i) {
      double sum = 0;
      for (int j = 0; j < k; ++j) sum += a.values[i / n * k + j] * w.values[i % n * k + j];
      // Only e3m2 by e3m2 has sums of more than 24 bits.
      ASSERT_NEAR(actual[i], sum, pair == 10 ? 0.02 : 0) << "pair " << pair << ", element " << i;
    }
  }
}

// K spans several windows of scales, and splits start within one. Scales that are not in whole vectors along
// K take another path.
TEST_P(GemmMx, TheLargestTileIsExactAndClean) {
  const std::array<std::tuple<Scaling, int, bool, const char*>, 4> cases = {
      {{Scaling::mx_e2m1, 4608, false, "splits=2 fix_up=second-kernel"},
       {Scaling::mx_e2m1, 2336, false, "blocks=1"},
       {Scaling::mx_fp8, 2560, false, ""},
       {Scaling::mx_e2m1, 512, true, "blocks=1"}}};
  for (unsigned seed = 0; const auto& [format, k, strided, options] : cases) {
    const Device on = Device::open(GetParam(), {.sim = {.check = true, .seed = ++seed}});
    std::mt19937 random(seed);
    const int m = k < 1000 ? 270 : 150, n = k < 1000 ? 264 : 168;
    const MxMatrix a(on, format, e4m3, m, k, random), w(on, format, e5m2, n, k, random);
    Tensor w_scales = w.scales.values.transposed();
    if (strided) {
      const std::vector<std::uint8_t> rows = w_scales.buffer.download<std::uint8_t>();
      std::vector<std::uint8_t> columns(rows.size());
      for (int i = 0; i < n * k / 32; ++i) columns[i] = rows[i % n * (k / 32) + i / n];
      w_scales = Tensor::dense(on.upload(columns), {k / 32, n});
    }
    const Tensor c = filled(on, f32, m, n, NAN);
    gemm(on,
         {.a = a.tensor,
          .b = w.tensor.transposed(),
          .c = c,
          .a_scales = a.scales,
          .b_scales = {format, w_scales}},
         GemmOptions::parse(std::string("tile_m=256 tile_n=256 ") + options));
    const std::vector<double> actual = c.buffer.values();
    for (int i = 0; i < m * n; i += 13) {
      double sum = 0;
      for (int j = 0; j < k; ++j) sum += a.values[i / n * k + j] * w.values[i % n * k + j];
      ASSERT_EQ(actual[i], sum) << "K " << k << ", element " << i;
    }
  }
}

TEST(GemmMxErrors, MistakesAreNamed) {
  const auto refusal = [](const char* name, int bytes_of_k, Scaling of_b) {
    const Device device = Device::open(name);
    const Tensor a = filled(device, u8, 16, bytes_of_k, 0), scales = filled(device, u8, 16, 1, 127);
    const GemmScales b_scales = of_b == Scaling::none ? GemmScales{} : GemmScales{of_b, scales.transposed()};
    const Tensor b = of_b == Scaling::none ? filled(device, e4m3, 32, 16, 0) : a.transposed();
    return error_of([&] {
      gemm(device, {.a = a,
                    .b = b,
                    .c = filled(device, f32, 16, 16, 0),
                    .a_scales = {Scaling::mx_e2m1, scales},
                    .b_scales = b_scales});
    });
  };
  EXPECT_THAT(refusal("sim:sm_90a", 16, Scaling::mx_e2m1), HasSubstr("it exists on gfx950"));
  EXPECT_THAT(refusal("sim:gfx950", 20, Scaling::mx_e2m1), HasSubstr("not whole MX blocks"));
  EXPECT_THAT(refusal("sim:gfx950", 16, Scaling::none), HasSubstr("both need one"));
}

}  // namespace
}  // namespace wavesmith::test
