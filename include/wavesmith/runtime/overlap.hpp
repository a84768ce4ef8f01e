// Overlap tests for strided views, and the aliasing rule for an operator's outputs.
#pragma once

#include <string_view>

#include "wavesmith/runtime/buffer.hpp"

namespace WAVESMITH_API wavesmith {

/// The bytes of a strided array. It owns nothing, not even its extents and strides.
struct StridedMemory {
  static StridedMemory of(const Tensor& tensor);
  static StridedMemory of(const Buffer& buffer);

  std::uint64_t address = 0;  ///< The address of the first element. It is only compared, never dereferenced.
  int element_bytes = 1;
  std::span<const std::int64_t> extents = {};
  std::span<const std::int64_t> strides = {};  ///< In elements.
  std::int64_t run_length = 1;  ///< The extent of one more, contiguous axis. A buffer has only this one.
};

/// Whether the two have a byte in common. The test is exact, so column slices of one matrix, or interleaved
/// heads, do not overlap. If the strides are so irregular that a million steps of search cannot decide, it
/// returns true.
[[nodiscard]] bool may_overlap(const StridedMemory& one, const StridedMemory& other);
/// Whether two different indices refer to the same element. It is as exact as `may_overlap`.
[[nodiscard]] bool may_overlap_itself(const StridedMemory& memory);
/// Whether the two list the same elements in the same order.
[[nodiscard]] bool is_same_view(const StridedMemory& one, const StridedMemory& other);

/// Throws if an output's elements overlap each other.
void check_output(std::string_view name, const StridedMemory& output);

/// Whether an operator gives the correct result when an output is exactly the same view as an input.
enum class InPlace { refused, allowed };

/// Throws if an output overlaps another argument, whether that is read or written.
void check_output(std::string_view name, const StridedMemory& output, std::string_view other_name,
                  const StridedMemory& other, InPlace in_place = InPlace::refused);

}  // namespace wavesmith
