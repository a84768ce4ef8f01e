#pragma once

#include "tile/loader_plan.hpp"
#include "wavesmith/tile/pipeline.hpp"

namespace wavesmith::detail {

// What both kinds of pipeline are made of: the stages in shared memory, the barriers on which TMA fills them,
// and where in the ring this thread stands. That position outlasts a run, because the barriers' phases do.
class Ring {
 public:
  Ring(const Builder& builder, const SourceScope& scope, const std::vector<TileLoader>& loaders,
       int stage_count, int least_stages = 2);
  // In memory that the caller has found. Its barriers are yet to be allocated.
  Ring(const Builder& builder, const std::vector<TileLoader>& loaders, int stage_count,
       std::vector<SharedTile> first_tiles);
  static Pipeline pipeline_of(std::shared_ptr<Ring> ring) { return Pipeline(std::move(ring)); }

  void allocate_barriers(std::string_view name) { full_barriers_.emplace(b.shared(name, u64, stages, 8)); }
  // After a run, brings the barriers back to the phase in which they started. A block barrier must follow.
  void rewind_barriers() const;
  // Initialises the full barriers, and any others, and waits until the block or the cluster can see them.
  void initialize_barriers(const std::function<void(int stage)>& others, bool across_cluster,
                           bool prefetches_maps = true) const;
  void check_strips(const SourceScope& scope, const std::vector<TileStrip>& strips) const;

  [[nodiscard]] bool may_use_wgmma() const {
    return b.target().has(Feature::wgmma) && b.options().threads % 128 == 0;
  }
  [[nodiscard]] Value full_barrier(const Operand& stage) const { return full_barriers_.value() + stage; }
  [[nodiscard]] Value stage() const { return stage_; }
  [[nodiscard]] Value parity() const { return parity_; }
  [[nodiscard]] Value stage_ahead(int distance) const;
  void advance();
  void advance_by(const Value& steps);

  [[nodiscard]] std::vector<SharedTile> tiles(const Value& stage) const;
  // For one thread: announces a step's TMA bytes, and starts the copies.
  void start_tma(const std::vector<TileStrip>& strips, const Value& step, const Value& stage) const;

  // Waits for TMA to fill the current stage, and runs the author's body on it.
  void read(const Value& step, const StepBody& body);
  // Runs the author's code for a step.
  void during_step(const Value& step, const Builder::Body& code);
  [[nodiscard]] Value current_step(SourceLocation where) const;

  Builder b;
  std::vector<TileLoader> loaders;
  int stages;
  int tma_bytes = 0;
  int copying_warps = 0;  // Those whose cp.async copies complete on the full barriers too.

 private:
  std::vector<SharedTile> first_tiles_;
  std::optional<Value> full_barriers_;
  Var stage_;
  Var parity_;
  const Value* step_ = nullptr;
};

TileIndex tile_of(const TileStrip& strip, const Value& step, bool is_whole = false);
// The first step, from `begin` on, whose load of the step `lookahead` further on needs a check of its bounds.
Value end_of_whole_steps(const std::vector<TileStrip>& strips, const Value& begin, const Value& end,
                         int lookahead);

}  // namespace wavesmith::detail
