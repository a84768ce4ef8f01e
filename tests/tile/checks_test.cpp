// What a helper cannot honour is refused if it is constant, and otherwise reported by the simulator.
#include <numeric>

#include "builder/refusal.hpp"
#include "tile/tile_testing.hpp"

namespace wavesmith::test {
namespace {

// A kernel with an i64 `n` that only the launch knows, and two batches of 8×8 whose elements count from 1.
struct Subject {
  explicit Subject(const Target& target) : b("subject", target, {.threads = 128}) {}

  void keep(const Value& number) const { b.store_if(b.thread_id() == 0, out.data, cast(number, f32)); }
  // A tile of 16×8, with an element in each thread.
  [[nodiscard]] RegisterTile model() const {
    return {Layout().repeat_threads(8, Axis::column).repeat_threads(16, Axis::row), {}, b.constant(f32, 0)};
  }
  void copy(const MatrixView& from, const TileIndex& index) const {
    store_tile(b, out, {0, 0}, load_tile(b, from, index, model()));
  }

  Builder b;
  Value n = b.param("n", i64);
  TensorParam in = b.tensor_param("in", {.element = f32, .rank = 3, .contiguous_axis = 2, .alignment = 16});
  TensorParam out = b.tensor_param("out", {.element = f32});
};

class TileChecks : public OnDevice {
 protected:
  using Write = std::function<void(const Subject&)>;

  [[nodiscard]] Kernel kernel_of(const Write& write) const {
    const Subject subject(target());
    write(subject);
    return subject.b.finish();
  }

  [[nodiscard]] std::vector<double> run(const Kernel& kernel, std::int64_t n) const {
    const Device checked = Device::open(device().name(), {.sim = {.check = true}});
    std::vector<double> counting(128);
    std::iota(counting.begin(), counting.end(), 1);
    const Buffer out = checked.upload(f32, std::vector<double>(64));
    checked.load(kernel).launch({}, n, Tensor::dense(checked.upload(f32, counting), {2, 8, 8}),
                                Tensor::dense(out, {8, 8}));
    return out.values();
  }

  // With `good` for n the first result is `wanted`, and with `bad` the launch stops.
  void expect_report(const Write& write, std::int64_t good, double wanted, std::int64_t bad,
                     std::string_view words) const {
    SCOPED_TRACE(words);
    const Kernel kernel = kernel_of(write);
    EXPECT_EQ(run(kernel, good)[0], wanted);
    expect_parts(error_of([&] { (void)run(kernel, bad); }, Error::Kind::fault), {"checks_test.cpp", words});
  }

  // Two stages of 8×8, whose elements count from 0.
  static SharedTile counting_tile(const Subject& s) {
    const SharedTile tile(s.b, "tile", {.element = f32, .shape = {8, 8}}, 2);
    const Value t = s.b.thread_id();
    s.b.store(tile.stage(t / 64).at(t / 8 % 8, t % 8), cast(t, f32));
    s.b.barrier();
    return tile;
  }
};
WAVESMITH_TEST_ON(TileChecks, "sim:gfx950", "sim:sm_90a", "emu:gfx950");

constexpr std::int64_t past_32_bits = 1LL << 32;

TEST_P(TileChecks, ASharedTileHasOnlyItsOwnCellsAndStages) {
  const Write column = [](const Subject& s) { s.keep(s.b.load(counting_tile(s).at(1, s.n))); };
  expect_report(column, 7, 15, 9, "a tile of 8×8 has no cell (1, 9)");
  expect_report(column, 0, 8, past_32_bits + 1, "has no cell (1, 4294967297)");
  expect_report([](const Subject& s) { s.keep(s.b.load(counting_tile(s).at(s.n, 0, {4, 0}))); }, 3, 56, 4,
                "has no cell (8, 0)");
  expect_report([](const Subject& s) { s.keep(s.b.load(counting_tile(s).stage(s.n).at(0, 1))); }, 1, 65,
                1 << 26, "an allocation of 2 tiles has no stage 67108864");
}

TEST_P(TileChecks, APointerOutsideItsTileMayBeMasked) {
  const Write masked = [](const Subject& s) {
    s.keep(s.b.load_if(s.n < 8, counting_tile(s).at(1, s.n)) + 1);
  };
  EXPECT_EQ(run(kernel_of(masked), 9)[0], 1);
}

TEST_P(TileChecks, ALayoutHasOnlyItsOwnPlacesAndCells) {
  expect_report(
      [](const Subject& s) { s.keep(s.model().layout.place_of(cast(s.n, i32), s.b.block_id()).thread); }, 15,
      120, 16, "a layout of 16×8 has no cell (16, 0)");
  expect_report(
      [](const Subject& s) { s.keep(s.model().layout.element_at(cast(s.n, i32), s.b.block_id()).row); }, 127,
      15, -1, "has no element in slot 0 of thread -1");
}

TEST_P(TileChecks, AGridsCountsFitThirtyOneBits) {
  const Write steps = [](const Subject& s) {
    TileSchedule(s.b, {1, 1, s.n}).for_each([&](const TileWork& work) { s.keep(s.b.var(work.steps.end)); });
  };
  expect_report(steps, 5, 5, past_32_bits + 5, "4294967301");
  expect_report(steps, 0, 0, -1, "0 to 2^31 - 1 steps, not -1");
  const Write rows = [](const Subject& s) {
    TileSchedule(s.b, {s.n, s.n, 1}).for_each([&](const TileWork& work) { s.keep(work.row + 1); });
  };
  expect_report(rows, 1, 1, -1, "0 to 2^31 - 1 rows, not -1");
  expect_report([](const Subject& s) { s.keep(TileSchedule(s.b, {2, 1, 3}).step_at(s.n).row); }, 5, 1, 6,
                "a grid of 2 tiles of 3 steps has no step 6");
  expect_report([](const Subject& s) { s.keep(banded_order(s.n, 3, 2, 8).row); }, 5, 2, 7,
                "there is no tile 7 in a grid of 3 by 2");
}

TEST_P(TileChecks, APipelinesStepsFitThirtyTwoBits) {
  const Write count_steps = [](const Subject& s) {
    const TileLoader loader(s.b, s.in, {8, 8});
    Var steps = s.b.var(0);
    Pipeline(s.b, {loader}, 2).run({0, s.n}, {loader.row(0)}, [&](const auto&) { steps += 1; });
    s.keep(steps);
  };
  expect_report(count_steps, 2, 2, past_32_bits + 2, "an integer that fits i32, not 4294967298");
}

TEST_P(TileChecks, TmasCoordinatesFitThirtyTwoBits) {
  if (target().is_amd()) GTEST_SKIP() << "only Hopper has TMA";
  const Write first_element = [](const Subject& s) {
    const TileLoader loader(s.b, s.in, {8, 8});
    Pipeline(s.b, {loader}, 2).run({0, 1}, {loader.row(cast(s.n, i32))}, [&](const auto& tiles) {
      s.keep(s.b.load(tiles[0].at(0, 0)));
    });
  };
  expect_report(first_element, 0, 1, 1 << 29, "32 bits wide, and this tile starts at 4294967296");
}

TEST_P(TileChecks, ANarrowViewFitsThirtyTwoBits) {
  const Write tile_at = [](const Subject& s) { s.copy(narrow_view(s.in), {0, s.n}); };
  expect_report(tile_at, 0, 1, 1 << 28, "cells fit i32, and this tile starts at 2147483648");
  for (const int outside : {-1, 1, (1 << 28) - 1})
    EXPECT_THAT(run(kernel_of(tile_at), outside), testing::Each(0));
  expect_report(
      [](const Subject& s) { s.copy(narrow_view(MatrixView::strided(s.in.data, s.n, 8, 8)), {0, 0}); }, 8, 1,
      1LL << 31, "extents fit i32");
}

TEST_P(TileChecks, ATileKeepsItsPromises) {
  expect_report([](const Subject& s) { s.copy(s.in, {0, 0, s.n}); }, 1, 65, 2,
                "in batch 2, and the tensor has 2");
  expect_report([](const Subject& s) { s.copy(s.in, {0, s.n, 0, Axis::column}); }, 0, 1, 1,
                "promised to lie inside its view, but has elements 8 to 15 of 8");
  expect_report([](const Subject& s) { s.keep(load_row(s.b, s.in, {s.n, 0}, s.model()).values); }, 7, 57, 8,
                "`load_row` is given row 8, and the view has 8");
  expect_report([](const Subject& s) { s.copy(s.in, {.row = 0, .column = 0, .shift = {s.n, 0}}); }, 1, 9, -1,
                "lies partly before its view");
}

TEST_P(TileChecks, AConstantShiftMayMoveATileOverTheNearEdges) {
  const Write halo = [](const Subject& s) { s.copy(s.in, {.row = s.n, .column = 0, .shift = {-1, -2}}); };
  std::vector<double> wanted(64);
  for (int i = 8; i < 64; ++i) wanted[i] = i % 8 < 2 ? 0 : i - 8 - 2 + 1;
  EXPECT_TRUE(same_elements(run(kernel_of(halo), 0), wanted));
}

TEST_P(TileChecks, AViewKeepsItsPromises) {
  expect_report(
      [](const Subject& s) { s.copy(MatrixView::strided(s.in.data, 8, s.n, 8, {.run = 4}), {0, 0}); }, 4, 1,
      6, "promises runs of 4 columns, and has 6");
  expect_report(
      [](const Subject& s) { s.copy(MatrixView::strided(s.in.data, 8, 8, s.n, {.limit = 8}), {0, 0}); }, 8, 1,
      9, "a row stride of 0 to 8, and has 9");
  const auto gather = [](const ViewPromises& promises) {
    return [=](const Subject& s) {
      const auto address = [&](const Value& row, const Value& column) {
        return ElementAddress{row * 8 + column * s.n, row < 8};
      };
      s.copy(MatrixView::gathered(s.in.data, address, promises), {0, 0});
    };
  };
  expect_report(gather({.limit = 63}), 1, 1, 2, "promises offsets of 0 to 63");
  expect_report(gather({.run = 4}), 1, 1, 2, "promises runs of 4 columns");
}

TEST_P(TileChecks, OnlyATeamMayMakeItsCalls) {
  const Write by_the_first_threads = [](const Subject& s) {
    const Layout layout = Layout().repeat_threads(8, Axis::column).repeat_threads(8, Axis::row);
    s.b.when(s.b.thread_id() < cast(s.n, i32),
             [&] { store_tile(s.b, s.out, {0, 0}, {layout, {.threads = 64}, s.b.constant(f32, 3)}); });
  };
  expect_report(by_the_first_threads, 64, 3, 65,
                "thread 64 makes this call, and its team is threads 0 to 63");
}

TEST_P(TileChecks, AnOperandStartsAtAMultipleOfItsSize) {
  const Write read = [](const Subject& s) {
    const MatrixInstruction instruction =
        *std::ranges::find(s.b.target().matrix_instructions, f16, &MatrixInstruction::input);
    const SharedTile tile(s.b, "tile", {f16, {64, 64}});
    clear_rows(s.b, tile, 0);
    s.b.barrier();
    s.keep(OperandReader(s.b.target(), instruction, MatrixSide::a, tile.format()).read(s.b, tile, s.n)[0]);
  };
  expect_report(read, 32, 0, 4, "operand at (4, 0)");
  expect_report(read, 0, 0, 64, "operand at (64, 0)");
}

TEST(TileCheckRefusals, AConstantOutOfRangeIsRefused) {
  const Subject s(Target::named("sm_90a"));
  const SharedTile tile(s.b, "tile", {.element = f32, .shape = {8, 8}}, 2);
  EXPECT_REFUSED(tile.at(1, 9), "a tile of 8×8 has no cell (1, 9)");
  EXPECT_REFUSED(tile.at(s.b.thread_id(), 8), "has no cell (a run-time value, 8)");
  EXPECT_REFUSED(tile.at(7, 0, {1, 0}), "has no cell (8, 0)");
  EXPECT_REFUSED(tile.stage(1).stage(1), "has no stage 2");
  EXPECT_REFUSED(TileSchedule(s.b, {1, 1, past_32_bits + 5}), "steps, not 4294967301");
  EXPECT_REFUSED(TileSchedule(s.b, {s.b.constant(i64, past_32_bits), 1, 1}), "rows, not 4294967296");
  EXPECT_REFUSED(TileSchedule(s.b, {1 << 16, 1 << 16, 1, 1, i32}), "too many to count in i32");
  EXPECT_REFUSED(equal_part(s.b.constant(i32, 9), 3, s.b.constant(i32, 3)), "no split 3");
  EXPECT_INVALID(tile.layout().place_of(1, 9), "has no cell (1, 9)");
  EXPECT_INVALID(tile.layout().element_at(0, 64), "no element in slot 64");
  EXPECT_INVALID(Layout().padded_to(2).element_at(0, 1), "no element in slot 1");
}

TEST(TileCheckRefusals, TilesOfAnotherLayoutAreRefused) {
  const Builder b("refused", Target::named("sm_90a"), {.threads = 256});
  const Mma tall(b, f16, {128, 32, 16}, {.waves = Shape{2, 1}});
  const Mma wide(b, f16, {64, 64, 16}, {.waves = Shape{1, 2}});
  Accumulator sums = tall.zeros();
  EXPECT_REFUSED(wide.finish(sums), "the accumulator must come from this `Mma`");
  const RegisterTile exchanged = with_long_runs(cast(tall.finish(sums), f16));
  const TileRows rows(b, tall.layout());
  EXPECT_REFUSED(rows.reduce(exchanged, std::plus<>()), "rows lie in other threads and slots");
}

TEST(TileCheckRefusals, AnAInRegistersNeedsWholeRowsAndMayBeFp8) {
  const Builder b("refused", Target::named("sm_90a"), {.threads = 256});
  EXPECT_NO_THROW((void)Mma(b, e4m3, {128, 32, 32}, {.waves = Shape{2, 1}}).operand());
  const Mma wide(b, f16, {64, 64, 16}, {.waves = Shape{1, 2}});
  EXPECT_REFUSED(wide.operand(), "Set `whole_rows`");
}

}  // namespace
}  // namespace wavesmith::test
