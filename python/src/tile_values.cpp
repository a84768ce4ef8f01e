// Tile and TileVar, the functions of their elements, and those that move elements about.

#include "tile_values.hpp"

#include <bit>

#include <fmt/core.h>

namespace wavesmith::python {
namespace {

Tile map_pair(const TileOperand& a, const TileOperand& b, BinaryOperator apply, bool divides = false) {
  return map({a, b}, [apply](const std::vector<Operand>& x) { return apply(x[0], x[1]); },
             {true, divides ? std::optional(1) : std::nullopt});
}

std::vector<Tile> tiles_of(const std::vector<TileArgument>& arguments) {
  std::vector<Tile> tiles;
  for (const TileArgument& argument : arguments) tiles.push_back(argument.tile);
  return tiles;
}

// As in NumPy, but an int keeps its axis.
Tile subscripted(const TileArgument& x, nb::handle index) {
  const nb::tuple entries =
      nb::isinstance<nb::tuple>(index) ? nb::borrow<nb::tuple>(index) : nb::make_tuple(index);
  if (entries.size() > 2) throw Error(x.where, "a tile has two axes, so it takes two indices at most.");
  Tile tile = x.tile;
  for (std::size_t axis = 0; axis < entries.size(); ++axis) {
    const Shape shape = tile.shape();
    const int size = axis == 0 ? shape.rows : shape.columns;
    const auto range = [&](int first, int count) {
      return axis == 0 ? slice({tile, x.where}, {first, 0}, {count, shape.columns})
                       : slice({tile, x.where}, {0, first}, {shape.rows, count});
    };
    if (int at = 0; nb::try_cast(entries[axis], at)) {
      tile = range(at < 0 ? at + size : at, 1);
      continue;
    }
    if (!nb::isinstance<nb::slice>(entries[axis])) {
      throw Error(
          x.where,
          fmt::format("a tile's index is a Python int or a slice, not {}.\n  To pick by a Value, mask "
                      "with `where` and `sum`.",
                      type_name_of(entries[axis])));
    }
    const auto [first, stop, step, length] = nb::borrow<nb::slice>(entries[axis]).compute(size);
    const auto count = static_cast<int>(length);
    if (step < 1 || first / step * step + count * step > size)
      throw Error(x.where,
                  "a slice of a tile needs a positive step, and the tile must hold its last step whole.");
    tile = range(static_cast<int>(first / step * step), static_cast<int>(count * step));
    if (step > 1)
      tile = split({tile, x.where}, static_cast<int>(step), static_cast<Axis>(axis))[first % step];
  }
  return tile;
}

void bind_tile_operators(nb::module_& m, nb::class_<TileVar>& var) {
  for (const NamedOperator& named : arithmetic_operators()) {
    const std::string_view name = named.name;
    const auto apply = [function = named.apply, divides = name == "floordiv" || name == "mod"](
                           const TileOperand& a, const TileOperand& b) {
      return map_pair(a, b, function, divides);
    };
    def_tile_method(
        m, fmt::format("__{}__", name),
        [=](const TileArgument& self, const TileOperand& other) { return apply(self, other); },
        nb::is_operator());
    def_tile_method(
        m, fmt::format("__r{}__", name),
        [=](const TileArgument& self, const TileOperand& other) { return apply(other, self); },
        nb::is_operator());
    var.def(
        fmt::format("__i{}__", name).c_str(),
        [=](TileVar& self, const TileOperand& other) -> TileVar& {
          return self = {apply({self, other.where()}, other), other.where()};
        },
        nb::is_operator(), nb::rv_policy::none);
  }
  using Comparison = Tile (*)(const TileArgument&, const TileOperand&);
  const std::array<std::pair<const char*, Comparison>, 6> comparisons = {
      {{"__lt__", operator<},
        {"__le__", operator<= },
         {"__gt__", operator> },
          {"__ge__", operator>= }, {"__eq__", operator== }, {"__ne__", operator!= } } };
  // These are no `is_operator`, or Python would find a tile unequal to anything that is no operand.
  for (const auto& [name, compare] : comparisons) def_tile_method(m, name, compare);
  def_tile_method(m, "__neg__", [](const TileArgument& self) { return -self; });
  def_tile_method(m, "__invert__", [](const TileArgument& self) { return ~self; });
  def_tile_method(m, "__abs__", [](const TileArgument& self) { return abs(self); });
  def_tile_method(m, "__getitem__", &subscripted,
                  nb::sig("def __getitem__(self, index: int | builtins.slice | tuple[int | builtins.slice, "
                          "...], /) -> Tile"));
  def_tile_method(m, "__hash__", [](nb::handle self) { return std::bit_cast<std::intptr_t>(self.ptr()); });
  def_tile_method(m, "__bool__", [](nb::handle /*self*/) -> bool {
    throw Error(python_line(),
                "a tile is known only on the device, so Python cannot test it.\n"
                "  For each element, write `ws.where`, `&`, `|` and `~`. To branch, reduce it and take its "
                "`scalar()`.");
  });
  def_tile_method(
      m, "__iter__",
      [](nb::handle /*self*/) {
        throw Error(python_line(),
                    "a tile is one value, which Python cannot iterate over.\n  Slice it: `tile[i, :]`.");
      },
      nb::sig("def __iter__(self) -> typing.NoReturn"));
}

template <typename Held>
void bind_tile_properties(nb::class_<Held>& type) {
  type.def_prop_ro(
          "shape",
          [](const Held& self) { return named_tuple("Shape", self.shape().rows, self.shape().columns); },
          nb::sig("def shape(self, /) -> wavesmith._tuples.Shape"))
      .def_prop_ro("element", &Held::element)
      .def_prop_ro("dtype", &Held::element)
      .def_prop_ro("layout", [](const Held& self) { return TileArgument(self, python_line()).tile.layout(); })
      .def_prop_ro("T", [](const Held& self) { return transpose({self, python_line()}); })
      .def("__repr__", [](const Held& self) {
        return fmt::format("<{} {}×{} of {}>", std::is_same_v<Held, Tile> ? "Tile" : "TileVar",
                           self.shape().rows, self.shape().columns, name_of(self.element()));
      });
  type.attr("__array_ufunc__") = nb::none();  // So that a NumPy number on the left leaves the operator to us.
}

void bind_tile_classes(nb::module_& m) {
  nb::class_<Tile> tile(m, "Tile",
                        "A matrix spread over the registers of the whole block. It never changes.");
  nb::class_<TileVar> var(
      m, "TileVar",
      "A variable that holds tiles. Assign to it with `v.value = x`, or `v += x` and the like.");
  tile.def(
      "__init__",
      [](Tile* self, const RegisterTile& registers, std::optional<Shape> shape) {
        new (self) Tile(registers, shape, python_line());
      },
      "registers"_a, "shape"_a = nb::none());
  var.def_prop_rw(
      "value", [](const TileVar& self) { return self.value(python_line()); },
      [](TileVar& self, const TileOperand& next) { self = next; },
      "What it holds at this point of the kernel.");
  bind_tile_properties(tile);
  bind_tile_properties(var);
  bind_tile_operators(m, var);
  def_tile_method(
      m, "convert",
      [](const TileArgument& self, const Layout& layout) { return self.tile.convert(layout, self.where); },
      "layout"_a);
  def_tile_method(
      m, "registers",
      [](const TileArgument& self, const std::optional<Layout>& layout) {
        return self.tile.registers(layout, self.where);
      },
      "layout"_a = nb::none());
  def_tile_method(
      m, "scalar", [](const TileArgument& self) { return self.tile.scalar(self.where); },
      "The element of a 1×1 tile, as a Value.");
  def_tile_method(
      m, "to", [](const TileArgument& self, Scalar element) { return cast(self, element); }, "element"_a,
      "`cast`");
  def_tile_method(m, "reshape", &reshape, "shape"_a);
  nb::cpp_function_def([](const Builder& b, const TileArgument& initial) { return b.var(initial); },
                       nb::scope(m.attr("Builder")), nb::name("var"), nb::is_method(), "initial"_a);
  m.def("_is_in_scope", [](const Tile& held) {
    try {
      return !cast(held, held.element()).empty();
    } catch (const Error&) {
      return false;
    }
  });
}

void bind_tile_makers(nb::module_& m) {
  m.def(
      "iota", [](Shape shape, AnyAxis axis) { return iota(builder_for(), shape, axis, python_line()); },
      "shape"_a, "axis"_a, "Each element is its own i32 row (axis 0) or column (axis 1).");
  m.def(
      "full",
      [](Shape shape, const Operand& value, std::optional<Scalar> element) {
        return full(builder_for({value}), shape, value, element);
      },
      "shape"_a, "value"_a, "element"_a = nb::none());
  m.def(
      "zeros",
      [](Shape shape, Scalar element) { return zeros(builder_for(), shape, element, python_line()); },
      "shape"_a, "element"_a = f32);
  using Random = Tile (*)(const Builder&, const Operand&, const Cell<Operand>&, Shape);
  for (const auto& [name, make] :
       {std::pair<const char*, Random>("randint", randint), {"rand", rand}, {"randn", randn}}) {
    m.def(
        name,
        [make = make](const Operand& seed, const Cell<Operand>& index, Shape shape) {
          return make(builder_for({seed, index.row, index.column}), seed, index, shape);
        },
        "seed"_a, "index"_a, "shape"_a,
        "A tile of the endless random matrix that `seed` names. `index` counts whole tiles.");
  }
  m.def(
      "philox",
      [](const std::vector<Operand>& counter, const std::vector<Operand>& key) {
        if (counter.size() != 4 || key.size() != 2)
          throw Error(python_line(), "Philox has a counter of four words and a key of two.");
        std::vector<TileOperand> given(counter.begin(), counter.end());
        given.insert(given.end(), key.begin(), key.end());
        const Builder b = builder_for(given);
        const auto word = [&](const Operand& x) {
          return x.value() != nullptr ? *x.value() : b.constant(u32, x);
        };
        const auto words = philox({word(counter[0]), word(counter[1]), word(counter[2]), word(counter[3])},
                                  {word(key[0]), word(key[1])}, python_line());
        return std::vector(words.begin(), words.end());
      },
      "counter"_a, "key"_a, "Philox4x32-10, of u32 scalars or vectors.");
}

// Gives each function of Values an overload for tiles.
void bind_tile_math(nb::module_& m) {
  using Unary = Tile (*)(const TileArgument&);
  // clang-format off
  const std::initializer_list<std::pair<const char*, Unary>> unary = {
      {"abs", abs}, {"popcount", popcount}, {"clz", clz}, {"isnan", isnan}, {"isinf", isinf}, {"floor", floor},
      {"ceil", ceil}, {"round_even", round_even}, {"sqrt", sqrt}, {"exp2", exp2}, {"exp", exp}, {"log", log},
      {"log2", log2}, {"rsqrt", rsqrt}, {"tanh", tanh}, {"erf", erf}, {"sin", sin}, {"cos", cos},
      {"fast_exp2", fast_exp2}, {"fast_sigmoid", fast_sigmoid}, {"fast_exp", fast_exp}, {"fast_log2", fast_log2},
      {"fast_log", fast_log}, {"fast_sqrt", fast_sqrt}, {"fast_rsqrt", fast_rsqrt},
      {"fast_reciprocal", fast_reciprocal}};
  // clang-format on
  for (const auto& [name, function] : unary) m.def(name, function, "x"_a);

  const auto binary = [&](const char* name, BinaryOperator function, bool divides = false,
                          const char* first = "a", const char* second = "b") {
    m.def(
        name, [=](const TileOperand& a, const TileOperand& b) { return map_pair(a, b, function, divides); },
        nb::arg(first), nb::arg(second));
  };
  for (const auto& [name, long_name, function] :
       {std::tuple<const char*, const char*, BinaryOperator>("min", "minimum", min),
        {"max", "maximum", max}}) {
    // NumPy would take such an int for an axis.
    m.def(
        name,
        [name = name, long_name = long_name, function = function](const TileArgument& a, const nb::int_& b) {
          if (int axis = 0; !PyBool_Check(b.ptr()) && nb::try_cast(b, axis) && axis >= -2 && axis <= 1) {
            throw Error(
                python_line(),
                fmt::format(
                    "`ws.{0}(tile, {2})` could mean an axis or a number.\n  To reduce, write `axis={2}`. To "
                    "compare each element, write `ws.{1}(tile, {2})`, or {2}.0 for floats.",
                    name, long_name, axis));
          }
          return map_pair(a, operand_for("the second operand", b), function, false);
        },
        "a"_a, "b"_a);
    binary(name, function);
    m.def(long_name, function, "a"_a, "b"_a, "Of each pair of elements. Of floats, NaN loses to a number.");
    binary(long_name, function);
  }
  binary("mul_hi", mul_hi);
  binary("fast_divide", fast_divide);
  binary("pow", pow, false, "base", "exponent");
  binary("truncated_div", operator/, true);
  binary("truncated_mod", operator%, true);
  binary("ceil_div", ceil_div, true, "count", "size");

  using Ternary = Value (*)(const Operand&, const Operand&, const Operand&);
  const auto ternary = [&](const char* name, Ternary function, const char* first, const char* second,
                           const char* third) {
    m.def(
        name,
        [=](const TileOperand& a, const TileOperand& b, const TileOperand& c) {
          return map({a, b, c}, [=](const std::vector<Operand>& x) { return function(x[0], x[1], x[2]); },
                     {true});
        },
        nb::arg(first), nb::arg(second), nb::arg(third));
  };
  m.def("where", static_cast<Ternary>(select), "condition"_a, "if_true"_a, "if_false"_a, "`select`");
  ternary("where", select, "condition", "if_true", "if_false");
  ternary("select", select, "condition", "if_true", "if_false");
  ternary("fma", fma, "a", "b", "c");
  ternary("permute_bytes", permute_bytes, "low", "high", "selector");

  m.def("cast", static_cast<Tile (*)(const TileArgument&, Scalar)>(cast), "value"_a, "to"_a);
  m.def("bitcast", static_cast<Tile (*)(const TileArgument&, Scalar)>(bitcast), "value"_a, "to"_a);
  m.def(
      "map",
      [](const nb::callable& function, const nb::args& objects) {
        std::vector<TileOperand> operands;
        for (const nb::handle object : objects)
          operands.push_back(to_tile_argument(object) ? *to_tile_operand(object)
                                                      : operand_for("what is no tile", object));
        return map(operands, [&](const std::vector<Operand>& slots) {
          Value result;
          run_callback([&] {
            nb::list arguments;
            for (std::size_t i = 0; i < slots.size(); ++i)
              arguments.append(operands[i].tile() != nullptr
                                   ? nb::cast(*slots[i].value(), nb::rv_policy::copy)
                                   : nb::borrow(objects[i]));
            result = returned_value(function(*arguments));
          });
          return result;
        });
      },
      "function"_a, "operands"_a,
      nb::sig("def map(function: collections.abc.Callable[..., Value], *operands: "
              "wavesmith._tuples.TileOperand) -> Tile"),
      "Applies a function of Values to each element. It gets a vector for each tile.");
}

void bind_tile_moves(nb::module_& m) {
  m.def("broadcast", &broadcast, "x"_a, "shape"_a);
  m.def("transpose", &transpose, "x"_a);
  m.def("reshape", &reshape, "x"_a, "shape"_a, "The same elements in row-major order.");
  m.def(
      "join",
      [](const std::vector<TileArgument>& parts, AnyAxis axis) {
        return join(tiles_of(parts), axis, python_line());
      },
      "parts"_a, "axis"_a, "One after another along the axis.");
  m.def(
      "interleave",
      [](const std::vector<TileArgument>& parts, AnyAxis axis) {
        return interleave(tiles_of(parts), axis, python_line());
      },
      "parts"_a, "axis"_a, "Element i along the axis comes from part i % len(parts).");
  m.def(
      "split", [](const TileArgument& x, int parts, AnyAxis axis) { return split(x, parts, axis); }, "x"_a,
      "parts"_a, "axis"_a, "The inverse of `interleave`.");
  m.def(
      "unpack4",
      [](const TileArgument& packed, Format4 format, Scalar to, AnyAxis axis) {
        return unpack4(packed, format, to, axis);
      },
      "packed"_a, "format"_a, "to"_a, "axis"_a = 1);
  m.def(
      "pack4",
      [](const TileArgument& values, Format4 format, AnyAxis axis) { return pack4(values, format, axis); },
      "values"_a, "format"_a, "axis"_a = 1);
}

}  // namespace

std::optional<AnyAxis> to_axis(nb::handle object) {
  if (Axis axis{}; nb::try_cast(object, axis, false)) return AnyAxis{axis};
  int number = 0;
  if (!nb::try_cast(object, number)) return std::nullopt;
  if (number < -2 || number > 1)
    throw Error(
        python_line(),
        fmt::format("a tile has no axis {}.\n  Its rows are axis 0, and its columns axis 1.", number));
  return AnyAxis{number % 2 == 0 ? Axis::row : Axis::column};
}

std::optional<TileArgument> to_tile_argument(nb::handle object) {
  if (nb::isinstance<Tile>(object)) return TileArgument(nb::cast<const Tile&>(object), python_line());
  if (nb::isinstance<TileVar>(object)) return TileArgument(nb::cast<const TileVar&>(object), python_line());
  return std::nullopt;
}

std::optional<TileOperand> to_tile_operand(nb::handle object) {
  if (const std::optional<TileArgument> tile = to_tile_argument(object)) return *tile;
  if (const std::optional<Operand> scalar = to_operand(object)) return *scalar;
  return std::nullopt;
}

Builder builder_for(const std::vector<TileOperand>& operands) {
  for (const TileOperand& operand : operands) {
    if (std::optional<Builder> owner = owner_of(operand)) return *std::move(owner);
  }
  return static_cast<Builder>(current_builder());
}

void bind_tile_values(nb::module_& m) {
  bind_tile_classes(m);
  bind_tile_makers(m);
  bind_tile_math(m);
  bind_tile_moves(m);
  bind_tile_memory(m);
  bind_tile_collectives(m);
}

}  // namespace wavesmith::python
