// The language of a bundle's rules. docs/bundles.md describes it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/argument_view.hpp"

namespace wavesmith::detail {

inline constexpr int max_definitions = 256;

// A bundle's formulas, parsed. What does not depend on the arguments is worked out at once.
class Formulas {
 public:
  using Id = int;

  // What the names in a formula mean, beside the parameters.
  struct Scope {
    std::map<std::string, Id, std::less<>> names;
    int definitions = 0;
  };

  explicit Formulas(std::vector<Parameter> parameters) : parameters_(std::move(parameters)) {}

  Id parse(std::string_view text, const Scope& scope);
  Id constant(std::int64_t value);
  void define(const std::string& name, std::string_view text, Scope& scope);
  [[nodiscard]] std::optional<std::int64_t> constant_value(Id id) const;

  [[nodiscard]] const std::vector<Parameter>& parameters() const { return parameters_; }
  [[nodiscard]] std::optional<int> find_parameter(std::string_view name) const;

  // The values for one run's arguments, which have been checked against the parameters.
  class Evaluation {
   public:
    Evaluation(const Formulas& formulas, std::span<const ArgumentView> arguments)
        : formulas_(formulas), arguments_(arguments) {}

    std::int64_t operator()(Id id);

   private:
    [[nodiscard]] std::int64_t property(Id id) const;

    struct Remembered {
      Id id = -1;  // Variants use the same places for their own definitions.
      std::int64_t value = 0;
    };

    const Formulas& formulas_;
    std::span<const ArgumentView> arguments_;
    std::vector<Remembered> remembered_ = std::vector<Remembered>(formulas_.most_definitions_);
  };

 private:
  class Parser;

  enum class Operation : std::uint8_t {
    // clang-format off
    constant, definition, choose, both, either,
    number, bits, extent, stride, address, size, may_overlap_itself,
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
    int text = 0;  // Which formula it is part of.
  };

  // Nothing, if it overflows or divides by 0.
  static std::optional<std::int64_t> apply(Operation operation, std::int64_t a, std::int64_t b);
  Id add(Node node);

  std::vector<Parameter> parameters_;
  std::vector<Node> nodes_;
  std::vector<std::string> texts_;
  int most_definitions_ = 0;
};

}  // namespace wavesmith::detail
