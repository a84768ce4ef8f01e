// Times the kernel of examples/tutorial/07_stream_k.cpp beside cuBLASLt, at 4096³.
#include <algorithm>

#include <fmt/core.h>

#include "wavesmith/operator/samples.hpp"
#include "wavesmith/operator/timing.hpp"
#include "wavesmith/operator/verify.hpp"
#include "wavesmith/runtime/vendor_blas.hpp"

// The example is one file, so that it reads from top to bottom.
#define main example_main  // NOLINT(readability-identifier-naming)
#include "tutorial/07_stream_k.cpp"
#undef main

int main() try {
  const auto device = ws::Device::open("cuda");
  const ws::TimingMethod method;
  const ws::Call like = ws::sample_call(ws::operator_named("gemm"), device.target(),
                                        ws::Settings::parse("m=4096 n=4096 k=4096"));
  const ws::Trials trials(device, ws::with_sample_data(device, like), method);
  const auto matrix = [&](const char* name, int set) {
    const ws::Tensor batch = trials.sets()[set].tensor(name);
    return ws::Tensor{
        batch.buffer, {batch.extents[1], batch.extents[2]}, {batch.strides[1], batch.strides[2]}};
  };

  const ws::Program program = device.load(stream_k_gemm(device.target()));
  const ws::MmaShape tile = tile_for(device.target());
  const int blocks = program.resident_blocks();
  const ws::Buffer counters = device.upload(std::vector<int>(blocks));
  const ws::Buffer partial_sums = device.allocate(ws::f32, policy.partial_sums(blocks, {tile.m, tile.n}));
  const ws::Contender ours = [&](int set) {
    program.launch({blocks, trials.stream()}, matrix("a", set), matrix("b", set).transposed(),
                   matrix("c", set), counters, partial_sums);
  };
  if (const auto wrong = ws::verify(device, trials.sets().front(), [&] { ours(0); }).first_wrong)
    throw ws::Error(wrong->to_string());

  const ws::VendorBlas baseline(device, trials.stream());
  std::vector<ws::Contender> theirs;
  for (const auto& gemm : baseline.gemm_candidates(matrix("a", 0), matrix("b", 0), matrix("c", 0))) {
    theirs.emplace_back([&, gemm](int set) {
      gemm(matrix("a", set).buffer, matrix("b", set).buffer, matrix("c", set).buffer);
    });
  }
  const std::vector<double> search = trials.time(theirs, method.for_search());
  const std::vector<double> seconds =
      trials.time({ours, theirs.at(std::ranges::min_element(search) - search.begin())}, method);
  fmt::print("{}: the example {:.1f} us, {} {:.1f} us, ratio {:.3f}\n", device.info().description,
             seconds[0] * 1e6, baseline.name(), seconds[1] * 1e6, seconds[1] / seconds[0]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
