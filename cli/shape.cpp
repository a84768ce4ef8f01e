#include "shape.hpp"

#include <algorithm>
#include <charconv>

#include <fmt/format.h>
#include <unistd.h>

#include "messages.hpp"

namespace wavesmith::cli {

std::optional<std::int64_t> parse_count(std::string_view text) {
  std::int64_t count = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  if (error != std::errc() || end != text.end() || text.starts_with('-')) return std::nullopt;
  return count;
}

std::vector<std::int64_t> parse_extents(std::string_view text) {
  std::vector<std::int64_t> extents;
  while (true) {
    const std::size_t cross = text.find_first_of("xX");
    const auto extent = parse_count(text.substr(0, cross));
    if (!extent) return {};
    extents.push_back(*extent);
    if (cross == std::string_view::npos) return extents;
    text.remove_prefix(cross + 1);
  }
}

std::int64_t element_count(std::span<const std::int64_t> extents) {
  constexpr std::int64_t most_elements = 1LL << 56;
  if (std::ranges::count(extents, 0) > 0) return 0;
  std::int64_t count = 1;
  for (const std::int64_t extent : extents) {
    if (extent > most_elements / count)
      refuse("an array of shape {} is too large for memory.", tuple_text(extents));
    count *= extent;
  }
  return count;
}

std::string tuple_text(std::span<const std::int64_t> numbers) {
  return fmt::format("({}{})", fmt::join(numbers, ", "), numbers.size() == 1 ? "," : "");
}

void require_host_memory(double bytes, std::string_view what) {
  const auto capacity = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (bytes <= capacity) return;
  refuse("{} is too large for memory: it needs {:.4g} GB, and this computer has {:.4g} GB.", what,
         bytes / 1e9, capacity / 1e9);
}

}  // namespace wavesmith::cli
