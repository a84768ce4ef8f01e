#pragma once

#include "builder/refusal.hpp"

namespace wavesmith::test {

// A kernel whose first parameter is an array of i32, and a way to run it on the simulator.
struct Bench {
  explicit Bench(const Target& target, KernelOptions options = {}) : b("k", target, options) {}

  // Gives the array afterwards. A tensor parameter, if there is one, sees the array as rows of 16.
  std::vector<int> run(const std::vector<int>& before, Grid blocks = 1, SimOptions options = {}) {
    if (!kernel) kernel = b.finish();
    const Device device = Device::open("sim:" + std::string(b.target().name), {.sim = options});
    const Buffer buffer = device.upload(before);
    std::vector<Argument> arguments = {buffer, Tensor::dense(buffer, {buffer.size() / 16, 16})};
    device.load(*kernel).launch({.blocks = blocks},
                                std::span<const Argument>(arguments).first(kernel->parameters().size()));
    return buffer.download<int>();
  }

  // The message of the fault that a run over 256 zeros must end in.
  std::string fault(Grid blocks = 1, SimOptions options = {}) {
    return error_of([&] { run(std::vector(256, 0), blocks, options); }, Error::Kind::fault);
  }

  const Builder b;
  const Value memory = b.param("memory", pointer_to(i32));
  const Value t = b.thread_id();
  std::optional<Kernel> kernel;
};

}  // namespace wavesmith::test

// Records a statement, and gives its line as messages spell it.
#define LINE_OF(...) ((void)(__VA_ARGS__), wavesmith::here().to_string())
