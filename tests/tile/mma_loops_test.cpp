// Products that are still in flight when a loop goes round. The next pass must not write their registers.
#include "tile/tile_testing.hpp"

namespace wavesmith::test {
namespace {

constexpr MmaShape loop_shape{64, 32, 32};
constexpr int loop_passes = 6;

// W is all ones, so a product with an A that is `number` everywhere adds 32 · `number` to each sum.
struct LoopedProduct {
  explicit LoopedProduct(const Target& target) : b("looped", target, {.threads = 128}) {
    b.for_range(b.thread_id(), 64 * 32, 128, [&](const Value& i) {
      b.store(a_ones.at(i / 32, i % 32), 1);
      b.when(i < 32 * 32, [&] { b.store(w_ones.at(i / 32, i % 32), 1); });
    });
    if (target.has(Feature::wgmma)) hopper::fence_async_proxy(b);
    b.barrier();
  }

  [[nodiscard]] RegisterTile a(const Operand& number) const {
    return mma.operand().with(cast(b.load(numbers + number), f16));
  }
  [[nodiscard]] Accumulator sums_from(const Operand& number) const {
    const Value zeros = b.constant(vector_of(f32, mma.layout().slots()), 0);
    return mma.starting_from({mma.layout(), {}, zeros + b.load(numbers + number)});
  }
  void store(Accumulator& sums) const { store_tile(b, c, {b.block_id(), 0}, mma.finish(sums)); }

  Builder b;
  TensorParam w = b.tensor_param("w", aligned_rows(f16));
  TensorParam c = b.tensor_param("c", aligned_rows(f32));
  Value numbers = b.param("numbers", pointer_to(f32));  // Each is its index.
  Value passes = b.param("passes", i32);
  Mma mma{b,
          f16,
          loop_shape,
          {.waves = Shape{b.target().has(Feature::wgmma) ? 1 : 128 / b.target().wave_size, 1}}};
  SharedTile a_ones{b, "a_ones", {f16, {64, 32}}};
  SharedTile w_ones{b, "w_ones", {f16, {32, 32}}};
};

class MmaLoops : public TileTest {
 protected:
  // Gives the kernel's waits for wgmma.
  int expect_sums(const LoopedProduct& product, int wanted) const {
    const Kernel kernel = product.b.finish();
    expect_compiles(kernel);
    const Device on = scheduled(0);
    const std::int64_t rows = std::int64_t{loop_shape.m} * (on.is_simulated() ? 1 : 264);
    const std::int64_t depth = std::int64_t{loop_shape.k} * loop_passes;
    const Buffer sums = on.allocate(f32, rows * loop_shape.n);
    const Buffer ones = on.upload(f16, std::vector<double>(loop_shape.n * depth, 1));
    on.load(kernel).launch({.blocks = static_cast<int>(rows / loop_shape.m)},
                           Tensor::dense(ones, {loop_shape.n, depth}),
                           Tensor::dense(sums, {rows, loop_shape.n}),
                           on.upload(f32, std::vector<double>{0, 1, 2, 3, 4, 5, 6}), loop_passes);
    EXPECT_TRUE(same_elements(sums.values(), std::vector<double>(rows * loop_shape.n, wanted)));
    const std::string text = kernel.to_string();
    int waits = 0;
    for (auto at = text.find("wgmma_wait"); at != std::string::npos; at = text.find("wgmma_wait", at + 1))
      ++waits;
    return waits;
  }

  [[nodiscard]] int on_hopper(int waits) const { return target().has(Feature::wgmma) ? waits : 0; }
};
WAVESMITH_TEST_ON(MmaLoops, "sim:gfx950", "sim:sm_90a", "cuda");

TEST_P(MmaLoops, AnAInRegistersIsExactInAPipelineOfAnyDepth) {
  for (const int stages : {2, 3, 5}) {
    const LoopedProduct p(target());
    const TileLoader tiles(p.b, p.w, {loop_shape.n, loop_shape.k});
    const Pipeline pipeline(p.b, {tiles}, stages);
    Accumulator sums = p.mma.zeros();
    Var step = p.b.var(0);
    pipeline.run({0, p.passes}, {tiles.row(0)}, [&](const auto& w) {
      p.mma.accumulate(sums, p.a(step), w[0]);
      step += 1;
    });
    p.store(sums);
    expect_sums(p, 32 * 15);
  }
}

TEST_P(MmaLoops, AnAInRegistersIsExactInBranchesOfAWhileLoop) {
  const LoopedProduct p(target());
  Accumulator sums = p.mma.zeros();
  Var step = p.b.var(0);
  p.b.while_loop([&] { return step < p.passes; },
                 [&] {
                   p.b.when(
                       step % 3 == 0, [&] { p.mma.accumulate(sums, p.a(step), p.w_ones); },
                       [&] { p.mma.accumulate(sums, p.a(step + 1), p.w_ones); });
                   step += 1;
                 });
  p.store(sums);
  expect_sums(p, 32 * (15 + 4));
}

TEST_P(MmaLoops, AnAInAVariableMayBeFetchedAPassAhead) {
  for (const bool fetches_first : {false, true}) {
    const LoopedProduct p(target());
    Accumulator sums = p.mma.zeros();
    Var a = p.b.var(p.a(0).values);
    p.b.for_range(0, p.passes, [&](const Value& step) {
      const RegisterTile current = p.mma.operand().with(a);
      if (fetches_first) a = p.a(step + 1).values;
      p.mma.accumulate(sums, current, p.w_ones);
      if (!fetches_first) a = p.a(step + 1).values;
    });
    p.store(sums);
    expect_sums(p, 32 * 15);
  }
}

TEST_P(MmaLoops, TheNextAMayBeFetchedBeforeThePassFinishesItsProduct) {
  const LoopedProduct p(target());
  Accumulator sums = p.mma.zeros();
  Var a = p.b.var(p.b.load(p.w.data, p.mma.operand().slots()));
  p.b.for_range(0, p.passes, [&](const Value& step) {
    p.mma.accumulate(sums, p.mma.operand().with(a), p.w_ones);
    a = load_tile(p.b, p.w, {0, step}, p.mma.operand()).values;
    p.b.barrier();
    static_cast<void>(p.mma.finish(sums));
  });
  // W has 32 rows, so the other 32 of A are zero after the first pass.
  const RegisterTile total = map_cells(p.mma.finish(sums), {p.b.constant(i32, 0), p.b.constant(i32, 0)},
                                       [](const Value& sum, const Cell<Value>& cell) {
                                         return select(cell.row < 32, sum, sum * loop_passes);
                                       });
  store_tile(p.b, p.c, {p.b.block_id(), 0}, total);
  EXPECT_EQ(expect_sums(p, 32 * loop_passes), on_hopper(3));
}

TEST_P(MmaLoops, APassMayLeaveItsOwnSumsUnfinished) {
  for (const bool in_inner_loop : {false, true}) {
    const LoopedProduct p(target());
    p.b.for_range(0, p.passes, [&](const Value& step) {
      Accumulator sums = p.sums_from(step);
      const auto add = [&] { p.mma.accumulate(sums, p.a_ones, p.w_ones); };
      in_inner_loop ? p.b.for_range(0, p.passes, [&](const Value&) { add(); }) : add();
      p.b.when(step == 4, [&] { p.store(sums); });
    });
    EXPECT_EQ(expect_sums(p, 4 + 32 * (in_inner_loop ? loop_passes : 1)), on_hopper(2));
  }
}

TEST_P(MmaLoops, SumsThatLoopsCarryStayInFlight) {
  const LoopedProduct p(target());
  Accumulator sums = p.mma.zeros();
  p.b.for_range(0, p.passes, [&](const Value& step) {
    p.b.for_range(0, step, [&](const Value&) { p.mma.accumulate(sums, p.a_ones, p.w_ones); });
  });
  p.store(sums);
  EXPECT_EQ(expect_sums(p, 32 * 15), on_hopper(1));
}

TEST_P(MmaLoops, APassThatFinishesItsProductsGetsNoFurtherWait) {
  const LoopedProduct p(target());
  Var total = p.b.var(p.b.constant(vector_of(f32, p.mma.layout().slots()), 0));
  p.b.for_range(0, p.passes, [&](const Value& step) {
    Accumulator first = p.mma.multiply(p.a(step), p.w_ones);
    Accumulator second = p.mma.multiply(p.a_ones, p.w_ones);
    total += p.mma.finish(first, 1).values;
    total += p.mma.finish(second).values;
  });
  store_tile(p.b, p.c, {p.b.block_id(), 0}, {p.mma.layout(), {}, total});
  EXPECT_EQ(expect_sums(p, 32 * (15 + loop_passes)), on_hopper(2));
}

// On the chip an mbarrier arrival overtakes `ldmatrix`, and TMA then refills the stage under it.
TEST(FreeingAStage, ComesAfterAProxyFenceOnlyIfThreadsReadTheStage) {
  const Target& target = Target::named("sm_90a");
  for (const bool uses_wgmma : {false, true}) {
    const Builder b("split", target, {.threads = 256});
    const TensorParam a = b.tensor_param("a", aligned_rows(f16));
    const TensorParam c = b.tensor_param("c", aligned_rows(f32));
    const Team consumers{.first_thread = 128};
    const TileLoader tiles(b, a, {64, 64});
    const hopper::SplitPipeline pipeline(b, {tiles}, 2, consumers);
    MmaOptions options{consumers};
    if (!uses_wgmma) options.instruction = MatrixInstruction{16, 8, 16, f16};
    const Mma mma(b, f16, {64, 64, 64}, options);
    b.when(b.thread_id() == 0, [&] { pipeline.produce({0, 9}, {tiles.row(0)}); });
    b.when(b.wave_id() >= 4, [&] {
      Accumulator sums = mma.zeros();
      pipeline.consume({0, 9}, [&](const auto& stage) { mma.accumulate(sums, stage[0], stage[0]); });
      store_tile(b, c, {0, 0}, mma.finish(sums));
    });
    EXPECT_EQ(compile(b.finish()).assembly.find("fence.proxy.async") == std::string::npos, uses_wgmma);
  }
}

}  // namespace
}  // namespace wavesmith::test
