// Random kernels whose every result is defined, whatever the schedule, but for the bits of a NaN.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "wavesmith/runtime/device.hpp"

namespace wavesmith::test {

struct RandomKernel {
  // A run of elements in the output buffer.
  struct Output {
    int step;  // The statement that made it, which the IR gives as its line.
    Scalar element;
    int offset;
    int count;
  };

  // A seed gives the same kernel with every compiler.
  RandomKernel(const Target& target, std::uint64_t seed);

  // Gives the output buffer. A GPU is filled with copies of the grid, whose outputs follow one another.
  [[nodiscard]] std::vector<std::byte> run(const Device& device) const;
  // Describes the first element that differs in each output. Empty if there is none.
  [[nodiscard]] std::string differences(const std::vector<std::byte>& found,
                                        const std::vector<std::byte>& wanted) const;

  std::optional<Kernel> kernel;
  int blocks = 1;
  std::vector<std::byte> input;
  std::vector<std::byte> output_before;
  std::vector<Literal> numbers;  // The arguments after those for memory.
  std::vector<Output> outputs;

 private:
  [[nodiscard]] std::string differences_in_copy(const std::byte* found,
                                                const std::vector<std::byte>& wanted) const;
};

}  // namespace wavesmith::test
