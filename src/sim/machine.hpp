#pragma once

#include <array>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "sim/argument_bounds.hpp"
#include "sim/barriers.hpp"
#include "wavesmith/sim/options.hpp"

// The simulated chip: memories, barriers, and a scheduler of blocks and waves. What a wave executes is left
// to an executor, such as the interpreter.
namespace wavesmith::sim {

struct Block;
struct Cluster;

class Wave {
 public:
  enum class Status : std::uint8_t { ran, blocked, ended };

  Wave() = default;
  Wave(const Wave&) = delete;
  Wave& operator=(const Wave&) = delete;
  virtual ~Wave() = default;

  // Executes up to `steps` operations. `blocked` means that it could execute none.
  virtual Status run(int steps) = 0;
  // "file:line: what it is doing", for the report of a launch that cannot end.
  [[nodiscard]] virtual std::string describe() const = 0;
};

struct Launch {
  std::string kernel_name;
  const Target& target;
  SimOptions options;
  std::array<int, 3> grid;
  KernelOptions shape;
  std::span<const ir::SharedArray> shared_arrays;
  int shared_bytes;
  std::span<const std::byte> arguments;
  GlobalMemory& memory;
  std::span<const ir::LayoutConversion> conversions = {};
  std::vector<ArgumentBounds> bounds = {};  // By parameter. Empty if no argument is a part of its allocation.

  // Counts writes to memory and arrivals. While it stands still, a loop that changes no value would spin for
  // ever.
  std::uint64_t changes = 0;
  std::int64_t loop_passes = 0;  // Since a wave last ended.
  bool polled = false;           // A wave has read memory atomically in a loop, so it may need another block.
  bool broke_expectation = false;  // It has stopped at a `BrokenExpectation`.

  [[nodiscard]] int waves_per_block() const {
    return static_cast<int>(ceil_div(shape.threads, target.wave_size));
  }
};

struct Block {
  Cluster& cluster;
  std::array<int, 3> id;
  int rank;
  SharedMemory shared;
  int running_waves;
  std::array<Barrier, 16> barriers{};
  std::map<int, Mbarrier> mbarriers{};  // By offset.
  int spare_registers = 0;              // Given back by `setmaxnreg`, summed over warps.

  [[nodiscard]] std::string name() const { return name_of(id); }
  static std::string name_of(const std::array<int, 3>& id);
  // Faults if there is no such block, or if it has ended.
  [[nodiscard]] Block& peer(int peer_rank) const;
  Mbarrier& mbarrier(SharedAddress address);
};

struct Cluster {
  std::vector<std::unique_ptr<Block>> blocks;
  Barrier barrier;
};

// How many blocks the chip holds at once, going by threads and shared memory. Registers are not known here.
int chip_capacity(const Target& target, const KernelOptions& shape, int shared_bytes);

using WaveFactory = std::function<std::unique_ptr<Wave>(Block& block, int index)>;

// What runs a kernel: the interpreter or the emulator.
struct Executor {
  // Gives the maker of this launch's waves. Each thread has a copy of the launch, and so a maker, of its own.
  std::function<WaveFactory(Launch& launch)> prepare;
  // Whether the kernel has no atomic access to global memory, so that only a race could pass anything from
  // one cluster to another. It is asked only about a long launch.
  std::function<bool()> clusters_are_independent;
};

inline constexpr std::chrono::milliseconds interrupt_interval(100);

// Runs every block to its end, or throws an Error of kind `fault`. A long launch of independent clusters uses
// all cores. Neither its schedule within a cluster nor the fault that it reports depends on their number.
void run(Launch& launch, const Executor& executor);

}  // namespace wavesmith::sim
