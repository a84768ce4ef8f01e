// What users stored with a release must open in every later one. tests/fixtures is never made again.
#include "kernels/gemm_problem.hpp"

namespace wavesmith::test {
namespace {

// Tests run from the repository's root.
const std::string format_1 = "tests/fixtures/format-1/";

class StoredBundles : public OnDevice {};

// Stream-K with a workspace, from A stored K×M. An odd M takes the variant that copies A first.
TEST_P(StoredBundles, OfFormat1StillRun) {
  const std::string folder = format_1 + "gemm-" + std::string(target().name);
  if (!target().is_amd() && target().name != "sm_90a") GTEST_SKIP() << "the release had no " << target().name;
  const Bundle bundle = Bundle::open(device(), folder);
  const auto run = [&](const GemmSpec&, const GemmOptions&, const GemmArguments& given) {
    bundle.run({}, given.a, given.b, given.c, given.alpha);
  };
  for (const std::int64_t m : {64, 37}) {
    const GemmProblem problem{
        .m = m, .n = 64, .k = 512, .a = {.transposed = true}, .b = {}, .alpha = 2, .run = run};
    EXPECT_TRUE(problem.is_exact_on(device()));
  }
}

WAVESMITH_TEST_ON(StoredBundles, "emu:gfx942", "cuda");

TEST(StoredFormats, HoppersBundleIsReadAsFarAsItsMachineCode) {
  EXPECT_THAT(error_of([] { Bundle::open(Device::open("sim:sm_90a"), format_1 + "gemm-sm_90a"); }),
              testing::HasSubstr("runs kernels' IR, not machine code"));
}

TEST(StoredFormats, ATuningFileOfFormat1KeepsItsWinners) {
  const TuningFile file(format_1 + "tuning.json");
  const Device device = Device::open("sim:sm_90a");
  GemmSpec spec = GemmSpec::dense(1024, 1024, 4096, bf16, bf16);
  const GemmOptions plain = file.find(device, spec).value();
  EXPECT_EQ(std::tuple(plain.schedule, plain.tile_m, plain.tile_n, plain.tile_k, plain.stages, plain.band),
            std::tuple(GemmSchedule::persistent, 144, 128, 64, 3, 77));
  EXPECT_EQ(std::tuple(plain.cluster_m, plain.cluster_n, plain.swapped, plain.ping_pong),
            std::tuple(2, 1, true, false));
  spec.bias = f32;
  const GemmOptions biased = file.find(device, spec).value();
  EXPECT_EQ(std::tuple(biased.splits, biased.fix_up), std::tuple(3, GemmFixUp::second_kernel));

  const BundleSpec own{"saxpy", {{"narrow"}, {"wide"}}};
  const Buffer x = device.allocate(f32, 4096);
  EXPECT_EQ(file.find(device, own, std::array<Argument, 3>{x, 2.0, 7}).value().name, "wide");
}

}  // namespace
}  // namespace wavesmith::test
