#pragma once

#include <charconv>
#include <optional>
#include <string_view>

namespace wavesmith::codegen {

// The count that follows the last `label` in an assembler's text.
inline std::optional<int> number_after(std::string_view text, std::string_view label) {
  const std::size_t at = text.rfind(label);
  if (at == std::string_view::npos) return std::nullopt;
  text.remove_prefix(std::min(text.find_first_not_of(" \t", at + label.size()), text.size()));
  int number = 0;
  const bool is_count = std::from_chars(text.begin(), text.end(), number).ec == std::errc() && number >= 0;
  return is_count ? std::optional(number) : std::nullopt;
}

}  // namespace wavesmith::codegen
