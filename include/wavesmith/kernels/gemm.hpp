#pragma once

#include <cstdint>
#include <optional>

#include "wavesmith/kernels/epilogue.hpp"
#include "wavesmith/kernels/gemm_options.hpp"
#include "wavesmith/operator/plan.hpp"

namespace WAVESMITH_API wavesmith {

/// The granularity of an operand's scales. The comments describe A; for B, read columns in place of rows.
enum class Scaling {
  none,
  tensor,     ///< One f32 for the whole operand.
  row,        ///< An f32 for each row.
  row_block,  ///< An f32 for each 1×128 block: 128 elements along K in one row.
  block,      ///< An f32 for each 128×128 block.
  // gfx950's microscaling (MX) formats. If one operand has one, both must. Each 32 elements along K in a row
  // have a u8 scale s, which multiplies them by 2^(s - 127).
  mx_fp8,   ///< The operand holds e4m3 or e5m2.
  mx_e2m3,  ///< In the fp6 and fp4 formats, the operand holds u8, packed along K from the lowest bit.
  mx_e3m2,
  mx_e2m1,
};

struct GemmScales {
  Scaling scaling = Scaling::none;
  /// It has the operand's axes, with one element for each block that shares a scale. So it is M×1 for the
  /// rows of A, and ⌈K/128⌉×⌈N/128⌉ for the blocks of B. Without a batch axis, all batches share it.
  Tensor values = {};
};

/// C = epilogue(alpha · A·B + bias + beta · C), computed in `GemmSpec::accumulator`. Either all three tensors
/// have two axes, or all have a leading batch axis. Any strides are allowed, and a batch stride of 0
/// broadcasts A or B. C must not overlap itself or another argument.
struct GemmArguments {
  Tensor a;          ///< M×K, of f64, f32, bf16, f16, i8, or the chip's own fp8.
  Tensor b;          ///< K×N, of the same type. For weights stored N×K, pass `weights.transposed()`.
  Tensor c;          ///< M×N, of f64, f32, bf16, f16, or i32 for i8. For a gated epilogue, M×N/2.
  Buffer bias = {};  ///< N elements of f64, f32, bf16 or f16, or null. With groups, N for each.
  double alpha = 1;  ///< If it is 0, then A, B and their scales do not affect C, as in BLAS.
  double beta = 0;   ///< If it is 0, C is not read.
  GemmScales a_scales = {};
  GemmScales b_scales = {};
  /// For the epilogue. Each has the shape of C, and a stride of 0 broadcasts.
  std::vector<Tensor> inputs = {};
  /// Makes this a grouped GEMM, as for a mixture of experts. It holds G i32 row counts, which are read on the
  /// device. B is then G×K×N, and the rows of A and C are sorted by group. Rows of C beyond the last group
  /// are left unchanged. If a size is negative, or the sizes add up to more than M, all of C becomes NaN.
  Buffer group_sizes = {};
  /// Scratch memory of at least `GemmPlan::workspace_bytes`, which no concurrent launch uses. It needs no
  /// initialisation. If it is null, the plan keeps its own for each stream.
  Buffer workspace = {};
};

/// What the kernel is specialized to. The sizes only guide the choice of configuration, so a plan runs other
/// sizes too.
struct GemmSpec {
  using Options = GemmOptions;

  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t batches = 1;  ///< For a grouped GEMM, the number of groups.
  TensorFormat a;            ///< Each of the three formats has a batch axis.
  TensorFormat b;
  TensorFormat c;
  std::optional<Scalar> bias = {};
  bool reads_c = false;  ///< Whether beta may be other than 0.
  Scaling a_scaling = Scaling::none;
  Scaling b_scaling = Scaling::none;
  bool grouped = false;
  Epilogue epilogue = {};
  std::vector<TensorFormat> inputs = {};
  /// Fast fp8 accumulation. Hopper's fp8 instruction keeps only about 14 bits in its accumulator, so by
  /// default that is promoted to true f32 after every 128 elements of K. Setting this skips the promotion.
  bool fast_fp8_sums = false;
  /// A row of C has the same bits whatever M and the batch count are. It rules out split-K and Stream-K.
  bool batch_invariant = false;
  /// Lets the tensor cores cut f32 operands to 10 mantissa bits. It does not affect other types.
  bool tf32 = false;

  /// The type of the accumulator, alpha, beta and the epilogue. It is f64 if any operand, C, the bias or an
  /// input holds f64, and otherwise f32. Products of i8 are summed in i32 first.
  [[nodiscard]] Scalar accumulator() const;

  /// The strongest assumptions that these arguments allow.
  static GemmSpec of(const GemmArguments& arguments, Epilogue epilogue = {});
  /// The spec for contiguous matrices at aligned addresses. `layout` is "nn", "nt", "tn" or "tt". A `t` in
  /// the first position means that A is stored K×M, and in the second that B is stored N×K.
  static GemmSpec dense(std::int64_t m, std::int64_t n, std::int64_t k, Scalar input, Scalar output,
                        std::string_view layout = "nt");
};

/// The spec as a specialization of the operator "gemm", for use with `Plan`, `tune` and the like.
Specialization specialization_of(const GemmSpec& spec);

struct GemmCandidate {
  GemmOptions options;  ///< With every default resolved.
  double seconds = 0;   ///< The cost model's estimate, or the tuner's measurement.
};

struct GemmRanking {
  std::vector<GemmCandidate> candidates;  ///< The fastest first.
  /// Whether the model was fitted to measurements of this chip and type. It was not for AMD, f32 or f64,
  /// where its times are good only for ranking.
  bool is_calibrated = false;
};

/// Ranks the configurations that agree with `options` by the cost model, without timing anything. A
/// `compute_units` or `memory_bandwidth` of 0 stands for the target's usual card.
GemmRanking rank_gemm(const Target& target, const GemmSpec& spec, const GemmOptions& options = {},
                      int compute_units = 0, double memory_bandwidth = 0);

/// The main kernel of the best-ranked configuration.
Kernel gemm_kernel(const Target& target, const GemmSpec& spec, const GemmOptions& options = {});

/// A bundle for `save_bundle`. It holds a few configurations, and each run picks one by its M. The arguments
/// are a, b, c and alpha, followed by whichever of beta, bias, a_scales, b_scales, the inputs and group_sizes
/// the spec has.
BundleSpec gemm_bundle(const Target& target, const GemmSpec& spec, const GemmOptions& options = {});

/// A compiled GEMM. Copies share it, and any number of threads and streams may run it at once.
class GemmPlan {
 public:
  GemmPlan(const Device& device, const GemmSpec& spec, const GemmOptions& options = {});

  /// Queues the product. It never compiles, so arguments that do not match the spec are an error.
  void run(const GemmArguments& arguments, const std::optional<Stream>& stream = {}) const;

  /// The options, with every default resolved.
  [[nodiscard]] const GemmOptions& options() const { return options_; }
  /// The main kernel. Other kernels may copy an unaligned operand before it, or do the split-K reduction
  /// after it.
  [[nodiscard]] const Kernel& kernel() const;
  /// It is 0 unless the plan uses split-K or Stream-K, or copies an unaligned operand.
  [[nodiscard]] std::int64_t workspace_bytes(const GemmArguments& arguments) const;

 private:
  Plan plan_;
  GemmOptions options_;
};

/// Plans one product, runs it, and waits for it.
void gemm(const Device& device, const GemmArguments& arguments, const GemmOptions& options = {},
          Epilogue epilogue = {});

}  // namespace wavesmith
