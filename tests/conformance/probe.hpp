// A probe is a kernel together with its inputs and with what it must leave in memory. The expectations are
// worked out on the host, without the simulator's code.
#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "wavesmith/wavesmith.hpp"

namespace wavesmith::test {

using Bits = std::uint64_t;
using BitsAt = std::function<Bits(int thread, int element)>;
using NumberAt = std::function<double(int thread, int element)>;

class Probe;

struct Recipe {
  std::string name;
  std::function<void(Probe&)> write;
  KernelOptions options = {};
  Grid blocks = 1;
};

std::vector<Recipe> arithmetic_recipes();
std::vector<Recipe> control_flow_recipes();
std::vector<Recipe> memory_recipes();
std::vector<Recipe> wave_recipes();
std::vector<Recipe> amd_recipes(const Target& target);
std::vector<Recipe> hopper_recipes(const Target& target);
std::vector<Recipe> tma_recipes();
std::vector<Recipe> wgmma_recipes();

// Random nested branches and loops over a few variables.
Recipe random_control_flow(std::uint64_t seed);

// What a run leaves behind.
struct Outcome {
  std::vector<std::uint8_t> memory;
  std::vector<std::string> lines;  // Sorted, since threads print in any order.
};

class Probe {
 public:
  Probe(const Recipe& recipe, const Target& target);

  // For recipes.

  const Builder b;
  Value thread;  // i32, counted through the whole grid.
  std::mt19937_64 random;

  [[nodiscard]] int threads() const;
  [[nodiscard]] std::vector<Bits> random_bits(Scalar type, int count);
  [[nodiscard]] std::vector<double> small_integers(int count);

  // Global arrays. What a kernel does not write of an output keeps all its bits set.
  Value array(const std::string& label, Scalar type, const std::vector<Bits>& before,
              const std::vector<Bits>& after);
  Value input(Scalar type, const std::vector<Bits>& content);
  Value output(const std::string& label, Scalar type, const std::vector<Bits>& after);
  TensorParam tensor(const std::string& label, Scalar type, const std::vector<std::int64_t>& extents,
                     const std::vector<std::int64_t>& strides, const std::vector<Bits>& before,
                     const std::vector<Bits>& after);
  // A shared array that the block has filled, with a barrier behind it.
  Value shared_input(Scalar type, const std::vector<Bits>& content);
  // Every block must find `at(block, index)` in a shared array.
  void expect_shared(const std::string& label, const Value& pointer, int count, const BitsAt& at);

  // A value of each thread's own, which the compiler cannot see through.
  Value load_bits(Type type, const BitsAt& at);
  Value load(Type type, const NumberAt& at);
  void expect_bits(const std::string& label, const Value& value, const BitsAt& at, int ulps = 0);
  void expect(const std::string& label, const Value& value, const NumberAt& at, int ulps = 0);
  void expect_line(std::string line);

  // For tests.

  [[nodiscard]] const Kernel& kernel() const { return kernel_.value(); }
  [[nodiscard]] const Outcome& expected() const { return expected_; }
  [[nodiscard]] Outcome run(const std::string& device_name, SimOptions options = {}) const;
  // One line for each array that differs, or nothing. Two results that are each within a bound may be twice
  // that apart, which is what `bound_factor` is for.
  [[nodiscard]] std::string differences(const Outcome& found, const Outcome& wanted,
                                        int bound_factor = 1) const;

 private:
  struct Region {
    std::string label;
    Scalar type;
    std::size_t offset;
    std::size_t count;
    int per_thread = 0;
    int ulps = 0;
  };

  [[nodiscard]] std::vector<Bits> tabulate(int length, const BitsAt& at) const;

  Grid blocks_;
  Value arena_;  // All arrays lie in one buffer, since a kernel has few parameters.
  std::vector<std::uint8_t> initial_;
  Outcome expected_;
  std::vector<Region> regions_;
  std::vector<std::pair<Scalar, Tensor>> tensors_;
  std::optional<Kernel> kernel_;
};

// Row-major a[m, k] · b[k, n] + c[m, n].
std::vector<double> multiply_add(const std::vector<double>& a, const std::vector<double>& b,
                                 std::vector<double> c, int n);

// Where a swizzle of this width in bytes moves an offset into a tile that is aligned to 1024.
inline int swizzle(int offset, int width) {
  return width == 0 ? offset : offset ^ (offset / 128 % (width / 16) * 16);
}

}  // namespace wavesmith::test
