#pragma once

#include <array>
#include <memory>
#include <optional>
#include <variant>

#include "wavesmith/ir/kernel.hpp"
#include "wavesmith/runtime/stream.hpp"
#include "wavesmith/support/literal.hpp"

namespace wavesmith::detail {
struct LoadedProgram;
}

namespace WAVESMITH_API wavesmith {

/// The number of blocks along each axis. An empty grid runs nothing.
struct Grid {
  Grid(std::int64_t along_x = 1, std::int64_t along_y = 1, std::int64_t along_z = 1)
      : x(along_x), y(along_y), z(along_z) {}

  std::int64_t x;
  std::int64_t y;
  std::int64_t z;
};

struct LaunchOptions {
  Grid blocks;
  std::optional<Stream> stream = {};  ///< If it is unset, the default stream is used.
};

/// A number must fit its parameter's type. A buffer or a tensor must have its element type, and be on the
/// same device.
using Argument = std::variant<Literal, Buffer, Tensor>;

/// A kernel that is loaded on a device. Copies share it, and any number of threads may launch it at once.
class Program {
 public:
  [[nodiscard]] const Kernel& kernel() const;
  /// How many of its blocks the device runs at once: the size for a persistent grid.
  [[nodiscard]] int resident_blocks() const;

  /// Checks the arguments against the kernel's parameters, and queues it. It neither allocates device memory
  /// nor waits, so it may be captured in a graph.
  void launch(const LaunchOptions& options, std::span<const Argument> arguments) const;

  template <std::convertible_to<Argument>... Arguments>
  void launch(const LaunchOptions& options, const Arguments&... arguments) const {
    const std::array<Argument, sizeof...(Arguments)> list = {Argument(arguments)...};
    launch(options, std::span<const Argument>(list));
  }

 private:
  friend class Device;
  friend struct detail::RuntimeAccess;
  Program() = default;

  std::shared_ptr<const detail::LoadedProgram> loaded_;
};

}  // namespace wavesmith
