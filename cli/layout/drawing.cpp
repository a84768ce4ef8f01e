#include "layout/drawing.hpp"

#include <algorithm>
#include <array>
#include <map>

#include <fmt/core.h>

namespace wavesmith::cli {
namespace {

// Of the longest number in a panel, counting those of its rows and columns.
int digits_in(const Panel& panel) {
  int largest = static_cast<int>(std::max(panel.rows.size(), panel.rows.front().size())) - 1;
  for (const std::vector<int>& row : panel.rows) largest = std::max(largest, std::ranges::max(row));
  return static_cast<int>(std::to_string(largest).size());
}

std::string title_of(const Panel& panel) { return panel.name + ": " + panel.caption; }

// A ramp over the numbers that occur, so that even a few are easy to tell apart.
std::map<int, std::string> colours_of(const Panel& panel) {
  std::map<int, std::string> colours;
  for (const std::vector<int>& row : panel.rows) {
    for (const int number : row) colours[number];
  }
  constexpr auto wheel = std::to_array<std::array<int, 3>>(
      {{255, 170, 170}, {250, 235, 150}, {160, 230, 165}, {150, 225, 240}, {175, 180, 255}, {240, 175, 240}});
  constexpr int shades = 100;  // Between neighbours on the wheel.
  const int last = static_cast<int>(colours.size()) - 1;
  int rank = 0;
  for (auto& [number, colour] : colours) {
    const int position = rank++ * (shades * (static_cast<int>(wheel.size()) - 1) - 1) / std::max(last, 1);
    const auto &from = wheel.at(position / shades), &to = wheel.at(position / shades + 1);
    const auto mixed = [&](int i) { return from[i] + (to[i] - from[i]) * (position % shades) / shades; };
    colour = fmt::format("#{:02x}{:02x}{:02x}", mixed(0), mixed(1), mixed(2));
  }
  return colours;
}

// Lays things out from top to bottom. All its text is our own, and holds nothing that XML would need escaped.
class SvgPage {
 public:
  void add_line(const std::string& text) {
    body_ += fmt::format(R"(<text x="{}" y="{}">{}</text>)", margin, bottom_ + baseline, text) + '\n';
    width_ = std::max(width_, static_cast<int>(text.size()) * letter_width);
    bottom_ += line_height;
  }

  void add_panel(const Panel& panel) {
    bottom_ += line_height;
    add_line(title_of(panel));
    const int cell_width = (digits_in(panel) + 1) * letter_width;
    const int columns = static_cast<int>(panel.rows.front().size());
    const auto left = [&](int column) { return margin + (column + 1) * cell_width; };
    const auto add_number = [&](int column, int number, std::string_view style = "") {
      body_ += fmt::format(R"(<text x="{}" y="{}"{}>{}</text>)", left(column) + cell_width / 2,
                           bottom_ + baseline, style, number);
    };
    constexpr std::string_view grey = R"( fill="#707070")";
    const std::map<int, std::string> colours = colours_of(panel);

    body_ += fmt::format(R"(<g id="{}" text-anchor="middle">)", panel.name);
    for (int column = 0; column < columns; ++column) add_number(column, column, grey);
    for (int row = 0; row < std::ssize(panel.rows); ++row) {
      bottom_ += line_height;
      body_ += '\n';
      add_number(-1, row, grey);
      for (int column = 0; column < columns; ++column) {
        const int number = panel.rows[row][column];
        body_ += fmt::format(R"(<rect x="{}" y="{}" width="{}" height="{}" fill="{}"/>)", left(column),
                             bottom_, cell_width - 1, line_height - 1, colours.at(number));
        add_number(column, number);
      }
    }
    body_ += "</g>\n";
    bottom_ += line_height;
    width_ = std::max(width_, (columns + 1) * cell_width);
  }

  [[nodiscard]] std::string finish() const {
    return fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" font-family="monospace" font-size="12">
<rect width="{0}" height="{1}" fill="white"/>
{2}</svg>
)",
        width_ + 2 * margin, bottom_ + margin, body_);
  }

 private:
  static constexpr int margin = 12;
  static constexpr int letter_width = 8;
  static constexpr int line_height = 18;
  static constexpr int baseline = 13;

  std::string body_;
  int width_ = 0;
  int bottom_ = margin;
};

}  // namespace

std::string draw_text(const Drawing& drawing) {
  std::string text;
  for (const std::string& line : drawing.heading) text += line + '\n';
  for (const Panel& panel : drawing.panels) {
    const int digits = digits_in(panel);
    text += fmt::format("\n{}\n{:{}} |", title_of(panel), "", digits);
    const std::size_t columns = panel.rows.front().size();
    for (std::size_t column = 0; column < columns; ++column) text += fmt::format(" {:{}}", column, digits);
    text += fmt::format("\n{:-<{}}-+{:-<{}}\n", "", digits, "", columns * (digits + 1));
    for (std::size_t row = 0; row < panel.rows.size(); ++row) {
      text += fmt::format("{:{}} |", row, digits);
      for (const int number : panel.rows[row]) text += fmt::format(" {:{}}", number, digits);
      text += '\n';
    }
  }
  return text;
}

std::string draw_svg(const Drawing& drawing) {
  SvgPage page;
  for (const std::string& line : drawing.heading) page.add_line(line);
  for (const Panel& panel : drawing.panels) page.add_panel(panel);
  return page.finish();
}

}  // namespace wavesmith::cli
