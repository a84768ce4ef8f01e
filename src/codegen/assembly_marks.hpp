#pragma once

#include <string>
#include <string_view>

#include "ir/function.hpp"

// A user's inline assembly is wrapped in comments that carry its source line, so that an assembler's
// complaint about a line of the final text can be traced back.
namespace wavesmith::codegen {

std::string marked_assembly(const ir::Operation& operation, const Target& target);

// Throws the assembler's complaint about a line of `assembly`, counted from 1.
[[noreturn]] void fail_at_assembly_line(const ir::Function& function, std::string_view assembly, int line,
                                        std::string_view complaint);

}  // namespace wavesmith::codegen
