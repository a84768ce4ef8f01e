#pragma once

// The small structs of the tile helpers, which are tuples in Python. wavesmith/_tuples.py names their fields.

#include "recording.hpp"
#include "wavesmith/tile/mma.hpp"
#include "wavesmith/tile/pipeline.hpp"

namespace wavesmith::python {

/// A MatrixView, or a TensorParam in its place.
struct AnyView : MatrixView {};

std::optional<Shape> to_shape(nb::handle object);
std::optional<MmaShape> to_mma_shape(nb::handle object);
std::optional<Cell<int>> to_cell(nb::handle object);
std::optional<Steps> to_steps(nb::handle object);
std::optional<TileIndex> to_tile_index(nb::handle object);
std::optional<AnyView> to_view(nb::handle object);

template <typename... Fields>
nb::object named_tuple(const char* name, const Fields&... fields) {
  return nb::module_::import_("wavesmith._tuples").attr(name)(nb::cast(fields, nb::rv_policy::copy)...);
}

}  // namespace wavesmith::python

// NOLINTBEGIN(readability-identifier-naming): nanobind asks for `Name`.
namespace nanobind::detail {

template <>
struct type_caster<wavesmith::Shape>
    : wavesmith::python::ConvertingCaster<wavesmith::Shape, wavesmith::python::to_shape> {
  static constexpr auto Name = const_name("tuple[int, int]");
};

template <>
struct type_caster<wavesmith::MmaShape>
    : wavesmith::python::ConvertingCaster<wavesmith::MmaShape, wavesmith::python::to_mma_shape> {
  static constexpr auto Name = const_name("tuple[int, int, int]");
};

template <>
struct type_caster<wavesmith::Cell<int>>
    : wavesmith::python::ConvertingCaster<wavesmith::Cell<int>, wavesmith::python::to_cell> {
  static constexpr auto Name = const_name("tuple[int, int]");
};

template <>
struct type_caster<wavesmith::Steps>
    : wavesmith::python::ConvertingCaster<wavesmith::Steps, wavesmith::python::to_steps> {
  static constexpr auto Name = const_name("tuple[wavesmith._tuples.Operand, wavesmith._tuples.Operand]");
};

template <>
struct type_caster<wavesmith::TileIndex>
    : wavesmith::python::ConvertingCaster<wavesmith::TileIndex, wavesmith::python::to_tile_index> {
  static constexpr auto Name = const_name("wavesmith._tuples.TileIndexLike");
};

template <>
struct type_caster<wavesmith::python::AnyView>
    : wavesmith::python::ConvertingCaster<wavesmith::python::AnyView, wavesmith::python::to_view> {
  static constexpr auto Name =
      const_name<wavesmith::MatrixView>() + const_name(" | ") + const_name<wavesmith::TensorParam>();
};

// Its vector declares a copy, which its Vars do not have.
template <>
struct is_copy_constructible<wavesmith::Accumulator> : std::false_type {};

}  // namespace nanobind::detail
// NOLINTEND(readability-identifier-naming)
