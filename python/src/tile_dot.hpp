#pragma once

#include "binding.hpp"

namespace wavesmith::python {

void bind_dot(nb::module_& m);

}  // namespace wavesmith::python
