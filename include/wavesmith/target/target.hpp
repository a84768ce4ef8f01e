#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "wavesmith/support/scalar.hpp"

namespace WAVESMITH_API wavesmith {

enum class Chip { gfx942, gfx950, sm_90a, gfx90a, sm_80, sm_89 };

/// The vendor decides the tool chain and the driver. To choose an instruction, ask for a `Feature` instead.
enum class Vendor { amd, nvidia };

/// A capability that only some chips have. docs/hardware.md says which.
enum class Feature {
  // Matrix products and number formats.
  mfma,                    ///< One wave of 64 lanes multiplies operands that are in registers.
  mma_sync,                ///< One warp of 32 lanes multiplies operands that are in registers.
  wgmma,                   ///< Four warps multiply asynchronously, with operands in shared memory.
  mx_products,             ///< A matrix instruction takes the MX formats and applies their scales.
  fp8_products,            ///< A matrix instruction takes fp8 operands.
  narrow_fp8_accumulator,  ///< fp8 products truncate the accumulator too, so their error grows with K.
  fp8_conversions,         ///< Instructions convert to and from fp8. Otherwise integer arithmetic does.
  fp8_to_f16_pairs,        ///< One `cvt` instruction widens two fp8 values to f16.
  flushed_subnormals,      ///< Matrix instructions of f16 and bf16 flush subnormals to zero.
  bf16_conversions,        ///< An instruction rounds f32 to bf16. Otherwise integer arithmetic does.
  bf16_arithmetic,         ///< One instruction adds or multiplies two bf16 values.

  // Global memory.
  tma,                  ///< The Tensor Memory Accelerator copies whole tiles to and from shared memory.
  cp_async,             ///< Each lane copies to its own address in shared memory, and waits for groups.
  direct_to_lds,        ///< A wave copies to a contiguous range of LDS, and waits on an instruction count.
  buffer_instructions,  ///< Loads and stores take a 32-bit offset, which the hardware checks against a size.
  l2_prefetch,          ///< An instruction brings a line into L2 without loading it.

  // Shared memory.
  ldmatrix,              ///< A warp reads 8×8 matrices in the layout of its matrix operands.
  stmatrix,              ///< A warp writes such matrices.
  transposed_lds_reads,  ///< A wave transposes 8-bit or 16-bit elements as it reads them.

  // Synchronisation.
  named_barriers,      ///< A subset of a block's threads can synchronise without the others.
  cumulative_release,  ///< A release covers other waves' stores after any barrier, not only a full one.
  mbarriers,           ///< Barriers in shared memory count arrivals and bytes.
  clusters,            ///< Blocks can start together and access each other's shared memory.
  programmatic_dependent_launch,  ///< A kernel can start before the previous one in its stream has ended.

  // Registers and scheduling.
  scalar_registers,       ///< A value that `uniform` marks takes one register for the whole wave.
  register_reallocation,  ///< Warpgroups can hand registers to each other, with `setmaxnreg`.
  scheduling_hints,       ///< A kernel can pin the order of instructions and set a wave's priority.
};

/// The feature's name as it is spelled in code, such as "tma".
std::string_view name_of(Feature feature);
std::span<const Feature> all_features();

/// What products of `input` are summed in: i32 for i8, f64 for f64, and otherwise f32.
constexpr Scalar accumulator_for(Scalar input) {
  if (is_integer(input)) return i32;
  return input == f64 ? f64 : f32;
}

/// D[m, n] = A[m, k] · B[k, n] + C[m, n], done by one wave: an MFMA or an `mma.sync`.
struct MatrixInstruction {
  int m = 0;
  int n = 0;
  int k = 0;
  Scalar input = bf16;
  /// For f32: the instruction reads only the top 10 of the 23 mantissa bits.
  bool tf32 = false;

  /// As in "16x8x8 tf32".
  [[nodiscard]] std::string to_string() const;

  bool operator==(const MatrixInstruction&) const = default;
};

/// The speeds of a chip's usual card, from its data sheet. Cost models use them.
struct ChipRates {
  double megahertz = 0;
  int products_per_cycle = 0;       ///< Multiply-adds of 16-bit elements on one compute unit's matrix cores.
  int shared_bytes_per_cycle = 0;   ///< What one compute unit can read from shared memory.
  double terabytes_per_second = 0;  ///< What global memory sustains, taken to be four fifths of its peak.
};

/// What differs among the GPUs that run one target's code. An RTX 3090 and an A100 both run sm_80's.
struct GpuLimits {
  int compute_capability = 0;  ///< NVIDIA's, as in 86 for 8.6.
  int shared_bytes = 0;
  int max_threads_per_unit = 0;
  int max_blocks_per_unit = 0;

  bool operator==(const GpuLimits&) const = default;
};

/// The description of one chip.
struct Target {
  Chip chip;
  std::string_view name;
  int wave_size;
  int max_threads;    ///< The maximum block size.
  int max_cluster;    ///< Blocks in a cluster; 1 where there are no clusters.
  int shared_bytes;   ///< The maximum shared memory of one block.
  int compute_units;  ///< The SMs or CUs of the usual card. A `Device` knows its own count.
  int chiplets;       ///< AMD's XCDs. Blocks are assigned to them round-robin, and each has its own L2.
  int sector_bytes;   ///< The smallest transfer between the global memory cache and a compute unit.
  Scalar native_e4m3;
  Scalar native_e5m2;
  /// The widths of a lane's asynchronous copy from global to shared memory.
  std::vector<int> async_copy_bytes;
  std::vector<MatrixInstruction> matrix_instructions;
  Vendor vendor;
  std::vector<Feature> features;
  int registers_per_unit;        ///< The 32-bit vector registers that a compute unit's threads share.
  int max_registers_per_thread;  ///< The most of them that one thread can have.
  /// The error that we allow the hardware's fp8 matrix instruction, as a fraction of Σ|a·b|. The instruction
  /// aligns its products with the largest one and truncates them. 0 means that it is as exact as f32, which
  /// the simulator always is.
  double fp8_accumulation_error;
  ChipRates rates;
  int max_threads_per_unit;  ///< The most threads that are resident on one compute unit.
  int max_blocks_per_unit;
  int compute_capability = 0;  ///< Of the NVIDIA GPU that ptxas assembles for, as in 86 for 8.6. 0 on AMD.

  [[nodiscard]] bool has(Feature feature) const;
  /// Whether `async_copy_bytes` includes this width.
  [[nodiscard]] bool can_copy_async(int bytes) const;
  [[nodiscard]] bool is_amd() const { return vendor == Vendor::amd; }
  /// For fp8 of the other family, a message that says why the chip cannot compute with it.
  [[nodiscard]] std::optional<std::string> fp8_mismatch(Scalar scalar) const;

  [[nodiscard]] GpuLimits limits() const;
  /// Whether an NVIDIA GPU runs this target's PTX. sm_80's and sm_89's run on every later GPU.
  [[nodiscard]] bool runs_on(int gpu_compute_capability) const;
  /// This NVIDIA target with another GPU's limits, as a `Device` has it. Equal limits give the same object,
  /// which is never destroyed.
  [[nodiscard]] const Target& with_limits(const GpuLimits& gpu) const;

  /// "gfx90a", "gfx942", "gfx950", "sm_80", "sm_89" or "sm_90a".
  static const Target& named(std::string_view name);
  static std::span<const Target> all();
  /// The names of the targets that have a feature, for a message: "gfx942, gfx950".
  static std::string names_with(Feature feature);
};

}  // namespace wavesmith
