// What a report holds besides the fault itself, and right kernels that a simpler checker would blame.
#include "sim/bench.hpp"

namespace wavesmith::test {
namespace {

using testing::IsEmpty;
using testing::SizeIs;

CheckReport checked(const Bench& k, int blocks = 1, int launches = 1) {
  const Kernel kernel = k.b.finish();
  return check(k.b.target(), [&](const Device& device) {
    const Buffer memory = device.upload(std::vector(1 << 16, 0));
    for (int launch = 0; launch < launches; ++launch) device.load(kernel).launch({.blocks = blocks}, memory);
  });
}

LineProfile profile_of(const CheckReport& report, const std::string& line) {
  for (const LineProfile& profile : report.profile) {
    if (profile.where.to_string() == line) return profile;
  }
  ADD_FAILURE() << "no profile for " << line;
  return {};
}

using Checker = OnDevice;

TEST_P(Checker, APairOfLinesIsReportedOnce) {
  Bench k(target());
  const Value tile = k.b.shared("tile", i32, 256);
  k.b.for_range(0, 10, [&](const Value& step) {
    k.b.store(tile + k.t, step);
    k.b.load(tile + (k.t ^ 64));
    k.b.load(tile + (k.t ^ 128));
  });
  EXPECT_THAT(checked(k, 5).findings, SizeIs(2));
}

TEST_P(Checker, ATilesPlaceIsGivenByStageRowAndColumns) {
  Bench k(target());
  const SharedTile tiles(k.b, "a_tile", {.element = bf16, .shape = {16, 64}}, 2);
  const Value place = tiles.stage(1).at(11, 24);
  k.b.when(k.t == 0 || k.t == 64,
           [&] { k.b.store(place, k.b.constant(vector_of(bf16, 8), cast(k.t, bf16))); });
  k.b.when(k.t == 0, [&] { k.b.load(tiles.at(3, 8), 8); });
  expect_parts(testing::PrintToString(checked(k)),
               {"race on shared \"a_tile\" [stage 1, row 11, columns 24-31] in block 0",
                "read of shared \"a_tile\" [stage 0, row 3, columns 8-15]"});
}

TEST_P(Checker, OneLineMayWriteTheSameValueFromEverywhere) {
  Bench k(target());
  k.b.for_range(0, 3, [&](const Value&) { k.b.store(k.memory, 1); });
  EXPECT_THAT(checked(k, 2000).findings, IsEmpty());
}

TEST_P(Checker, AKernelsEndOrdersItBeforeTheNext) {
  Bench k(target());
  const Value own = k.memory + k.b.global_thread_id();
  k.b.store(own, k.b.load(own) + 1);
  EXPECT_THAT(checked(k, 4, 2).findings, IsEmpty());
}

TEST_P(Checker, NeighbouringBytesDoNotRace) {
  Bench k(target());
  k.b.store(k.b.shared("bytes", u8, 256) + k.t % 4 * 64 + k.t / 4, cast(k.t, u8));
  EXPECT_THAT(checked(k).findings, IsEmpty());
}

TEST_P(Checker, ALockOrdersWhatItGuards) {
  Bench k(target(), {.threads = 128});
  k.b.when(k.b.lane_id() == 0, [&] {
    k.b.while_loop([&] { return k.b.compare_exchange(k.memory, 0, 1, {Order::acquire}) != 0; }, nullptr);
    k.b.store(k.memory + 1, k.b.load(k.memory + 1) + 1);
    k.b.atomic_store(k.memory, 0, {Order::release});
  });
  EXPECT_THAT(checked(k, 6).findings, IsEmpty());
}

// Clocks that were arrays would need gigabytes here.
TEST_P(Checker, OrderPassesAlongAChainOfManyBlocks) {
  constexpr int blocks = 20'000;
  for (const Order order : {Order::acq_rel, Order::release}) {
    Bench k(target(), {.threads = 1});
    k.b.store(k.memory + 1 + k.b.block_id(), 1);
    k.b.when(k.b.atomic(AtomicOp::add, k.memory, 1, {order}) == blocks - 1,
             [&] { k.b.for_range(0, blocks, [&](const Value& block) { k.b.load(k.memory + 1 + block); }); });
    EXPECT_THAT(checked(k, blocks).findings, SizeIs(order == Order::acq_rel ? 0 : 1));
  }
}

TEST_P(Checker, GlobalBytesMoveInWholeSectors) {
  const int lanes = target().wave_size;
  Bench k(target(), {.threads = lanes});
  const std::string dense = LINE_OF(k.b.load(k.memory + k.t * 4, 4));
  const std::string sparse = LINE_OF(k.b.load(k.memory + k.t * 32));
  const std::string shifted = LINE_OF(k.b.load(k.memory + k.t + 1));
  const std::string broadcast = LINE_OF(k.b.load(k.memory));
  const CheckReport report = checked(k, 3);
  const auto expect_bytes = [&](const std::string& line, int used, int moved) {
    EXPECT_EQ(profile_of(report, line).global_bytes_used, 3 * used) << line;
    EXPECT_EQ(profile_of(report, line).global_bytes_moved, 3 * moved) << line;
  };
  const int sector = target().is_amd() ? 128 : 32;
  expect_bytes(dense, 16 * lanes, 16 * lanes);
  expect_bytes(sparse, 4 * lanes, sector * lanes);
  expect_bytes(shifted, 4 * lanes, 4 * lanes + sector);
  expect_bytes(broadcast, 4, sector);
}

TEST_P(Checker, MatrixInstructionsAreCountedForEachWave) {
  const int lanes = target().wave_size;
  const MatrixInstruction form = target().matrix_instructions[0];
  Bench k(target(), {.threads = 2 * lanes});
  const auto zeros = [&](Scalar type, int elements) {
    return k.b.constant(vector_of(type, elements / lanes), 0);
  };
  const Value a = zeros(form.input, form.m * form.k);
  const Value w = zeros(form.input, form.k * form.n);
  Var sums = k.b.var(zeros(f32, form.m * form.n));
  std::string line;
  k.b.for_range(0, 5, [&](const Value&) { line = LINE_OF(sums = mma(form, a, w, sums)); });
  k.b.store(k.memory + k.t, cast(sums.value()[0], i32));
  EXPECT_EQ(profile_of(checked(k), line).matrix_instructions, 10);
}

WAVESMITH_TEST_ON_SIMULATORS(Checker);

TEST(CheckerOnHopper, AWarpgroupsWgmmaCountsOnce) {
  Bench k(Target::named("sm_90a"), {.threads = 256});
  const Value tile = k.b.shared("tile", i32, 2048, 1024);
  k.b.store(tile + k.t * 8, k.b.constant(vector_of(i32, 8), 0));
  hopper::fence_async_proxy(k.b);
  k.b.barrier();
  const Value descriptor = hopper::matrix_descriptor(tile, {});
  Value sums = hopper::wgmma_fence(k.b, {k.b.constant(vector_of(f32, 4), 0)})[0];
  const std::string line = LINE_OF(sums = hopper::wgmma(sums, descriptor, descriptor));
  hopper::wgmma_commit(k.b);
  hopper::wgmma_wait(k.b, 0, {sums});
  EXPECT_EQ(profile_of(checked(k), line).matrix_instructions, 2);
}

TEST(CheckerBanks, ConflictsFollowEachChipsPhases) {
  struct Pattern {
    const char* chip;
    SharedAccess access;
    int words;
    int stride_words;
    int phases;
    int conflicts;
    bool assumed;
  };
  using enum SharedAccess;
  const std::vector<Pattern> patterns = {
      {"sm_90a", read, 1, 1, 1, 0, false},   {"sm_90a", read, 1, 0, 1, 0, false},
      {"sm_90a", read, 1, 2, 1, 1, false},   {"sm_90a", read, 1, 32, 1, 31, false},
      {"sm_90a", read, 1, 33, 1, 0, false},  {"sm_90a", write, 2, 2, 2, 0, false},
      {"sm_90a", read, 4, 4, 4, 0, false},   {"sm_90a", write, 4, 32, 4, 28, false},
      {"gfx942", read, 1, 1, 2, 0, true},    {"gfx942", read, 1, 32, 2, 62, true},
      {"gfx942", read, 4, 4, 8, 0, true},    {"gfx942", read, 4, 32, 8, 56, true},
      {"gfx950", read, 2, 2, 2, 0, false},   {"gfx950", write, 2, 2, 4, 0, false},
      {"gfx950", read, 4, 4, 4, 0, false},   {"gfx950", read, 4, 32, 4, 28, false},
      {"gfx950", read, 4, 64, 4, 60, false}, {"gfx950", write, 4, 4, 8, 0, true},
  };
  for (const Pattern& pattern : patterns) {
    SCOPED_TRACE(testing::Message() << "pattern " << &pattern - patterns.data());
    const Target& target = Target::named(pattern.chip);
    Bench k(target, {.threads = target.wave_size});
    const Value place = k.b.shared("tile", i32, 4096) + k.t * pattern.stride_words;
    const std::string store = LINE_OF(k.b.store(place, k.b.constant(vector_of(i32, pattern.words), 1)));
    k.b.barrier();
    const std::string load = LINE_OF(k.b.load(place, pattern.words));
    const LineProfile line = profile_of(checked(k), pattern.access == read ? load : store);
    EXPECT_EQ(line.shared_instructions, 1);
    EXPECT_EQ(line.shared_phases, pattern.phases);
    EXPECT_EQ(line.bank_conflicts, pattern.conflicts);
    EXPECT_EQ(line.phases_assumed, pattern.assumed);
  }
}

}  // namespace
}  // namespace wavesmith::test
