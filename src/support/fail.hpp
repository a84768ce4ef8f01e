#pragma once

#include <fmt/core.h>

#include "wavesmith/support/error.hpp"

namespace wavesmith {

// Throws an Error. By convention a message is a sentence, and a remedy follows on a line of its own,
// indented by two spaces.
template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::vformat(format, fmt::make_format_args(args...)));
}

template <typename... Args>
[[noreturn]] void fail(SourceLocation where, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(where, fmt::vformat(format, fmt::make_format_args(args...)));
}

// "a, b, c", for messages that list the choices.
template <typename Range, typename Describe>
std::string joined(const Range& items, Describe describe, std::string_view separator = ", ") {
  std::string text;
  std::string_view gap;
  for (const auto& item : items) {
    text += gap;
    text += describe(item);
    gap = separator;
  }
  return text;
}

template <typename Range>
std::string joined(const Range& items) {
  return joined(items, [](const auto& item) { return fmt::format("{}", item); });
}

// "row 3", or "rows 3-5".
inline std::string counted(std::string_view noun, std::int64_t first, std::int64_t last) {
  return first == last ? fmt::format("{} {}", noun, first) : fmt::format("{}s {}-{}", noun, first, last);
}

}  // namespace wavesmith
