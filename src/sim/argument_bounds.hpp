// The memory that each argument of a launch covers. A slice or a tensor's view is often part of a larger
// allocation, where an access that overruns it would land in other data.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/function.hpp"

namespace wavesmith::sim {

// A simulated launch's block of arguments ends with one of these for each parameter.
struct BufferRange {
  std::uint64_t start = 0;
  std::uint64_t bytes = 0;
};

class ArgumentBounds {
 public:
  ArgumentBounds(const ir::Function& function, std::span<const std::byte> arguments, int parameter);

  // From the lowest byte to the highest.
  [[nodiscard]] const BufferRange& range() const { return range_; }
  [[nodiscard]] bool has_gaps() const { return !axes_.empty(); }
  [[nodiscard]] bool spans(std::uint64_t address, std::uint64_t bytes) const {
    return address - range_.start <= range_.bytes && bytes <= range_.bytes - (address - range_.start);
  }
  // The same, and in none of the gaps between a tensor's rows.
  [[nodiscard]] bool covers(std::uint64_t address, std::uint64_t bytes) const;
  // Where an access lies, for its report.
  [[nodiscard]] std::string describe(std::uint64_t address) const;

 private:
  struct Axis {
    std::uint64_t extent;
    std::uint64_t stride_bytes;
  };

  void take_view();

  std::string name_;
  int element_bytes_;
  std::uint64_t origin_ = 0;  // What the kernel is given.
  std::vector<std::int64_t> extents_;
  std::vector<std::int64_t> strides_;

  BufferRange range_;
  std::uint64_t run_bytes_ = 0;  // Of each contiguous piece.
  std::vector<Axis> axes_;       // Along which the pieces repeat, outermost first.
};

class GlobalMemory;

// By parameter. Empty if no argument is a part of its allocation.
std::vector<ArgumentBounds> bounds_to_check(const ir::Function& function,
                                            std::span<const std::byte> arguments, const GlobalMemory& memory);

// For each value, a bit for each parameter that it may point into. It is 0 where that is not known, as for a
// pointer that inline assembly made, or that was computed from addresses.
std::vector<std::uint64_t> find_pointer_origins(const ir::Function& function);

}  // namespace wavesmith::sim
