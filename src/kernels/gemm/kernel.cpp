// The main loops of the GEMM.
#include "kernels/gemm/problem.hpp"

namespace wavesmith::kernels {
namespace {

// Pipelined: every wave both loads and multiplies. Loads go straight to shared memory where the chip can copy
// 16 bytes a lane, and otherwise through registers.
void multiply_pipelined(const Problem& problem) {
  const Builder& b = problem.b;
  const GemmConfig& config = problem.config;
  const GemmOptions& options = config.options;
  const std::vector<TileLoader> loaders = problem.loaders();
  const Pipeline pipeline(b, loaders, options.stages);
  const Mma mma(b, problem.spec.a.element, {options.tile_m, options.tile_n / config.halves, options.tile_k},
                {.tf32 = uses_tf32(problem.spec)});

  problem.for_each_piece([&](const Piece& piece) {
    const std::vector<TileStrip> strips = problem.strips(loaders, piece);
    Sums sums(problem, mma, piece);
    if (config.staggered) {
      std::vector<Mma::Fragments> fragments;
      const auto read = [&](const std::vector<SharedTile>& tiles) {
        fragments.clear();
        for (int half = 0; half < config.halves; ++half)
          fragments.push_back(mma.read(tiles[0], tiles[1 + half]));
        fragments.back().a = fragments.front().a;
      };
      pipeline.run_ping_pong(piece.steps, strips, read, [&] {
        for (int half = 0; half < config.halves; ++half) sums.add(half, fragments[half]);
      });
    } else {
      pipeline.run(piece.steps, strips, [&](const auto& tiles) { sums.add(tiles); });
    }
    problem.complete(piece, sums.finish());
  });
}

struct RegisterShares {
  int producer;
  int consumer;
};

// The producer gives its registers to the consumers, if they need more than an equal share.
std::optional<RegisterShares> register_shares(int consumers, int sums_held, bool gathers) {
  if (consumers == 1 || sums_held <= (consumers == 2 ? 64 : 32)) return std::nullopt;
  if (consumers == 3) return RegisterShares{32, 160};
  if (gathers) return RegisterShares{88, 208};
  return sums_held > 192 ? RegisterShares{24, 240} : RegisterShares{40, 232};
}

// Warp-specialised: one thread of the first warpgroup keeps TMA busy, and runs on into the next tile while
// the others store this one. If TMA cannot load A, that whole warpgroup gathers it.
void multiply_specialized(Problem& problem) {
  const Builder& b = problem.b;
  const GemmConfig& config = problem.config;
  const GemmOptions& options = config.options;
  const Team consumers = config.team();
  const int half = options.tile_n / config.halves;
  const MmaShape product = config.is_swapped() ? MmaShape{half, options.tile_m, options.tile_k}
                                               : MmaShape{options.tile_m, half, options.tile_k};
  const Mma mma(
      b, problem.spec.a.element, product,
      {.team = consumers, .waves = Shape{consumers.size(b) / 128, 1}, .tf32 = uses_tf32(problem.spec)});
  const std::vector<TileLoader> loaders = problem.loaders();
  std::optional<hopper::StagedStore> staged;
  if (config.staging_buffers > 0)
    staged.emplace(b, problem.output.c.format.element, consumers, config.staging_buffers);
  const hopper::SplitPipeline pipeline(b, loaders, options.stages, consumers);
  std::optional<hopper::ClusterSum> cluster_sum;
  if (options.fix_up == GemmFixUp::cluster)
    cluster_sum.emplace(b, consumers, mma.layout().slots() * config.halves);

  const int sums_held = mma.layout().slots() * (config.halves + (config.promotes ? 1 : 0)) +
                        (config.threads_read_operand ? options.tile_k : 0);
  const bool gathers = loaders[0].instruction() != CopyInstruction::tma;
  const std::optional<RegisterShares> shares = register_shares(config.consumers, sums_held, gathers);

  const auto produce = [&] {
    if (shares) hopper::set_registers(b, shares->producer);
    b.when(gathers ? b.constant(i1, true) : b.thread_id() == 0, [&] {
      problem.for_each_piece([&](const Piece& piece) {
        const std::vector<TileStrip> strips = problem.strips(loaders, piece);
        hopper::wait_for_previous_kernel(b);
        hopper::let_next_kernel_start(b);
        pipeline.produce(piece.steps, strips);
      });
      pipeline.drain();
    });
    if (cluster_sum) cluster_sum->stand_by();
  };

  const auto multiply_piece = [&](const Piece& piece) {
    Sums sums(problem, mma, piece);
    pipeline.consume(
        piece.steps, [&](const auto& tiles) { sums.add(tiles); },
        config.promotes || config.threads_read_operand ? hopper::StepEnd::finished
                                                       : hopper::StepEnd::in_flight);
    const std::vector<RegisterTile> halves = sums.finish();
    if (cluster_sum)
      return cluster_sum->add_up(side_by_side(halves),
                                 [&](const RegisterTile& part) { problem.store_part(piece, part); });
    if (!staged) return problem.complete(piece, halves);
    problem.complete(piece, halves, [&](const auto&... arguments) { staged->store(arguments...); });
  };
  const auto consume = [&] {
    if (shares) hopper::set_registers(b, shares->consumer);
    if (staged && !problem.spec.grouped) {
      const Layout layout = config.is_swapped() ? mma.layout().transposed() : mma.layout();
      staged->prefetch(problem.output.whole(), problem.spec.epilogue.gated
                                                   ? layout
                                                   : layout.repeat_slots(config.halves, Axis::column));
    }
    hopper::wait_for_previous_kernel(b);
    problem.for_each_piece(
        [&](const Piece& piece) { pipeline.in_turn(piece.steps, [&] { multiply_piece(piece); }); });
    if (staged) staged->drain();
  };

  // This waits for the previous kernel, so it comes after all that need not.
  problem.check_group_sizes();
  b.when(b.wave_id() < 4, produce, consume);
}

}  // namespace

Kernel build_gemm(const Target& target, const GemmSpec& spec, const GemmConfig& config,
                  const Embedding& embedding) {
  const Builder b(embedding.name, target, {.threads = config.threads, .cluster = config.cluster()});
  Problem problem(b, spec, config, embedding);
  if (config.consumers > 0) {
    multiply_specialized(problem);
    return b.finish();
  }
  problem.check_group_sizes();
  if (uses_general_kernel(spec)) {
    multiply_by_fma(problem);
  } else if (is_mx(spec.a_scaling) && config.by_quadrants) {
    multiply_mx_by_quadrants(problem);
  } else if (is_mx(spec.a_scaling)) {
    multiply_mx(problem);
  } else if (config.by_quadrants && config.promotes) {
    multiply_scaled_quadrants(problem);
  } else if (config.by_quadrants) {
    multiply_by_quadrants(problem);
  } else if (is_multistage(target, spec) && !config.promotes) {
    multiply_multistage(problem);
  } else {
    multiply_pipelined(problem);
  }
  return b.finish();
}

}  // namespace wavesmith::kernels
