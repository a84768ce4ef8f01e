// Products in f32 on a chip whose matrix instructions would round the operands. Each thread sums blocks of
// 2×2.
#include <bit>
#include <numeric>

#include "tile/helpers.hpp"
#include "tile/mma_rules.hpp"
#include "wavesmith/tile/mma.hpp"
#include "wavesmith/tile/register_math.hpp"

namespace wavesmith {

using namespace detail;

namespace {

// More would not stay in the instruction cache.
constexpr int fmas_per_pass = 1024;

// Two adjacent rows of a tile, as a pair for each of `depth` columns, in the widest reads that it allows.
std::vector<Value> read_row_pair(const Builder& b, const SharedTile& tile, const Cell<Value>& start,
                                 Cell<int> shift, int depth) {
  const auto read = [&](int row, int column, int length) {
    return b.load(Unchecked::at(tile, start.row, start.column, {shift.row + row, shift.column + column}),
                  length);
  };
  std::vector<Value> pairs;
  if (tile.layout().transposed().run() >= 2) {
    for (int k = 0; k < depth; ++k) pairs.push_back(read(0, k, 2));
    return pairs;
  }
  const int length = std::gcd(tile.layout().run(), depth);
  for (int first = 0; first < depth; first += length) {
    const Value upper = read(0, first, length);
    const Value lower = read(1, first, length);
    for (int k = 0; k < length; ++k) pairs.push_back(concat({upper[k], lower[k]}));
  }
  return pairs;
}

}  // namespace

// The lanes go across and down by turns. Half a wave then reads four rows of either operand, which a swizzle
// puts in different banks, and neighbours share each address, which halves the cost of a wide read.
Layout detail::fma_sums_layout(const Target& target) {
  Layout layout = Layout().repeat_slots(2, Axis::column).repeat_slots(2, Axis::row);
  for (int bit = 0; layout.threads() < target.wave_size; ++bit)
    layout = layout.repeat_threads(2, bit % 2 == 0 ? Axis::column : Axis::row);
  return layout;
}

void Mma::multiply_by_fma(Accumulator& sums, const SharedTile& a, const SharedTile& w) const {
  const Shape count = blocks();
  const Cell<Value> own = Unchecked::element_at(layout_, team_.thread(b_), b_.constant(i32, 0));
  const int pass_depth =
      std::gcd(shape_.k, static_cast<int>(std::bit_floor<unsigned>(fmas_per_pass / layout_.slots())));
  const int depth = std::gcd(pass_depth, 4);
  // W stays in registers while the rows of A go by.
  const auto add_columns = [&](const Value& start, int shift) {
    std::vector<std::vector<Value>> columns;
    for (int j = 0; j < count.columns; ++j)
      columns.push_back(read_row_pair(b_, w, {own.column, start}, {j * instruction_.n, shift}, depth));
    for (int i = 0; i < count.rows; ++i) {
      const std::vector<Value> rows =
          read_row_pair(b_, a, {own.row, start}, {i * instruction_.m, shift}, depth);
      const std::span blocks_across =
          std::span(sums.fragments_).subspan(std::size_t{1} * i * count.columns, count.columns);
      Value total = concat(std::vector<Value>(blocks_across.begin(), blocks_across.end()));
      for (int k = 0; k < depth; ++k) {
        const std::vector left(count.columns, concat({rows[k][0], rows[k][0], rows[k][1], rows[k][1]}));
        std::vector<Value> right;
        for (const std::vector<Value>& pairs : columns) right.insert(right.end(), 2, pairs[k]);
        total = fma(concat(left), concat(right), total);
      }
      total = compute_here(b_, total);
      for (int j = 0; j < count.columns; ++j) blocks_across[j] = slice(total, 4 * j, 4);
    }
  };
  b_.for_range(0, shape_.k / pass_depth, [&](const Value& pass) {
    for (int shift = 0; shift < pass_depth; shift += depth) add_columns(pass * pass_depth, shift);
  });
}

}  // namespace wavesmith
