#include <numeric>
#include <set>

#include "tile/test_matrix.hpp"

namespace wavesmith::test {
namespace {

using Choice = std::pair<CopyInstruction, int>;
using enum CopyInstruction;

// Fills two tiles with `old`, loads the first, and copies both to `out` byte for byte.
void load_and_dump(const Builder& b, const TileLoader& loader, const Team& team, const TileIndex& index,
                   int old, const Value& out) {
  const SharedFormat& format = loader.format();
  const SharedTile tile(b, "tiles", format, 2);
  const int count = 2 * format.bytes() / byte_size(format.element);
  const int threads = b.options().threads;
  const auto meet = [&] { b.options().cluster > 1 ? hopper::cluster_barrier(b) : b.barrier(); };
  b.for_range(b.thread_id(), count, threads, [&](const Value& i) { b.store(tile.base() + i, old); });
  Value full;
  if (loader.instruction() == tma) {
    full = b.shared("full", u64, 1, 8);
    b.when(b.thread_id() == 0, [&] {
      hopper::mbarrier_init(full, 1);
      hopper::fence_mbarrier_init(b);
      hopper::mbarrier_arrive(full, loader.copied_bytes());
    });
    hopper::fence_async_proxy(b);
  }
  meet();
  b.when(team.thread(b) >= 0 && team.thread(b) < team.size(b), [&] {
    loader.is_async() ? loader.start(index, tile, full) : loader.commit(loader.fetch(index), tile);
  });
  if (!full.empty()) hopper::mbarrier_wait(full, 0);
  meet();
  b.for_range(b.thread_id(), count, threads,
              [&](const Value& i) { b.store(out + b.block_id() * count + i, b.load(tile.base() + i)); });
}

class TileLoading : public TileTest {
 protected:
  // Checks every byte of the tile, of its gaps, and of the tile after it.
  Choice check(const TestMatrix& matrix, const LoaderOptions& options,
               KernelOptions launch = {.threads = 128}, int variant = 0) {
    constexpr int old = 224;
    SCOPED_TRACE(fmt::format("{}, {} threads", matrix.to_string(), launch.threads));
    const Builder b("loader", target(), launch);
    const TileLoader loader(b, matrix.view(b), matrix.tile(), options);
    load_and_dump(b, loader, options.team, tested_tile(b.block_id() / launch.cluster), old,
                  b.param("out", pointer_to(matrix.element)));
    const Kernel kernel = b.finish();
    const Choice choice{loader.instruction(), loader.width()};
    if (seen_.insert(choice).second) expect_compiles(kernel);

    const std::vector<double> memory = matrix.random_memory();
    const int blocks = tested_tiles * launch.cluster;
    const int count = 2 * loader.format().bytes() / byte_size(matrix.element);
    const Layout layout = loader.format().layout();
    const auto [rows, columns] = matrix.tile();
    std::vector<double> expected(static_cast<std::size_t>(blocks) * count, old);
    for (int block = 0; block < blocks; ++block) {
      const Cell<int> tile = tested_tile(block / launch.cluster);
      for (int i = 0; i < rows * columns; ++i) {
        const auto from = matrix.index_of(tile.row * rows + i / columns, tile.column * columns + i % columns);
        expected[block * count + layout.place_of(i / columns, i % columns).slot] = from ? memory[*from] : 0;
      }
    }
    const Device on = scheduled(variant);
    const Buffer out = on.allocate(matrix.element, std::ssize(expected));
    on.load(kernel).launch({.blocks = blocks}, matrix.argument(on.upload(matrix.element, memory)), out);
    EXPECT_TRUE(same_elements(out.values(), expected));
    return choice;
  }

  [[nodiscard]] Choice by_chip(Choice gfx942, Choice gfx950, Choice nvidia) const {
    if (target().is_amd()) return target().chip == Chip::gfx950 ? gfx950 : gfx942;
    return nvidia.first == tma && !target().has(Feature::tma) ? Choice(copy_async, 16) : nvidia;
  }

  std::set<Choice> seen_;
};
WAVESMITH_TEST_EVERYWHERE(TileLoading);

LoaderOptions random_options(Dice& dice, const TestMatrix& matrix, int threads, int wave) {
  const int size = byte_size(matrix.element);
  LoaderOptions options{.method = dice.pick({CopyMethod::automatic, CopyMethod::registers})};
  options.access.max_bytes = std::max(size, dice.pick({1, 4, 8, 12, 16, 16, 16, 16}));
  options.access.out_of_range = dice.pick({amd::out_of_range, 0xFFFF0000U, 1U << 20, 64U});
  options.access.cache = {dice.one_in(4), dice.one_in(4), dice.one_in(4)};
  if (dice.one_in(4)) options.swizzle_bytes = 0;
  if (threads >= 2 * wave && dice.one_in(3)) options.team = {wave, dice.pick({0, wave})};
  const bool has_words =
      size == 4 || (size < 4 && matrix.alignment >= 4 && matrix.stored_tile.columns * size % 4 == 0);
  const bool has_whole_waves = wave == 32 || threads % wave == 0;  // Only AMD minds.
  if (has_words && has_whole_waves && options.access.max_bytes >= 4 && !dice.one_in(3))
    options.method = CopyMethod::async;
  return options;
}

TEST_P(TileLoading, AnyViewArrivesWithZerosOutsideAndNothingPastTheTile) {
  for (int seed = 0; seed < sweep(300, 10) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const TestMatrix matrix = TestMatrix::random(dice);
    const int threads = dice.pick({40, 64, 96, 128, 192, 256});
    const LoaderOptions options = random_options(dice, matrix, threads, target().wave_size);
    const auto [instruction, width] = check(matrix, options, {.threads = threads}, seed);
    EXPECT_TRUE(instruction == tma || width <= options.access.max_bytes);
    EXPECT_TRUE(options.method == CopyMethod::automatic ||
                (instruction >= buffer_load_to_lds) == (options.method == CopyMethod::async));
  }
}

TEST_P(TileLoading, EveryAsynchronousWidthStopsAtTheEndOfTheTile) {
  for (const int bytes : target().async_copy_bytes) {
    for (const bool near : {true, false}) {
      if (!near && !target().is_amd()) continue;
      const CopyInstruction on_amd = near ? buffer_load_to_lds : global_load_to_lds;
      EXPECT_EQ(check({f16, {24, 48}, Source::strided, false, 24, 16, near}, {.width = bytes}),
                Choice(target().is_amd() ? on_amd : copy_async, bytes));
    }
  }
}

TEST_P(TileLoading, TakesTheWidestCopyThatTheViewAllows) {
  TestMatrix matrix{f16, {32, 64}, Source::tensor, false, 8, 16};
  EXPECT_EQ(check(matrix, {}), by_chip({buffer_load, 16}, {buffer_load_to_lds, 16}, {tma, 128}));
  EXPECT_EQ(check(matrix, {.access = {.max_bytes = 8}}),
            by_chip({buffer_load, 8}, {buffer_load, 8}, {copy_async, 8}));
  matrix.near = false;
  matrix.source = Source::gathered;
  EXPECT_EQ(check(matrix, {}), by_chip({load, 16}, {global_load_to_lds, 16}, {copy_async, 16}));
  matrix.alignment = 2;
  EXPECT_EQ(check(matrix, {}), Choice(load, 2));
}

TEST_P(TileLoading, ASmallTileLeavesNoThreadIdle) {
  EXPECT_EQ(check({f16, {8, 32}, Source::strided, false, 8, 16, false}, {.method = CopyMethod::registers}),
            Choice(load, 4));
}

TEST_P(TileLoading, ATileThatDoesNotDivideAmongTheThreadsWorks) {
  EXPECT_EQ(check({f16, {1, 229}, Source::tensor, false, 1, 16}, {}).second, 2);
  EXPECT_EQ(check({f32, {1, 229}, Source::strided}, {.method = CopyMethod::async}).second, 4);
}

TEST_P(TileLoading, MaskedLanesDoNotKeepOldData) {
  for (const bool near : {true, false}) {
    const Builder b("masked", target(), {.threads = 256});
    const auto first_hundred = [](const Value&, const Value& column) {
      return ElementAddress{column, column < 100};
    };
    const MatrixView view = MatrixView::gathered(b.param("ones", pointer_to(f32)), first_hundred,
                                                 {.limit = near ? std::optional(99) : std::nullopt});
    const TileLoader loader(b, view, {1, 256}, {.method = CopyMethod::async});
    EXPECT_EQ(loader.instruction(), !target().is_amd() ? copy_async
                                    : near             ? buffer_load_to_lds
                                                       : global_load_to_lds);
    load_and_dump(b, loader, {}, {0, 0}, 9, b.param("out", pointer_to(f32)));
    const Buffer out = device().allocate(f32, 512);
    device().load(b.finish()).launch({}, device().upload(std::vector<float>(100, 1)), out);
    const std::vector<double> values = out.values();
    EXPECT_EQ(std::accumulate(values.begin(), values.begin() + 256, 0.0), 100);
  }
}

TEST_P(TileLoading, AGatherDoesNotWrapAtFourGibibytes) {
  constexpr std::int64_t page = 64;
  constexpr std::int64_t last_page = (6LL << 30) / 4 - page;
  const Buffer pool = device().allocate(f32, last_page + page);
  const std::vector<float> ones(page, 1), threes(page, 3);
  pool.slice(0, page).write(std::as_bytes(std::span(ones)));
  pool.slice(last_page, page).write(std::as_bytes(std::span(threes)));
  std::vector<double> expected(page, 1);
  expected.resize(2 * page, 3);
  expected.resize(4 * page, 9);
  for (const CopyMethod method : {CopyMethod::registers, CopyMethod::async}) {
    const Builder b("far_pages", target(), {.threads = 64});
    const Value data = b.param("pool", pointer_to(f32));
    const Value pages = b.param("pages", pointer_to(i64));
    const auto address = [&](const Value& row, const Value& column) {
      return ElementAddress{b.load_if(row < 2, pages + row) + column, row < 2};
    };
    const TileLoader loader(b, MatrixView::gathered(data, address, {4, 16, pool.size()}), {2, page},
                            {.method = method});
    load_and_dump(b, loader, {}, {0, 0}, 9, b.param("out", pointer_to(f32)));
    const Buffer out = device().allocate(f32, 4 * page);
    device().load(b.finish()).launch({}, pool, device().upload(std::vector<std::int64_t>{0, last_page}), out);
    EXPECT_TRUE(same_elements(out.values(), expected));
  }
}

using TmaLoading = TileLoading;
WAVESMITH_SUITE_NEEDS(TmaLoading, tma);
WAVESMITH_TEST_ON(TmaLoading, "sim:sm_90a", "cuda");

TEST_P(TmaLoading, TilesLargerThanABoxAreCutUp) {
  EXPECT_EQ(check({f16, {264, 64}, Source::tensor, false, 1, 16}, {}), Choice(tma, 128));
  EXPECT_EQ(check({u8, {272, 96}, Source::column_major_tensor, true, 1, 16}, {}), Choice(tma, 32));
  EXPECT_EQ(check({f32, {300, 8}, Source::tensor, true, 1, 16}, {}), Choice(tma, 32));
  EXPECT_EQ(check({f16, {16, 64}, Source::tensor, false, 1, 16}, {.swizzle_bytes = 0}), Choice(tma, 128));
}

TEST_P(TmaLoading, MulticastGivesEveryBlockTheWholeTile) {
  for (const int cluster : {2, 4}) {
    EXPECT_EQ(check({bf16, {24, 96}, Source::tensor, cluster == 4, 1, 16}, {.multicast = {cluster}},
                    {.threads = 64, .cluster = cluster}, cluster),
              Choice(tma, 64));
  }
}

TEST_P(TmaLoading, ATeamsBarrierWaitsForItsCopies) {
  const Builder b("team_copy", target(), {.threads = 128});
  const Team team{.first_thread = 64};
  const TileLoader loader(b, MatrixView::strided(b.param("in", pointer_to(i32)), 1, 64, 0), {1, 64},
                          {.method = CopyMethod::async, .team = team});
  const Value out = b.param("out", pointer_to(i32));
  const SharedTile tile(b, "tile", loader.format());
  b.when(team.thread(b) >= 0, [&] {
    loader.start({0, 0}, tile);
    team.sync(b);
    b.store(out + team.thread(b), b.load(tile.at(0, 63 - team.thread(b))));
  });
  const Buffer result = device().allocate(i32, 64);
  device().load(b.finish()).launch({}, device().upload(std::vector<int>(64, 7)), result);
  EXPECT_EQ(result.download<int>(), std::vector<int>(64, 7));
}

TEST(TileLoaderErrors, MulticastNeedsTmaAndGroupsThatNest) {
  const Builder b("refused", Target::named("sm_90a"), {.threads = 256, .cluster = 6});
  const TensorParam odd = b.tensor_param("odd", {f16, 2, 1, 2});
  EXPECT_THAT(error_of([&] { TileLoader(b, odd, {48, 64}, {.multicast = {2}}); }),
              HasSubstr("multicast needs TMA"));
  const TensorParam aligned = b.tensor_param("aligned", {f16, 2, 1, 16, 8});
  const TileLoader in_pairs(b, aligned, {48, 64}, {.multicast = {2}});
  const TileLoader in_threes(b, aligned, {48, 64}, {.multicast = {3}});
  EXPECT_THAT(error_of([&] { hopper::SplitPipeline(b, {in_pairs, in_threes}, 2, {.first_thread = 128}); }),
              HasSubstr("rank 2 among 4"));
}

// On the chip, that barrier fences nothing but the mbarriers.
TEST(ClusterStart, OrdersNoOrdinaryWriteBeforeIt) {
  for (const bool has_barrier : {false, true}) {
    const Device device = Device::open("sim:sm_90a", {.sim = {.check = true}});
    const Builder b("start", device.target(), {.threads = 256, .cluster = 2});
    const TensorParam a = b.tensor_param("a", {f16, 2, 1, 16, 8});
    const Value out = b.param("out", pointer_to(i32));
    const Value slot = b.shared("slot", i32, 1);
    b.when(b.thread_id() == 200, [&] { b.store(slot, 5); });
    const hopper::SplitPipeline pipeline(b, {TileLoader(b, a, {8, 64}, {.multicast = {2}})}, 2,
                                         {.first_thread = 128});
    if (has_barrier) b.barrier();
    b.store(out + b.global_thread_id(), b.load(slot));
    const Buffer read = device.allocate(i32, 512);
    const auto launch = [&, program = device.load(b.finish())] {
      program.launch({.blocks = 2}, Tensor::dense(device.allocate(f16, 512), {8, 64}), read);
    };
    if (has_barrier) {
      launch();
      EXPECT_THAT(read.values(), testing::Each(5));
    } else {
      EXPECT_THAT(error_of(launch, Error::Kind::fault), HasSubstr("race on shared \"slot\""));
    }
  }
}

TEST(TileLoaderErrors, ImpossibleRequestsNameTheLineAndAWayOut) {
  const auto refusal = [](const char* chip, int alignment, Shape tile, const LoaderOptions& options) {
    const Builder b("refused", Target::named(chip), {.threads = 128});
    const TensorParam tensor = b.tensor_param("a", {f16, 2, 1, alignment, 8});
    const std::string message = error_of([&] { TileLoader(b, tensor, tile, options); });
    EXPECT_THAT(message, HasSubstr("loader_test.cpp"));
    return message;
  };
  EXPECT_THAT(refusal("gfx942", 16, {64, 64}, {.method = CopyMethod::async, .width = 16}),
              AllOf(HasSubstr("gfx942 has no 16-byte copy"), HasSubstr("Leave `width` unset")));
  EXPECT_THAT(refusal("gfx950", 2, {64, 64}, {.method = CopyMethod::async}), HasSubstr("aligned to 2 bytes"));
  EXPECT_THAT(refusal("gfx950", 16, {64, 64}, {.width = 16, .access = {.max_bytes = 4}}),
              HasSubstr("caps it"));
  for (const int width : {-4, 0, 1, 6})
    EXPECT_THAT(refusal("sm_90a", 16, {64, 64}, {.width = width}), HasSubstr("is not possible"));
  EXPECT_THAT(refusal("gfx950", 16, {64, 64}, {.access = {.max_bytes = 1}}), HasSubstr("one f16 takes 2"));
  EXPECT_THAT(refusal("gfx950", 16, {64, 64}, {.access = {.out_of_range = ~0U}}), HasSubstr("could wrap"));
  EXPECT_THAT(refusal("sm_90a", 16, {64, 64}, {.multicast = {2}}), HasSubstr("do not fill a cluster of 1"));
  EXPECT_THAT(refusal("gfx950", 16, {64, 64}, {.team = {32, 64}}), HasSubstr("whole waves"));
  EXPECT_THAT(refusal("gfx950", 16, {-1, 64}, {}), HasSubstr("-1×64"));
  EXPECT_THAT(refusal("gfx950", 2, {1024, 1024}, {}), HasSubstr("Use more threads"));
}

TEST(TileLoaderErrors, APartialAmdWaveLoadsThroughRegisters) {
  const Builder b("partial", Target::named("gfx950"), {.threads = 96});
  const TensorParam tensor = b.tensor_param("a", aligned_rows(f16));
  EXPECT_EQ(TileLoader(b, tensor, {64, 64}).instruction(), buffer_load);
  EXPECT_THAT(error_of([&] { TileLoader(b, tensor, {64, 64}, {.method = CopyMethod::async}); }),
              HasSubstr("leave `method` unset"));
}

TEST(TileLoaderErrors, CallsThatDoNotSuitTheLoaderAreRefused) {
  const Builder b("refused", Target::named("sm_90a"));
  const TensorParam tensor = b.tensor_param("a", aligned_rows(f16));
  const TileLoader by_tma(b, tensor, {64, 64});
  const TileLoader by_registers(b, tensor, {64, 64}, {.method = CopyMethod::registers});
  const SharedTile tile(b, "tile", by_tma.format());
  EXPECT_THAT(error_of([&] { (void)by_tma.fetch({0, 0}); }), HasSubstr("Use `start`"));
  EXPECT_THAT(error_of([&] { by_tma.start({0, 0}, tile); }), HasSubstr("needs an mbarrier"));
  EXPECT_THAT(error_of([&] { by_tma.start({0, 0}, tile.transposed()); }), HasSubstr("its `format()`"));
  EXPECT_THAT(error_of([&] { by_registers.start({0, 0}, tile); }), HasSubstr("Use `fetch`"));
  EXPECT_THAT(error_of([&] { by_registers.commit({}, tile); }), HasSubstr("`fetch` gave"));
  EXPECT_THAT(error_of([&] { (void)by_registers.fetch({0, tensor.data}); }), HasSubstr("an integer"));
  EXPECT_THAT(error_of([&] { MatrixView::gathered(tensor.data, nullptr); }), HasSubstr("address function"));
  EXPECT_THAT(error_of([&] { MatrixView::strided(tile.base(), 1, 1, 1); }), HasSubstr("global pointer"));
  EXPECT_THAT(error_of([&] { MatrixView::strided(tensor.data, 1, 1, 1, {.run = 0}); }),
              HasSubstr("run of 0"));
}

}  // namespace
}  // namespace wavesmith::test
