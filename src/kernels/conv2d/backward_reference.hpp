#pragma once

#include "wavesmith/operator/operator.hpp"

namespace wavesmith::kernels {

Reference backward_data_reference();
Reference backward_weight_reference();

}  // namespace wavesmith::kernels
