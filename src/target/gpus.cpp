#include "target/gpus.hpp"

#include <algorithm>
#include <deque>
#include <mutex>

#include "support/fail.hpp"
#include "support/fork_safe_mutex.hpp"
#include "target/description.hpp"

namespace wavesmith {
namespace {

// One that `with_limits` has made. If there is none, it is made now, or else the result is the chip's own.
const Target& variant_of(const Target& own, const GpuLimits& gpu, bool may_make) {
  if (gpu == own.limits()) return own;  // NOLINT(bugprone-return-const-ref-from-parameter)
  const ForkDelay delay;
  static std::mutex mutex;
  // Never destroyed, as kernels refer to them.
  static auto& variants = *new std::deque<Target>;
  const std::scoped_lock lock(mutex);
  for (const Target& variant : variants) {
    if (variant.chip == own.chip && variant.limits() == gpu) return variant;
  }
  if (!may_make) return own;  // NOLINT(bugprone-return-const-ref-from-parameter)
  Target& variant = variants.emplace_back(own);
  variant.compute_capability = gpu.compute_capability;
  variant.shared_bytes = gpu.shared_bytes;
  variant.max_threads_per_unit = gpu.max_threads_per_unit;
  variant.max_blocks_per_unit = gpu.max_blocks_per_unit;
  return variant;
}

}  // namespace

GpuLimits Target::limits() const {
  return {compute_capability, shared_bytes, max_threads_per_unit, max_blocks_per_unit};
}

bool Target::runs_on(int gpu_compute_capability) const {
  const detail::ChipDescription& description = detail::description_of(*this);
  const int first = description.target.compute_capability;
  if (description.runs_on_later_gpus) return gpu_compute_capability >= first;
  return !is_amd() && gpu_compute_capability == first;
}

const Target& Target::with_limits(const GpuLimits& gpu) const {
  if (!runs_on(gpu.compute_capability))
    fail("a GPU of compute capability {} cannot run {}.", gpu.compute_capability, name);
  constexpr int least_shared_bytes = 48 << 10;
  constexpr int most_shared_bytes = 1 << 20;
  if (gpu.shared_bytes < least_shared_bytes || gpu.shared_bytes > most_shared_bytes ||
      gpu.max_threads_per_unit < max_threads || gpu.max_blocks_per_unit < 1) {
    fail(
        "a GPU has {} to {} bytes of shared memory, and holds at least one block of {} threads; these limits "
        "are {} bytes, {} threads and {} blocks.",
        least_shared_bytes, most_shared_bytes, max_threads, gpu.shared_bytes, gpu.max_threads_per_unit,
        gpu.max_blocks_per_unit);
  }
  const Target& own = named(name);
  // A target for a single chip already has that chip's limits.
  return detail::description_of(own).runs_on_later_gpus ? variant_of(own, gpu, true) : own;
}

const Target* detail::nearest_target(const GpuLimits& gpu) {
  const Target* nearest = nullptr;
  for (const Target& target : Target::all()) {
    if (!target.runs_on(gpu.compute_capability)) continue;
    if (nearest == nullptr || target.compute_capability > nearest->compute_capability) nearest = &target;
  }
  return nearest != nullptr ? &nearest->with_limits(gpu) : nullptr;
}

const Target& detail::target_held_to(const Target& older, const GpuLimits& gpu) {
  return older.with_limits({gpu.compute_capability, std::min(gpu.shared_bytes, older.shared_bytes),
                            std::min(gpu.max_threads_per_unit, older.max_threads_per_unit),
                            std::min(gpu.max_blocks_per_unit, older.max_blocks_per_unit)});
}

const Target& detail::portable_target(const Target& target) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): targets are static.
  if (!description_of(target).runs_on_later_gpus) return target;
  constexpr int of_consumer_gpus = 99 << 10;
  GpuLimits limits = target.limits();
  limits.shared_bytes = std::min(limits.shared_bytes, of_consumer_gpus);
  return target.with_limits(limits);
}

const Target& detail::original_of(const Target& target) {
  return variant_of(Target::named(target.name), target.limits(), false);
}

}  // namespace wavesmith
