// A long launch goes to several threads, and nothing but its time may show that.
#include <cstdlib>

#include "common/devices.hpp"
#include "sim/bench.hpp"

namespace wavesmith::test {
namespace {

using testing::HasSubstr;

class SimulatorThreads : public testing::TestWithParam<std::string> {
 protected:
  static constexpr int blocks = 300;

  void TearDown() override { unsetenv("WAVESMITH_SIM_THREADS"); }

  static const Target& target() { return Target::named(GetParam().substr(4)); }

  // The array starts as poison, so that threads meet on pages that nothing has touched.
  static std::vector<int> run_on(const char* threads, const Kernel& kernel, int size,
                                 SimOptions options = {}) {
    setenv("WAVESMITH_SIM_THREADS", threads, 1);
    const Device device = Device::open(GetParam(), {.sim = std::move(options)});
    const Buffer buffer = device.allocate(i32, size);
    device.load(kernel).launch({.blocks = blocks}, buffer);
    return buffer.download<int>();
  }
};

TEST_P(SimulatorThreads, EveryBlockRunsOnce) {
  const Bench k(target());
  const Value index = k.b.block_id() * 256 + k.t;
  k.b.store(k.memory + index, k.b.load(k.memory + index) + index);
  const std::vector<int> found = run_on("5", k.b.finish(), blocks * 256);
  for (int i = 0; i < blocks * 256; ++i) ASSERT_EQ(found[i], i - 1);
}

TEST_P(SimulatorThreads, ARaceWithinABlockEndsAlikeOnAnyNumber) {
  const Bench k(target());
  const Value slots = k.b.shared("slots", i32, 256);
  k.b.store(slots + k.t, k.t);
  k.b.store(k.memory + k.b.block_id() * 256 + k.t, k.b.load(slots + (k.t + 64) % 256));
  const Kernel kernel = k.b.finish();
  const std::vector<int> alone = run_on("1", kernel, blocks * 256);
  EXPECT_THAT(alone, testing::AllOf(testing::Contains(-1), testing::Contains(64)));
  EXPECT_EQ(run_on("4", kernel, blocks * 256), alone);
}

TEST_P(SimulatorThreads, AtomicsKeepALaunchOnOneThread) {
  const Bench k(target());
  k.b.store(k.memory + 2 + k.b.atomic(AtomicOp::add, k.memory, 1), k.b.block_id());
  const Kernel kernel = k.b.finish();
  const std::vector<int> alone = run_on("1", kernel, 1 + blocks * 256);
  EXPECT_EQ(alone[0], blocks * 256 - 1);
  EXPECT_EQ(run_on("4", kernel, 1 + blocks * 256), alone);
}

TEST_P(SimulatorThreads, TheLowestBlocksFaultIsReported) {
  const Bench k(target());
  k.b.store(k.memory + k.b.block_id(), 0);
  const Kernel kernel = k.b.finish();
  EXPECT_THAT(error_of([&] { run_on("8", kernel, 250); }, Error::Kind::fault), HasSubstr("of block 250 of"));
  EXPECT_THAT(error_of([&] { run_on("many", kernel, blocks); }), HasSubstr("WAVESMITH_SIM_THREADS must be"));
}

TEST_P(SimulatorThreads, AnInterruptEndsEveryThread) {
  const Bench k(target());
  const Value own = k.memory + k.b.block_id() * 256 + k.t;
  k.b.for_range(0, select(k.b.block_id() < 200, k.b.constant(i32, 0), INT32_MAX), 1, [&](const Value& pass) {
    k.b.store(own, pass);
    k.b.barrier();
  });
  int calls = 0;
  const SimOptions options = {.max_loop_passes = INT64_MAX, .check_interrupt = [&] {
                                if (++calls == 4) throw Error("interrupted.");
                              }};
  EXPECT_THAT(error_of([&] { run_on("3", k.b.finish(), blocks * 256, options); }), HasSubstr("interrupted."));
}

INSTANTIATE_TEST_SUITE_P(Simulators, SimulatorThreads, testing::Values("sim:sm_90a", "emu:gfx950"),
                         [](const auto& tested) { return tested.param.substr(0, 3); });

}  // namespace
}  // namespace wavesmith::test
