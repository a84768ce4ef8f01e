#pragma once

// What the files that bind functions of tile values share.

#include "tile_casters.hpp"
#include "wavesmith/tile/tile.hpp"

namespace wavesmith::python {

/// An `Axis`, or NumPy's number for it.
struct AnyAxis {
  Axis axis;

  operator Axis() const { return axis; }
};

/// A tuple of entries, or one alone.
struct AnyIndex : TensorIndex {};

std::optional<AnyIndex> to_tensor_index(nb::handle object);
std::optional<Cell<Operand>> to_operand_cell(nb::handle object);
std::optional<AnyAxis> to_axis(nb::handle object);
/// A Tile or a TileVar, at the running Python line.
std::optional<TileArgument> to_tile_argument(nb::handle object);
/// That, a Value, a Var or a number.
std::optional<TileOperand> to_tile_operand(nb::handle object);

/// The builder of the first operand that has one, or else `current_builder`.
Builder builder_for(const std::vector<TileOperand>& operands = {});

/// Tile and TileVar share their methods, whose first parameter is a `TileArgument`.
template <typename Function, typename... Extra>
void def_tile_method(nb::module_& m, const std::string& name, Function function, const Extra&... extra) {
  for (const char* type : {"Tile", "TileVar"})
    nb::cpp_function_def(Function(function), nb::scope(m.attr(type)), nb::name(name.c_str()), nb::is_method(),
                         extra...);
}

void bind_tile_memory(nb::module_& m);
void bind_tile_collectives(nb::module_& m);

}  // namespace wavesmith::python

// NOLINTBEGIN(readability-identifier-naming): nanobind asks for `Name`.
namespace nanobind::detail {

template <>
struct type_caster<wavesmith::python::AnyAxis>
    : wavesmith::python::ConvertingCaster<wavesmith::python::AnyAxis, wavesmith::python::to_axis> {
  static constexpr auto Name = const_name("int | ") + const_name<wavesmith::Axis>();
};

template <>
struct type_caster<wavesmith::python::AnyIndex>
    : wavesmith::python::ConvertingCaster<wavesmith::python::AnyIndex, wavesmith::python::to_tensor_index> {
  static constexpr auto Name = const_name("wavesmith._tuples.TensorIndex");
};

template <>
struct type_caster<wavesmith::Cell<wavesmith::Operand>>
    : wavesmith::python::ConvertingCaster<wavesmith::Cell<wavesmith::Operand>,
                                          wavesmith::python::to_operand_cell> {
  static constexpr auto Name = const_name("tuple[wavesmith._tuples.Operand, wavesmith._tuples.Operand]");
};

template <>
struct type_caster<wavesmith::TileArgument>
    : wavesmith::python::ConvertingCaster<wavesmith::TileArgument, wavesmith::python::to_tile_argument> {
  static constexpr auto Name = const_name("wavesmith._tuples.TileLike");
};

template <>
struct type_caster<wavesmith::TileOperand>
    : wavesmith::python::ConvertingCaster<wavesmith::TileOperand, wavesmith::python::to_tile_operand> {
  static constexpr auto Name = const_name("wavesmith._tuples.TileOperand");
};

}  // namespace nanobind::detail
// NOLINTEND(readability-identifier-naming)
