#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>

#include "wavesmith/ir/type.hpp"
#include "wavesmith/support/error.hpp"
#include "wavesmith/support/literal.hpp"

namespace wavesmith::detail {
class Crossings;
class Recorder;
class Timeline;
}  // namespace wavesmith::detail

namespace WAVESMITH_API wavesmith {

class Operand;

/// A value that each thread of a kernel computes. It is immutable, and copying it emits no code. It can be
/// used in the branch or loop body that created it, and in the bodies nested inside that.
///
/// The host runs a body only once, to record it, so an assignment to a Value does not follow the control flow
/// on the device. It is an error if the loop's next iteration or later code reads such a Value. Use a `Var`
/// for that.
class Value {
 public:
  Value() noexcept;
  Value(const Value& other) noexcept;
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other) noexcept;
  Value& operator=(Value&& other) noexcept;
  ~Value();

  [[nodiscard]] Type type() const { return type_; }
  [[nodiscard]] bool empty() const;

  /// One element of a vector.
  Value operator[](int index) const;

 private:
  friend class detail::Crossings;
  friend class detail::Recorder;
  friend class detail::Timeline;

  // What has happened to this C++ object, as opposed to the value that it holds.
  struct History {
    std::uint64_t constructed_at = 0;
    std::uint64_t read_at = 0;
    int region = 0;      // Where it got what it holds.
    int overwrite = -1;  // The latest assignment that replaced what an outer region had put there.
    bool is_moved_from = false;
  };

  std::shared_ptr<detail::Recorder> recorder_;
  int id_ = 0;
  Type type_;
  SourceLocation where_;
  mutable History history_;
};

/// A mutable variable of a kernel, created by `Builder::var`. You may assign to it in branches and loops, and
/// the builder converts it to SSA form.
class Var {
 public:
  Var(const Var&) = delete;
  Var(Var&&) = default;
  ~Var() = default;

  Var& operator=(const Operand& value);
  Var& operator=(const Var& other);
  Var& operator+=(const Operand& value);
  Var& operator-=(const Operand& value);
  Var& operator*=(const Operand& value);

  /// Its value at this point of the kernel.
  [[nodiscard]] Value value() const;
  operator Value() const { return value(); }

 private:
  friend class detail::Recorder;
  explicit Var(std::shared_ptr<Value> current) : current_(std::move(current)), initial_(*current_) {}

  std::shared_ptr<Value> current_;
  Value initial_;  // Its history is the Var's own, and tells if a body has put one Var in another's place.
};

/// A Value, a Var or a C++ number, together with the source line that uses it. Overloaded operators cannot
/// have default arguments, so this is how they learn their caller's line. A number takes the type of the
/// other operand, and must fit in it.
class Operand {
 public:
  Operand(Value value, SourceLocation where = here()) : content_(std::move(value)), where_(where) {}
  Operand(const Var& var, SourceLocation where = here()) : content_(var.value()), where_(where) {}
  template <typename T>
    requires std::is_arithmetic_v<T>
  Operand(T number, SourceLocation where = here()) : content_(Literal(number)), where_(where) {}

  [[nodiscard]] const Value* value() const { return std::get_if<Value>(&content_); }
  [[nodiscard]] const Literal* literal() const { return std::get_if<Literal>(&content_); }
  [[nodiscard]] SourceLocation where() const { return where_; }

 private:
  std::variant<Value, Literal> content_;
  SourceLocation where_;
};

// Both operands must have the same element type, except that an integer widens to the other's type if that
// holds all its values. A scalar is broadcast to match a vector. Integers wrap, and shift counts are taken
// modulo the width. Each float operation rounds once, to nearest even, and is never fused with another.
// Adding any integer to a pointer moves it by that many elements.
Value operator+(const Operand& a, const Operand& b);
Value operator-(const Operand& a, const Operand& b);
Value operator*(const Operand& a, const Operand& b);
Value operator/(const Operand& a, const Operand& b);
Value operator%(const Operand& a, const Operand& b);
Value operator&(const Operand& a, const Operand& b);
Value operator|(const Operand& a, const Operand& b);
Value operator^(const Operand& a, const Operand& b);
Value operator<<(const Operand& a, const Operand& b);
Value operator>>(const Operand& a, const Operand& b);
Value operator-(const Operand& a);
Value operator~(const Operand& a);

// Comparisons give i1. `&&` and `||` take i1, and always compute both sides.
Value operator==(const Operand& a, const Operand& b);
Value operator!=(const Operand& a, const Operand& b);
Value operator<(const Operand& a, const Operand& b);
Value operator<=(const Operand& a, const Operand& b);
Value operator>(const Operand& a, const Operand& b);
Value operator>=(const Operand& a, const Operand& b);
Value operator&&(const Operand& a, const Operand& b);
Value operator||(const Operand& a, const Operand& b);
Value operator!(const Operand& a);

Value select(const Operand& condition, const Operand& if_true, const Operand& if_false);

/// Converts each element, as `encode` describes. Integers wrap into narrower integers. Conversions between
/// fp8 and any other format, and between integers and 16-bit floats, go by way of f32.
Value cast(const Operand& value, Scalar to);

/// Reinterprets the bits as another type of the same size, or a pointer as pointing to another element type.
Value bitcast(const Operand& value, Type to);

/// Joins scalars and vectors of one element type into a vector.
Value concat(std::span<const Value> parts, SourceLocation where = here());
Value concat(std::initializer_list<Value> parts, SourceLocation where = here());
Value slice(const Operand& vector, int first, int length);

/// A global pointer as u64, or a shared one as u32.
Value address_of(const Operand& pointer);

/// The integer's value if it is known while the kernel is built, and otherwise nothing.
std::optional<std::int64_t> known_integer(const Operand& value);

}  // namespace wavesmith
