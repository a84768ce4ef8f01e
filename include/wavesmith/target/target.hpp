#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "wavesmith/support/scalar.hpp"

namespace WAVESMITH_API wavesmith {

enum class Chip { gfx942, gfx950, sm_90a };

/// D[m, n] = A[m, k] · B[k, n] + C[m, n], done by one wave, with f32 sums: an MFMA, or Hopper's `mma.sync`.
struct MatrixInstruction {
  int m = 0;
  int n = 0;
  int k = 0;
  Scalar input = bf16;

  bool operator==(const MatrixInstruction&) const = default;
};

/// One chip, as data.
struct Target {
  Chip chip;
  std::string_view name;
  int wave_size;
  int max_threads;    ///< In a block.
  int max_cluster;    ///< Blocks in a cluster; 1 where there are no clusters.
  int shared_bytes;   ///< The most that one block can have.
  int compute_units;  ///< Of the usual card. A `Device` knows its own.
  int chiplets;       ///< Blocks go to them in turn, and each has its own L2.
  int sector_bytes;   ///< The least that moves between global memory's cache and a compute unit.
  Scalar native_e4m3;
  Scalar native_e5m2;
  std::vector<int> async_copy_bytes;  ///< What a lane can copy straight from global to shared memory.
  std::vector<MatrixInstruction> matrix_instructions;

  [[nodiscard]] bool is_amd() const { return chip != Chip::sm_90a; }
  /// For fp8 of the other family, a message that says why the chip cannot compute with it.
  [[nodiscard]] std::optional<std::string> fp8_mismatch(Scalar scalar) const;

  /// "gfx942", "gfx950" or "sm_90a".
  static const Target& named(std::string_view name);
  static std::span<const Target> all();
};

}  // namespace wavesmith
