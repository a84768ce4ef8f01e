#pragma once

#include "wavesmith/sim/estimate.hpp"
#include "wavesmith/target/target.hpp"

// The timing model. A few blocks are traced (tracer.hpp), one CU replays them cycle by cycle
// (compute_unit.hpp), and a formula extends that to the chip (chip.hpp). Start reading at estimator.cpp.
namespace wavesmith::sim::timing {

// terms.cpp gives each one's unit and origin, and docs/timing.md its meaning.
struct Terms {
  // Throws unless the chip is AMD's, and each scale names a term and is a sensible factor.
  static Terms of(const Target& target, const TermScales& scales = {});
  [[nodiscard]] std::vector<TimingTerm> list() const;

  // Within a CU.
  double mfma_start;
  double transcendental;
  double branch_latency;
  double barrier_latency;
  double lds_latency;
  double scalar_latency;
  double l1_latency;
  // Beyond it.
  double l2_latency;
  double fabric_latency;
  double fabric_bandwidth;
  double memory_bandwidth;
  double launch_latency;
  double dispatch_latency;
  double matrix_power;
  double vector_power;
  double lds_power;
  double l2_power;
  double fabric_power;
  double clock_exponent;

  bool is_borrowed;  // From another chip.
};

}  // namespace wavesmith::sim::timing
