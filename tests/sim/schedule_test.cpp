// The order of blocks, waves and copies: as hostile as the program allows, and the same for the same seed.
#include <numeric>
#include <set>

#include "conformance/probe.hpp"
#include "sim/bench.hpp"

namespace wavesmith::test {
namespace {

using testing::Each;
using testing::ElementsAre;

class Schedules : public OnDevice {
 protected:
  // One word a thread, as a group of its own.
  static void copy(const Bench& k, const Value& to, const Value& from) {
    if (k.b.target().is_amd()) return amd::global_load_to_lds(to + k.b.wave_id() * 64, from + k.t, 4);
    hopper::copy_async(to + k.t, from + k.t, 4);
    hopper::copy_commit(k.b);
  }
  static void wait(const Bench& k, int in_flight) {
    k.b.target().is_amd() ? amd::wait_lds_copies(k.b, in_flight) : hopper::copy_wait(k.b, in_flight);
  }
};

TEST_P(Schedules, ASeedPicksTheOrderAndEveryBlockRunsOnce) {
  Bench k(target(), {.threads = 1});
  const Value block = (k.b.block_id(2) * 3 + k.b.block_id(1)) * 4 + k.b.block_id(0);
  k.b.store(k.memory + k.b.atomic(AtomicOp::add, k.memory + 24, 1), block);
  const auto order = [&](std::uint64_t seed, int resident) {
    return k.run(std::vector(25, 0), {4, 3, 2}, {.seed = seed, .resident = resident});
  };
  std::vector<int> by_id(25);
  std::iota(by_id.begin(), by_id.end(), 0);
  EXPECT_EQ(order(0, 1), by_id);
  std::set<std::vector<int>> orders;
  for (std::uint64_t seed = 1; seed <= 10; ++seed) {
    EXPECT_THAT(order(seed, 0), testing::UnorderedElementsAreArray(by_id));
    EXPECT_EQ(order(seed, 0), order(seed, 0));
    orders.insert(order(seed, 0));
  }
  EXPECT_GE(orders.size(), 8);
}

TEST_P(Schedules, AMissingBarrierShowsUnderSomeSeed) {
  Bench k(target());
  const Value slots = k.b.shared("slots", i32, 256);
  k.b.store(slots + k.t, 1);
  k.b.store(k.memory + k.t, k.b.load(slots + (k.t + 64) % 256));
  std::set<std::vector<int>> results;
  for (std::uint64_t seed = 0; seed < 8; ++seed)
    results.insert(k.run(std::vector(256, 0), 1, {.seed = seed}));
  EXPECT_GT(results.size(), 1);
  EXPECT_THAT(results, testing::Contains(testing::Contains(-1)));
}

TEST_P(Schedules, BarriersPairByCountAndNotByLine) {
  Bench k(target());
  const Value slot = k.b.shared("slot", i32, 1);
  k.b.when(
      k.b.wave_id() == 1,
      [&] {
        k.b.store(slot, 6);
        k.b.barrier();
      },
      [&] {
        k.b.barrier();
        k.b.store(k.memory, k.b.load(slot));
      });
  for (std::uint64_t seed = 0; seed < 4; ++seed) EXPECT_THAT(k.run({0}, 1, {.seed = seed}), ElementsAre(6));
}

TEST_P(Schedules, DataIsCompleteOnceItsFlagIsAcquired) {
  Bench k(target());
  const Builder& b = k.b;
  const Value flag = k.memory + 256;
  const auto write = [&] {
    b.store(k.memory + k.t, 7);
    b.barrier();
    b.when(k.t == 0, [&] { b.atomic_store(flag, 1, {Order::release}); });
  };
  const auto sum = [&] {
    b.when(k.t == 0,
           [&] { b.while_loop([&] { return b.atomic_load(flag, {Order::acquire}) == 0; }, nullptr); });
    b.barrier();
    b.atomic(AtomicOp::add, k.memory + 257, b.load(k.memory + k.t));
  };
  b.when(b.block_id() == 0, write, sum);
  for (std::uint64_t seed = 0; seed < 20; ++seed)
    EXPECT_EQ(k.run(std::vector(258, 0), 2, {.seed = seed}).back(), 1792);
}

TEST_P(Schedules, ALockIsNotTakenForADeadlock) {
  Bench k(target(), {.threads = 128});
  const Builder& b = k.b;
  b.when(b.lane_id() == 0, [&] {
    b.while_loop([&] { return b.compare_exchange(k.memory, 0, 1, {Order::acquire}) != 0; }, nullptr);
    b.store(k.memory + 1, b.load(k.memory + 1) + 1);
    b.atomic_store(k.memory, 0, {Order::release});
  });
  for (std::uint64_t seed = 0; seed < 8; ++seed)
    EXPECT_THAT(k.run({0, 0}, 10, {.seed = seed}), ElementsAre(0, 1280 / target().wave_size));
}

TEST_P(Schedules, ASpinThatCountsItsPassesStillLetsTheWholeGridIn) {
  Bench k(target(), {.threads = 1});
  Var passes = k.b.var(0);
  k.b.atomic(AtomicOp::add, k.memory, 1);
  k.b.while_loop([&] { return k.b.atomic_load(k.memory) < 12; }, [&] { passes += 1; });
  EXPECT_THAT(k.run({0}, 12), ElementsAre(12));
}

TEST_P(Schedules, ACopyLandsOnlyWhenItIsWaitedFor) {
  Bench k(target());
  const Value tiles = k.b.shared("tiles", i32, 512);
  const auto observe = [&](int slot) {
    k.b.when(k.t == 255,
             [&] { k.b.store(k.memory + 256 + 2 * slot, concat({k.b.load(tiles), k.b.load(tiles + 256)})); });
    k.b.barrier_keeping_copies();
  };
  copy(k, tiles, k.memory);
  copy(k, tiles + 256, k.memory);
  k.b.barrier_keeping_copies();
  observe(0);
  wait(k, 1);
  k.b.barrier_keeping_copies();
  observe(1);
  k.b.barrier();
  observe(2);
  const std::vector<int> late = k.run(std::vector(262, 4));
  EXPECT_THAT(std::span(late).subspan(256), ElementsAre(-1, -1, 4, -1, 4, 4));
  EXPECT_THAT(k.run(std::vector(262, 4), 1, {.copies_land_early = true}), Each(4));
}

TEST_P(Schedules, ACopySpoilsItsDestinationAtOnce) {
  Bench k(target());
  const Value tile = k.b.shared("tile", i32, 256);
  k.b.store(tile + k.t, 9);
  copy(k, tile, k.memory);
  k.b.store(k.memory + 256 + k.t, k.b.load(tile + k.t));
  wait(k, 0);
  EXPECT_EQ(k.run(std::vector(512, 4)).back(), -1);
}

TEST_P(Schedules, MaskedLanesOfACopyWriteZeros) {
  Bench k(target());
  const Value tile = k.b.shared("tile", i32, 256);
  k.b.store(tile + k.t, 9);
  k.b.barrier();
  if (target().is_amd()) {
    const Value offset = select(k.t < 100, cast(4 * k.t, u32), amd::out_of_range);
    amd::buffer_load_to_lds(tile + k.b.wave_id() * 64, {k.memory, 1024}, offset, 4);
  } else {
    hopper::copy_async(tile + k.t, k.memory + k.t, 4, k.t < 100);
  }
  k.b.barrier();
  k.b.atomic(AtomicOp::add, k.memory + 256, k.b.load(tile + k.t));
  std::vector<int> ones(257, 1);
  ones.back() = 0;
  for (const bool early : {false, true}) EXPECT_EQ(k.run(ones, 1, {.copies_land_early = early}).back(), 100);
}

TEST_P(Schedules, RandomControlFlowAgreesWithTheHost) {
  for (std::uint64_t seed = 100; seed < (is_long_run() ? 5000 : 250); ++seed) {
    const Probe probe(random_control_flow(seed), target());
    ASSERT_EQ(probe.differences(probe.run(device().name(), {.seed = seed}), probe.expected()), "")
        << "seed " << seed;
  }
}

WAVESMITH_TEST_ON_SIMULATORS(Schedules);

}  // namespace
}  // namespace wavesmith::test
