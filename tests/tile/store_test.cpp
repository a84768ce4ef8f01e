// Tiles between registers or shared memory and global memory.
#include "tile/test_matrix.hpp"

namespace wavesmith::test {
namespace {

constexpr int storing_threads = 64;

// Of 64 threads. Half of these layouts mix the threads' bits with the slots'.
Layout random_register_layout(Dice& dice) {
  const int run = dice.pick({1, 2, 4, 8});
  std::vector<Cell<int>> slot_bits;
  for (int column = 1; column < run; column *= 2) slot_bits.push_back({0, column});
  slot_bits.push_back({1, dice.pick({0, run})});
  return Layout({{0, run}, {0, 2 * run}}, slot_bits)
      .repeat_threads(16, Axis::row)
      .repeat_slots(dice.between(1, 3), dice.pick({Axis::row, Axis::column}));
}

RegisterTile blank(const Builder& b, const Layout& layout, Scalar element) {
  return {layout, {}, b.constant(vector_of(element, layout.slots()), 0)};
}

TestMatrix matrix_for(Dice& dice, const Layout& layout) {
  TestMatrix matrix = TestMatrix::random(dice);
  matrix.stored_tile = (matrix.transposed ? layout.transposed() : layout).shape();
  return matrix;
}

// Visits every element of the tested tiles: its number, counted by block and place, and where the view has
// it.
void for_each_element(const TestMatrix& matrix, const Layout& layout,
                      const std::function<void(int number, int row, int column)>& visit) {
  const auto [rows, columns] = matrix.tile();
  for (int block = 0; block < tested_tiles; ++block) {
    for (int i = 0; i < rows * columns; ++i) {
      const Place<int> place = layout.place_of(i / columns, i % columns);
      visit((block * layout.threads() + place.thread) * layout.slots() + place.slot,
            tested_tile(block).row * rows + i / columns, tested_tile(block).column * columns + i % columns);
    }
  }
}

class TileStoring : public TileTest {
 protected:
  // The kernel takes the matrix, then a value for each place. All around the view must stay as it is.
  void check_store(const Kernel& kernel, const TestMatrix& matrix, const Layout& layout, int seed) {
    SCOPED_TRACE(fmt::format("seed {}, {}", seed, matrix.to_string()));
    if (seed < 4) expect_compiles(kernel);
    const auto values =
        Dice(seed).integers(std::int64_t{tested_tiles} * layout.threads() * layout.slots(), 1, 16);
    std::vector<double> expected(matrix.memory_size(), TestMatrix::filler);
    const Device on = scheduled(seed);
    const Buffer memory = on.upload(matrix.element, expected);
    for_each_element(matrix, layout, [&](int number, int row, int column) {
      if (const auto index = matrix.index_of(row, column)) expected[*index] = values[number];
    });
    on.load(kernel).launch({.blocks = tested_tiles}, matrix.argument(memory),
                           on.upload(matrix.element, values));
    EXPECT_TRUE(same_elements(memory.values(), expected));
  }

  void check_load(const TestMatrix& matrix, const Layout& layout, std::optional<int> only_row, int seed) {
    SCOPED_TRACE(fmt::format("seed {}, {}", seed, matrix.to_string()));
    const Builder b("load", target(), {.threads = storing_threads});
    const MatrixView view = matrix.view(b);
    const Value out = b.param("out", pointer_to(matrix.element)) + b.global_thread_id() * layout.slots();
    const TileIndex index = tested_tile(b.block_id());
    const RegisterTile like = blank(b, layout, f32);
    const RegisterTile tile =
        only_row ? load_row(b, view, {*only_row, index.column}, like) : load_tile(b, view, index, like);
    for (int slot = 0; slot < layout.slots(); ++slot) b.store(out + slot, tile.values[slot]);
    const Kernel kernel = b.finish();
    if (seed < 2) expect_compiles(kernel);

    const std::vector<double> memory = matrix.random_memory();
    std::vector<double> expected(static_cast<std::size_t>(tested_tiles) * storing_threads * layout.slots());
    for_each_element(matrix, layout, [&](int number, int row, int column) {
      if (const auto from = matrix.index_of(only_row.value_or(row), column)) expected[number] = memory[*from];
    });
    const Buffer result = device().allocate(matrix.element, std::ssize(expected));
    device().load(kernel).launch({.blocks = tested_tiles},
                                 matrix.argument(device().upload(matrix.element, memory)), result);
    EXPECT_TRUE(same_elements(result.values(), expected));
  }
};
WAVESMITH_TEST_EVERYWHERE(TileStoring);

TEST_P(TileStoring, RegistersReachOnlyTheViewsElements) {
  for (int seed = 0; seed < sweep(60, 3) && !HasFailure(); ++seed) {
    Dice dice(seed);
    const Layout layout = random_register_layout(dice);
    const TestMatrix matrix = matrix_for(dice, layout);
    const Builder b("store", target(), {.threads = storing_threads});
    const MatrixView view = matrix.view(b);
    const Value in = b.param("in", pointer_to(matrix.element)) + b.global_thread_id() * layout.slots();
    std::vector<Value> values(layout.slots());
    for (int slot = 0; slot < layout.slots(); ++slot) values[slot] = b.load(in + slot);
    const RegisterTile tile{layout, {}, concat(values)};
    const int cut = dice.one_in(2) ? 0 : dice.between(1, layout.slots() - 1);
    if (cut > 0) store_tile(b, view, tested_tile(b.block_id()), tile.part(0, cut));
    store_tile(b, view, tested_tile(b.block_id()), tile.part(cut, layout.slots() - cut));
    check_store(b.finish(), matrix, layout, seed);
  }
}

TEST_P(TileStoring, SharedTilesReachOnlyTheViewsElements) {
  for (int seed = 0; seed < sweep(60, 3) && !HasFailure(); ++seed) {
    Dice dice(seed);
    const TestMatrix matrix = TestMatrix::random(dice);
    const Builder b("store", target(), {.threads = 192});
    const MatrixView view = matrix.view(b);
    SharedFormat format{matrix.element, matrix.tile(), dice.one_in(4) != matrix.transposed};
    const int row_bytes =
        (format.transposed ? format.shape.rows : format.shape.columns) * byte_size(format.element);
    format.padded = row_bytes % 12 == 0 && format.element != u64 && dice.one_in(2);
    const SharedTile tile(b, "tile", format);
    const int slots = tile.layout().slots();
    const Value in = b.param("in", pointer_to(matrix.element)) + b.block_id() * slots;
    b.for_range(b.thread_id(), slots, 192, [&](const Value& i) { b.store(tile.base() + i, b.load(in + i)); });
    b.barrier();
    const Team team{.first_thread = dice.pick({0, 64})};
    const AccessOptions options{.max_bytes = dice.pick({8, 16})};
    b.when(team.thread(b) >= 0, [&] { store_tile(b, view, tested_tile(b.block_id()), tile, team, options); });
    check_store(b.finish(), matrix, tile.layout(), seed);
  }
}

TEST_P(TileStoring, LoadTileGivesZerosOutside) {
  for (int seed = 0; seed < sweep(60, 2) && !HasFailure(); ++seed) {
    Dice dice(seed);
    const Layout layout = random_register_layout(dice);
    check_load(matrix_for(dice, layout), layout, std::nullopt, seed);
  }
}

TEST_P(TileStoring, LoadRowRepeatsOneRow) {
  for (int seed = 0; seed < sweep(40, 2) && !HasFailure(); ++seed) {
    Dice dice(seed);
    const Layout layout = random_register_layout(dice);
    TestMatrix matrix = TestMatrix::random(dice);
    matrix.stored_tile = layout.shape();
    matrix.transposed = false;
    matrix.source = dice.pick({Source::tensor, Source::strided});
    check_load(matrix, layout, dice.between(0, layout.shape().rows), seed);
  }
}

TEST(TileStoreErrors, TilesThatDoNotSuitAreRefused) {
  const Builder b("refused", Target::named("gfx950"), {.threads = 128});
  const TensorParam c = b.tensor_param("c", {f32});
  const Layout layout = Layout().repeat_slots(3, Axis::column).repeat_threads(128, Axis::row);
  const auto refusal = [&](const Layout& places, Scalar element) {
    return error_of([&] { store_tile(b, c, {0, 0}, blank(b, places, element)); });
  };
  EXPECT_THAT(refusal(layout, f16), AllOf(HasSubstr("store_test.cpp"), HasSubstr("`cast`")));
  EXPECT_THAT(refusal(layout.repeat_threads(2, Axis::row), f32), HasSubstr("256 threads"));
  EXPECT_THAT(refusal(layout.padded_to(4), f32), HasSubstr("cannot be padded"));
  EXPECT_THAT(error_of([&] { load_row(b, MatrixView(c).transposed(), {0, 0}, blank(b, layout, f32)); }),
              HasSubstr("stored as rows"));
  EXPECT_THAT(error_of([&] { Team{.threads = 64}.sync(b); }), HasSubstr("one barrier"));
  EXPECT_EQ(blank(b, layout, f16).with(1).values.type(), vector_of(f16, 3));
}

// The sums of a product, each set to a number that names its row and column.
RegisterTile numbered_sums(const Builder& b, Shape shape, Shape warpgroups, int first_number) {
  const Layout layout = Mma(b, bf16, {shape.rows, shape.columns, 16}, {.waves = warpgroups}).layout();
  std::vector<Value> values;
  for (int slot = 0; slot < layout.slots(); ++slot) {
    const Cell<Value> cell = layout.element_at(b.thread_id(), b.constant(i32, slot));
    values.push_back(cast((cell.row * 37 + cell.column) % 509 + first_number, f32));
  }
  return {layout, {}, concat(values)};
}

using StagedStoring = TileTest;
WAVESMITH_SUITE_NEEDS(StagedStoring, tma);
WAVESMITH_TEST_ON(StagedStoring, "sim:sm_90a", "cuda");

TEST_P(StagedStoring, ABufferIsNotRefilledWhileItLeaves) {
  // Odd and even numbers of chunks, whole and narrow, follow one another, each in a band of rows of its own.
  const std::vector<int> widths = {64, 128, 192, 184, 8, 120, 72};
  struct Form {
    Scalar element;
    int buffers;
    int columns;  // An odd number keeps TMA out.
    bool column_major;
  };
  for (const auto& [element, buffers, columns, column_major] : {Form{f16, 2, 184, false},
                                                                {f32, 2, 184, false},
                                                                {f16, 1, 184, true},
                                                                {f16, 1, 181, false},
                                                                {f32, 3, 181, false},
                                                                {f16, 2, 181, true}}) {
    const int rows = 128 * 7 - 8 - columns % 2;
    const Builder b("staged", target(), {.threads = 256});
    TensorFormat format = columns % 2 == 0 ? aligned_rows(element) : TensorFormat{element};
    if (column_major) format.contiguous_axis = 0;
    const TensorParam to = b.tensor_param("c", format);
    const hopper::StagedStore output(b, element, {}, buffers);
    std::vector<double> expected(static_cast<std::size_t>(rows) * columns, -1);
    const Device on = scheduled(0);
    const Buffer c = on.upload(element, expected);
    for (int band = 0; band < std::ssize(widths); ++band) {
      output.store(to, {band, 0}, numbered_sums(b, {128, widths[band]}, {2, 1}, band),
                   [&, type = element](const RegisterTile& part) { return cast(part, type); });
      for (int row = 128 * band; row < std::min(128 * band + 128, rows); ++row) {
        for (int column = 0; column < std::min(widths[band], columns); ++column)
          expected[column_major ? column * rows + row : row * columns + column] =
              (row % 128 * 37 + column) % 509 + band;
      }
    }
    output.drain();
    on.load(b.finish())
        .launch({}, column_major ? Tensor::dense(c, {columns, rows}).transposed()
                                 : Tensor::dense(c, {rows, columns}));
    EXPECT_TRUE(same_elements(c.values(), expected));
  }
}

TEST(TileStoreErrors, AStagedStoreRefusesWhatItWouldScramble) {
  const Builder b("refused", Target::named("sm_90a"), {.threads = 256});
  const TensorParam c = b.tensor_param("c", aligned_rows(bf16));
  const auto refusal = [&](const MatrixView& to, Scalar element, Scalar converted) {
    return error_of([&] {
      hopper::StagedStore(b, element, {})
          .store(to, {0, 0}, numbered_sums(b, {128, 64}, {2, 1}, 0),
                 [&](const RegisterTile& part) { return cast(part, converted); });
    });
  };
  EXPECT_THAT(refusal(c, bf16, f16), HasSubstr("`convert` must give"));
  EXPECT_THAT(refusal(c, f16, f16), HasSubstr("the view holds bf16"));
  EXPECT_THAT(refusal(MatrixView(b.tensor_param("d", {f32})).transposed(), f32, f32),
              HasSubstr("transposes only 16-bit"));
  EXPECT_THAT(error_of([&] { hopper::StagedStore(b, bf16, {.barrier = 14}); }), HasSubstr("named barriers"));
  EXPECT_THAT(error_of([&] { hopper::StagedStore(b, e4m3, {}); }), HasSubstr("Use `store_tile`"));
}

}  // namespace
}  // namespace wavesmith::test
