// An operator's signature. Its argument checks, output shapes, bundle requirements, sharding rules and
// reference page all derive from it.
#pragma once

#include <any>
#include <functional>
#include <limits>
#include <string>
#include <variant>
#include <vector>

#include "wavesmith/runtime/bundle.hpp"

namespace WAVESMITH_API wavesmith {

class Bindings;
class Call;

/// A caller's function that is compiled into the kernel, such as an epilogue. The operator defines its C++
/// type.
struct Code {
  std::any function;
};

/// A flag, an integer, a real number, the name of a choice, or code. `std::monostate` means that there is no
/// value.
using AttributeValue = std::variant<std::monostate, bool, std::int64_t, double, std::string, Code>;

/// One axis of a tensor. Without a formula, the first tensor with an axis of this name determines its size,
/// and the others must agree. With a formula, that gives the size, and the name is used only for messages and
/// sharding.
struct NamedAxis {
  NamedAxis(const char* axis_name) : name(axis_name) {}
  NamedAxis(std::string axis_name, Formula size = "", bool broadcasts = false)
      : name(std::move(axis_name)), formula(std::move(size)), may_be_one(broadcasts) {}

  std::string name;
  Formula formula;
  bool may_be_one = false;  ///< A size of 1 is also accepted, and is broadcast.
};

/// Tensors that name the same variable hold the same type.
struct DTypeVariable {
  std::string name;
  std::vector<Scalar> choices;
  /// If no tensor determines the type, it is that of the variable named here, provided that it is among the
  /// choices. Otherwise it is the first choice.
  std::string follows = {};
};

/// One argument, which is a tensor or an attribute. `Signature`'s functions create it, and the functions here
/// refine it.
struct Declaration {
  enum class Kind { input, output, flag, integer, real, choice, code };
  enum class Presence {
    required,
    optional,  ///< A plan is compiled either with it or without it.
    nullable,  ///< An optional dense tensor that needs no separate plan. If it is absent, kernels get null.
  };
  enum class Strides {
    any,
    contiguous_rows,  ///< The last axis has a stride of 1.
    dense,            ///< Row-major with no gaps. Kernels get a pointer, and bundles take a `Buffer`.
  };

  [[nodiscard]] bool is_tensor() const { return kind == Kind::input || kind == Kind::output; }
  [[nodiscard]] bool is_output() const { return kind == Kind::output; }
  /// "[batch, heads, queries, head_dim]".
  [[nodiscard]] std::string axes_text() const;

  Declaration& optional();
  Declaration& nullable();
  /// It may be given only together with that argument.
  Declaration& only_with(std::string other);
  Declaration& contiguous_rows();
  Declaration& dense();
  /// The caller may leave out leading axes, down to this rank. A missing axis has a size of 1.
  Declaration& at_least(int rank);
  /// In Python, any number of leading axes are flattened into the first axis.
  Declaration& merging_leading_axes();
  /// This output may be exactly the same view as one of those inputs.
  Declaration& in_place_with(std::vector<std::string> inputs);
  /// If any of those arguments is given, some of this output's old content is read or left unchanged.
  Declaration& kept_with(std::vector<std::string> arguments);
  /// The number is passed with each launch instead of being compiled in, so one plan serves all its values.
  Declaration& at_run_time();
  /// The same, for a number whose default depends on the other arguments.
  Declaration& at_run_time(std::function<double(const Call&)> usual);
  Declaration& within(double lowest, double highest);

  std::string name;
  Kind kind = Kind::input;
  std::string description;
  Presence presence = Presence::required;
  std::string companion = {};  ///< See `only_with`.

  // Tensors.
  std::vector<NamedAxis> axes = {};
  std::string dtype = {};  ///< A variable, a type such as "i32", or "any".
  Strides strides = Strides::any;
  int least_rank = 0;
  bool merges_leading_axes = false;
  std::vector<std::string> in_place_inputs = {};
  std::vector<std::string> keeping_arguments = {};

  // Attributes.
  AttributeValue default_value = {};
  bool is_run_time = false;
  std::function<double(const Call&)> computed_default = nullptr;
  std::optional<std::pair<double, double>> range = {};
  std::vector<std::string> choices = {};
  /// For code: returns the IR that the code records in a small kernel. Two calls share a plan only if that IR
  /// is the same.
  std::function<std::string(const Bindings&, const Target&)> trace = nullptr;
};

/// A way to split the work among devices. Each tensor that has one of the axes is split along it, and the
/// others are replicated.
struct Sharding {
  std::vector<std::string> axes;
  Formula when = "1";  ///< It may use the attributes, but no size.
  /// The axis is reduced over, so each device's output is a partial sum that needs an all-reduce. `addends`
  /// are inputs that the operator only adds to its result, such as a bias, and they are partial sums too.
  bool gives_partial_sums = false;
  std::vector<std::string> addends = {};
};

/// An operator's arguments and shape rules. Its formulas use [a bundle's language](docs/bundles.md), with
/// these extra names: each axis, each flag and integer that is not `at_run_time`, `has_NAME` for each
/// argument, and `NAME_is_CHOICE` for each choice. An axis that no given tensor has is 0. A bundle takes its
/// arguments in the order of the declarations.
struct Signature {
  void dtype(std::string name, std::vector<Scalar> choices, std::string follows = "");

  // Each returns a reference that is valid until the next declaration. `usual` is an attribute's default.
  Declaration& input(std::string name, std::vector<NamedAxis> axes, std::string dtype,
                     std::string description);
  Declaration& output(std::string name, std::vector<NamedAxis> axes, std::string dtype,
                      std::string description);
  Declaration& flag(std::string name, bool usual, std::string description);
  /// A number without a default is optional.
  Declaration& integer(std::string name, std::optional<std::int64_t> usual, std::string description);
  Declaration& real(std::string name, std::optional<double> usual, std::string description);
  /// The first choice is the default.
  Declaration& choice(std::string name, std::vector<std::string> choices, std::string description);
  Declaration& code(std::string name, decltype(Declaration::trace) trace, std::string description);

  /// Names a size that follows from the axes. Rules, axes and implementations may use it.
  void define(std::string name, Formula value);
  void require(Formula holds, std::string message);

  /// The index of a declaration. An unknown name is an Error that lists the known ones.
  [[nodiscard]] int index_of(std::string_view name) const;
  [[nodiscard]] std::optional<int> find(std::string_view name) const;
  [[nodiscard]] const DTypeVariable* find_dtype(std::string_view name) const;
  /// The axes without a formula, in the order in which they first appear.
  [[nodiscard]] std::vector<std::string> free_axes() const;

  std::vector<Declaration> declarations;
  std::vector<DTypeVariable> dtypes;
  Definitions definitions;
  std::vector<Requirement> rules;
  std::vector<Sharding> shardings;
};

}  // namespace wavesmith
