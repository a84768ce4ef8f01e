// The language of a bundle's rules. docs/bundles.md describes it.
#pragma once

#include <bitset>
#include <map>
#include <string>
#include <vector>

#include "runtime/argument_view.hpp"

namespace wavesmith::detail {

inline constexpr int max_definitions = 256;

// Whether a number other than 0 has become 0 in `bits`, which are its own in `type`.
bool rounds_to_zero(const Literal& number, Scalar type, std::uint64_t bits);

// A bundle's formulas, parsed. What does not depend on the arguments is worked out at once.
class Formulas {
 public:
  using Id = int;

  // What the names in a formula mean, beside the parameters.
  struct Scope {
    std::map<std::string, Id, std::less<>> names;
    int definitions = 0;
  };

  // A `Requirement`, parsed.
  struct Check {
    template <typename ValueOf>
    void require(ValueOf&& value_of) const {
      if (value_of(holds) != 0) return;
      std::string message = pieces.front();
      for (std::size_t i = 0; i < values.size(); ++i)
        message += std::to_string(value_of(values[i])) + pieces[i + 1];
      throw Error(message);
    }

    Id holds = 0;
    std::vector<std::string> pieces;  // Of the message. A value follows each but the last.
    std::vector<Id> values;
  };

  // One operation of a formula, for those who evaluate it in another way.
  struct Step {
    std::string_view operation;
    std::int64_t value = 0;  // A constant's own, or an axis, counted from the last as -1.
    std::string_view parameter = {};
    std::vector<Id> operands = {};
  };

  explicit Formulas(std::vector<Parameter> parameters) : parameters_(std::move(parameters)) {}

  Id parse(std::string_view text, const Scope& scope);
  Check parse_check(std::string_view holds, std::string_view message, const Scope& scope);
  Id constant(std::int64_t value);
  void define(const std::string& name, std::string_view text, Scope& scope);
  [[nodiscard]] std::optional<std::int64_t> constant_value(Id id) const;
  [[nodiscard]] bool reads_address(Id id) const { return nodes_[id].reads_address; }
  [[nodiscard]] bool reads_rank_of(int parameter) const;
  [[nodiscard]] Step step(Id id) const;

  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  [[nodiscard]] std::optional<int> find_parameter(std::string_view name) const;

  // The values for one run's arguments, which have been checked against the parameters.
  class Evaluation {
   public:
    Evaluation(const Formulas& formulas, std::span<const ArgumentView> arguments)
        : formulas_(formulas), arguments_(arguments) {}

    std::int64_t operator()(Id id) {
      const Node& node = formulas_.nodes_[id];
      return node.operation == Operation::constant ? node.value : work_out(id);
    }

   private:
    std::int64_t work_out(Id id);
    [[nodiscard]] std::int64_t number(Id id) const;

    struct Remembered {
      Id id;  // Variants use the same places for their own definitions.
      std::int64_t value;
    };

    const Formulas& formulas_;
    std::span<const ArgumentView> arguments_;
    std::bitset<max_definitions> is_set_;
    std::array<Remembered, max_definitions> remembered_;  // Clearing it would slow every launch.
  };

 private:
  class Parser;

  enum class Operation : std::uint8_t {
    // clang-format off
    constant, definition, choose, both, either,
    number, bits, underflows, extent, stride, address, size, may_overlap_itself, rank,
    add, subtract, multiply, divide, remainder, ceil_div, round_up, min, max,
    equal, unequal, less, less_or_equal, greater, greater_or_equal,
    // clang-format on
  };

  struct Node {
    Operation operation = Operation::constant;
    std::array<Id, 3> operands = {-1, -1, -1};
    std::int64_t value = 0;  // A constant's own, the index of a parameter, or the place of a definition.
    int axis = 0;
    int depth = 0;
    int text = 0;                // Which formula it is part of.
    bool reads_address = false;  // It, or any of its operands.
  };

  // Nothing, if it overflows or divides by 0.
  static inline std::optional<std::int64_t> apply(Operation operation, std::int64_t a, std::int64_t b);
  Id add(Node node);

  std::vector<Parameter> parameters_;
  std::vector<Node> nodes_;
  std::vector<std::string> texts_;
};

}  // namespace wavesmith::detail
