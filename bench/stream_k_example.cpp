// Times the kernel of examples/tutorial/07_stream_k.cpp beside cuBLASLt, at 4096³.
#include <algorithm>

#include <fmt/core.h>

#include "bench/device_check.hpp"
#include "bench/workload.hpp"

// The example is one file, so that it reads from top to bottom.
#define main example_main  // NOLINT(readability-identifier-naming)
#include "tutorial/07_stream_k.cpp"
#undef main

int main() try {
  constexpr std::int64_t size = 4096;
  const auto device = ws::Device::open("cuda");
  const ws::Stream stream = device.create_stream();
  const ws::cli::Workload work(device, stream, {device, ws::bf16}, {size, size, size}, {.output = ws::bf16});

  const ws::Program program = device.load(stream_k_gemm(device.target()));
  const ws::MmaShape tile = tile_for(device.target());
  const int blocks = program.resident_blocks();
  const ws::Buffer counters = device.upload(std::vector<int>(blocks));
  const ws::Buffer partial_sums = device.allocate(ws::f32, policy.partial_sums(blocks, {tile.m, tile.n}));
  const ws::cli::Multiply ours = [&](const ws::GemmArguments& x) {
    program.launch({blocks, stream}, x.a, x.b.transposed(), x.c, counters, partial_sums);
  };
  ours(work.first());
  if (const auto error = ws::cli::DeviceCheck(device, ws::bf16, ws::bf16).find_error(work.first()))
    throw ws::Error(*error);

  const ws::cli::BlasLt baseline(device, stream);
  const std::vector<ws::cli::Multiply> candidates = baseline.candidates(work.first(), "nt");
  const ws::TimingMethod method;
  const std::vector<double> seconds = work.time({ours, work.fastest(candidates, method)}, method);
  fmt::print("{}: the example {:.1f} us, {} {:.1f} us, ratio {:.3f}\n", device.info().description,
             seconds[0] * 1e6, baseline.name(), seconds[1] * 1e6, seconds[1] / seconds[0]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
