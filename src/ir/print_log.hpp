// The memory that a device's kernels printf into, in 64-bit words: a cursor, and then two halves of
// `print_log_words` each. Kernels append to one half while the host empties the other.
//
// The cursor's top bit names the half, and the rest counts the words that have been asked for. A half's first
// word is the tag of a record that did not fit, or 0. Records follow: a tag, and a word for each value.
#pragma once

#include "ir/function.hpp"

namespace wavesmith::ir {

inline constexpr int print_half_bit = 63;
inline constexpr std::uint64_t print_count_mask = (1ULL << print_half_bit) - 1;

// Tells a format from those of all other kernels, and is never 0. It is FNV-1a.
inline std::uint64_t print_tag(const std::string& kernel, const PrintFormat& format) {
  std::uint64_t hash = 0xCBF29CE484222325;
  const auto add = [&](std::uint64_t part) { hash = (hash ^ part) * 0x100000001B3; };
  const auto add_text = [&](const std::string& text) {
    add(text.size());
    for (const unsigned char letter : text) add(letter);
  };
  add_text(kernel);
  for (const std::string& piece : format.pieces) add_text(piece);
  for (const Scalar type : format.types) add(static_cast<std::uint64_t>(type));
  return hash == 0 ? 1 : hash;
}

}  // namespace wavesmith::ir
