#include "io/csv.hpp"

#include <algorithm>
#include <utility>

namespace wavesmith::cli {
namespace {

std::string trimmed(std::string_view text) {
  // Text pasted from a web page brings no-break spaces.
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    for (const std::string_view space : {" ", "\t", "\r", "\n", "\u00A0"}) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return std::string(text);
}

}  // namespace

std::vector<CsvRow> split_csv(std::string_view text, char delimiter) {
  std::vector<CsvRow> rows;
  int line = 1;
  CsvRow row = {.line = line};
  std::string cell;
  bool in_quotes = false;
  bool had_quote = false;
  const auto end_cell = [&] {
    row.cells.push_back(trimmed(cell));
    cell.clear();
    had_quote = false;
  };
  const auto end_row = [&] {
    end_cell();
    row.quote_left_open = in_quotes;
    if (in_quotes || !std::ranges::all_of(row.cells, &std::string::empty)) rows.push_back(row);
    row = {.line = line};
  };

  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    const char next = i + 1 < text.size() ? text[i + 1] : '\0';
    if (letter == '\r' && next == '\n') continue;
    const bool ends_line = letter == '\r' || letter == '\n';
    if (ends_line) ++line;

    if (letter == '"' && in_quotes) {
      in_quotes = next == '"';
      if (in_quotes) cell += text[++i];
    } else if (letter == '"' && !std::exchange(had_quote, true) && trimmed(cell).empty()) {
      in_quotes = true;
    } else if (letter == delimiter && !in_quotes) {
      end_cell();
    } else if (ends_line && !in_quotes) {
      end_row();
    } else {
      cell += letter;
    }
  }
  end_row();
  return rows;
}

}  // namespace wavesmith::cli
