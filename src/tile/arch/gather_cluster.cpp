#include "tile/tile_data.hpp"
#include "wavesmith/builder/hopper.hpp"

namespace wavesmith {

using namespace detail;

std::vector<Tile> gather_cluster(const TileArgument& x) {
  const Builder& b = data_of(x)->b;
  const SourceScope scope(b, x.where);
  const int blocks = b.options().cluster;
  if (blocks == 1) return {x.tile};
  const Shape shape = x.tile.shape();
  const int size = shape.rows * shape.columns;
  const Scalar element = x.tile.element();
  const Layout layout = x.tile.layout();
  const Tile own = x.tile.convert(layout);
  const Tile cells = iota(b, shape, Axis::row) * shape.columns + iota(b, shape, Axis::column);
  const Value inbox = b.shared("cluster_tiles", element == i1 ? u8 : element, std::int64_t{blocks} * size);
  Timeline::of(b).require_whole_block(blamed(b, x.where));

  // A block's memory may be written only once it has started, and in a loop once it has read the last pass's.
  const Recorder& recorder = Recorder::of(b);
  if (!recorder.is_at_top_level()) {
    hopper::cluster_barrier(b);
  } else if (!recorder.always_runs(ir::Opcode::cluster_start_barrier)) {
    cluster_start_barrier(b);
  }
  for (int rank = 0; rank < blocks; ++rank)
    store(b, hopper::map_to_rank(inbox + hopper::cluster_rank(b) * size, rank), cells, own);
  hopper::cluster_barrier(b);
  std::vector<Tile> tiles;
  tiles.reserve(blocks);
  for (int rank = 0; rank < blocks; ++rank)
    tiles.push_back(cast(load(b, inbox + rank * size, cells), element).convert(layout));
  return tiles;
}

}  // namespace wavesmith
