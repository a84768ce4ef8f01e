#include <cmath>
#include <set>

#include "tile/tile_testing.hpp"

namespace wavesmith::test {
namespace {

constexpr int threads = 128;
constexpr int slots = 6;

struct Sizes {
  int rows, columns, steps, batches, workers;
};

// What a step adds to a thread's slot. Unless `scale` is 1, the order of the sums shows in their bits.
Value contribution(const Builder& b, const Value& tile, const Value& step, const Value& scale) {
  std::vector<Value> values(slots);
  for (int slot = 0; slot < slots; ++slot)
    values[slot] = cast((tile * 7 + step * 3 + b.thread_id() + slot) % 11, f32) * scale;
  return concat(values);
}

// Each block of a cluster has tiles of its own. It counts each step in `visits`, and adds finished sums to
// `totals`, so that a tile that is finished twice shows too.
Kernel summing_kernel(const Target& target, const SchedulePolicy& policy, int cluster) {
  const Builder b("schedule", target, {threads, cluster});
  const Value rows = b.param("rows", i32), columns = b.param("columns", i32);
  const Value steps = b.param("steps", i32), batches = b.param("batches", i32);
  const Value scale = b.param("scale", f32);
  const Value visits = b.param("visits", pointer_to(i32)), totals = b.param("totals", pointer_to(f32));
  const ScheduleWorkspace workspace{b.param("counters", pointer_to(i32)),
                                    b.param("partials", pointer_to(f32))};
  const TileSchedule schedule(b, {rows, columns, steps, batches}, policy, workspace);
  const Layout layout = Layout().repeat_slots(slots, Axis::column).repeat_threads(threads, Axis::row);
  schedule.for_each([&](const TileWork& work) {
    const Value tile =
        ((work.batch * rows + work.row) * columns + work.column) * cluster + b.block_id() % cluster;
    const Value flags_hold =
        work.is_first == (work.steps.begin == 0) && work.is_last == (work.steps.end == steps);
    Var sums = b.var(b.constant(vector_of(f32, slots), 0));
    b.for_range(work.steps.begin, work.steps.end, [&](const Value& step) {
      b.when(b.thread_id() == 0 && flags_hold,
             [&] { b.atomic(AtomicOp::add, visits + tile * steps + step, 1); });
      sums += contribution(b, tile, step, scale);
    });
    schedule.when_complete(work, {layout, {}, sums}, [&](const RegisterTile& total) {
      for (int slot = 0; slot < slots; ++slot)
        b.atomic(AtomicOp::add, totals + (tile * threads + b.thread_id()) * slots + slot,
                 total.values[slot] + 1);
    });
  });
  return b.finish();
}

// Launches twice on one workspace, and gives the totals.
std::vector<float> run_twice(const Device& on, const Program& program, const SchedulePolicy& policy,
                             Sizes sizes, float scale) {
  const int cluster = program.kernel().options().cluster;
  const std::size_t tiles = std::size_t{1} * sizes.rows * sizes.columns * sizes.batches * cluster;
  const int blocks = sizes.workers * cluster;
  const bool atomic = policy.reduction == Reduction::atomic;
  const Buffer visits = on.upload(std::vector<int>(tiles * sizes.steps));
  const Buffer totals = on.upload(std::vector<float>(tiles * threads * slots));
  const Buffer counters = on.upload(std::vector<int>(blocks));
  const Buffer partials =
      on.upload(std::vector<float>(policy.partial_sums(blocks, {threads, slots}), atomic ? 0 : NAN));
  for (int launch = 0; launch < 2; ++launch) {
    program.launch({.blocks = blocks}, sizes.rows, sizes.columns, sizes.steps, sizes.batches, scale, visits,
                   totals, counters, partials);
  }
  EXPECT_THAT(visits.download<int>(), testing::Each(2));
  EXPECT_THAT(counters.download<int>(), testing::Each(0));
  if (atomic) {
    EXPECT_THAT(partials.download<float>(), testing::Each(0));
  }
  return totals.download<float>();
}

class TileScheduling : public TileTest {
 protected:
  void check_sizes(const SchedulePolicy& policy, int cluster) {
    const Kernel kernel = summing_kernel(target(), policy, cluster);
    if (policy.partition == Partition::stream_k_tail) expect_compiles(kernel);
    std::vector<Sizes> all = {
        {0, 3, 4, 1, 5}, {2, 3, 0, 1, 4}, {1, 1, 3, 1, 9}, {1, 1, 40, 1, 13}, {2, 2, 1, 1, 3}};
    Dice dice(static_cast<int>(policy.partition) * 10 + static_cast<int>(policy.reduction));
    for (int i = 0; i < sweep(10, 60); ++i)
      all.push_back({dice.between(1, 5), dice.between(1, 3), dice.between(1, 9), dice.between(1, 2),
                     dice.between(1, 17)});
    std::optional<Program> program;
    for (int i = 0; i < std::ssize(all) && !HasFailure(); ++i) {
      const auto [rows, columns, steps, batches, workers] = all[i];
      SCOPED_TRACE(fmt::format("partition {}, reduction {}, {}×{}×{} tiles of {} steps, {} workers of {}",
                               static_cast<int>(policy.partition), static_cast<int>(policy.reduction),
                               batches, rows, columns, steps, workers, cluster));
      std::vector<float> expected(std::size_t{1} * rows * columns * batches * cluster * threads * slots, 2);
      for (int j = 0; j < std::ssize(expected); ++j) {
        for (int step = 0; step < steps; ++step)
          expected[j] += static_cast<float>(
              2 * ((j / slots / threads * 7 + step * 3 + j / slots % threads + j % slots) % 11));
      }
      const Device on = scheduled(i);
      if (!program || on.is_simulated()) program = on.load(kernel);
      EXPECT_TRUE(same_elements(run_twice(on, *program, policy, all[i], 1), expected));
    }
  }
};
WAVESMITH_TEST_EVERYWHERE(TileScheduling);

TEST_P(TileScheduling, EveryStepOfEveryTileIsSummedOnce) {
  check_sizes({.band = 2}, 1);
  for (const Partition partition : {Partition::aligned, Partition::stream_k, Partition::stream_k_tail}) {
    for (const Reduction reduction : {Reduction::ordered, Reduction::atomic})
      check_sizes({partition, 3, reduction, 3}, 1);
  }
}

TEST_P(TileScheduling, OrderedSumsHaveTheSameBitsUnderEverySchedule) {
  const SchedulePolicy policy{.partition = Partition::stream_k};
  const Kernel kernel = summing_kernel(target(), policy, 1);
  std::set<std::vector<float>> results;
  for (int variant = 0; variant < sweep(9, 2); ++variant) {
    const Device on = scheduled(variant);
    results.insert(run_twice(on, on.load(kernel), policy, {1, 2, 50, 1, 23}, 0.1F));
  }
  EXPECT_EQ(results.size(), 1);
}

TEST_P(TileScheduling, StepsCountPastThirtyTwoBits) {
  constexpr std::int64_t rows = 100'003, columns = 70'001, steps = 1'000'003, batches = 3;
  const Builder b("decode", target(), {.threads = 64});
  const TileSchedule schedule(b, {rows, columns, steps, batches}, {.band = 1});
  const TileWork work = schedule.step_at(b.load(b.param("indices", pointer_to(i64)) + b.thread_id()));
  const Value out = b.param("out", pointer_to(i64)) + 8 * b.thread_id();
  int field = 0;
  for (const Operand& value :
       std::vector<Operand>{work.tile, work.batch, work.row, work.column, work.steps.begin, work.steps.end,
                            work.is_first, work.is_last})
    b.store(out + field++, cast(value, i64));

  std::vector<std::int64_t> indices, expected;
  const std::int64_t tiles = batches * rows * columns;
  const std::int64_t run = target().compute_units / target().chiplets, round = target().compute_units;
  for (std::int64_t i = 0; i < 64; ++i) {
    const std::int64_t tile = (tiles - 1) * i / 63;
    const std::int64_t step = std::array<std::int64_t, 3>{steps - 1, 0, 77 * i}.at(i % 3);
    indices.push_back(tile * steps + step);
    const std::int64_t turn = tile / target().chiplets;
    const std::int64_t place = tile < tiles / round * round
                                   ? turn / run * round + tile % target().chiplets * run + turn % run
                                   : tile;
    expected.insert(expected.end(), {tile, place / (rows * columns), place / columns % rows, place % columns,
                                     step, step + 1, step == 0, step == steps - 1});
  }
  const Buffer result = device().allocate(i64, std::ssize(expected));
  device().load(b.finish()).launch({}, device().upload(indices), result);
  EXPECT_TRUE(same_elements(result.download<std::int64_t>(), expected));
}

TEST_P(TileScheduling, TilesAreOrderedForTheChipletsOfTheDevice) {
  constexpr int tiles = 1000;
  const Builder b("order", target(), {.threads = tiles});
  const Value chiplets = b.param("chiplets", i32);
  const TileSchedule schedule(b, {tiles, 1, 1, 1, i32, chiplets}, {.band = 1});
  b.store(b.param("rows", pointer_to(i32)) + b.thread_id(), schedule.step_at(b.thread_id()).row);
  const Program program = device().load(b.finish());
  const int run = target().compute_units / target().chiplets;
  for (const int count : {1, 6, 8}) {
    std::vector<int> expected;
    for (int tile = 0; tile < tiles; ++tile) {
      const int round = count * run, within = tile % round;
      expected.push_back(tile < tiles / round * round ? tile - within + within % count * run + within / count
                                                      : tile);
    }
    const Buffer rows = device().allocate(i32, tiles);
    program.launch({}, count, rows);
    EXPECT_TRUE(same_elements(rows.download<int>(), expected));
  }
}

using TileSchedulingInClusters = TileScheduling;
WAVESMITH_SUITE_NEEDS(TileSchedulingInClusters, clusters);
WAVESMITH_TEST_ON(TileSchedulingInClusters, "sim:sm_90a", "cuda");

TEST_P(TileSchedulingInClusters, EachRankHasItsOwnSums) {
  check_sizes({.partition = Partition::stream_k_tail}, 2);
  check_sizes({.partition = Partition::aligned, .reduction = Reduction::atomic}, 2);
}

TEST(TileSchedulePolicy, LaunchesNoMoreWorkersThanHaveWork) {
  EXPECT_EQ(SchedulePolicy{}.workers(5, 100, 132), 5);
  EXPECT_EQ(SchedulePolicy{}.workers(0, 100, 132), 0);
  EXPECT_EQ((SchedulePolicy{Partition::aligned, 4}).workers(5, 100, 132), 20);
  EXPECT_EQ((SchedulePolicy{Partition::aligned, 4}).workers(5, 3, 132), 15);
  EXPECT_EQ(SchedulePolicy{Partition::stream_k}.workers(5, 0, 132), 5);
  EXPECT_EQ(SchedulePolicy{Partition::stream_k}.workers(1LL << 62, 1LL << 30, 132), 132);
}

TEST(TileScheduleErrors, SharingTilesNeedsAWorkspaceAndWholeF32Sums) {
  const Builder b("refused", Target::named("gfx942"), {.threads = threads});
  const ScheduleWorkspace workspace{b.param("counters", pointer_to(i32)),
                                    b.param("partials", pointer_to(f32))};
  EXPECT_THAT(error_of([&] { TileSchedule(b, {1, 1, 1}, {Partition::stream_k}); }),
              AllOf(HasSubstr("schedule_test.cpp"), HasSubstr("need a workspace")));
  EXPECT_THAT(error_of([&] { TileSchedule(b, {1, 1, 1}, {Partition::aligned, 0}, workspace); }),
              HasSubstr("`splits` must be at least 1"));
  const TileSchedule schedule(b, {1, 1, 8}, {Partition::stream_k}, workspace);
  const RegisterTile sums{Layout().repeat_slots(4, Axis::column).repeat_threads(threads, Axis::row),
                          {},
                          b.constant(vector_of(f32, 4), 0)};
  const auto refusal = [&](const RegisterTile& tile) {
    return error_of([&] { schedule.when_complete(schedule.step_at(0), tile, [](const RegisterTile&) {}); });
  };
  EXPECT_THAT(refusal(cast(sums, f16)), HasSubstr("must be f32"));
  EXPECT_THAT(refusal(sums.part(0, 2)), HasSubstr("Pass the whole accumulator"));
}

}  // namespace
}  // namespace wavesmith::test
