// Whether two variants do the same work. One that does less of it would win the tuning.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "wavesmith/runtime/program.hpp"

namespace wavesmith::detail {

// Nothing, for a number and for memory without elements.
std::optional<Tensor> memory_of(const Argument& argument);

struct VariantResult {
  std::string variant;
  std::function<void(std::span<const Argument>)> run;  // It waits.
  std::vector<Argument> arguments;                     // After one run.
};

// `fresh_arguments` makes a copy of what both started from, and `is_read` tells which of them a kernel may
// read. Throws, naming the first element that differs.
void require_same_results(const VariantResult& first, const VariantResult& other, double tolerance,
                          const std::function<std::vector<Argument>()>& fresh_arguments,
                          const std::vector<bool>& is_read);

}  // namespace wavesmith::detail
