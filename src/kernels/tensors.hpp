// What every plan asks of a tensor.
#pragma once

#include <fmt/format.h>

#include "wavesmith/runtime/buffer.hpp"
#include "wavesmith/support/error.hpp"

namespace wavesmith::kernels {

// "2×8×100×64".
inline std::string shape_text(const Tensor& tensor) {
  return fmt::format("{}", fmt::join(tensor.extents, "×"));
}

// A null buffer has no type, and its tensor no elements.
inline Scalar element_or(const Tensor& tensor, Scalar otherwise) {
  return tensor.buffer.is_null() ? otherwise : tensor.buffer.element();
}

// Of a stride, which may be the most negative number.
inline std::uint64_t magnitude(std::int64_t value) {
  return value < 0 ? -static_cast<std::uint64_t>(value) : value;
}

}  // namespace wavesmith::kernels
