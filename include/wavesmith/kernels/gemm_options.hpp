#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "wavesmith/tile/schedule.hpp"

namespace WAVESMITH_API wavesmith {

enum class GemmSchedule {
  automatic,
  tiles,       ///< A block for each tile of C.
  persistent,  ///< Each block takes whole tiles in turn.
  stream_k,    ///< Blocks share tiles: each takes some of the K steps.
};

/// Who adds up the parts of a tile whose K was cut by `splits`. Each adds them in the order of K.
enum class GemmFixUp {
  automatic,
  last_block,     ///< The last of the tile's blocks to finish. Only the last round of tiles is cut.
  cluster,        ///< On Hopper, for 2 to 8 parts: the tile's blocks are a cluster, and each adds a slice.
  second_kernel,  ///< The whole chip, in a launch of its own.
};

/// Their names in a configuration's text. Tuning files hold those, so a name keeps its meaning for good.
std::vector<std::string_view> choices_of(GemmSchedule);
std::vector<std::string_view> choices_of(GemmFixUp);
std::vector<std::string_view> choices_of(Reduction);

/// One of the GEMM's configurations. The cost model chooses whatever is left at its default.
struct GemmOptions {
  GemmSchedule schedule = GemmSchedule::automatic;
  Reduction reduction = Reduction::ordered;
  int blocks = 0;  ///< The grid of a persistent or Stream-K launch. By default each launch picks its own.
  /// Cuts K into this many equal parts. It implies `stream_k`, which without it cuts anywhere.
  int splits = 0;
  GemmFixUp fix_up = GemmFixUp::automatic;
  int tile_m = 0;
  int tile_n = 0;
  int tile_k = 0;
  int stages = 0;
  int band = 0;  ///< Tiles are taken a column at a time, in bands of this many rows of them.

  // Hopper alone.
  int cluster_m = 0;  ///< 1 to 4 blocks that lie one above another, and load their tile of B once.
  int cluster_n = 0;  ///< 1 to 4 that lie side by side, and load their tile of A once. A cluster has up to 8.
  /// wgmma has 64 rows, and any multiple of 8 columns. Swapped, B takes the rows, so `tile_m` is the free
  /// side.
  std::optional<bool> swapped = {};
  /// Two warpgroups take whole tiles in turn, so that one multiplies while the other stores. AMD's
  /// `Pipeline::run_ping_pong` is another technique, which follows from the tile.
  std::optional<bool> ping_pong = {};
  /// B is the first to leave L2, so that a small A stays there while B streams past.
  std::optional<bool> evict_b_first = {};

  bool operator==(const GemmOptions&) const = default;

  void fields(auto visit) {
    visit("schedule", schedule);
    visit("reduction", reduction);
    visit("blocks", blocks);
    visit("splits", splits);
    visit("fix_up", fix_up);
    visit("tile_m", tile_m);
    visit("tile_n", tile_n);
    visit("tile_k", tile_k);
    visit("stages", stages);
    visit("band", band);
    visit("cluster_m", cluster_m);
    visit("cluster_n", cluster_n);
    visit("swapped", swapped);
    visit("ping_pong", ping_pong);
    visit("evict_b_first", evict_b_first);
  }
  /// The members that are set, as in "schedule=persistent tile_m=144 tile_n=256 swapped=1".
  [[nodiscard]] std::string to_string() const;
  /// Reads what `to_string` writes.
  static GemmOptions parse(std::string_view text);
};

}  // namespace wavesmith
