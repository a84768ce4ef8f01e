// Misuse of Hopper's asynchronous units, which the chip would mostly let pass.
#include "sim/bench.hpp"

namespace wavesmith::test {
namespace {

using namespace hopper;

Bench on_hopper(KernelOptions options) { return Bench(Target::named("sm_90a"), options); }

// One thread, a barrier for one arrival, and a box of 4 rows of 64 bytes.
class SimulatedTma : public testing::Test {
 public:
  SimulatedTma() { mbarrier_init(landed, 1); }

  Bench k = on_hopper({.threads = 1});
  const TensorMap map = tensor_map(k.b.tensor_param("rows", {.element = i32, .alignment = 16}), {4, 16});
  const Value tile = k.b.shared("tile", i32, 96, 128);
  const Value landed = k.b.shared("landed", u64, 1);
};

TEST_F(SimulatedTma, ALoadLandsAtItsWait) {
  mbarrier_arrive(landed, 256);
  tma_load(tile, map, {0, 0}, landed);
  k.b.barrier();
  k.b.store(k.memory + 64, k.b.load(tile));
  mbarrier_wait(landed, 0);
  k.b.store(k.memory + 65, k.b.load(tile));
  const std::vector<int> late = k.run(std::vector(80, 4));
  EXPECT_THAT(std::span(late).subspan(64, 2), testing::ElementsAre(-1, 4));
  EXPECT_THAT(k.run(std::vector(80, 4), 1, {.copies_land_early = true}), testing::Each(4));
}

TEST_F(SimulatedTma, AStoreReadsItsTileAtItsWait) {
  k.b.store(tile, 1);
  fence_async_proxy(k.b);
  tma_store(tile, map, {0, 0});
  tma_store_commit(k.b);
  k.b.store(tile, 2);
  tma_store_wait(k.b, 0);
  EXPECT_EQ(k.run(std::vector(64, 0))[0], 2);
  EXPECT_EQ(k.run(std::vector(64, 0), 1, {.copies_land_early = true})[0], 1);
}

TEST_F(SimulatedTma, AWrongByteCountIsADeadlockThatGivesTheShortfall) {
  mbarrier_arrive(landed, 272);
  tma_load(tile, map, {0, 0}, landed);
  const std::string line = LINE_OF(mbarrier_wait(landed, 0));
  expect_parts(k.fault(), {"deadlock", line, "lacks 0 of 1 arrivals and 16 bytes"});
}

TEST_F(SimulatedTma, TheWrongParityIsADeadlock) {
  mbarrier_wait(landed, 1);
  mbarrier_arrive(landed);
  const std::string line = LINE_OF(mbarrier_wait(landed, 1));
  expect_parts(k.fault(), {"deadlock", line, "lacks 1 of 1 arrivals"});
}

TEST_F(SimulatedTma, ABarrierMustBeInitialised) {
  const std::string line = LINE_OF(mbarrier_arrive(k.b.shared("other", u64, 1)));
  expect_parts(k.fault(), {line, "not initialised"});
}

TEST_F(SimulatedTma, ABoxMustFitItsArray) {
  const std::string line = LINE_OF(tma_load(tile + 64, map, {0, 0}, landed));
  expect_parts(k.fault(), {line, "256 bytes at offset 256 of shared \"tile\""});
}

TEST_F(SimulatedTma, ABoxMustBeAlignedInSharedMemory) {
  tma_load(tile + 4, map, {0, 0}, landed);
  expect_parts(k.fault(), {"misaligned", "128"});
}

TEST_F(SimulatedTma, ABoxMustBeAlignedAlongItsRows) {
  tma_load(tile, map, {0, 1}, landed);
  expect_parts(k.fault(), {"misaligned", "corner"});
}

TEST_F(SimulatedTma, AMaskOfRanksThatIsComputedMustNameABlock) {
  const std::string line = LINE_OF(tma_load(tile, map, {0, 0}, landed, k.b.thread_id()));
  expect_parts(k.fault(), {line, "goes to no block"});
}

TEST_F(SimulatedTma, AMaskOfRanksThatIsComputedMustStayInTheCluster) {
  const std::string line = LINE_OF(tma_load(tile, map, {0, 0}, landed, k.b.thread_id() + 2));
  expect_parts(k.fault(), {line, "has no rank 1"});
}

TEST_F(SimulatedTma, AKernelCannotEndDuringALoad) {
  mbarrier_arrive(landed, 256);
  tma_load(tile, map, {0, 0}, landed);
  expect_parts(k.fault(), {"TMA load into it is in flight"});
}

TEST_F(SimulatedTma, AWaitCoversOnlyCommittedStores) {
  tma_store(tile, map, {0, 0});
  tma_store_wait(k.b, 0);
  expect_parts(k.fault(), {"TMA store still reads", "Commit it"});
}

// One wgmma has been started.
class SimulatedWgmma : public testing::Test {
 public:
  SimulatedWgmma() {
    k.b.store(tile + k.t * 16, k.b.constant(vector_of(i32, 16), 0));
    fence_async_proxy(k.b);
    k.b.barrier();
    sums = wgmma(wgmma_fence(k.b, {k.b.constant(vector_of(f32, 4), 3)})[0], descriptor, descriptor);
  }

  void use(const Value& result) const { k.b.store(k.memory, cast(result[0], i32)); }

  Bench k = on_hopper({.threads = 128});
  const Value tile = k.b.shared("tile", i32, 2048, 1024);
  const Value descriptor = matrix_descriptor(tile, {});
  Value sums;
};

TEST_F(SimulatedWgmma, ItsResultIsReadyOnceItsGroupIsWaitedFor) {
  wgmma_commit(k.b);
  wgmma_commit(k.b);
  use(wgmma_wait(k.b, 1, {sums})[0]);
  EXPECT_THAT(k.run({0}), testing::ElementsAre(3));
}

TEST_F(SimulatedWgmma, ItsResultCannotBypassTheWait) {
  wgmma_commit(k.b);
  wgmma_wait(k.b, 0);
  use(sums);
  expect_parts(k.fault(), {"may still be in flight", "what `wgmma_wait` returns"});
}

TEST_F(SimulatedWgmma, AWaitThatLeavesItsGroupInFlightDoesNotCount) {
  wgmma_commit(k.b);
  use(wgmma_wait(k.b, 1, {sums})[0]);
  expect_parts(k.fault(), {"may still be in flight"});
}

TEST_F(SimulatedWgmma, AWaitWithoutACommitDoesNotCount) {
  use(wgmma_wait(k.b, 0, {sums})[0]);
  expect_parts(k.fault(), {"may still be in flight"});
}

TEST_F(SimulatedWgmma, ItsTileCannotBeOverwrittenBeforeTheWait) {
  wgmma_commit(k.b);
  k.b.barrier();
  k.b.store(tile, 1);
  const std::string line = LINE_OF(wgmma_wait(k.b, 0, {sums}));
  expect_parts(k.fault(), {line, "overwritten while the wgmma at hopper_test.cpp:"});
}

TEST(SimulatedHopper, AWgmmaNeedsAFence) {
  Bench k = on_hopper({.threads = 128});
  const Value descriptor = matrix_descriptor(k.b.shared("tile", bf16, 4096, 1024), {});
  const std::string line = LINE_OF(wgmma(k.b.constant(vector_of(f32, 4), 0), descriptor, descriptor));
  expect_parts(k.fault(), {line, "`wgmma_fence`"});
}

TEST(SimulatedHopper, AskingForMoreRegistersThanWereGivenBackIsADeadlock) {
  Bench k = on_hopper({.threads = 384});
  const std::string line =
      LINE_OF(k.b.when(k.b.wave_id() < 4, [&] { set_registers(k.b, 40); }, [&] { set_registers(k.b, 240); }));
  expect_parts(k.fault(), {"deadlock", line, "waiting for registers"});
}

TEST(SimulatedHopper, AKernelThatStartsEarlyWaitsBeforeItTouchesGlobalMemory) {
  Bench k = on_hopper({.threads = 64});
  k.b.when(k.b.wave_id() == 0, [&] { wait_for_previous_kernel(k.b); });
  const std::string line = LINE_OF(k.b.store(k.memory + k.t, 1));
  expect_parts(k.fault(), {line, "previous kernel may still be running", "wave 1"});
}

TEST(SimulatedHopper, APeerMustExistAndStillRun) {
  Bench absent = on_hopper({.threads = 32, .cluster = 2});
  absent.b.load(map_to_rank(absent.b.shared("slot", i32, 1), 2));
  expect_parts(absent.fault(2), {"no rank 2"});
  Bench ended = on_hopper({.threads = 32, .cluster = 2});
  const Value slot = map_to_rank(ended.b.shared("slot", i32, 1), 0);
  ended.b.for_range(0, cluster_rank(ended.b) * 10000, [&](const Value&) { ended.b.load(slot); });
  expect_parts(ended.fault(2), {"block 0, which has ended", "`cluster_barrier`"});
}

TEST(SimulatedHopper, WavesMustAgreeOnANamedBarriersCount) {
  Bench k = on_hopper({.threads = 128});
  k.b.when(k.b.wave_id() == 0, [&] { named_barrier(k.b, 1, 64); }, [&] { named_barrier(k.b, 1, 128); });
  expect_parts(k.fault(), {"where others expect"});
}

}  // namespace
}  // namespace wavesmith::test
