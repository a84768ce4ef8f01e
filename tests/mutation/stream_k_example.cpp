#include <fmt/core.h>

#include "mutation/subjects.hpp"

// An example is one whole program, so this is the way to its kernel.
#define main stream_k_gemm_main  // NOLINT(readability-identifier-naming)
#include "../../examples/tutorial/07_stream_k.cpp"
#undef main

namespace wavesmith::test {

std::vector<Subject> stream_k_example_subjects() {
  // Three blocks share two tiles, so the middle one arrives at both. Each has more steps than stages.
  const auto launch = [](const Device& device, const Program& program) {
    const MmaShape tile = tile_for(device.target());
    const std::int64_t blocks = 3, m = tile.m - 8, n = 2 * tile.n - 8, k = 14 * tile.k + 8;
    program.launch({.blocks = blocks}, Tensor::dense(zeros(device, bf16, m * k), {m, k}),
                   Tensor::dense(zeros(device, bf16, n * k), {n, k}),
                   Tensor::dense(device.allocate(bf16, m * n), {m, n}), zeros(device, i32, blocks),
                   device.allocate(f32, policy.partial_sums(blocks, {tile.m, tile.n})));
  };
  std::vector<Subject> subjects;
  for (const Target& target : Target::all())
    subjects.push_back({fmt::format("{} stream-k example", target.name), stream_k_gemm(target), launch});
  return subjects;
}

}  // namespace wavesmith::test
