#include "sim/timing/estimator.hpp"

#include <utility>

#include "sim/timing/chip.hpp"
#include "sim/timing/sampling.hpp"

namespace wavesmith::sim::timing {
namespace {

Estimator*& innermost_estimator() {
  thread_local Estimator* estimator = nullptr;
  return estimator;
}

}  // namespace

Estimator::Estimator(const void* device, const Target& target, EstimateOptions options)
    : device_(device),
      options_(std::move(options)),
      terms_(Terms::of(target, options_.scales)),
      outer_(std::exchange(innermost_estimator(), this)) {}

Estimator::~Estimator() { innermost_estimator() = outer_; }

Estimator* Estimator::on(const void* device) {
  Estimator* estimator = innermost_estimator();
  while (estimator != nullptr && estimator->device_ != device) estimator = estimator->outer_;
  return estimator;
}

void Estimator::take(const std::function<void()>& trace, std::function<void()> run) {
  try {
    if (const std::function<void()> planner = std::exchange(planner_, nullptr)) planner();
  } catch (const Error& error) {
    if (error.kind() != Error::Kind::fault) throw;
    launches_.back().warnings.emplace_back("it could not be run, so later launches lack what it writes");
  }
  trace();
  if (options_.computes) return run();
  if (launches_.empty()) return;
  if (last_is_planner_) {
    planner_ = std::move(run);
  } else {
    unwritten_.merge(last_stores_);
  }
}

void Estimator::add(emu::Dispatch& dispatch) {
  const Target& target = dispatch.launch.target;
  Tracer tracer(dispatch, terms_, resident_blocks(dispatch));
  tracer.unwritten = unwritten_;
  const Sample sample(tracer);
  last_stores_ = sample.trace.stored_to;
  LaunchEstimate estimate{.kernel = dispatch.launch.kernel_name,
                          .blocks = block_count(dispatch.launch),
                          .chip = estimate_chip(target, terms_, sample.demand),
                          .demand = sample.demand};
  // A lone block without MFMAs is quick to run, and often writes the schedule of the launch that follows. So
  // do a few blocks that read only indices, such as a sort.
  constexpr I64 few_blocks = 64;
  last_is_planner_ =
      sample.demand.matrix_cycles == 0 && estimate.blocks <= (sample.trace.loaded_data ? 1 : few_blocks);
  const double chip_cycles = estimate.chip.seconds * estimate.chip.megahertz * 1e6;
  estimate.matrix_share =
      sample.demand.blocks * sample.demand.matrix_cycles / (chip_cycles * simds * target.compute_units);
  if (sample.is_uneven)
    estimate.warnings.emplace_back("the blocks differ in their work, which is judged from a sample of them");
  if (sample.trace.left_a_wait)
    estimate.warnings.emplace_back("a wave spins until another one acts, and that wait is left out");
  if (sample.trace.lacked_indices) estimate.warnings.emplace_back(lacks_indices);
  if (options_.details || options_.timeline) add_details(sample.replay(tracer), dispatch.emulator, estimate);
  launches_.push_back(std::move(estimate));
}

void Estimator::add_details(const Replay& replay, emu::Emulator& emulator, LaunchEstimate& estimate) {
  LoopProfile loop(replay);
  StallProfile stalls(replay);
  if (options_.timeline) timeline_.begin(replay, emulator);
  const I64 cycles = run(replay, static_cast<int>(estimate.chip.load_latency), [&](const Slot& slot) {
    loop.observe(slot);
    stalls.observe(slot);
    if (options_.timeline) timeline_.observe(slot);
  });
  if (options_.timeline && !timeline_.end())
    estimate.warnings.emplace_back("the timeline shows only the start of this launch");
  estimate.loop = loop.result();
  stalls.report(emulator, cycles, estimate);
}

Estimate Estimator::result() const { return {launches_, options_.timeline ? timeline_.json() : ""}; }

}  // namespace wavesmith::sim::timing
