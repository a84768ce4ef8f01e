#include "wavesmith/operator/settings.hpp"

#include <charconv>
#include <sstream>

#include "support/fail.hpp"
#include "wavesmith/support/literal.hpp"

namespace wavesmith {
namespace {

template <typename Number>
std::optional<Number> whole_text_as(std::string_view text) {
  Number value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

}  // namespace

Settings Settings::parse(std::string_view text) {
  constexpr std::size_t max_length = 1 << 16;
  if (text.size() > max_length)
    fail("the settings have {} characters, and the limit is {}.", text.size(), max_length);
  Settings settings;
  std::istringstream words{std::string(text)};
  for (std::string word; words >> word;) {
    const std::size_t equals = word.find('=');
    if (equals == 0 || equals == std::string::npos)
      fail("\"{}\" is not a setting.\n  Write NAME=VALUE.", word);
    settings.set_text(std::string_view(word).substr(0, equals), word.substr(equals + 1));
  }
  return settings;
}

std::string Settings::to_string() const {
  return joined(entries_, [](const Entry& entry) { return entry.first + "=" + entry.second; }, " ");
}

const std::string* Settings::find(std::string_view name) const {
  const auto found = std::ranges::find(entries_, name, &Entry::first);
  return found != entries_.end() ? &found->second : nullptr;
}

const std::string& Settings::at(std::string_view name) const {
  if (const std::string* text = find(name)) return *text;
  fail("there is no setting `{}` in \"{}\".", name, to_string());
}

void Settings::set_text(std::string_view name, std::string text) {
  // With a space, two different settings could print alike, and so share a plan.
  constexpr std::string_view spaces = " \t\n\v\f\r";
  if (name.empty() || name.find_first_of(spaces) != std::string::npos ||
      name.find('=') != std::string::npos || text.find_first_of(spaces) != std::string::npos)
    fail("a setting cannot be \"{}\" with the value \"{}\".\n  Leave out spaces, and any = in its name.",
         name, text);
  const auto found = std::ranges::find(entries_, name, &Entry::first);
  if (found != entries_.end()) {
    found->second = std::move(text);
  } else {
    entries_.emplace_back(name, std::move(text));
  }
}

Settings Settings::with(const Settings& others) const {
  Settings merged = *this;
  for (const auto& [name, text] : others.entries_) merged.set_text(name, text);
  return merged;
}

void Settings::require_names(const std::vector<std::string_view>& names) const {
  for (const auto& [name, text] : entries_) {
    if (std::ranges::count(names, name) > 0) continue;
    if (names.empty()) fail("\"{}={}\" is not a setting, as there are none here.", name, text);
    fail("\"{}={}\" is not a setting.\n  Write NAME=VALUE, with one of {}.", name, text, joined(names));
  }
}

std::string Settings::written(double value) { return fmt::format("{}", value); }

std::string Settings::written(const TensorFormat& format) {
  return fmt::format(
      "{},rank{},{},align{},run{}{}", name_of(format.element), format.rank,
      format.contiguous_axis ? fmt::format("contiguous{}", *format.contiguous_axis) : "strided",
      format.alignment, format.extent_multiple,
      format.max_pitch ? fmt::format(",stride{}", *format.max_pitch) : "");
}

int Settings::read_choice(std::string_view name, std::string_view text,
                          const std::vector<std::string_view>& choices) {
  const auto found = std::ranges::find(choices, text);
  if (found == choices.end()) fail("`{}` takes one of {}, not \"{}\".", name, joined(choices), text);
  return static_cast<int>(found - choices.begin());
}

std::int64_t Settings::read_integer(std::string_view name, std::string_view text, Scalar type) {
  const std::optional<std::int64_t> value = whole_text_as<std::int64_t>(text);
  if (!value || !Literal(*value).bits_as(type))
    fail("`{}` takes a whole number that fits {}, not \"{}\".", name, name_of(type), text);
  return *value;
}

double Settings::read_real(std::string_view name, std::string_view text) {
  if (const std::optional<double> value = whole_text_as<double>(text)) return *value;
  fail("`{}` takes a number, not \"{}\".", name, text);
}

}  // namespace wavesmith
