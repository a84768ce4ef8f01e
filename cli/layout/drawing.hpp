// A layout as grids of numbers, and their pictures.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace wavesmith::cli {

// One number for each element, such as its lane or its bank.
struct Panel {
  std::string name;
  std::string caption;
  std::vector<std::vector<int>> rows;
};

// What reading one operand costs, counted as the checker's profile does.
struct ReadCost {
  std::string instruction;
  int bytes = 0;  // For each lane.
  int reads = 0;
  int phases = 0;
  int bank_conflicts = 0;
  bool phases_assumed = false;
};

struct Drawing {
  std::vector<std::string> heading;
  std::vector<Panel> panels;
  std::optional<ReadCost> cost;
};

std::string draw_text(const Drawing& drawing);
std::string draw_svg(const Drawing& drawing);

}  // namespace wavesmith::cli
