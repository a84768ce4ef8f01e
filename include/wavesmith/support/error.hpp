#pragma once

#include <source_location>
#include <stdexcept>
#include <string>

#include "wavesmith/support/api.hpp"

namespace WAVESMITH_API wavesmith {

/// A line of the user's program. `file` must outlive every kernel that names it.
struct SourceLocation {
  const char* file = "";
  int line = 0;

  /// "gemm.cpp:41". The folders are left out, so that text does not depend on where a program was built.
  [[nodiscard]] std::string to_string() const;
};

/// When it is used as a default argument, it returns the caller's source line.
constexpr SourceLocation here(std::source_location location = std::source_location::current()) {
  return {location.file_name(), static_cast<int>(location.line())};
}

/// The only exception type that Wavesmith throws. Its message names the values, the rule that they break, and
/// the remedy.
class Error : public std::runtime_error {
 public:
  enum class Kind {
    invalid,  ///< The request cannot be met. Nothing ran.
    fault,    ///< A kernel did something wrong while it ran.
  };

  explicit Error(const std::string& message, Kind kind = Kind::invalid);
  Error(SourceLocation where, const std::string& message, Kind kind = Kind::invalid);

  [[nodiscard]] Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace wavesmith
