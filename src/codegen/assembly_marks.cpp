#include "codegen/assembly_marks.hpp"

#include <algorithm>

#include "support/fail.hpp"

namespace wavesmith::codegen {
namespace {

constexpr std::string_view opening = "begin assembly from ";
constexpr std::string_view closing = "end of assembly";

}  // namespace

std::string marked_assembly(const ir::Operation& operation, const Target& target) {
  // A file's name is the user's text, and must not end the comment or read as an operand.
  std::string where = operation.where.to_string();
  std::ranges::replace_if(
      where, [](char letter) { return letter < ' ' || letter > 'z' || letter == '$'; }, '?');
  const std::string_view comment = target.is_amd() ? ";" : "//";
  return fmt::format("{0} {1}{2}\n\t{3}\n\t{0} {4}", comment, opening, where, operation.assembly->text,
                     closing);
}

void fail_at_assembly_line(const ir::Function& function, std::string_view assembly, int line,
                           std::string_view complaint) {
  std::size_t start = 0;
  for (int passed = 1; passed < line && assembly.find('\n', start) != std::string_view::npos; ++passed) {
    start = assembly.find('\n', start) + 1;
  }
  const auto rest_of_line = [&](std::size_t from) {
    from = std::min(assembly.find_first_not_of(" \t", from), assembly.size());
    return assembly.substr(from, assembly.find('\n', from) - from);
  };
  const std::string_view before = assembly.substr(0, start);
  const std::size_t mark = before.rfind(opening);
  if (mark != std::string_view::npos && before.find(closing, mark) == std::string_view::npos) {
    fail("{}: the {} assembler rejects this inline assembly: {}\n  It reads: {:.200}",
         rest_of_line(mark + opening.size()), function.target->name, complaint, rest_of_line(start));
  }
  fail(
      "the {} assembler rejects kernel \"{}\": {}\n  Line {} reads: {:.200}\n"
      "  If that is the kernel's name, the assembler reserves it; choose another.",
      function.target->name, function.name, complaint, line, rest_of_line(start));
}

}  // namespace wavesmith::codegen
