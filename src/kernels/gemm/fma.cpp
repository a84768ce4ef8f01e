// The general main loop for f32 and f64. It moves single elements and widens them, so it takes any strides
// and mixed types. It uses fused multiply-adds, and is the same on every chip.
#include "kernels/gemm/problem.hpp"

namespace wavesmith::kernels {
namespace {

// One step's part of A or of W, in a ring of stages in shared memory. It is stored with K outermost and in
// the accumulator's type, so that a thread reads its rows as one vector.
class Panel {
 public:
  Panel(const Problem& problem, std::string_view name, const MatrixView& from, int rows, bool k_is_contiguous)
      : b_(problem.b),
        from_(from),
        rows_(rows),
        stride_(rows + fma_padding),
        layout_(coalesced({rows, problem.config.options.tile_k}, k_is_contiguous)),
        data_(b_.shared(name, problem.spec.accumulator(), stage_size() * problem.config.options.stages)) {}

  [[nodiscard]] Value fetch(const TileIndex& index) const {
    const RegisterTile like{layout_, {}, b_.constant(vector_of(u8, layout_.slots()), 0)};
    return cast(load_tile(b_, from_, index, like).values, data_.type().element);
  }

  void store(const Value& stage, const Value& fetched) const {
    const Cell<Value> own = layout_.element_at(b_.thread_id(), b_.constant(i32, 0));
    const Value start = data_ + (stage * stage_size() + own.column * stride_ + own.row);
    for (int slot = 0; slot < layout_.slots(); ++slot) {
      const Cell<int> cell = layout_.element_at(0, slot);
      b_.store(start + (cell.column * stride_ + cell.row), fetched[slot]);
    }
  }

  [[nodiscard]] Value read(const Value& stage, const Value& first_row, const Value& k) const {
    return b_.load(data_ + (stage * stage_size() + first_row) + k * stride_, rows_ / fma_side);
  }

 private:
  [[nodiscard]] int stage_size() const { return stride_ * layout_.shape().columns; }

  // Neighbouring threads take neighbouring elements of memory.
  static Layout coalesced(Shape tile, bool along_columns) {
    const Shape stored = along_columns ? tile : Shape{tile.columns, tile.rows};
    const int threads_down = fma_side * fma_side / stored.columns;
    const Layout layout = Layout()
                              .repeat_threads(stored.columns, Axis::column)
                              .repeat_threads(threads_down, Axis::row)
                              .repeat_slots(stored.rows / threads_down, Axis::row);
    return along_columns ? layout : layout.transposed();
  }

  Builder b_;
  MatrixView from_;
  int rows_;
  int stride_;
  Layout layout_;
  Value data_;
};

// Adds the outer product of two vectors to a tile that is held row after row.
Value add_outer_product(const Value& rows, const Value& columns, const Value& sums) {
  std::vector<Value> left;
  std::vector<Value> right;
  for (int row = 0; row < rows.type().length; ++row) {
    left.insert(left.end(), columns.type().length, rows[row]);
    right.push_back(columns);
  }
  return fma(concat(left), concat(right), sums);
}

}  // namespace

void multiply_by_fma(const Problem& problem) {
  const Builder& b = problem.b;
  const GemmSpec& spec = problem.spec;
  const GemmOptions& options = problem.config.options;
  const int halves = problem.config.halves;
  const Shape tile{options.tile_m, options.tile_n / halves};
  const Layout layout = Layout()
                            .repeat_slots(tile.columns / fma_side, Axis::column)
                            .repeat_slots(tile.rows / fma_side, Axis::row)
                            .repeat_threads(fma_side, Axis::column)
                            .repeat_threads(fma_side, Axis::row);
  const Cell<Value> own = layout.element_at(b.thread_id(), b.constant(i32, 0));
  const Value zeros = b.constant(vector_of(spec.accumulator(), layout.slots()), 0);

  std::vector<Panel> panels = {Panel(problem, "a", problem.a, tile.rows, spec.a.contiguous_axis != 1)};
  for (int half = 0; half < halves; ++half) {
    panels.emplace_back(problem, half == 0 ? "b" : "b_up", MatrixView(problem.w).transposed(), tile.columns,
                        spec.b.contiguous_axis != 2);
  }

  Var stage = b.var(b.constant(i32, 0));
  problem.for_each_piece([&](const Piece& piece) {
    std::vector<Var> sums;
    for (int half = 0; half < halves; ++half) sums.push_back(b.var(zeros));

    b.for_range(piece.steps.begin, piece.steps.end, [&](const Value& step) {
      std::vector<Value> fetched = {
          panels[0].fetch({piece.row, step, piece.a_batch, {}, {piece.first_row, 0}})};
      for (int half = 0; half < halves; ++half) {
        fetched.push_back(panels[1 + half].fetch(
            {piece.column, step, piece.w_batch, {}, {problem.w_shift(piece, half), 0}}));
      }
      // Other threads may still be reading the previous stage, but none an earlier one.
      stage = select(stage + 1 < options.stages, stage + 1, 0);
      for (std::size_t i = 0; i < panels.size(); ++i) panels[i].store(stage, fetched[i]);
      b.barrier();

      // Each step starts from zero, so that a long K loses little to rounding, and a step can be scaled.
      const Value depth = min(cast(problem.a.extents[2], i32) - step * options.tile_k, options.tile_k);
      for (int half = 0; half < halves; ++half) {
        Var product = b.var(zeros);
        b.for_range(0, depth, [&](const Value& k) {
          product = add_outer_product(panels[0].read(stage, own.row, k),
                                      panels[1 + half].read(stage, own.column, k), product);
        });
        const Value scales = problem.output.step_scales(
            piece, {layout, {}, zeros}, problem.w_shift(piece, half), step / (scale_block / options.tile_k));
        sums[half] = scales.empty() ? sums[half] + product : fma(product, scales, sums[half]);
      }
    });

    std::vector<RegisterTile> tiles;
    for (const Var& half : sums) tiles.push_back({layout, {}, half});
    problem.complete(piece, tiles);
  });
}

}  // namespace wavesmith::kernels
