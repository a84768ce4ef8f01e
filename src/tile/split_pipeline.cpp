#include <algorithm>

#include "tile/ring.hpp"

namespace wavesmith::hopper {

using namespace detail;

SplitPipeline::SplitPipeline(const Builder& b, const std::vector<TileLoader>& loaders, int stages,
                             Team consumers, SourceLocation where) {
  const SourceScope scope(b, where);
  for (const TileLoader& loader : loaders) {
    require(scope, loader.instruction() == CopyInstruction::tma,
            "a `SplitPipeline` needs loaders that use TMA: on sm_90a, over tensor parameters aligned to 16 "
            "bytes.\n  Use a `Pipeline`.");
    if (loader.plan().options.multicast) peers_ = b.options().cluster;
  }
  require(scope, consumers.first_thread % 128 == 0 && consumers.size(b) % 128 == 0,
          "the consumers must be whole warpgroups of 128 threads.");
  // A thread has one position in the ring, so it cannot play both parts.
  require(scope, consumers.size(b) < b.options().threads,
          "all {} threads are consumers, which leaves none to produce.\n  Add a warp, or use a `Pipeline`.",
          b.options().threads);
  ring_ = std::make_shared<Ring>(b, scope, loaders, stages);
  empty_barriers_ = b.shared("empty_barriers", u64, stages, 8);
  // Each warp reads the stage on its own, so each frees it. With multicast a producer also fills its peers'
  // stages.
  const int arrivals = consumers.size(b) / b.target().wave_size * peers_;
  ring_->initialize_barriers([&](int stage) { mbarrier_init(empty_barriers_ + stage, arrivals); },
                             peers_ > 1);
}

void SplitPipeline::produce(const Steps& steps, const std::vector<TileStrip>& strips,
                            SourceLocation where) const {
  const Builder& b = ring_->b;
  const SourceScope scope(b, where);
  ring_->check_strips(scope, strips);
  b.for_range(integer(b, steps.begin, i32), integer(b, steps.end, i32), [&](const Value& step) {
    // The phase before the first has the other parity, so the first lap does not wait.
    mbarrier_wait(empty_barriers_ + ring_->stage(), ring_->parity() ^ 1);
    ring_->start_tma(strips, step, ring_->stage());
    ring_->advance();
  });
}

void SplitPipeline::consume(const Steps& steps, const StepBody& body, SourceLocation where) const {
  const Builder& b = ring_->b;
  const SourceScope scope(b, where);
  const Value begin = integer(b, steps.begin, i32);
  const Value end = integer(b, steps.end, i32);
  const Value lane = b.lane_id();
  const auto free_previous_stage = [&](const Value& there_is_one) {
    b.when(there_is_one && lane < peers_, [&] {
      const Value barrier = empty_barriers_ + ring_->stage_ahead(ring_->stages - 1);
      mbarrier_arrive(peers_ > 1 ? map_to_rank(barrier, lane) : barrier);
    });
  };
  b.for_range(begin, end, [&](const Value& step) {
    ring_->read(body);
    // This step's wgmmas stay in flight, so that the tensor cores never run dry.
    wgmma_wait(b, 1);
    free_previous_stage(step > begin);
    ring_->advance();
  });
  wgmma_wait(b, 0);
  free_previous_stage(end > begin);
}

}  // namespace wavesmith::hopper
