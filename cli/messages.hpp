#pragma once

#include <cstdio>

#include <fmt/core.h>

#include "wavesmith/support/error.hpp"
#include "wavesmith/support/output_file.hpp"

namespace wavesmith::cli {

// Ends the command with status 2.
template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

// A line of progress or advice. Only results go to stdout.
template <typename... Args>
void note(fmt::format_string<Args...> format, Args&&... args) {
  fmt::print(stderr, "{}\n", printable(fmt::format(format, std::forward<Args>(args)...)));
}

}  // namespace wavesmith::cli
