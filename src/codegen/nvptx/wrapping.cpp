// ptxas 13.0 takes the result of `abs` never to be negative, and widens `neg.s16` and `abs.s16` as if they
// could not overflow. So the most negative integer does not wrap. LLVM makes these instructions out of any
// other way to write them, so they are replaced in the PTX.
#include <fmt/core.h>
#include <llvm/ADT/StringExtras.h>

#include "codegen/backend.hpp"

namespace wavesmith::codegen::nvptx {
namespace {

std::string wrapping_form(llvm::StringRef line) {
  llvm::StringRef rest = line.ltrim();
  const bool negates = rest.starts_with("neg.s16");
  int bits = 0;
  if (!negates && !rest.starts_with("abs.s")) return line.str();
  rest = rest.drop_front(5);
  rest.consumeInteger(10, bits);
  const auto [result, operand] = rest.split(';').first.split(',');
  const std::string_view to = result.trim();
  const std::string_view from = operand.trim();
  if (negates) return fmt::format("\tmul.lo.s16 \t{}, {}, -1;", to, from);
  return fmt::format(
      "\t{{ .reg .b{0} %sign; shr.s{0} %sign, {2}, {3}; xor.b{0} {1}, {2}, %sign; sub.s{0} {1}, {1}, %sign; "
      "}}",
      bits, to, from, bits - 1);
}

}  // namespace

std::string keep_negations_wrapping(const std::string& ptx) {
  std::string result;
  bool is_authors = false;
  for (const llvm::StringRef line : llvm::split(llvm::StringRef(ptx).rtrim('\n'), '\n')) {
    if (line.ends_with(" inline asm")) is_authors = line.ends_with("begin inline asm");
    result += is_authors ? line.str() : wrapping_form(line);
    result += '\n';
  }
  return result;
}

}  // namespace wavesmith::codegen::nvptx
