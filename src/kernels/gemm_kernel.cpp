// The GEMM kernels. B is seen as W, its N×K transpose, so that both operands have K along their columns.
#include <algorithm>

#include "kernels/gemm_config.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

// A plan should accept all the arguments that its kernel can run, so promises that go unused are dropped.
TensorFormat relaxed(TensorFormat format, const Target& target, bool through_tma) {
  if (!target.is_amd()) format.max_pitch.reset();
  if (through_tma) format.extent_multiple = 1;
  return format;
}

// The parameters, in the order in which a plan passes them, and what every structure of kernel does with
// them.
struct Problem {
  Problem(const Builder& builder, const GemmSpec& problem_spec, const GemmConfig& config)
      : b(builder),
        spec(problem_spec),
        a(b.tensor_param("a", relaxed(spec.a, b.target(), config.structure == GemmStructure::specialized))),
        w(b.tensor_param("b", relaxed(spec.b, b.target(), config.structure == GemmStructure::specialized))),
        c(b.tensor_param("c", relaxed(spec.c, b.target(), false))),
        bias(b.param("bias", pointer_to(spec.bias.value_or(f32)))),
        alpha(b.param("alpha", f32)),
        beta(b.param("beta", f32)),
        workspace{b.param("counters", pointer_to(i32)), b.param("partial_sums", pointer_to(f32))},
        // A cluster's blocks take tiles that lie one above another.
        schedule(b,
                 {.rows = ceil_div(c.extents[1], config.tile.m * config.options.cluster),
                  .columns = ceil_div(c.extents[2], config.tile.n),
                  .steps = ceil_div(a.extents[2], config.tile.k),
                  .batches = c.extents[0]},
                 config.policy, workspace) {}

  // alpha · sums + beta · C + bias, in C's type.
  [[nodiscard]] RegisterTile epilogue(const TileIndex& index, const RegisterTile& sums) const {
    Var result = b.var(sums.values * alpha);
    // With a beta of 0, C may hold anything, NaN too.
    if (spec.reads_c)
      b.when(beta != 0, [&] { result = fma(cast(load_tile(b, c, index, sums).values, f32), beta, result); });
    if (spec.bias) {
      const MatrixView row = MatrixView::strided(bias, 1, c.extents[2], 0, {.limit = 0});
      result += cast(load_row(b, row, {0, index.column}, sums).values, f32);
    }
    return cast(sums.with(result), spec.c.element);
  }

  void store_directly(const TileIndex& index, const RegisterTile& sums) const {
    constexpr int slots_at_once = 32;  // So that the epilogue's own values need few registers.
    for (int first = 0; first < sums.slots(); first += slots_at_once) {
      store_tile(b, c, index,
                 epilogue(index, sums.part(first, std::min(slots_at_once, sums.slots() - first))));
    }
  }

  Builder b;
  const GemmSpec& spec;
  TensorParam a, w, c;
  Value bias, alpha, beta;
  ScheduleWorkspace workspace;
  TileSchedule schedule;
};

// Every wave both loads and multiplies. The loaders copy straight into shared memory where the chip and the
// views allow that at full width, and go through registers elsewhere.
void pipelined_gemm(const Builder& b, const Problem& problem, const GemmConfig& config) {
  const auto [m, n, k] = config.tile;
  const TileLoader a_tiles(b, problem.a, {m, k});
  const TileLoader w_tiles(b, MatrixView(problem.w).transposed(), {n, k});
  const Pipeline pipeline(b, {a_tiles, w_tiles}, config.options.stages);
  const Mma mma(b, problem.spec.a.element, config.tile);

  problem.schedule.for_each([&](const TileWork& work) {
    const std::vector<TileStrip> strips = {a_tiles.row(work.row, work.batch),
                                           w_tiles.row(work.column, work.batch)};
    Accumulator sums = mma.zeros();
    if (config.structure == GemmStructure::ping_pong) {
      Mma::Fragments fragments;
      pipeline.run_ping_pong(
          work.steps, strips, [&](const auto& tiles) { fragments = mma.read(tiles[0], tiles[1]); },
          [&] { mma.accumulate(sums, fragments); });
    } else {
      pipeline.run(work.steps, strips, [&](const auto& tiles) { mma.accumulate(sums, tiles[0], tiles[1]); });
    }
    problem.schedule.when_complete(work, mma.finish(sums), [&](const RegisterTile& total) {
      problem.store_directly({work.row, work.column, work.batch}, total);
    });
  });
}

// One thread of the first warpgroup keeps TMA busy, and runs on into the next tile while the others store
// this one.
void specialized_gemm(const Builder& b, const Problem& problem, const GemmConfig& config) {
  const auto [m, n, k] = config.tile;
  const int cluster = config.options.cluster;
  const Team consumers{.first_thread = 128};
  const TileLoader a_tiles(b, problem.a, {m, k});
  const TileLoader w_tiles(b, MatrixView(problem.w).transposed(), {n, k}, {.multicast = cluster > 1});
  std::optional<hopper::StagedStore> output;
  if (hopper::StagedStore::supports(problem.c.format)) output.emplace(b, problem.c, consumers);
  const hopper::SplitPipeline pipeline(b, {a_tiles, w_tiles}, config.options.stages, consumers);
  const int warpgroups = consumers.size(b) / 128;
  const Mma mma(b, problem.spec.a.element, config.tile, {.team = consumers, .waves = Shape{warpgroups, 1}});
  const auto own_row = [&](const TileWork& work) {
    return cluster > 1 ? work.row * cluster + hopper::cluster_rank(b) : work.row;
  };

  // The producer gives its registers to the consumers. A single consumer has all that it can use already.
  const auto produce = [&] {
    if (warpgroups > 1) hopper::set_registers(b, warpgroups == 2 ? 40 : 32);
    b.when(b.thread_id() == 0, [&] {
      problem.schedule.for_each([&](const TileWork& work) {
        pipeline.produce(work.steps,
                         {a_tiles.row(own_row(work), work.batch), w_tiles.row(work.column, work.batch)});
      });
    });
  };
  const auto consume = [&] {
    if (warpgroups > 1) hopper::set_registers(b, warpgroups == 2 ? 232 : 160);
    problem.schedule.for_each([&](const TileWork& work) {
      Accumulator sums = mma.zeros();
      pipeline.consume(work.steps, [&](const auto& tiles) { mma.accumulate(sums, tiles[0], tiles[1]); });
      problem.schedule.when_complete(work, mma.finish(sums), [&](const RegisterTile& total) {
        const TileIndex index{own_row(work), work.column, work.batch};
        if (!output) return problem.store_directly(index, total);
        output->store(index, total, [&](const RegisterTile& part) { return problem.epilogue(index, part); });
      });
    });
    if (output) output->drain();
  };
  b.when(b.wave_id() < 4, produce, consume);
  // A block must outlive its peer's last arrivals on its barriers.
  if (cluster > 1) hopper::cluster_barrier(b);
}

}  // namespace

Kernel build_gemm(const Target& target, const GemmSpec& spec, const GemmConfig& config) {
  const Builder b("gemm", target, {.threads = config.threads, .cluster = config.options.cluster});
  const Problem problem(b, spec, config);
  (config.structure == GemmStructure::specialized ? specialized_gemm : pipelined_gemm)(b, problem, config);
  return b.finish();
}

}  // namespace wavesmith::kernels
