#include "wavesmith/tile/pipeline.hpp"

#include <algorithm>

#include "builder/timeline.hpp"
#include "tile/ring.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith {

using namespace detail;

namespace {

// One run of a pipeline. Pass j reads step j, and loads step j + lookahead into the stage that was read last:
//
//   wait for this wave's copies of step j; barrier; start step j + lookahead; body(j);
//   commit what was fetched
//
// The one barrier says both that step j is there for all, and that all are done with the stage to be
// refilled.
class Run {
 public:
  Run(Ring& ring, const Steps& steps, const std::vector<TileStrip>& strips, bool reads_late = false)
      : ring_(ring),
        b_(ring.b),
        strips_(strips),
        begin_(integer(b_, steps.begin, i32)),
        end_(integer(b_, steps.end, i32)),
        // A wgmma goes on reading its stage through the next pass, if there are stages enough to allow that.
        lag_(reads_late || (ring.may_use_wgmma() && ring.stages > 2) ? 1 : 0),
        lookahead_(ring.stages - 1 - lag_) {
    for (const TileLoader& loader : ring.loaders) {
      copies_per_step_ += loader.copies();
      has_copies_ = has_copies_ || (loader.is_async() && loader.instruction() != CopyInstruction::tma);
      all_tma_ = all_tma_ && loader.instruction() == CopyInstruction::tma;
    }
  }

  void run(const StepBody& body) {
    if (!has_copies_ && b_.target().has(Feature::scheduling_hints)) {
      fill_through_registers();
      return for_each_step(lookahead_ + 1, [&](const Value& step, bool steady) {
        b_.barrier_keeping_copies();
        commit_and_fetch(step + lookahead_, lookahead_, steady);
        ring_.read(step, body);
      });
    }
    fill();
    for_each_step(lookahead_, [&](const Value& step, bool steady) {
      wait_for_copies(steady, lookahead_ - 1);
      if (ring_.may_use_wgmma()) hopper::wgmma_wait(b_, lag_);
      if (ring_.may_use_wgmma() && !all_tma_) hopper::fence_async_proxy(b_);
      b_.barrier_keeping_copies();
      load_around(step + lookahead_, lookahead_, steady, [&] { ring_.read(step, body); });
    });
  }

  void run_interleaved(const SourceScope& scope, const InterleavedBody& body) {
    fill();
    const auto pass = [&](const Value& step, bool steady) {
      wait_for_copies(steady, lookahead_ - 1);
      b_.barrier_keeping_copies();
      const std::vector<SharedTile> ahead = ring_.tiles(ring_.stage_ahead(lookahead_));
      const int region = Timeline::of(b_).region();
      std::vector<bool> has_started(strips_.size());
      const auto start_loads = [&](int loader) {
        require(
            scope,
            loader >= 0 && loader < std::ssize(strips_) && !has_started[loader] &&
                Timeline::of(b_).region() == region,
            "`start_loads` takes each of the loaders 0 to {} once, outside any branch or loop of the body.",
            strips_.size() - 1);
        has_started[loader] = true;
        const auto start = [&] {
          strips_[loader].loader.start(tile_of(strips_[loader], step + lookahead_, steady), ahead[loader]);
        };
        steady ? start() : b_.when(step + lookahead_ < end_, start);
      };
      ring_.read(step, [&](const std::vector<SharedTile>& tiles) { body(tiles, start_loads); });
      for (int loader = 0; loader < std::ssize(strips_); ++loader) {
        if (!has_started[loader]) start_loads(loader);
      }
      hopper::copy_commit(b_);
    };
    for_each_step(lookahead_, pass, true);
  }

  // Each half's second barrier is the other's first, so a wave waits for the copies of step j + 1 already in
  // pass j.
  void run_ping_pong(const StepBody& read, const std::function<void(const Value& step)>& compute) {
    const Value trails = uniform(b_.thread_id() >= b_.options().threads / 2);
    const auto swap_roles = [&] {
      amd::schedule_barrier(b_);
      b_.barrier_keeping_copies();
      amd::schedule_barrier(b_);
    };
    const bool keeps_fetching = !has_copies_ && lag_ > 0;
    if (keeps_fetching) {
      fill_through_registers();
    } else {
      fill();
    }
    b_.when(
        end_ - begin_ >= lookahead_, [&] { wait_for_copies(true, lookahead_ - 1); },
        [&] { wait_for_copies(false, 0); });
    b_.when(trails, [&] { b_.barrier_keeping_copies(); });
    for_each_step(lookahead_ + (keeps_fetching ? 1 : 0), [&](const Value& step, bool steady) {
      swap_roles();
      const auto second_half = [&] {
        wait_for_copies(steady, lookahead_ - 1);
        swap_roles();
        amd::set_priority(b_, 1);
        compute(step);
        amd::set_priority(b_, 0);
      };
      if (keeps_fetching) {
        commit_and_fetch(step + lookahead_, lookahead_, steady);
        ring_.read(step, read);
        return second_half();
      }
      // With a stage to spare, loads through registers have both halves to arrive.
      load_around(step + lookahead_, lookahead_, steady, [&] {
        ring_.read(step, read);
        if (lag_ > 0) second_half();
      });
      if (lag_ == 0) second_half();
    });
    b_.when(!trails, [&] { b_.barrier_keeping_copies(); });
  }

 private:
  // For a run with only such loaders. Their registers are filled again as soon as they are stored, so that
  // loads are always in flight. A pass commits step j + lookahead, and fetches the step after that.
  void fill_through_registers() {
    fetched_ = fetch_registers();
    fetch_if_there_is(begin_);
    for (int distance = 0; distance < lookahead_; ++distance)
      commit_and_fetch(begin_ + distance, distance, false);
  }

  void fetch(std::size_t i, const Value& step, bool steady) {
    std::ranges::copy(strips_[i].loader.fetch(tile_of(strips_[i], step, steady)), fetched_[i].begin());
    amd::schedule_barrier(b_);
  }

  // In one branch. LLVM's waits in the steady loop are exact only if every path to it has the same order.
  void fetch_if_there_is(const Value& step) {
    b_.when(step < end_, [&] {
      for (std::size_t i = 0; i < strips_.size(); ++i) fetch(i, step, false);
    });
  }

  void commit_and_fetch(const Value& step, int distance, bool steady) {
    const std::vector<SharedTile> tiles = ring_.tiles(ring_.stage_ahead(distance));
    if_there_is(step, steady, [&] {
      for (std::size_t i = 0; i < strips_.size(); ++i) {
        strips_[i].loader.commit({fetched_[i].begin(), fetched_[i].end()}, tiles[i]);
        if (steady) fetch(i, step + 1, true);
      }
    });
    if (!steady) fetch_if_there_is(step + 1);
  }

  // For each loader, what it holds between `fetch` and `commit`.
  [[nodiscard]] std::vector<std::vector<Var>> fetch_registers() const {
    std::vector<std::vector<Var>> fetched(strips_.size());
    for (std::size_t i = 0; i < strips_.size(); ++i) {
      const TileLoader& loader = strips_[i].loader;
      if (loader.is_async()) continue;
      const Chunks chunks = LoaderPlan::of(loader).chunks();
      const Value zero = b_.constant(vector_of(loader.format().element, chunks.length), 0);
      for (int pass = 0; pass < chunks.passes(); ++pass) fetched[i].push_back(b_.var(zero));
    }
    return fetched;
  }

  void if_there_is(const Value& step, bool steady, const Builder::Body& body) const {
    if (steady) return body();
    b_.when(step < end_, body);
  }

  void fill() {
    for (int distance = 0; distance < lookahead_; ++distance) {
      load_around(begin_ + distance, distance, false, nullptr);
      // The waits for direct-to-LDS copies count on the steps' copies being issued in order, and no barrier
      // parts these.
      if (has_copies_ && b_.target().has(Feature::direct_to_lds)) amd::schedule_barrier(b_);
    }
  }

  // Direct-to-LDS copies are counted by instruction, not by group, so their waits are exact only while every
  // pass starts a step. Those passes get a loop of their own, which needs no check of K either.
  void for_each_step(int lookahead, const std::function<void(const Value& step, bool steady)>& pass,
                     bool splits_loop = false) {
    const auto loop = [&](const Value& from, const Value& to, bool steady) {
      b_.for_range(from, to, [&](const Value& step) {
        pass(step, steady);
        ring_.advance();
      });
    };
    if (!splits_loop && !b_.target().has(Feature::direct_to_lds)) return loop(begin_, end_, false);
    const Value steady_end = end_of_whole_steps(strips_, begin_, end_, lookahead);
    loop(begin_, steady_end, true);
    loop(steady_end, end_, false);
  }

  void wait_for_copies(bool steady, int steps_in_flight) const {
    if (!has_copies_) return;
    if (b_.target().has(Feature::cp_async)) return hopper::copy_wait(b_, steps_in_flight);
    constexpr int counter_limit = 63;
    amd::wait_lds_copies(b_, steady ? std::min(steps_in_flight * copies_per_step_, counter_limit) : 0);
  }

  // Starts to load a step, if there is one, runs `meanwhile`, and then stores what came through registers.
  void load_around(const Value& step, int distance, bool steady, const Builder::Body& meanwhile) const {
    const Value stage = ring_.stage_ahead(distance);
    const std::vector<SharedTile> tiles = ring_.tiles(stage);
    std::vector<std::vector<Var>> fetched = fetch_registers();
    if_there_is(step, steady, [&] {
      if (ring_.tma_bytes > 0) b_.when(b_.thread_id() == 0, [&] { ring_.start_tma(strips_, step, stage); });
      for (std::size_t i = 0; i < strips_.size(); ++i) {
        const TileLoader& loader = strips_[i].loader;
        const TileIndex index = tile_of(strips_[i], step, steady);
        if (!loader.is_async()) {
          std::ranges::copy(loader.fetch(index), fetched[i].begin());
        } else if (loader.instruction() != CopyInstruction::tma) {
          loader.start(index, tiles[i]);
        }
      }
    });
    if (has_copies_ && b_.target().has(Feature::cp_async)) hopper::copy_commit(b_);

    const bool has_fetched =
        std::ranges::any_of(fetched, [](const std::vector<Var>& values) { return !values.empty(); });
    // Left alone, the scheduler sinks the loads to their first use, or lifts the stores into the work that
    // hides them.
    const bool pins_order = has_fetched && meanwhile && b_.target().has(Feature::scheduling_hints);
    if (pins_order) amd::schedule_barrier(b_);
    if (meanwhile) meanwhile();
    if (pins_order) amd::schedule_barrier(b_);
    if (!has_fetched) return;
    if_there_is(step, steady, [&] {
      for (std::size_t i = 0; i < strips_.size(); ++i) {
        if (!fetched[i].empty()) strips_[i].loader.commit({fetched[i].begin(), fetched[i].end()}, tiles[i]);
      }
    });
  }

  Ring& ring_;
  Builder b_;
  const std::vector<TileStrip>& strips_;
  Value begin_;
  Value end_;

  int lag_;
  int lookahead_;
  int copies_per_step_ = 0;
  bool has_copies_ = false;
  bool all_tma_ = true;
  std::vector<std::vector<Var>> fetched_;  // For `commit_and_fetch`.
};

void check_ping_pong(const SourceScope& scope, const Ring& ring, int least_stages) {
  const Builder& b = ring.b;
  require(scope,
          b.target().has(Feature::scheduling_hints) && b.options().threads % 128 == 0 &&
              ring.stages >= least_stages,
          "the ping-pong needs a chip with scheduling hints, an even number of waves and {} or more stages; "
          "this is {} with {} threads and {}.\n  Use `run`.",
          least_stages, b.target().name, b.options().threads, ring.stages);
}

}  // namespace

Pipeline::Pipeline(const Builder& b, const std::vector<TileLoader>& loaders, int stages,
                   SourceLocation where) {
  const SourceScope scope(b, where);
  for (const TileLoader& loader : loaders) {
    const LoaderOptions& options = LoaderPlan::of(loader).options;
    require(scope, options.team.size(b) == b.options().threads && options.multicast.blocks == 1,
            "a `Pipeline` is run by one whole block, so its loaders have no team and no multicast.\n  Use "
            "`hopper::SplitPipeline`.");
  }
  ring_ = std::make_shared<Ring>(b, scope, loaders, stages);
  if (ring_->tma_bytes > 0) ring_->initialize_barriers(nullptr, false);
}

void Pipeline::run(const Steps& steps, const std::vector<TileStrip>& strips, const StepBody& body,
                   SourceLocation where) const {
  const SourceScope scope(ring_->b, where);
  ring_->check_strips(scope, strips);
  Run(*ring_, steps, strips).run(body);
}

void Pipeline::run_interleaved(const Steps& steps, const std::vector<TileStrip>& strips,
                               const InterleavedBody& body, SourceLocation where) const {
  const SourceScope scope(ring_->b, where);
  ring_->check_strips(scope, strips);
  const auto copies = [](const TileLoader& loader) {
    return loader.instruction() == CopyInstruction::copy_async;
  };
  if (std::ranges::all_of(ring_->loaders, copies) && !ring_->may_use_wgmma())
    return Run(*ring_, steps, strips).run_interleaved(scope, body);
  // Other loads start before the body.
  Run(*ring_, steps, strips).run([&](const std::vector<SharedTile>& tiles) {
    body(tiles, [](int /*loader*/) {});
  });
}

Value Pipeline::step(SourceLocation where) const { return ring_->current_step(where); }

void Pipeline::run_ping_pong(const Steps& steps, const std::vector<TileStrip>& strips, const StepBody& read,
                             const Builder::Body& compute, SourceLocation where) const {
  const Builder& b = ring_->b;
  const SourceScope scope(b, where);
  ring_->check_strips(scope, strips);
  check_ping_pong(scope, *ring_, 3);
  Run(*ring_, steps, strips).run_ping_pong(read, [&](const Value& step) {
    ring_->during_step(step, [&] { call_back(b, compute); });
  });
}

void Pipeline::run_ping_pong(const Steps& steps, const std::vector<TileStrip>& strips, const StepBody& read,
                             const StepBody& compute, SourceLocation where) const {
  const SourceScope scope(ring_->b, where);
  ring_->check_strips(scope, strips);
  check_ping_pong(scope, *ring_, std::ranges::any_of(ring_->loaders, &TileLoader::is_async) ? 4 : 3);
  Run(*ring_, steps, strips, true).run_ping_pong(read, [&](const Value& step) {
    ring_->read(step, compute);
  });
}

}  // namespace wavesmith
