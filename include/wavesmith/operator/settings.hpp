// Structs as text. Cache keys, tuning keys, configurations and reports all take this one form.
#pragma once

#include <algorithm>
#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "wavesmith/ir/kernel.hpp"

namespace WAVESMITH_API wavesmith {

/// A struct that lists its members:
///
///     void fields(auto visit) { visit("tile_m", tile_m); visit("swapped", swapped); }
///
/// A member may be a number, a bool, a string, a `Scalar`, a `TensorFormat`, an enumeration `E` that has a
/// function `choices_of(E)` with its names in order, or a `std::optional` of one of those.
template <typename T>
concept Reflected = requires(T value) { value.fields([](std::string_view, auto&) {}); };

/// Named values in order, as in "schedule=persistent tile_m=128". Neither a name nor a value has a space.
class Settings {
 public:
  using Entry = std::pair<std::string, std::string>;

  /// Reads what `to_string` writes. Of two entries with one name, the later counts.
  static Settings parse(std::string_view text);
  [[nodiscard]] std::string to_string() const;

  /// Every member, except for optional ones that are unset.
  template <Reflected T>
  static Settings of(T value) {
    Settings settings;
    value.fields([&](std::string_view name, const auto& member) { settings.set(name, member); });
    return settings;
  }
  /// The members that are neither 0 nor unset. In a set of options, those are the choices that were made.
  template <Reflected T>
  static Settings chosen_in(T value) {
    Settings settings;
    value.fields([&]<typename Member>(std::string_view name, const Member& member) {
      if (member != Member{}) settings.set(name, member);
    });
    return settings;
  }
  /// Returns `value` with the members that are named here replaced. A name that it does not have is an Error.
  template <Reflected T>
  [[nodiscard]] T as(T value = {}) const {
    std::vector<std::string_view> names;
    value.fields([&](std::string_view name, auto& member) {
      names.push_back(name);
      if (const std::string* text = find(name)) read(name, *text, member);
    });
    require_names(names);
    return value;
  }

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  [[nodiscard]] bool empty() const { return entries_.empty(); }
  /// Null if there is no such entry.
  [[nodiscard]] const std::string* find(std::string_view name) const;
  /// An entry that is missing, or is not a `T`, is an Error.
  template <typename T>
  [[nodiscard]] T get(std::string_view name) const {
    T value{};
    read(name, at(name), value);
    return value;
  }

  /// Adds an entry, or replaces the one of that name.
  template <typename T>
  void set(std::string_view name, const T& value) {
    if constexpr (requires { value.has_value(); }) {
      if (value) set(name, *value);
    } else {
      set_text(name, text_of(value));
    }
  }
  /// These settings, with those of `others` added or overriding them.
  [[nodiscard]] Settings with(const Settings& others) const;
  /// Throws if an entry has any other name.
  void require_names(const std::vector<std::string_view>& names) const;

  bool operator==(const Settings&) const = default;

 private:
  template <typename T>
  static std::string text_of(const T& value) {
    if constexpr (std::same_as<T, Scalar>) {
      return std::string(name_of(value));
    } else if constexpr (std::is_enum_v<T>) {
      const std::vector<std::string_view> choices = choices_of(value);
      const auto index = static_cast<std::size_t>(value);
      return index < choices.size() ? std::string(choices[index]) : std::to_string(index);
    } else if constexpr (std::integral<T>) {
      return std::to_string(value);
    } else if constexpr (std::floating_point<T> || std::same_as<T, TensorFormat>) {
      return written(value);
    } else {
      return std::string(value);
    }
  }

  template <typename T>
  static void read(std::string_view name, const std::string& text, T& value) {
    if constexpr (requires { value.has_value(); }) {
      read(name, text, value.emplace());
    } else if constexpr (std::same_as<T, Scalar>) {
      value = scalar_named(text);
    } else if constexpr (std::is_enum_v<T>) {
      value = static_cast<T>(read_choice(name, text, choices_of(value)));
    } else if constexpr (std::same_as<T, bool>) {
      value = read_choice(name, text, {"0", "1", "false", "true"}) % 2 == 1;
    } else if constexpr (std::integral<T>) {
      value = static_cast<T>(read_integer(name, text, scalar_of<T>()));
    } else if constexpr (std::floating_point<T>) {
      value = static_cast<T>(read_real(name, text));
    } else {
      value = text;
    }
  }

  static std::string written(double value);
  static std::string written(const TensorFormat& format);
  static int read_choice(std::string_view name, std::string_view text,
                         const std::vector<std::string_view>& choices);
  static std::int64_t read_integer(std::string_view name, std::string_view text, Scalar type);
  static double read_real(std::string_view name, std::string_view text);
  [[nodiscard]] const std::string& at(std::string_view name) const;
  void set_text(std::string_view name, std::string text);

  std::vector<Entry> entries_;
};

}  // namespace wavesmith
