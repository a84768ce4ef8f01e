#include <numeric>

#include "tile/tile_testing.hpp"

namespace wavesmith::test {
namespace {

struct LoopCase {
  bool counted = false;
  Taker taker = Taker::block;
  int threads = 256;
  int increment = 1;
  bool own_slot = false;
};

// Every thread that gets an item adds 1 to it, so a wave that misses a ticket, or sees one twice, shows.
Kernel tally_kernel(const Target& target, const LoopCase& loop) {
  const Builder b("tally", target, {.threads = loop.threads});
  const Value tallies = b.param("tallies", pointer_to(i32));
  const Value count = b.param("count", i64);
  const WorkCounter counter{b.param("counters", pointer_to(i64)), 1, loop.increment, loop.taker,
                            loop.own_slot ? b.shared("slot", i64, 1) : Value()};
  const auto body = [&](const Value& item) { b.atomic(AtomicOp::add, tallies + item, 1); };
  loop.counted ? persistent_loop(b, count, counter, body) : persistent_loop(b, count, body, loop.taker);
  return b.finish();
}

using TilePersistence = TileTest;
WAVESMITH_TEST_EVERYWHERE(TilePersistence);

TEST_P(TilePersistence, NoItemIsDroppedOrRepeatedInAnyLaunch) {
  const std::vector<LoopCase> loops = {{false, Taker::block},
                                       {false, Taker::thread},
                                       {true, Taker::block},
                                       {true, Taker::block, target().wave_size, 3},
                                       {true, Taker::block, 100, 7, true},
                                       {true, Taker::block, 20},
                                       {true, Taker::thread, 96, 2}};
  int variant = 0;
  for (const LoopCase& loop : loops) {
    const Kernel kernel = tally_kernel(target(), loop);
    expect_compiles(kernel);
    const Device on = scheduled(++variant);
    const Program program = on.load(kernel);
    const Buffer counters = on.upload(std::vector<std::int64_t>{-1, 0, -1});
    for (const int count : {1000, 0, 3, -5}) {
      SCOPED_TRACE(fmt::format("loop {}, {} items", variant, count));
      std::vector<int> expected(std::max(count, 0), 3 * (loop.taker == Taker::block ? loop.threads : 1));
      expected.push_back(0);
      const Buffer tallies = on.upload(std::vector<int>(expected.size()));
      for (int launch = 0; launch < 3; ++launch) program.launch({.blocks = 7}, tallies, count, counters);
      EXPECT_TRUE(same_elements(tallies.download<int>(), expected));
      EXPECT_THAT(counters.download<std::int64_t>(), testing::ElementsAre(-1, 0, -1));
    }
  }
}

TEST_P(TilePersistence, EachRowOfTheGridMayHaveItsOwnCounter) {
  const Builder b("rows", target(), {.threads = 128});
  const Value tallies = b.param("tallies", pointer_to(i32)) + b.block_id(1) * 10;
  const WorkCounter counter{
      .counters = b.param("counters", pointer_to(i64)), .index = b.block_id(1), .blocks = b.grid_size(0)};
  persistent_loop(b, 10, counter, [&](const Value& item) { b.atomic(AtomicOp::add, tallies + item, 1); });
  const Device on = scheduled(5);
  const Buffer result = on.upload(std::vector<int>(30));
  const Buffer counters = on.upload(std::vector<std::int64_t>(3));
  on.load(b.finish()).launch({.blocks = {4, 3}}, result, counters);
  EXPECT_THAT(result.download<int>(), testing::Each(128));
  EXPECT_THAT(counters.download<std::int64_t>(), testing::Each(0));
}

TEST_P(TilePersistence, AFastWaveDoesNotOverwriteATicketThatASlowOneHasYetToRead) {
  constexpr int blocks = 3, fetches = 4, threads = 256;
  constexpr std::int64_t start = 1LL << 40;
  const Builder b("fetches", target(), {.threads = threads});
  const Value out = b.param("out", pointer_to(i64)) + b.block_id() * (fetches * threads) + b.thread_id();
  const WorkCounter counter{.counters = b.param("counter", pointer_to(i64)), .increment = 5};
  b.for_range(0, fetches, [&](const Value& i) { b.store(out + i * threads, fetch_work(b, counter)); });
  const Kernel kernel = b.finish();
  for (int variant = 0; variant < sweep(8, 1); ++variant) {
    const Device on = scheduled(variant);
    std::vector<std::int64_t> expected(std::size_t{blocks} * fetches * threads);
    for (int i = 0; i < std::ssize(expected); ++i) expected[i] = start + i / threads * 5LL;
    const Buffer result = on.allocate(i64, std::ssize(expected));
    on.load(kernel).launch({.blocks = blocks}, result, on.upload(std::vector{start}));
    std::vector<std::int64_t> tickets = result.download<std::int64_t>();
    for (auto first = tickets.begin(); first != tickets.end(); first += threads)
      EXPECT_EQ(std::count(first, first + threads, *first), threads);
    std::ranges::sort(tickets);
    EXPECT_TRUE(same_elements(tickets, expected));
  }
}

// Block (x, y) writes the order of a grid of x + 1 rows and y + 1 columns.
std::vector<int> all_orders(const Device& device, int side,
                            const std::function<Value(Value index, Value rows, Value columns)>& order) {
  const Builder b("orders", device.target(), {.threads = 64});
  const Value out = b.param("out", pointer_to(i32)) + (b.block_id(0) * side + b.block_id(1)) * (side * side);
  const Value rows = b.block_id(0) + 1, columns = b.block_id(1) + 1;
  b.for_range(b.thread_id(), rows * columns, 64,
              [&](const Value& i) { b.store(out + i, order(i, rows, columns)); });
  const Buffer result = device.allocate(i32, std::int64_t{side} * side * side * side);
  device.load(b.finish()).launch({.blocks = {side, side}}, result);
  std::vector<int> orders = result.download<int>();
  for (int grid = 0; grid < side * side; ++grid) {
    std::vector<int> every(static_cast<std::size_t>(grid / side + 1) * (grid % side + 1));
    std::iota(every.begin(), every.end(), 0);
    EXPECT_TRUE(std::is_permutation(every.begin(), every.end(), &orders[std::size_t{1} * grid * side * side]))
        << grid / side + 1 << "×" << grid % side + 1;
  }
  return orders;
}

TEST_P(TilePersistence, TileOrdersArePermutationsForEverySize) {
  constexpr int side = 14;
  const auto order_of = [&](const std::vector<int>& orders, int rows, int columns) {
    const auto first = orders.begin() + std::ptrdiff_t{(rows - 1) * side + columns - 1} * side * side;
    return std::vector<int>(first, first + std::ptrdiff_t{rows} * columns);
  };
  const auto banded = [&](int band) {
    return all_orders(device(), side, [&](const Value& index, const Value& rows, const Value& columns) {
      const Cell<Value> cell = banded_order(index, rows, columns, band);
      return select(cell.column < columns, cell.row * columns + cell.column, -1);
    });
  };
  const auto by_chiplet = [&](int chiplets, int run) {
    return all_orders(device(), side, [&](const Value& index, const Value& rows, const Value& columns) {
      return chiplet_order(index, rows * columns, chiplets, run);
    });
  };
  EXPECT_THAT(order_of(banded(3), 4, 2), testing::ElementsAre(0, 2, 4, 1, 3, 5, 6, 7));
  EXPECT_THAT(order_of(by_chiplet(2, 3), 4, 2), testing::ElementsAre(0, 3, 1, 4, 2, 5, 6, 7));
  const auto by_columns = [](const Value& index, const Value& rows, const Value& columns) {
    return chiplet_order(index, rows * columns, columns, 3);
  };
  EXPECT_THAT(order_of(all_orders(device(), side, by_columns), 4, 2),
              testing::ElementsAre(0, 3, 1, 4, 2, 5, 6, 7));
  if (!device().is_simulated()) return;
  for (const int band : {1, 8, INT32_MAX}) banded(band);
  for (const int run : {1, 4, 38}) by_chiplet(8, run);
}

TEST(TilePersistenceErrors, BadCountersAndOrdersAreRefused) {
  const Builder b("refused", Target::named("gfx950"));
  const Value counters = b.param("counters", pointer_to(i64));
  EXPECT_THAT(error_of([&] { fetch_work(b, {b.param("narrow", pointer_to(i32))}); }),
              AllOf(HasSubstr("persistent_test.cpp"), HasSubstr("global i64*")));
  EXPECT_THAT(error_of([&] { fetch_work(b, {.counters = counters, .increment = 0}); }),
              HasSubstr("at least one"));
  EXPECT_THAT(error_of([&] { fetch_work(b, {.counters = counters, .slot = counters}); }),
              HasSubstr("shared i64*"));
  EXPECT_THAT(error_of([&] { banded_order(b.block_id(), 4, 4, 0); }), HasSubstr("at least one row"));
  EXPECT_THAT(error_of([&] { chiplet_order(b.block_id(), 4, 0, 1); }), HasSubstr("0 chiplets"));
  EXPECT_THAT(error_of([&] { persistent_loop(b, 4, nullptr); }), HasSubstr("is empty"));
}

}  // namespace
}  // namespace wavesmith::test
