#pragma once

#include "wavesmith/kernels/gemm.hpp"
#include "wavesmith/tile/mma.hpp"

namespace wavesmith::kernels {

enum class GemmStructure : std::uint8_t {
  pipelined,    // Every wave loads and multiplies. Any chip, any view.
  ping_pong,    // gfx950: two waves to a SIMD, which take turns.
  specialized,  // Hopper: a producer warpgroup drives TMA for the consumers.
};

// Every choice that goes into a GEMM kernel.
struct GemmConfig {
  GemmOptions options;
  GemmStructure structure = GemmStructure::pipelined;
  MmaShape tile;
  int threads = 0;
  SchedulePolicy policy;
};

// Also refuses a spec or options that no kernel can meet.
GemmConfig choose_config(const Target& target, int compute_units, const GemmSpec& spec,
                         const GemmOptions& options);
Kernel build_gemm(const Target& target, const GemmSpec& spec, const GemmConfig& config);

// Tile coordinates are 32-bit, and the last tile may reach past the edge.
inline constexpr std::int64_t max_gemm_extent = (1LL << 31) - 4096;

// With a batch axis, once their sizes are found to agree.
struct GemmTensors {
  explicit GemmTensors(const GemmArguments& arguments);

  Tensor a, b, c;
  std::int64_t batches, m, n, k;
};

}  // namespace wavesmith::kernels
