#pragma once

#include <cstdint>
#include <functional>

#include "wavesmith/tile/pipeline.hpp"

namespace WAVESMITH_API wavesmith {

/// How the K steps of a grid of tiles are dealt out among the workers: the blocks along x, or their clusters.
enum class Partition {
  whole_tiles,
  aligned,        ///< Whole tiles, but those of the last, partial round are each cut into equal parts.
  stream_k,       ///< All steps are laid end to end, and each worker takes an equal run of them.
  stream_k_tail,  ///< Whole tiles, then Stream-K over the last two rounds, if the last is under half full.
};

/// How the partial sums of a shared tile meet. No block ever waits for another: the last to arrive finishes
/// the tile.
enum class Reduction {
  ordered,  ///< It adds them in the order of K, so the result is the same in every run, bit for bit.
  atomic,   ///< They are added with atomics as they come, which takes less memory and is not repeatable.
};

struct SchedulePolicy {
  Partition partition = Partition::whole_tiles;
  int splits = 2;  ///< For `aligned`: at most this many parts, and no more than there are steps or workers.
  Reduction reduction = Reduction::ordered;
  int band = 8;  ///< As in `banded_order`.

  /// How many workers to launch, where the device runs `resident` at once: no more than will have work.
  [[nodiscard]] std::int64_t workers(std::int64_t tiles, std::int64_t steps, std::int64_t resident) const;
  /// The elements of `ScheduleWorkspace::partial_sums`.
  [[nodiscard]] std::int64_t partial_sums(std::int64_t blocks, Shape tile) const;
};

/// Global memory for tiles that are shared. Launches that may overlap each need their own.
struct ScheduleWorkspace {
  Value counters = {};  ///< i32*, one for each block. They must start at 0, and are left at 0.
  Value partial_sums =
      {};  ///< f32* or f64*, aligned to 16 bytes. For `Reduction::atomic` the same holds of these.
};

/// Counts, in any integer type. Each is 0 to 2^31 - 1; their product is not limited to that. Any other count
/// is refused if it is constant, and else stops the simulator.
struct TileGrid {
  Operand rows;
  Operand columns;
  Operand steps;
  Operand batches = 1;
  /// The type that counts tiles. `i32` promises fewer than 2^31 in all, and finds each of them much faster.
  Scalar index = i64;
};

/// Some of the K steps of one tile. The coordinates are i32.
struct TileWork {
  Value row;
  Value column;
  Value batch;
  Steps steps;
  Value is_first;  ///< Whether the steps include the tile's first.
  Value is_last;
  Value tile;  ///< Its place in the order of tiles, in the grid's index type.
};

/// One of `parts` runs into which `steps` are cut. The first few are a step longer than the rest. All are
/// i32.
Steps equal_part(const Value& steps, const Operand& parts, const Value& part, SourceLocation where = here());

/// A persistent loop over a grid of tiles, with Stream-K's partition and fix-up. It suits any number of
/// workers.
class TileSchedule {
 public:
  TileSchedule(const Builder& b, const TileGrid& grid, const SchedulePolicy& policy = {},
               ScheduleWorkspace workspace = {}, SourceLocation where = here());

  /// Runs `body` for each piece of this worker's share. Specialised warps each call it, and see the same
  /// pieces.
  void for_each(const std::function<void(const TileWork&)>& body, SourceLocation where = here()) const;

  /// Runs `body` in just one of the workers that share the tile, with the sums of all of them.
  void when_complete(const TileWork& work, const RegisterTile& sums,
                     const std::function<void(const RegisterTile&)>& body,
                     SourceLocation where = here()) const;

  /// The single step at an i64 index into all tiles' steps, laid end to end.
  [[nodiscard]] TileWork step_at(const Operand& index) const;

 private:
  // A tile is found between one main loop and the next, where a true division would stall the matrix units.
  struct Divisor {
    Divisor() = default;
    explicit Divisor(const Value& by);
    [[nodiscard]] Value quotient_of(const Value& number) const;

    Value value;
    Value reciprocal;
  };

  [[nodiscard]] TileWork work_on(const Value& tile, const Value& begin, const Value& end) const;
  void for_each_aligned(const std::function<void(const TileWork&)>& body) const;
  void for_each_in_run(const std::function<void(const TileWork&)>& body) const;
  // For Stream-K, the shared tiles' steps are laid end to end, and cut into `runs_` runs, one for each of the
  // first workers.
  [[nodiscard]] Value run_start(const Value& run) const;
  // The first and the last of the workers that share a tile.
  [[nodiscard]] std::pair<Value, Value> sharers_of(const Value& tile) const;
  [[nodiscard]] Value arrives_last(const Team& team, const Value& counter, const Value& others) const;

  Builder b_;
  SchedulePolicy policy_;
  ScheduleWorkspace workspace_;
  Scalar index_;
  Value steps_, batches_;
  Divisor per_batch_, per_band_, last_height_;
  Value whole_bands_;
  Value worker_, workers_;
  Value whole_tiles_, shared_tiles_, runs_;
  Divisor parts_;  // For `aligned`.
};

}  // namespace wavesmith
