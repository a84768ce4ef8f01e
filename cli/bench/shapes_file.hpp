#pragma once

#include <string>
#include <vector>

#include "shape.hpp"

namespace wavesmith::cli {

struct ShapeRow {
  int line = 0;
  std::string group;
  Shape shape;
};

// The rows of a CSV file with the columns m, n, k and perhaps group. Unless `groups` is empty, only theirs.
std::vector<ShapeRow> read_shapes(const std::string& path, const std::vector<std::string>& groups);

}  // namespace wavesmith::cli
