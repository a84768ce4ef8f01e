// A block's product of a few tokens with many rows of weights, at the speed of memory.
//
// Each weight is used once, so it is loaded by the lane whose matrix operand it is, and only x is shared
// between waves. Codes are multiplied exactly, and a group's scale is
// applied to the group's f32 partial sum.
//
// Rows come in pairs, which the epilogue gets together: a gate with its up projection, say. A tile is 8
// pairs.
#pragma once

#include <functional>

#include "kernels/pack_weights/layout.hpp"

namespace wavesmith::kernels {

/// What the kernel is compiled for.
struct StreamProblem {
  Scalar activation = bf16;  ///< bf16 or f16.
  /// Without it, the weights are a row-major matrix of `element`, whose rows are aligned, whole 16-byte
  /// vectors.
  std::optional<PackedFormat> packed = {};
  Scalar element =
      bf16;            ///< The activations' type, or the chip's fp8 with an f32 scale for each 128×128 block.
  std::int64_t n = 0;  ///< Rows of weights.
  std::int64_t k = 0;
  std::int64_t pairs = 0;  ///< Usually `neighbouring_pairs(n)`, or n / 2.
  /// x is used as it is, and its rows are aligned, whole 16-byte vectors. Blocks then give `x_address` too,
  /// so that an x which is too large to be staged at once can travel with the weights.
  bool can_copy_x = false;

  [[nodiscard]] int bits() const;
  [[nodiscard]] std::optional<PackedLayout> layout(const Target& target) const;
};

struct StreamConfig {
  int tokens = 8;    ///< The most that a block takes: a power of two, up to 64.
  int tiles = 2;     ///< Of each wave.
  int waves_n = 4;   ///< Waves that share x and have tiles of their own.
  int waves_k = 2;   ///< Waves that share tiles and take turns along K.
  int splits = 1;    ///< Split-K among the blocks of a cluster.
  int depth = 2;     ///< Steps of 128 along K that a wave has in flight.
  int staged = 0;    ///< If 1, those steps wait in shared memory, by cp.async, and not in registers.
  int resident = 1;  ///< Blocks that must fit a compute unit.

  void fields(auto visit) {
    visit("tokens", tokens);
    visit("tiles", tiles);
    visit("waves_n", waves_n);
    visit("waves_k", waves_k);
    visit("splits", splits);
    visit("depth", depth);
    visit("staged", staged);
    visit("resident", resident);
  }

  [[nodiscard]] int pairs_per_block() const { return waves_n * tiles * 8; }
  /// Along the grid's x, where each `splits` neighbours share their pairs.
  [[nodiscard]] std::int64_t blocks(const StreamProblem& problem) const;
  [[nodiscard]] KernelOptions kernel_options(const Target& target) const;
};

struct StreamRequest {
  std::int64_t tokens = 1;    ///< Of one matrix. More than a block takes need several blocks.
  std::int64_t matrices = 1;  ///< How many such products one launch has, as with experts.
  int compute_units = 0;      ///< 0 stands for the target's usual card.
  Settings pinned = {};       ///< Fields of `StreamConfig`.
};

/// The configurations that fit the chip, fastest first by a cost model. There is at least one, or an Error.
std::vector<Candidate> rank_stream(const Target& target, const StreamProblem& problem,
                                   const StreamRequest& request);

struct RowPair {
  Value low;
  Value high;
};
/// Rows r and r + 8, which suits a plain product. A row may lie beyond n, and its sum is then to be ignored.
RowPair neighbouring_rows(const Value& pair);
constexpr std::int64_t neighbouring_pairs(std::int64_t n) { return (n + 15) / 16 * 8; }

/// Eight neighbouring elements of x. All are i32, but for the flag.
struct XPlace {
  Value token;
  Value column;  ///< A multiple of 8. With act-order, it is a position in the weights' order.
  Value inside;  ///< Whether the token and the first column exist.
};

struct PairPlace {
  Value token;
  Value pair;
  RowPair rows;
  Value inside;  ///< Whether the token and the pair exist.
};

/// One block's operands and hooks. All threads call each hook together, and a hook that is optional says so.
struct StreamBlock {
  Value weights;          ///< The first element of the matrix, or the first word of a packed expert.
  Value row_stride = {};  ///< Of row-major weights, as i64.
  /// For fp8: the address of the f32 scale of a block of rows and a step, both i32.
  std::function<Value(const Value& row_block, const Value& step)> block_scale = nullptr;
  Value first_pair;   ///< i32, and uniform.
  Value token_count;  ///< i32, up to `StreamConfig::tokens`.
  std::function<RowPair(const Value& pair)> rows = neighbouring_rows;

  /// Optional. It waits for the previous kernel, and is called before any other hook but `rows`.
  std::function<void()> wait = nullptr;
  /// The weights and their scales have been declared constant, so their loads start before `wait`.
  bool loads_early = false;

  /// Starts the loads for a place of x. See `load_x`.
  std::function<std::vector<Value>(const XPlace&)> load;
  /// With `can_copy_x`: the address of a place, which need not be valid outside.
  std::function<Value(const XPlace&)> x_address = nullptr;
  /// Optional. It runs once, while the first loads of x are in flight, and may use barriers.
  std::function<void()> prepare = nullptr;
  /// Turns what `load` gave into 8 activations, which must be 0 beyond K. By default that is the first value.
  std::function<Value(const XPlace&, const std::vector<Value>&)> convert = nullptr;

  /// Optional. Starts the loads that `finish` needs, before the main loop if there are registers for them.
  std::function<std::vector<Value>(const PairPlace&)> preload = nullptr;
  /// Gets the two f32 sums of a pair. Neighbouring threads have neighbouring pairs.
  std::function<void(const PairPlace&, const RowPair& sums, const std::vector<Value>& preloaded)> finish;
};

/// Loads a place from a token's row of x, with zeros outside. `alignment` is that of the rows, in bytes.
/// `weights` is as in `StreamBlock`, and is read only for act-order.
Value load_x(const Builder& b, const StreamProblem& problem, const Value& weights, const Value& row,
             int alignment, const XPlace& place);

/// The shared memory of a kernel that streams weights. Make it outside any loop or branch.
class WeightStream {
 public:
  WeightStream(const Builder& b, const StreamProblem& problem, const StreamConfig& config);

  /// All threads call this. Without `splits`, a kernel may call it again, as in a loop over experts.
  void multiply(const StreamBlock& block) const;

 private:
  Builder b_;
  StreamProblem problem_;
  StreamConfig config_;
  Value x_;
  Value sums_;
  Value ring_;
};

}  // namespace wavesmith::kernels
