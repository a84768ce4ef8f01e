// Works out the numbers that `layout` draws, from the same layouts and readers that kernels use.
#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "commands.hpp"
#include "layout/drawing.hpp"
#include "messages.hpp"
#include "wavesmith/target/banks.hpp"
#include "wavesmith/tile/mma.hpp"
#include "wavesmith/tile/operand_reader.hpp"

namespace wavesmith::cli {
namespace {

constexpr int bank_bytes = 4;

Panel panel_of(std::string name, std::string caption, Shape shape,
               const std::function<int(int row, int column)>& number_at = nullptr) {
  std::vector rows(shape.rows, std::vector<int>(shape.columns));
  for (int row = 0; number_at && row < shape.rows; ++row) {
    for (int column = 0; column < shape.columns; ++column) rows[row][column] = number_at(row, column);
  }
  return {std::move(name), std::move(caption), std::move(rows)};
}

// The library's errors start with their caller's line, which means nothing to somebody at a shell.
template <typename Call>
auto without_source_line(Call call) try {
  return call();
} catch (const Error& error) {
  const std::string_view message = error.what();
  refuse("{}", message.substr(message.find(": ") + 2));
}

struct Tile {
  explicit Tile(const LayoutRequest& request)
      : format{request.element, *request.shape, request.transposed, request.swizzle_bytes},
        layout(without_source_line([&] { return format.layout(); })) {}

  [[nodiscard]] int offset(int row, int column) const {
    return layout.place_of(row, column).slot * byte_size(format.element);
  }

  [[nodiscard]] Panel banks(Shape part, int count) const {
    return panel_of("bank", fmt::format("the bank of each element, of {}", count), part,
                    [&](int row, int column) { return offset(row, column) / bank_bytes % count; });
  }

  [[nodiscard]] std::string description() const {
    return fmt::format("a shared tile of {}x{} {}, {} contiguous, {}", format.shape.rows,
                       format.shape.columns, name_of(format.element), format.transposed ? "columns" : "rows",
                       format.swizzle_bytes ? fmt::format("swizzle {}", *format.swizzle_bytes)
                                            : "with the widest swizzle that fits");
  }

  SharedFormat format;
  Layout layout;
};

MatrixInstruction find_instruction(const Target& target, const LayoutRequest& request) {
  std::vector<std::string> known;
  for (const auto& instruction : target.matrix_instructions) {
    const auto [m, n, k, input, tf32] = instruction;
    if (input != request.element) continue;
    if (*request.instruction == std::vector<std::int64_t>{m, n, k}) return instruction;
    known.push_back(fmt::format("{}x{}x{}", m, n, k));
  }
  refuse("{} has no {} instruction for {}.\n  {}", target.name, fmt::join(*request.instruction, "x"),
         name_of(request.element),
         known.empty() ? "It has none for that --dtype." : fmt::format("It has {}.", fmt::join(known, ", ")));
}

std::string operand_description(const MatrixInstruction& instruction, std::string_view operand) {
  return fmt::format("{} of the {}x{}x{} {} instruction",
                     operand == "c" ? "the accumulator (MxN)" : (operand == "a" ? "A (MxK)" : "B (as NxK)"),
                     instruction.m, instruction.n, instruction.k, name_of(instruction.input));
}

MatrixSide side_named(std::string_view operand) { return operand == "a" ? MatrixSide::a : MatrixSide::b; }

Layout accumulator_layout(const Target& target, const MatrixInstruction& instruction) {
  const Builder b("layout", target, {.threads = target.wave_size});
  const Mma mma(b, instruction.input, {instruction.m, instruction.n, instruction.k},
                {.instruction = instruction});
  // With MFMA, `Mma` swaps the operands, so its accumulator is the transpose of the instruction's.
  return target.has(Feature::mfma) ? mma.layout().transposed() : mma.layout();
}

Drawing draw_tile(const Target& target, const Tile& tile) {
  constexpr int widest_read = 16;  // gfx950 spreads narrow accesses over only half of its banks.
  return {{fmt::format("{}: {}", target.name, tile.description())},
          {panel_of("offset", "the bytes from the tile's start to each element", tile.format.shape,
                    [&](int row, int column) { return tile.offset(row, column); }),
           tile.banks(tile.format.shape, bank_phases(target, SharedAccess::read, widest_read).banks)}};
}

Drawing draw_registers(const Target& target, const MatrixInstruction& instruction, std::string_view operand) {
  const Layout layout = operand == "c" ? accumulator_layout(target, instruction)
                                       : operand_layout(target, instruction, side_named(operand));
  return {{fmt::format("{}: {}", target.name, operand_description(instruction, operand))},
          {panel_of("lane", "the lane that holds each element", layout.shape(),
                    [&](int row, int column) { return layout.place_of(row, column).thread; }),
           panel_of("slot", "which of that lane's values it is", layout.shape(),
                    [&](int row, int column) { return layout.place_of(row, column).slot; })}};
}

Drawing draw_read(const Target& target, const MatrixInstruction& instruction, std::string_view operand,
                  const Tile& tile) {
  if (operand == "c")
    refuse("the accumulator is not read from a shared tile.\n  Leave out --shape, or pick a or b.");
  const Layout registers = operand_layout(target, instruction, side_named(operand));
  const Shape shape = registers.shape();
  if (shape.rows > tile.format.shape.rows || shape.columns > tile.format.shape.columns) {
    refuse("a tile of {}x{} cannot hold this operand, which is {}x{}.", tile.format.shape.rows,
           tile.format.shape.columns, shape.rows, shape.columns);
  }
  const OperandReader reader(target, instruction, side_named(operand), tile.format);
  const ReadInstruction kind = reader.instruction();
  const int size = byte_size(instruction.input);
  // For ldmatrix, a lane points at a row of 16 bytes, and there may be fewer rows than lanes.
  const bool as_matrices =
      kind == ReadInstruction::load_matrices || kind == ReadInstruction::load_matrices_transposed;
  const int length = as_matrices ? 16 / size : registers.slots() / reader.reads();
  const int lanes = shape.rows * shape.columns / (length * reader.reads());
  const BankPhases& chip = bank_phases(
      target, kind == ReadInstruction::read_transposed ? SharedAccess::read_transposed : SharedAccess::read,
      length * size);

  constexpr std::array kind_names = {"vector", "elements", "read_transposed", "load_matrices",
                                     "load_matrices_transposed"};
  const char* kind_name = kind_names.at(static_cast<int>(kind));
  int phases = 0;
  int conflicts = 0;
  Panel lane_panel = panel_of("lane", "the lane whose address covers each element", shape);
  Panel phase_panel =
      panel_of("phase", "the turn in which the banks serve it, counted over all reads", shape);
  for (int read = 0; read < reader.reads(); ++read) {
    for (const std::uint64_t phase : chip.phases) {
      std::vector<std::set<int>> words_in_bank(chip.banks);
      for (int lane = 0; lane < lanes; ++lane) {
        if (((phase >> lane) & 1) == 0) continue;
        auto [row, column] = reader.address(lane, 0, read);
        for (int i = 0; i < length; ++i, ++(tile.format.transposed ? row : column)) {
          lane_panel.rows.at(row).at(column) = lane;
          phase_panel.rows[row][column] = phases;
          const int word = tile.offset(row, column) / bank_bytes;
          words_in_bank[word % chip.banks].insert(word);
        }
      }
      const auto turns = std::ranges::max(words_in_bank, {}, &std::set<int>::size).size();
      if (turns == 0) continue;
      ++phases;
      conflicts += static_cast<int>(turns) - 1;
    }
  }
  return {{fmt::format("{}: {}", target.name, operand_description(instruction, operand)),
           "read from the corner of " + tile.description(),
           fmt::format("reads {} ({}, {} bytes a lane), phases {}{}, bank conflicts {}", reader.reads(),
                       kind_name, length * size, phases, chip.assumed ? " (assumed)" : "", conflicts)},
          {lane_panel, tile.banks(shape, chip.banks), phase_panel},
          {{"instruction", kind_name},
           {"bytes", length * size},
           {"reads", reader.reads()},
           {"phases", phases},
           {"bank_conflicts", conflicts},
           {"phases_assumed", chip.assumed}}};
}

Drawing draw(const LayoutRequest& request) {
  const Target& target = Target::named(request.target);
  if (!request.shape && !request.instruction)
    refuse("layout needs --shape RxC for a shared tile, --instruction MxNxK for an operand, or both.");
  if (!request.shape && (request.swizzle_bytes || request.transposed))
    refuse("--swizzle and --transposed describe a shared tile, so they need --shape.");
  if (!request.instruction && request.operand) refuse("--operand needs --instruction.");
  if (!request.instruction) return draw_tile(target, Tile(request));
  const MatrixInstruction instruction = find_instruction(target, request);
  const std::string operand = request.operand.value_or("a");
  return request.shape ? draw_read(target, instruction, operand, Tile(request))
                       : draw_registers(target, instruction, operand);
}

void keep_panels(Drawing& drawing, const std::vector<std::string>& wanted) {
  std::vector<std::string> names;
  for (const Panel& panel : drawing.panels) names.push_back(panel.name);
  for (const std::string& name : wanted) {
    if (std::ranges::count(names, name) == 0)
      refuse("this drawing can --show {}, not \"{}\".", fmt::join(names, ", "), name);
  }
  if (!wanted.empty())
    std::erase_if(drawing.panels,
                  [&](const Panel& panel) { return std::ranges::count(wanted, panel.name) == 0; });
}

}  // namespace

Report run(const LayoutRequest& request) {
  const std::optional<OutputFile> output(request.output_path);
  Drawing drawing = draw(request);
  keep_panels(drawing, request.shown);
  const bool names_svg = request.output_path && request.output_path->ends_with(".svg");
  const std::string picture =
      request.format.value_or(names_svg ? "svg" : "text") == "svg" ? draw_svg(drawing) : draw_text(drawing);
  if (output) output->replace({std::as_bytes(std::span(picture))});

  Report report;
  report.add({{"heading", drawing.heading}, {"cost", drawing.cost}, {"output", or_null(request.output_path)}},
             request.output_path ? fmt::format("saved {}\n", *request.output_path) : picture);
  for (const Panel& panel : drawing.panels) report.json["panels"][panel.name] = panel.rows;
  return report;
}

}  // namespace wavesmith::cli
