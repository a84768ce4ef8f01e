// Writes the IR of the tutorial's own kernels into a folder, for test_twins.py: <kernel>.<target>.ir

// What the lessons include comes first, so that it stays out of their namespaces.
#include <cmath>
#include <fstream>
#include <numbers>

#include "../../examples/tutorial/lesson.hpp"

namespace lesson_2 {
#include "../../examples/tutorial/02_control_flow.cpp"
}
namespace lesson_3 {
#include "../../examples/tutorial/03_layouts.cpp"
}
namespace lesson_4 {
#include "../../examples/tutorial/04_loaders.cpp"
}
namespace lesson_7 {
#include "../../examples/tutorial/07_stream_k.cpp"
}
namespace lesson_8 {
#include "../../examples/tutorial/08_attention.cpp"
}

int main(int argc, char** argv) try {
  if (argc != 2) return 2;
  for (const ws::Target& target : ws::Target::all()) {
    for (const ws::Kernel& kernel :
         {lesson_2::keep_positives(target),
          lesson_3::transpose(target, {.element = ws::f32, .shape = {32, 32}}), lesson_4::embed(target),
          lesson_7::stream_k_gemm(target), lesson_8::attention(target)}) {
      std::ofstream(std::string(argv[1]) + "/" + kernel.name() + "." + std::string(target.name) + ".ir")
          << kernel.to_string(false);
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
