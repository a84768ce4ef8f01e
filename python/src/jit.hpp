#pragma once

#include "binding.hpp"

namespace wavesmith::python {

/// Whether the facts about Python's state that wavesmith/_jit_guards.py has listed are all still true.
bool guards_hold(nb::handle guards);

void bind_jit(nb::module_& m);

}  // namespace wavesmith::python
