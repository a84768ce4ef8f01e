#include <algorithm>
#include <cmath>

#include "kernels/gemm/config.hpp"

namespace wavesmith::kernels {

double estimate_seconds(const Target& target, int compute_units, const GemmSpec& spec,
                        const GemmConfig& config) {
  const GemmOptions& o = config.options;
  const double groups = spec.grouped ? spec.batches : 0;
  const double rows = ceil_div(spec.m, o.tile_m * o.cluster_m) * o.cluster_m + groups / 2;
  const double tiles =
      rows * ceil_div(spec.n, o.tile_n * o.cluster_n) * o.cluster_n * (spec.grouped ? 1 : spec.batches);
  const double steps = ceil_div(spec.k, o.tile_k);
  const double lines = o.tile_k * byte_size(spec.a.element) / 128.0;
  const double area = o.tile_m * o.tile_n;
  const double step = lines *
                      std::max(area / 32 + 0.15 * (o.tile_m + o.tile_n), 2.4 * (o.tile_m + o.tile_n)) / 1650 *
                      (config.consumers == 1 ? 1.05 : 1) * (config.cluster() > 1 ? 0.995 : 1);
  const double epilogue = (config.takes_turns() ? 0.3 : 1) * (0.3 + area / 25000);
  const double rounds = std::ceil(tiles * config.parts() / compute_units);
  double us = rounds * (std::ceil(steps / config.parts()) * step + epilogue);
  if (o.fix_up == GemmFixUp::last_block) {
    const double parts = std::max(o.splits, 1);
    us += (std::ceil(steps / parts) - steps) * step + 2 + parts * area / 20000;
  }
  const double memory = (spec.m * (spec.grouped ? 1.0 : spec.batches) + 1.0 * spec.n * spec.batches) *
                        spec.k * byte_size(spec.a.element) / 3.0e6;
  us = std::pow(std::pow(us, 6) + std::pow(memory, 6), 1.0 / 6);
  if (o.fix_up == GemmFixUp::cluster) us += 1 + area / 20000;
  if (o.fix_up == GemmFixUp::second_kernel) us += 2 + tiles * o.splits * area * 8 / 6e6;
  (void)target;
  return (us + 1.5) * 1e-6;
}

}  // namespace wavesmith::kernels
