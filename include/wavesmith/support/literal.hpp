#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "wavesmith/support/scalar.hpp"

namespace WAVESMITH_API wavesmith {

/// A host number that has no device type yet: a constant in a kernel, or an argument of a launch.
class Literal {
 public:
  template <typename T>
    requires std::is_arithmetic_v<T>
  Literal(T value) {
    if constexpr (std::floating_point<T>) {
      value_ = static_cast<double>(value);
    } else if constexpr (std::is_signed_v<T>) {
      value_ = static_cast<std::int64_t>(value);
    } else {
      value_ = static_cast<std::uint64_t>(value);
    }
    natural_ = std::floating_point<T> ? f32 : scalar_of<T>();
  }

  /// The bits in `scalar`, if the number fits. Floats may round but not overflow. An integer must be exact,
  /// and a floating-point literal never fits an integer type.
  [[nodiscard]] std::optional<std::uint64_t> bits_as(Scalar scalar) const;

  /// The type to use where nothing else gives one: an integer's own, and f32 for any float.
  [[nodiscard]] Scalar natural_type() const { return natural_; }

  [[nodiscard]] std::string to_string() const;

 private:
  std::variant<std::int64_t, std::uint64_t, double> value_;
  Scalar natural_;
};

}  // namespace wavesmith
