// The main loop for gfx950's MX formats, on the 16×16×128 f8f6f4 instruction. The scales go through the same
// ring as the elements.
#include "kernels/gemm/problem.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int size = 16;
constexpr int depth = 128;

struct MxOperand {
  MxOperand(Scalar stored, Scaling scaling)
      : bits(element_bits(stored, scaling)),
        format(scaling == Scaling::mx_fp8    ? (stored == e4m3 ? amd::MxFormat::e4m3 : amd::MxFormat::e5m2)
               : scaling == Scaling::mx_e2m3 ? amd::MxFormat::e2m3
               : scaling == Scaling::mx_e3m2 ? amd::MxFormat::e3m2
                                             : amd::MxFormat::e2m1) {}

  [[nodiscard]] int step_bytes() const { return depth * bits / 8; }

  // Each quarter of a wave holds 32 elements of its rows: one run of them, or with 8 bits two runs of 16.
  [[nodiscard]] Value read(const Builder& b, const SharedTile& tile, const Value& row, int further_rows,
                           const Value& quarter) const {
    const auto words = [&](const Value& column, int bytes) {
      return bitcast(b.load(tile.at(row, column, {further_rows, 0}), bytes), vector_of(u32, bytes / 4));
    };
    const auto zeros = [&](int count) { return b.constant(vector_of(u32, count), 0); };
    if (bits == 8) return concat({words(quarter * 16, 16), words(quarter * 16 + 64, 16)});
    if (bits == 4) return concat({words(quarter * 16, 16), zeros(4)});
    return concat(
        {words(quarter * 24, 8), words(quarter * 24 + 8, 8), words(quarter * 24 + 16, 8), zeros(2)});
  }

  int bits;
  amd::MxFormat format;
};

}  // namespace

void multiply_mx(const Problem& problem) {
  const Builder& b = problem.b;
  const GemmConfig& config = problem.config;
  const MxOperand a(problem.spec.a.element, problem.spec.a_scaling);
  const MxOperand w(problem.spec.b.element, problem.spec.b_scaling);
  std::vector<TileLoader> loaders = problem.loaders(problem.a, problem.w, a.step_bytes(), w.step_bytes());
  const std::size_t scales_at = loaders.size();
  for (const TileLoader& loader : problem.loaders(*problem.output.a_scales, *problem.output.w_scales,
                                                  depth / mx_block, depth / mx_block))
    loaders.push_back(loader);
  const Pipeline pipeline(b, loaders, config.options.stages);

  // The sums lie as those of the same instruction without scales do.
  const Shape tile{config.options.tile_m, config.options.tile_n / config.halves};
  const Shape waves = tile.rows == size ? Shape{1, 4} : Shape{2, 2};
  const Shape count{tile.rows / waves.rows / size, tile.columns / waves.columns / size};
  const Layout layout = Mma(b, e4m3, {tile.rows, tile.columns, depth},
                            {.waves = waves, .instruction = MatrixInstruction{size, size, depth, e4m3}})
                            .layout();
  const Cell<Value> corner = layout.element_at(b.thread_id() & -b.target().wave_size, b.constant(i32, 0));
  const Value quarter = b.lane_id() >> 4;
  const Value line = b.lane_id() & (size - 1);

  problem.for_each_piece([&](const Piece& piece) {
    std::vector<TileStrip> strips = problem.strips(loaders, piece);
    for (const TileStrip& strip : problem.strips(std::span(loaders).subspan(scales_at), piece))
      strips.push_back(strip);
    std::vector<Var> sums;
    for (int i = 0; i < config.halves * count.rows * count.columns; ++i)
      sums.push_back(b.var(b.constant(vector_of(f32, 4), 0)));

    pipeline.run(piece.steps, strips, [&](const std::vector<SharedTile>& tiles) {
      const auto read = [&](const MxOperand& operand, int index, const Value& first_row, int blocks) {
        std::vector<std::pair<Value, Value>> fragments;
        for (int i = 0; i < blocks; ++i) {
          const Value scale = b.load(tiles[scales_at + index].at(first_row + line, quarter, {i * size, 0}));
          fragments.emplace_back(operand.read(b, tiles[index], first_row + line, i * size, quarter),
                                 cast(scale, u32));
        }
        return fragments;
      };
      const auto from_a = read(a, 0, corner.row, count.rows);
      auto sum = sums.begin();
      for (int half = 0; half < config.halves; ++half) {
        const auto from_w = read(w, 1 + half, corner.column, count.columns);
        for (const auto& [a_values, a_scale] : from_a) {
          // W goes first, as in `Mma`, so that a lane ends up with runs of columns.
          for (const auto& [w_values, w_scale] : from_w) {
            *sum = amd::scaled_mma({size, w.format, a.format}, w_values, a_values, *sum, w_scale, a_scale);
            ++sum;
          }
        }
      }
    });

    const Value all = concat(std::vector<Value>(sums.begin(), sums.end()));
    std::vector<RegisterTile> halves;
    for (int half = 0; half < config.halves; ++half)
      halves.push_back({layout, {}, slice(all, half * layout.slots(), layout.slots())});
    problem.complete(piece, halves);
  });
}

}  // namespace wavesmith::kernels
