#pragma once

#include <map>
#include <string>
#include <vector>

#include "shape.hpp"

namespace wavesmith::cli {

struct SizeColumns {
  std::vector<std::string> required;
  std::vector<std::string> optional = {};
  std::vector<std::string> flags = {};               // These are optional too, and may be 0.
  std::map<std::string, std::string> synonyms = {};  // Other headings, each with the column that it means.
};

struct SizeRow {
  int line = 0;
  std::string group;
  std::map<std::string, std::int64_t> sizes;  // Without the cells that are empty.
};

// The rows of a CSV file with these columns and perhaps group. Unless `groups` is empty, only theirs.
std::vector<SizeRow> read_sizes(const std::string& path, const std::vector<std::string>& groups,
                                const SizeColumns& wanted);

}  // namespace wavesmith::cli
