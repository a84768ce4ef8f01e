// The main loops for gfx950's MX formats, on the 16×16×128 f8f6f4 instruction.
#include "kernels/gemm/problem.hpp"
#include "kernels/gemm/scale_window.hpp"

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
                           const Value& quarter, int slice = 0) const {
    const auto words = [&](const Value& column, int bytes) {
      return bitcast(b.load(tile.at(row, column, {further_rows, slice * step_bytes()}), bytes),
                     vector_of(u32, bytes / 4));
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

// The sums lie as those of the same instruction without scales do.
Layout mx_sums_layout(const Builder& b, Shape tile, Shape waves) {
  return Mma(b, e4m3, {tile.rows, tile.columns, depth},
             {.waves = waves, .instruction = MatrixInstruction{size, size, depth, e4m3}})
      .layout();
}

// Four zeros, set at this point, and two in an instruction.
Value zeros_here(const Builder& b) {
  const Value zero = b.constant(u64, 0);
  const Assembly nothing{.results = {{.type = u64, .tied_to = 0}, {.type = u64, .tied_to = 1}},
                         .inputs = {{zero}, {zero}},
                         .meaning = [&] { return std::vector{zero, zero}; }};
  return bitcast(concat(inline_assembly(b, nothing)), vector_of(f32, 4));
}

}  // namespace

// The scales go through the same ring as the elements.
void multiply_mx(const Problem& problem) {
  const Builder& b = problem.b;
  const GemmConfig& config = problem.config;
  const MxOperand a(problem.spec.a.element, problem.spec.a_scaling);
  const MxOperand w(problem.spec.b.element, problem.spec.b_scaling);
  std::vector<TileLoader> loaders =
      problem.loaders(problem.view_of_a(), gemm_view(problem.b, problem.w), a.step_bytes(), w.step_bytes());
  const std::size_t scales_at = loaders.size();
  for (const TileLoader& loader :
       problem.loaders(gemm_view(problem.b, *problem.output.a_scales),
                       gemm_view(problem.b, *problem.output.w_scales), depth / mx_block, depth / mx_block))
    loaders.push_back(loader);
  const Pipeline pipeline(b, loaders, config.options.stages);

  const Shape tile{config.options.tile_m, config.options.tile_n / config.halves};
  const Shape waves = tile.rows == size ? Shape{1, 4} : Shape{2, 2};
  const Shape count{tile.rows / waves.rows / size, tile.columns / waves.columns / size};
  const Layout layout = mx_sums_layout(b, tile, waves);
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

// The tile is 256×256, and a wave has 4×2 blocks of each quadrant.
void multiply_mx_by_quadrants(const Problem& problem) {
  const Builder& b = problem.b;
  const MxOperand a(problem.spec.a.element, problem.spec.a_scaling);
  const MxOperand w(problem.spec.b.element, problem.spec.b_scaling);
  const int slices = problem.config.options.tile_k / depth;
  const Quadrants quadrants(problem, slices * a.step_bytes());
  const Value scale_words = b.shared("scales", u32, ScaleWindow::bytes / 4, 16);
  const Layout layout = mx_sums_layout(b, quadrants.shape(), quadrants.waves());
  const Cell<Value> wave{b.wave_id() >> 2, b.wave_id() & 3};
  const Value quarter = b.lane_id() >> 4;
  const Value line = b.lane_id() & (size - 1);

  problem.for_each_piece([&](const Piece& piece) {
    ScaleWindow window(problem, piece, scale_words);
    std::vector<Var> sums;  // By quadrant, and then by row and column.
    for (int i = 0; i < 32; ++i) sums.push_back(b.var(b.constant(vector_of(f32, 4), 0)));
    // Each has four blocks for each slice. W's are two from each half.
    std::vector<Value> from_a, from_w;
    std::array<std::vector<Value>, 2> a_scales;
    std::vector<Value> w_scales;

    const auto read_a = [&](const std::vector<SharedTile>& tiles) {
      from_a.clear();
      for (int i = 0; i < 4 * slices; ++i)
        from_a.push_back(a.read(b, tiles[0], wave.row * 64 + line, i % 4 * size, quarter, i / 4));
    };
    const auto read_all = [&](const Value& step, const std::vector<SharedTile>& tiles) {
      a_scales = {window.read(step, wave.row), window.read(step, wave.row + 2)};
      w_scales = window.read(step, wave.column + 4);
      read_a(tiles);
      from_w.clear();
      for (int i = 0; i < 4 * slices; ++i)
        from_w.push_back(
            w.read(b, tiles[1 + i % 4 / 2], wave.column * 32 + line, i % 2 * size, quarter, i / 4));
    };
    // The scales come first, while A's fragments hold no registers.
    const auto read_lower = [&](const Value& step, const std::vector<SharedTile>& tiles) {
      window.store_for(step + 1);
      read_a(tiles);
    };
    const auto multiply = [&](int half) {
      for (int slice = 0; slice < slices; ++slice) {
        for (int i = 0; i < 4; ++i) {
          for (int j = 0; j < 4; ++j) {
            Var& sum = sums[(2 * half + j / 2) * 8 + 2 * i + j % 2];
            sum = amd::scaled_mma({size, w.format, a.format, j, i}, from_w[4 * slice + j],
                                  from_a[4 * slice + i], sum, w_scales[slice], a_scales.at(half)[slice]);
          }
        }
      }
    };
    quadrants.run(piece, {.read = read_all, .compute = [&] { multiply(0); }},
                  {.read = read_lower,
                   .compute = [&] { multiply(1); },
                   .after_wait = [&](const Value& step) { window.fetch_before(step + 1); }},
                  [&] {
                    for (Var& sum : sums) sum = zeros_here(b);
                    window.finish_first();
                  });
    quadrants.complete(piece, layout, concat(std::vector<Value>(sums.begin(), sums.end())));
  });
}

}  // namespace wavesmith::kernels
