#include <set>

#include "tile/tile_testing.hpp"

namespace wavesmith::test {
namespace {

// An atom whose bits are mixed by XOR, then repeated and padded in any order.
Layout random_layout(Dice& dice) {
  std::vector<Cell<int>> bits;
  for (int column = 1, columns = 1 << dice.between(0, 3); column < columns; column *= 2)
    bits.push_back({0, column});
  for (int row = 1, rows = 1 << dice.between(0, 2); row < rows; row *= 2) bits.push_back({row, 0});
  const int count = static_cast<int>(bits.size());
  for (int mixes = count > 1 ? dice.between(0, 2) : 0; mixes > 0; --mixes) {
    const int to = dice.between(0, count - 1);
    const int from = (to + dice.between(1, count - 1)) % count;
    bits[to] = {bits[to].row ^ bits[from].row, bits[to].column ^ bits[from].column};
  }
  const auto cut = bits.begin() + dice.between(0, count);
  Layout layout({cut, bits.end()}, {bits.begin(), cut});
  for (int repeats = dice.between(0, 4); repeats > 0; --repeats) {
    if (dice.one_in(4)) layout = layout.padded_to(layout.slots() + dice.between(1, 4));
    const Axis axis = dice.pick({Axis::row, Axis::column});
    const int copies = dice.between(1, 3);
    layout = dice.one_in(3) ? layout.repeat_threads(copies, axis) : layout.repeat_slots(copies, axis);
  }
  return dice.one_in(4) ? layout.transposed() : layout;
}

void for_each_cell(Shape shape, const std::function<void(int row, int column)>& visit) {
  for (int i = 0; i < shape.rows * shape.columns && !testing::Test::HasFailure(); ++i)
    visit(i / shape.columns, i % shape.columns);
}

void for_random_layouts(const std::function<void(const Layout&)>& check) {
  for (int seed = 0; seed < (is_long_run() ? 20000 : 600) && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    check(random_layout(dice));
  }
}

TEST(TileLayout, ElementAtUndoesPlaceOf) {
  for_random_layouts([](const Layout& layout) {
    for_each_cell(layout.shape(), [&](int row, int column) {
      const auto [thread, slot] = layout.place_of(row, column);
      ASSERT_LT(thread, layout.threads());
      ASSERT_LT(slot, layout.slots());
      ASSERT_EQ(pair_of(layout.element_at(thread, slot)), std::pair(row, column));
    });
  });
}

TEST(TileLayout, PaddingDoesNotLeakIntoInnerDigits) {
  const Layout repeated = Layout()
                              .repeat_slots(3, Axis::column)
                              .repeat_slots(2, Axis::row)
                              .padded_to(8)
                              .repeat_slots(2, Axis::row);
  EXPECT_EQ(pair_of(repeated.element_at(0, 8)), std::pair(2, 0));
  const Layout atom = Layout({}, {{0, 1}, {0, 2}}).padded_to(5).repeat_slots(2, Axis::row);
  EXPECT_EQ(pair_of(atom.element_at(0, 5)), std::pair(1, 0));
}

TEST(TileLayout, ARunIsAdjacentAndAlignedEverywhere) {
  for_random_layouts([](const Layout& layout) {
    const int run = layout.run();
    ASSERT_EQ(layout.shape().columns % run, 0);
    for_each_cell(layout.shape(), [&](int row, int column) {
      const Place<int> first = layout.place_of(row, column - column % run);
      const Place<int> place = layout.place_of(row, column);
      ASSERT_EQ(first.slot % run, 0);
      ASSERT_EQ(std::pair(place.thread, place.slot), std::pair(first.thread, first.slot + column % run));
    });
  });
}

TEST(TileLayout, ARunIsAsLongAsTheFormatAllows) {
  EXPECT_EQ((SharedFormat{bf16, {8, 64}}).layout().run(), 8);
  EXPECT_EQ((SharedFormat{u8, {3, 48}}).layout().run(), 16);
  EXPECT_EQ((SharedFormat{f32, {3, 6}}).layout().run(), 2);
  EXPECT_EQ((SharedFormat{bf16, {64, 64}, true}).layout().run(), 1);
  EXPECT_EQ((SharedFormat{.element = u8, .shape = {4, 48}, .padded = true}).layout().run(), 4);
}

TEST(TileLayout, APeriodMovesEveryPlaceAlike) {
  for_random_layouts([](const Layout& layout) {
    const Shape period = layout.period();
    for_each_cell(layout.shape(), [&](int row, int column) {
      const Place<int> inner = layout.place_of(row % period.rows, column % period.columns);
      const Place<int> outer = layout.place_of(row - row % period.rows, column - column % period.columns);
      ASSERT_EQ(layout.place_of(row, column).slot, inner.slot + outer.slot);
      ASSERT_EQ(layout.place_of(row, column).thread, inner.thread + outer.thread);
    });
  });
  EXPECT_EQ((SharedFormat{bf16, {32, 192}}).layout().period(), (Shape{8, 64}));
}

TEST(TileLayout, ASeparableCellIsTheSumOfItsThreadsAndItsSlots) {
  for_random_layouts([](const Layout& layout) {
    if (!layout.is_separable()) return;
    for_each_cell(layout.shape(), [&](int row, int column) {
      const auto [thread, slot] = layout.place_of(row, column);
      ASSERT_EQ(layout.element_at(thread, 0).row + layout.element_at(0, slot).row, row);
      ASSERT_EQ(layout.element_at(thread, 0).column + layout.element_at(0, slot).column, column);
    });
  });
  EXPECT_TRUE(Layout({{1, 0}}, {{0, 1}}).is_separable());
  EXPECT_FALSE(Layout({{1, 1}}, {{0, 1}}).is_separable());
}

TEST(TileLayout, SwizzlesXorAddressBitsAsHopperDoes) {
  constexpr Shape shape{24, 256};
  for (const Scalar element : {u8, bf16, f32, f64}) {
    for (const int width : {32, 64, 128}) {
      const int size = byte_size(element);
      const Layout layout = SharedFormat{element, shape, false, width}.layout();
      const Layout other_way = SharedFormat{element, {shape.columns, shape.rows}, true, width}.layout();
      for_each_cell(shape, [&](int row, int column) {
        const int byte = column * size;
        const int plain = byte / width * shape.rows * width + row * width + byte % width;
        const int swizzled = plain ^ ((plain >> 7) % (width / 16) << 4);
        ASSERT_EQ(layout.place_of(row, column).slot * size, swizzled) << width;
        ASSERT_EQ(other_way.place_of(column, row).slot * size, swizzled) << width;
      });
    }
  }
}

TEST(TileLayout, APaddedTileLeavesFourBytesAfterTwelve) {
  const SharedFormat format{.element = f16, .shape = {16, 18}, .padded = true};
  for_each_cell(format.shape, [&](int row, int column) {
    const int index = row * 18 + column;
    ASSERT_EQ(format.layout().place_of(row, column).slot, index / 6 * 8 + index % 6);
  });
  EXPECT_EQ(format.bytes(), 768);
}

TEST(TileLayout, MfmaOperandsFollowAmdsFormulas) {
  for (const char* name : {"gfx942", "gfx950"}) {
    for (const MatrixInstruction& instruction : Target::named(name).matrix_instructions) {
      const int length = instruction.m * instruction.k / 64;
      for (const MatrixSide side : {MatrixSide::a, MatrixSide::b}) {
        const Layout layout = operand_layout(Target::named(name), instruction, side);
        ASSERT_EQ(layout.slots(), length);
        for_each_cell({64, length}, [&](int lane, int slot) {
          const int group = lane / instruction.m;
          const int k =
              length == 32 ? instruction.k / 2 * (slot / 16) + 16 * group + slot % 16 : length * group + slot;
          ASSERT_EQ(pair_of(layout.element_at(lane, slot)), std::pair(lane % instruction.m, k));
        });
      }
    }
  }
}

TEST(TileLayout, BadAtomsAndFormatsAreRefused) {
  const std::vector<std::vector<Cell<int>>> atoms = {
      {{0, 1}, {0, 1}},        {{0, 2}}, {{0, 0}}, {{1, 1}}, {{-1, 0}}, {{INT32_MAX, INT32_MIN}},
      {{0, 1}, {0, 2}, {0, 3}}};
  for (const auto& bits : atoms)
    EXPECT_THAT(error_of([&] { Layout({}, bits); }), AllOf(HasSubstr("layout_test.cpp"), HasSubstr("once")));
  EXPECT_THAT(error_of([] { Layout({}, std::vector<Cell<int>>(17)); }), HasSubstr("16 bits at most"));
  EXPECT_THAT(error_of([] { (void)Layout().repeat_slots(0, Axis::row); }), HasSubstr("0 times"));
  EXPECT_THAT(error_of([] { (void)Layout().repeat_threads(INT32_MAX, Axis::row); }), HasSubstr("times"));
  EXPECT_THAT(error_of([] { (void)Layout().padded_to(0); }), HasSubstr("padded to 0"));
  EXPECT_THAT(error_of([] { (void)SharedFormat{f32, {0, 8}}.bytes(); }), HasSubstr("0×8"));
  EXPECT_THAT(error_of([] { (void)SharedFormat{f32, {8, 8}, false, 64}.bytes(); }),
              HasSubstr("swizzle of 64"));
  EXPECT_THAT(error_of([] { (void)SharedFormat{f32, {8, 8}, false, 0, true}.bytes(); }),
              HasSubstr("12 bytes"));
}

using TileLayoutInKernel = TileTest;
WAVESMITH_TEST_EVERYWHERE(TileLayoutInKernel);

TEST_P(TileLayoutInKernel, AgreesWithTheHost) {
  const Builder b("layouts", target(), {.threads = 64});
  const Value out = b.param("out", pointer_to(i32));
  std::vector<int> expected;
  for (int seed = 0; seed < sweep(60, 12); ++seed) {
    Dice dice(seed);
    const Layout layout = random_layout(dice);
    const Shape shape = layout.shape();
    b.for_range(b.thread_id(), shape.rows * shape.columns, 64, [&](const Value& i) {
      const Place<Value> place = layout.place_of(i / shape.columns, i % shape.columns);
      const Cell<Value> cell = layout.element_at(place.thread, place.slot);
      b.store(out + expected.size() + 4 * i, concat({place.thread, place.slot, cell.row, cell.column}));
    });
    for_each_cell(shape, [&](int row, int column) {
      const Place<int> place = layout.place_of(row, column);
      expected.insert(expected.end(), {place.thread, place.slot, row, column});
    });
  }
  const Buffer result = device().allocate(i32, std::ssize(expected));
  device().load(b.finish()).launch({}, result);
  EXPECT_TRUE(same_elements(result.download<int>(), expected));
}

}  // namespace
}  // namespace wavesmith::test
