#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "wavesmith/tile/schedule.hpp"

namespace WAVESMITH_API wavesmith {

enum class GemmSchedule {
  automatic,
  tiles,       ///< Data-parallel: each tile of C has its own block.
  persistent,  ///< Resident blocks loop over whole tiles.
  stream_k,    ///< Stream-K or split-K: several blocks share a tile's K steps.
};

/// Where the split-K reduction happens. Each choice adds the splits in the order of K.
enum class GemmFixUp {
  automatic,
  last_block,     ///< In the tile's last block to finish. Only the last round of tiles is split.
  cluster,        ///< On Hopper, in a cluster of the tile's 2 to 8 blocks. Each block reduces a slice.
  second_kernel,  ///< In a second launch, which uses the whole chip.
};

/// The enumerators' names in a configuration's text. Tuning files store them, so a name must never change its
/// meaning.
std::vector<std::string_view> choices_of(GemmSchedule);
std::vector<std::string_view> choices_of(GemmFixUp);
std::vector<std::string_view> choices_of(Reduction);

/// One of the GEMM's configurations. The cost model chooses whatever is left at its default.
struct GemmOptions {
  GemmSchedule schedule = GemmSchedule::automatic;
  Reduction reduction = Reduction::ordered;
  int blocks = 0;  ///< The grid size of a persistent or Stream-K launch. By default each launch picks it.
  /// Split-K with this many equal splits. It implies the schedule `stream_k`, which otherwise splits K at any
  /// step.
  int splits = 0;
  GemmFixUp fix_up = GemmFixUp::automatic;
  int tile_m = 0;
  int tile_n = 0;
  int tile_k = 0;
  int stages = 0;
  int band = 0;  ///< Tiles are visited column by column in bands of this many rows, for reuse in L2.

  // These apply only to Hopper. A cluster has up to 8 blocks.
  int cluster_m = 0;  ///< 1 to 4 blocks along M, which share their tile of B by TMA multicast.
  int cluster_n = 0;  ///< 1 to 4 blocks along N, which share their tile of A.
  /// Computes Cᵀ = Bᵀ·Aᵀ. wgmma has 64 rows and any multiple of 8 columns, so `tile_m` may then be any
  /// multiple of 8.
  std::optional<bool> swapped = {};
  /// Two warpgroups alternate tiles, so that one runs its main loop while the other runs its epilogue. AMD's
  /// `Pipeline::run_ping_pong` is a different technique, which the tile size selects.
  std::optional<bool> ping_pong = {};
  /// B is evicted from L2 first, so that a small A stays there while B is streamed.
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
