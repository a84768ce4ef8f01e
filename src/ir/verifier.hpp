#pragma once

#include "ir/function.hpp"

// LLVM ends the process on what a chip cannot do, so everything is checked here first. The builder calls
// these as it records, which lets each error name the line that caused it.
namespace wavesmith::ir {

// Names reach assembly as they are, so they must be C identifiers.
void verify_name(std::string_view what, std::string_view name, SourceLocation where);
void verify_type(Type type, SourceLocation where);
void verify_options(const Function& function, SourceLocation where);
void verify_format(const TensorFormat& format, SourceLocation where);
void verify_slot(const Function& function, const ArgumentSlot& slot, SourceLocation where);

// `results` are the types that the operation is about to be given.
void verify(const Function& function, const Operation& operation, std::span<const Type> results);

}  // namespace wavesmith::ir
