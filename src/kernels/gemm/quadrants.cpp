// The main loop of AMD's largest tiles. Each operand's tile is loaded in two halves, which make four
// quadrants of C. A step's first phase multiplies the upper two, and its second the lower two.
#include "kernels/gemm/problem.hpp"

namespace wavesmith::kernels {

Quadrants::Quadrants(const Problem& problem, int depth)
    : problem_(problem),
      shape_{problem.config.options.tile_m / 2, problem.config.options.tile_n / 2},
      upper_(problem.b, problem.view_of_a(), {shape_.rows, depth}),
      left_(problem.b, gemm_view(problem.b, problem.w).transposed(), {shape_.columns, depth}),
      pipeline_(problem.b, {upper_, left_, left_, upper_}, problem.config.options.stages) {}

void Quadrants::run(const Piece& piece, amd::Phase upper, amd::Phase lower,
                    const Builder::Body& after_start) const {
  const auto of_a = [&](int half) {
    return upper_.row(piece.row * 2 + half, piece.a_batch, piece.first_row);
  };
  const auto of_w = [&](int half) {
    return left_.row(piece.column, piece.w_batch, problem_.w_shift(piece, half));
  };
  upper.loaders = 3;
  lower.loaders = 1;
  pipeline_.run(piece.steps, {of_a(0), of_w(0), of_w(1), of_a(1)}, {upper, lower}, after_start);
}

void Quadrants::complete(const Piece& piece, const Layout& layout, const Value& sums) const {
  const auto half = [&](int column) {
    const int slots = layout.slots();
    return RegisterTile{
        layout.repeat_slots(2, Axis::row),
        {},
        concat({slice(sums, column * slots, slots), slice(sums, (2 + column) * slots, slots)})};
  };
  problem_.complete(piece, {half(0), half(1)});
}

void multiply_by_quadrants(const Problem& problem) {
  const int depth = problem.config.options.tile_k;
  const Quadrants quadrants(problem, depth);
  const Mma mma(problem.b, problem.spec.a.element, {quadrants.shape().rows, quadrants.shape().columns, depth},
                {.waves = quadrants.waves()});

  problem.for_each_piece([&](const Piece& piece) {
    std::array<Accumulator, 4> sums = {mma.zeros(), mma.zeros(), mma.zeros(), mma.zeros()};
    std::vector<Value> from_a;
    std::array<std::vector<Value>, 2> from_w;
    const auto phase = [&](int row) {
      const auto read = [&](const Value& /*step*/, const std::vector<SharedTile>& tiles) {
        from_a = mma.read_a(tiles[0]);
        for (std::size_t half = 1; half < tiles.size(); ++half) from_w.at(half - 1) = mma.read_w(tiles[half]);
      };
      const auto compute = [&, row] {
        for (const int half : {0, 1}) mma.accumulate(sums.at(2 * row + half), {from_a, from_w.at(half)});
      };
      return amd::Phase{.read = read, .compute = compute};
    };
    quadrants.run(piece, phase(0), phase(1));
    std::vector<Value> values;
    for (Accumulator& quadrant : sums)
      values.push_back(cast(mma.finish(quadrant).values, partial_sum_type(problem.spec)));
    quadrants.complete(piece, mma.layout(), concat(values));
  });
}

}  // namespace wavesmith::kernels
