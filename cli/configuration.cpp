#include "configuration.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>

#include "messages.hpp"
#include "shape.hpp"

namespace wavesmith::cli {
namespace {

void apply_text(GemmOptions& options, std::string_view text) {
  options = GemmOptions::parse(fmt::format("{} {}", options.to_string(), text));
}

void apply_word(GemmOptions& options, std::string_view name, std::string_view word) {
  if (word.find('=') != std::string_view::npos) refuse("--{} takes one word, not \"{}\".", name, word);
  apply_text(options, fmt::format("{}={}", name, word));
}

int option_int(std::string_view option, std::string_view text) {
  return static_cast<int>(option_count(option, text));
}

void apply_tile(GemmOptions& options, std::string_view text) {
  const std::vector<std::int64_t> sizes = parse_extents(text);
  if (sizes.size() != 2 || std::ranges::max(sizes) > std::numeric_limits<int>::max())
    refuse("--tile takes MxN, as in 128x256, not \"{}\".", text);
  options.tile_m = static_cast<int>(sizes[0]);
  options.tile_n = static_cast<int>(sizes[1]);
}

constexpr auto all_settings = std::to_array<Setting>({
    {"--schedule", "NAME", "auto (default), tiles, persistent or stream-k",
     [](GemmOptions& options, std::string_view text) { apply_word(options, "schedule", text); }},
    {"--reduction", "NAME", "How Stream-K sums partial tiles: ordered (default, repeatable) or atomic",
     [](GemmOptions& options, std::string_view text) { apply_word(options, "reduction", text); }},
    {"--blocks", "N", "The grid of a persistent or Stream-K launch",
     [](GemmOptions& options, std::string_view text) { options.blocks = option_int("--blocks", text); }},
    {"--splits", "N", "Cut every tile's K into this many equal parts; implies stream-k",
     [](GemmOptions& options, std::string_view text) { options.splits = option_int("--splits", text); }},
    {"--tile", "MxN", "The part of C that a block computes at a time", apply_tile},
    {"--stages", "N", "K steps held in shared memory",
     [](GemmOptions& options, std::string_view text) { options.stages = option_int("--stages", text); }},
    {"--config", "TEXT", "Any options, as reports print them: \"tile_m=144 swapped=1 cluster_n=2\"",
     apply_text},
});

}  // namespace

std::span<const Setting> settings() { return all_settings; }

std::vector<GemmOptions> combinations(const std::vector<GemmOptions>& bases, const Setting& setting,
                                      const std::vector<std::string>& values) {
  constexpr std::size_t most_combinations = 256;
  if (bases.size() * values.size() > most_combinations)
    refuse("the lists up to {} make more than {} combinations.", setting.option, most_combinations);
  std::vector<GemmOptions> combined;
  for (const GemmOptions& base : bases) {
    for (const std::string& value : values) setting.apply(combined.emplace_back(base), value);
  }
  return combined;
}

std::int64_t option_count(std::string_view option, std::string_view text, std::int64_t most) {
  const auto count = parse_count(text);
  if (!count || *count > most)
    refuse("{} takes a whole number from 0 to {}, not \"{}\".", option, most, text);
  return *count;
}

std::string word_of(const GemmOptions& one_member, std::string_view unset) {
  const std::string text = one_member.to_string();
  return text.empty() ? std::string(unset) : text.substr(text.find('=') + 1);
}

}  // namespace wavesmith::cli
