#include "wavesmith/support/error.hpp"

#include <string_view>

#include <fmt/core.h>

namespace wavesmith {

std::string SourceLocation::to_string() const {
  const std::string_view path = file;
  return fmt::format("{}:{}", path.substr(path.rfind('/') + 1), line);
}

Error::Error(const std::string& message, Kind kind) : std::runtime_error(message), kind_(kind) {}

Error::Error(SourceLocation where, const std::string& message, Kind kind)
    : Error(where.line > 0 ? where.to_string() + ": " + message : message, kind) {}

}  // namespace wavesmith
