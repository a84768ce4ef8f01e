// Operands from shared tiles, and their products.
#include <set>

#include "tile/tile_testing.hpp"

namespace wavesmith::test {
namespace {

// Copies a dense row-major matrix into a new tile, an element at a time, so that no loader is involved.
SharedTile filled_tile(const Builder& b, std::string_view name, const SharedFormat& format) {
  const Value from = b.param(name, pointer_to(format.element));
  const SharedTile tile(b, fmt::format("{}_tile", name), format);
  const auto [rows, columns] = format.shape;
  b.for_range(b.thread_id(), rows * columns, b.options().threads,
              [&](const Value& i) { b.store(tile.at(i / columns, i % columns), b.load(from + i)); });
  matrix_barrier(b);
  return tile;
}

struct Product {
  Scalar input = bf16;
  MmaShape shape;
  int threads = 256;
  MmaOptions options = {};
  bool a_transposed = false;
  bool w_transposed = false;
};

class TileMma : public TileTest {
 protected:
  ReadInstruction check_reader(const MatrixInstruction& instruction, MatrixSide side,
                               const SharedFormat& format) {
    SCOPED_TRACE(fmt::format("{}x{}x{} {}, transposed {}, swizzle {}, padded {}", instruction.m,
                             instruction.n, instruction.k, name_of(instruction.input), format.transposed,
                             format.swizzle_bytes.value_or(-1), format.padded));
    const Layout layout = operand_layout(target(), instruction, side);
    const Shape size = layout.shape();
    const OperandReader reader(target(), instruction, side, format);
    const Builder b("read", target(), {.threads = target().wave_size});
    const SharedTile tile = filled_tile(b, "in", format);
    const Value out = b.param("out", pointer_to(format.element)) + b.global_thread_id() * layout.slots();
    b.store(out, reader.read(b, tile, b.block_id() * size.rows, {size.rows, size.columns}));
    const Kernel kernel = b.finish();
    if (seen_.insert({reader.instruction(), byte_size(format.element)}).second) expect_compiles(kernel);

    const auto values = Dice(1).integers(std::int64_t{format.shape.rows} * format.shape.columns, -8, 8);
    std::vector<double> expected;
    for (int thread = 0; thread < 2 * layout.threads(); ++thread) {
      for (int slot = 0; slot < layout.slots(); ++slot) {
        const Cell<int> cell = layout.element_at(thread % layout.threads(), slot);
        const int row = (thread / layout.threads() + 1) * size.rows + cell.row;
        expected.push_back(values[row * format.shape.columns + size.columns + cell.column]);
      }
    }
    const Buffer result = device().allocate(format.element, std::ssize(expected));
    device().load(kernel).launch({.blocks = 2}, device().upload(format.element, values), result);
    EXPECT_TRUE(same_elements(result.values(), expected));
    return reader.instruction();
  }

  void check_product(const Product& product, bool compiles) {
    const auto [m, n, k] = product.shape;
    SCOPED_TRACE(fmt::format("{}×{}×{} {}, transposed {} and {}", m, n, k, name_of(product.input),
                             product.a_transposed, product.w_transposed));
    const Builder b("product", target(), {.threads = product.threads});
    const SharedTile a = filled_tile(b, "a", {product.input, {m, k}, product.a_transposed});
    const SharedTile w = filled_tile(b, "w", {product.input, {n, k}, product.w_transposed});
    const TensorParam c = b.tensor_param("c", aligned_rows(f32));
    const Mma mma(b, product.input, product.shape, product.options);
    b.when(b.wave_id() >= product.options.team.first_thread / target().wave_size, [&] {
      Accumulator sums = mma.zeros();
      mma.accumulate(sums, a, w);
      mma.accumulate(sums, a, w);
      store_tile(b, c, {0, 0}, cast(mma.finish(sums), f32));
    });
    const Kernel kernel = b.finish();
    if (compiles) expect_compiles(kernel);

    Dice dice(m + n);
    const auto a_values = dice.integers(std::int64_t{m} * k, -3, 3);
    const auto w_values = dice.integers(std::int64_t{n} * k, -3, 3);
    std::vector<double> expected(static_cast<std::size_t>(m) * n);
    for (int i = 0; i < m * n; ++i) {
      for (int j = 0; j < k; ++j) expected[i] += 2 * a_values[i / n * k + j] * w_values[i % n * k + j];
    }
    const Device on = scheduled(0);
    const Buffer result = on.allocate(f32, std::ssize(expected));
    on.load(kernel).launch({}, on.upload(product.input, a_values), on.upload(product.input, w_values),
                           Tensor::dense(result, {m, n}));
    EXPECT_TRUE(same_elements(result.values(), expected));
  }

  std::set<std::pair<ReadInstruction, int>> seen_;
};
WAVESMITH_TEST_EVERYWHERE(TileMma);

TEST_P(TileMma, AReaderGivesEachLaneItsOperandFromAnyFormat) {
  using enum ReadInstruction;
  for (const MatrixInstruction& instruction : target().matrix_instructions) {
    const int size = byte_size(instruction.input);
    const ReadInstruction along_k = target().has(Feature::ldmatrix) && size <= 4 ? load_matrices : vector;
    ReadInstruction across_k = elements;
    if (target().has(Feature::ldmatrix) && size == 2) across_k = load_matrices_transposed;
    if (target().has(Feature::transposed_lds_reads) && size <= 2) across_k = read_transposed;
    for (const MatrixSide side : {MatrixSide::a, MatrixSide::b}) {
      const Shape shape{128, std::max(2 * instruction.k, size > 2 ? 32 : 96)};
      for (const bool transposed : {false, true}) {
        EXPECT_EQ(check_reader(instruction, side, {instruction.input, shape, transposed}),
                  transposed ? across_k : along_k);
        // The two sides differ only on Hopper, and the other formats add no instruction there.
        if (!device().is_simulated() || (side == MatrixSide::a && target().is_amd())) continue;
        const Shape small{96, 3 * instruction.k};
        EXPECT_EQ(check_reader(instruction, side, {instruction.input, small, transposed, 0}),
                  transposed ? across_k : along_k);
        if (size == 8) continue;  // It cannot be padded.
        EXPECT_EQ(check_reader(instruction, side, {instruction.input, small, transposed, 0, true}),
                  transposed ? elements : vector);
      }
    }
    if (!device().is_simulated()) break;
  }
}

TEST_P(TileMma, EveryInstructionMultipliesEitherMajor) {
  int index = 0;
  for (const MatrixInstruction& instruction : target().matrix_instructions) {
    for (int majors = 0; majors < 4; ++majors) {
      if (!device().is_simulated() && majors % 2 != index) continue;
      // An odd number of K steps cannot be read in pairs.
      const MmaShape shape{2 * instruction.m, 6 * instruction.n, (majors % 3 == 0 ? 2 : 3) * instruction.k};
      check_product({instruction.input,
                     shape,
                     4 * target().wave_size,
                     {.instruction = instruction},
                     majors / 2 == 1,
                     majors % 2 == 1},
                    majors == index % 4);
    }
    ++index;
  }
}

TEST_P(TileMma, TilesNeedNotBePowersOfTwo) {
  check_product({bf16, {128, 144, 64}}, true);
  check_product({f16, {128, 144, 48}, 256, {}, true, true}, false);
  check_product({f16, {192, 176, 32}, 384, {}, true, false}, false);
  check_product(
      {bf16,
       {64, 256, 32},
       384,
       {.team = {128}, .waves = Shape{1, target().has(Feature::wgmma) ? 2 : 256 / target().wave_size}},
       false,
       true},
      false);
}

TEST_P(TileMma, TheChipsOwnFp8Multiplies) {
  WAVESMITH_SKIP_WITHOUT(fp8_products);
  check_product({target().native_e4m3, {64, 48, 128}, 128}, true);
  check_product({target().native_e5m2, {128, 32, 96}, 128}, false);
}

TEST_P(TileMma, IntegersAndWideFloatsMultiply) {
  check_product({i8, {64, 48, 128}, 128}, true);
  check_product({i8, {64, 32, 64}, 128, {}, true}, false);
  check_product({f32, {64, 48, 32}, 128, {.tf32 = true}}, true);
  check_product({f32, {64, 32, 24}, 128, {.tf32 = true}, true}, false);
  check_product({f64, {32, 32, 16}, 128, {}, false, true}, true);
  for (int majors = 0; majors < 4; ++majors)
    check_product({f32, {64, 64, 36 + 4 * majors}, 128, {}, majors / 2 == 1, majors % 2 == 1}, majors == 1);
}

TEST_P(TileMma, OnlyTf32DropsBitsOfF32) {
  const double fine = 1 + 0x1p-11 + 0x1p-20;
  const bool has_tf32 = std::ranges::any_of(target().matrix_instructions, &MatrixInstruction::tf32);
  for (const bool tf32 : {false, true}) {
    const Builder b("precision", target(), {.threads = 128});
    const SharedTile a = filled_tile(b, "a", {f32, {64, 8}});
    const SharedTile w = filled_tile(b, "w", {f32, {16, 8}});
    const Mma mma(b, f32, {64, 16, 8}, {.tf32 = tf32});
    Accumulator sums = mma.multiply(a, w);
    store_tile(b, b.tensor_param("c", aligned_rows(f32)), {0, 0}, mma.finish(sums));
    const Buffer result = device().allocate(f32, 1024);
    device()
        .load(b.finish())
        .launch({}, device().upload(f32, std::vector(512, fine)), device().upload(f32, std::vector(128, 1.0)),
                Tensor::dense(result, {64, 16}));
    EXPECT_THAT(result.values(), testing::Each(tf32 && has_tf32 ? 8 : 8 * fine));
  }
}

TEST_P(TileMma, SumsOfEveryTypeServeAsTheNextA) {
  constexpr int side = 64;
  constexpr int narrow = 32;
  for (const Scalar input : {narrowest_input(target()), i8, f32, f64}) {
    SCOPED_TRACE(name_of(input));
    const Builder b("chain", target(), {.threads = 128});
    const SharedTile a = filled_tile(b, "a", {input, {side, narrow}});
    const SharedTile w = filled_tile(b, "w", {input, {side, narrow}});
    const SharedTile v = filled_tile(b, "v", {input, {narrow, side}});
    const MmaOptions options{.whole_rows = true, .tf32 = true};
    const Mma first(b, input, {side, side, narrow}, options);
    const Mma second(b, input, {side, narrow, side}, options);
    Accumulator inner = first.multiply(a, w);
    Accumulator outer = second.multiply(cast(first.finish(inner), input), v);
    store_tile(b, b.tensor_param("c", aligned_rows(f32)), {0, 0}, cast(second.finish(outer), f32));

    Dice dice(3);
    std::vector<std::vector<double>> inputs;
    for (int i = 0; i < 3; ++i) inputs.push_back(dice.integers(std::int64_t{side} * narrow, -1, 1));
    std::vector<double> expected(inputs[0].size());
    for (int cell = 0; cell < side * side; ++cell) {
      double sum = 0;
      for (int k = 0; k < narrow; ++k)
        sum += inputs[0][cell / side * narrow + k] * inputs[1][cell % side * narrow + k];
      for (int n = 0; n < narrow; ++n)
        expected[cell / side * narrow + n] +=
            decode(input, encode(input, sum)) * inputs[2][n * side + cell % side];
    }
    const Device on = scheduled(0);
    const Buffer result = on.allocate(f32, std::ssize(expected));
    on.load(b.finish())
        .launch({}, on.upload(input, inputs[0]), on.upload(input, inputs[1]), on.upload(input, inputs[2]),
                Tensor::dense(result, {side, narrow}));
    EXPECT_TRUE(same_elements(result.values(), expected));
  }
}

TEST_P(TileMma, TransposedOperandsAreRightWhereverAWavesPartStarts) {
  for (int seed = 0; seed < sweep(40, 1) && !HasFailure(); ++seed) {
    Dice dice(seed);
    const auto& table = target().matrix_instructions;
    const MatrixInstruction instruction = table[dice.between(0, static_cast<int>(table.size()) - 1)];
    const Shape waves = dice.pick<Shape>({{1, 2}, {1, 3}, {1, 4}, {2, 2}});
    const MmaShape shape{waves.rows * instruction.m * dice.between(1, 2),
                         waves.columns * instruction.n * dice.between(1, instruction.n == 32 ? 3 : 6),
                         instruction.k * dice.between(1, 2)};
    const int threads = waves.rows * waves.columns * target().wave_size;
    check_product({instruction.input, shape, threads, {{}, waves, instruction}, true, true}, false);
  }
}

TEST_P(TileMma, AWThatIsDeclaredTransposedGivesTheSameProduct) {
  for (const MatrixInstruction& instruction : target().matrix_instructions) {
    if (instruction.input != bf16) continue;
    for (const int blocks : {3, 6, 4}) {
      const MmaShape shape{instruction.m, 2 * blocks * instruction.n, 2 * instruction.k};
      const MmaOptions options{.waves = Shape{1, 2}, .instruction = instruction, .transposed_w = true};
      check_product({bf16, shape, 2 * target().wave_size, options, false, true}, false);
    }
  }
}

using TileWgmma = TileMma;
WAVESMITH_SUITE_NEEDS(TileWgmma, wgmma);
WAVESMITH_TEST_ON(TileWgmma, "sim:sm_90a", "cuda");

TEST_P(TileWgmma, DescriptorsSuitEverySwizzleAndMajor) {
  for (int seed = 0; seed < sweep(30, 4) && !HasFailure(); ++seed) {
    Dice dice(seed);
    const int warpgroups = dice.between(1, 2);
    const MmaShape shape{64 * warpgroups * dice.between(1, 2), 16 * dice.between(1, 8),
                         16 * dice.between(1, 8)};
    check_product(
        {bf16, shape, 128 * warpgroups, {.waves = Shape{warpgroups, 1}}, dice.one_in(2), dice.one_in(2)},
        seed < 2);
  }
}

TEST(TileOperandReader, TransposedReadsPointWhereAmdsFormulasDo) {
  for (const int size : {16, 32}) {
    const OperandReader reader(Target::named("gfx950"), {size, size, 512 / size, f16}, MatrixSide::b,
                               {f16, {64, 64}, true});
    ASSERT_EQ(reader.reads(), 2);
    for (int lane = 0; lane < 64; ++lane) {
      for (const int half : {0, 1}) {
        const int n = (size == 32 ? 16 * (lane / 16 % 2) : 0) + 4 * (lane % 4);
        const int k = 8 * (lane / size) + 4 * half + lane % 16 / 4;
        ASSERT_EQ(pair_of(reader.address(lane, 32, half)), std::pair(n, 32 + k));
      }
    }
    EXPECT_THAT(error_of([&] { (void)reader.address(0, 0, 2); }), HasSubstr("no read 2"));
  }
}

TEST(TileOperandReader, AddressesInAKernelAgreeWithTheHost) {
  for (const Target& target : Target::all()) {
    const Device device = Device::open(fmt::format("sim:{}", target.name));
    const Builder b("addresses", target, {.threads = target.wave_size});
    const Value out = b.param("out", pointer_to(i32)) + 2 * b.thread_id();
    std::vector<int> expected;
    for (const MatrixInstruction& instruction : target.matrix_instructions) {
      for (const bool transposed : {false, true}) {
        const OperandReader reader(target, instruction, MatrixSide::a,
                                   {instruction.input, {64, 256}, transposed});
        for (int read = 0; read < reader.reads(); ++read) {
          const Cell<Value> cell = reader.address(b.lane_id(), b.block_id() + 128, read);
          b.store(out + expected.size(), concat({cell.row, cell.column}));
          for (int lane = 0; lane < target.wave_size; ++lane)
            expected.insert(expected.end(),
                            {reader.address(lane, 128, read).row, reader.address(lane, 128, read).column});
        }
      }
    }
    const Buffer result = device.allocate(i32, std::ssize(expected));
    device.load(b.finish()).launch({}, result);
    EXPECT_TRUE(same_elements(result.download<int>(), expected));
  }
}

TEST(TileOperandReader, AnOperandOutsideTheTileIsRefused) {
  const Builder b("refused", Target::named("gfx950"));
  const SharedTile tile(b, "tile", {f16, {32, 64}, true});
  const OperandReader reader(b.target(), {16, 16, 32, f16}, MatrixSide::a, tile.format());
  for (const int first_row : {-16, 2, 32})
    EXPECT_THAT(error_of([&] { (void)reader.read(b, tile, first_row); }), HasSubstr("no 16×32 operand"));
  for (const int column : {-32, 16, 64})
    EXPECT_THAT(error_of([&] { (void)reader.read(b, tile, 0, {0, column}); }), HasSubstr("no 16×32 operand"));
  EXPECT_THAT(error_of([&] { (void)reader.read(b, tile.transposed(), 0); }), HasSubstr("was made for"));
}

TEST(TileMmaErrors, TheWrongFp8FamilyIsRefusedByName) {
  for (const Target& target : Target::all()) {
    const Scalar foreign = target.native_e4m3 == e4m3 ? e4m3fnuz : e4m3;
    EXPECT_THAT(
        error_of([&] { Mma(Builder("refused", target), foreign, {128, 128, 128}); }),
        AllOf(HasSubstr("mma_test.cpp"), HasSubstr(fmt::format("cannot compute with {};", name_of(foreign))),
              HasSubstr(fmt::format("are {} and", name_of(target.native_e4m3)))));
  }
}

TEST(TileMmaErrors, AChipWithoutFp8ProductsSaysSo) {
  for (const char* name : {"gfx90a", "sm_80"}) {
    EXPECT_THAT(error_of([&] { Mma(Builder("refused", Target::named(name)), e4m3, {128, 128, 128}); }),
                HasSubstr(fmt::format("{} has no fp8 products; they exist on gfx942", name)));
  }
}

TEST(TileMmaErrors, ImpossibleProductsAreRefused) {
  const Builder b("refused", Target::named("sm_90a"), {.threads = 128});
  EXPECT_THAT(error_of([&] { Mma(b, i32, {64, 64, 64}); }), HasSubstr("no matrix instruction for i32"));
  EXPECT_THAT(error_of([&] { (void)Mma(b, f32, {64, 64, 64}).operand(); }), HasSubstr("set `tf32`"));
  EXPECT_THAT(error_of([&] { Mma(b, i8, {64, 40, 64}); }), HasSubstr("cannot divide"));
  EXPECT_THAT(error_of([&] { Mma(b, f16, {0, 64, 64}); }), HasSubstr("1 to 4096"));
  EXPECT_THAT(error_of([&] { Mma(b, f16, {48, 64, 64}); }), HasSubstr("cannot divide"));
  EXPECT_THAT(error_of([&] { Mma(b, f16, {64, 64, 64}, {.waves = Shape{0, 0}}); }),
              HasSubstr("cannot divide"));
  EXPECT_THAT(error_of([&] { Mma(b, f16, {256, 256, 64}); }), HasSubstr("Use more threads"));

  const Mma mma(b, e4m3, {64, 64, 64});
  Accumulator sums = mma.zeros();
  const SharedTile tile(b, "tile", {e4m3, {64, 64}});
  const SharedTile plain(b, "plain", {e4m3, {64, 64}, false, 0});
  const SharedTile other(b, "other", {e5m2, {64, 64}});
  Accumulator foreign;
  EXPECT_THAT(error_of([&] { mma.accumulate(foreign, tile, tile); }), HasSubstr("`zeros`"));
  EXPECT_THAT(error_of([&] { mma.accumulate(sums, tile, other); }), HasSubstr("64×64 e5m2"));
  EXPECT_THAT(error_of([&] { mma.accumulate(sums, tile, plain); }), HasSubstr("needs TMA's swizzle"));
  EXPECT_THAT(error_of([&] { (void)mma.read(tile, tile); }), HasSubstr("reads shared memory itself"));
  EXPECT_THAT(error_of([&] { mma.accumulate(sums, tile, tile.transposed()); }), HasSubstr("mma_test.cpp"));
}

}  // namespace
}  // namespace wavesmith::test
