// Makes copies of a kernel that each lack, or have a weaker form of, one barrier, wait, fence or atomic.
#pragma once

#include <string>
#include <vector>

#include "ir/opcode.hpp"
#include "wavesmith/ir/kernel.hpp"
#include "wavesmith/support/error.hpp"

namespace wavesmith::test {

struct Mutant {
  // Its place among the kernel's operations of that name, and the change: "barrier 2/4 removed". The line
  // alone would not tell them apart, as one call of a pipeline makes many.
  std::string name;
  SourceLocation where;
  Kernel kernel;
};

std::vector<Mutant> mutants_of(const Kernel& kernel);

bool uses(const Kernel& kernel, ir::Opcode opcode);

}  // namespace wavesmith::test
