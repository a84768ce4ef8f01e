// A projection for a few tokens an expert, whose time is that of reading the weights.
#include "wavesmith/builder/streaming.hpp"

#include <cmath>

#include <fmt/core.h>

#include "kernels/moe/operands.hpp"
#include "kernels/quantized_linear/weight_stream.hpp"

namespace wavesmith::kernels::moe {
namespace {

StreamProblem stream_problem(const Experts& experts, const Projection& projection) {
  return {.activation = experts.dtype,
          .packed = experts.packed,
          .element = experts.weight,
          .n = projection.rows,
          .k = projection.k,
          .pairs = projection.is_gated ? projection.channels : neighbouring_pairs(projection.rows),
          .can_copy_x = (!projection.is_gated || experts.x_alignment == 16) && projection.k % 8 == 0 &&
                        !(experts.packed && experts.packed->has_order)};
}

// Small blocks, each with a few steps of K for a wave. They spread evenly whichever experts are hit, and
// leave room for the next kernel's blocks to start on their weights.
StreamConfig small_blocks(const StreamProblem& problem, int tokens) {
  const int steps = divided_up(static_cast<int>(problem.k), PackedLayout::step);
  StreamConfig config{.tokens = tokens, .tiles = 1, .waves_n = 1, .waves_k = 4, .depth = 3, .staged = 1};
  if (tokens > 1 && problem.bits() < 16) {
    config.waves_n = 4;
    config.waves_k = 2;
  } else if (tokens > 2) {
    config.tiles = config.waves_n = config.depth = 2;
  } else if (problem.bits() == 16 && steps >= 32) {
    config.waves_k = 8;
  }
  while (config.waves_k > 1 && steps < 3 * config.waves_k) config.waves_k /= 2;
  return config;
}

// Best first.
std::vector<StreamConfig> stream_configs(const Experts& experts, const Projection& projection, int tokens) {
  const StreamProblem problem = stream_problem(experts, projection);
  std::vector<StreamConfig> configs;
  if (experts.target.has(Feature::cp_async) && tokens <= 8) configs.push_back(small_blocks(problem, tokens));
  const std::int64_t groups = std::max<std::int64_t>(
      {std::llround(experts.expected_hits()), experts.tokens * experts.top_k / tokens, 1});
  for (const Candidate& candidate :
       rank_stream(experts.target, problem, {.tokens = tokens, .matrices = groups})) {
    if (const auto config = candidate.configuration.as<StreamConfig>(); config.tokens == tokens)
      configs.push_back(config);
  }
  if (configs.empty())
    throw Error(fmt::format("no weight stream for {} tokens fits {}.\n  Lower `tile_tokens`.", tokens,
                            experts.target.name));
  return configs;
}

// The rows that one block multiplies by an expert.
struct RowGroup {
  Value expert;
  Value count;
  std::function<Value(const Value& index)> row;  // In the workspace.
  std::function<Value(const Value& row)> token;
};

class StreamingProjection {
 public:
  StreamingProjection(const Experts& experts, const Projection& projection, const MoeConfig& config,
                      const StreamConfig& stream)
      : experts_(experts), projection_(projection), config_(config), stream_config_(stream) {}

  BundleLaunch build() {
    if (!experts_.packed) {
      weights_ = b_.tensor_param(projection_.name, {.element = experts_.weight, .rank = 3, .alignment = 16});
    }
    // Only the first projection can still be running, and it writes nothing but its result. So the second
    // finds its expert and starts on the weights without waiting.
    if (projection_.is_gated) {
      follow_previous_kernel(b_);
    } else {
      operands_.declare_weights_constant();
      if (weights_) declare_constant(weights_->data);
    }
    if (config_.method == Method::unsorted) {
      multiply_unsorted();
    } else {
      multiply_sorted();
    }
    const char* groups = config_.method == Method::unsorted ? "slots" : "most_tiles";
    return {b_.finish(), {fmt::format("{} * {}", groups, blocks_)}};
  }

 private:
  // The slots that name one expert are cut into groups, and the blocks of each group's first slot take it.
  void multiply_unsorted() {
    ExpertIds ids(b_, experts_);
    if (!projection_.is_gated) ids.declare_constant();
    Value slot = quotient_of(b_.block_id(), blocks_);
    const Value expert = uniform(ids.expert_of(slot));
    const auto token_of = [&](const Value& row) { return quotient_of(row, experts_.top_k); };
    if (config_.tile_tokens == 1)
      return multiply_if(expert >= 0,
                         {expert, b_.constant(i32, 1), [&](const Value&) { return slot; }, token_of});

    const Value members = b_.shared("members", i32, config_.tile_tokens);
    const Value lower_lanes = (b_.constant(u64, 1) << cast(b_.lane_id(), u64)) - 1;
    const auto count_lanes = [](const Value& lanes) { return cast(popcount(lanes), i32); };
    Var earlier = b_.var(0), later = b_.var(0);
    // Each pass has two loads in flight.
    const int lanes = experts_.target.wave_size;
    b_.for_range(0, ids.slots(), 2 * lanes, [&](const Value& first) {
      const std::array<Value, 2> others = {first + b_.lane_id(), first + b_.lane_id() + lanes};
      const std::array<Value, 2> chosen = {ids.expert_of(others[0]), ids.expert_of(others[1])};
      for (int i = 0; i < 2; ++i) {
        const Value follows = chosen[i] == expert && others[i] >= slot;
        const Value followers = ballot(follows);
        const Value place = later + count_lanes(followers & lower_lanes);
        b_.store_if(follows && place < config_.tile_tokens && b_.wave_id() == 0, members + place, others[i]);
        earlier += count_lanes(ballot(chosen[i] == expert && others[i] < slot));
        later += count_lanes(followers);
      }
    });
    b_.barrier();
    const Value count = min(later, config_.tile_tokens);
    multiply_if(expert >= 0 && remainder_of(earlier, config_.tile_tokens) == 0,
                {expert, count, [&](const Value& index) { return b_.load(members + min(index, count - 1)); },
                 token_of});
  }

  void multiply_sorted() {
    TileList list(b_, config_);
    if (!projection_.is_gated) list.declare_constant();
    const Value token_of_row = projection_.is_gated ? list_param(b_, "token_of_row") : Value();
    const Value index = quotient_of(b_.block_id(), blocks_);
    b_.when(
        index < list.items(1),
        [&] {
          const ExpertTile tile = list.item(index, 1);
          multiply({tile.expert, tile.rows,
                    [&](const Value& row) { return tile.first_row + min(row, tile.rows - 1); },
                    [&](const Value& row) { return b_.load(token_of_row + row); }});
        },
        [&] { stand_by(); });
  }

  void multiply_if(const Value& has_work, const RowGroup& group) const {
    b_.when(uniform(cast(has_work, i32)) != 0, [&] { multiply(group); }, [&] { stand_by(); });
  }

  // A kernel must not end before the previous one, since the next waits only for this. One block sees to
  // that.
  void stand_by() const {
    if (!projection_.is_gated) b_.when(b_.block_id() == 0, [&] { follow_previous_kernel(b_); });
  }

  void multiply(const RowGroup& group) const {
    const TensorParam &input = operands_.input, &output = operands_.output;
    const Value column = quotient_of(remainder_of(b_.block_id(), blocks_), stream_config_.splits);
    StreamBlock block{.weights = weights_ ? weights_->data + group.expert * weights_->strides[0]
                                          : operands_.packed_expert(group.expert),
                      .row_stride = weights_ ? weights_->strides[1] : Value(),
                      .first_pair = column * stream_config_.pairs_per_block(),
                      .token_count = group.count};
    block.block_scale = [&](const Value& row_block, const Value& step) {
      return operands_.block_scale(group.expert, row_block * weight_block, step);
    };
    if (projection_.is_gated) {
      block.rows = [&](const Value& pair) {
        return RowPair{operands_.weight_row(0, pair), operands_.weight_row(1, pair)};
      };
    } else {
      block.wait = [&] { follow_previous_kernel(b_); };
      block.loads_early = true;
    }
    const auto input_row = [&](const XPlace& place) {
      const Value row = group.row(place.token);
      return input.data + (projection_.is_gated ? group.token(row) : row) * input.strides[0];
    };
    block.load = [&](const XPlace& place) {
      return std::vector{
          load_x(b_, problem_, block.weights, input_row(place), input.format.alignment, place)};
    };
    block.x_address = [&](const XPlace& place) { return input_row(place) + place.column; };
    if (experts_.given.has(projection_.name + "_bias")) {
      block.preload = [&](const PairPlace& place) {
        return std::vector{operands_.bias(group.expert, place.rows.low),
                           operands_.bias(group.expert, place.rows.high)};
      };
    }
    block.finish = [&](const PairPlace& place, const RowPair& sums, const std::vector<Value>& bias) {
      const Value low = bias.empty() ? sums.low : sums.low + bias[0];
      const Value high = bias.empty() ? sums.high : sums.high + bias[1];
      const Value start = output.data + group.row(place.token) * output.strides[0];
      const auto store = [&](const Value& channel, const Value& result) {
        b_.store_if(place.inside && channel < projection_.channels, start + channel,
                    cast(result, experts_.dtype));
      };
      if (projection_.is_gated) return store(place.pair, operands_.activate(low, high));
      store(place.rows.low, low);
      store(place.rows.high, high);
    };
    stream_.multiply(block);
  }

  const Experts& experts_;
  const Projection& projection_;
  const MoeConfig& config_;
  const StreamConfig& stream_config_;
  StreamProblem problem_ = stream_problem(experts_, projection_);
  int blocks_ = static_cast<int>(stream_config_.blocks(problem_));  // Of one group of rows.
  Builder b_{"moe_" + projection_.name, experts_.target, stream_config_.kernel_options(experts_.target)};
  Operands operands_{b_, experts_, projection_};
  WeightStream stream_{b_, problem_, stream_config_};
  std::optional<TensorParam> weights_;
};

}  // namespace

BundleLaunch streaming_launch(const Experts& experts, const Projection& projection, const MoeConfig& config) {
  const std::vector<StreamConfig> ranked = stream_configs(experts, projection, config.tile_tokens);
  const std::size_t place = projection.is_gated ? config.gate_up_stream : config.down_stream;
  return StreamingProjection(experts, projection, config, ranked[std::min(place, ranked.size() - 1)]).build();
}

}  // namespace wavesmith::kernels::moe
