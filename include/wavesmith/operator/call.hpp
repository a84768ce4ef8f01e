// The arguments of an operator, and the part of them that a kernel is compiled for.
#pragma once

#include "wavesmith/operator/settings.hpp"
#include "wavesmith/operator/signature.hpp"

namespace wavesmith::detail {
struct OperatorAccess;
}

namespace WAVESMITH_API wavesmith {

struct Operator;

/// The part of a call that is known when its kernels are built: which arguments it has, their types, and the
/// attributes that are not `at_run_time`.
class Bindings {
 public:
  [[nodiscard]] const Operator& op() const { return *op_; }
  [[nodiscard]] const Signature& signature() const;

  /// Whether the argument is given, or has a default.
  [[nodiscard]] bool has(std::string_view name) const { return has(signature().index_of(name)); }
  [[nodiscard]] bool has(int index) const;
  /// The type of a tensor, whether or not it is given, or the value of a dtype variable.
  [[nodiscard]] Scalar dtype(std::string_view name) const;
  [[nodiscard]] Scalar dtype(int index) const;

  // Reading an attribute that is unset, has another kind or is `at_run_time` is an Error.
  [[nodiscard]] bool flag(std::string_view name) const;
  [[nodiscard]] std::int64_t integer(std::string_view name) const;
  [[nodiscard]] double real(std::string_view name) const;
  [[nodiscard]] const std::string& choice(std::string_view name) const;
  /// The index of the chosen name among the declaration's choices.
  [[nodiscard]] int choice_index(std::string_view name) const;
  /// Null if it is not given. Code of another type is an Error.
  template <typename Function>
  [[nodiscard]] const Function* code(std::string_view name) const {
    const std::any* held = code_of(name, typeid(Function));
    return held != nullptr ? std::any_cast<Function>(held) : nullptr;
  }
  /// The value that was given, else the default.
  [[nodiscard]] const AttributeValue& attribute(int index) const;

  /// The signature's shardings whose `when` holds.
  [[nodiscard]] std::vector<Sharding> shardings() const;
  /// Whether some of an output's old content is read or left unchanged.
  [[nodiscard]] bool keeps_content_of(int output) const;

 protected:
  friend struct detail::OperatorAccess;

  struct Binding {
    bool is_given = false;
    std::optional<Scalar> element = {};  ///< A tensor without memory may not know its own.
    AttributeValue value = {};
  };

  explicit Bindings(const Operator& op);
  /// Refuses a missing input, an argument without its companion, and a wrong type.
  void check_types() const;

  const Operator* op_;
  std::vector<Binding> bindings_;

 private:
  [[nodiscard]] Scalar resolved(const DTypeVariable& variable) const;
  template <typename T>
  [[nodiscard]] const T& fixed(std::string_view name, const char* wanted) const;
  [[nodiscard]] const std::any* code_of(std::string_view name, const std::type_info& type) const;
};

/// A tensor or a number that is borrowed for one function call. It may be absent, and a null `Buffer` counts
/// as absent.
struct ArgumentRef {
  ArgumentRef() = default;
  ArgumentRef(const Tensor& given) : tensor(&given) {}
  ArgumentRef(const Buffer& given) : buffer(given.is_null() ? nullptr : &given) {}
  ArgumentRef(double given) : number(given) {}
  template <typename T>
  ArgumentRef(const std::optional<T>& given) : ArgumentRef(given ? ArgumentRef(*given) : ArgumentRef()) {}

  [[nodiscard]] bool is_given() const { return tensor != nullptr || buffer != nullptr || number; }

  const Tensor* tensor = nullptr;
  const Buffer* buffer = nullptr;
  std::optional<Literal> number = {};
};

/// A size in terms of the inputs' sizes, for frameworks that trace with symbolic ones.
struct SizeExpression {
  /// "constant", "extent", "size" (of a dense tensor), "choose", "both", "either", or a formula's operator or
  /// function by its name, such as "add", "less_or_equal" or "ceil_div".
  std::string operation;
  std::int64_t value = 0;  ///< A constant's value, or an extent's axis, where -1 is the last axis.
  std::string tensor = {};
  std::vector<SizeExpression> operands = {};
};

/// The arguments of one call, set by name or by their index in the signature.
///
///     auto call = ws::Call(ws::operator_named("rope")).set("x", x).set("positions", positions).set("y", y);
class Call : public Bindings {
 public:
  /// The operator must be a registered one. `leading` are its first arguments, in the signature's order.
  explicit Call(const Operator& op, std::span<const ArgumentRef> leading = {});

  Call& set(std::string_view name, Tensor tensor) {
    return set(signature().index_of(name), std::move(tensor));
  }
  Call& set(int index, Tensor tensor);
  /// Passes the buffer as a tensor with one axis. A null buffer removes the argument.
  Call& set(std::string_view name, const Buffer& buffer) { return set(signature().index_of(name), buffer); }
  Call& set(int index, const Buffer& buffer);
  /// An integer is accepted for a real number, and 0 or 1 for a flag. An empty value restores the default.
  Call& set(std::string_view name, AttributeValue value) {
    return set(signature().index_of(name), std::move(value));
  }
  Call& set(int index, AttributeValue value);
  /// Attributes from text, as in "causal=1 window=128".
  Call& set(const Settings& attributes);

  /// Declares a tensor without memory, which is enough for checks, output shapes and plans. It counts as
  /// aligned. Without strides, it is contiguous and row-major.
  Call& declare(std::string_view name, Scalar element, std::vector<std::int64_t> extents = {},
                std::vector<std::int64_t> strides = {});
  /// Declares each required output that is missing, with its default type and `output_strides`.
  Call& declare_outputs();

  /// Throws unless the arguments satisfy every rule of the signature. Outputs may be missing. Overlap and the
  /// device are checked when a plan runs.
  void check() const;

  // These four check the arguments first.
  /// The size of an axis, or of one of the signature's definitions.
  [[nodiscard]] std::int64_t axis(std::string_view name) const;
  /// The shape that an output must have. It leaves out as many leading axes as the first input does.
  [[nodiscard]] std::vector<std::int64_t> output_extents(int output) const;
  /// Allocates each required output that has no memory. One whose content is kept starts as zeros.
  Call& allocate_outputs(const Device& device);
  /// The symbolic form of `output_extents`. It holds for any sizes, so it checks only the types.
  [[nodiscard]] std::vector<SizeExpression> output_expressions(int output) const;

  /// The tensor with all its axes. An axis that was left out has a size of 1 and a stride of 0.
  [[nodiscard]] Tensor tensor(std::string_view name) const;
  /// The tensor exactly as it was given, or null if it was not.
  [[nodiscard]] const Tensor* given_tensor(int index) const;
  /// The largest power of two, up to 16 bytes, that divides the address of every row. A negative stride
  /// limits it to 8, because copy engines such as TMA cannot step backwards.
  [[nodiscard]] int row_alignment(std::string_view name) const;
  /// A number that is `at_run_time`, or its default. It is an Error if it has neither.
  [[nodiscard]] double number(std::string_view name) const;

 private:
  friend struct detail::OperatorAccess;

  std::vector<Tensor> tensors_;
};

/// Everything that a plan is compiled for: a call's `Bindings`, and a struct with whatever else the
/// operator's kernels assume. Calls with equal specializations share a plan and a tuning entry.
class Specialization : public Bindings {
 public:
  /// Only the types of `like`'s tensors count, so they may be declared without extents.
  explicit Specialization(const Bindings& like, Settings fields = {}, std::any held = {});
  template <Reflected Spec>
  Specialization(const Bindings& like, const Spec& spec) : Specialization(like, Settings::of(spec), spec) {}

  /// The struct that it was made with.
  template <typename Spec>
  [[nodiscard]] const Spec& as() const {
    require_held(typeid(Spec));
    return *std::any_cast<Spec>(&held_);
  }
  [[nodiscard]] const Settings& fields() const { return fields_; }

  /// The tensors' types, the attributes that differ from their defaults, and the fields.
  [[nodiscard]] Settings settings() const;
  /// The operator's name, and then the settings.
  [[nodiscard]] std::string to_string() const;

 private:
  void require_held(const std::type_info& type) const;

  Settings fields_;
  std::any held_;
};

/// Checks the call, and returns the strongest assumptions that its arguments allow.
Specialization specialize(const Call& call);

}  // namespace wavesmith
