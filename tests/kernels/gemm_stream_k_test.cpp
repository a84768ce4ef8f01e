// What can go wrong when blocks share tiles. A GPU runs these at full size, and the simulator scaled down.
#include <cmath>
#include <thread>

#include "kernels/gemm_problem.hpp"

namespace wavesmith::test {
namespace {

class GemmStreamK : public OnDevice {
 protected:
  [[nodiscard]] int scaled(int on_gpu, int simulated) const {
    return device().is_simulated() ? simulated : on_gpu;
  }

  static GemmArguments random_arguments(const Device& device, int m, int n, int k, unsigned seed) {
    return {normal_random(device, m, k, seed), normal_random(device, n, k, seed + 1).transposed(),
            filled(device, f32, m, n, NAN)};
  }
  static std::vector<std::uint32_t> bits_of(const GemmArguments& arguments) {
    return arguments.c.buffer.as(u32).download<std::uint32_t>();
  }
};
WAVESMITH_TEST_EVERYWHERE(GemmStreamK);

TEST_P(GemmStreamK, OrderedSumsHaveTheSameBitsInEveryRun) {
  for (const GemmOptions& options :
       {GemmOptions{.splits = 16}, GemmOptions{.schedule = GemmSchedule::stream_k, .blocks = 23}}) {
    std::vector<std::uint32_t> first;
    const auto compare = [&](const Device& on, int runs) {
      const GemmArguments arguments = random_arguments(on, 32, scaled(512, 72), scaled(7168, 1024), 1);
      const GemmPlan plan(on, GemmSpec::of(arguments), options);
      ASSERT_GT(plan.workspace_bytes(), 0);
      for (int run = 0; run < runs; ++run) {
        on.wrap_stream().fill(arguments.c.buffer, 0xFF);
        plan.run(arguments);
        if (first.empty()) first = bits_of(arguments);
        ASSERT_EQ(bits_of(arguments), first);
      }
    };
    if (!device().is_simulated()) compare(device(), 100);
    for (int seed = 0; seed < scaled(0, is_long_run() ? 100 : 8); ++seed) {
      compare(Device::open(GetParam(), {.sim = {.seed = static_cast<unsigned>(seed), .resident = seed % 4}}),
              1);
    }
    EXPECT_THAT(first, testing::Not(testing::Contains(0xFFFFFFFF)));
  }
}

TEST_P(GemmStreamK, StreamsDoNotShareScratch) {
  std::vector<GemmArguments> arguments;
  std::vector<std::vector<std::uint32_t>> serial;
  for (const unsigned seed : {1, 3})
    arguments.push_back(random_arguments(device(), 64, scaled(2112, 64), scaled(7168, 256), seed));
  const GemmPlan plan(device(), GemmSpec::of(arguments[0]), {.splits = 4});
  for (const GemmArguments& one : arguments) {
    plan.run(one);
    serial.push_back(bits_of(one));
  }
  std::vector<std::jthread> threads;
  for (const int i : {0, 1}) {
    threads.emplace_back([&, i] {
      const Stream stream = device().create_stream();
      for (int launch = 1; launch <= scaled(10000, 6); ++launch) {
        plan.run(arguments[i], stream);
        if (launch % scaled(100, 2) != 0) continue;
        ASSERT_EQ(bits_of(arguments[i]), serial[i]) << "launch " << launch;
      }
    });
  }
}

TEST_P(GemmStreamK, StaleScratchDoesNoHarmInGraphsOrBetweenThem) {
  const int k = scaled(4096, 256);
  const Tensor ones = filled(device(), bf16, 64, k, 1);
  const Stream stream = device().create_stream();
  for (const Reduction reduction : {Reduction::ordered, Reduction::atomic}) {
    for (const bool callers : {true, false}) {
      GemmArguments arguments{ones, ones.transposed(), filled(device(), f32, 64, 64, NAN)};
      const GemmPlan plan(device(), GemmSpec::of(arguments),
                          {.schedule = GemmSchedule::stream_k, .reduction = reduction, .blocks = 4});
      if (callers) arguments.workspace = device().allocate(u8, plan.workspace_bytes());
      const Graph graph = stream.capture([&] { plan.run(arguments, stream); });
      const auto next_free_address = [&] { return device().allocate(u8, plan.workspace_bytes()).address(); };
      const std::uint64_t before = next_free_address();
      for (int replay = 0; replay < scaled(2000, 4); ++replay) {
        stream.fill(arguments.workspace, 0xFF);
        stream.fill(arguments.c.buffer, 0xFF);
        replay % 2 == 0 ? stream.launch(graph) : plan.run(arguments, stream);
        ASSERT_TRUE(all_equal(arguments.c.buffer, k)) << "replay " << replay;
      }
      // The driver hands out the same block again unless something has taken it. The simulator never reuses
      // one.
      EXPECT_TRUE(device().is_simulated() || next_free_address() == before);
    }
  }
}

TEST_P(GemmStreamK, NoBlockNeedsAnotherToBeResident) {
  for (const int resident : {1, 2, 78}) {
    const Device on = device().is_simulated()
                          ? Device::open(GetParam(), {.sim = {.seed = 7U + resident, .resident = resident}})
                          : device();
    const Tensor ones = filled(on, bf16, 128, 16384, 1);
    const Tensor c = filled(on, f32, 128, 128, NAN);
    // A GPU cannot be told to hold fewer blocks, so there the grid is made many times what it holds.
    gemm(on, {ones, ones.transposed(), c},
         {.schedule = GemmSchedule::stream_k, .blocks = 132 * scaled(resident, 1)});
    EXPECT_TRUE(all_equal(c.buffer, 16384));
  }
}

TEST_P(GemmStreamK, TheBiasIsAddedOnceHoweverKIsCut) {
  const Tensor ones = filled(device(), bf16, 128, 512, 1);
  for (const int splits : {1, 2, 3, 4}) {
    const Tensor c = filled(device(), f32, 128, 128, NAN);
    gemm(device(), {ones, ones.transposed(), c, filled(device(), f32, 1, 128, 5).buffer}, {.splits = splits});
    EXPECT_TRUE(all_equal(c.buffer, 517)) << splits << " splits";
  }
}

TEST_P(GemmStreamK, ASmallWorkspaceIsRefused) {
  const Tensor ones = filled(device(), bf16, 64, 256, 1);
  const GemmArguments arguments{.a = ones,
                                .b = ones.transposed(),
                                .c = filled(device(), f32, 64, 64, 0),
                                .workspace = device().allocate(u8, 64)};
  EXPECT_THAT(error_of([&] { gemm(device(), arguments, {.splits = 2}); }),
              testing::HasSubstr("the one given has 64"));
}

}  // namespace
}  // namespace wavesmith::test
