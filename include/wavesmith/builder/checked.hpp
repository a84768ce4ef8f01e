#pragma once

#include "wavesmith/builder/builder.hpp"

namespace WAVESMITH_API wavesmith {

/// Like `Builder::expect`, but a `sim` device too stops only if the checker is on. It is for bad data that
/// the kernel gives a defined result for, such as NaN, which a test should be able to see.
void expect_when_checked(const Builder& b, const Operand& condition, std::string_view message,
                         const std::vector<Operand>& integers = {});

}  // namespace wavesmith
