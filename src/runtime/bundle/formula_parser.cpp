// Reads a formula by recursive descent. The operators bind as in C.
#include <charconv>

#include "runtime/bundle/formula.hpp"
#include "support/fail.hpp"

namespace wavesmith::detail {

class Formulas::Parser {
 public:
  Parser(Formulas& formulas, std::string_view text, const Scope& scope)
      : formulas_(formulas), text_(text), rest_(text), scope_(scope) {}

  Id whole() {
    const Id id = conditional();
    skip_spaces();
    if (!rest_.empty()) refuse("an operator is missing");
    return id;
  }

 private:
  struct Spelling {
    std::string_view text;
    Operation operation;
    int level;  // Of an operator: the higher, the tighter it binds.
  };
  // Longer spellings come before their beginnings.
  static constexpr auto operators = std::to_array<Spelling>({{"||", Operation::either, 0},
                                                             {"&&", Operation::both, 1},
                                                             {"==", Operation::equal, 2},
                                                             {"!=", Operation::unequal, 2},
                                                             {"<=", Operation::less_or_equal, 2},
                                                             {">=", Operation::greater_or_equal, 2},
                                                             {"<", Operation::less, 2},
                                                             {">", Operation::greater, 2},
                                                             {"+", Operation::add, 3},
                                                             {"-", Operation::subtract, 3},
                                                             {"*", Operation::multiply, 4},
                                                             {"/", Operation::divide, 4},
                                                             {"%", Operation::remainder, 4}});
  static constexpr int comparison_level = 2;
  static constexpr int levels = 5;
  static constexpr auto functions = std::to_array<Spelling>({{"ceil_div", Operation::ceil_div},
                                                             {"round_up", Operation::round_up},
                                                             {"min", Operation::min},
                                                             {"max", Operation::max}});
  static constexpr int max_nesting = 64;

  [[noreturn]] void refuse(std::string_view why) const {
    fail("in the formula \"{}\", at character {}: {}.", text_, text_.size() - rest_.size() + 1, why);
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool take(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) refuse(fmt::format("\"{}\" is missing", token));
  }

  Id combine(Operation operation, Id a, Id b) { return formulas_.add({operation, {a, b, -1}}); }

  Id conditional() {
    if (++nesting_ > max_nesting) refuse(fmt::format("it is nested more than {} deep", max_nesting));
    Id id = binary(0);
    if (take("?")) {
      const Id chosen = conditional();
      expect(":");
      id = formulas_.add({Operation::choose, {id, chosen, conditional()}});
    }
    --nesting_;
    return id;
  }

  Id binary(int level) {
    if (level == levels) return unary();
    Id id = binary(level + 1);
    for (int count = 0;; ++count) {
      const auto* found = std::ranges::find_if(operators, [&](const Spelling& spelling) {
        return spelling.level == level && take(spelling.text);
      });
      if (found == operators.end()) return id;
      // C and Python give "0 < n < 8" different meanings.
      if (level == comparison_level && count > 0) refuse("comparisons do not chain; join them with &&");
      id = combine(found->operation, id, binary(level + 1));
    }
  }

  Id unary() {
    if (take("-")) return combine(Operation::subtract, formulas_.constant(0), primary());
    if (take("!")) return combine(Operation::equal, formulas_.constant(0), primary());
    return primary();
  }

  std::int64_t integer() {
    skip_spaces();
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error == std::errc::result_out_of_range) refuse("the number does not fit 64 bits");
    if (error != std::errc()) refuse("a number or a name is missing");
    rest_.remove_prefix(end - rest_.data());
    return value;
  }

  // With its dots, as in "x.extents".
  std::string_view name() {
    const auto is_part = [](char c) {
      return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
             c == '.';
    };
    const std::string_view word = rest_.substr(0, std::ranges::find_if_not(rest_, is_part) - rest_.begin());
    rest_.remove_prefix(word.size());
    return word;
  }

  Id primary() {
    if (take("(")) {
      const Id id = conditional();
      expect(")");
      return id;
    }
    const std::string_view word = rest_.empty() || rest_[0] <= '9' ? std::string_view() : name();
    if (word.empty()) return formulas_.constant(integer());
    if (take("(")) return call(word);
    if (const auto known = scope_.names.find(word); known != scope_.names.end()) return known->second;
    const std::size_t dot = std::min(word.find('.'), word.size());
    if (const std::optional<int> parameter = formulas_.find_parameter(word.substr(0, dot)))
      return property(*parameter, word.substr(dot));
    refuse(fmt::format("\"{}\" is unknown; the parameters are ({}), and the other names ({})", word,
                       joined(formulas_.parameters_, std::mem_fn(&Parameter::name)),
                       joined(scope_.names, [](const auto& entry) { return entry.first; })));
  }

  Id call(std::string_view word) {
    const auto* function = std::ranges::find(functions, word, &Spelling::text);
    if (function == functions.end())
      refuse(fmt::format("the functions are {}, not \"{}\"", joined(functions, std::mem_fn(&Spelling::text)),
                         word));
    Id id = conditional();
    expect(",");
    do {
      id = combine(function->operation, id, conditional());
    } while (function->operation >= Operation::min && take(","));
    expect(")");
    return id;
  }

  static std::vector<Spelling> properties_of(const Parameter& parameter) {
    const auto* type = std::get_if<Type>(&parameter.type);
    if (type == nullptr) {
      return {{".extents", Operation::extent},
              {".strides", Operation::stride},
              {".rank", Operation::rank},
              {".address", Operation::address},
              {".may_overlap_itself", Operation::may_overlap_itself}};
    }
    if (type->is_pointer()) return {{".size", Operation::size}, {".address", Operation::address}};
    if (is_float(type->element)) return {{".bits", Operation::bits}, {".underflows", Operation::underflows}};
    return {{"", Operation::number}};
  }

  Id property(int index, std::string_view suffix) {
    const Parameter& parameter = formulas_.parameters_[index];
    const std::vector<Spelling> properties = properties_of(parameter);
    const auto found = std::ranges::find(properties, suffix, &Spelling::text);
    if (found == properties.end()) {
      const auto in_full = [&](const Spelling& one) { return parameter.name + std::string(one.text); };
      refuse(fmt::format("of that parameter a formula can use only {}", joined(properties, in_full)));
    }
    Node node{.operation = found->operation, .value = index};
    if (node.operation == Operation::extent || node.operation == Operation::stride) {
      const int rank = std::get<TensorFormat>(parameter.type).rank;
      expect("[");
      const std::int64_t axis = integer();
      if (axis < -rank || axis >= rank)
        refuse(fmt::format("\"{}\" has {} axes, and no axis {}", parameter.name, rank, axis));
      expect("]");
      node.axis = static_cast<int>((axis + rank) % rank);
    }
    return formulas_.add(node);
  }

  Formulas& formulas_;
  std::string_view text_;
  std::string_view rest_;
  const Scope& scope_;
  int nesting_ = 0;
};

Formulas::Id Formulas::parse(std::string_view text, const Scope& scope) {
  constexpr std::size_t max_length = 4096;
  if (text.size() > max_length)
    fail("a formula has {} characters, and the limit is {}.", text.size(), max_length);
  texts_.emplace_back(text);
  return Parser(*this, text, scope).whole();
}

Formulas::Check Formulas::parse_check(std::string_view holds, std::string_view message, const Scope& scope) {
  Check check{parse(holds, scope)};
  std::string_view rest = message;
  for (std::size_t open = 0; (open = rest.find('{')) != std::string_view::npos;) {
    const std::size_t close = rest.find('}', open);
    if (close == std::string_view::npos) fail("the message \"{}\" lacks a closing brace.", message);
    check.pieces.emplace_back(rest.substr(0, open));
    check.values.push_back(parse(rest.substr(open + 1, close - open - 1), scope));
    rest.remove_prefix(close + 1);
  }
  check.pieces.emplace_back(rest);
  return check;
}

}  // namespace wavesmith::detail
