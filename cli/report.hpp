#pragma once

#include <optional>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

namespace wavesmith::cli {

using Json = nlohmann::ordered_json;

// What a command answers. It adds each fact once, with its JSON and its text, and `main` prints one of them.
struct Report {
  void add(const Json& facts, std::string_view lines = "");
  // Adds another report as an entry of the list `key`.
  void append(const std::string& key, const Report& entry);
  // What goes to stdout.
  [[nodiscard]] std::string printed(bool as_json) const;

  Json json = Json::object();
  std::string text;
  bool failed = false;  // A check or a verification failed, so the exit status is 1.
};

// Rows of JSON numbers, strings and nulls.
using Table = std::vector<std::vector<Json>>;

// `alignments` has a `<` or a `>` for each column.
std::string table_text(const Table& table, std::string_view alignments);

template <typename T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace wavesmith::cli
