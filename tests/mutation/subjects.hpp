// The kernels that are mutated, each with launches that reach all its synchronisation.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "wavesmith/wavesmith.hpp"

namespace wavesmith::test {

struct Subject {
  std::string name;  // "gfx950 ping-pong, stream-k ordered"
  Kernel kernel;
  // Launches the kernel, or a mutant of it.
  std::function<void(const Device&, const Program&)> launch;
};

// One kernel of an operator's plan, launched with the rest of the plan on a sample's data.
struct SampleSubject {
  std::string name;
  std::string op;
  std::string settings;
  std::string configuration = {};
  std::string kernel = {};     // The default is the only one, or the one with the operator's name.
  bool is_persistent = false;  // It then runs with one block and with two, so that each takes several items.
  std::function<void(Call&)> prepare = nullptr;  // May change the call once it has its data.
};
Subject sample_subject(const Target& target, const SampleSubject& sample);

std::vector<Subject> gemm_subjects();
std::vector<Subject> attention_subjects();
// append_kv and merge_attention.
std::vector<Subject> kv_cache_subjects();
std::vector<Subject> moe_subjects();
std::vector<Subject> conv2d_subjects();
// saxpy has no synchronisation to mutate.
std::vector<Subject> convolution_example_subjects();
std::vector<Subject> stream_k_example_subjects();

// Written, so that the checker lets a kernel read it. No kernel here branches on its data.
inline Buffer zeros(const Device& device, Scalar element, std::int64_t count) {
  Buffer buffer = device.allocate(element, count);
  device.wrap_stream().fill(buffer, 0);
  return buffer;
}

}  // namespace wavesmith::test
