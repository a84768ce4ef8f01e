// What the files of the `moe` operator share.
//
// A slot is one of a token's top-k choices. The sort gives each slot that names an expert a row, and an
// expert's rows are consecutive. The two projections work on tiles of those rows, and the combine adds up
// each token's.
#pragma once

#include "kernels/division.hpp"
#include "kernels/pack_weights/layout.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels::moe {

struct MoeSpec {
  std::int64_t tokens = 0;  ///< It only guides the configuration.
  int hidden = 0;
  int intermediate = 0;
  int experts = 0;
  int top_k = 0;
  // In bytes, of the rows.
  int x_alignment = 16;
  int weight_alignment = 16;
  int y_alignment = 16;  ///< The residual's too.

  void fields(auto visit) {
    visit("tokens", tokens);
    visit("hidden", hidden);
    visit("intermediate", intermediate);
    visit("experts", experts);
    visit("top_k", top_k);
    visit("x_alignment", x_alignment);
    visit("weight_alignment", weight_alignment);
    visit("y_alignment", y_alignment);
  }
};

/// The side of the square of fp8 weights that shares a scale.
inline constexpr int weight_block = 128;

/// One of an expert's two matrices. Kernels take its rows in two halves: the gates and the up projections, or
/// the first and the second half of a tile of `down`.
struct Projection {
  bool is_gated = false;
  std::string name;
  int rows = 0;      ///< Of the weights.
  int channels = 0;  ///< Of the result.
  int k = 0;
};

struct MoeConfig;

/// A specialization, read once.
struct Experts : MoeSpec {
  Experts(const Target& chip, const Specialization& specialization, const MoeConfig& config);

  [[nodiscard]] Projection gate_up() const {
    return {true, "gate_up", 2 * intermediate, intermediate, hidden};
  }
  [[nodiscard]] Projection down() const { return {false, "down", hidden, hidden, intermediate}; }
  [[nodiscard]] PackedLayout layout_of(const Projection& projection) const {
    return {target, packed.value(), projection.rows, projection.k};
  }
  /// How many experts even routing is expected to hit.
  [[nodiscard]] double expected_hits() const;
  /// Whether the projections multiply in fp8.
  [[nodiscard]] bool multiplies_fp8() const { return operand != dtype; }
  /// Whether every row of the weights is whole, aligned vectors of 16 bytes.
  [[nodiscard]] bool has_aligned_weights() const;

  const Target& target;
  const Specialization& given;
  Scalar dtype;
  Scalar weight;   ///< `dtype`, or fp8. With packed weights it is `dtype`.
  Scalar operand;  ///< What the matrix instructions take.
  std::optional<PackedFormat> packed;
  bool is_interleaved;
};

enum class Method {
  unsorted,     ///< Streams the weights, and each block looks through the ids itself. It suits a few slots.
  streamed,     ///< Streams the weights, after a sort.
  pipelined,    ///< Tiles, whose waves all load and multiply.
  specialized,  ///< Tiles, with warp specialization and wgmma.
};
inline std::vector<std::string_view> choices_of(Method /*unused*/) {
  return {"unsorted", "streamed", "pipelined", "specialized"};
}

struct MoeConfig {
  Method method = Method::unsorted;
  int tile_tokens = 0;  ///< The most rows of one expert that a block takes at once.
  int stages = 0;
  int sort_blocks = 64;  ///< At most.
  // Of `pipelined`.
  int tile_k = 0;
  int waves = 0;  ///< Each has 16 rows of a half.
  bool ping_pong = false;
  // Of the methods that stream: places in each projection's ranking of `StreamConfig`s.
  int gate_up_stream = 0;
  int down_stream = 0;
  bool multiplies_fp8 = false;

  int resident = 1;  ///< The blocks of `specialized` that may share a compute unit: 1 or 2.
  std::optional<bool> evict_weights_first = {};

  void fields(auto visit) {
    visit("method", method);
    visit("tile_tokens", tile_tokens);
    visit("stages", stages);
    visit("sort_blocks", sort_blocks);
    visit("tile_k", tile_k);
    visit("waves", waves);
    visit("ping_pong", ping_pong);
    visit("gate_up_stream", gate_up_stream);
    visit("down_stream", down_stream);
    visit("multiplies_fp8", multiplies_fp8);

    visit("resident", resident);
    visit("evict_weights_first", evict_weights_first);
  }

  [[nodiscard]] bool streams() const { return method == Method::unsorted || method == Method::streamed; }
  /// Each expert's first row is a multiple of this, and so is each tile's.
  [[nodiscard]] int granule() const { return method == Method::specialized ? 16 : 1; }
};

using LaunchArguments = decltype(BundleLaunch::arguments);

/// A projection's kernel, with the arguments that are its own.
BundleLaunch streaming_launch(const Experts& experts, const Projection& projection, const MoeConfig& config);
BundleLaunch pipelined_launch(const Experts& experts, const Projection& projection, const MoeConfig& config);
BundleLaunch specialized_launch(const Experts& experts, const Projection& projection,
                                const MoeConfig& config);
BundleLaunch quantize_launch(const Experts& experts, const Projection& projection);
BundleLaunch sort_launch(const Experts& experts, const MoeConfig& config);
BundleLaunch combine_launch(const Experts& experts, const MoeConfig& config);

/// How many stages of these tiles fit shared memory.
int most_pipelined_stages(const Experts& experts, const MoeConfig& config);
int most_specialized_stages(const Experts& experts, const MoeConfig& config);

std::vector<Candidate> rank_moe(const RankRequest& request);
/// The count of tokens whose plan serves this one.
std::int64_t shared_token_count(const MoeSpec& spec, std::int64_t tokens);
BundleVariant build_variant(const Experts& experts, const MoeConfig& config);
Reference moe_reference();

/// Declares a list of i32 in the workspace. As a tensor it has bounds, which the simulator holds kernels to.
inline Value list_param(const Builder& b, std::string_view name) {
  return b.tensor_param(name, {.element = i32, .rank = 1, .alignment = 16}).data;
}

}  // namespace wavesmith::kernels::moe
