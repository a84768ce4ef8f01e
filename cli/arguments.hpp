#pragma once

#include <optional>

#include "commands.hpp"

namespace wavesmith::cli {

struct Invocation {
  Request request;
  bool json = false;
};

// Gives nothing if it has answered already, as for --help.
std::optional<Invocation> parse_arguments(int count, const char* const* words);

}  // namespace wavesmith::cli
