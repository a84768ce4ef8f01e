#pragma once

#include "wavesmith/operator/call.hpp"

namespace wavesmith::detail {

// The nearest earlier input of whose first columns this one has the layout. Queries may have it too.
std::optional<int> viewed_input(const Call& call, int index);

}  // namespace wavesmith::detail
