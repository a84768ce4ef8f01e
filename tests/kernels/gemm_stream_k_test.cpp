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
  void run_on_two_streams(const GemmOptions& options) const;
  [[nodiscard]] std::vector<GemmFixUp> fix_ups() const {
    if (!target().has(Feature::clusters)) return {GemmFixUp::last_block, GemmFixUp::second_kernel};
    return {GemmFixUp::last_block, GemmFixUp::second_kernel, GemmFixUp::cluster};
  }
  static std::vector<std::uint32_t> bits_of(const GemmArguments& arguments) {
    return arguments.c.buffer.as(u32).download<std::uint32_t>();
  }
};
WAVESMITH_TEST_EVERYWHERE(GemmStreamK);

TEST_P(GemmStreamK, OrderedSumsHaveTheSameBitsInEveryRun) {
  for (const GemmOptions& options :
       {GemmOptions{.splits = 16, .fix_up = GemmFixUp::last_block},
        GemmOptions{.splits = 16, .fix_up = GemmFixUp::second_kernel},
        GemmOptions{.splits = 8,
                    .fix_up = target().has(Feature::clusters) ? GemmFixUp::cluster : GemmFixUp::last_block},
        GemmOptions{.schedule = GemmSchedule::stream_k, .blocks = 23}}) {
    std::vector<std::uint32_t> first;
    const auto compare = [&](const Device& on, int runs) {
      const GemmArguments arguments = random_arguments(on, 32, scaled(512, 72), scaled(7168, 1024), 1);
      const GemmPlan plan(on, GemmSpec::of(arguments), options);
      ASSERT_EQ(plan.workspace_bytes(arguments) == 0, options.fix_up == GemmFixUp::cluster);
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

void GemmStreamK::run_on_two_streams(const GemmOptions& options) const {
  std::vector<GemmArguments> arguments;
  std::vector<std::vector<std::uint32_t>> serial;
  for (const unsigned seed : {1, 3})
    arguments.push_back(random_arguments(device(), 64, scaled(2112, 64), scaled(7168, 256), seed));
  const GemmPlan plan(device(), GemmSpec::of(arguments[0]), options);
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

TEST_P(GemmStreamK, StreamsDoNotShareScratch) {
  for (const GemmFixUp fix_up : fix_ups()) run_on_two_streams({.splits = 4, .fix_up = fix_up});
}

TEST_P(GemmStreamK, ThreadsOnOneStreamDoNotMixTheirKernels) {
  // Each run copies both operands, multiplies, and adds up the parts.
  const auto problem = [&](double value) {
    return GemmArguments{filled(device(), bf16, 8, 257, value),
                         filled(device(), bf16, 8, 257, 1).transposed(), filled(device(), f32, 8, 8, NAN)};
  };
  const GemmPlan plan(device(), GemmSpec::of(problem(1)), {.splits = 2, .fix_up = GemmFixUp::second_kernel});
  std::vector<std::jthread> threads;
  for (const double value : {1, 2}) {
    threads.emplace_back([&, value, arguments = problem(value)] {
      for (int run = 0; run < scaled(500, 10); ++run) {
        plan.run(arguments);
        ASSERT_TRUE(all_equal(arguments.c.buffer, 257 * value));
      }
    });
  }
}

TEST_P(GemmStreamK, StaleScratchDoesNoHarmInGraphsOrBetweenThem) {
  const int k = scaled(4096, 256);
  const Tensor ones = filled(device(), bf16, 64, k, 1);
  const Stream stream = device().create_stream();
  for (const char* options : {"schedule=stream-k blocks=4", "schedule=stream-k blocks=4 reduction=atomic",
                              "splits=4 fix_up=second-kernel"}) {
    for (const bool callers : {true, false}) {
      GemmArguments arguments{ones, ones.transposed(), filled(device(), f32, 64, 64, NAN)};
      const GemmPlan plan(device(), GemmSpec::of(arguments), GemmOptions::parse(options));
      if (callers) arguments.workspace = device().allocate(u8, plan.workspace_bytes(arguments));
      const Graph graph = stream.capture([&] { plan.run(arguments, stream); });
      plan.run(arguments, stream);  // The stream has a workspace of its own, beside the graph's.
      const auto next_free_address = [&] {
        return device().allocate(u8, plan.workspace_bytes(arguments)).address();
      };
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

TEST_P(GemmStreamK, APartKnowsWhereInKItIs) {
  const Tensor ones = filled(device(), bf16, 128, 512, 1);
  const Tensor fp8_ones = filled(device(), narrowest_input(target()), 128, 512, 1);
  const GemmScales scales{Scaling::block,
                          Tensor::dense(device().upload(std::vector<float>{1, 2, 4, 8}), {1, 4})};
  const Buffer bias = filled(device(), f32, 1, 128, 5).buffer;
  for (const GemmFixUp fix_up : fix_ups()) {
    for (int splits = fix_up == GemmFixUp::last_block ? 1 : 2; splits <= 4; ++splits) {
      const GemmOptions options{.splits = splits, .fix_up = fix_up};
      const Tensor c = filled(device(), f32, 128, 128, NAN);
      gemm(device(), {ones, ones.transposed(), c, bias}, options);
      EXPECT_TRUE(all_equal(c.buffer, 517)) << options.to_string();
      gemm(device(), {.a = fp8_ones, .b = fp8_ones.transposed(), .c = c, .bias = bias, .a_scales = scales},
           options);
      EXPECT_TRUE(all_equal(c.buffer, 1925)) << options.to_string();
    }
  }
}

TEST_P(GemmStreamK, AGraphOutlivesTheGrowthOfThePlansWorkspace) {
  const auto problem = [&](int rows) {
    return GemmArguments{filled(device(), bf16, rows, 67, 1), filled(device(), bf16, 9, 67, 1).transposed(),
                         filled(device(), f32, rows, 9, NAN)};
  };
  const GemmArguments small = problem(3), large = problem(300);
  const GemmPlan plan(device(), GemmSpec::of(small));
  ASSERT_GT(plan.workspace_bytes(large), 2 * plan.workspace_bytes(small));
  const Stream stream = device().create_stream();
  const Graph graph = stream.capture([&] { plan.run(small, stream); });
  plan.run(large, stream);
  stream.launch(graph);
  EXPECT_TRUE(all_equal(large.c.buffer, 67));
  EXPECT_TRUE(all_equal(small.c.buffer, 67));
}

// On CUDA, a plan's kernels are the nodes of one graph, whose grids then change.
TEST_P(GemmStreamK, APlanOfSeveralKernelsGrowsAndShrinks) {
  const int n = scaled(1024, 64);
  const int k = 259;
  const auto problem = [&](int m) {
    return GemmArguments{filled(device(), bf16, m, k, 1), filled(device(), bf16, n, k, 1).transposed(),
                         filled(device(), f32, m, n, NAN)};
  };
  GemmOptions options = GemmOptions::parse("tile_m=64 tile_n=64 splits=2 fix_up=second-kernel");
  if (target().has(Feature::clusters)) options.cluster_m = 2;
  const GemmPlan plan(device(), GemmSpec::of(problem(128)), options);
  for (const int m : {3, scaled(2000, 200), 130, 3}) {
    const GemmArguments arguments = problem(m);
    plan.run(arguments);
    EXPECT_TRUE(all_equal(arguments.c.buffer, k)) << m;
  }
}

// On Hopper each launch starts while the one before it, which writes its A, still runs.
TEST_P(GemmStreamK, EachLaunchOfAChainSeesAllOfTheOneBefore) {
  const int side = scaled(1024, 64);
  std::vector<double> rotation(static_cast<std::size_t>(side) * side);
  for (int i = 0; i < side; ++i) rotation[i * side + (i + 1) % side] = 1;
  const Tensor b = Tensor::dense(device().upload(bf16, rotation), {side, side});
  const Stream stream = device().create_stream();
  for (const char* options :
       {"tile_m=64 tile_n=64", "splits=2 fix_up=last-block", "splits=2 fix_up=second-kernel"}) {
    const std::array turns = {normal_random(device(), 64, side, 1), filled(device(), bf16, 64, side, NAN)};
    const std::vector<double> before = turns[0].buffer.values();
    const GemmPlan plan(device(), GemmSpec::of({turns[0], b, turns[1]}), GemmOptions::parse(options));
    const int launches = scaled(1000, 2);
    const Graph graph = stream.capture([&] {
      for (int i = 0; i < launches; ++i) plan.run({turns.at(i % 2), b, turns.at(1 - i % 2)}, stream);
    });
    stream.launch(graph);
    const std::vector<double> after = turns[0].buffer.values();
    for (int i = 0; i < 64 * side; ++i)
      ASSERT_EQ(after[i - i % side + (i + launches) % side], before[i]) << options;
  }
}

TEST_P(GemmStreamK, ASmallWorkspaceIsRefused) {
  const Tensor ones = filled(device(), bf16, 64, 256, 1);
  const GemmArguments arguments{.a = ones,
                                .b = ones.transposed(),
                                .c = filled(device(), f32, 64, 64, 0),
                                .workspace = device().allocate(u8, 64)};
  EXPECT_THAT(error_of([&] { gemm(device(), arguments, {.splits = 2, .fix_up = GemmFixUp::last_block}); }),
              testing::HasSubstr("the one given has 64"));
}

}  // namespace
}  // namespace wavesmith::test
