#include <cmath>
#include <numeric>

#include "kernels/gemm_problem.hpp"

namespace wavesmith::test {
namespace {

using testing::HasSubstr;

class Gemm : public OnDevice {};
WAVESMITH_TEST_EVERYWHERE(Gemm);

TEST_P(Gemm, IsExactForRaggedSizesFromOneUp) {
  for (const auto& [m, n, k] : std::vector<std::array<int, 3>>{
           {1, 1, 1}, {1, 2, 3}, {3, 1, 8}, {2, 9, 1}, {17, 8, 24}, {65, 129, 33}, {130, 264, 72}}) {
    EXPECT_TRUE((GemmProblem{.m = m, .n = n, .k = k}.is_exact_on(device())));
  }
}

TEST_P(Gemm, IsExactInEveryLayoutWithTheLargestTile) {
  const Shape tile = target().chip == Chip::gfx950 ? Shape{256, 256}
                     : target().is_amd()           ? Shape{256, 128}
                                                   : Shape{128, 256};
  for (const int layout : {0, 1, 2, 3}) {
    const GemmProblem problem{.m = 392,
                              .n = 328,
                              .k = 328,
                              .input = layout % 3 == 0 ? bf16 : f16,
                              .output = layout < 2 ? bf16 : f32,
                              .a = {.transposed = layout / 2 == 1},
                              .b = {.transposed = layout % 2 == 1},
                              .options = {.blocks = 2,
                                          .tile_m = tile.rows,
                                          .tile_n = tile.columns,
                                          .cluster_m = target().has(Feature::clusters) ? 2 : 1}};
    EXPECT_TRUE(problem.is_exact_on(device()));
  }
}

TEST_P(Gemm, OffsetsDoNotWrapAt32Bits) {
  constexpr std::int64_t pitch = 1LL << 30;
  const Buffer a = device().allocate(f16, 2 * pitch + 64);
  for (const int row : {0, 1, 2}) a.slice(row * pitch, 64).write(encode(f16, std::vector(64, row + 1.0)));
  const Tensor c = filled(device(), f32, 3, 16, NAN);
  gemm(device(), {{a, {3, 64}, {pitch, 1}}, filled(device(), f16, 16, 64, 1).transposed(), c});
  for (const int row : {0, 1, 2}) EXPECT_TRUE(all_equal(c.buffer.slice(16LL * row, 16), 64 * (row + 1)));
}

TEST_P(Gemm, AnOutputOfExactlyFourGibibytesIsWrittenToItsEnd) {
  constexpr std::int64_t side = 32768;
  const Buffer c = device().allocate(f32, side * side);
  const auto check_rows = [&](std::int64_t first, std::int64_t last, std::int64_t column,
                              std::int64_t count) {
    for (const std::int64_t row : {first, last})
      EXPECT_TRUE(all_equal(c.slice(row * side + column, count), 64)) << "row " << row;
  };
  if (!device().is_simulated()) {
    device().wrap_stream().fill(c, 0xFF);
    gemm(device(), {filled(device(), bf16, side, 64, 1), filled(device(), bf16, side, 64, 1).transposed(),
                    Tensor::dense(c, {side, side})});
    return check_rows(0, side - 1, 0, side);
  }
  // The first and the last tile alone, as two batches of one view.
  constexpr std::int64_t tile = 256;
  const Tensor ones{filled(device(), bf16, tile, 64, 1).buffer, {2, tile, 64}, {0, 64, 1}};
  gemm(device(), {ones, ones.transposed(), {c, {2, tile, tile}, {(side - tile) * (side + 1), side, 1}}});
  check_rows(0, tile - 1, 0, tile);
  check_rows(side - tile, side - 1, side - tile, tile);
}

TEST_P(Gemm, TheTailOfKIsKeptWithEveryStageCount) {
  for (const int stages : {2, 3, 4, 5, 6, 7, 8}) {
    for (const int k : {1, 8, 24, 63, 64, 65, 192, 1152, 3696}) {
      // The simulator takes fewer rows and columns where K is long, to keep the suite quick.
      const int side = device().is_simulated() && k > 200 && !is_long_run() ? 64 : 256;
      const Tensor ones = filled(device(), bf16, side, k, 1);
      const Tensor c = filled(device(), f32, side, side, NAN);
      gemm(device(), {ones, ones.transposed(), c},
           {.schedule = GemmSchedule::persistent, .blocks = 3, .stages = stages});
      ASSERT_TRUE(all_equal(c.buffer, k)) << "K " << k << ", " << stages << " stages";
    }
  }
}

TEST_P(Gemm, ViewsAreNotTakenAsDense) {
  const GemmProblem dense{.m = 70, .n = 72, .k = 64, .batches = 2};
  for (const auto& change : std::vector<std::function<void(GemmProblem&)>>{
           [](GemmProblem& problem) { problem.a.padding = 1; },
           [](GemmProblem& problem) { problem.b.offset = 1; },
           [](GemmProblem& problem) { problem.b.one_batch = true; },
           [](GemmProblem& problem) { problem.c = {.padding = 24, .offset = 8}; },
           [](GemmProblem& problem) {
             problem.n = 69, problem.output = bf16, problem.c = {.padding = 11, .offset = 8};
           }}) {
    GemmProblem problem = dense;
    change(problem);
    EXPECT_TRUE(problem.is_exact_on(device()));
  }
}

TEST_P(Gemm, WithNoKGivesTheBiasOrZero) {
  for (const GemmSchedule schedule : {GemmSchedule::automatic, GemmSchedule::stream_k}) {
    for (const std::optional<Scalar> bias : {std::optional<Scalar>(), std::optional(f32)}) {
      EXPECT_TRUE(
          (GemmProblem{.m = 70, .n = 72, .k = 0, .bias = bias, .options = {.schedule = schedule}}.is_exact_on(
              device())));
    }
  }
}

TEST_P(Gemm, WithNoRowsDoesNothingAndTheNextLaunchWorks) {
  const GemmPlan plan(device(), GemmSpec::dense(0, 16, 64, bf16, f32));
  const Tensor w = filled(device(), bf16, 16, 64, 1).transposed();
  plan.run({Tensor::dense({}, {0, 64}), w, Tensor::dense({}, {0, 16})});
  const Tensor c = filled(device(), f32, 5, 16, NAN);
  plan.run({filled(device(), bf16, 5, 64, 1), w, c});
  EXPECT_TRUE(all_equal(c.buffer, 64));
}

TEST_P(Gemm, DoesNotReadCWhenBetaIsZeroAtRunTime) {
  GemmArguments arguments{filled(device(), bf16, 65, 64, 1), filled(device(), bf16, 33, 64, 1).transposed(),
                          filled(device(), f32, 65, 33, NAN)};
  GemmSpec spec = GemmSpec::of(arguments);
  spec.reads_c = true;
  const GemmPlan plan(device(), spec);
  plan.run(arguments);
  EXPECT_TRUE(all_equal(arguments.c.buffer, 64));
  arguments.beta = 1;
  plan.run(arguments);
  EXPECT_TRUE(all_equal(arguments.c.buffer, 128));
}

TEST(GemmFp8, EachChipReadsItsOwnFamilyAndRefusesTheOther) {
  for (const auto& [name, foreign, expected] :
       {std::tuple("sim:gfx950", e4m3fnuz, 128), std::tuple("sim:gfx942", e4m3, 32)}) {
    const Device device = Device::open(name);
    const Buffer bytes = device.upload(std::vector<std::uint8_t>(16UL * 128, 0x38));
    const Tensor c = filled(device, f32, 16, 16, NAN);
    const auto multiply_as = [&](Scalar element) {
      const Tensor a = Tensor::dense(bytes.as(element), {16, 128});
      gemm(device, {a, a.transposed(), c});
    };
    multiply_as(device.target().native_e4m3);
    EXPECT_TRUE(all_equal(c.buffer, expected));
    EXPECT_THAT(error_of([&] { multiply_as(foreign); }),
                HasSubstr("cannot compute with " + std::string(name_of(foreign)) + ";"));
  }
}

TEST(GemmArguments, MistakesAreNamed) {
  const Device device = Device::open("sim:gfx950");
  const auto matrix = [&](Scalar element, int rows, int columns) {
    return filled(device, element, rows, columns, 1);
  };
  const GemmArguments right{matrix(bf16, 8, 16), matrix(bf16, 16, 8), matrix(f32, 8, 8)};
  const GemmPlan plan(device, GemmSpec::of(right));
  const auto refusal = [&](const std::function<void(GemmArguments&)>& spoil) {
    GemmArguments arguments = right;
    spoil(arguments);
    return error_of([&] { plan.run(arguments); });
  };
  EXPECT_THAT(refusal([&](GemmArguments& x) { x.b = matrix(bf16, 8, 8); }),
              HasSubstr("axis \"k\" of \"b\" must be 16, and it is 8"));
  EXPECT_THAT(refusal([&](GemmArguments& x) { x.b = matrix(f16, 16, 8); }),
              HasSubstr("must hold bf16, not f16"));
  EXPECT_THAT(refusal([&](GemmArguments& x) { x.a.strides[0] = 24; }), HasSubstr("does not fit its buffer"));
  EXPECT_THAT(refusal([&](GemmArguments& x) { x.a = {matrix(bf16, 9, 16).buffer, {8, 16}, {16, 1}, 1}; }),
              HasSubstr("multiple of 16 bytes"));
  EXPECT_THAT(refusal([&](GemmArguments& x) { x.c.strides[0] = 4; }),
              HasSubstr("the elements of \"c\" overlap"));
  EXPECT_THAT(refusal([&](GemmArguments& x) { x.c.buffer = x.a.buffer.as(f32); }),
              HasSubstr("\"c\" overlaps \"a\""));
  EXPECT_THAT(refusal([&](GemmArguments& x) { x.bias = matrix(f32, 1, 8).buffer; }),
              HasSubstr("made without \"bias\""));
  EXPECT_THAT(refusal([&](GemmArguments& x) { x.beta = 1; }), HasSubstr("made without \"beta\""));
  EXPECT_THAT(refusal([&](GemmArguments& x) { x.b_scales = {Scaling::row, matrix(f32, 1, 8)}; }),
              HasSubstr("made for other scales"));
  EXPECT_THAT(refusal([&](GemmArguments& x) { x.inputs = {matrix(f32, 8, 8)}; }),
              HasSubstr("made without \"input0\""));

  const auto refusal_to_plan = [&](const std::function<void(GemmArguments&)>& spoil,
                                   const Epilogue& epilogue = {}) {
    GemmArguments arguments = right;
    spoil(arguments);
    return error_of([&] { GemmSpec::of(arguments, epilogue); });
  };
  EXPECT_THAT(refusal_to_plan([&](GemmArguments& x) { x.bias = matrix(f32, 1, 7).buffer; }),
              HasSubstr("\"bias\" must have 8 elements, [groups, n]; it has 7"));
  EXPECT_THAT(refusal_to_plan([&](GemmArguments& x) { x.a_scales = {Scaling::row, matrix(f32, 1, 8)}; }),
              HasSubstr("axis \"m_blocks\" of \"a_scales\" must be 8, and it is 1"));
  EXPECT_THAT(refusal_to_plan([&](GemmArguments& x) { x.b_scales.values = matrix(f32, 1, 1); }),
              HasSubstr("\"b_scales\" and \"b_scaling\" go together"));
  EXPECT_THAT(
      refusal_to_plan([&](GemmArguments& x) { x.inputs = {matrix(f32, 1, 8)}; }, Epilogue::residual()),
      HasSubstr("axis \"m\" of \"input0\" must be 8, and it is 1"));
  EXPECT_THAT(refusal_to_plan([&](GemmArguments& x) { x.group_sizes = device.upload(std::vector{4, 4}); }),
              HasSubstr("axis \"batch\" of \"b\" must be 2, and it is 1"));
}

TEST(GemmOptions, WhatNoKernelCanHaveIsRefusedWithTheRule) {
  const auto refusal = [](const char* target, const char* options) {
    return error_of([&] {
      gemm_kernel(Target::named(target), GemmSpec::dense(512, 512, 512, bf16, f32),
                  GemmOptions::parse(options));
    });
  };
  EXPECT_THAT(refusal("gfx950", "tile_m=100 tile_n=64"),
              HasSubstr("\"tile_m=100 tile_n=64\": `tile_m` is 16, 32 or a multiple of 64"));
  EXPECT_THAT(refusal("gfx950", "stages=32 tile_m=256"), HasSubstr("do not fit in shared memory"));
  EXPECT_THAT(refusal("gfx950", "cluster_m=2"), HasSubstr("need a chip with TMA and wgmma"));
  EXPECT_THAT(refusal("sm_90a", "tile_m=256 tile_n=256"), HasSubstr("does not fit in the registers"));
  EXPECT_THAT(refusal("sm_90a", "tile_m=72 tile_n=72"),
              HasSubstr("a multiple of 64, and the other a multiple of 8"));
  EXPECT_THAT(refusal("sm_90a", "splits=9 fix_up=cluster"), HasSubstr("2 to 8 splits"));
  EXPECT_THAT(refusal("sm_90a", "splits=2 ping_pong=1"), HasSubstr("whole tiles"));
  EXPECT_THAT(refusal("sm_90a", "schedule=tiles splits=2"), HasSubstr("needs the Stream-K schedule"));
  EXPECT_THAT(refusal("sm_90a", "tile_m=1000"), HasSubstr("`tile_m` is 8 to 256, not 1000"));
  EXPECT_THAT(refusal("sm_90a", "tile=64"), HasSubstr("\"tile=64\" is not a setting"));
  EXPECT_THAT(refusal("sm_90a", "stages=3x"), HasSubstr("`stages` takes a whole number"));
  EXPECT_THAT(refusal("sm_90a", "swapped=yes"), HasSubstr("one of 0, 1"));
}

TEST(GemmSpec, OneWrittenByHandMayCountAxesFromTheEndAndNeedsThreeOfThem) {
  const Target& target = Target::named("sm_90a");
  const GemmSpec dense = GemmSpec::dense(64, 200, 512, bf16, f32, "nn");
  GemmSpec spec = dense;
  for (TensorFormat* format : {&spec.a, &spec.b, &spec.c}) format->contiguous_axis = -1;
  EXPECT_EQ(gemm_kernel(target, spec).to_string(false), gemm_kernel(target, dense).to_string(false));
  spec.grouped = true;
  spec.epilogue = Epilogue::residual();
  spec.inputs = {{f32, 1}};
  EXPECT_THAT(error_of([&] { gemm_kernel(target, spec); }), HasSubstr("three axes each"));
  EXPECT_THAT(error_of([&] { gemm_kernel(target, dense, {.cluster_m = 4, .cluster_n = 4}); }),
              HasSubstr("no GEMM on sm_90a can have"));
}

TEST(GemmSpec, ADenseOneKeepsItsLayoutWhereASizeIsOne) {
  const Device device = Device::open("sim:gfx942");
  for (const auto& [m, n, k] : {std::array{1, 8, 9}, {8, 1, 9}, {8, 8, 1}}) {
    const Tensor ones = filled(device, bf16, 8, 9, 1), c = filled(device, f32, 8, 8, NAN);
    GemmPlan(device, GemmSpec::dense(m, n, k, bf16, f32)).run({ones, ones.transposed(), c});
    EXPECT_TRUE(all_equal(c.buffer, 9));
  }
}

TEST(GemmOptions, EveryCandidateSurvivesAsText) {
  for (const Target& target : Target::all()) {
    const GemmRanking ranking = rank_gemm(target, GemmSpec::dense(200, 300, 9000, bf16, bf16));
    EXPECT_EQ(ranking.is_calibrated, target.has(Feature::wgmma));
    EXPECT_TRUE(std::ranges::is_sorted(ranking.candidates, {}, &GemmCandidate::seconds));
    for (const GemmCandidate& candidate : ranking.candidates)
      ASSERT_EQ(GemmOptions::parse(candidate.options.to_string()), candidate.options);
  }
}

GemmCandidate best_on_hopper(const GemmSpec& spec, std::string_view options = "") {
  return rank_gemm(Target::named("sm_90a"), spec, GemmOptions::parse(options)).candidates.front();
}

GemmSpec in_groups(int groups, std::int64_t m, std::int64_t n, std::int64_t k) {
  GemmSpec spec = GemmSpec::dense(m, n, k, bf16, bf16);
  spec.grouped = true;
  spec.batches = groups;
  return spec;
}

TEST(GemmCostModel, WhereWritingIsTheLimitTilesShareNoSectors) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  for (int i = 0; i < 20; ++i) {
    const std::int64_t m = 4000 + random() % 8000;
    const std::int64_t n = 16 * (250 + random() % 500);
    const GemmCandidate best = best_on_hopper(GemmSpec::dense(m, n, 128, bf16, bf16));
    EXPECT_EQ(best.options.tile_n % 16, 0) << m << "×" << n;
    constexpr double fastest_dram = 3.35e12;
    EXPECT_GT(best.seconds, static_cast<double>(m * n * 2) / fastest_dram);
  }
}

TEST(GemmCostModel, FasterMemoryShortensOnlyWhatMemoryBounds) {
  const auto seconds = [](std::int64_t m, double bandwidth) {
    const GemmSpec spec = GemmSpec::dense(m, 28672, 4096, bf16, bf16);
    return rank_gemm(Target::named("sm_90a"), spec, {}, 0, bandwidth).candidates.front().seconds;
  };
  constexpr double h100 = 3.352e12, h200 = 4.8e12;
  EXPECT_EQ(seconds(8, 0), seconds(8, h100));
  EXPECT_NEAR(seconds(8, h100) / seconds(8, h200), h200 / h100, 0.12);
  EXPECT_NEAR(seconds(8192, h100) / seconds(8192, h200), 1, 0.03);
  EXPECT_THAT(error_of([&] { seconds(8, -1); }), testing::HasSubstr("cannot have a bandwidth of -1"));
}

TEST(GemmCostModel, ASharedPlanIsForNearlyTheSameProduct) {
  const auto shared = [](const GemmSpec& spec) {
    return operator_named("gemm").shared_plan(specialization_of(spec), spec.m).as<GemmSpec>();
  };
  for (std::int64_t size = 8; size < 20000; size += 8 * (1 + size / 300)) {
    const GemmSpec spec = shared(GemmSpec::dense(size, 2880, size, bf16, bf16));
    EXPECT_THAT(spec.m, testing::AllOf(testing::Ge(size), testing::Le(size * 9 / 8)));
    EXPECT_EQ(spec.n, 2880);
    EXPECT_EQ(shared(spec).k, spec.k);
    if (size > 256) {
      EXPECT_EQ(std::gcd(spec.k, 64), std::gcd(size, 64)) << size;
    }
  }
}

TEST(GemmCostModel, BLeavesL2FirstUnlessOthersWantItLater) {
  const auto evicts = [](const GemmSpec& spec) {
    return best_on_hopper(spec, "tile_m=128 tile_n=128 cluster_m=1").options.evict_b_first;
  };
  EXPECT_EQ(evicts(GemmSpec::dense(30, 100000, 1024, bf16, bf16)), true);
  EXPECT_EQ(evicts(GemmSpec::dense(120, 200000, 1024, bf16, bf16)), false);
  EXPECT_EQ(evicts(GemmSpec::dense(700, 2048, 1024, bf16, bf16)), true);
  EXPECT_EQ(evicts(GemmSpec::dense(700, 100000, 1024, bf16, bf16)), false);
  EXPECT_EQ(evicts(in_groups(256, 256L * 20, 1024, 4096)), true);
  EXPECT_EQ(evicts(in_groups(8, 8L * 120, 8192, 4096)), false);
}

TEST(GemmCostModel, NeighboursShareTheLongerOperand) {
  const auto band = [](std::int64_t m, std::int64_t n, const std::string& more = "cluster_n=1") {
    const GemmSpec spec = GemmSpec::dense(m, n, 4096, bf16, bf16);
    return best_on_hopper(spec, "tile_m=128 tile_n=128 cluster_m=1 " + more).options.band;
  };
  EXPECT_EQ(band(3000, 600), 1);
  EXPECT_EQ(band(600, 3000), 16);
  EXPECT_EQ(band(30000, 6000), 16);
  EXPECT_EQ(band(3000, 600, "cluster_n=2"), 16);
  EXPECT_EQ(band(3000, 600, "cluster_n=1 band=5"), 5);
}

// How many tiles the groups have is known only on the device, so no estimate may count on a full last round.
TEST(GemmCostModel, GroupsGiveNoSuddenSteps) {
  const auto seconds = [](std::int64_t m) {
    return best_on_hopper(in_groups(24, m, 4096, 4096), "tile_m=128 tile_n=256 cluster_m=1 cluster_n=1")
        .seconds;
  };
  for (std::int64_t m = 6000; m < 9000; m += 50) EXPECT_NEAR(seconds(m + 50) / seconds(m), 1, 0.02) << m;
}

}  // namespace
}  // namespace wavesmith::test
