#include "runtime/bundle/formula.hpp"

#include "ir/verifier.hpp"
#include "support/bits.hpp"
#include "support/fail.hpp"

namespace wavesmith::detail {

bool rounds_to_zero(const Literal& number, Scalar type, std::uint64_t bits) {
  return is_float(type) && decode(type, bits) == 0 && decode(f64, number.bits_as(f64).value_or(0)) != 0;
}

std::optional<std::int64_t> Formulas::apply(Operation operation, std::int64_t a, std::int64_t b) {
  using enum Operation;
  std::int64_t result = 0;
  const auto unless = [&](bool overflows) { return overflows ? std::nullopt : std::optional(result); };
  const bool divides = operation >= divide && operation <= round_up;
  if (divides && (b == 0 || (b == -1 && a == INT64_MIN))) return std::nullopt;
  const auto ceiling = [&] { return a / b + (a % b != 0 && (a < 0) == (b < 0) ? 1 : 0); };
  switch (operation) {
    case add: return unless(__builtin_add_overflow(a, b, &result));
    case subtract: return unless(__builtin_sub_overflow(a, b, &result));
    case multiply: return unless(__builtin_mul_overflow(a, b, &result));
    case divide: return a / b;
    case remainder: return a % b;
    case ceil_div: return ceiling();
    case round_up: return unless(__builtin_mul_overflow(ceiling(), b, &result));
    case min: return std::min(a, b);
    case max: return std::max(a, b);
    case equal: return a == b;
    case unequal: return a != b;
    case less: return a < b;
    case less_or_equal: return a <= b;
    case greater: return a > b;
    default: return a >= b;
  }
}

Formulas::Id Formulas::add(Node node) {
  // Evaluation recurses, also into definitions.
  constexpr int max_depth = 256;
  const auto& [first, second, third] = node.operands;
  if (node.operation >= Operation::add && constant_value(first) && constant_value(second)) {
    if (const auto folded = apply(node.operation, nodes_[first].value, nodes_[second].value))
      return constant(*folded);
  }
  if (node.operation == Operation::multiply && (constant_value(first) == 1 || constant_value(second) == 1))
    return constant_value(first) == 1 ? second : first;
  if (node.operation == Operation::choose && constant_value(first))
    return nodes_[first].value != 0 ? second : third;
  if ((node.operation == Operation::both || node.operation == Operation::either) && constant_value(first)) {
    const bool is_true = nodes_[first].value != 0;
    if (is_true == (node.operation == Operation::either)) return constant(is_true);
    return add({Operation::unequal, {second, constant(0), -1}});
  }
  node.reads_address = node.operation == Operation::address;
  for (const Id operand : node.operands) {
    if (operand < 0) continue;
    node.depth = std::max(node.depth, nodes_[operand].depth + 1);
    node.reads_address |= nodes_[operand].reads_address;
  }
  if (node.depth > max_depth)
    fail("the formula \"{}\" is more than {} operations deep.", texts_.back(), max_depth);
  node.text = static_cast<int>(texts_.size()) - 1;
  nodes_.push_back(node);
  return static_cast<Id>(nodes_.size()) - 1;
}

Formulas::Id Formulas::constant(std::int64_t value) { return add({.value = value}); }

std::optional<std::int64_t> Formulas::constant_value(Id id) const {
  return nodes_[id].operation == Operation::constant ? std::optional(nodes_[id].value) : std::nullopt;
}

bool Formulas::reads_rank_of(int parameter) const {
  return std::ranges::any_of(
      nodes_, [&](const Node& node) { return node.operation == Operation::rank && node.value == parameter; });
}

Formulas::Step Formulas::step(Id id) const {
  static constexpr std::array names = {
      // clang-format off
      "constant", "definition", "choose", "both", "either",
      "number", "bits", "underflows", "extent", "stride", "address", "size", "may_overlap_itself", "rank",
      "add", "subtract", "multiply", "divide", "remainder", "ceil_div", "round_up", "min", "max",
      "equal", "unequal", "less", "less_or_equal", "greater", "greater_or_equal",
      // clang-format on
  };
  static_assert(names.size() == static_cast<std::size_t>(Operation::greater_or_equal) + 1);
  const Node& node = nodes_[id];
  if (node.operation == Operation::definition) return step(node.operands[0]);
  Step result{names.at(static_cast<int>(node.operation)), node.value};
  if (node.operation >= Operation::number && node.operation < Operation::add) {
    const Parameter& parameter = parameters_[node.value];
    const auto* format = std::get_if<TensorFormat>(&parameter.type);
    result.parameter = parameter.name;
    result.value = format != nullptr ? node.axis - format->rank : 0;
  }
  std::ranges::copy_if(node.operands, std::back_inserter(result.operands),
                       [](Id operand) { return operand >= 0; });
  return result;
}

std::optional<int> Formulas::find_parameter(std::string_view name) const {
  const auto found = std::ranges::find(parameters_, name, &Parameter::name);
  return found == parameters_.end() ? std::nullopt
                                    : std::optional(static_cast<int>(found - parameters_.begin()));
}

void Formulas::define(const std::string& name, std::string_view text, Scope& scope) {
  ir::verify_name("definition", name, {});
  if (find_parameter(name) || scope.names.contains(name)) fail("\"{}\" is defined twice.", name);
  if (scope.definitions == max_definitions) fail("there are more than {} definitions.", max_definitions);
  Id id = parse(text, scope);
  if (nodes_[id].depth > 0) id = add({Operation::definition, {id, -1, -1}, scope.definitions});
  scope.names[name] = id;
  ++scope.definitions;
}

std::int64_t Formulas::Evaluation::number(Id id) const {
  const Node& node = formulas_.nodes_[id];
  const ArgumentView& argument = arguments_[node.value];
  const Parameter& parameter = formulas_.parameters_[node.value];
  const Scalar type = std::get<Type>(parameter.type).element;
  const bool wants_bits = node.operation != Operation::number;
  const std::optional<std::uint64_t> bits = argument.number.bits_as(type);
  if (!bits || (!wants_bits && !argument.number.bits_as(i64))) {
    fail("\"{}\" is {}, which does not fit {}.", parameter.name, argument.number.to_string(),
         name_of(bits ? i64 : type));
  }
  if (node.operation == Operation::underflows) return rounds_to_zero(argument.number, type, *bits);
  return is_signed_integer(type) && !wants_bits ? sign_extend(*bits, bit_width(type))
                                                : static_cast<std::int64_t>(*bits);
}

std::int64_t Formulas::Evaluation::work_out(Id id) {
  const Node& node = formulas_.nodes_[id];
  const auto operand = [&](int index) { return (*this)(node.operands[index]); };
  const auto argument = [&]() -> const ArgumentView& { return arguments_[node.value]; };
  switch (node.operation) {
    case Operation::extent: return argument().extents[node.axis];
    case Operation::stride: return argument().strides[node.axis];
    case Operation::address: return static_cast<std::int64_t>(argument().address());
    case Operation::size: return argument().size;
    case Operation::rank: return static_cast<std::int64_t>(argument().given_rank);
    case Operation::may_overlap_itself:
      return may_overlap_itself({.extents = argument().own_extents(), .strides = argument().own_strides()});
    case Operation::number:
    case Operation::underflows:
    case Operation::bits: return number(id);
    case Operation::definition:
      if (!is_set_[node.value] || remembered_[node.value].id != id) {
        remembered_[node.value] = {id, operand(0)};
        is_set_[node.value] = true;
      }
      return remembered_[node.value].value;
    case Operation::choose: return operand(operand(0) != 0 ? 1 : 2);
    case Operation::both: return operand(0) != 0 && operand(1) != 0;
    case Operation::either: return operand(0) != 0 || operand(1) != 0;
    default: break;
  }
  const std::int64_t a = operand(0);
  const std::int64_t b = operand(1);
  const std::optional<std::int64_t> result = apply(node.operation, a, b);
  if (!result) {
    fail("for these arguments the formula \"{}\" {}, with operands {} and {}.", formulas_.texts_[node.text],
         b == 0 ? "divides by zero" : "overflows 64 bits", a, b);
  }
  return *result;
}

}  // namespace wavesmith::detail
