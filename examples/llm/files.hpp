#pragma once

#include <filesystem>
#include <fstream>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

namespace llm {

using Json = nlohmann::json;
using Path = std::filesystem::path;

template <typename... Values>
[[noreturn]] void fail(fmt::format_string<Values...> format, Values&&... values) {
  throw std::runtime_error(fmt::format(format, std::forward<Values>(values)...));
}

inline Json read_json(const Path& path) {
  Json json = Json::parse(std::ifstream(path), nullptr, false);
  if (!json.is_object()) fail("{} is {}.", path.string(), exists(path) ? "not a JSON object" : "missing");
  return json;
}

}  // namespace llm
