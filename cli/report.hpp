#pragma once

#include <string>

#include "commands.hpp"

namespace wavesmith::cli {

// What goes to stdout: for people, and with --json.
std::string text_report(const Result& result);
std::string json_report(const Result& result);

}  // namespace wavesmith::cli
