// A layout as grids of numbers, and their pictures.
#pragma once

#include <string>
#include <vector>

#include "report.hpp"

namespace wavesmith::cli {

// One number for each element, such as its lane or its bank.
struct Panel {
  std::string name;
  std::string caption;
  std::vector<std::vector<int>> rows;
};

struct Drawing {
  std::vector<std::string> heading;
  std::vector<Panel> panels;
  Json cost;  // Of reading an operand, counted as the checker's profile does. Null for other drawings.
};

std::string draw_text(const Drawing& drawing);
std::string draw_svg(const Drawing& drawing);

}  // namespace wavesmith::cli
