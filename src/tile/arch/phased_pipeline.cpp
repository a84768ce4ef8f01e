#include "wavesmith/tile/phased_pipeline.hpp"

#include <algorithm>

#include "tile/ring.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::amd {

using namespace detail;

namespace {

// The trailing half reads a phase's tiles while the leading half computes with them. So from the next phase
// on they may be refilled, and a wave waits for its copies at the end of the phase before the one that reads
// them. Loads past the last step are masked, which keeps those waits exact; or, once no later
// copies are needed, they are skipped and the wave waits for all.
class PhasedRun {
 public:
  PhasedRun(Ring& ring, const Steps& steps, const std::vector<TileStrip>& strips,
            const std::vector<Phase>& phases)
      : ring_(ring),
        b_(ring.b),
        strips_(strips),
        phases_(phases),
        count_(static_cast<int>(phases.size())),
        begin_(integer(b_, steps.begin, i32)),
        end_(integer(b_, steps.end, i32)) {
    int all_bytes = 0;
    for (const TileLoader& loader : ring.loaders) all_bytes += loader.copied_bytes();
    int bytes = 0;
    for (int phase = 0; phase < count_; ++phase) {
      for (int i = 0; i < phases[phase].loaders; ++i) {
        const TileLoader& loader = ring.loaders[feeds_.size()];
        // L1 has few lines in flight, so the loads are spread over the phases.
        const int refill = std::clamp(1 + bytes * count_ / all_bytes, phase + 1,
                                      std::min(phase + ring.stages * count_ - 1, count_));
        feeds_.push_back({phase, refill});
        bytes += loader.copied_bytes();
        has_copies_ = has_copies_ || loader.is_async();
        has_fetches_ = has_fetches_ || !loader.is_async();
      }
    }
  }

  void run(const Builder::Body& after_start) {
    fill(after_start);
    const Value steady_end = end_of_whole_steps(strips_, begin_, end_, ring_.stages + (has_fetches_ ? 1 : 0));
    loop(begin_, steady_end, true);
    loop(steady_end, end_, false);
    if (has_copies_) wait_lds_copies(b_, 0);
    b_.when(!has_started_, [&] { b_.barrier_keeping_copies(); });
  }

 private:
  struct Feed {
    int read_phase;
    int refill_phase;  // The count of phases stands for the next step's first.
    std::vector<Var> fetched{};
  };

  [[nodiscard]] Value trails() const { return b_.wave_id() >= b_.options().threads / 128; }

  // This is part of the loops, so that what the compiler hoists out of them runs while the first loads are in
  // flight. After the barriers, each half would hold up the other with it.
  void start_once() {
    b_.when(!has_started_, [&] {
      wait_after(count_ - 1);
      b_.when(trails(), [&] { b_.barrier_keeping_copies(); });
      swap_roles();
    });
    has_started_ = b_.constant(i1, true);
  }

  void swap_roles() const {
    schedule_barrier(b_);
    b_.barrier_keeping_copies();
    schedule_barrier(b_);
  }

  [[nodiscard]] TileIndex index_of(std::size_t loader, const Value& step, bool steady) const {
    return tile_of(strips_[loader], steady ? step : select(step < end_, step, -1), steady);
  }

  // A tile that comes through registers was fetched a step earlier.
  void refill(std::size_t index, const Value& step, const Value& stage, bool steady) {
    const TileLoader& loader = strips_[index].loader;
    const SharedTile tile = ring_.tiles(stage)[index];
    std::vector<Var>& fetched = feeds_[index].fetched;
    if (loader.is_async()) {
      loader.start(index_of(index, step, steady), tile);
    } else {
      loader.commit({fetched.begin(), fetched.end()}, tile);
      std::ranges::copy(loader.fetch(index_of(index, step + 1, steady)), fetched.begin());
    }
    schedule_barrier(b_);  // The waits count on this order.
  }

  // Does what the phases before the first step would have done. L1's queue holds a wave up at the later
  // stages' loads, so other work comes before them.
  void fill(const Builder::Body& after_start) {
    for (std::size_t i = 0; i < feeds_.size(); ++i) {
      if (ring_.loaders[i].is_async()) continue;
      for (const Value& chunk : strips_[i].loader.fetch(index_of(i, begin_, false)))
        feeds_[i].fetched.push_back(b_.var(chunk));
    }
    for (int distance = 0; distance < ring_.stages; ++distance) {
      for (std::size_t i = 0; i < feeds_.size(); ++i) {
        if (distance + 1 < ring_.stages || feeds_[i].refill_phase < count_)
          refill(i, begin_ + distance, ring_.stage_ahead(distance), false);
      }
      if (distance == 0 && after_start) call_back(b_, after_start);
    }
  }

  // Waits for the tiles of the phase that follows this one.
  void wait_after(int phase) const {
    if (!has_copies_) return;
    int in_flight = 0;
    for (std::size_t i = 0; i < feeds_.size(); ++i) {
      const int started = ring_.stages + (feeds_[i].refill_phase <= phase ? 1 : 0);
      const int needed =
          (feeds_[i].read_phase <= phase + 1 ? 1 : 0) + (feeds_[i].read_phase + count_ <= phase + 1 ? 1 : 0);
      in_flight += (started - needed) * ring_.loaders[i].copies();
    }
    constexpr int counter_limit = 63;
    wait_lds_copies(b_, std::min(in_flight, counter_limit));
  }

  // Only the barrier lies between one wave's last MFMA and the other's first.
  void run_phase(int phase, const Value& step, bool steady) {
    const std::vector<SharedTile> stage = ring_.tiles(ring_.stage());
    std::vector<SharedTile> tiles;
    for (std::size_t i = 0; i < feeds_.size(); ++i) {
      if (feeds_[i].read_phase == phase) tiles.push_back(stage[i]);
    }
    if (phases_[phase].read) call_back(b_, phases_[phase].read, step, tiles);
    schedule_barrier(b_);
    const int back = phase == 0 ? 1 : 0;
    const Value later_step = step + (ring_.stages - back);
    const auto refill_and_wait = [&] {
      for (std::size_t i = 0; i < feeds_.size(); ++i) {
        if (feeds_[i].refill_phase % count_ == phase)
          refill(i, later_step, ring_.stage_ahead(back * (ring_.stages - 1)), steady);
      }
      wait_after(phase);
    };
    if (steady || has_fetches_) {
      refill_and_wait();
    } else {
      b_.when(later_step < end_, refill_and_wait, [&] { wait_lds_copies(b_, 0); });
    }
    if (phases_[phase].after_wait) call_back(b_, phases_[phase].after_wait, step);
    set_priority(b_, 1);
    swap_roles();
    call_back(b_, phases_[phase].compute);
    if (steady || phase + 1 < count_) {
      swap_roles();
    } else {
      // The trailing half leaves out its last barrier, so the other can go on to its epilogue.
      schedule_barrier(b_);
      b_.when(step < select(trails(), end_ - 1, end_), [&] { swap_roles(); });
    }
    set_priority(b_, 0);
  }

  void loop(const Value& from, const Value& to, bool steady) {
    b_.for_range(from, to, [&](const Value& step) {
      start_once();
      for (int phase = 0; phase < count_; ++phase) run_phase(phase, step, steady);
      ring_.advance();
    });
  }

  Ring& ring_;
  Builder b_;
  const std::vector<TileStrip>& strips_;
  const std::vector<Phase>& phases_;
  int count_;
  Value begin_;
  Value end_;
  Var has_started_ = b_.var(b_.constant(i1, false));
  std::vector<Feed> feeds_;  // One for each loader.
  bool has_copies_ = false;
  bool has_fetches_ = false;
};

}  // namespace

PhasedPipeline::PhasedPipeline(const Builder& b, const std::vector<TileLoader>& loaders, int stages,
                               SourceLocation where) {
  const SourceScope scope(b, where);
  require(scope, b.target().has(Feature::scheduling_hints) && b.options().threads % 128 == 0,
          "the ping-pong needs a chip with scheduling hints and an even number of waves; this is {} with {} "
          "threads.\n  Use a `Pipeline`.",
          b.target().name, b.options().threads);
  for (const TileLoader& loader : loaders) {
    require(scope, LoaderPlan::of(loader).options.team.size(b) == b.options().threads,
            "a `PhasedPipeline` is run by one whole block, so its loaders have no team.");
  }
  ring_ = std::make_shared<Ring>(b, scope, loaders, stages, 1);
}

void PhasedPipeline::run(const Steps& steps, const std::vector<TileStrip>& strips,
                         const std::vector<Phase>& phases, const Builder::Body& after_start,
                         SourceLocation where) const {
  const SourceScope scope(ring_->b, where);
  ring_->check_strips(scope, strips);
  require(scope, phases.size() >= 2 && phases.size() <= 16, "a step has 2 to 16 phases, not {}.",
          phases.size());
  require(scope, std::ranges::none_of(strips, &TileStrip::lags), "no strip of a `PhasedPipeline` can lag.");
  std::int64_t tiles = 0;
  for (const Phase& phase : phases) {
    require(scope, phase.loaders >= 0 && phase.compute && (phase.read || phase.loaders == 0),
            "a phase needs a count of loaders from 0 up, a `read` for their tiles, and a `compute`.");
    tiles += phase.loaders;
  }
  require(scope, tiles == std::ssize(strips), "the phases read {} tiles, and the pipeline has {} loaders.",
          tiles, strips.size());
  PhasedRun(*ring_, steps, strips, phases).run(after_start);
}

}  // namespace wavesmith::amd
