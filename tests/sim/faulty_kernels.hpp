#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "wavesmith/wavesmith.hpp"

// Small kernels with one fault each, and their mended twins. The checker's tests run them on the simulator,
// and vendor_tools/ runs them under NVIDIA's sanitizer.
namespace wavesmith::test {

struct ExpectedFinding {
  Finding::Kind kind = Finding::Kind::race;
  std::string buffer;
  std::vector<std::string> words;
  // Under some seeds the fault itself stops the launch, with these words, before its other half has run.
  std::string or_stops_with = {};
  // Other pairs of lines that the same fault may set at odds.
  int most_others = 0;
};

// A kernel being written, with the parameters that all of them share.
struct Draft {
  Draft(const Builder& builder, bool is_mended) : b(builder), mended(is_mended) {}

  // Passes its argument through, and notes that the finding must name this line.
  template <typename T>
  T blamed(const T& argument, SourceLocation where = here()) {
    blamed_lines.push_back(where);
    return argument;
  }

  const Builder b;
  const bool mended;
  const Value in = b.param("in", pointer_to(i32));        // Each element is its index.
  const Value out = b.param("out", pointer_to(i32));      // Zeros.
  const Value flag = b.param("flag", pointer_to(i32));    // Zeros.
  const Value fresh = b.param("fresh", pointer_to(i32));  // Never written.
  const TensorParam rows = b.tensor_param("rows", {.element = i32, .alignment = 16});  // Ones, 16 to a row.
  const Value t = b.thread_id();
  const Value wave = b.wave_id();
  const int lanes = b.target().wave_size;
  const int threads = b.options().threads;

  ExpectedFinding expected;
  std::vector<SourceLocation> blamed_lines;
  std::optional<int> mended_result;  // What the twin leaves in out[0].
};

struct FaultyKernel {
  enum class Chips : std::uint8_t { all, only_amd, only_hopper };
  static constexpr int buffer_elements = 4096;

  std::string name;
  void (*write)(Draft&) = nullptr;
  Chips chips = Chips::all;
  int waves = 2;
  int blocks = 1;
  int cluster = 1;
  // True of all but those that ptxas takes and that surely end on a real GPU, even if a tool runs one block
  // at a time.
  bool may_hang = false;

  [[nodiscard]] bool applies_to(const Target& target) const;
  [[nodiscard]] Draft draft(const Target& target, bool mended) const;
  // Gives out[0].
  [[nodiscard]] int run(const Device& device, const Kernel& kernel) const;
};

// Two resident blocks, and little patience with loops.
SimOptions faulty_kernel_options(std::uint64_t seed);

std::vector<FaultyKernel> faulty_kernels();

// The parts of that list.
std::vector<FaultyKernel> barrier_faults();
std::vector<FaultyKernel> global_faults();
std::vector<FaultyKernel> copy_faults();
std::vector<FaultyKernel> hopper_faults();
std::vector<FaultyKernel> basic_faults();

}  // namespace wavesmith::test
