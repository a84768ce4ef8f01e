#pragma once

// What every file of the module shares. A caster must be seen by all that use its type, so all are here.

#include <optional>
#include <string>

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "threads.hpp"
#include "wavesmith/runtime/device.hpp"

namespace wavesmith::python {

namespace nb = nanobind;
using namespace nb::literals;

/// For calls that compile, simulate or wait, and touch no Python object.
using WithoutGil = nb::call_guard<GilReleased>;
/// For calls that do so in part, and run Python code in between.
using AwaitedAtExit = nb::call_guard<CallInProgress>;

/// The innermost line of the running Python program that lies outside this package.
SourceLocation python_line();

/// For messages: "ndarray".
std::string type_name_of(nb::handle object);

/// A bool, an int or a float, Python's or NumPy's; nothing for anything else. As in C++, an int is an i32 if
/// it fits. One that needs more than 64 bits is an Error.
std::optional<Literal> to_literal(nb::handle object);

/// A number, a Buffer or a Tensor, and None as a null Buffer; nothing for anything else.
std::optional<Argument> to_argument(nb::handle object);

/// An int, or a sequence of up to three.
Grid to_grid(nb::handle blocks);

// One for each file. module.cpp calls them in an order that names each type before its first use.
void bind_types(nb::module_& m);
void bind_kernel(nb::module_& m);
void bind_blocks(nb::module_& m);
void bind_values(nb::module_& m);
void bind_builder(nb::module_& m);
void bind_operations(nb::module_& m);
void bind_chips(nb::module_& m);
void bind_tile_layouts(nb::module_& m);
void bind_tile_values(nb::module_& m);
void bind_tile_movement(nb::module_& m);
void bind_tile_work(nb::module_& m);
void bind_runtime(nb::module_& m);
void bind_timing(nb::module_& m);
void bind_bundles(nb::module_& m);
void bind_operator_code(nb::module_& m);
void bind_operator_definitions(nb::module_& m);
void bind_operators(nb::module_& m);
void bind_torch_twins(nb::module_& m);

}  // namespace wavesmith::python
