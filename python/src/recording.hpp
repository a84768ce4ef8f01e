#pragma once

// What the files that bind the builder and the tile helpers share.

#include <tuple>

#include "blocks.hpp"

namespace wavesmith::python {

/// A Value, a Var or a number, at the running Python line; nothing for anything else.
std::optional<Operand> to_operand(nb::handle object);
/// The same, but anything else is an Error, which calls the object `role`.
Operand operand_for(const char* role, nb::handle object);

/// For C++ parameters that take a Value, and so a Var, but no number. What is absent is the empty Value.
Value value_of(const std::optional<Operand>& operand);
std::vector<Value> values_of(const std::vector<Operand>& operands);

using BinaryOperator = Value (*)(const Operand&, const Operand&);
struct NamedOperator {
  const char* name;  ///< "add", for `__add__`
  BinaryOperator apply;
};
/// With Python's meanings. They touch no Python object.
std::span<const NamedOperator> arithmetic_operators();

/// The latest that this thread has made and not finished.
PythonBuilder current_builder();

/// For parameters that are known on the host.
int host_integer(const Operand& operand);

/// A Python function of two Values, as C++ takes it.
using PythonCombine = nb::typed<nb::callable, Value(Value, Value)>;
std::function<Value(Value, Value)> to_combine(const PythonCombine& combine);

/// Calls a Python function for C++, and gives what `convert` makes of its result.
template <typename Convert, typename... Arguments>
auto call_python(nb::handle function, Convert convert, const Arguments&... arguments) {
  std::optional<decltype(convert(function))> result;
  run_callback([&] { result.emplace(convert(function(nb::cast(arguments, nb::rv_policy::copy)...))); });
  return *std::move(result);
}
Value returned_value(nb::handle result);

template <typename Parameters, typename Function, std::size_t... kept>
auto located(Function function, std::index_sequence<kept...> /*unused*/) {
  return [function](std::tuple_element_t<kept, Parameters>... arguments) {
    return std::invoke(function, arguments..., python_line());
  };
}

/// A function whose last parameter is a SourceLocation, as one that passes the Python line there.
template <typename Result, typename... Parameters>
auto located(Result (*function)(Parameters...)) {
  return located<std::tuple<Parameters...>>(function, std::make_index_sequence<sizeof...(Parameters) - 1>());
}
template <typename Result, typename Class, typename... Parameters>
auto located(Result (Class::*method)(Parameters...) const) {
  return located<std::tuple<const Class&, Parameters...>>(method, std::index_sequence_for<Parameters...>());
}
template <typename Result, typename Class, typename... Parameters>
auto located(Result (Class::*method)(Parameters...)) {
  return located<std::tuple<Class&, Parameters...>>(method, std::index_sequence_for<Parameters...>());
}

/// The caster of a parameter that `convert` makes. That gives nothing for an object of the wrong kind. If it
/// throws, the call fails with that error, and not with a list of signatures.
template <typename T, std::optional<T> (*convert)(nb::handle)>
class ConvertingCaster {
 public:
  template <typename>
  using Cast = T&;

  bool from_python(nb::handle source, std::uint32_t /*flags*/,
                   nb::detail::cleanup_list* /*cleanup*/) noexcept {
    try {
      value_ = convert(source);
      return value_.has_value();
    } catch (...) {
      thrown_ = std::current_exception();
      return true;
    }
  }
  template <typename>
  [[nodiscard]] bool can_cast() const noexcept {
    return !thrown_;
  }
  explicit operator T&() {
    if (thrown_) std::rethrow_exception(thrown_);
    return *value_;
  }

 private:
  std::optional<T> value_;
  std::exception_ptr thrown_;
};

/// Python holds a `WithBlocks<T>` wherever C++ takes a T.
template <typename T>
struct WithBlocksCaster : nb::detail::type_caster_base<WithBlocks<T>> {
  template <typename Wanted>
  using Cast = std::conditional_t<std::is_pointer_v<Wanted>, WithBlocks<T>*, WithBlocks<T>&>;
};

}  // namespace wavesmith::python

// NOLINTBEGIN(readability-identifier-naming): nanobind asks for `Name`.
namespace nanobind::detail {

template <>
struct type_caster<wavesmith::Operand>
    : wavesmith::python::ConvertingCaster<wavesmith::Operand, wavesmith::python::to_operand> {
  static constexpr auto Name = const_name("wavesmith._tuples.Operand");
};

template <>
struct type_caster<wavesmith::Builder> : wavesmith::python::WithBlocksCaster<wavesmith::Builder> {};

}  // namespace nanobind::detail
// NOLINTEND(readability-identifier-naming)
