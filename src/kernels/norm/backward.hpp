// The parts of "rms_norm_backward", "layer_norm_backward" and "softmax_backward", which backward_operator.cpp
// puts together.
#pragma once

#include "kernels/norm/config.hpp"

namespace wavesmith::kernels {

struct NormBackwardSpec {
  Norm kind = Norm::rms;
  std::int64_t columns = 0;
  int vector = 1;  // Elements to an access.

  void fields(auto visit) {
    visit("columns", columns);
    visit("vector", vector);
  }
};

// Neighbouring threads take neighbouring vectors. A thread has the same columns in all the rows that it
// meets, so their sums stay in its registers.
struct NormBackwardConfig {
  int threads_per_row = 0;
  // If the threads' vectors do not cover a row, a first kernel works out each row's statistics.
  int vectors = 0;
  int stages = 0;  // The rows in flight for each thread, with the one at work.
  int blocks = 0;  // That share the rows. With 0, as many as the device runs at once.

  void fields(auto visit) {
    visit("threads_per_row", threads_per_row);
    visit("vectors", vectors);
    visit("stages", stages);
    visit("blocks", blocks);
  }

  [[nodiscard]] int threads() const { return std::max(threads_per_row, 256); }
  [[nodiscard]] int rows() const { return threads() / threads_per_row; }
  [[nodiscard]] int block_columns(const NormBackwardSpec& spec) const {
    return threads_per_row * vectors * spec.vector;
  }
  [[nodiscard]] bool covers_rows(const NormBackwardSpec& spec) const {
    return block_columns(spec) >= spec.columns;
  }
};

// The floats that the first kernel leaves for each row.
constexpr int norm_statistics_floats = 8;

// The matrices that the kernels read, by their names in the signature: dy, then x or y, then any others.
std::vector<std::string> norm_backward_matrices(const Specialization& spec);
// Those of "dweight" and "dbias" that the call has.
std::vector<std::string> norm_backward_sums(const Specialization& spec);

Kernel norm_statistics_kernel(const Target& target, const Specialization& spec);
// For each of the sums it has a parameter "partial_NAME", with a row for each block along y.
Kernel norm_backward_kernel(const Target& target, const Specialization& spec,
                            const NormBackwardConfig& config);
Reference norm_backward_reference(Norm kind);

}  // namespace wavesmith::kernels
