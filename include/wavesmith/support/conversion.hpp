#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "wavesmith/support/scalar.hpp"

namespace WAVESMITH_API wavesmith {

/// The largest finite value of a floating-point format.
double largest_value(Scalar format);

/// The bits in `to` of the number that has `bits` in `from`, or nothing if it does not fit. Unlike `encode`,
/// which does as a kernel's `cast`, this never saturates or truncates:
///
/// - An integer format takes only the whole numbers of its range.
/// - A floating-point format rounds to nearest even, but takes no number that would overflow, and no infinity
///   unless it has one. f32 and f64 take an integer only if they hold it exactly.
std::optional<std::uint64_t> convert_element(Scalar from, std::uint64_t bits, Scalar to);

/// `convert_element` over an array as it lies in memory. A number that does not fit is an Error, whose
/// message starts with `name`.
std::vector<std::byte> convert_elements(Scalar from, std::span<const std::byte> elements, Scalar to,
                                        std::string_view name);

}  // namespace wavesmith
