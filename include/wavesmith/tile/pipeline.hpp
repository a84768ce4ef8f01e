#pragma once

#include <functional>
#include <memory>

#include "wavesmith/tile/loader.hpp"

namespace wavesmith::detail {
class Ring;
}

namespace WAVESMITH_API wavesmith {

/// The half-open range of steps [begin, end), as i32. It may be empty.
struct Steps {
  Operand begin;
  Operand end;
};

/// Receives one step's tiles, one from each loader, in the order of the loaders.
using StepBody = std::function<void(const std::vector<SharedTile>& tiles)>;

/// A `StepBody` that also calls `start_loads(i)`, to start the next loads of loader i.
using InterleavedBody = std::function<void(const std::vector<SharedTile>& tiles,
                                           const std::function<void(int loader)>& start_loads)>;

/// A multi-stage software pipeline, with a ring of `stages` tiles for each loader. The whole block both loads
/// and computes, and later steps load while the current one is computed. It derives every wait, barrier and
/// fence. Create it once, outside any loop or branch, and run it any number of times. A body may leave
/// committed wgmmas in flight.
class Pipeline {
 public:
  Pipeline(const Builder& b, const std::vector<TileLoader>& loaders, int stages,
           SourceLocation where = here());

  void run(const Steps& steps, const std::vector<TileStrip>& strips, const StepBody& body,
           SourceLocation where = here()) const;

  /// Like `run`, but the body says where each loader's cp.async copies are issued, so that they hide behind
  /// its products. It does so outside any branch or loop; a loader that it leaves out starts after it. The
  /// body is recorded twice, since steps that need no check of bounds have a loop of their own.
  void run_interleaved(const Steps& steps, const std::vector<TileStrip>& strips, const InterleavedBody& body,
                       SourceLocation where = here()) const;

  /// AMD's ping-pong schedule, which needs three or more stages. The two halves of the block run one barrier
  /// apart, so that one wave on each SIMD is in `read` while the other is in `compute`. Only `read` may
  /// access the tiles.
  void run_ping_pong(const Steps& steps, const std::vector<TileStrip>& strips, const StepBody& read,
                     const Builder::Body& compute, SourceLocation where = here()) const;
  /// The same, but `compute` may access the tiles too. With asynchronous copies, that takes four or more
  /// stages.
  void run_ping_pong(const Steps& steps, const std::vector<TileStrip>& strips, const StepBody& read,
                     const StepBody& compute, SourceLocation where = here()) const;

  /// Inside a body: the i32 step whose tiles it has.
  [[nodiscard]] Value step(SourceLocation where = here()) const;

 private:
  friend class detail::Ring;
  explicit Pipeline(std::shared_ptr<detail::Ring> ring) : ring_(std::move(ring)) {}

  std::shared_ptr<detail::Ring> ring_;
};

namespace hopper {

/// The state of a step's wgmmas when the consumer's body returns.
enum class StepEnd {
  in_flight,  ///< They continue into the next step, which keeps the tensor cores busy.
  finished,   ///< The body has waited for them, so the stage can be released at once.
};

/// A pipeline with warp specialization: one producer thread issues TMA loads, and a team of warpgroups
/// consumes them. They synchronise only through mbarriers, and must run the same steps. Create it outside any
/// loop or branch.
class SplitPipeline {
 public:
  SplitPipeline(const Builder& b, const std::vector<TileLoader>& loaders, int stages, Team consumers,
                SourceLocation where = here());

  /// Exactly one thread calls this, and it must not be a consumer. If some loaders use cp.async, their whole
  /// team calls it.
  void produce(const Steps& steps, const std::vector<TileStrip>& strips, SourceLocation where = here()) const;
  /// With multicast the producer must end with this, so that its block outlives its peers' last arrivals.
  void drain(SourceLocation where = here()) const;

  void consume(const Steps& steps, const StepBody& body, StepEnd end = StepEnd::in_flight,
               SourceLocation where = here()) const;
  /// Inside the body of `consume`: the i32 step whose tiles it has.
  [[nodiscard]] Value step(SourceLocation where = here()) const;
  /// A ping-pong schedule for a team with `copies`. Every copy calls this for every range of steps, and the
  /// copies take the ranges in turn. `body` must `consume` the steps. Whatever it does after that, such as an
  /// epilogue, overlaps the next copy's main loop.
  void in_turn(const Steps& steps, const Builder::Body& body, SourceLocation where = here()) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace hopper
}  // namespace wavesmith
