#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include "wavesmith/support/output_file.hpp"

namespace wavesmith {
namespace {

// The bytes of the first character, or 0 if it is a control character or not UTF-8.
std::size_t printable_length(std::string_view text) {
  const auto byte = [&](std::size_t index) { return static_cast<unsigned char>(text[index]); };
  if (byte(0) < 0x80)
    return (byte(0) >= ' ' && byte(0) != 0x7F) || text[0] == '\n' || text[0] == '\t' ? 1 : 0;
  const std::size_t length = std::countl_one(byte(0));
  if (length < 2 || length > std::min<std::size_t>(4, text.size())) return 0;
  std::uint32_t code = byte(0) & (0x7F >> length);
  for (std::size_t index = 1; index < length; ++index) {
    if (std::countl_one(byte(index)) != 1) return 0;
    code = code << 6 | (byte(index) & 0x3F);
  }
  return code >= 0xA0 ? length : 0;  // Terminals obey U+0080 to U+009F too.
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    if (length == 0) shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    shown += text.substr(0, length);
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return shown;
}

}  // namespace wavesmith
