// The functions of values: maths, casts, vectors, the lanes of a wave, and inline assembly.

#include <fmt/core.h>

#include "recording.hpp"
#include "wavesmith/builder/assembly.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/microscaling.hpp"
#include "wavesmith/builder/streaming.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::python {
namespace {

void bind_math(nb::module_& m) {
  const auto unary = [&](const char* name, Value (*function)(const Operand&)) {
    m.def(name, function, "x"_a);
  };
  unary("abs", abs);
  unary("popcount", popcount);
  unary("clz", clz);
  unary("isnan", isnan);
  unary("isinf", isinf);
  unary("floor", floor);
  unary("ceil", ceil);
  unary("round_even", round_even);
  unary("sqrt", sqrt);
  unary("exp2", exp2);
  unary("exp", exp);
  unary("log", log);
  unary("log2", log2);
  unary("rsqrt", rsqrt);
  unary("tanh", tanh);
  unary("erf", erf);
  unary("sin", sin);
  unary("cos", cos);
  unary("fast_exp2", fast_exp2);
  unary("fast_exp", fast_exp);
  unary("fast_log2", fast_log2);
  unary("fast_log", fast_log);
  unary("fast_sqrt", fast_sqrt);
  unary("fast_rsqrt", fast_rsqrt);
  unary("fast_reciprocal", fast_reciprocal);
  unary("fast_sigmoid", fast_sigmoid);

  using Binary = Value (*)(const Operand&, const Operand&);
  const auto binary = [&](const char* name, Binary function, const char* text) {
    m.def(name, function, "a"_a, "b"_a, text);
  };
  binary("min", min, "Of floats, NaN loses to a number.");
  binary("max", max, "Of floats, NaN loses to a number.");
  binary("mul_hi", mul_hi, "The upper half of two integers' full product.");
  binary("fast_divide", fast_divide, "a * fast_reciprocal(b).");
  m.def("pow", static_cast<Binary>(pow), "base"_a, "exponent"_a, "As C's `pow`, within 4 ulp.");
  m.def("permute_bytes",
        static_cast<Value (*)(const Operand&, const Operand&, const Operand&)>(permute_bytes), "low"_a,
        "high"_a, "selector"_a,
        "Each hex digit of the selector names a byte: 0 to 3 of `low`, or 4 to 7 of `high`.");
  binary("truncated_div", operator/, "C++'s `/` of integers, which rounds toward zero.");
  binary("truncated_mod", operator%, "C++'s `%`, which has the sign of `a`.");
  m.def("fma", static_cast<Value (*)(const Operand&, const Operand&, const Operand&)>(fma), "a"_a, "b"_a,
        "c"_a);

  m.def(
      "ceil_div", [](std::int64_t count, std::int64_t size) { return ceil_div(count, size, python_line()); },
      "count"_a, "size"_a, "The quotient rounded toward plus infinity.");
  m.def("ceil_div", static_cast<Binary>(ceil_div), "count"_a, "size"_a);
}

void bind_conversions(nb::module_& m) {
  m.def("select", static_cast<Value (*)(const Operand&, const Operand&, const Operand&)>(select),
        "condition"_a, "if_true"_a, "if_false"_a);
  m.def("cast", static_cast<Value (*)(const Operand&, Scalar)>(cast), "value"_a, "to"_a,
        "Converts each element.");
  m.def("bitcast", static_cast<Value (*)(const Operand&, Type)>(bitcast), "value"_a, "to"_a,
        nb::sig("def bitcast(value: wavesmith._tuples.Operand, to: Type | Scalar) -> Value"),
        "The same bytes as another type of the same size.");
  m.def(
      "concat", [](const std::vector<Operand>& parts) { return concat(values_of(parts), python_line()); },
      "parts"_a, "Joins scalars and vectors of one element type into a vector.");
  nb::enum_<Format4>(m, "Format4",
                     "The formats of four bits. Two lie in a byte, the earlier in its low half.")
      .value("int4", Format4::int4)
      .value("uint4", Format4::uint4)
      .value("e2m1", Format4::e2m1);
  m.def("unpack4", static_cast<Value (*)(const Operand&, Format4, Scalar)>(unpack4), "packed"_a, "format"_a,
        "to"_a, "The 4-bit numbers in integers, lowest first, as f16, bf16 or f32.");
  m.def("pack4", static_cast<Value (*)(const Operand&, Format4)>(pack4), "values"_a, "format"_a,
        "An even number of floats as half as many u8. It rounds to nearest even and saturates.");
  m.def("address_of", &address_of, "pointer"_a, "A global pointer as u64, or a shared one as u32.");
  m.def("known_integer", &known_integer, "value"_a,
        "The value of an integer that is known while the kernel is built.");
}

void bind_wave(nb::module_& m) {
  m.def("shuffle", &shuffle, "value"_a, "lane"_a);
  m.def("shuffle_xor", &shuffle_xor, "value"_a, "mask"_a);
  m.def("shuffle_up", &shuffle_up, "value"_a, "distance"_a, "width"_a = 0,
        "The value of the lane `distance` below, within groups of `width` lanes; else the lane's own.");
  m.def("shuffle_down", &shuffle_down, "value"_a, "distance"_a, "width"_a = 0,
        "The value of the lane `distance` above, within groups of `width` lanes; else the lane's own.");
  m.def("ballot", &ballot, "condition"_a, "A u64 with a bit set for each lane where the condition holds.");
  m.def("uniform", &uniform, "value"_a, "Tells the compiler that a number is the same in every lane.");
  m.def(
      "wave_reduce",
      [](const Operand& value, const PythonCombine& combine) {
        return wave_reduce(value, to_combine(combine));
      },
      "value"_a, "combine"_a,
      "Combines the values of all lanes, in a fixed order, and gives each lane the result.");
  m.def("mma", &mma, "instruction"_a, "a"_a, "b"_a, "sums"_a);
}

using Meaning = nb::typed<nb::callable, std::vector<Operand>()>;

std::vector<Value> returned_values(nb::handle result) {
  if (!nb::isinstance<nb::list>(result) && !nb::isinstance<nb::tuple>(result)) {
    throw Error(python_line(),
                fmt::format("`meaning` must return a list of Values, not {}.", type_name_of(result)));
  }
  std::vector<Value> values;
  for (const nb::handle item : result) values.push_back(returned_value(item));
  return values;
}

std::vector<Value> record_assembly(const Builder& b, const std::string& text,
                                   const std::vector<AssemblyResult>& results,
                                   const std::vector<AssemblyInput>& inputs, bool side_effects,
                                   bool convergent, const std::optional<Meaning>& meaning) {
  Assembly assembly{text, results, inputs, side_effects, convergent};
  if (meaning) assembly.meaning = [&] { return call_python(*meaning, returned_values); };
  return inline_assembly(b, assembly, python_line());
}

void bind_assembly(nb::module_& m) {
  nb::enum_<Register>(m, "Register")
      .value("vector", Register::vector)
      .value("scalar", Register::scalar)
      .value("accumulator", Register::accumulator);
  nb::class_<AssemblyResult>(m, "AssemblyResult")
      .def(nb::init<Type, Register, std::optional<int>>(), "type"_a, "place"_a = Register::vector,
           "tied_to"_a = nb::none(),
           nb::sig("def __init__(self, type: Type | Scalar, place: Register = ..., tied_to: int | None = "
                   "None) -> None"))
      .def_ro("type", &AssemblyResult::type)
      .def_ro("place", &AssemblyResult::place)
      .def_ro("tied_to", &AssemblyResult::tied_to);
  nb::class_<AssemblyInput>(m, "AssemblyInput")
      .def(
          "__init__",
          [](AssemblyInput* self, const Operand& value, Register place) {
            new (self) AssemblyInput{value_of(value), place};
          },
          "value"_a, "place"_a = Register::vector)
      .def_ro("value", &AssemblyInput::value)
      .def_ro("place", &AssemblyInput::place);
  m.def("inline_assembly", &record_assembly, "b"_a, "text"_a, "results"_a = nb::tuple(),
        "inputs"_a = nb::tuple(), nb::kw_only(), "side_effects"_a = true, "convergent"_a = true,
        "meaning"_a = nb::none(),
        "$0, $1, ... are the results and then the inputs. The simulator runs `meaning` in the text's place.");
}

void bind_microscaling(nb::module_& m) {
  m.def("pack_mx", &pack_mx, "values"_a, "format"_a, "scale"_a);
  m.def("unpack_mxfp4", &unpack_mxfp4, "packed"_a, "scale"_a, "to"_a);
}

void bind_streaming(nb::module_& m) {
  m.def("declare_constant", located(&declare_constant), "pointer_parameter"_a,
        "Promises that no running kernel writes this memory, so that it may be read before the wait.");
  m.def("load_once", &load_once, "pointer"_a, "length"_a = 1, "valid"_a = true);
  m.def("prefetch_to_l2", nb::overload_cast<const Operand&>(&prefetch_to_l2), "pointer"_a);
  m.def("prefetch_to_l2", nb::overload_cast<const Operand&, const Operand&>(&prefetch_to_l2), "pointer"_a,
        "bytes"_a);
}

}  // namespace

void bind_operations(nb::module_& m) {
  bind_math(m);
  bind_conversions(m);
  bind_wave(m);
  bind_assembly(m);
  bind_microscaling(m);
  bind_streaming(m);
}

}  // namespace wavesmith::python
