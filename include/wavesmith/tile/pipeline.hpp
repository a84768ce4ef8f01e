#pragma once

#include <functional>
#include <memory>

#include "wavesmith/tile/loader.hpp"

namespace wavesmith::detail {
class Ring;
}

namespace WAVESMITH_API wavesmith {

/// From `begin` up to `end`, as i32. It may be empty.
struct Steps {
  Operand begin;
  Operand end;
};

/// Gets a step's tiles, one from each loader, in their order.
using StepBody = std::function<void(const std::vector<SharedTile>& tiles)>;

/// A ring of `stages` tiles for each loader, which the whole block both fills and reads, so that later steps
/// load while one is computed. It derives every wait, barrier and fence. Make it once, outside any loop or
/// branch; it may then run any number of times. A body may leave wgmma in flight, once it has committed it.
class Pipeline {
 public:
  Pipeline(const Builder& b, const std::vector<TileLoader>& loaders, int stages,
           SourceLocation where = here());

  void run(const Steps& steps, const std::vector<TileStrip>& strips, const StepBody& body,
           SourceLocation where = here()) const;

  /// For AMD, with three or more stages. The block's two halves run a barrier apart, so that of the two waves
  /// on a SIMD one is in `read` while the other is in `compute`. Only `read` may touch the tiles.
  void run_ping_pong(const Steps& steps, const std::vector<TileStrip>& strips, const StepBody& read,
                     const Builder::Body& compute, SourceLocation where = here()) const;

  /// Inside a body: the i32 step whose tiles it has.
  [[nodiscard]] Value step(SourceLocation where = here()) const;

 private:
  friend class detail::Ring;
  explicit Pipeline(std::shared_ptr<detail::Ring> ring) : ring_(std::move(ring)) {}

  std::shared_ptr<detail::Ring> ring_;
};

namespace hopper {

/// What a consumer's body leaves of its step's wgmmas.
enum class StepEnd {
  in_flight,  ///< They run on into the next step, so that the tensor cores never run dry.
  finished,   ///< It has waited for them, so the stage can be freed at once.
};

/// The same ring for specialised warps: one thread produces through TMA, and a team consumes. They meet only
/// on mbarriers, and must run the same steps. Make it outside any loop or branch.
class SplitPipeline {
 public:
  SplitPipeline(const Builder& b, const std::vector<TileLoader>& loaders, int stages, Team consumers,
                SourceLocation where = here());

  /// For one thread alone, which is not a consumer.
  void produce(const Steps& steps, const std::vector<TileStrip>& strips, SourceLocation where = here()) const;
  /// With multicast the producer must end with this, so that its block outlives its peers' last arrivals.
  void drain(SourceLocation where = here()) const;

  void consume(const Steps& steps, const StepBody& body, StepEnd end = StepEnd::in_flight,
               SourceLocation where = here()) const;
  /// Inside the body of `consume`: the i32 step whose tiles it has.
  [[nodiscard]] Value step(SourceLocation where = here()) const;
  /// For ping-pong, where the team has `copies`. All of them call this for every run of steps, and take the
  /// runs in turn. `body` must `consume` the steps; whatever it does after that overlaps the next copy's run.
  void in_turn(const Steps& steps, const Builder::Body& body, SourceLocation where = here()) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace hopper
}  // namespace wavesmith
