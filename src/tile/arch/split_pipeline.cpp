#include <bit>

#include "tile/ring.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::hopper {

using namespace detail;

namespace {

// A bit for each rank that loads into this one's stages, and whose stages it loads into.
template <typename Int>
Int peers_of(const std::vector<TileLoader>& loaders, const Int& rank) {
  Int ranks = number_like(rank, 0);
  for (const TileLoader& loader : loaders) ranks = ranks | LoaderPlan::of(loader).group_of(rank);
  return ranks;
}

// The team of the loaders that use cp.async, if there are any.
std::optional<Team> copying_team(const Builder& b, const SourceScope& scope,
                                 const std::vector<TileLoader>& loaders, const Team& consumers) {
  const auto uses_tma = [](const TileLoader& loader) { return loader.instruction() == CopyInstruction::tma; };
  require(scope, loaders.empty() || std::ranges::any_of(loaders, uses_tma),
          "a `SplitPipeline` needs loaders that use TMA: on sm_90a, over tensor parameters aligned to 16 "
          "bytes.\n  Use a `Pipeline`.");
  std::optional<Team> team;
  for (const TileLoader& loader : loaders) {
    if (uses_tma(loader)) continue;
    const Team& own = LoaderPlan::of(loader).options.team;
    if (!team) team = own;
    const int end = own.first_thread + own.size(b);
    const bool is_apart = end <= consumers.first_thread ||
                          own.first_thread >= consumers.first_thread + consumers.size(b) * consumers.copies;
    require(scope,
            loader.instruction() == CopyInstruction::copy_async && is_apart && own.copies == 1 &&
                own.first_thread % 32 == 0 && end % 32 == 0 && own.first_thread == team->first_thread &&
                own.size(b) == team->size(b),
            "a `SplitPipeline` needs loaders that use TMA, or cp.async by one team of whole warps that are "
            "not consumers.\n  Give the loaders that `team`, or use a `Pipeline`.");
  }
  return team;
}

}  // namespace

struct SplitPipeline::State {
  Ring ring;
  Team consumers;
  int peers;
  Value empty_barriers;
  Value turn_barriers = {};  // One for each copy of the team, on which the copy before it hands over.
  // How many runs there are before this copy's next, and the phase of its barrier that it will wait for.
  std::optional<Var> runs_to_skip = {};
  std::optional<Var> turn_parity = {};
  bool is_in_turn = false;
  std::optional<Team> copiers = {};

  [[nodiscard]] Value copy() const {
    return quotient(ring.b.thread_id() - consumers.first_thread, consumers.size(ring.b));
  }

  void start_with_copies(const std::vector<TileStrip>& strips, const Value& step) const {
    const Builder& b = ring.b;
    b.when(b.thread_id() == copiers.value().first_thread,
           [&] { ring.start_tma(strips, step, ring.stage()); });
    const std::vector<SharedTile> tiles = ring.tiles(ring.stage());
    for (std::size_t i = 0; i < strips.size(); ++i) {
      const TileLoader& loader = strips[i].loader;
      if (loader.instruction() != CopyInstruction::tma) loader.start(tile_of(strips[i], step), tiles[i]);
    }
    mbarrier_await_copies(ring.full_barrier(ring.stage()));
    b.wave_barrier();
    b.when(b.lane_id() == 0, [&] { mbarrier_arrive(ring.full_barrier(ring.stage())); });
  }
};

SplitPipeline::SplitPipeline(const Builder& b, const std::vector<TileLoader>& loaders, int stages,
                             Team consumers, SourceLocation where) {
  const SourceScope scope(b, where);
  const std::optional<Team> copiers = copying_team(b, scope, loaders, consumers);
  const auto count_peers = [&](int rank) {
    return std::popcount(static_cast<unsigned>(peers_of(loaders, rank)));
  };
  const int peers = count_peers(0);
  for (int rank = 1; rank < b.options().cluster; ++rank) {
    require(scope, count_peers(rank) == peers,
            "by these loaders' multicast groups, rank 0 shares tiles among {} blocks and rank {} among {}. "
            "The counts must be equal.",
            peers, rank, count_peers(rank));
  }
  require(scope, consumers.first_thread % 128 == 0 && consumers.size(b) % 128 == 0,
          "the consumers must be whole warpgroups of 128 threads.");
  // A thread has one position in the ring, so it cannot play both parts.
  require(scope, consumers.size(b) * consumers.copies < b.options().threads,
          "all {} threads are consumers, which leaves none to produce.\n  Add a warp, or use a `Pipeline`.",
          b.options().threads);
  state_ = std::make_shared<State>(
      State{Ring(b, scope, loaders, stages), consumers, peers, b.shared("empty_barriers", u64, stages, 8)});
  State& state = *state_;
  state.copiers = copiers;
  if (copiers) state.ring.copying_warps = copiers->size(b) / b.target().wave_size;
  const int turns = consumers.copies > 1 ? consumers.copies : 0;
  if (turns > 0) {
    state.turn_barriers = b.shared("turn_barriers", u64, turns, 8);
    state.runs_to_skip.emplace(b.var(uniform(state.copy())));
    state.turn_parity.emplace(b.var(cast(state.copy() == 0, i32)));  // The first copy's first wait passes.
  }
  // Each warp reads the stage on its own, so each frees it. With multicast a producer also fills its peers'
  // stages.
  const int warps = consumers.size(b) / b.target().wave_size;
  const auto initialize = [&](int stage) {
    mbarrier_init(state.empty_barriers + stage, warps * peers);
    for (int turn = 0; stage == 0 && turn < turns; ++turn) mbarrier_init(state.turn_barriers + turn, warps);
  };
  state.ring.initialize_barriers(initialize, peers > 1);
}

void SplitPipeline::produce(const Steps& steps, const std::vector<TileStrip>& strips,
                            SourceLocation where) const {
  Ring& ring = state_->ring;
  const Builder& b = ring.b;
  const SourceScope scope(b, where);
  ring.check_strips(scope, strips);
  b.for_range(integer(b, steps.begin, i32), integer(b, steps.end, i32), [&](const Value& step) {
    // The phase before the first has the other parity, so the first lap does not wait.
    mbarrier_wait(state_->empty_barriers + ring.stage(), ring.parity() ^ 1);
    if (state_->copiers) {
      state_->start_with_copies(strips, step);
    } else {
      ring.start_tma(strips, step, ring.stage());
    }
    ring.advance();
  });
}

void SplitPipeline::drain(SourceLocation where) const {
  Ring& ring = state_->ring;
  const SourceScope scope(ring.b, where);
  if (state_->peers == 1) return;
  ring.b.for_range(0, ring.stages, [&](const Value&) {
    mbarrier_wait(state_->empty_barriers + ring.stage(), ring.parity() ^ 1);
    ring.advance();
  });
}

void SplitPipeline::consume(const Steps& steps, const StepBody& body, StepEnd step_end,
                            SourceLocation where) const {
  State& state = *state_;
  Ring& ring = state.ring;
  const Builder& b = ring.b;
  const SourceScope scope(b, where);
  const int copies = state.consumers.copies;
  require(scope, copies == 1 || state.is_in_turn,
          "the team has {} copies, so each consumes inside `in_turn`.", copies);
  const Value begin = integer(b, steps.begin, i32);
  const Value end = integer(b, steps.end, i32);
  const Value lane = b.lane_id();
  // Each peer is told by the lane with its number.
  const Value tells =
      state.peers == 1 ? lane == 0 : ((peers_of(ring.loaders, cluster_rank(b)) >> lane) & 1) == 1;
  const auto free_stage = [&](const Value& stage, const Operand& there_is_one) {
    b.when(there_is_one && tells, [&] {
      const Value barrier = state.empty_barriers + stage;
      mbarrier_arrive(state.peers > 1 ? map_to_rank(barrier, lane) : barrier);
    });
  };
  const bool lags = step_end == StepEnd::in_flight;
  b.for_range(begin, end, [&](const Value& step) {
    ring.read(step, body);
    if (lags) wgmma_wait(b, 1);
    lags ? free_stage(ring.stage_ahead(ring.stages - 1), step > begin) : free_stage(ring.stage(), true);
    ring.advance();
  });
  if (copies > 1)
    b.when(lane == 0, [&] { mbarrier_arrive(state.turn_barriers + remainder(state.copy() + 1, copies)); });
  if (!lags) return;
  wgmma_wait(b, 0);
  free_stage(ring.stage_ahead(ring.stages - 1), end > begin);
}

Value SplitPipeline::step(SourceLocation where) const { return state_->ring.current_step(where); }

void SplitPipeline::in_turn(const Steps& steps, const Builder::Body& body, SourceLocation where) const {
  State& state = *state_;
  const Builder& b = state.ring.b;
  const SourceScope scope(b, where);
  if (state.consumers.copies == 1) return call_back(b, body);
  Var& runs_to_skip = *state.runs_to_skip;
  Var& parity = *state.turn_parity;
  const auto take = [&] {
    // Without this wait a copy could be two phases ahead of a stage's barrier, and mistake one for the other.
    mbarrier_wait(state.turn_barriers + state.copy(), parity);
    parity = parity ^ 1;
    runs_to_skip = state.consumers.copies - 1;
    state.is_in_turn = true;
    call_back(b, body);
    state.is_in_turn = false;
  };
  b.when(runs_to_skip == 0, take, [&] {
    runs_to_skip -= 1;
    state.ring.advance_by(max(integer(b, steps.end, i32) - integer(b, steps.begin, i32), 0));
  });
}

}  // namespace wavesmith::hopper
