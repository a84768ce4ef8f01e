// The choice of tiles for attention and for decode.
#include "kernels/attention/config.hpp"

#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include "kernels/attention/parts.hpp"
#include "wavesmith/runtime/argument_errors.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int max_splits = 1024;

// A spec that was filled in by hand has not been through the signature.
void check_head_size(int head_size) {
  if (head_size < 8 || head_size > 256 || head_size % 8 != 0)
    throw Error(fmt::format("a spec's head size must be a multiple of 8, from 8 to 256, not {}.", head_size));
}

void choose(int& option, int choice) {
  if (option == 0) option = choice;
}

// The consumers hold a block's scores twice over, and the output. The defaults are the fastest that fit.
void configure_warp_specialized(AttentionConfig& config, const Target& target, const AttentionSpec& spec) {
  AttentionOptions& options = config.options;
  const int size = padded_head_size(spec.head_size);
  const bool changes =
      std::ranges::any_of(options.rules, [](const ScoreRule& rule) { return !!rule.change; });
  // With small heads the softmax takes as long as the products, and a third warpgroup hides it better.
  const bool suits_three = size == 64 && options.rules.empty() && !spec.packed &&
                           ceil_div(spec.queries, 192) * 192 <= spec.queries * 9 / 8;
  choose(options.tile_queries, spec.queries <= 64 ? 64 : suits_three ? 192 : 128);
  // The bounds of a sequence or a window take registers that the widest heads lack.
  const int widest_keys = spec.packed || !options.rules.empty() ? 64 : 80;
  choose(options.tile_keys,
         (changes ? std::array{128, 128, 64, 32} : std::array{128, 128, 96, widest_keys}).at(size / 64 - 1));
  choose(options.stages, 2);
  if (options.tile_queries % 64 != 0 || options.tile_queries > 192) {
    throw Error(fmt::format("`tile_queries` on {} must be 64, 128 or 192, not {}.", target.name,
                            options.tile_queries));
  }
  config.threads = 128 + 2 * options.tile_queries;
  const int rows_that_fit = (target.shared_bytes - 4096) / (2 * size);
  config.query_stages =
      2 * options.tile_queries + 2 * options.stages * options.tile_keys <= rows_that_fit ? 2 : 1;
  // About two rounds of the chip, so that the short items at the end of one band fill the gaps that its long
  // ones leave.
  const std::int64_t tiles = std::max<std::int64_t>(1, ceil_div(spec.queries, options.tile_queries));
  config.heads_together =
      options.causal == Causal::none ? 1 : static_cast<int>(ceil_div(2 * target.compute_units, tiles));
}

void configure_pipelined(AttentionConfig& config, const Target& target, const AttentionSpec& spec) {
  AttentionOptions& options = config.options;
  const int size = padded_head_size(spec.head_size);
  // Narrow loads take many registers for their addresses.
  const bool is_light = size <= 128 && spec.alignment >= 16;
  const int wave_queries = size <= 128 || spec.alignment >= 16 ? target.wave_size / 2 : 16;
  const bool eight_waves_keep_all_registers =
      8 * target.wave_size * target.max_registers_per_thread <= target.registers_per_unit;
  const bool takes_eight_waves =
      (is_light || eight_waves_keep_all_registers) && spec.queries > 4L * wave_queries;
  choose(options.tile_queries, wave_queries * (takes_eight_waves ? 8 : 4));
  // Otherwise a step passes through registers on its way to shared memory.
  const bool copies_directly = target.can_copy_async(16);
  if (is_light && (size == 64 || copies_directly)) choose(options.tile_keys, 64);
  choose(options.tile_keys, has_many_registers(target) ? 32 : 16);
  choose(options.stages, copies_directly ? 3 : 2);
  if (options.tile_queries % wave_queries != 0) {
    throw Error(fmt::format("`tile_queries` on {} must be a multiple of {}, not {}.", target.name,
                            wave_queries, options.tile_queries));
  }
  config.wave_queries = wave_queries;
  config.threads = options.tile_queries / wave_queries * target.wave_size;
}

AttentionConfig checked_config(const AttentionSpec& spec, const AttentionOptions& options) {
  check_head_size(spec.head_size);
  if (spec.queries < 0 || spec.queries > max_attention_length || spec.alignment < 2 || spec.alignment > 16 ||
      !std::has_single_bit(static_cast<unsigned>(spec.alignment))) {
    throw Error(fmt::format(
        "a spec's query length must be 0 to {}, and its alignment 2, 4, 8 or 16; they are {} and {}.",
        max_attention_length, spec.queries, spec.alignment));
  }
  if (std::min({options.tile_queries, options.tile_keys, options.stages}) < 0 || options.tile_queries > 256 ||
      options.tile_keys > 256 || options.tile_keys % 16 != 0 || options.stages == 1 || options.stages > 8) {
    throw Error(
        fmt::format("`tile_queries` must be at most 256, `tile_keys` a multiple of 16 up to 256, and "
                    "`stages` 2 to 8; they are {}, {} and {}.",
                    options.tile_queries, options.tile_keys, options.stages));
  }
  return {options};
}

void check_spec(const Target& target, const PagedDecodeSpec& spec) {
  check_head_size(spec.head_size);
  const Scalar cache = spec.cache_element;
  if (!is_fp8(cache)) require_dtype("k_pages", cache, spec.element);
  if (const std::optional<std::string> problem = target.fp8_mismatch(cache)) throw Error(*problem);
  if (spec.cache_alignment != 8 && spec.cache_alignment != 16) {
    throw Error(fmt::format(
        "the KV cache's rows must start at multiples of 8 or 16 bytes, and these start at multiples of {}.",
        spec.cache_alignment));
  }
  if (spec.page_size < 1 || spec.page_size > max_attention_length || spec.group < 1)
    throw Error(fmt::format("a spec cannot have a page size of {} and a GQA group of {} heads.",
                            spec.page_size, spec.group));
}

}  // namespace

AttentionConfig warp_specialized_config(const Target& target, const AttentionSpec& spec,
                                        const AttentionOptions& options) {
  AttentionConfig config = checked_config(spec, options);
  configure_warp_specialized(config, target, spec);
  return config;
}

AttentionConfig pipelined_config(const Target& target, const AttentionSpec& spec,
                                 const AttentionOptions& options) {
  AttentionConfig config = checked_config(spec, options);
  configure_pipelined(config, target, spec);
  return config;
}

DecodeConfig decode_config(const Target& target, const PagedDecodeSpec& spec,
                           const PagedDecodeOptions& options) {
  check_spec(target, spec);
  if (std::min({options.splits, options.tile_keys, options.stages}) < 0 || options.splits > max_splits ||
      options.tile_keys > 128 || options.tile_keys % 16 != 0) {
    throw Error(fmt::format(
        "`splits` must be at most {}, and `tile_keys` a multiple of 16 up to 128; they are {} and {}.",
        max_splits, options.splits, options.tile_keys));
  }
  DecodeConfig config{options, 16 * static_cast<int>(std::min<std::int64_t>(ceil_div(spec.group, 16), 4)),
                      spec.page_size >= 8 ? 256 : 1024};
  if (config.tile_heads == 48) config.tile_heads = 64;
  // A wide output may leave a wave too few registers for the addresses of all its copies, so others share
  // them.
  if (!has_many_registers(target) && spec.head_size > 128)
    config.tile_heads = std::max(config.tile_heads, spec.cache_alignment == 16 ? 32 : 64);
  if (options.tile_keys == 0) config.options.tile_keys = spec.head_size <= 64 ? 32 : 16;
  const bool copies_to_lds = target.has(Feature::direct_to_lds) && target.can_copy_async(16);
  if (options.stages == 0) config.options.stages = copies_to_lds ? 3 : 2;
  return config;
}

}  // namespace wavesmith::kernels
