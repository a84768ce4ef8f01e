#pragma once

#include <bit>
#include <string>
#include <vector>

#include "wavesmith/runtime/program.hpp"

namespace wavesmith::detail {
struct LoadedBinary;
}

namespace WAVESMITH_API wavesmith {

/// A parameter, as a code object's metadata describes it. Hidden parameters are not listed, because a launch
/// fills them in.
struct BinaryParameter {
  std::string name;  ///< Empty if the compiler kept none.
  int bytes = 0;
  bool is_pointer = false;
};

/// A buffer of any element type, or the bytes of a value, whose size must be its parameter's.
struct BinaryArgument {
  BinaryArgument(Buffer buffer) : value(std::move(buffer)) {}
  BinaryArgument(std::vector<std::byte> bytes) : value(std::move(bytes)) {}
  template <typename T>
    requires std::is_arithmetic_v<T>
  BinaryArgument(T number) {
    const auto bytes = std::bit_cast<std::array<std::byte, sizeof(T)>>(number);
    value = std::vector(bytes.begin(), bytes.end());
  }

  std::variant<Buffer, std::vector<std::byte>> value;
};

struct BinaryLaunchOptions {
  Grid blocks;
  Grid threads;                       ///< The block size.
  std::int64_t shared_bytes = 0;      ///< Dynamic shared memory, in addition to the kernel's own.
  std::optional<Stream> stream = {};  ///< If it is unset, the default stream is used.
};

/// A kernel in an AMD code object from any compiler, loaded by `Device::load_binary`. Copies share it.
class BinaryProgram {
 public:
  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] const std::vector<BinaryParameter>& parameters() const;

  /// Checks the sizes and the arguments against the metadata, and queues the kernel.
  void launch(const BinaryLaunchOptions& options, const std::vector<BinaryArgument>& arguments) const;

 private:
  friend class Device;
  BinaryProgram() = default;

  std::shared_ptr<const detail::LoadedBinary> loaded_;
};

}  // namespace wavesmith
