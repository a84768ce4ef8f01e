// The messages for an argument of the wrong type or on the wrong device, which every front door shares.
#pragma once

#include <span>
#include <string_view>

#include "wavesmith/support/scalar.hpp"

namespace WAVESMITH_API wavesmith {

/// Throws unless `found` is one of the choices.
void require_dtype(std::string_view argument, Scalar found, std::span<const Scalar> choices);
inline void require_dtype(std::string_view argument, Scalar found, Scalar wanted) {
  if (found != wanted) require_dtype(argument, found, std::span(&wanted, 1));
}

/// `device` is where the argument should have been, such as "cuda:0".
[[noreturn]] void refuse_device(std::string_view argument, std::string_view device);

}  // namespace wavesmith
