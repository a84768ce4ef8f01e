// Whether strided views share memory, and the one rule for all that an operator writes.
#pragma once

#include <string_view>

#include "wavesmith/runtime/buffer.hpp"

namespace WAVESMITH_API wavesmith {

/// The bytes of a strided array. It owns nothing, not even its extents and strides.
struct StridedMemory {
  static StridedMemory of(const Tensor& tensor);
  static StridedMemory of(const Buffer& buffer);

  std::uint64_t address = 0;  ///< Of the element whose indices are all 0. It is only for comparing.
  int element_bytes = 1;
  std::span<const std::int64_t> extents = {};
  std::span<const std::int64_t> strides = {};  ///< In elements.
  std::int64_t run_length = 1;  ///< The extent of one more, contiguous axis. A buffer has only this one.
};

/// Whether the two have a byte in common. The answer is exact, so column slices of one matrix, or interleaved
/// heads, do not overlap. Only strides so irregular that a million steps of search cannot decide give true
/// without proof.
[[nodiscard]] bool may_overlap(const StridedMemory& one, const StridedMemory& other);
/// Whether two indices name one element. It is as exact as `may_overlap`.
[[nodiscard]] bool may_overlap_itself(const StridedMemory& memory);
/// Whether the two list the same elements in the same order.
[[nodiscard]] bool is_same_view(const StridedMemory& one, const StridedMemory& other);

/// Throws if an output's elements overlap each other.
void check_output(std::string_view name, const StridedMemory& output);

/// Whether an operator gives the right result when an output is the very same view as an input.
enum class InPlace { refused, allowed };

/// Throws if an output overlaps another argument, whether that is read or written.
void check_output(std::string_view name, const StridedMemory& output, std::string_view other_name,
                  const StridedMemory& other, InPlace in_place = InPlace::refused);

}  // namespace wavesmith
