#include <utility>

#include "kernels/gemm_problem.hpp"

namespace wavesmith::test {
namespace {

class GemmUnderTheChecker : public OnDevice {
 protected:
  // Two blocks, or clusters, take several tiles each, and K is longer than the ring and ends within a step.
  [[nodiscard]] GemmProblem with_the_largest_tile() const {
    const Shape tile = target().chip == Chip::gfx950 ? Shape{256, 256}
                       : target().is_amd()           ? Shape{256, 128}
                                                     : Shape{128, 256};
    return {.m = 272,
            .n = 272,
            .k = 336,
            .output = bf16,
            .options = {.blocks = 2, .tile_m = tile.rows, .tile_n = tile.columns}};
  }

  void expect_clean_and_free_of_conflicts(const GemmProblem& problem) const {
    const Device checked = Device::open(GetParam(), {.sim = {.check = true, .seed = 5}});
    ASSERT_TRUE(problem.is_exact_on(checked));
    std::int64_t matrix_instructions = 0;
    for (const LineProfile& line : checked.report().profile) {
      // LLVM merges some narrow accesses into ones whose lanes are grouped differently, which `emu` sees.
      if (GetParam().starts_with("sim:")) {
        EXPECT_EQ(line.bank_conflicts, 0) << line.where.to_string() << " in " << problem.describe();
      }
      matrix_instructions += line.matrix_instructions;
    }
    EXPECT_GT(matrix_instructions, 0);
  }
};
WAVESMITH_TEST_WITH_EMULATORS(GemmUnderTheChecker, "sim:gfx942", "sim:gfx950", "sim:sm_90a");

TEST_P(GemmUnderTheChecker, EveryScheduleIsClean) {
  for (const bool aligned : {true, false}) {
    for (const GemmOptions& options :
         {GemmOptions{.schedule = GemmSchedule::tiles},
          GemmOptions{.schedule = GemmSchedule::persistent, .blocks = 2},
          GemmOptions{.schedule = GemmSchedule::stream_k, .blocks = 10},
          GemmOptions{.blocks = 16, .splits = 2},
          GemmOptions{.schedule = GemmSchedule::stream_k, .reduction = Reduction::atomic, .blocks = 10}}) {
      GemmProblem problem =
          aligned ? with_the_largest_tile() : GemmProblem{.m = 70, .n = 131, .k = 171, .output = bf16};
      const GemmOptions sized = std::exchange(problem.options, options);
      problem.options.tile_m = sized.tile_m;
      problem.options.tile_n = sized.tile_n;
      problem.options.cluster_m = aligned && !target().is_amd() ? 2 : 1;
      expect_clean_and_free_of_conflicts(problem);
    }
  }
}

TEST_P(GemmUnderTheChecker, NoLayoutTypeOrTileHasBankConflicts) {
  for (const Scalar input : {bf16, target().is_amd() ? target().native_e4m3 : f16}) {
    for (const int layout : {0, 1, 2, 3}) {
      for (GemmProblem problem : {with_the_largest_tile(), GemmProblem{.m = 64, .n = 64, .output = bf16},
                                  GemmProblem{.m = 64, .n = 56}, GemmProblem{.m = 66, .n = 67}}) {
        problem.m = std::min<std::int64_t>(problem.m, 128);
        problem.k = problem.n == 67 ? 65 : 128;
        problem.input = input;
        problem.a.transposed = layout / 2 == 1;
        problem.b.transposed = layout % 2 == 1;
        expect_clean_and_free_of_conflicts(problem);
      }
    }
  }
}

using GemmByQuadrants = GemmUnderTheChecker;
WAVESMITH_TEST_WITH_EMULATORS(GemmByQuadrants, "sim:gfx942", "sim:gfx950");

TEST_P(GemmByQuadrants, EveryTileAndFeatureIsExactAndClean) {
  const auto check = [&](Scalar input, Shape tile, const std::function<void(GemmProblem&)>& change) {
    const int step = 128 / byte_size(input);
    GemmProblem problem{.m = 264, .n = 256, .k = 3 * step + 16, .input = input};
    problem.options = {.blocks = 1, .tile_m = tile.rows, .tile_n = tile.columns, .tile_k = step};
    change(problem);
    EXPECT_TRUE(problem.is_exact_on(Device::open(GetParam(), {.sim = {.check = true, .seed = 7}})));
  };
  const Scalar fp8 = target().native_e4m3;
  check(bf16, {256, 256}, [](GemmProblem& problem) { problem.has_epilogue = problem.gated = true; });
  check(fp8, {256, 256}, [](GemmProblem& problem) {
    problem.batches = 2, problem.group_sizes = {3, 250}, problem.a_scaling = Scaling::row;
  });
  check(i8, {128, 256}, [](GemmProblem& problem) { problem.output = i32, problem.m = 100; });
  for (const Shape tile : {Shape{256, 128}, Shape{128, 256}}) {
    check(fp8, tile, [&](GemmProblem& problem) {
      problem.a_scaling = Scaling::row_block, problem.b_scaling = Scaling::block;
      if (tile.rows == 128) problem.options.blocks = 2, problem.options.schedule = GemmSchedule::stream_k;
    });
  }
}

class GemmClusters : public OnDevice {};
WAVESMITH_SUITE_NEEDS(GemmClusters, clusters);
WAVESMITH_TEST_ON(GemmClusters, "sim:sm_90a", "cuda");

// Some blocks' shares of a tile end at the edge, some cross it, and some lie wholly past it.
TEST_P(GemmClusters, EveryShapeOfClusterIsExactAndClean) {
  unsigned seed = 0;
  for (const Shape cluster : {Shape{2, 2}, Shape{2, 4}, Shape{4, 2}, Shape{3, 2}, Shape{1, 4}}) {
    for (const bool across : {false, true}) {
      if (across && cluster.rows == 3) continue;  // A step of K has no thirds.
      const SimOptions schedule{.check = true, .seed = ++seed, .copies_land_early = across};
      const int blocks = cluster.rows * cluster.columns;
      const GemmProblem problem{.m = 136,
                                .n = 200,
                                .k = 264,
                                .output = bf16,
                                .a = {.transposed = across},
                                .b = {.transposed = !across},
                                .options = {.blocks = blocks,
                                            .tile_m = across ? 32 : 40,
                                            .tile_n = cluster.rows == 3 ? 192 : 64,
                                            .stages = 3,
                                            .cluster_m = cluster.rows,
                                            .cluster_n = cluster.columns,
                                            .swapped = true}};
      EXPECT_TRUE(problem.is_exact_on(device().is_simulated() ? Device::open(GetParam(), {.sim = schedule})
                                                              : device()));
    }
  }
}

}  // namespace
}  // namespace wavesmith::test
