#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace wavesmith::cli {

struct CsvRow {
  int line = 0;                    // Where it starts, counted from 1.
  std::vector<std::string> cells;  // Without their quotes, and the space around them.
  bool quote_left_open = false;
};

// RFC 4180 with any delimiter and any line ending. Rows that hold nothing are left out.
std::vector<CsvRow> split_csv(std::string_view text, char delimiter);

}  // namespace wavesmith::cli
