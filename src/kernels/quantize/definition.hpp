// What the files of the operators "quantize" and "quantize_mx" share.
#pragma once

#include "kernels/gated_activation/gate.hpp"
#include "kernels/quantize/quantizer.hpp"

namespace wavesmith::kernels {

// All that the kernels are built from.
struct QuantizeSpec {
  enum class Up : std::uint8_t { second_half, odd_columns, own_tensor };

  std::int64_t width = 0;  // Values in a row of the result.
  Scalar input = bf16;
  Quantizer quantizer = {};
  int vector = 8;       // Elements to an access of the inputs. It divides the width, and their alignment.
  int store_bytes = 8;  // Bytes to a store of y, likewise.
  bool has_fixed_scale = false;
  std::optional<Gate> gate = {};
  Up up = Up::second_half;
  std::optional<Scalar> norm_weight = {};
  bool adds_residual = false;
  bool stores_sum = false;
};

// The launches, for grids that follow from the formulas `batch` and `rows`. The kernels take "x", "y" and
// "scales" as [batch, rows, columns]. There is one launch and no workspace, unless a scale that spans rows
// must be found. `share` is how many values a thread should hold.
BundleVariant quantize_variant(const Target& target, const QuantizeSpec& spec, int share = 32,
                               const Formula& batch = "batch", const Formula& rows = "rows");

Quantizer quantizer_of(const Bindings& given);
void compare_quantized(const Call& call, Comparison& comparison);

}  // namespace wavesmith::kernels
