#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "io/npy.hpp"
#include "wavesmith/kernels/gemm.hpp"

namespace wavesmith::cli {

struct Mismatch {
  std::array<std::int64_t, 3> index;  // Batch, row and column.
  double found = 0;
  double exact = 0;
  double bound = 0;  // On the sum, before it is rounded to C's type.
};

struct Verification {
  std::int64_t elements = 0;
  std::int64_t compared = 0;
  std::array<std::int64_t, 3> sample = {};  // How many batches, rows and columns were compared.
  std::int64_t wrong = 0;
  double largest_error = 0;  // Where the exact result is finite.
  std::optional<Mismatch> first_wrong;
};

// Compares C with A·B on the host, in more precision than f64. The tensors have three axes. Of a large
// product it takes evenly spread rows and columns, the first and the last among them, so that it needs a
// second or two.
//
// If A and B were rounded, `originals` has the arrays that they came from, in the same layouts. The kernel is
// judged by the inputs that it was given, but the largest error is measured from the originals' product.
Verification verify_product(const Device& device, const GemmArguments& product,
                            std::span<const NpyArray> originals);

}  // namespace wavesmith::cli
