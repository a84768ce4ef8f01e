// Value and Var. Where an operator of Python's means something else than C++'s, it keeps Python's meaning or
// is an error.

#include <bit>

#include <fmt/core.h>

#include "recording.hpp"
#include "wavesmith/tile/tile.hpp"

namespace wavesmith::python {
namespace {

// C++'s operators would name a line of this file for the values between them.
Operand python_operand(const Value& value) { return {value, python_line()}; }

// One side of an operator is always a Value.
Type common_type(const Operand& a, const Operand& b) {
  if (a.value() == nullptr || b.value() == nullptr) return (a.value() != nullptr ? a : b).value()->type();
  const Type first = a.value()->type();
  const Type second = b.value()->type();
  const bool widens = is_integer(first.element) && is_integer(second.element) &&
                      bit_width(first.element) < bit_width(second.element);
  return widens && first.is_number() ? second : first;
}

Value true_divide(const Operand& a, const Operand& b) {
  if (const Type type = common_type(a, b); type.is_number() && is_integer(type.element)) {
    throw Error(a.where(), fmt::format("in Python `/` gives a float, and these are {}.\n"
                                       "  Write `//`, which rounds down, or `cast` both to a float type.",
                                       type.to_string()));
  }
  return a / b;
}

void require_integers(const char* symbol, const Operand& a, const Operand& b) {
  if (const Type type = common_type(a, b); !type.is_number() || !is_integer(type.element)) {
    throw Error(a.where(), fmt::format("`{}` takes integers, not {}.\n  For floats, write `floor(a / b)`.",
                                       symbol, type.to_string()));
  }
}

std::optional<int> exact_log2(const Operand& divisor, Type type) {
  const std::int64_t known = known_integer(divisor).value_or(0);
  const bool has_the_type = divisor.literal() != nullptr
                                ? divisor.literal()->bits_as(type.element).has_value()
                                : divisor.value()->type() == type;
  if (!has_the_type || known <= 0 || !std::has_single_bit(static_cast<std::uint64_t>(known)))
    return std::nullopt;
  return std::countr_zero(static_cast<std::uint64_t>(known));
}

// Whether a division that rounded toward zero, and left this remainder, rounded up.
Operand rounded_up(const Operand& remainder, const Operand& divisor) {
  if (known_integer(divisor).value_or(0) > 0) return {remainder < 0, divisor.where()};
  const Operand signs_differ = {Operand(remainder ^ divisor, divisor.where()) < 0, divisor.where()};
  return {signs_differ && (remainder != 0), divisor.where()};
}

Value floor_divide(const Operand& a, const Operand& b) {
  require_integers("//", a, b);
  const Type type = common_type(a, b);
  if (!is_signed_integer(type.element)) return a / b;
  if (const auto bits = exact_log2(b, type); bits && a.value() != nullptr && a.value()->type() == type)
    return a >> *bits;
  return Operand(a / b, a.where()) - cast(rounded_up({a % b, a.where()}, b), type.element);
}

Value floor_modulo(const Operand& a, const Operand& b) {
  require_integers("%", a, b);
  const Type type = common_type(a, b);
  if (!is_signed_integer(type.element)) return a % b;
  if (const auto bits = exact_log2(b, type); bits && a.value() != nullptr && a.value()->type() == type)
    return a & ((1LL << *bits) - 1);
  const Operand remainder(a % b, a.where());
  return select(rounded_up(remainder, b), remainder + b, remainder);
}

constexpr std::array<NamedOperator, 12> arithmetic = {
    {{"pow", pow},
     {"add", operator+ },
      {"sub", operator- },
       {"mul", operator* }, {"truediv", true_divide}, {"floordiv", floor_divide}, {"mod", floor_modulo},
        {"and", operator& },
         {"or", operator| }, {"xor", operator^ }, {"lshift", operator<< }, {"rshift", operator>> } } };
constexpr std::array<NamedOperator, 4> orderings = {
    {{"lt", operator<}, {"le", operator<= }, {"gt", operator> }, {"ge", operator>= } } };
constexpr std::array<NamedOperator, 2> equalities = {{{"eq", operator== }, {"ne", operator!= } } };

int vector_length(const Operand& vector) {
  const Type type = vector.value()->type();
  if (type.is_number()) return type.length;
  throw Error(vector.where(),
              fmt::format("only a vector has elements, and this is {}.\n"
                          "  For memory, write `b.load(pointer + i)` and `b.store(pointer + i, x)`.",
                          type.to_string()));
}

Value elements_of(const Operand& vector, nb::handle index) {
  const int length = vector_length(vector);
  if (nb::isinstance<nb::slice>(index)) {
    const auto [first, stop, step, count] = nb::borrow<nb::slice>(index).compute(length);
    if (step != 1)
      throw Error(vector.where(), "a slice of a vector has the step 1.\n  Join others with `concat`.");
    return slice(vector, static_cast<int>(first), static_cast<int>(count));
  }
  const Py_ssize_t position = PyNumber_AsSsize_t(index.ptr(), PyExc_IndexError);
  if (position == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  if (position < -length || position >= length) {
    const Error error(vector.where(),
                      fmt::format("{} has no element {}.", vector.value()->type().to_string(), position));
    throw nb::index_error(error.what());
  }
  return slice(vector, static_cast<int>(position < 0 ? position + length : position), 1);
}

// Value and Var share these, so they are defined on a class's handle, and take `self` as an Operand.
template <typename Function, typename... Extra>
void def_method(nb::handle type, const std::string& name, Function function, const Extra&... extra) {
  nb::cpp_function_def(function, nb::scope(type), nb::name(name.c_str()), nb::is_method(), extra...);
}

Operand self_operand(nb::handle self) {
  const Operand operand = operand_for("self", self);
  return python_operand(value_of(operand));
}

void def_operator(nb::handle type, const std::string& name, BinaryOperator apply, bool is_reflected) {
  def_method(
      type, fmt::format("__{}__", name),
      [=](nb::handle self, const Operand& other) {
        return is_reflected ? apply(other, self_operand(self)) : apply(self_operand(self), other);
      },
      nb::is_operator());
}

void def_refusals(nb::handle type) {
  def_method(type, "__bool__", [](nb::handle /*self*/) -> bool {
    throw Error(
        python_line(),
        "a Value is known only on the device, so Python cannot test it.\n"
        "  For `if c:` write `with b.when(c):`, and for `while c:` write `with b.while_loop(lambda: c):`.\n"
        "  For `and`, `or` and `not` write `&`, `|` and `~`; for `a < x < b` write `(a < x) & (x < b)`.\n"
        "  For `x if c else y`, `min` and `max` write `ws.select(c, x, y)`, `ws.min` and `ws.max`.");
  });
  // `int`, `float`, `range`, `math` and a list's index all ask for this.
  def_method(
      type, "__index__",
      [](nb::handle /*self*/) {
        throw Error(
            python_line(),
            "a Value is known only on the device, and Python needs a number now.\n"
            "  For `for i in range(n):` write `with b.for_range(0, n) as i:`. For `int`, `float` and `math` "
            "write `ws.cast`, `ws.sqrt` and so on.\n"
            "  An index into a list or a vector must be a Python int.");
      },
      nb::sig("def __index__(self) -> typing.NoReturn"));
}

void def_operators(nb::handle type) {
  for (const auto& [name, apply] : arithmetic) {
    def_operator(type, name, apply, false);
    def_operator(type, fmt::format("r{}", name), apply, true);
  }
  for (const auto& [name, apply] : orderings) def_operator(type, name, apply, false);
  for (const NamedOperator& equality : equalities) {
    // Left to itself, Python would find a Value unequal to anything that is no operand.
    const auto compare = [apply = equality.apply](nb::handle self,
                                                  nb::handle other) -> nb::typed<nb::object, Value> {
      if (nb::isinstance<Tile>(other) || nb::isinstance<TileVar>(other)) return nb::not_implemented();
      return nb::cast(apply(self_operand(self), operand_for("the other side", other)));
    };
    def_method(type, fmt::format("__{}__", equality.name), compare, "other"_a.none());
  }
  def_method(type, "__neg__", [](nb::handle self) { return -self_operand(self); });
  def_method(type, "__invert__", [](nb::handle self) { return ~self_operand(self); });
  def_method(type, "__abs__", [](nb::handle self) { return abs(self_operand(self)); });
  def_method(type, "__len__", [](nb::handle self) { return vector_length(self_operand(self)); });
  def_method(
      type, "__getitem__",
      [](nb::handle self, nb::handle index) { return elements_of(self_operand(self), index); },
      nb::sig("def __getitem__(self, index: int | builtins.slice, /) -> Value"));
  def_method(type, "__hash__", [](nb::handle self) { return std::bit_cast<std::intptr_t>(self.ptr()); });
  def_method(type, "__repr__", [](nb::handle self) {
    return fmt::format("<{} of {}>", type_name_of(self), self_operand(self).value()->type().to_string());
  });
  def_refusals(type);
  type.attr("__array_ufunc__") = nb::none();  // So that a NumPy number on the left leaves the operator to us.
}

// A conversion to its own type records nothing, but checks that the value may be used here.
bool is_in_scope(const Operand& value) {
  try {
    const Type type = value_of(value).type();
    type.is_pointer() ? bitcast(value, type) : cast(value, type.element);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

std::span<const NamedOperator> arithmetic_operators() { return arithmetic; }

std::optional<Operand> to_operand(nb::handle object) {
  if (const Value* value = nullptr; !object.is_none() && nb::try_cast(object, value))
    return python_operand(*value);
  if (const Var* var = nullptr; !object.is_none() && nb::try_cast(object, var))
    return python_operand(var->value());
  const std::optional<Literal> literal = to_literal(object);
  if (!literal) return std::nullopt;
  // An Operand is made of a C++ number, so this finds the one that the literal came from.
  const SourceLocation where = python_line();
  const Scalar type = literal->natural_type();
  const std::uint64_t bits = *literal->bits_as(type == f32 ? f64 : type);
  switch (type) {
    case i1: return Operand(bits != 0, where);
    case i32: return Operand(static_cast<std::int32_t>(bits), where);
    case i64: return Operand(static_cast<std::int64_t>(bits), where);
    case u64: return Operand(bits, where);
    default: return Operand(std::bit_cast<double>(bits), where);
  }
}

Operand operand_for(const char* role, nb::handle object) {
  if (std::optional<Operand> operand = to_operand(object)) return *std::move(operand);
  throw Error(python_line(),
              fmt::format("{} must be a Value, a Var or a number, not {}.", role, type_name_of(object)));
}

Value value_of(const std::optional<Operand>& operand) {
  if (!operand) return {};
  if (operand->value() != nullptr) return *operand->value();
  throw Error(operand->where(),
              fmt::format("a Value is needed here, not the number {}.\n  Make one with `b.constant`.",
                          operand->literal()->to_string()));
}

std::vector<Value> values_of(const std::vector<Operand>& operands) {
  std::vector<Value> values;
  for (const Operand& operand : operands) values.push_back(value_of(operand));
  return values;
}

int host_integer(const Operand& operand) {
  const auto bits = operand.literal() != nullptr ? operand.literal()->bits_as(i32) : std::nullopt;
  if (!bits) throw Error(operand.where(), "a Python int of 32 bits is needed here.");
  return static_cast<std::int32_t>(*bits);
}

Value returned_value(nb::handle result) { return value_of(operand_for("the function's result", result)); }

std::function<Value(Value, Value)> to_combine(const PythonCombine& combine) {
  return [&combine](const Value& a, const Value& b) { return call_python(combine, returned_value, a, b); };
}

void bind_values(nb::module_& m) {
  m.def("_is_in_scope", &is_in_scope);
  nb::class_<Value> value(m, "Value", "Something that each thread of a kernel computes. It never changes.");
  value.def_prop_ro("type", &Value::type);
  def_operators(value);

  nb::class_<Var> var(m, "Var",
                      "A variable of a kernel. Assign to it with `v.value = x`, or `v += x` and the like.");
  var.def_prop_ro("type", [](const Var& self) { return self.value().type(); })
      .def_prop_rw(
          "value", &Var::value, [](Var& self, const Operand& next) { self = next; },
          "What it holds at this point of the kernel.");
  def_operators(var);
  for (const NamedOperator& named : arithmetic) {
    var.def(
        fmt::format("__i{}__", named.name).c_str(),
        [apply = named.apply](Var& self, const Operand& other) -> Var& {
          return self = python_operand(apply(python_operand(self), other));
        },
        nb::is_operator(), nb::rv_policy::none);
  }
}

}  // namespace wavesmith::python
