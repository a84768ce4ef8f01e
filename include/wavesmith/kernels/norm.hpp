#pragma once

#include <cstdint>
#include <optional>

#include "wavesmith/operator/plan.hpp"

namespace WAVESMITH_API wavesmith {

/// The operators "rms_norm", "layer_norm" and "softmax". Each works on rows: in f32, or in f64 where that
/// would overflow or underflow.
enum class Norm {
  rms,      ///< x / √(mean(x²) + epsilon) · weight + bias
  layer,    ///< (x − mean(x)) / √(variance(x) + epsilon) · weight + bias
  softmax,  ///< eˣ / Σ eˣ. A row that is all −∞ gives zeros.
};

/// The tensors are rows × columns, of one type: bf16, f16 or f32. Each row is contiguous, and any pitch will
/// do. An output may be the very same view as an input, and any other overlap is refused.
struct NormArguments {
  Tensor x;
  Tensor y;
  Buffer weight = {};  ///< One for each column, of bf16, f16 or f32, or null. Softmax takes none.
  Buffer bias = {};    ///< Likewise.
  std::optional<Tensor> residual = {};  ///< Is added to x first, and the sum is rounded to their type.
  std::optional<Tensor> sum = {};       ///< Receives that sum.
  float epsilon = 1e-5F;
};

/// What a kernel is specialised to.
struct NormSpec {
  Norm kind = Norm::rms;
  std::int64_t columns = 0;  ///< Of the longest row. A plan runs shorter ones too.
  Scalar element = bf16;
  /// Elements to an access: a power of two, of 16 bytes at most. Lengths, pitches and addresses are multiples
  /// of it.
  int vector = 1;
  std::optional<Scalar> weight = {};
  std::optional<Scalar> bias = {};
  bool adds_residual = false;
  bool stores_sum = false;

  /// The most that these arguments allow a kernel to assume.
  static NormSpec of(Norm kind, const NormArguments& arguments);
};

struct NormOptions {
  int threads_per_row = 0;  ///< A power of two up to 512, or 0 to choose it from the row's length.

  void fields(auto visit) { visit("threads_per_row", threads_per_row); }
};

/// The kernel that a plan would load.
Kernel norm_kernel(const Target& target, const NormSpec& spec, const NormOptions& options = {});

/// A compiled norm. Copies share it, and any number of threads and streams may run it at once. A row's result
/// does not depend on the other rows, or on how many there are.
class NormPlan {
 public:
  NormPlan(const Device& device, const NormSpec& spec, const NormOptions& options = {});

  /// Queues the norm. It never compiles: arguments that break the spec's promises are an error.
  void run(const NormArguments& arguments, const std::optional<Stream>& stream = {}) const;

  /// The options, with every choice made.
  [[nodiscard]] const NormOptions& options() const { return options_; }
  [[nodiscard]] const Kernel& kernel() const;

 private:
  Plan plan_;
  NormOptions options_;
};

/// Plans one norm, runs it, and waits for it.
void norm(const Device& device, Norm kind, const NormArguments& arguments, const NormOptions& options = {});

}  // namespace wavesmith
