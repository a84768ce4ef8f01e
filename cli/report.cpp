#include "report.hpp"

#include <algorithm>

#include "messages.hpp"

namespace wavesmith::cli {
namespace {

std::string cell_text(const Json& cell) {
  if (cell.is_null()) return "-";
  if (cell.is_string()) return cell.get<std::string>();
  if (!cell.is_number_float()) return cell.dump();
  const auto number = cell.get<double>();
  return number < 100 ? fmt::format("{:#.4g}", number) : fmt::format("{:.1f}", number);
}

}  // namespace

void Report::add(const Json& facts, std::string_view lines) {
  json.update(facts);
  text += lines;
}

void Report::append(const std::string& key, const Report& entry) {
  json[key].push_back(entry.json);
  text += entry.text;
  failed = failed || entry.failed;
}

std::string Report::printed(bool as_json) const {
  // A path may be any bytes, and JSON must be UTF-8. In ASCII, nothing in it can steer a terminal.
  return as_json ? json.dump(2, ' ', true, Json::error_handler_t::replace) + '\n' : printable(text);
}

std::string table_text(const Table& table, std::string_view alignments) {
  std::vector<std::size_t> widths(alignments.size());
  for (const auto& row : table) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], cell_text(row[i]).size());
  }
  std::string text;
  for (const auto& row : table) {
    for (std::size_t i = 0; i < row.size(); ++i)
      text += fmt::format(fmt::runtime(alignments[i] == '<' ? "{:<{}}  " : "{:>{}}  "), cell_text(row[i]),
                          widths[i]);
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

}  // namespace wavesmith::cli
