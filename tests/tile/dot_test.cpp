// `dot`, and the pipelined loop.
#include "tile/tile_testing.hpp"

namespace wavesmith::test {
namespace {

using testing::Not;

// Small integers, whose products are exact in every type.
struct IntegerMatrix {
  static IntegerMatrix random(Dice& dice, int rows, int columns, int reach = 2) {
    return {rows, columns, dice.integers(std::int64_t{rows} * columns, -reach, reach)};
  }

  [[nodiscard]] IntegerMatrix transposed() const {
    IntegerMatrix result{columns, rows, values};
    for (int i = 0; i < rows * columns; ++i) result.values[i % columns * rows + i / columns] = values[i];
    return result;
  }
  [[nodiscard]] IntegerMatrix times(const IntegerMatrix& right) const {
    IntegerMatrix result{rows, right.columns, std::vector<double>(std::size_t{1} * rows * right.columns)};
    for (int i = 0; i < rows * right.columns; ++i) {
      for (int k = 0; k < columns; ++k)
        result.values[i] +=
            values[i / right.columns * columns + k] * right.values[k * right.columns + i % right.columns];
    }
    return result;
  }
  [[nodiscard]] Tensor on(const Device& device, Scalar element, bool is_column_major = false) const {
    if (is_column_major) return transposed().on(device, element).transposed();
    return Tensor::dense(device.upload(element, values), {rows, columns});
  }

  int rows;
  int columns;
  std::vector<double> values;
};

enum class Held : std::uint8_t { loaded, computed, placed, shared, shared_transposed };

DotOperand dot_operand(const Builder& b, const std::string& name, Scalar element, Shape shape, Held held) {
  const Tile tile = load(b, b.tensor_param(name, {element}), {0, 0}, shape);
  if (held == Held::loaded) return tile;
  if (held == Held::computed) return cast(cast(tile, f32) * 1, element);
  if (held == Held::placed) return tile.convert(tile.layout());
  const SharedTile shared(b, name + "_tile", {element, shape, held == Held::shared_transposed});
  store(b, shared, tile);
  matrix_barrier(b);
  return shared;
}

struct MatmulCase {
  Scalar input = bf16;
  MmaShape tile;
  int threads = 128;
  bool b_is_column_major = true;
  int stages = 3;
};

// C = A·B, where each block takes every other row of tiles, so that its pipelined loop runs several times.
Kernel pipelined_matmul(const Target& target, const MatmulCase& test, bool is_persistent) {
  const Builder b("matmul", target, {.threads = test.threads});
  const TensorParam x = b.tensor_param("x", aligned_rows(test.input));
  const TensorParam w = b.tensor_param("w", aligned_rows(test.input, test.b_is_column_major ? 0 : 1));
  const TensorParam c = b.tensor_param("c", {accumulator_for(test.input)});
  const MmaShape tile = test.tile;
  const auto multiply = [&](const Value& row) {
    TileVar sums = b.var(zeros(b, {tile.m, tile.n}, accumulator_for(test.input)));
    pipelined(b, {0, ceil_div(x.extents[1], tile.k)},
              {tiles(x, {row, each_step}, {tile.m, tile.k}), tiles(w, {each_step, 0}, {tile.k, tile.n})},
              test.stages, [&](const Value& /*step*/, const std::vector<SharedTile>& step) {
                sums = dot(step[0], step[1], sums, {.tf32 = true});
              });
    store(b, c, {row, 0}, sums);
  };
  if (is_persistent) {
    b.for_range(0, ceil_div(x.extents[0], tile.m), multiply);
  } else {
    multiply(b.block_id());
  }
  return b.finish();
}

class TileDot : public TileTest {
 protected:
  void check_matmul(const MatmulCase& test, int m, int k, bool is_persistent) {
    SCOPED_TRACE(
        fmt::format("{} in tiles of {}×{}×{}", name_of(test.input), test.tile.m, test.tile.n, test.tile.k));
    Dice dice(m);
    const IntegerMatrix x = IntegerMatrix::random(dice, m, k);
    const IntegerMatrix w = IntegerMatrix::random(dice, k, test.tile.n);
    const Device on = scheduled(0);
    const Buffer result = on.allocate(accumulator_for(test.input), std::int64_t{m} * test.tile.n);
    on.load(pipelined_matmul(target(), test, is_persistent))
        .launch({.blocks = is_persistent ? 1 : ceil_div(m, test.tile.m)}, x.on(on, test.input),
                w.on(on, test.input, test.b_is_column_major), Tensor::dense(result, {m, test.tile.n}));
    EXPECT_TRUE(same_elements(result.values(), x.times(w).values));
  }
};
WAVESMITH_TEST_EVERYWHERE(TileDot);

TEST_P(TileDot, MultipliesAnyShapeFromAnywhere) {
  const std::array types = {bf16, i8, f32, target().native_e4m3, f32, f64, f16};
  for (int seed = 0; seed < sweep(28, 7) && !HasFailure(); ++seed) {
    Dice dice(seed);
    const Scalar input = types.at(seed % types.size());
    const bool tf32 = seed % types.size() == 4;
    const auto side = [&] { return dice.one_in(2) ? dice.between(1, 40) : dice.pick({16, 32, 64}); };
    const MmaShape shape{side(), side(), side()};
    const int threads = dice.pick({64, 128, 128, 192, 256});
    const auto a_held = static_cast<Held>(dice.between(0, 4));
    const auto b_held = static_cast<Held>(dice.between(0, 4));
    const bool adds = dice.one_in(2);
    SCOPED_TRACE(fmt::format("seed {}: {}×{}×{} {}, {} threads, held {} and {}", seed, shape.m, shape.n,
                             shape.k, name_of(input), threads, static_cast<int>(a_held),
                             static_cast<int>(b_held)));
    if (input == f64 && shape.k * (shape.m + shape.n) > 3000) continue;  // Two copies would not fit gfx942.

    const Builder b("product", target(), {.threads = threads});
    const DotOperand left = dot_operand(b, "a", input, {shape.m, shape.k}, a_held);
    const DotOperand right = dot_operand(b, "b", input, {shape.k, shape.n}, b_held);
    const Tile columns = cast(iota(b, {1, shape.n}, Axis::column), accumulator_for(input));
    store(b, b.tensor_param("c", {f64}), {0, 0},
          adds ? dot(left, right, columns, {tf32}) : dot(left, right, DotOptions{tf32}));

    const IntegerMatrix x = IntegerMatrix::random(dice, shape.m, shape.k);
    const IntegerMatrix w = IntegerMatrix::random(dice, shape.k, shape.n);
    std::vector<double> expected = x.times(w).values;
    for (int i = 0; adds && i < shape.m * shape.n; ++i) expected[i] += i % shape.n;
    const Device on = scheduled(0);
    const Buffer result = on.allocate(f64, std::ssize(expected));
    on.load(b.finish())
        .launch({}, x.on(on, input), w.on(on, input), Tensor::dense(result, {shape.m, shape.n}));
    EXPECT_TRUE(same_elements(result.values(), expected));
  }
}

TEST_P(TileDot, APipelinedMatmulTakesEveryTypeAndEitherMajor) {
  check_matmul({bf16, {128, 32, 32}}, 130, 136, false);
  check_matmul({i8, {64, 64, 64}, 128, false, 4}, 64, 144, false);
  check_matmul({i8, {16, 64, 32}, 128, true, 2}, 16, 96, false);
  check_matmul({f32, {64, 32, 16}, 128, false}, 64, 36, false);
  check_matmul({f64, {32, 16, 8}, 64}, 32, 18, false);
  check_matmul({f16, {24, 24, 24}}, 24, 72, false);
}

TEST_P(TileDot, APipelinedLoopMayRunManyTimes) {
  for (const int steps : {1, 3, 4, 8}) check_matmul({f16, {64, 16, 16}}, 192, 16 * steps, true);
}

// Attention without its softmax, over one head of a batch, in two loops that share their memory.
Kernel two_products(const Target& target, Scalar input) {
  const Builder b("chain", target, {.threads = 128});
  TensorFormat heads = aligned_rows(input, 3);
  heads.rank = 4;
  const TensorParam q = b.tensor_param("q", aligned_rows(input));
  const TensorParam k = b.tensor_param("k", heads);
  const TensorParam out = b.tensor_param("out", {f32});
  const Tile queries = load(b, q, {0, 0}, {64, 32});
  TileVar sums = b.var(zeros(b, {64, 32}, accumulator_for(input)));
  for (const Steps& steps : {Steps{0, 2}, Steps{2, 3}}) {
    pipelined(b, steps, {tiles(k, {1, 2, each_step, 0}, {32, 32})}, 2,
              [&](const Value& step, const std::vector<SharedTile>& keys) {
                const Tile scores = dot(queries, keys[0].transposed());
                sums = dot(cast(scores + cast(step, scores.element()), input), keys[0], sums);
              });
  }
  store(b, out, {0, 0}, sums);
  return b.finish();
}

TEST_P(TileDot, AProductFeedsTheNextOverLeadingAxes) {
  Dice dice(5);
  const IntegerMatrix q = IntegerMatrix::random(dice, 64, 32, 1);
  const IntegerMatrix heads = IntegerMatrix::random(dice, 6 * 80, 32, 1);
  const IntegerMatrix k{80, 32, {heads.values.end() - std::ptrdiff_t{80} * 32, heads.values.end()}};
  IntegerMatrix scores = q.times(k.transposed());
  for (int i = 0; i < 64 * 80; ++i) scores.values[i] += static_cast<int>(i % 80 / 32);
  for (const Scalar input : {bf16, i8, f32}) {
    const Device on = scheduled(0);
    const Buffer result = on.allocate(f32, std::int64_t{64} * 32);
    on.load(two_products(target(), input))
        .launch({}, q.on(on, input), Tensor::dense(on.upload(input, heads.values), {2, 3, 80, 32}),
                Tensor::dense(result, {64, 32}));
    EXPECT_TRUE(same_elements(result.values(), scores.times(k).values)) << name_of(input);
  }
}

TEST(TileDotCode, ChainedProductsAndSuccessiveLoopsTakeOneRingAndNoOtherMemory) {
  for (const Target& target : Target::all()) {
    constexpr int ring_bytes = 2 * 32 * 32 * 2;
    EXPECT_LE(two_products(target, bf16).shared_bytes(), ring_bytes + 2048) << target.name;
  }
}

TEST(TileDotCode, ACarriedAccumulatorStaysInFlightOnHopper) {
  for (const MatmulCase& test : {MatmulCase{i8, {128, 256, 128}, 256}, {bf16, {128, 64, 64}, 128, false}}) {
    // `compile` refuses a kernel whose wgmmas ptxas serialises.
    const CompiledKernel compiled =
        compile(pipelined_matmul(Target::named("sm_90a"), test, test.input == bf16));
    const std::string& ptx = compiled.assembly;
    EXPECT_THAT(ptx, HasSubstr("cp.async.bulk.tensor"));
    const std::size_t commit = ptx.rfind("wgmma.commit_group");
    EXPECT_THAT(ptx.substr(commit, ptx.find("bra", commit) - commit), Not(HasSubstr("wgmma.wait_group")));
    EXPECT_THAT(ptx, HasSubstr("wgmma.wait_group.sync.aligned 1"));
  }
}

// Without that use, ptxas may hand the queries' registers to other values.
TEST(TileDotCode, AnAThatWasSetBeforeItsLoopIsUsedAfterIt) {
  const std::string ptx = compile(two_products(Target::named("sm_90a"), bf16)).assembly;
  EXPECT_THAT(ptx, HasSubstr("@never st.shared.b32 [count+28]"));
}

TEST(TileDotErrors, NameTheLineAndTheWayOut) {
  const Builder b("refused", Target::named("gfx942"), {.threads = 64});
  const TensorParam x = b.tensor_param("x", aligned_rows(f16));
  const Tile wide = zeros(b, {16, 32}, f16);
  const Tile square = zeros(b, {32, 32}, f16);
  const auto expect_refused = [](const std::function<void()>& action, const char* words) {
    EXPECT_THAT(error_of(action), AllOf(HasSubstr("dot_test.cpp"), HasSubstr(words)));
  };
  expect_refused([&] { dot(wide, wide); }, "transpose the second");
  expect_refused([&] { dot(wide, cast(square, bf16)); }, "not f16 and bf16");
  expect_refused([&] { dot(cast(wide, i32), cast(square, i32)); }, "floats or i8, not i32");
  expect_refused([&] { dot(wide, square, wide); }, "summed in f32");
  expect_refused([&] { dot(wide, square, zeros(b, {32, 32})); }, "does not broadcast");
  expect_refused([&] { dot(zeros(b, {256, 8}, f16), zeros(b, {8, 128}, f16)); },
                 "too large for the registers");
  expect_refused([&] { tiles(x, {0, 0}, {16, 16}); }, "`each_step`");
  expect_refused([&] { tiles(x, {each_step}, {16, 16}); }, "has 2 axes");
  const auto nothing = [](const Value&, const std::vector<SharedTile>&) {};
  expect_refused([&] { pipelined(b, {0, 4}, {tiles(x, {0, each_step}, {256, 128})}, 2, nothing); },
                 "Use smaller tiles");
  expect_refused([&] { pipelined(b, {0, 4}, {tiles(x, {0, each_step}, {16, 16})}, 1, nothing); },
                 "2 to 32 stages");
  const Pipeline pipeline(b, {TileLoader(b, x, {16, 16})}, 2);
  expect_refused([&] { (void)pipeline.step(); }, "only inside the body");

  const Builder ragged("ragged", b.target(), {.threads = 96});
  expect_refused([&] { dot(zeros(ragged, {8, 8}), zeros(ragged, {8, 8})); }, "whole waves");
}

}  // namespace
}  // namespace wavesmith::test
