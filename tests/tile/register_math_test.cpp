// Row reductions, masks and maps, products of register tiles, and tile queues.
#include <numeric>

#include "tile/tile_testing.hpp"

namespace wavesmith::test {
namespace {

class RegisterMath : public TileTest {
 protected:
  // Each matrix instruction for bf16, and on Hopper wgmma too.
  [[nodiscard]] std::vector<MmaOptions> products() const {
    std::vector<MmaOptions> all;
    if (target().has(Feature::wgmma)) all.push_back({{}, Shape{1, 1}});
    for (const MatrixInstruction& instruction : target().matrix_instructions) {
      if (instruction.input == bf16) all.push_back({{}, Shape{128 / target().wave_size, 1}, instruction});
    }
    return all;
  }

  static Tensor matrix(const Device& on, Scalar element, const std::vector<double>& values, int columns) {
    return Tensor::dense(on.upload(element, values), {std::ssize(values) / columns, columns});
  }
};
WAVESMITH_TEST_EVERYWHERE(RegisterMath);

SharedTile loaded(const Builder& b, std::string_view name, const MatrixView& view, Shape shape) {
  const TileLoader loader(b, view, shape, {.method = CopyMethod::registers});
  SharedTile tile(b, name, loader.format());
  loader.commit(loader.fetch({0, 0}), tile);
  if (b.target().has(Feature::wgmma)) hopper::fence_async_proxy(b);
  b.barrier();
  return tile;
}

// a · wᵀ, for rows of `depth`.
std::vector<double> product(const std::vector<double>& a, const std::vector<double>& w, std::size_t depth) {
  std::vector<double> sums;
  for (std::size_t i = 0; i < a.size(); i += depth) {
    for (std::size_t j = 0; j < w.size(); j += depth)
      sums.push_back(std::inner_product(&a[i], &a[i] + depth, &w[j], 0.0));
  }
  return sums;
}

TEST_P(RegisterMath, MapsMasksAndReducesRows) {
  const std::vector<double> input = Dice(1).integers(128L * 96, -9, 9);
  std::vector<double> tile(input.size());
  std::vector<double> sums(128);
  for (int row = 0; row < 128; ++row) {
    for (int column = 0; column < 96; ++column) {
      const bool stays = column >= row - 50 && column < 100 - row / 4;
      tile[row * 96 + column] = stays ? input[row * 96 + column] + (row + 3) % 5 - (column + 1) % 7 : -1;
      sums[row] += tile[row * 96 + column];
    }
    for (int column = 0; column < 96; ++column) tile[row * 96 + column] -= sums[row];
  }
  for (const MmaOptions& options : products()) {
    const Builder b("rows", target(), {.threads = 128});
    const TensorParam x = b.tensor_param("x", aligned_rows(f32));
    const Value totals = b.param("totals", pointer_to(f32));
    const Layout layout = Mma(b, bf16, {128, 96, 32}, options).layout();
    const TileRows rows(b, layout);
    const RegisterTile mapped = map_cells(
        load_tile(b, x, {0, 0}, {layout, {}, b.constant(vector_of(f32, layout.slots()), 0)}),
        {b.constant(i32, 3), b.constant(i32, 1)}, [](const Value& element, const Cell<Value>& cell) {
          return element + cast(cell.row % 5 - cell.column % 7, f32);
        });
    const RegisterTile masked = rows.mask(mapped, rows.indices() - 50, 100 - rows.indices() / 4, -1);
    const Value total = rows.reduce(masked, [](const Value& p, const Value& q) { return p + q; });
    store_tile(b, x, {0, 0}, masked.with(masked.values - rows.spread(total)));
    // Adding shows that each row is visited once.
    rows.for_each(
        total, [&](const Value& row, const Value& value) { b.atomic(AtomicOp::add, totals + row, value); });

    const Device on = scheduled(0);
    const Tensor data = matrix(on, f32, input, 96);
    const Buffer found = on.upload(std::vector<float>(128));
    on.load(b.finish()).launch({}, data, found);
    EXPECT_TRUE(same_elements(data.buffer.values(), tile));
    EXPECT_TRUE(same_elements(found.values(), sums));
  }
}

// 1 + (x · wᵀ) · v, where x comes from global memory and the first sums stay in registers.
TEST_P(RegisterMath, FeedsOneProductIntoAnother) {
  Dice dice(2);
  const std::vector<double> x = dice.integers(128L * 32, -1, 1), w = dice.integers(64L * 32, -1, 1);
  std::vector<double> v(64L * 32), v_transposed(v.size());
  for (int i = 0; i < 64 * 32; ++i) v[i] = v_transposed[i % 32 * 64 + i / 32] = dice.between(-1, 1);
  std::vector<double> expected = product(product(x, w, 32), v_transposed, 64);
  for (double& sum : expected) sum += 1;
  for (const MmaOptions& options : products()) {
    const Builder b("chain", target(), {.threads = 128});
    const TensorParam xs = b.tensor_param("x", aligned_rows(bf16)),
                      ws = b.tensor_param("w", aligned_rows(bf16));
    const TensorParam vs = b.tensor_param("v", aligned_rows(bf16)),
                      out = b.tensor_param("out", aligned_rows(f16));
    const Mma first(b, bf16, {128, 64, 32}, options), second(b, bf16, {128, 32, 64}, options);
    const SharedTile w_tile = loaded(b, "w", ws, {64, 32}),
                     v_tile = loaded(b, "v", MatrixView(vs).transposed(), {32, 64});
    Accumulator inner = first.multiply(load_tile(b, xs, {0, 0}, first.operand()), w_tile);
    const RegisterTile operand = cast(first.finish(inner), bf16);
    Accumulator outer =
        second.starting_from({second.layout(), {}, b.constant(vector_of(f32, second.layout().slots()), 1)});
    second.accumulate(outer, operand, v_tile);
    store_tile(b, out, {0, 0}, with_long_runs(cast(second.finish(outer), f16)));

    const Device on = scheduled(0);
    const Tensor found = Tensor::dense(on.allocate(f16, 128L * 32), {128, 32});
    on.load(b.finish())
        .launch({}, matrix(on, bf16, x, 32), matrix(on, bf16, w, 32), matrix(on, bf16, v, 32), found);
    EXPECT_TRUE(same_elements(found.buffer.values(), expected));
  }
}

TEST_P(RegisterMath, PairedRunsMakeStoresOfSixteenBytes) {
  if (!target().is_amd()) GTEST_SKIP() << "only AMD's accumulators have such runs";
  const Builder b("paired", target(), {.threads = 64});
  const TensorParam in = b.tensor_param("in", aligned_rows(f16)),
                    out = b.tensor_param("out", aligned_rows(f16));
  const Layout layout = Layout()
                            .repeat_slots(4, Axis::column)
                            .repeat_threads(16, Axis::row)
                            .repeat_threads(4, Axis::column)
                            .repeat_slots(2, Axis::column)
                            .repeat_slots(2, Axis::row);
  const RegisterTile tile = load_tile(b, in, {0, 0}, {layout, {}, b.constant(vector_of(f16, 16), 0)});
  for (const int first : {0, 8}) store_tile(b, out, {0, 0}, with_paired_runs(tile.part(first, 8)));
  EXPECT_EQ(with_paired_runs(tile).layout.run(), 8);
  EXPECT_EQ(with_paired_runs(cast(tile, f32)).layout, layout);
  const Kernel kernel = b.finish();
  EXPECT_EQ(compile(kernel).assembly.find("v_permlane16_swap") != std::string::npos,
            target().chip == Chip::gfx950);

  std::vector<double> values(32UL * 32);
  std::iota(values.begin(), values.end(), 0);
  const Device on = scheduled(0);
  const Tensor found = matrix(on, f16, std::vector<double>(values.size()), 32);
  on.load(kernel).launch({}, matrix(on, f16, values, 32), found);
  EXPECT_TRUE(same_elements(found.buffer.values(), values));
}

TEST_P(RegisterMath, ConvertsAndClearsSharedTiles) {
  const Builder b("convert", target(), {.threads = 192});
  const TensorParam in = b.tensor_param("in", aligned_rows(target().native_e4m3));
  const TensorParam out = b.tensor_param("out", aligned_rows(bf16));
  const SharedTile wide(b, "wide", {bf16, {40, 64}});
  convert_tile(b, loaded(b, "narrow", in, {40, 64}), wide);
  b.barrier();
  clear_rows(b, wide, b.param("first_row", i32));
  b.barrier();
  store_tile(b, out, {0, 0}, wide);

  const Device on = scheduled(0);
  const Program program = on.load(b.finish());
  std::vector<double> values = Dice(3).integers(40L * 64, -15, 15);
  const Tensor narrow = matrix(on, target().native_e4m3, values, 64);
  for (const int first_row : {50, 13, -2}) {
    const Tensor found = Tensor::dense(on.allocate(bf16, 40L * 64), {40, 64});
    program.launch({}, narrow, found, first_row);
    std::fill(values.begin() + 64L * std::clamp(first_row, 0, 40), values.end(), 0);
    EXPECT_TRUE(same_elements(found.buffer.values(), values));
  }
}

// The consumers learn from the notes where each tile goes, and when to stop.
TEST_P(RegisterMath, AQueueCarriesTilesAndNotes) {
  WAVESMITH_SKIP_WITHOUT(tma);
  const std::vector<double> values = Dice(4).integers(5L * 16 * 128, -99, 99);
  std::vector<double> reversed;
  for (std::ptrdiff_t tile = 4; tile >= 0; --tile)
    reversed.insert(reversed.end(), values.begin() + tile * 2048, values.begin() + (tile + 1) * 2048);
  for (const int stages : {1, 2, 3}) {
    const Builder b("queue", target(), {.threads = 256});
    const TensorParam in = b.tensor_param("in", aligned_rows(bf16)),
                      out = b.tensor_param("out", aligned_rows(bf16));
    const Team consumers{.first_thread = 128};
    hopper::TileQueue queue(b, in, {16, 128}, {stages, consumers, 1});
    b.when(b.thread_id() == 0, [&] {
      b.for_range(0, 5, [&](const Value& tile) { queue.push({tile * 16, 0}, 4 - tile); });
      queue.push_note(-1);
    });
    b.when(b.thread_id() >= 128, [&] {
      Value place;
      b.while_loop([&] { return (place = queue.note()) >= 0; },
                   [&] {
                     store_tile(b, out, {place, 0}, queue.front(), consumers);
                     queue.pop();
                   });
    });
    const Device on = scheduled(2 * stages);
    const Tensor found = Tensor::dense(on.allocate(bf16, std::ssize(values)), {80, 128});
    on.load(b.finish()).launch({}, matrix(on, bf16, values, 128), found);
    EXPECT_TRUE(same_elements(found.buffer.values(), reversed));
  }
}

TEST_P(RegisterMath, WarpgroupsTakeTurnsInOrder) {
  if (target().is_amd()) GTEST_SKIP() << "turns need named barriers";
  const Builder b("turns", target(), {.threads = 384});
  const Value log = b.param("log", pointer_to(i32));
  const hopper::Turns turns(b, {});
  b.for_range(0, 2, [&](const Value&) {
    turns.take();
    b.when(b.thread_id() % 128 == 0, [&] { b.store(log, b.load(log) * 10 + b.thread_id() / 128 + 1); });
    turns.pass();
  });
  turns.finish();
  const Device on = scheduled(4);
  const Buffer order = on.upload<int>({0});
  on.load(b.finish()).launch({}, order);
  EXPECT_EQ(order.download<int>()[0], 123123);
}

TEST(RegisterMathErrors, NameTheRule) {
  const Builder b("wrong", Target::named("gfx950"), {.threads = 256});
  const Mma square(b, bf16, {64, 64, 32}, {.waves = Shape{2, 2}}),
      tall(b, bf16, {64, 64, 32}, {.waves = Shape{4, 1}});
  const SharedTile w(b, "w", {bf16, {64, 32}});
  Accumulator sums = tall.zeros();
  EXPECT_THAT(error_of([&] { TileRows(b, square.layout()); }), HasSubstr("must lie in one wave"));
  EXPECT_THAT(error_of([&] { std::ignore = square.operand(); }), HasSubstr("Set `whole_rows`"));
  EXPECT_THAT(error_of([&] { tall.accumulate(sums, cast(tall.finish(sums), bf16), w); }),
              HasSubstr("A is a whole 64×32 tile of bf16"));
  EXPECT_THAT(error_of([&] { tall.accumulate(sums, tall.operand(), w.transposed()); }),
              HasSubstr("W is 64×32 bf16"));
  EXPECT_THAT(error_of([&] { std::ignore = square.starting_from(tall.finish(sums)); }),
              HasSubstr("this `Mma`'s `layout`"));
  EXPECT_THAT(
      error_of([&] { std::ignore = TileRows(b, tall.layout()).spread(b.constant(vector_of(f32, 3), 0)); }),
      HasSubstr("parts of 1 rows"));
  EXPECT_THAT(error_of([&] { hopper::TileQueue(b, b.tensor_param("x", aligned_rows(bf16)), {8, 64}); }),
              HasSubstr("needs TMA"));
  EXPECT_THAT(error_of([&] { b.expect(true, "{} and {}", {1}); }),
              HasSubstr("2 places for integers, and 1 are given"));
}

}  // namespace
}  // namespace wavesmith::test
