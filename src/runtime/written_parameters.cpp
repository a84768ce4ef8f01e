#include "wavesmith/runtime/written_parameters.hpp"

#include "runtime/bundle/outputs.hpp"

namespace wavesmith {

std::vector<bool> parameters_written_by(const Kernel& kernel) {
  return detail::accessed_parameters(kernel, detail::ParameterUse::written);
}

}  // namespace wavesmith
