// Layouts, teams, and tiles in shared memory and in registers.

#include <fmt/core.h>

#include "tile_casters.hpp"
#include "wavesmith/tile/register_math.hpp"

namespace wavesmith::python {
namespace {

nb::object shape_tuple(Shape shape) { return named_tuple("Shape", shape.rows, shape.columns); }

/// Two coordinates, of which one may be a number, as i32 Values.
std::array<Value, 2> device_coordinates(const Operand& first, const Operand& second) {
  const Operand zero((first.value() != nullptr ? first : second) & 0, first.where());
  return {zero + first, zero + second};
}

void require_within(const char* what, std::array<int, 2> given, std::array<int, 2> limits) {
  if (given[0] >= 0 && given[0] < limits[0] && given[1] >= 0 && given[1] < limits[1]) return;
  throw Error(python_line(), fmt::format("({}, {}) lies outside the layout's {}×{} {}.", given[0], given[1],
                                         limits[0], limits[1], what));
}

nb::object layout_element_at(const Layout& layout, const Operand& thread, const Operand& slot) {
  if (thread.value() != nullptr || slot.value() != nullptr) {
    const auto [device_thread, device_slot] = device_coordinates(thread, slot);
    const Cell<Value> cell = layout.element_at(device_thread, device_slot);
    return named_tuple("Cell", cell.row, cell.column);
  }
  const std::array<int, 2> place = {host_integer(thread), host_integer(slot)};
  require_within("threads and slots", place, {layout.threads(), layout.slots()});
  const Cell<int> cell = layout.element_at(place[0], place[1]);
  return named_tuple("Cell", cell.row, cell.column);
}

nb::object layout_place_of(const Layout& layout, const Operand& row, const Operand& column) {
  if (row.value() != nullptr || column.value() != nullptr) {
    const auto [device_row, device_column] = device_coordinates(row, column);
    const Place<Value> place = layout.place_of(device_row, device_column);
    return named_tuple("Place", place.thread, place.slot);
  }
  const std::array<int, 2> cell = {host_integer(row), host_integer(column)};
  require_within("cells", cell, {layout.shape().rows, layout.shape().columns});
  const Place<int> place = layout.place_of(cell[0], cell[1]);
  return named_tuple("Place", place.thread, place.slot);
}

void bind_layout(nb::module_& m) {
  nb::enum_<Axis>(m, "Axis").value("row", Axis::row).value("column", Axis::column);
  nb::class_<LayoutDigit>(m, "LayoutDigit",
                          "One digit of the thread's or the slot's index. A weight of 0 replicates.")
      .def(nb::init<bool, int, Axis, int>(), "is_thread"_a, "count"_a, "axis"_a, "weight"_a)
      .def_ro("is_thread", &LayoutDigit::is_thread)
      .def_ro("count", &LayoutDigit::count)
      .def_ro("axis", &LayoutDigit::axis)
      .def_ro("weight", &LayoutDigit::weight);
  using Bits = std::vector<Cell<int>>;
  nb::class_<Layout>(m, "Layout",
                     "Which thread and slot, or which offset in shared memory, holds each element.")
      .def(
          "__init__",
          [](Layout* self, const Bits& thread_bits, const Bits& slot_bits) {
            new (self) Layout(thread_bits, slot_bits, python_line());
          },
          "thread_bits"_a = nb::tuple(), "slot_bits"_a = nb::tuple())
      .def("repeat_slots", &Layout::repeat_slots, "count"_a, "axis"_a)
      .def("repeat_threads", &Layout::repeat_threads, "count"_a, "axis"_a)
      .def("replicate_threads", &Layout::replicate_threads, "count"_a)
      .def_static("of_digits", located(&Layout::of_digits), "digits"_a)
      .def_prop_ro("digits", &Layout::digits)
      .def("__eq__", &Layout::operator==, nb::is_operator())
      .def("__hash__", [](const Layout& layout) { return nb::hash(shape_tuple(layout.shape())); })
      .def("__repr__", [](const Layout& layout) { return fmt::format("<Layout {}>", layout.to_string()); })
      .def("padded_to", &Layout::padded_to, "slots"_a)
      .def("transposed", &Layout::transposed)
      .def_prop_ro(
          "shape", [](const Layout& layout) { return shape_tuple(layout.shape()); },
          nb::sig("def shape(self, /) -> wavesmith._tuples.Shape"))
      .def_prop_ro(
          "period", [](const Layout& layout) { return shape_tuple(layout.period()); },
          nb::sig("def period(self, /) -> wavesmith._tuples.Shape"))
      .def_prop_ro("threads", &Layout::threads)
      .def_prop_ro("slots", &Layout::slots)
      .def_prop_ro("run", &Layout::run)
      .def_prop_ro("is_separable", &Layout::is_separable)
      .def("element_at", &layout_element_at, "thread"_a, "slot"_a,
           nb::sig(
               "def element_at(self, thread: wavesmith._tuples.Operand, slot: wavesmith._tuples.Operand) -> "
               "wavesmith._tuples.Cell"))
      .def("place_of", &layout_place_of, "row"_a, "column"_a,
           nb::sig("def place_of(self, row: wavesmith._tuples.Operand, column: wavesmith._tuples.Operand) -> "
                   "wavesmith._tuples.Place"));

  const Team block;
  nb::class_<Team>(m, "Team", "The threads that do a job together. The default is the whole block.")
      .def(nb::init<int, int, int, int>(), "first_thread"_a = block.first_thread, "threads"_a = block.threads,
           "barrier"_a = block.barrier, "copies"_a = block.copies)
      .def_ro("first_thread", &Team::first_thread)
      .def_ro("threads", &Team::threads)
      .def_ro("barrier", &Team::barrier)
      .def_ro("copies", &Team::copies)
      .def("size", located(&Team::size), "b"_a)
      .def("thread", located(&Team::thread), "b"_a)
      .def("sync", located(&Team::sync), "b"_a);
}

void bind_shared_tile(nb::module_& m) {
  nb::class_<SharedFormat>(m, "SharedFormat", "How a tile lies in shared memory.")
      .def(nb::init<Scalar, Shape, bool, std::optional<int>, bool, std::vector<int>>(), "element"_a,
           "shape"_a, nb::kw_only(), "transposed"_a = false, "swizzle_bytes"_a = nb::none(),
           "padded"_a = false, "row_bit_flips"_a = nb::tuple())
      .def_ro("element", &SharedFormat::element)
      .def_prop_ro(
          "shape", [](const SharedFormat& format) { return shape_tuple(format.shape); },
          nb::sig("def shape(self, /) -> wavesmith._tuples.Shape"))
      .def_ro("transposed", &SharedFormat::transposed)
      .def_ro("swizzle_bytes", &SharedFormat::swizzle_bytes)
      .def_ro("padded", &SharedFormat::padded)
      .def_ro("row_bit_flips", &SharedFormat::row_bit_flips)
      .def_prop_ro("layout", located(&SharedFormat::layout))
      .def_prop_ro("bytes", located(&SharedFormat::bytes));

  nb::class_<SharedTile>(m, "SharedTile", "Allocates `count` tiles, one after another, and is the first.")
      .def(
          "__init__",
          [](SharedTile* self, const Builder& b, std::string_view name, const SharedFormat& format,
             int count) { new (self) SharedTile(b, name, format, count, python_line()); },
          "b"_a, "name"_a, "format"_a, "count"_a = 1)
      .def_prop_ro("format", &SharedTile::format)
      .def_prop_ro("layout", &SharedTile::layout)
      .def_prop_ro("base", &SharedTile::base)
      .def("stage", &SharedTile::stage, "index"_a)
      .def("transposed", &SharedTile::transposed)
      .def("columns", &SharedTile::columns, "first"_a, "count"_a)
      .def_prop_ro("T", &SharedTile::transposed)
      .def_prop_ro(
          "shape",
          [](const SharedTile& tile) {
            return named_tuple("Shape", tile.format().shape.rows, tile.format().shape.columns);
          },
          nb::sig("def shape(self, /) -> wavesmith._tuples.Shape"))
      .def_prop_ro("dtype", [](const SharedTile& tile) { return tile.format().element; })
      .def("at", &SharedTile::at, "row"_a, "column"_a, "shift"_a = nb::make_tuple(0, 0),
           "A pointer to an element.");
}

void make_register_tile(RegisterTile* self, const Layout& layout, Team team, const Operand& values,
                        int first_slot) {
  const Value slots = value_of(values);
  if (!slots.type().is_number() || first_slot < 0 || first_slot > layout.slots() - slots.type().length) {
    throw Error(values.where(), fmt::format("{} from slot {} on does not fit a layout of {} slots.",
                                            slots.type().to_string(), first_slot, layout.slots()));
  }
  new (self) RegisterTile{layout, team, slots, first_slot};
}

using CellFunction = nb::typed<nb::callable, Value(Value, Value, Value)>;

RegisterTile map_python_cells(const RegisterTile& tile, const Steps& origin, const CellFunction& function) {
  const Operand zero(cast(Operand(tile.values[0], python_line()), i32) & 0, python_line());
  const auto call = [&](const Value& element, const Cell<Value>& cell) {
    return call_python(function, returned_value, element, cell.row, cell.column);
  };
  return map_cells(tile, {zero + origin.begin, zero + origin.end}, call, python_line());
}

void bind_register_tile(nb::module_& m) {
  nb::class_<RegisterTile>(m, "RegisterTile",
                           "A tile, or some of its slots, spread over the registers of a team.")
      .def("__init__", &make_register_tile, "layout"_a, "team"_a, "values"_a, "first_slot"_a = 0)
      .def_ro("layout", &RegisterTile::layout)
      .def_ro("team", &RegisterTile::team)
      .def_ro("values", &RegisterTile::values)
      .def_ro("first_slot", &RegisterTile::first_slot)
      .def_prop_ro("slots", &RegisterTile::slots)
      .def("with_", &RegisterTile::with, "values"_a, "The same places with other values.")
      .def("part", located(&RegisterTile::part), "first"_a, "count"_a);
  m.def("cast", located(static_cast<RegisterTile (*)(const RegisterTile&, Scalar, SourceLocation)>(cast)),
        "value"_a, "to"_a);
  m.def("map_cells", &map_python_cells, "tile"_a, "origin"_a, "function"_a,
        "Replaces each element by function(element, row, column). The cell is counted from `origin`.");
  m.def("with_long_runs", located(&with_long_runs), "tile"_a);
  m.def("with_paired_runs", located(&with_paired_runs), "tile"_a);
  m.def("store_shared", located(&store_shared), "b"_a, "to"_a, "tile"_a);
  m.def("load_shared", located(&load_shared), "b"_a, "from_"_a, "like"_a);
  m.def("compute_here", &compute_here, "b"_a, "values"_a);
  m.def("convert_tile", located(&convert_tile), "b"_a, "from_"_a, "to"_a, "team"_a = Team());
  m.def("clear_rows", &clear_rows, "b"_a, "tile"_a, "first_row"_a, "team"_a = Team());
}

struct Rows : TileRows {
  PythonBuilder b;
};

void bind_tile_rows(nb::module_& m) {
  const auto reduction = [](auto method) {
    return [method](const Rows& rows, const RegisterTile& tile, const PythonCombine& combine) {
      return (rows.*method)(tile, to_combine(combine), python_line());
    };
  };
  nb::class_<Rows>(m, "TileRows", "The rows of register tiles of one layout, for softmax and its kin.")
      .def(
          "__init__",
          [](Rows* self, const PythonBuilder& b, const Layout& layout, Team team) {
            new (self) Rows{TileRows(b, layout, team, python_line()), b};
          },
          "b"_a, "layout"_a, "team"_a = Team())
      .def(
          "filled",
          [](const Rows& rows, float number) {
            const SourceScope scope(rows.b, python_line());
            return rows.filled(number);
          },
          "number"_a)
      .def("indices",
           [](const Rows& rows) {
             const SourceScope scope(rows.b, python_line());
             return rows.indices();
           })
      .def("reduce", reduction(&TileRows::reduce), "tile"_a, "combine"_a)
      .def("reduce_own", reduction(&TileRows::reduce_own), "tile"_a, "combine"_a)
      .def(
          "reduce_across",
          [](const Rows& rows, const Operand& per_row, const PythonCombine& combine) {
            return rows.reduce_across(per_row, to_combine(combine));
          },
          "per_row"_a, "combine"_a)
      .def(
          "spread", [](const Rows& rows, const Operand& per_row) { return rows.spread(per_row); },
          "per_row"_a)
      .def(
          "mask",
          [](const Rows& rows, const RegisterTile& tile, const std::optional<Operand>& begin,
             const Operand& end, const Operand& fill) { return rows.mask(tile, begin, end, fill); },
          "tile"_a, "begin"_a.none(), "end"_a, "fill"_a)
      .def(
          "for_each",
          [](const Rows& rows, const Operand& per_row) {
            return repeated_block("for_each", rows.b.blocks, [=](Block& block) {
              rows.for_each(per_row, [&](const Value& row, const Value& value) { block.body(row, value); });
            });
          },
          "per_row"_a,
          nb::sig("def for_each(self, per_row: wavesmith._tuples.Operand) -> "
                  "collections.abc.Iterator[tuple[Value, Value]]"),
          "`for row, value in ...` runs once for each row, in one of the threads that share it.");
}

}  // namespace

void bind_tile_layouts(nb::module_& m) {
  bind_layout(m);
  bind_shared_tile(m);
  bind_register_tile(m);
  bind_tile_rows(m);
}

}  // namespace wavesmith::python
