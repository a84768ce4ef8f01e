#include "wavesmith/builder/assembly.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "builder/recorder.hpp"
#include "support/bits.hpp"

namespace wavesmith {
namespace {

using detail::Call;
using detail::code;

std::string ptx_constraint(const Call& call, Type type, Register place) {
  if (place != Register::vector) call.fail("{} has only `Register::vector`.", call.builder().target().name);
  if (type.is_pointer()) return type.space == AddressSpace::global ? "l" : "r";
  if (type == f32) return "f";
  if (type == f64) return "d";
  switch (type.bytes()) {
    case 2: return "h";
    case 4: return "r";
    case 8: return "l";
    default:
      call.fail("a PTX register holds 2, 4 or 8 bytes, and {} has {}.\n  Pass it in parts.", type.to_string(),
                type.bytes());
  }
}

std::string amd_constraint(const Call& call, Type type, Register place) {
  constexpr std::array register_counts = {1, 2, 3, 4, 6, 8, 16};
  if (type.is_number() &&
      (type.bytes() % 4 != 0 || std::ranges::count(register_counts, type.bytes() / 4) == 0)) {
    call.fail(
        "an operand fills {} registers of 4 bytes, and {} has {} bytes.\n  Widen it, or pass it in parts.",
        joined(register_counts), type.to_string(), type.bytes());
  }
  return std::array{"v", "s", "a"}.at(static_cast<int>(place));
}

std::string constraint(const Call& call, Type type, Register place) {
  if (type.kind == Type::Kind::tensor_map || type.element == i1) {
    call.fail("inline assembly cannot take or give {}.", type.to_string());
  }
  return call.builder().target().is_amd() ? amd_constraint(call, type, place)
                                          : ptx_constraint(call, type, place);
}

std::vector<std::string> constraints(const Call& call, const Assembly& assembly) {
  std::vector<std::string> inputs;
  inputs.reserve(assembly.inputs.size());
  for (const AssemblyInput& input : assembly.inputs) {
    inputs.push_back(constraint(call, call.get(input.value).type(), input.place));
  }
  std::vector<std::string> all;
  std::vector<bool> tied(inputs.size());
  for (const AssemblyResult& result : assembly.results) {
    if (result.type.is_pointer())
      call.fail("inline assembly cannot give a pointer.\n  Give an offset instead.");
    if (result.tied_to) {
      const auto index = static_cast<std::size_t>(*result.tied_to);
      if (index >= inputs.size() || tied[index] || assembly.inputs[index].value.type() != result.type ||
          assembly.inputs[index].place != result.place) {
        call.fail(
            "result {} cannot be tied to input {}.\n  Each needs an input of its own, of its type and "
            "register.",
            all.size(), *result.tied_to);
      }
      tied[index] = true;
      inputs[index] = std::to_string(all.size());
    }
    // The text may write a result before it has read every input, so the two must not share a register.
    all.push_back("=&" + constraint(call, result.type, result.place));
  }
  all.insert(all.end(), inputs.begin(), inputs.end());
  return all;
}

// LLVM ends the process on a bad reference.
void check_references(const Call& call, std::string_view text, std::size_t operands) {
  if (text.find('\0') != std::string_view::npos) call.fail("inline assembly cannot hold a NUL character.");
  for (std::size_t at = text.find('$'); at != std::string_view::npos; at = text.find('$', at + 2)) {
    const std::string_view rest = text.substr(at + 1);
    if (rest.starts_with('$')) continue;
    std::size_t index = 0;
    if (std::from_chars(rest.begin(), rest.end(), index).ec != std::errc() || index >= operands) {
      call.fail(
          "\"${:.8}\" names none of this assembly's {} operands.\n  They count from $0; write $$ for a "
          "dollar sign.",
          rest, operands);
    }
  }
}

// When the operands cannot all be in registers at once, LLVM's allocator loops for ever.
void check_register_count(const Call& call, const Assembly& assembly) {
  std::array<int, 3> counts{};
  const auto add = [&](Type type, Register place) {
    const int words = type.is_pointer() ? 2 : type.bytes() / 4;
    counts.at(code(place)) += words == 1 ? 1 : round_up(words, 2);  // Tuples start at even registers.
  };
  for (const AssemblyInput& input : assembly.inputs) add(input.value.type(), input.place);
  for (const AssemblyResult& result : assembly.results) {
    if (!result.tied_to) add(result.type, result.place);
  }
  constexpr int per_kind = 256;
  constexpr int for_the_compiler = 16;
  const int threads = call.builder().options().threads;
  const int budget = 512 / static_cast<int>(ceil_div(threads, 256)) / 8 * 8 - for_the_compiler;
  const int vectors = counts[code(Register::vector)];
  const int accumulators = counts[code(Register::accumulator)];
  if (vectors <= per_kind - for_the_compiler && accumulators <= per_kind && vectors + accumulators <= budget)
    return;
  call.fail(
      "this assembly needs {} vector and {} accumulator registers. With {} threads it can have {} and {}, "
      "and {} in all.\n  Split it, or use fewer threads.",
      vectors, accumulators, threads, std::min(per_kind - for_the_compiler, budget),
      std::min(per_kind, budget), budget);
}

void check_directives(const Call& call, std::string_view line) {
  constexpr std::array harmless = {".byte", ".short", ".long", ".quad"};
  const auto in_word = [](char c) {
    return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_' || c == '.';
  };
  const auto is_visible = [](char c) { return c > ' ' && c <= '~'; };
  bool starts_statement = true;
  for (const auto* at = line.begin(); (at = std::find_if(at, line.end(), is_visible)) != line.end();) {
    const std::string_view word(at, std::max(std::find_if_not(at, line.end(), in_word), at + 1));
    at = std::find_if(word.end(), line.end(), is_visible);
    // Directives are read in either case, so .LCOMM is one unless it is a label or an operand.
    const bool is_label = word.starts_with(".L") && (!starts_statement || (at != line.end() && *at == ':'));
    const bool is_directive = word.size() > 1 && word[0] == '.' && word[1] > '9' && !is_label;
    if (is_directive && std::ranges::count(harmless, word) == 0) {
      call.fail(
          "inline assembly cannot use the directive `{:.40}`; only {}.\n  Repeat or choose text in C++, and "
          "start labels with .L.",
          word, joined(harmless));
    }
    starts_statement = word == ":" || word == "{" || word == "}";
  }
}

// AMD's assembler runs inside this process, where a directive could end the file early, read another, or
// repeat until memory runs out. Those that only emit words can do no harm.
void check_amd_text(const Call& call, std::string_view text) {
  constexpr std::size_t longest_line = 1024;  // The assembler recurses for each bracket and each sign.
  while (!text.empty()) {
    std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    line = line.substr(0, std::min(line.find(';'), line.find("//")));
    if (line.size() > longest_line) {
      call.fail("a line of this inline assembly has {} characters, and the limit is {}.", line.size(),
                longest_line);
    }
    // The first three change where a comment or a line ends. The last can move the assembler's position.
    for (const std::string_view mark : {"/*", "\"", "'", "="}) {
      if (line.find(mark) == std::string_view::npos) continue;
      call.fail(
          "inline assembly cannot have `{}` outside a comment.\n  Start comments with `;`, and compute in "
          "C++.",
          mark);
    }
    check_directives(call, line);
  }
}

}  // namespace

std::vector<Value> inline_assembly(const Builder& b, const Assembly& assembly, SourceLocation where) {
  const Call call(b, where);
  auto text =
      std::make_shared<const ir::AssemblyText>(ir::AssemblyText{assembly.text, constraints(call, assembly)});
  check_references(call, assembly.text, text->constraints.size());
  if (b.target().is_amd()) {
    check_amd_text(call, assembly.text);
    check_register_count(call, assembly);
  }
  std::vector<Type> results(assembly.results.size());
  std::ranges::transform(assembly.results, results.begin(), &AssemblyResult::type);
  std::vector<Value> inputs(assembly.inputs.size());
  std::ranges::transform(assembly.inputs, inputs.begin(), &AssemblyInput::value);

  std::vector<int> regions;
  if (assembly.meaning) regions = {call.recorder().record_meaning(assembly.meaning, results, call.where())};
  return call.recorder().emit({.opcode = ir::Opcode::assembly,
                               .attributes = {code(assembly.side_effects), code(assembly.convergent)},
                               .assembly = std::move(text),
                               .where = call.where()},
                              inputs, results, regions);
}

}  // namespace wavesmith
