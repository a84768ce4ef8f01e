// Which kernels suit a problem. The choice rests on how many rows an expert has on average.
#include <bit>
#include <cmath>

#include <fmt/core.h>

#include "kernels/moe/definition.hpp"

namespace wavesmith::kernels::moe {
namespace {

// From this many rows an expert, more tokens change no choice.
constexpr int saturating_rows = 512;

class Ranking {
 public:
  explicit Ranking(const RankRequest& request) : request_(request), pinned_(request.pinned.as<MoeConfig>()) {}

  [[nodiscard]] std::vector<Candidate> candidates() const {
    std::vector<Candidate> list;
    std::string obstacle;
    for (const Method method : methods()) {
      for (const MoeConfig& proposal : proposals(method)) {
        const MoeConfig config = completed(request_.pinned.as(proposal));
        const Settings settings = Settings::of(config);
        if (const std::string reason = obstacle_to(config); !reason.empty()) {
          obstacle = reason;
        } else if (std::ranges::count(list, settings, &Candidate::configuration) == 0) {
          list.push_back({.configuration = settings, .families = {settings.get<std::string>("method")}});
        }
      }
    }
    if (list.empty())
      throw Error(fmt::format("\"moe\" cannot run with \"{}\": {}.", request_.pinned.to_string(), obstacle));
    return list;
  }

 private:
  [[nodiscard]] std::vector<Method> methods() const {
    using enum Method;
    if (request_.pinned.find("method") != nullptr) return {pinned_.method};
    // Streaming has the shorter start, and its small blocks fill the chip even if few experts are hit.
    if (slots_ <= 64 && rows_ <= 2) return {unsorted, specialized, streamed, pipelined};
    if (rows_ <= 16) return {specialized, streamed, unsorted, pipelined};
    return {specialized, pipelined, streamed};
  }

  // Routing is uneven, so a tile has room for more than the mean.
  [[nodiscard]] int tile_for(int least, int most) const {
    const double wanted = std::min(rows_ + 3 * std::sqrt(rows_), static_cast<double>(experts_.tokens));
    return std::clamp(static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::min(wanted, 1024.0)))), least,
                      most);
  }

  [[nodiscard]] std::vector<MoeConfig> proposals(Method method) const {
    if (method == Method::specialized) return specialized_proposals();
    if (method == Method::pipelined) return pipelined_proposals();
    std::vector<MoeConfig> list;
    const int tile = std::max(tile_for(1, 64), std::min(8, tile_for_all_tokens()));
    for (const auto& [first, second] : {std::pair(0, 0), {1, 0}, {0, 1}, {2, 0}, {0, 2}, {3, 3}})
      list.push_back({.method = method, .tile_tokens = tile, .gate_up_stream = first, .down_stream = second});
    return list;
  }

  // Whether a step's codes and scales fit the registers that two blocks leave a thread.
  [[nodiscard]] bool fits_two_blocks() const {
    if (!experts_.packed) return true;
    const PackedLayout layout = experts_.layout_of(experts_.down());
    return layout.bits() == 4 && layout.step_scale_bytes() <= 8;
  }

  [[nodiscard]] std::vector<MoeConfig> specialized_proposals() const {
    const bool is_plain = !experts_.packed && !is_fp8(experts_.weight);
    const int best = tile_for(16, is_plain ? 160 : 128);
    std::vector<MoeConfig> list;
    // With few tokens, the dequantization of one block's eight waves cannot keep up with memory.
    if (!is_plain && !may_multiply_fp8_ && best <= 32 && fits_two_blocks())
      list.push_back({.method = Method::specialized, .tile_tokens = best, .resident = 2});
    for (const int tile : {std::max(best, 32), 128, 96, 64, 32, 16}) {
      list.push_back({.method = Method::specialized,
                      .tile_tokens = std::min(tile, std::max(best, 32)),
                      .multiplies_fp8 = may_multiply_fp8_});
    }
    return list;
  }

  [[nodiscard]] std::vector<MoeConfig> pipelined_proposals() const {
    const int best = tile_for(32, 128), deepest = may_multiply_fp8_ ? 128 : 64;
    std::vector<MoeConfig> list;
    for (const int tile : {best, std::max(best / 2, 32)}) {
      for (const int waves : {tile == 128 ? 8 : 256 / request_.target.wave_size, 4}) {
        for (const int depth : {deepest, deepest / 2})
          list.push_back({.method = Method::pipelined,
                          .tile_tokens = tile,
                          .tile_k = depth,
                          .waves = waves,
                          .multiplies_fp8 = may_multiply_fp8_});
      }
    }
    return list;
  }

  [[nodiscard]] int tile_for_all_tokens() const {
    return static_cast<int>(
        std::bit_ceil(static_cast<std::uint64_t>(std::min<std::int64_t>(experts_.tokens, 64))));
  }

  [[nodiscard]] int most_stages(const MoeConfig& config) const {
    const Experts experts(request_.target, request_.spec, config);
    if (config.method == Method::pipelined) return std::min(most_pipelined_stages(experts, config), 8);
    return std::min(most_specialized_stages(experts, config), 16);
  }

  [[nodiscard]] MoeConfig completed(MoeConfig config) const {
    if (config.streams() || !fault_in_sizes(config).empty()) return config;

    if (!config.evict_weights_first) config.evict_weights_first = 2 * rows_ <= config.tile_tokens;
    if (config.stages == 0)
      config.stages = std::min(most_stages(config), config.method == Method::pipelined ? 3 : 8);
    if (request_.pinned.find("ping_pong") == nullptr) config.ping_pong = can_ping_pong(config);
    return config;
  }

  [[nodiscard]] bool can_ping_pong(const MoeConfig& config) const {
    return config.method == Method::pipelined && request_.target.has(Feature::scheduling_hints) &&
           config.waves == 8 && config.stages >= 3 && !is_fp8(experts_.weight) &&
           experts_.has_aligned_weights() && experts_.x_alignment == 16 && request_.target.can_copy_async(16);
  }

  // Why the sizes make no kernel, or else nothing.
  [[nodiscard]] static std::string fault_in_sizes(const MoeConfig& config) {
    const auto is_among = [](int value, std::initializer_list<int> choices) {
      return std::ranges::count(choices, value) > 0;
    };
    const int tile = config.tile_tokens;
    if (config.sort_blocks < 1 || config.sort_blocks > 1024) return "`sort_blocks` must be 1 to 1024";
    if (config.resident != 1 && (config.resident != 2 || tile > 32))
      return "`resident` must be 1, or 2 for tiles of up to 32 tokens";
    if (config.streams())
      return is_among(tile, {1, 2, 4, 8, 16, 32, 64}) ? "" : "`tile_tokens` must be a power of two up to 64";
    if (config.method == Method::specialized)
      return tile > 0 && tile <= 192 && tile % 16 == 0 ? ""
                                                       : "`tile_tokens` must be a multiple of 16 up to 192";
    if (tile < 1 || tile > 256 || tile % 32 != 0) return "`tile_tokens` must be a multiple of 32 up to 256";
    if (!is_among(config.waves, {4, 8})) return "`waves` must be 4 or 8";
    return is_among(config.tile_k, {32, 64, 128}) ? "" : "`tile_k` must be 32, 64 or 128";
  }

  [[nodiscard]] std::string obstacle_to(const MoeConfig& config) const {
    if (std::string fault = fault_in_sizes(config); !fault.empty()) return fault;
    if (config.multiplies_fp8 && (config.streams() || !may_multiply_fp8_ || config.tile_tokens > 128))
      return "`multiplies_fp8` needs \"quantize_activations\", and tiles of up to 128 tokens that do not "
             "stream";
    if (config.ping_pong && !can_ping_pong(config))
      return "`ping_pong` needs 16-byte copies into LDS, 16-bit weights, 8 waves and 3 stages";
    if (config.streams()) {
      if (std::min(config.gate_up_stream, config.down_stream) < 0)
        return "a place in a ranking cannot be negative";
      return experts_.has_aligned_weights() ? ""
                                            : "streaming needs weights whose rows are aligned to 16 bytes";
    }
    if (config.method == Method::pipelined && experts_.packed) return "`pipelined` takes no packed weights";
    if (config.method == Method::specialized) {
      if (!request_.target.has(Feature::wgmma) || !request_.target.has(Feature::tma))
        return "`specialized` needs wgmma and TMA";
      const bool suits_packing =
          !experts_.packed || (!experts_.packed->has_order && experts_.intermediate % 16 == 0);
      if (!experts_.has_aligned_weights() || experts_.x_alignment < 16 || experts_.hidden % 8 != 0 ||
          !suits_packing)
        return "`specialized` needs rows that are aligned to 16 bytes, and takes no act-order";
    }
    if (config.stages < 2 || config.stages > most_stages(config))
      return fmt::format("it needs at least 2 stages, and {} fit shared memory", most_stages(config));
    return "";
  }

  const RankRequest& request_;
  MoeConfig pinned_;
  Experts experts_{request_.target, request_.spec, {}};
  bool may_multiply_fp8_ = experts_.given.flag("quantize_activations");
  std::int64_t slots_ = experts_.tokens * experts_.top_k;
  double rows_ = static_cast<double>(slots_) / experts_.experts;
};

}  // namespace

Experts::Experts(const Target& chip, const Specialization& specialization, const MoeConfig& config)
    : MoeSpec(specialization.as<MoeSpec>()),
      target(chip),
      given(specialization),
      dtype(given.dtype("x")),
      weight(given.has("gate_up") ? given.dtype("gate_up") : dtype),
      operand(config.multiplies_fp8 ? weight : dtype),
      packed(packed_format_of(given)),
      is_interleaved(given.flag("interleaved")) {
  if (const std::optional<std::string> problem = target.fp8_mismatch(weight)) throw Error(*problem);
}

double Experts::expected_hits() const {
  return experts *
         (1 - std::pow(std::max(1 - static_cast<double>(top_k) / experts, 0.0), static_cast<double>(tokens)));
}

bool Experts::has_aligned_weights() const {
  const int vector = 16 / byte_size(weight);
  return packed || (weight_alignment == 16 && hidden % vector == 0 && intermediate % vector == 0);
}

std::vector<Candidate> rank_moe(const RankRequest& request) { return Ranking(request).candidates(); }

std::int64_t shared_token_count(const MoeSpec& spec, std::int64_t tokens) {
  const std::int64_t most = divided_up(saturating_rows * spec.experts, spec.top_k);
  return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(std::min(tokens, most))));
}

}  // namespace wavesmith::kernels::moe
