// How a checkpoint holds one quantised layer, and the parts of the operator that repacks it.
#pragma once

#include "kernels/pack_weights/layout.hpp"

namespace wavesmith::kernels {

/// In the order of the choices of `format`.
enum class CheckpointFormat { awq, gptq, gptq_v2, compressed_tensors, mxfp4 };

struct Checkpoint {
  explicit Checkpoint(const Bindings& bindings);

  /// How many codes an element of `qweight` or of `qzeros` holds.
  [[nodiscard]] int codes_per_word() const { return (format == CheckpointFormat::mxfp4 ? 8 : 32) / bits; }
  /// Otherwise K is the outer axis of each tensor, and N the inner one.
  [[nodiscard]] bool is_n_major() const { return format >= CheckpointFormat::compressed_tensors; }
  [[nodiscard]] std::int64_t groups() const { return ceil_div(k, group_size); }
  /// GPTQ v1 stores zero points less one. Its makers add this to the whole word, with carries.
  [[nodiscard]] std::uint32_t zero_word_offset() const;

  CheckpointFormat format;
  PackedFormat packed;
  int bits;
  std::int64_t n;
  std::int64_t k;
  std::int64_t group_size;  ///< With scales by channel, it covers all of K.
};

std::vector<BundleVariant> build_weight_packing(const Target& target, const Specialization& spec,
                                                const Settings& configuration);

void compare_packed_weights(const Call& call, Comparison& comparison);
std::optional<std::vector<double>> generate_checkpoint(const Call& call, std::string_view input,
                                                       std::mt19937_64& random);

}  // namespace wavesmith::kernels
