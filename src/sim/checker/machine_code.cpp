// What the checker does differently for AMD machine code, in which no instruction says "release" or
// "acquire". Within a block every atomic is both, since its waves share their caches. Between blocks, plain
// stores are released by `buffer_wbl2` once that has finished, and `buffer_inv` acquires what finished
// atomics have seen.
#include <utility>

#include "sim/checker/wave_checker.hpp"

namespace wavesmith::sim {

void WaveChecker::begin_instruction(Site site, AccessKind kind, Scope scope) {
  runs_machine_code_ = true;
  current_.site = site;
  current_.kind = kind;
  current_.scope = scope;
  current_.time = now();
  shared_id_ = global_id_ = checked_list_ = 0;
}

std::function<void()> WaveChecker::start_write_back() {
  const Clock written = clock_.exported(cluster_->number);
  tick();
  return [this, written] { released_by_fence_[in_device] = written; };
}

void WaveChecker::synchronize_instruction(bool in_shared_memory, std::uint64_t address, bool reads,
                                          bool writes) {
  if (!writes && !in_shared_memory && !checker_.published.contains(address)) return;
  Published& published =
      in_shared_memory ? state_of(block_).published[static_cast<int>(address)] : checker_.published[address];
  const std::pair own_block(cluster_->number, block_.rank);
  const bool reaches_device = !in_shared_memory && current_.scope != Scope::block;
  if (!reads) published = {};
  if (const auto local = published.to_block.find(own_block); local != published.to_block.end())
    clock_.join(local->second);
  if (reaches_device) arriving_.join(published.to_device);
  if (!writes) return;
  published.to_block[own_block].join(clock_);
  if (!reaches_device) return;
  if (leaving_.empty()) {
    // Even with no write-back, others learn how far this block has come.
    Clock progress;
    progress.join_shared_only(clock_);
    leaving_ = progress.exported(cluster_->number);
    leaving_.join(released_by_fence_[in_device]);
  }
  published.to_device.join(leaving_);
}

std::function<void()> WaveChecker::end_synchronization() {
  leaving_ = {};
  tick();
  return [this, seen = std::exchange(arriving_, {})] { awaiting_fence_[in_device].join(seen); };
}

}  // namespace wavesmith::sim
