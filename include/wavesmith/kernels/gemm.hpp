#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "wavesmith/runtime/device.hpp"
#include "wavesmith/tile/schedule.hpp"

namespace WAVESMITH_API wavesmith {

/// C = alpha · A·B + beta · C + bias, summed in f32. The three tensors all have two axes, or all have a batch
/// axis in front. Any strides will do; a batch stride of 0 shares A or B. C must not overlap itself, A or B.
struct GemmArguments {
  Tensor a;          ///< M×K, of bf16, f16, or on AMD the chip's own fp8.
  Tensor b;          ///< K×N, of the same. For weights stored N×K, pass `weights.transposed()`.
  Tensor c;          ///< M×N, of f32, bf16 or f16.
  Buffer bias = {};  ///< N elements of f32, bf16 or f16, or null.
  float alpha = 1;
  float beta = 0;  ///< With 0, C is not read.
  /// At least `GemmPlan::workspace_bytes` of any content, for this launch alone. If it is null, the plan
  /// keeps its own for each stream.
  Buffer workspace = {};
};

/// What a kernel is specialised to. The sizes only guide the choice of tile: a plan runs any others too.
struct GemmSpec {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t batches = 1;
  TensorFormat a;  ///< Each has three axes.
  TensorFormat b;
  TensorFormat c;
  std::optional<Scalar> bias = {};
  bool reads_c = false;  ///< Whether beta may be other than 0.

  /// The most that these arguments allow a kernel to assume.
  static GemmSpec of(const GemmArguments& arguments);
  /// For matrices without gaps, at aligned addresses. `layout` is "nn", "nt", "tn" or "tt": a `t` in the
  /// first place means that A is stored K×M, and in the second that B is stored N×K.
  static GemmSpec dense(std::int64_t m, std::int64_t n, std::int64_t k, Scalar input, Scalar output,
                        std::string_view layout = "nt");
};

enum class GemmSchedule : std::uint8_t {
  automatic,
  tiles,       ///< A block for each tile of C.
  persistent,  ///< Each block takes whole tiles in turn.
  stream_k,    ///< The K steps of all tiles are dealt out evenly, so blocks share tiles.
};

/// Whatever is left at 0 is chosen from the spec and the chip.
struct GemmOptions {
  GemmSchedule schedule = GemmSchedule::automatic;
  Reduction reduction = Reduction::ordered;
  int blocks = 0;  ///< The grid of a persistent or Stream-K launch.
  int splits = 0;  ///< Cuts every tile's K into this many equal parts. It implies `stream_k`.
  int tile_m = 0;
  int tile_n = 0;
  int stages = 0;
  int cluster = 0;  ///< On Hopper, 1 or 2 blocks that share their tile of B.
};

/// The kernel that a plan would load on a card with the target's usual number of compute units.
Kernel gemm_kernel(const Target& target, const GemmSpec& spec, const GemmOptions& options = {});

/// A compiled GEMM. Copies share it, and any number of threads and streams may run it at once.
class GemmPlan {
 public:
  GemmPlan(const Device& device, const GemmSpec& spec, const GemmOptions& options = {});

  /// Queues the product. It never compiles: arguments that break the spec's promises are an error.
  void run(const GemmArguments& arguments, const std::optional<Stream>& stream = {}) const;

  /// The options, with every choice made.
  [[nodiscard]] const GemmOptions& options() const;
  [[nodiscard]] const Kernel& kernel() const;
  /// For arguments of any size. 0 unless blocks share tiles.
  [[nodiscard]] std::int64_t workspace_bytes() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Plans one product, runs it, and waits for it.
void gemm(const Device& device, const GemmArguments& arguments, const GemmOptions& options = {});

}  // namespace wavesmith
