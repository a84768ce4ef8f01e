#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace wavesmith::cli {

// Decimal digits and nothing else, below 2^63.
std::optional<std::int64_t> parse_count(std::string_view text);

// Counts with an `x` between them, as in "128x256". Empty if the text is anything else.
std::vector<std::int64_t> parse_extents(std::string_view text);

// Refuses an array of more elements than any memory holds, so the result is safe to multiply by a byte size.
std::int64_t element_count(std::span<const std::int64_t> extents);

// "(2, 3)", as NumPy prints a shape or an index.
std::string tuple_text(std::span<const std::int64_t> numbers);

// Refuses `what` if it takes more bytes than this computer has. Linux would grant them, and kill us later.
void require_host_memory(double bytes, std::string_view what);

}  // namespace wavesmith::cli
