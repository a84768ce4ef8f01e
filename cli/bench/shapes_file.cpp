#include "bench/shapes_file.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <set>

#include <fmt/format.h>

#include "io/csv.hpp"
#include "io/files.hpp"
#include "messages.hpp"

namespace wavesmith::cli {
namespace {

constexpr std::size_t most_bytes = 1 << 20;
constexpr std::size_t most_rows = 10'000;
constexpr std::size_t most_columns = 1000;
constexpr std::string_view group_column = "group";
constexpr std::string_view default_group = "all";

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

std::vector<std::string> names_in(const CsvRow& row, const SizeColumns& wanted) {
  std::vector<std::string> names;
  for (const std::string& cell : row.cells) {
    const std::string name = lower_case(cell);
    names.push_back(wanted.synonyms.contains(name) ? wanted.synonyms.at(name) : name);
  }
  return names;
}

bool is_header(const CsvRow& row, const SizeColumns& wanted) {
  const std::vector<std::string> names = names_in(row, wanted);
  return std::ranges::all_of(wanted.required,
                             [&](std::string_view name) { return std::ranges::count(names, name) > 0; });
}

// Spreadsheets and pandas write 4096.0 for 4096. Three zeros are not taken: in much of the world, 4.000 is
// 4000.
std::optional<std::int64_t> parse_size(std::string_view text) {
  const std::size_t point = text.find_first_of(".,");
  if (point == std::string_view::npos) return parse_count(text);
  const std::string_view fraction = text.substr(point + 1);
  if (fraction.size() == 3 || fraction.find_first_not_of('0') != std::string_view::npos) return std::nullopt;
  return parse_count(text.substr(0, point));
}

// In the languages whose spreadsheets write "Total" otherwise, too.
bool is_summary_word(std::string_view word) {
  constexpr auto words = std::to_array<std::string_view>(
      {"total",   "totals", "subtotal", "sub-total",      "sum",      "average", "avg",    "mean",
       "geomean", "summe",  "gesamt",   "gesamtergebnis", "ergebnis", "totale",  "totaal", "somme",
       "suma",    "Итого",  "Итог",     "合计",           "总计",     "合計",    "総計",   "합계"});
  return std::ranges::count(words, word) > 0;
}

// "Total", "Grand total:", or Excel's "decode Total".
bool names_a_summary(const std::string& cell) {
  const std::string text = lower_case(cell.substr(0, cell.find_last_not_of(":. ") + 1));
  return is_summary_word(text) || text.ends_with(" total");
}

// Also "Total (3 shapes)" and "Sum of all", though "sum reduction" may well be a shape.
bool mentions_a_summary(const std::string& cell) {
  return names_a_summary(cell) || is_summary_word(lower_case(cell.substr(0, cell.find_first_of(" :("))));
}

std::string read_text(const std::string& path) {
  std::string text = InputFile(path).read(most_bytes + 1);
  if (text.size() > most_bytes) refuse("\"{}\" is longer than the limit of {} bytes.", path, most_bytes);
  if (text.find('\0') != std::string::npos)
    refuse("\"{}\" is not UTF-8 text; it may be UTF-16, or a workbook.\n  Save it as \"CSV UTF-8\".", path);
  constexpr std::string_view byte_order_mark = "\uFEFF";
  return text.starts_with(byte_order_mark) ? text.substr(byte_order_mark.size()) : text;
}

// The header and the rows below it. The delimiter is the one that makes a header of some row.
std::vector<CsvRow> read_table(const std::string& path, const SizeColumns& wanted) {
  const std::string text = read_text(path);
  for (const char delimiter : {',', ';', '\t'}) {
    const std::vector<CsvRow> rows = split_csv(text, delimiter);
    const auto header = std::ranges::find_if(rows, [&](const CsvRow& row) { return is_header(row, wanted); });
    if (header == rows.end()) continue;
    for (auto title = rows.begin(); title != header; ++title) {
      if (std::ranges::count_if(title->cells,
                                [](const std::string& cell) { return parse_size(cell).has_value(); }) >= 3)
        refuse("{}:{}: this looks like a shape, but the header is below it, on line {}.", path, title->line,
               header->line);
    }
    return {header, rows.end()};
  }
  refuse(
      "\"{}\" has no header that names the columns {}.\n  Start it with a line such as group,{}; "
      "semicolons or tabs will do too.",
      path, fmt::join(wanted.required, ", "), fmt::join(wanted.required, ","));
}

class Columns {
 public:
  Columns(const CsvRow& header, std::string_view path, const SizeColumns& wanted)
      : path_(path), names_(names_in(header, wanted)), wanted_(wanted), size_columns_(wanted.required) {
    for (const auto* more : {&wanted.optional, &wanted.flags})
      size_columns_.insert(size_columns_.end(), more->begin(), more->end());
    for (const std::string& name : names_) {
      if (name != group_column && std::ranges::count(size_columns_, name) == 0) {
        if (!name.empty()) note("{}:{}: ignoring the column \"{}\".", path, header.line, name);
      } else if (std::ranges::count(names_, name) > 1) {
        refuse("{}:{}: more than one column is named \"{}\".", path, header.line, name);
      }
    }
  }

  // Whether it is the total that a spreadsheet puts below some or all of the shapes above it.
  [[nodiscard]] bool is_total(const CsvRow& row, std::span<const SizeRow> above) const {
    const auto label = std::ranges::find_if(row.cells, mentions_a_summary);
    if (label == row.cells.end()) return false;
    // A word in a column of remarks, such as a reduction's "sum", does not name the row.
    const bool is_named = names_a_summary(*label) &&
                          (lower_case(*label).find("total") != std::string::npos || is_name_of(row, *label));
    std::map<std::string, double> sums;
    const auto is_summed = [&](const std::string& name) {
      const std::string_view text = cell(row, name);
      return text.empty() || text == *label ||
             static_cast<double>(parse_size(text).value_or(-1)) == sums[name];
    };
    for (auto shape = above.rbegin(); shape != above.rend(); ++shape) {
      for (const std::string& name : wanted_.required)
        sums[name] += static_cast<double>(shape->sizes.at(name));
      // A shape often repeats the one above it.
      if ((!is_named && shape == above.rbegin()) || !std::ranges::all_of(wanted_.required, is_summed))
        continue;
      note("{}:{}: ignoring the row \"{}\".", path_, row.line, *label);
      return true;
    }
    if (!is_named) return false;
    refuse(
        "{}:{}: the row \"{}\" may be a shape, or a summary of other rows.\n  Delete it, or give it another "
        "name.",
        path_, row.line, *label);
  }

  [[nodiscard]] SizeRow read(const CsvRow& row) const {
    for (std::size_t i = names_.size(); i < row.cells.size(); ++i) {
      if (row.cells[i].empty()) continue;
      refuse("{}:{}: the row has {} cells, and the header {}.\n  Write sizes without thousands separators.",
             path_, row.line, row.cells.size(), names_.size());
    }
    const std::string_view group = cell(row, group_column);
    SizeRow result{row.line, std::string(group.empty() ? default_group : group)};
    for (const std::string& name : size_columns_) {
      if (!cell(row, name).empty() || std::ranges::count(wanted_.required, name) > 0)
        result.sizes[name] = size(row, name);
    }
    return result;
  }

 private:
  [[nodiscard]] std::string_view cell(const CsvRow& row, std::string_view name) const {
    const std::size_t index = std::ranges::find(names_, name) - names_.begin();
    return index < std::min(names_.size(), row.cells.size()) ? row.cells[index] : std::string_view();
  }

  [[nodiscard]] bool is_name_of(const CsvRow& row, const std::string& text) const {
    const auto holds_it = [&](std::string_view name) { return cell(row, name) == text; };
    return row.cells.front() == text || holds_it(group_column) ||
           std::ranges::any_of(size_columns_, holds_it);
  }

  [[nodiscard]] std::int64_t size(const CsvRow& row, std::string_view name) const {
    const std::string_view text = cell(row, name);
    if (text.empty()) refuse("{}:{}: the row has no value for {}.", path_, row.line, name);
    const auto value = parse_size(text);
    if (std::ranges::count(wanted_.flags, name) > 0) {
      if (!value || *value > 1)
        refuse("{}:{}: {} is \"{}\", and must be 0 or 1.", path_, row.line, name, text);
    } else if (!value || *value == 0) {
      refuse("{}:{}: {} is \"{}\", and must be a whole number from 1 up.\n  Write plain digits, as in 4096.",
             path_, row.line, name, text);
    }
    return *value;
  }

  std::string_view path_;
  std::vector<std::string> names_;
  const SizeColumns& wanted_;
  std::vector<std::string> size_columns_;
};

}  // namespace

std::vector<SizeRow> read_sizes(const std::string& path, const std::vector<std::string>& groups,
                                const SizeColumns& wanted) {
  const std::vector<CsvRow> table = read_table(path, wanted);
  if (table.back().quote_left_open)
    refuse("{}:{}: a quote is opened and never closed.", path, table.back().line);
  if (table.size() == 1) refuse("{}:{}: there are no shapes below the header.", path, table.front().line);
  if (table.size() - 1 > most_rows) refuse("\"{}\" has more than the limit of {} shapes.", path, most_rows);
  if (table.front().cells.size() > most_columns)
    refuse("\"{}\" has more than the limit of {} columns.", path, most_columns);

  const Columns columns(table.front(), path, wanted);
  std::vector<SizeRow> rows;
  std::set<std::string> present;
  for (const CsvRow& cells : std::span(table).subspan(1)) {
    if (!columns.is_total(cells, rows)) present.insert(rows.emplace_back(columns.read(cells)).group);
  }
  for (const std::string& group : groups) {
    if (!present.contains(group))
      refuse("\"{}\" has no group \"{}\".\n  Its groups are {}.", path, group, fmt::join(present, ", "));
  }
  std::erase_if(rows, [&](const SizeRow& row) {
    return !groups.empty() && std::ranges::count(groups, row.group) == 0;
  });
  return rows;
}

}  // namespace wavesmith::cli
