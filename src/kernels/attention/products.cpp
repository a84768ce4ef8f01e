#include "kernels/attention/products.hpp"

#include <fmt/core.h>

namespace wavesmith::kernels {
namespace {

Mma product(const Builder& b, const AttentionConfig& config, Team team, Scalar input, MmaShape shape,
            bool is_of_values) {
  MmaOptions options{.team = team, .whole_rows = true};
  if (config.style != AttentionStyle::pipelined) return {b, input, shape, options};
  options.transposed_w = is_of_values;
  if (const Scalar stored = config.problem.cache_element; is_fp8(stored))
    options.narrow_w = SharedFormat{.element = stored, .transposed = is_of_values};
  // Both products must lay their rows out alike, so the size of the instruction is not left to `Mma`.
  const int rows = std::min(config.wave_queries, b.target().wave_size / 2);
  for (const MatrixInstruction& candidate : b.target().matrix_instructions) {
    if (candidate.input != input || candidate.m != rows || shape.k % candidate.k != 0) continue;
    options.instruction = candidate;
    return {b, input, shape, options};
  }
  throw Error(fmt::format("{} cannot multiply {} in steps of {}.", b.target().name, name_of(input), shape.k));
}

}  // namespace

Products::Products(const Builder& b, const AttentionConfig& config, Team threads, int columns)
    : team(threads),
      qk(product(
          b, config, team, config.key_element(),
          {config.options.tile_queries, config.options.tile_keys, padded_head_size(config.problem.head_size)},
          false)),
      pv(product(b, config, team, config.value_element(),
                 {config.options.tile_queries, columns, config.options.tile_keys}, true)),
      score_rows(b, qk.layout(), team),
      output_rows(b, pv.layout(), team) {}

}  // namespace wavesmith::kernels
