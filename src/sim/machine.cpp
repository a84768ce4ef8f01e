#include "sim/machine.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <random>
#include <utility>

#include "sim/fault.hpp"
#include "sim/workers.hpp"
#include "support/fail.hpp"
#include "support/fork_safe_mutex.hpp"

namespace wavesmith::sim {

std::string Block::name_of(const std::array<int, 3>& id) {
  return id[1] == 0 && id[2] == 0 ? fmt::format("block {}", id[0]) : fmt::format("block ({})", joined(id));
}

Block& Block::peer(int peer_rank) const {
  if (peer_rank < 0 || peer_rank >= std::ssize(cluster.blocks)) {
    fault("a cluster of {} blocks has no rank {}.", cluster.blocks.size(), peer_rank);
  }
  Block& other = *cluster.blocks[peer_rank];
  if (other.running_waves == 0) {
    fault("this reaches the shared memory of {}, which has ended.\n  End the kernel with `cluster_barrier`.",
          other.name());
  }
  return other;
}

Mbarrier& Block::mbarrier(SharedAddress address) {
  shared.access(address, 8);
  const auto found = mbarriers.find(address.offset());
  if (found == mbarriers.end()) {
    fault("this mbarrier of {} is not initialised.\n  Put a barrier between `mbarrier_init` and every use.",
          name());
  }
  return found->second;
}

namespace {

// Waves on a chip keep roughly in step, and their copies land roughly in the order of issue. That hides many
// races, and lockstep shows what such a kernel then gives.
bool wants_lockstep() {
  const char* setting = std::getenv("WAVESMITH_LOCKSTEP");
  return setting != nullptr && std::string_view(setting) == "1";
}

std::int64_t cluster_count(const Launch& launch) {
  return std::int64_t{launch.grid[0]} / launch.shape.cluster * launch.grid[1] * launch.grid[2];
}

// Few blocks run at once, which keeps the simulator in the CPU's caches. More are let in when those need
// them.
class Scheduler {
 public:
  // For the clusters from `first` up to `end`.
  Scheduler(Launch& launch, const WaveFactory& make_wave, std::int64_t first, std::int64_t end)
      : launch_(launch),
        make_wave_(make_wave),
        random_(launch.options.seed + first),
        clusters_(end),
        started_(first),
        next_cluster_(first) {
    if (lockstep_ && !launch.options.check) launch.options.copies_land_early = true;
    if (launch.options.seed == 0) return;
    // A stride with no factor in common with the count visits every cluster once.
    next_cluster_ = below(clusters_);
    do {
      cluster_stride_ = 1 + below(clusters_);
    } while (std::gcd(cluster_stride_, clusters_) != 1);
  }

  // Once the launch has proved long, `may_hand_over` says whether to leave the clusters that have not
  // started. Gives the first of those.
  std::int64_t run(const std::function<bool()>& may_hand_over = nullptr) {
    constexpr std::int64_t long_launch_turns = 256;
    constexpr std::size_t usual_clusters = 2;
    constexpr int patience_rounds = 16;
    std::optional<bool> hands_over;
    std::int64_t turns = 0;
    for (int rounds_of_polling = 0; started_ < clusters_ || !waves_.empty();) {
      if (!hands_over && may_hand_over && turns >= long_launch_turns)
        hands_over = clusters_ - started_ > 1 && may_hand_over();
      if (hands_over == true && waves_.empty()) break;
      while (hands_over != true && resident_.size() < usual_clusters && admit_cluster()) {
      }
      turns += std::ssize(waves_);
      if (!run_round() && !admit_cluster()) report("deadlock");
      if (std::exchange(launch_.polled, false) && ++rounds_of_polling % patience_rounds == 0) admit_cluster();
      if (launch_.loop_passes > launch_.options.max_loop_passes) {
        report(fmt::format("no wave has ended in {} loop passes (`max_loop_passes`)",
                           launch_.options.max_loop_passes));
      }
    }
    return started_;
  }

 private:
  struct Running {
    std::unique_ptr<Wave> wave;
    Block* block;
    int index;
  };

  // Not a standard distribution, whose results differ between libraries.
  std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(random_() % limit); }

  [[nodiscard]] std::size_t most_clusters() const {
    const int blocks = launch_.options.resident > 0
                           ? launch_.options.resident
                           : chip_capacity(launch_.target, launch_.shape, launch_.shared_bytes);
    return std::max(1, blocks / launch_.shape.cluster);
  }

  bool admit_cluster() {
    if (started_ == clusters_ || resident_.size() >= most_clusters()) return false;
    Cluster& cluster = *resident_.emplace_back(std::make_unique<Cluster>());
    for (int rank = 0; rank < launch_.shape.cluster; ++rank) {
      const std::int64_t linear = next_cluster_ * launch_.shape.cluster + rank;
      const std::int64_t row = linear / launch_.grid[0];
      cluster.blocks.push_back(std::make_unique<Block>(
          Block{.cluster = cluster,
                .id = {static_cast<int>(linear % launch_.grid[0]), static_cast<int>(row % launch_.grid[1]),
                       static_cast<int>(row / launch_.grid[1])},
                .rank = rank,
                .shared = {launch_.shared_arrays, launch_.shared_bytes, rank},
                .running_waves = launch_.waves_per_block()}));
      Block& block = *cluster.blocks.back();
      for (int index = 0; index < block.running_waves; ++index)
        waves_.push_back({make_wave_(block, index), &block, index});
    }
    next_cluster_ = (next_cluster_ + cluster_stride_) % clusters_;
    ++started_;
    return true;
  }

  // Gives every wave a turn, of a random length and in a random order. False if none could move.
  bool run_round() {
    for (std::size_t i = waves_.size(); i > 1; --i)
      std::swap(waves_[i - 1], waves_[below(static_cast<std::int64_t>(i))]);
    bool moved = false;
    for (Running& running : waves_) {
      const Wave::Status status = take_turn(*running.wave, lockstep_ ? 1 : 4 << below(10));
      moved = moved || status != Wave::Status::blocked;
      if (status == Wave::Status::ended) retire(running);
    }
    std::erase_if(waves_, [](const Running& running) { return running.wave == nullptr; });
    std::erase_if(resident_, [](const std::unique_ptr<Cluster>& cluster) {
      return std::ranges::all_of(cluster->blocks,
                                 [](const auto& block) { return block->running_waves == 0; });
    });
    return moved;
  }

  Wave::Status take_turn(Wave& wave, int steps) const {
    // It lasts from launch to launch, since one call may make many short ones.
    thread_local std::chrono::steady_clock::time_point next_check;
    if (launch_.options.check_interrupt && std::chrono::steady_clock::now() >= next_check) {
      launch_.options.check_interrupt();
      next_check = std::chrono::steady_clock::now() + interrupt_interval;
    }
    const ForkDelay delay;  // A wave may be filling one of the tables that all simulators share.
    return wave.run(steps);
  }

  void retire(Running& running) {
    running.wave.reset();
    launch_.loop_passes = 0;
    if (--running.block->running_waves > 0) return;
    for (const auto& [offset, mbarrier] : running.block->mbarriers) {
      if (mbarrier.copies_in_flight() == 0) continue;
      throw Error(fmt::format("{} of kernel \"{}\" ends while a TMA load into it is in flight.\n  Wait on "
                              "the load's mbarrier.",
                              running.block->name(), launch_.kernel_name),
                  Error::Kind::fault);
    }
  }

  [[noreturn]] void report(const std::string& what) {
    constexpr std::size_t most_lines = 16;
    std::ranges::sort(waves_, {},
                      [](const Running& running) { return std::pair(running.block->id, running.index); });
    std::map<std::string, std::vector<const Running*>> by_state;
    for (const Running& running : waves_) by_state[running.wave->describe()].push_back(&running);
    std::string text = fmt::format("{} in kernel \"{}\"", what, launch_.kernel_name);
    std::size_t lines = 0;
    for (const auto& [state, waves] : by_state) {
      if (++lines > most_lines) break;
      text += fmt::format("\n  {}: wave {} of {}", state, waves[0]->index, waves[0]->block->name());
      if (waves.size() > 1) text += fmt::format(", and {} more", waves.size() - 1);
    }
    if (started_ < clusters_) {
      text += fmt::format("\n  {} blocks cannot start until one of these ends.",
                          (clusters_ - started_) * launch_.shape.cluster);
    }
    throw Error(text, Error::Kind::fault);
  }

  Launch& launch_;
  const WaveFactory& make_wave_;
  const bool lockstep_ = wants_lockstep();
  std::mt19937_64 random_;
  std::int64_t clusters_;
  std::int64_t started_;
  std::int64_t next_cluster_;
  std::int64_t cluster_stride_ = 1;
  std::vector<std::unique_ptr<Cluster>> resident_;
  std::vector<Running> waves_;
};

}  // namespace

int chip_capacity(const Target& target, const KernelOptions& shape, int shared_bytes) {
  const int per_unit = std::min({target.max_blocks_per_unit, target.max_threads_per_unit / shape.threads,
                                 target.shared_bytes / std::max(shared_bytes, 1)});
  return per_unit * target.compute_units / shape.cluster * shape.cluster;
}

void run(Launch& launch, const Executor& executor) {
  const std::int64_t clusters = cluster_count(launch);
  const SimOptions& options = launch.options;
  const std::int64_t first = Scheduler(launch, executor.prepare(launch), 0, clusters).run([&] {
    const bool has_own_schedule =
        options.check || options.seed != 0 || options.resident != 0 || wants_lockstep();
    return !has_own_schedule && !launch.memory.is_on_trial() && executor.clusters_are_independent();
  });
  if (first == clusters) return;
  launch.memory.zero_bytes();  // Its first use allocates.
  run_on_all_cores(first, clusters, options.check_interrupt,
                   [&](const std::function<void()>& check_interrupt) {
                     const auto own = std::make_shared<Launch>(launch);
                     own->options.check_interrupt = check_interrupt;
                     return [own, make_wave = executor.prepare(*own)](std::int64_t cluster) {
                       Scheduler(*own, make_wave, cluster, cluster + 1).run();
                     };
                   });
}

}  // namespace wavesmith::sim
