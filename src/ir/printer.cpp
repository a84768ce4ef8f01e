#include <ranges>

#include "ir/function.hpp"
#include "support/bits.hpp"
#include "support/fail.hpp"

namespace wavesmith::ir {
namespace {

std::string constant_text(Type type, std::uint64_t bits) {
  if (type.element == i1) return bits != 0 ? "true" : "false";
  if (type.element == f64) return fmt::format("{}", decode(f64, bits));
  if (is_float(type.element)) return fmt::format("{}", static_cast<float>(decode(type.element, bits)));
  if (is_signed_integer(type.element)) return std::to_string(sign_extend(bits, bit_width(type.element)));
  return std::to_string(bits);
}

std::string attribute_text(std::string_view name, std::int64_t value) {
  constexpr std::array orders = {"relaxed", "acquire", "release", "acq_rel"};
  constexpr std::array scopes = {"block", "device", "system"};
  constexpr std::array updates = {"add", "min", "max", "and", "or", "xor", "exchange"};
  if (name == "order") return orders.at(value);
  if (name == "scope") return scopes.at(value);
  if (name == "op") return updates.at(value);
  if (name == "input") return std::string(name_of(static_cast<Scalar>(value)));
  return std::to_string(value);
}

std::string in_quotes(std::string_view text) {
  std::string result = "\"";
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') result += '\\';
    result += letter == '\n' ? "\\n" : std::string(1, letter);
  }
  return result + '"';
}

class Printer {
 public:
  Printer(const Function& function, bool with_source_lines)
      : function_(function), with_source_lines_(with_source_lines), names_(function.types.size()) {}

  std::string print() {
    for (std::size_t i = 0; i < function_.slots.size(); ++i) {
      names_[function_.body.arguments[i]] = "%" + function_.slot_name(function_.slots[i]);
    }
    text_ = fmt::format("kernel {}({}) for {}, {} threads", function_.name, declare(function_.body.arguments),
                        function_.target->name, function_.options.threads);
    if (function_.options.cluster > 1) text_ += fmt::format(", clusters of {}", function_.options.cluster);
    if (function_.options.min_blocks_per_unit > 1)
      text_ += fmt::format(", {} blocks a compute unit", function_.options.min_blocks_per_unit);
    text_ += " {\n";
    for (const SharedArray& array : function_.shared_arrays) {
      text_ += fmt::format("  shared @{}: {}[{}] at byte {}\n", array.name, name_of(array.element),
                           array.bytes / byte_size(array.element), array.offset);
    }
    for (const Operation& operation : function_.body.operations) print(operation, 1);
    return text_ + "}\n";
  }

 private:
  std::string declare(const std::vector<ValueId>& values) {
    return joined(values, [&](ValueId value) {
      if (names_[value].empty()) names_[value] = fmt::format("%{}", next_number_++);
      return names_[value] + ": " + function_.types[value].to_string();
    });
  }

  std::string head(const Operation& operation) {
    std::string line = operation.results.empty() ? "" : declare(operation.results) + " = ";
    if (operation.opcode == Opcode::expect && operation.attribute(0) > 0)
      return "declare_constant " + function_.parameters[operation.attribute(0) - 1].name;
    line += info(operation.opcode).name;
    if (operation.opcode == Opcode::load && operation.attribute<bool>(0)) line += "_once";
    if (operation.opcode == Opcode::tma_store && operation.attribute<bool>(0)) line = "tma_add";
    if (operation.opcode == Opcode::shared_array) {
      return line + " @" + function_.shared_arrays[operation.attribute(0)].name;
    }
    if (operation.assembly) {
      line += fmt::format(" {} ({})", in_quotes(operation.assembly->text),
                          joined(operation.assembly->constraints));
    }
    if (!operation.operands.empty()) {
      line += " " + joined(operation.operands, [&](ValueId value) { return names_[value]; });
    }
    int index = 0;
    for (const auto word : std::views::split(info(operation.opcode).attribute_names, ' ')) {
      const std::string name(word.begin(), word.end());
      line += fmt::format(" {}={}", name, attribute_text(name, operation.attributes.at(index++)));
    }
    return line;
  }

  std::string opening(const Region& region) {
    return region.arguments.empty() ? " {" : fmt::format(" ({}) {{", declare(region.arguments));
  }

  void print(const Operation& operation, int depth) {
    if (operation.opcode == Opcode::constant) {  // Shown where it is used.
      const ValueId result = operation.results[0];
      names_[result] = constant_text(function_.types[result], operation.attribute<std::uint64_t>(0));
      return;
    }
    if (is_empty_yield(operation)) return;
    const std::string indent(2 * static_cast<std::size_t>(depth), ' ');
    text_ += indent + head(operation);
    if (!operation.regions.empty()) text_ += opening(operation.regions[0]);
    text_ += with_source_lines_ ? "  // " + operation.where.to_string() + "\n" : "\n";
    for (const Region& region : operation.regions) {
      if (&region != operation.regions.data() && !is_empty_yield(region.operations[0])) {
        text_ += indent + "} else {\n";
      }
      for (const Operation& inner : region.operations) print(inner, depth + 1);
    }
    if (!operation.regions.empty()) text_ += indent + "}\n";
  }

  static bool is_empty_yield(const Operation& operation) {
    return operation.opcode == Opcode::yield && operation.operands.empty();
  }

  const Function& function_;
  bool with_source_lines_;
  std::vector<std::string> names_;
  int next_number_ = 0;
  std::string text_;
};

}  // namespace

std::string print(const Function& function, bool with_source_lines) {
  return Printer(function, with_source_lines).print();
}

}  // namespace wavesmith::ir
