#pragma once

#include <cstdint>
#include <optional>

#include "wavesmith/kernels/epilogue.hpp"
#include "wavesmith/kernels/gemm_options.hpp"
#include "wavesmith/operator/plan.hpp"

namespace WAVESMITH_API wavesmith {

/// Which elements of an operand share a scale. Rows are A's; for B, read columns.
enum class Scaling {
  none,
  tensor,     ///< One f32.
  row,        ///< An f32 for each row.
  row_block,  ///< An f32 for each 128 of K in each row.
  block,      ///< An f32 for each 128 of K in each 128 rows.
  // gfx950's MX formats, of which both operands need one. Each 32 of K in each row has a u8 s, which
  // multiplies it by 2^(s - 127).
  mx_fp8,   ///< The operand holds e4m3 or e5m2.
  mx_e2m3,  ///< This and the rest: the operand holds u8, with the elements packed along K from the lowest
            ///< bit.
  mx_e3m2,
  mx_e2m1,
};

struct GemmScales {
  Scaling scaling = Scaling::none;
  /// Shaped like the operand, with an element for each part that shares a scale: M×1 for the rows of A, and
  /// ⌈K/128⌉×⌈N/128⌉ for the blocks of B. Without a batch axis, all batches share it.
  Tensor values = {};
};

/// C = epilogue(alpha · A·B + bias + beta · C), computed in `GemmSpec::accumulator`. The three tensors all
/// have two axes, or all have a batch axis in front. Any strides will do; a batch stride of 0 shares A or B.
/// A C that overlaps itself or another argument is refused.
struct GemmArguments {
  Tensor a;          ///< M×K, of f64, f32, bf16, f16, or the chip's own fp8.
  Tensor b;          ///< K×N, of the same. For weights stored N×K, pass `weights.transposed()`.
  Tensor c;          ///< M×N, of f64, f32, bf16 or f16. For a gated epilogue, M×N/2.
  Buffer bias = {};  ///< N elements of f64, f32, bf16 or f16, or null. With groups, N for each.
  double alpha = 1;  ///< With 0, neither A, B nor their scales reach C, as in BLAS.
  double beta = 0;   ///< With 0, C is not read.
  GemmScales a_scales = {};
  GemmScales b_scales = {};
  std::vector<Tensor> inputs = {};  ///< For the epilogue, each shaped like C. A stride of 0 repeats.
  /// For a mixture of experts: G i32s, which are read on the device. B is then G×K×N, and the rows of A and C
  /// come group after group. Rows of C beyond the last group are left alone. If a size is negative, or
  /// they add up to more than M, all of C becomes NaN.
  Buffer group_sizes = {};
  /// At least `GemmPlan::workspace_bytes` of any content, for this launch alone. If it is null, the plan
  /// keeps its own for each stream.
  Buffer workspace = {};
};

/// What a kernel is specialised to. The sizes only guide the choice of configuration: a plan runs any others
/// too.
struct GemmSpec {
  using Options = GemmOptions;

  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t batches = 1;  ///< Or groups.
  TensorFormat a;            ///< Each has three axes.
  TensorFormat b;
  TensorFormat c;
  std::optional<Scalar> bias = {};
  bool reads_c = false;  ///< Whether beta may be other than 0.
  Scaling a_scaling = Scaling::none;
  Scaling b_scaling = Scaling::none;
  bool grouped = false;
  Epilogue epilogue = {};
  std::vector<TensorFormat> inputs = {};
  /// Hopper's fp8 instruction keeps only about 14 bits of its sums, so they are moved into true f32 after
  /// every 128 of K. This leaves them there, which is faster.
  bool fast_fp8_sums = false;
  /// A row of C has the same bits whatever M and the batch count are. It rules out split-K and Stream-K.
  bool batch_invariant = false;

  /// The type of the products, their sum, alpha, beta and the epilogue: f64 if any operand, C, the bias or an
  /// input holds f64, and otherwise f32.
  [[nodiscard]] Scalar accumulator() const;

  /// The most that these arguments allow a kernel to assume.
  static GemmSpec of(const GemmArguments& arguments, Epilogue epilogue = {});
  /// For matrices without gaps, at aligned addresses. `layout` is "nn", "nt", "tn" or "tt": a `t` in the
  /// first place means that A is stored K×M, and in the second that B is stored N×K.
  static GemmSpec dense(std::int64_t m, std::int64_t n, std::int64_t k, Scalar input, Scalar output,
                        std::string_view layout = "nt");
};

/// The spec as the operator "gemm" has it, for `Plan`, `tune` and the like.
Specialization specialization_of(const GemmSpec& spec);

struct GemmCandidate {
  GemmOptions options;  ///< With every choice made.
  double seconds = 0;   ///< As the cost model expects, or as the tuner measured.
};

struct GemmRanking {
  std::vector<GemmCandidate> candidates;  ///< The fastest first.
  /// Whether the model was fitted to measurements of this chip and type. On AMD, and for f32 and f64, it was
  /// not, and its times only rank.
  bool is_calibrated = false;
};

/// The configurations that agree with `options`. It times nothing. With `compute_units` 0, it is for the
/// target's usual card.
GemmRanking rank_gemm(const Target& target, const GemmSpec& spec, const GemmOptions& options = {},
                      int compute_units = 0);

/// The kernel that multiplies, in the first of those configurations.
Kernel gemm_kernel(const Target& target, const GemmSpec& spec, const GemmOptions& options = {});

/// For `save_bundle`: a few configurations, of which each run picks one by its M. The arguments are a, b, c
/// and alpha, and then those that the spec has of beta, bias, a_scales, b_scales, the inputs and group_sizes.
BundleSpec gemm_bundle(const Target& target, const GemmSpec& spec, const GemmOptions& options = {});

/// A compiled GEMM. Copies share it, and any number of threads and streams may run it at once.
class GemmPlan {
 public:
  GemmPlan(const Device& device, const GemmSpec& spec, const GemmOptions& options = {});

  /// Queues the product. It never compiles: arguments that break the spec's promises are an error.
  void run(const GemmArguments& arguments, const std::optional<Stream>& stream = {}) const;

  /// The options, with every choice made.
  [[nodiscard]] const GemmOptions& options() const { return options_; }
  /// The one that multiplies. Others may copy an unaligned operand before it, or add up its parts after it.
  [[nodiscard]] const Kernel& kernel() const;
  /// 0 unless K is cut or an operand is copied.
  [[nodiscard]] std::int64_t workspace_bytes(const GemmArguments& arguments) const;

 private:
  Plan plan_;
  GemmOptions options_;
};

/// Plans one product, runs it, and waits for it.
void gemm(const Device& device, const GemmArguments& arguments, const GemmOptions& options = {},
          Epilogue epilogue = {});

}  // namespace wavesmith
