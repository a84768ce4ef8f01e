#include "tile/ring.hpp"

#include <algorithm>

namespace wavesmith::detail {

Ring::Ring(const Builder& builder, const SourceScope& scope, const std::vector<TileLoader>& tile_loaders,
           int stage_count, int least_stages)
    : Ring(builder, tile_loaders, stage_count, {}) {
  require(scope, Recorder::of(b).is_at_top_level(),
          "a pipeline sets up its barriers once, so make it outside any loop or branch.");
  require(scope, stages >= least_stages && stages <= 32, "a pipeline has {} to 32 stages, not {}.",
          least_stages, stages);
  require(scope, !loaders.empty(), "a pipeline needs at least one loader.");
  for (const TileLoader& loader : loaders) {
    Recorder& owner = Recorder::of(LoaderPlan::of(loader).b);
    require(scope, &owner == &Recorder::of(b), "a loader belongs to kernel \"{}\", and is used in another.",
            owner.function().name);
    const std::optional<TensorParam>& tensor = ViewData::of(LoaderPlan::of(loader).view).tensor;
    const std::string source =
        tensor ? Recorder::of(b).parameter_name(tensor->data) : fmt::format("view{}", first_tiles_.size());
    first_tiles_.emplace_back(b, source + "_tiles", loader.format(), stages);
  }
  if (tma_bytes > 0) allocate_barriers("full_barriers");
}

Ring::Ring(const Builder& builder, const std::vector<TileLoader>& tile_loaders, int stage_count,
           std::vector<SharedTile> first_tiles)
    : b(builder),
      loaders(tile_loaders),
      stages(stage_count),
      first_tiles_(std::move(first_tiles)),
      stage_(b.var(0)),
      parity_(b.var(0)) {
  for (const TileLoader& loader : loaders) {
    if (loader.instruction() == CopyInstruction::tma) tma_bytes += loader.copied_bytes();
  }
}

void Ring::rewind_barriers() const {
  if (tma_bytes == 0) return;
  b.barrier_keeping_copies();
  b.when(b.thread_id() == 0, [&] {
    // An arrival that announces no bytes ends a phase.
    for (int stage = 0; stage < stages; ++stage)
      b.when((stage < stage_) != (parity_ == 1), [&] { hopper::mbarrier_arrive(full_barrier(stage)); });
  });
}

void Ring::initialize_barriers(const std::function<void(int)>& others, bool across_cluster,
                               bool prefetches_maps) const {
  b.when(b.thread_id() == 0, [&] {
    for (const TileLoader& loader : loaders) {
      if (prefetches_maps && loader.instruction() == CopyInstruction::tma)
        hopper::tma_prefetch_map(LoaderPlan::of(loader).map);
    }
    for (int stage = 0; stage < stages; ++stage) {
      hopper::mbarrier_init(full_barrier(stage), 1 + copying_warps);
      if (others) others(stage);
    }
    hopper::fence_mbarrier_init(b);
  });
  if (across_cluster) return cluster_start_barrier(b);
  b.barrier();
}

void Ring::check_strips(const SourceScope& scope, const std::vector<TileStrip>& strips) const {
  const auto matches = [](const TileStrip& strip, const TileLoader& loader) {
    return LoaderPlan::of(strip.loader).identity() == LoaderPlan::of(loader).identity();
  };
  require(scope, std::ranges::equal(strips, loaders, matches),
          "this pipeline needs a strip from each of its {} loaders, in their order.", loaders.size());
}

Value Ring::stage_ahead(int distance) const {
  if (is_power_of_two(stages)) return (stage_ + distance) & (stages - 1);
  return select(stage_ < stages - distance, stage_ + distance, stage_ + (distance - stages));
}

void Ring::advance() {
  stage_ = stage_ahead(1);
  if (tma_bytes > 0) parity_ = parity_ ^ cast(stage_ == 0, i32);
}

void Ring::advance_by(const Value& steps) {
  const Value position = stage_ + remainder(steps, 2 * stages);
  stage_ = remainder(position, stages);
  parity_ = parity_ ^ (quotient(position, stages) & 1);
}

std::vector<SharedTile> Ring::tiles(const Value& stage) const {
  std::vector<SharedTile> result;
  result.reserve(first_tiles_.size());
  for (const SharedTile& first : first_tiles_)
    result.push_back(Unchecked::as_pipelined(Unchecked::stage(first, stage)));
  return result;
}

void Ring::start_tma(const std::vector<TileStrip>& strips, const Value& step, const Value& stage) const {
  hopper::mbarrier_arrive(full_barrier(stage), tma_bytes);
  for (std::size_t i = 0; i < strips.size(); ++i) {
    if (loaders[i].instruction() != CopyInstruction::tma) continue;
    issue_tma(LoaderPlan::of(loaders[i]), tile_of(strips[i], step), Unchecked::stage(first_tiles_[i], stage),
              full_barrier(stage));
  }
}

void Ring::during_step(const Value& step, const Builder::Body& code) {
  step_ = &step;
  try {
    code();
  } catch (...) {
    step_ = nullptr;
    throw;
  }
  step_ = nullptr;
}

Value Ring::current_step(SourceLocation where) const {
  const SourceScope scope(b, where);
  require(scope, step_ != nullptr, "a pipeline has a `step` only inside the body that gets its tiles.");
  return *step_;
}

void Ring::read(const Value& step, const StepBody& body) {
  if (tma_bytes > 0) hopper::mbarrier_wait(full_barrier(stage_), parity_);
  if (copying_warps > 0) hopper::fence_async_proxy(b);
  during_step(step, [&] { call_back(b, body, tiles(stage_)); });
  // Pipelines free a stage once only the next step's wgmmas are in flight. If a step may commit none, that
  // proves nothing about the step before.
  if (may_use_wgmma() && !Recorder::of(b).always_runs(ir::Opcode::wgmma_commit)) hopper::wgmma_wait(b, 0);
}

TileIndex tile_of(const TileStrip& strip, const Value& step, bool is_whole) {
  const std::optional<Axis> inside = is_whole ? std::optional(strip.along) : std::nullopt;
  const Value index = strip.lags ? step - 1 : step;
  if (strip.along == Axis::column) return {strip.fixed, index, strip.batch, inside, {strip.shift, 0}};
  return {index, strip.fixed, strip.batch, inside, {0, strip.shift}};
}

Value end_of_whole_steps(const std::vector<TileStrip>& strips, const Value& begin, const Value& end,
                         int lookahead) {
  const bool is_narrow = std::ranges::all_of(strips, [](const TileStrip& strip) {
    const ViewData& view = ViewData::of(LoaderPlan::of(strip.loader).view);
    return view.is_narrow || view.describe_row;
  });
  const Scalar type = is_narrow ? i32 : i64;
  Value whole_steps = cast(end, type);
  for (const TileStrip& strip : strips) {
    const ViewData& view = ViewData::of(LoaderPlan::of(strip.loader).view);
    if (view.address) continue;
    const Shape tile = LoaderPlan::of(strip.loader).stored;
    const bool along_stored_rows = (strip.along == Axis::row) != view.transposed;
    whole_steps = min(whole_steps, along_stored_rows ? cast(view.rows, type) / tile.rows
                                                     : cast(view.columns, type) / tile.columns);
  }
  // Steps before 0 lie outside the views too.
  return select(begin < 0, begin, cast(max(cast(begin, type), whole_steps - lookahead), i32));
}

}  // namespace wavesmith::detail
