#include <fmt/core.h>

#include "mutation/subjects.hpp"

// An example is one whole program, so this is the way to its kernel.
#define main convolution_main  // NOLINT(readability-identifier-naming)
#include "../../examples/convolution.cpp"
#undef main

namespace wavesmith::test {

std::vector<Subject> convolution_example_subjects() {
  std::vector<Subject> subjects;
  for (const Target& target : Target::all()) {
    // 15 channels go through registers, as the example's 3 do, but make more steps than there are stages.
    for (const int channels : {15, 64}) {
      const auto launch = [=](const Device& device, const Program& program) {
        program.launch({.blocks = 1}, zeros(device, f16, pixels * channels),
                       zeros(device, f16, filters * window * window * channels),
                       Tensor::dense(device.allocate(f32, pixels * filters), {pixels, filters}));
      };
      subjects.push_back({fmt::format("{} convolution example, {} channels", target.name, channels),
                          convolution(target, channels), launch});
    }
  }
  return subjects;
}

}  // namespace wavesmith::test
