// GEMM in f32, tf32, f64 and i8.
#include <cmath>

#include "kernels/gemm_problem.hpp"

namespace wavesmith::test {
namespace {

using testing::HasSubstr;

class GemmFma : public OnDevice {};
WAVESMITH_TEST_ON(GemmFma, "sim:gfx942", "sim:sm_90a", "emu:gfx950", "cuda", "hip");

TEST_P(GemmFma, KeepsEveryBitOfItsOperands) {
  for (const auto& [type, last_bit] : {std::pair(f32, 0x1p-23), {f64, 0x1p-52}}) {
    const Tensor a = Tensor::dense(device().upload(type, std::vector{1 + last_bit, -1.0}), {1, 2});
    const Tensor c = filled(device(), type, 1, 1, NAN);
    gemm(device(), {a, filled(device(), type, 2, 1, 1), c});
    EXPECT_TRUE(all_equal(c.buffer, last_bit));
  }
}

TEST_P(GemmFma, AnyF64ArgumentKeepsAlphaBetaAndTheBiasInF64) {
  for (const Scalar input : {f64, f32, bf16}) {
    const Tensor one = filled(device(), input, 1, 1, 1);
    const Tensor c = filled(device(), f64, 1, 1, 1 + 0x1p-30);
    const Buffer bias = device().upload(std::vector{1 + 0x1p-35});
    gemm(device(), {one, one, c, bias, 1 + 0x1p-40, 1 + 0x1p-45});
    EXPECT_TRUE(all_equal(c.buffer, 3 + 0x1p-30 + 0x1p-35 + 0x1p-40 + 0x1p-45));
  }
}

TEST_P(GemmFma, TakesAnySizesAndStrides) {
  for (const Scalar type : {f32, f64}) {
    const auto is_exact = [&](GemmProblem problem) {
      problem.input = problem.output = type;
      return problem.is_exact_on(device());
    };
    for (const auto& [m, n, k] : {std::array{0, 5, 5}, {5, 0, 5}, {5, 3, 0}, {1, 1, 1}, {33, 35, 70}})
      EXPECT_TRUE(is_exact({.m = m, .n = n, .k = k}));
    EXPECT_TRUE(is_exact({.m = 37,
                          .n = 9,
                          .k = 33,
                          .batches = 2,
                          .a = {.transposed = true, .padding = 1, .offset = 1},
                          .b = {.backwards = true, .one_batch = true},
                          .c = {.transposed = true, .step = 2},
                          .bias = bf16,
                          .alpha = -2,
                          .beta = 0.5,
                          .options = {.tile_m = 64, .tile_n = 128}}));
    EXPECT_TRUE(is_exact({.m = 70,
                          .n = 38,
                          .k = 9,
                          .batches = 4,
                          .a = {.step = 3},
                          .bias = type,
                          .has_epilogue = true,
                          .gated = true,
                          .group_sizes = {3, 0, 40, 20}}));
  }
}

TEST_P(GemmFma, AppliesScales) {
  EXPECT_TRUE((GemmProblem{.m = 5,
                           .n = 140,
                           .k = 130,
                           .input = narrowest_input(target()),
                           .output = f64,
                           .a_scaling = Scaling::row,
                           .b_scaling = Scaling::block}
                   .is_exact_on(device())));
  EXPECT_TRUE((GemmProblem{.m = 5,
                           .n = 9,
                           .k = 130,
                           .input = f32,
                           .output = f16,
                           .a_scaling = Scaling::row_block,
                           .b_scaling = Scaling::tensor}
                   .is_exact_on(device())));
}

TEST_P(GemmFma, SplitsKWithoutRaces) {
  const Device on = device().is_simulated() ? Device::open(GetParam(), {.sim = {.check = true}}) : device();
  for (const auto& [type, text] : {std::pair(f32, "schedule=stream-k blocks=3 stages=3"),
                                   {f32, "splits=3 fix_up=second-kernel"},
                                   {f64, "splits=2"},
                                   {f64, "splits=2 reduction=atomic"},
                                   {f64, "blocks=1"}}) {
    EXPECT_TRUE((
        GemmProblem{.m = 40, .n = 9, .k = 70, .input = type, .bias = f32, .options = GemmOptions::parse(text)}
            .is_exact_on(on)));
  }
}

TEST_P(GemmFma, AlignedOperandsGoThroughThePipeline) {
  const Device on = device().is_simulated() ? Device::open(GetParam(), {.sim = {.check = true}}) : device();
  for (const Scalar type : {f32, f64}) {
    const GemmProblem plain{.m = 20,
                            .n = 128,
                            .k = 132,
                            .input = type,
                            .output = type,
                            .b = {},
                            .options = {.tile_m = 32, .tile_n = 128}};
    EXPECT_TRUE(plain.is_exact_on(on));
    const Kernel kernel = gemm_kernel(target(), GemmSpec::dense(20, 128, 132, type, type));
    EXPECT_THAT(kernel.to_string(false), HasSubstr("@a_tiles"));
    EXPECT_TRUE((GemmProblem{.m = 12,
                             .n = 128,
                             .k = 128,
                             .input = type,
                             .a = {.transposed = true},
                             .bias = f32,
                             .beta = 2,
                             .options = {.splits = 2, .tile_m = 32, .tile_n = 64},
                             .has_epilogue = true}
                     .is_exact_on(device())));
  }
}

TEST_P(GemmFma, Tf32TakesEveryLayoutAndOnlyOnRequest) {
  for (int majors = 0; majors < 4; ++majors) {
    EXPECT_TRUE((GemmProblem{.m = 36,
                             .n = 40,
                             .k = 72,
                             .input = f32,
                             .a = {.transposed = majors / 2 == 1},
                             .b = {.transposed = majors % 2 == 1},
                             .tf32 = true}
                     .is_exact_on(device())));
  }
  const Tensor c = filled(device(), f32, 1, 4, NAN);
  const GemmArguments arguments{filled(device(), f32, 1, 4, 1 + 0x1p-20), filled(device(), f32, 4, 4, 1), c};
  GemmSpec spec = GemmSpec::of(arguments);
  for (const bool tf32 : {false, true}) {
    spec.tf32 = tf32;
    GemmPlan(device(), spec).run(arguments);
    device().synchronize();
    const bool is_cut = tf32 && std::ranges::any_of(target().matrix_instructions, &MatrixInstruction::tf32);
    EXPECT_TRUE(all_equal(c.buffer, is_cut ? 4 : 4 + 0x1p-18));
  }
}

TEST_P(GemmFma, I8SumsExactlyBeyondWhatF32Holds) {
  constexpr int depth = 1057;
  const Tensor c = filled(device(), i32, 2, 3, 0);
  for (const int splits : {0, 3}) {
    gemm(device(), {filled(device(), i8, 2, depth, -127), filled(device(), i8, depth, 3, 127), c},
         {.splits = splits});
    EXPECT_TRUE(all_equal(c.buffer, -127 * 127 * depth));
  }
  EXPECT_TRUE((GemmProblem{.m = 70, .n = 40, .k = 144, .input = i8, .output = i32}.is_exact_on(device())));
}

TEST_P(GemmFma, I8TakesScalesAndEpiloguesWithAFloatResult) {
  for (const Scaling scaling : {Scaling::row, Scaling::row_block}) {
    EXPECT_TRUE((GemmProblem{.m = 9,
                             .n = 24,
                             .k = 160,
                             .input = i8,
                             .bias = bf16,
                             .alpha = 0.5,
                             .a_scaling = scaling,
                             .b_scaling = Scaling::row,
                             .has_epilogue = true}
                     .is_exact_on(device())));
  }
}

TEST(GemmFmaRefusals, AnI32ResultIsTheProductAlone) {
  const Device device = Device::open("sim:gfx942");
  const Tensor one = filled(device, i8, 1, 1, 1);
  const Tensor half = filled(device, f16, 1, 1, 1);
  const Tensor c = filled(device, i32, 1, 1, 0);
  EXPECT_THAT(error_of([&] { gemm(device, {.a = one, .b = one, .c = c, .alpha = 2}); }),
              HasSubstr("must be 1"));
  EXPECT_THAT(error_of([&] { gemm(device, {.a = one, .b = one, .c = c, .beta = 1}); }), HasSubstr("no beta"));
  EXPECT_THAT(error_of([&] { gemm(device, {half, half, c}); }), HasSubstr("of i8 operands"));
}

TEST(GemmFmaRefusals, NameWhatIsNotSupported) {
  const Device device = Device::open("sim:sm_90a");
  const auto error_for = [&](Scalar type, const char* text) {
    return error_of(
        [&] { GemmPlan(device, GemmSpec::dense(8, 8, 8, type, type), GemmOptions::parse(text)); });
  };
  EXPECT_THAT(error_for(f64, "fix_up=second-kernel"), HasSubstr("it is not for f64"));
  EXPECT_THAT(error_for(f32, "swapped=1"), HasSubstr("not for f32 or f64"));
  EXPECT_THAT(error_for(f32, "tile_m=48"), HasSubstr("each 32, 64 or 128"));
  EXPECT_THAT(
      error_for(i32, ""),
      HasSubstr("\"a\" must hold bf16, f16, f32, f64, e4m3, e5m2, e4m3fnuz, e5m2fnuz, u8 or i8, not i32"));

  const Tensor one = filled(device, f32, 1, 1, 1);
  const Tensor c = filled(device, f32, 1, 1, 0);
  EXPECT_THAT(error_of([&] { gemm(device, {.a = one, .b = one, .c = c, .alpha = 1e-60}); }),
              HasSubstr("is 0 in f32"));
  EXPECT_THAT(error_of([&] { gemm(device, {.a = one, .b = one, .c = c, .alpha = 1e60}); }),
              HasSubstr("alpha"));
}

}  // namespace
}  // namespace wavesmith::test
