#include "kernels/norm/column_sums.hpp"

#include "kernels/division.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/tile/tile.hpp"

namespace wavesmith::kernels {

BundleLaunch column_sums_launch(const Target& target, const TensorFormat& format, std::int64_t columns,
                                const std::vector<ColumnSum>& sums) {
  // A thread has 8 loads in flight, so that a row for each of a GPU's compute units is one trip to memory.
  constexpr int threads = 256, tile_columns = 32;
  const Shape shape{8 * threads * format.extent_multiple / tile_columns, tile_columns};
  const Builder b("column_sums", target, {.threads = threads});
  std::vector<TensorParam> from, to;
  std::vector<TileVar> totals;
  totals.reserve(sums.size());
  BundleLaunch launch{.kernel = Kernel(nullptr),
                      .blocks = {std::to_string(divided_up(columns, tile_columns))}};
  for (const ColumnSum& one : sums) {
    from.push_back(b.tensor_param(one.from, format));
    to.push_back(b.tensor_param(one.to, {.element = one.result, .rank = 1}));
    totals.push_back(b.var(zeros(b, {1, tile_columns})));
    launch.arguments[one.to] = BundleView{one.to, "0", {std::to_string(columns)}, {"1"}};
  }
  follow_previous_kernel(b);
  b.for_range(b.constant(i64, 0), ceil_div(from[0].extents[0], shape.rows), [&](const Value& step) {
    std::vector<Tile> tiles;
    tiles.reserve(from.size());
    for (const TensorParam& matrix : from) tiles.push_back(load(b, matrix, {step, b.block_id()}, shape));
    for (std::size_t i = 0; i < tiles.size(); ++i) totals[i] += sum(tiles[i], Axis::row);
  });
  for (std::size_t i = 0; i < to.size(); ++i) store(b, to[i], {b.block_id()}, totals[i]);
  launch.kernel = b.finish();
  return launch;
}

}  // namespace wavesmith::kernels
