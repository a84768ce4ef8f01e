#include "sim/faulty_kernels.hpp"

#include <numeric>

namespace wavesmith::test {

bool FaultyKernel::applies_to(const Target& target) const {
  return chips == Chips::all || (chips == Chips::only_amd ? target.is_amd() : target.has(Feature::wgmma));
}

Draft FaultyKernel::draft(const Target& target, bool mended) const {
  Draft k(Builder(name, target, {.threads = waves * target.wave_size, .cluster = cluster}), mended);
  write(k);
  return k;
}

int FaultyKernel::run(const Device& device, const Kernel& kernel) const {
  std::vector<int> indices(buffer_elements);
  std::iota(indices.begin(), indices.end(), 0);
  const Buffer in = device.upload(indices);
  const Buffer out = device.upload(std::vector(buffer_elements, 0));
  const Buffer flag = device.upload(std::vector(buffer_elements, 0));
  const Buffer fresh = device.allocate(i32, buffer_elements);
  const Tensor rows =
      Tensor::dense(device.upload(std::vector(buffer_elements, 1)), {buffer_elements / 16, 16});
  // ptxas answers some of these faults by serialising wgmma.
  const Program program = device.load(kernel, {.allow_degraded = true});
  program.launch({.blocks = blocks}, in, out, flag, fresh, rows);
  device.synchronize();
  return out.download<int>()[0];
}

SimOptions faulty_kernel_options(std::uint64_t seed) {
  return {.seed = seed, .resident = 2, .max_loop_passes = 20'000};
}

std::vector<FaultyKernel> faulty_kernels() {
  std::vector<FaultyKernel> all;
  for (const auto part : {barrier_faults, global_faults, copy_faults, hopper_faults, basic_faults}) {
    for (const FaultyKernel& kernel : part()) all.push_back(kernel);
  }
  return all;
}

}  // namespace wavesmith::test
