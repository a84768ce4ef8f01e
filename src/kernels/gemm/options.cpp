// GemmOptions as text. Tuning files hold this form, so a name, once released, keeps its meaning.
#include <algorithm>
#include <charconv>
#include <sstream>

#include <fmt/format.h>

#include "wavesmith/kernels/gemm_options.hpp"

namespace wavesmith {
namespace {

template <typename Options, typename Visit>
void for_each_member(Options& options, Visit visit) {
  visit("schedule", options.schedule);
  visit("reduction", options.reduction);
  visit("blocks", options.blocks);
  visit("splits", options.splits);
  visit("fix_up", options.fix_up);
  visit("tile_m", options.tile_m);
  visit("tile_n", options.tile_n);
  visit("tile_k", options.tile_k);
  visit("stages", options.stages);
  visit("band", options.band);
  visit("cluster_m", options.cluster_m);
  visit("cluster_n", options.cluster_n);
  visit("swapped", options.swapped);
  visit("ping_pong", options.ping_pong);
  visit("evict_b_first", options.evict_b_first);
}

using Words = std::vector<std::string_view>;

// In the order of their enumerations.
Words words_for(GemmSchedule /*kind*/) { return {"auto", "tiles", "persistent", "stream-k"}; }
Words words_for(Reduction /*kind*/) { return {"ordered", "atomic"}; }
Words words_for(GemmFixUp /*kind*/) { return {"auto", "last-block", "cluster", "second-kernel"}; }

std::string write(int value) { return std::to_string(value); }
std::string write(std::optional<bool> value) { return *value ? "1" : "0"; }
template <typename Enum>
std::string write(Enum value) {
  const Words words = words_for(value);
  const auto index = static_cast<std::size_t>(value);
  return index < words.size() ? std::string(words[index]) : std::to_string(index);
}

std::ptrdiff_t choice(std::string_view name, std::string_view text, const Words& words) {
  const auto found = std::ranges::find(words, text);
  if (found == words.end())
    throw Error(fmt::format("`{}` takes one of {}, not \"{}\".", name, fmt::join(words, ", "), text));
  return found - words.begin();
}

void read(std::string_view name, std::string_view text, int& value) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < 0)
    throw Error(fmt::format("`{}` takes a whole number, not \"{}\".", name, text));
}
void read(std::string_view name, std::string_view text, std::optional<bool>& value) {
  value = choice(name, text, {"0", "1"}) == 1;
}
template <typename Enum>
void read(std::string_view name, std::string_view text, Enum& value) {
  value = static_cast<Enum>(choice(name, text, words_for(value)));
}

}  // namespace

std::string GemmOptions::to_string() const {
  std::vector<std::string> settings;
  for_each_member(*this, [&]<typename T>(std::string_view name, const T& value) {
    if (value != T{}) settings.push_back(fmt::format("{}={}", name, write(value)));
  });
  return fmt::format("{}", fmt::join(settings, " "));
}

GemmOptions GemmOptions::parse(std::string_view text) {
  GemmOptions options;
  Words names;
  for_each_member(options, [&](std::string_view name, auto&) { names.push_back(name); });
  std::istringstream settings{std::string(text)};
  for (std::string setting; settings >> setting;) {
    const std::size_t equals = setting.find('=');
    const std::string key = setting.substr(0, equals);
    if (equals == std::string::npos || std::ranges::count(names, key) == 0) {
      throw Error(fmt::format("\"{}\" is not a GEMM option.\n  Write NAME=VALUE, with one of {}.", setting,
                              fmt::join(names, ", ")));
    }
    for_each_member(options, [&](std::string_view name, auto& value) {
      if (name == key) read(name, setting.substr(equals + 1), value);
    });
  }
  return options;
}

}  // namespace wavesmith
