#pragma once

#include <string>
#include <vector>

namespace wavesmith::codegen::nvptx {

// The copies of ptxas to try, in order: the first on the PATH, and then those of NVIDIA's wheels, where pip
// has installed them beside this library.
std::vector<std::string> find_ptxas();

}  // namespace wavesmith::codegen::nvptx
