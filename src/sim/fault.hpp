#pragma once

#include <fmt/core.h>

#include "wavesmith/support/error.hpp"

namespace wavesmith::sim {

// Something that a kernel did wrong. The executor adds the source line, the block and the wave.
struct Fault : Error {
  explicit Fault(const std::string& message) : Error(message, Kind::fault) {}
};

// A fault that only the IR shows: machine code has lost the rule.
struct BrokenExpectation : Fault {
  using Fault::Fault;
};

template <typename... Args>
[[noreturn]] void fault(fmt::format_string<Args...> format, Args&&... args) {
  throw Fault(fmt::vformat(format, fmt::make_format_args(args...)));
}

// What fresh memory holds: -1 as an integer, and NaN in every float format but the FNUZ ones.
inline constexpr int poison = 0xFF;

}  // namespace wavesmith::sim
