// The choice of attention's tiles.
#include "kernels/attention/config.hpp"

#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include "wavesmith/runtime/argument_errors.hpp"

namespace wavesmith::kernels {
namespace {

// The widest output that a warpgroup's registers hold.
constexpr int widest_output = 256;
// A queue's barriers and notes, with the padding before the next tiles.
constexpr int queue_overhead_bytes = 1024;

void choose(int& option, int choice) {
  if (option == 0) option = choice;
}

std::int64_t rows_of(const AttentionProblem& problem) {
  return problem.queries * (problem.packs_heads ? problem.group : 1);
}

int sliced_values(const AttentionProblem& problem) {
  return padded_head_size(
      static_cast<int>(ceil_div(problem.value_size, ceil_div(problem.value_size, widest_output))));
}

// The consumers hold a block's scores twice over, its part of a mask tensor, and the output. These are the
// fastest that fit.
int specialized_tile_keys(const AttentionConfig& config) {
  const AttentionProblem& problem = config.problem;
  const std::vector<ScoreRule>& rules = config.options.rules;
  const int column = config.tile_values / 64 - 1;
  if (config.queues_bias) return column < 2 ? 128 : 64;
  if (problem.mask && !(config.summarizes_mask() && problem.mask->is_boolean()))
    return std::array{64, 64, 32, 32}.at(column);
  if (problem.mask || std::ranges::any_of(rules, [](const ScoreRule& rule) { return !!rule.change; }))
    return std::array{128, 128, 64, 32}.at(column);
  // The bounds of a sequence or a window take registers that the widest heads lack.
  const bool is_plain = problem.batching == Batching::dense && rules.empty() && !config.has_producer_team() &&
                        !problem.splits_keys;
  return std::array{128, 128, 96, is_plain ? 80 : 64}.at(column);
}

// A producer that gathers or widens, dropout, and rules that change the scores leave the consumers fewer
// registers.
int most_keys_without_spills(const AttentionConfig& config) {
  const AttentionProblem& problem = config.problem;
  const int column = config.tile_values / 64 - 1;
  const bool has_wide_keys = problem.head_size > 128;
  const bool changes_scores =
      std::ranges::any_of(config.options.rules, [](const ScoreRule& rule) { return !!rule.change; });
  if (is_fp8(problem.cache_element)) return std::array{128, has_wide_keys ? 64 : 128, 64, 32}.at(column);
  if (problem.is_paged() || problem.isolates_sequences)
    return std::array{128, has_wide_keys ? 96 : 128, 64, 48}.at(column);
  if (problem.dropout > 0 && column == 3) return 48;
  return changes_scores && column == 1 && (has_wide_keys || problem.packs_heads) ? 96 : 128;
}

void configure_warp_specialized(AttentionConfig& config, const Target& target) {
  const AttentionProblem& problem = config.problem;
  AttentionOptions& options = config.options;
  const int size = padded_head_size(problem.head_size);
  const std::int64_t rows = rows_of(problem);
  config.tile_values = sliced_values(problem);
  // With small heads the softmax takes as long as the products, and a third warpgroup hides it better.
  const bool suits_three = size == 64 && config.tile_values == 64 && options.rules.empty() &&
                           problem.batching == Batching::dense && !config.has_producer_team() &&
                           !problem.splits_keys && ceil_div(rows, 192) * 192 <= rows * 9 / 8;
  choose(options.tile_queries, rows <= 64 || size > widest_output ? 64 : suits_three ? 192 : 128);
  if (options.tile_queries % 64 != 0 || options.tile_queries > 192) {
    throw Error(fmt::format("`tile_queries` on {} must be 64, 128 or 192, not {}.", target.name,
                            options.tile_queries));
  }
  config.threads = 128 + 2 * options.tile_queries;

  config.queues_bias =
      config.has_aligned_bias() && size + config.tile_values <= 320 && options.tile_keys % 64 == 0;
  const int bias_bytes = config.queues_bias ? byte_size(problem.mask.value().element) : 0;
  const auto fits = [&](int query_stages, int stages, int keys) {
    return 2 * (query_stages * options.tile_queries * size + stages * keys * (size + config.tile_values) +
                options.tile_queries * keys * bias_bytes) <=
           target.shared_bytes - (config.queues_bias ? 4 : 3) * queue_overhead_bytes;
  };
  int keys = std::min(specialized_tile_keys(config), most_keys_without_spills(config));
  if (config.queues_bias) keys = std::max(keys / 64, 1) * 64;
  // A packed tile has few positions, so wide blocks would lie mostly outside their window.
  if (problem.has_short_window && problem.packs_heads) keys = std::min(keys, 64);
  while (keys > 16 && !fits(1, std::max(options.stages, 2), keys)) keys = std::bit_floor<unsigned>(keys - 1);
  choose(options.tile_keys, keys);
  // Few rows leave the kernel bound by memory, and short items by the producer's latency. Both want it
  // further ahead.
  const bool runs_ahead = config.has_producer_team() || problem.splits_keys;
  for (const int stages : {4, 3}) {
    if (runs_ahead && fits(options.tile_queries == 64 ? 1 : 2, stages, options.tile_keys))
      choose(options.stages, stages);
  }
  choose(options.stages, 2);
  config.query_stages = runs_ahead && size == 64 && fits(3, options.stages, options.tile_keys) ? 3
                        : fits(2, options.stages, options.tile_keys)                           ? 2
                                                                                               : 1;
  // About two rounds of the chip, so that the short items at the end of one band fill the gaps that its long
  // ones leave.
  const std::int64_t tiles = std::max<std::int64_t>(1, ceil_div(rows, options.tile_queries));
  config.heads_together =
      options.causal == Causal::none ? 1 : static_cast<int>(ceil_div(2 * target.compute_units, tiles));
}

void configure_latent(AttentionConfig& config) {
  AttentionOptions& options = config.options;
  choose(options.tile_queries, 64);
  choose(options.tile_keys, config.problem.packs_heads ? 64 : 48);  // Unpacked, 64 would spill.
  choose(options.stages, 2);
  if (options.tile_queries != 64)
    throw Error(fmt::format("`tile_queries` for values that are a view of the keys must be 64, not {}.",
                            options.tile_queries));
  config.threads = 3 * 128;
  config.tile_values = 2 * padded_head_size(config.problem.value_size / 2);
  config.shares_tiles = true;
}

// Few rows. Blocks are small, so that many fit a compute unit and their loads keep its memory busy.
void configure_for_decode(AttentionConfig& config, const Target& target) {
  const AttentionProblem& problem = config.problem;
  const int size = padded_head_size(std::max(problem.head_size, problem.value_size));
  int rows = static_cast<int>(std::bit_ceil<std::uint64_t>(std::max<std::int64_t>(rows_of(problem), 16)));
  // A wide output may leave a wave too few registers for the addresses of all its copies, so others share
  // them.
  if (size > 128 && (problem.cache_alignment < 16 || (rows > 16 && !has_many_registers(target)))) rows = 64;
  // Paged rows of 192 leave too few beside a mask's loads, or the bounds of a head that is narrower than
  // that.
  if (size == 192 && problem.is_paged() && (problem.mask || problem.head_size < size) &&
      !has_many_registers(target))
    rows = std::max(rows, 32);
  // A step moves 8 KB at least, and twice that where no page table takes registers.
  const int row_bytes = size * byte_size(problem.cache_element);
  const bool takes_more =
      !problem.is_paged() && target.has(Feature::cp_async) && size <= 128 && !problem.mask;
  config.wave_queries = 16;
  // The shortest rows take the most instructions for each byte, and only more waves hide their latency.
  if (row_bytes <= 64 && rows == 16 && !problem.mask && !has_many_registers(target))
    config.min_blocks_per_unit = 12;
  choose(config.options.tile_queries, rows);
  choose(config.options.tile_keys, row_bytes <= 128 || takes_more ? 32 : 16);
  choose(config.options.stages, target.has(Feature::direct_to_lds) && target.can_copy_async(16) ? 3 : 2);
}

// Heads beyond 256 leave a wave room for 16 rows, and a block room for few keys.
void configure_for_wide_heads(AttentionConfig& config, const Target& target) {
  config.shares_tiles = config.problem.values_in_keys && has_many_registers(target);
  config.reads_ahead =
      config.shares_tiles && config.problem.cache_alignment == 16 && !is_fp8(config.problem.cache_element);
  // They are whole slabs of 128 bytes of the keys' tiles.
  const int slab = 128 / byte_size(config.problem.cache_element);
  if (config.shares_tiles)
    config.tile_values = static_cast<int>(ceil_div(config.problem.value_size, slab)) * slab;
  config.wave_queries = 16;
  config.prefetches = target.can_copy_async(16) && config.problem.cache_alignment == 16;
  choose(config.options.tile_queries, 64);
  choose(config.options.tile_keys, config.reads_ahead ? 32 : 16);
  choose(config.options.stages, 2);
}

// Where mma.sync is the fastest product, reading K and V from shared memory limits it. So a warp takes 32
// rows, and uses each fragment twice. But with heads of 128 it then has registers for only 32 keys, and along
// a causal mask's edge, small square tiles do better. Dropout leaves too few registers for 32 rows.
void configure_for_mma_sync(AttentionConfig& config) {
  AttentionOptions& options = config.options;
  const int size = padded_head_size(std::max(config.problem.head_size, config.problem.value_size));
  const bool has_tall_warps = (size == 64 || options.causal == Causal::none) && config.problem.dropout == 0 &&
                              options.tile_queries % 32 == 0;
  const bool has_few_keys = has_tall_warps && size > 64;
  config.wave_queries = has_tall_warps ? 32 : 16;
  config.interleaves_loads = true;
  choose(options.tile_queries, 4 * config.wave_queries);
  choose(options.tile_keys, has_few_keys ? 32 : 64);
  choose(options.stages, has_few_keys ? 3 : 2);
}

// Shortens the ring and then the blocks of keys, unless the caller chose them, until they fit.
void fit_shared_memory(AttentionConfig& config, const Target& target, const AttentionOptions& asked) {
  AttentionOptions& options = config.options;
  const int size = padded_head_size(config.problem.head_size);
  const int key_bytes =
      (size + (config.shares_tiles ? 0 : config.tile_values)) * byte_size(config.problem.cache_element);
  const int page_table_bytes = config.problem.is_paged() ? 4096 : 0;
  const auto fits = [&] {
    const int query_bytes = config.holds_queries(target) ? 0 : 2 * options.tile_queries * size;
    return query_bytes + page_table_bytes +
               (config.prefetches ? options.stages : 1) * options.tile_keys * key_bytes <=
           target.shared_bytes;
  };
  while (!fits() && asked.stages == 0 && options.stages > 2) --options.stages;
  while (!fits() && asked.tile_keys == 0 && options.tile_keys > 16) options.tile_keys /= 2;
  while (!fits() && asked.tile_queries == 0 && options.tile_queries > config.wave_queries)
    options.tile_queries /= 2;
}

void configure_for_many_rows(AttentionConfig& config, const Target& target) {
  const AttentionProblem& problem = config.problem;
  AttentionOptions& options = config.options;
  const int size = padded_head_size(std::max(problem.head_size, problem.value_size));
  // Narrow loads take many registers for their addresses, and so do gathered ones.
  const bool is_aligned = problem.cache_alignment >= 16;
  const bool is_plain = !problem.is_paged() && !problem.mask;
  // Otherwise a step passes through registers on its way to shared memory.
  const bool copies_directly = target.can_copy_async(16);
  const int widest_light = is_fp8(problem.cache_element) && !copies_directly ? 64 : 128;
  const bool has_turns = target.has(Feature::scheduling_hints);
  const bool is_light = size <= widest_light && is_aligned && (is_plain || (has_turns && !problem.mask));
  const bool changes_scores =
      std::ranges::any_of(options.rules, [](const ScoreRule& rule) { return !!rule.change; });
  if (is_light && target.has(Feature::mma_sync) && !target.has(Feature::wgmma) && rows_of(problem) > 64 &&
      !changes_scores && !is_fp8(problem.cache_element))
    return configure_for_mma_sync(config);
  config.wave_queries = size <= 128 || (is_aligned && is_plain) ? target.wave_size / 2 : 16;
  const bool eight_waves_keep_all_registers =
      8 * target.wave_size * target.max_registers_per_thread <= target.registers_per_unit;
  const bool takes_eight_waves =
      (is_light || eight_waves_keep_all_registers) && rows_of(problem) > 4L * config.wave_queries;
  choose(options.tile_queries, config.wave_queries * (takes_eight_waves ? 8 : 4));
  // Beside the pages' addresses, a window or another rule leaves no room for long blocks.
  const bool is_crowded = problem.is_paged() && size > 64 && !options.rules.empty();
  if (is_light && !is_crowded && (size == 64 || copies_directly)) choose(options.tile_keys, 64);
  choose(options.tile_keys,
         has_many_registers(target) && (size <= 128 || copies_directly || !problem.is_paged()) ? 32 : 16);
  const bool may_take_turns = is_light && has_turns && options.tile_queries == 8 * config.wave_queries;
  const int stage_bytes = 2 * options.tile_keys * size * byte_size(problem.cache_element);
  const int turn_stages = copies_directly ? 4 : 3;
  if (may_take_turns && turn_stages * stage_bytes < target.shared_bytes) choose(options.stages, turn_stages);
  choose(options.stages, copies_directly ? 3 : 2);
  config.takes_turns = may_take_turns && options.stages >= turn_stages;
  // Single elements of the widest heads take many registers beside the output.
  config.prefetches = has_many_registers(target) || problem.cache_alignment > 2 || size < 256;
}

void configure_pipelined(AttentionConfig& config, const Target& target) {
  const AttentionProblem& problem = config.problem;
  const AttentionOptions asked = config.options;
  config.tile_values = sliced_values(problem);
  if (std::max(problem.head_size, problem.value_size) > widest_output) {
    configure_for_wide_heads(config, target);
  } else if (problem.splits_keys && rows_of(problem) <= 64 && problem.cache_alignment >= 8) {
    configure_for_decode(config, target);
  } else {
    configure_for_many_rows(config, target);
  }
  if (!has_many_registers(target)) fit_shared_memory(config, target, asked);
  if (config.options.tile_queries % config.wave_queries != 0) {
    throw Error(fmt::format("`tile_queries` on {} must be a multiple of {}, not {}.", target.name,
                            config.wave_queries, config.options.tile_queries));
  }
  // The keys of a block are the columns of whole instructions.
  if (config.options.tile_keys % config.wave_queries != 0) {
    throw Error(fmt::format("`tile_keys` on {} must be a multiple of {} for this many queries, not {}.",
                            target.name, config.wave_queries, config.options.tile_keys));
  }
  config.threads = config.options.tile_queries / config.wave_queries * target.wave_size;
  // fp8 becomes f16 with one instruction for two elements, and bf16 with four.
  config.scales_queries =
      target.has(Feature::fp8_to_f16_pairs) && is_fp8(problem.cache_element) && problem.query_element == bf16;
}

// A spec that was filled in by hand has not been through the signature.
void check_problem(const Target& target, const AttentionProblem& problem) {
  for (const int size : {problem.head_size, problem.value_size}) {
    if (size < 8 || size > max_head_size || size % 8 != 0)
      throw Error(fmt::format("a spec's head size must be a multiple of 8, from 8 to {}, not {}.",
                              max_head_size, size));
  }
  for (const Scalar element : {problem.query_element, problem.cache_element}) {
    if (const std::optional<std::string> mismatch = target.fp8_mismatch(element)) throw Error(*mismatch);
  }
  if (problem.is_paged() && problem.cache_alignment != 8 && problem.cache_alignment != 16) {
    throw Error(fmt::format(
        "the KV cache's rows must start at multiples of 8 or 16 bytes, and these start at multiples of {}.",
        problem.cache_alignment));
  }
  if (problem.is_paged() &&
      (problem.page_size < 1 || problem.page_size > max_attention_length || problem.group < 1)) {
    throw Error(fmt::format("a spec cannot have a page size of {} and a GQA group of {} heads.",
                            problem.page_size, problem.group));
  }
  const int alignment = problem.query_alignment;
  if (problem.queries < 0 || problem.queries > max_attention_length ||
      alignment < byte_size(problem.query_element) || alignment > 16 ||
      !std::has_single_bit(static_cast<unsigned>(alignment))) {
    throw Error(fmt::format(
        "a spec's query length must be 0 to {}, and its alignment 2, 4, 8 or 16; they are {} and {}.",
        max_attention_length, problem.queries, alignment));
  }
}

void check_options(const AttentionProblem& problem, const AttentionOptions& options) {
  if (std::min({options.tile_queries, options.tile_keys, options.stages}) < 0 || options.tile_queries > 256 ||
      options.tile_keys > 256 || options.tile_keys % 16 != 0 || options.stages == 1 || options.stages > 8) {
    throw Error(
        fmt::format("`tile_queries` must be at most 256, `tile_keys` a multiple of 16 up to 256, and "
                    "`stages` 2 to 8; they are {}, {} and {}.",
                    options.tile_queries, options.tile_keys, options.stages));
  }
  if (options.splits < 0 || options.splits > max_splits)
    throw Error(fmt::format("`splits` must be 0 to {}, not {}.", max_splits, options.splits));
  if (options.splits > 1 && problem.batching == Batching::variable_length)
    throw Error("`splits` cannot be set for a variable-length batch.\n  Use `paged_attention`.");
}

}  // namespace

bool AttentionConfig::holds_queries(const Target& target) const {
  return has_many_registers(target) ||
         (padded_head_size(problem.head_size) + tile_values) * wave_queries <= 256 * 16;
}

bool suits(AttentionStyle style, const AttentionProblem& problem) {
  if (style == AttentionStyle::pipelined) return true;
  if (std::min(problem.query_alignment, problem.cache_alignment) < 16) return false;
  if (style == AttentionStyle::latent) return problem.values_in_keys;
  // Up to 16 rows waste most of a wgmma, and many small blocks reach the speed of memory sooner. Nor can
  // wgmma widen fp8, whose tiles would pass through shared memory twice as large.
  return !problem.splits_keys || problem.head_size > widest_output ||
         rows_of(problem) > (is_fp8(problem.cache_element) ? 64 : 16);
}

AttentionConfig attention_config(AttentionStyle style, const Target& target, const AttentionProblem& problem,
                                 const AttentionOptions& options) {
  check_problem(target, problem);
  check_options(problem, options);
  AttentionConfig config{problem, options, style};
  if (options.splits > 0 && !problem.is_paged()) config.problem.splits_keys = options.splits > 1;
  switch (style) {
    case AttentionStyle::pipelined: configure_pipelined(config, target); break;
    case AttentionStyle::warp_specialized: configure_warp_specialized(config, target); break;
    case AttentionStyle::latent: configure_latent(config); break;
  }
  // The few tiles of an MLA sequence run side by side.
  config.streams_cache = config.problem.splits_keys &&
                         (rows_of(problem) <= config.options.tile_queries || style == AttentionStyle::latent);
  return config;
}

}  // namespace wavesmith::kernels
