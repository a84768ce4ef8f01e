// The product of many tokens with packed weights, on chips with TMA and wgmma.
//
// Only wgmma's A operand may be in registers, so it computes Yᵀ = W·Xᵀ. One producer thread loads x, codes
// and scales, a step of 128 along K to a stage. Each consumer warpgroup unpacks and scales its own rows, one
// run of 32 while the previous run is multiplied. So weights are rounded to the activations' type, unless
// `scales_sums`.
#pragma once

#include "kernels/quantized_linear/weight_stream.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/tile/cluster_sum.hpp"

namespace wavesmith::kernels {

struct UnpackingConfig {
  int tile_m = 128;   ///< Tokens, a multiple of 8 up to 256.
  int consumers = 2;  ///< Warpgroups.
  int tiles = 1;      ///< Of 64 rows, for each of them: 1 or 2.
  int stages = 3;
  int splits = 1;  ///< Split-K among the blocks of a cluster. Each block then takes one tile only.

  void fields(auto visit) {
    visit("tile_m", tile_m);
    visit("consumers", consumers);
    visit("tiles", tiles);
    visit("stages", stages);
    visit("splits", splits);
  }

  [[nodiscard]] int pairs_per_block() const { return consumers * tiles * 32; }
  [[nodiscard]] KernelOptions kernel_options() const {
    return {.threads = 128 * (consumers + 1), .cluster = splits};
  }
  /// Few tokens have fewer sums than weights, so a whole step's scale goes on its partial sums instead.
  [[nodiscard]] bool scales_sums(const PackedLayout& layout) const {
    return tile_m <= 32 && layout.groups_per_step() == 1;
  }
  /// Of shared memory.
  [[nodiscard]] int stage_bytes(const PackedLayout& layout) const;
};

/// The configurations that fit, fastest first. `tokens` in the request is that of one matrix, and `may_split`
/// says whether the kernel has a block for each tile. Options that cannot be met give an Error.
std::vector<Candidate> rank_unpacking(const Target& target, const StreamProblem& problem,
                                      const StreamRequest& request, bool may_split);

/// The launch's arguments for the pipeline's two views of the packed tensor of that name.
std::map<std::string, std::variant<std::string, BundleView>> unpacking_views(const PackedLayout& layout,
                                                                             const std::string& packed);

enum class Pairing {
  adjacent,  ///< Pair p is rows 2p and 2p + 1.
  halves,    ///< Pair p is rows p and n/2 + p, where n/2 is a multiple of 8.
};

/// All are i32, and uniform.
struct UnpackingTile {
  Value expert;
  Value first_pair;   ///< A multiple of `pairs_per_block`.
  Value first_token;  ///< A row of x.
};

/// One token's f32 sums for one or two neighbouring pairs.
struct PairSums {
  Value token;   ///< From the tile's first.
  int tile = 0;  ///< The first of the pairs is this far past the thread's `own_pair`.
  RowPair sums;
};

class UnpackingPipeline {
 public:
  /// Declares the parameters of `unpacking_views`. x is [tokens, K], and its rows are aligned to 16 bytes.
  UnpackingPipeline(const Builder& b, const PackedLayout& layout, const UnpackingConfig& config,
                    Pairing pairing, const TensorParam& x);

  /// Gives each warpgroup its registers and its role. `produce` runs in one thread.
  void specialize(const Builder::Body& produce, const Builder::Body& consume) const;

  /// The producer calls this for each tile.
  void load(const UnpackingTile& tile);
  /// The consumers call this for the same tiles. `finish` gets the thread's sums, a few tokens at a time.
  void multiply(const std::function<void(const std::vector<PairSums>&)>& finish);
  /// The first of a consumer thread's `tiles` neighbouring pairs, from the tile's first.
  [[nodiscard]] Value own_pair() const;

 private:
  struct OwnRow {
    Value codes;  // Offsets in a stage, in bytes.
    Value scales;
  };

  [[nodiscard]] std::vector<OwnRow> own_rows() const;
  [[nodiscard]] std::vector<Value> multiply_steps();
  void advance();

  Builder b_;
  PackedLayout layout_;
  UnpackingConfig config_;
  Pairing pairing_;
  Scalar activation_;
  int half_code_bytes_;
  int scale_box_rows_;
  int scale_box_stride_;
  hopper::TensorMap x_map_;
  hopper::TensorMap code_map_;
  hopper::TensorMap scale_map_;
  Value stages_;    // u8. A stage has two slabs of x, then the codes, then the scales.
  Value barriers_;  // For each stage, one that says that it is full; then one that it is empty.
  Value first_step_;
  Value end_step_;
  Var stage_;
  Var parity_;
  std::optional<hopper::ClusterSum> cluster_sum_;
};

}  // namespace wavesmith::kernels
