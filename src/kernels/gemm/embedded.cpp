#include "kernels/gemm/embedded.hpp"

#include <fmt/core.h>

#include "kernels/gemm/definition.hpp"
#include "kernels/gemm/variant.hpp"

namespace wavesmith::kernels {
namespace {

// The general kernel for small products in f32 reads only tensors. N and K are no more than guides.
GemmSpec for_tile_loaders(GemmSpec spec) {
  if (!is_wide(spec)) return spec;
  spec.n = std::max(spec.n, least_wide_side);
  spec.k = std::max(spec.k, least_wide_side);
  return spec;
}

// The rule that an embedded GEMM would break, or null.
const char* embedding_obstacle(const GemmSpec& spec, const GemmConfig& config, LoadOfA load) {
  const GemmOptions& options = config.options;
  if (options.fix_up == GemmFixUp::last_block)
    return "split-K needs `splits`, and the fix-up `cluster` or `second-kernel`";
  if (load == LoadOfA::as_a_tensor || config.consumers == 0) return nullptr;
  if (options.cluster_n > 1) return "a gathered tile cannot be multicast, so `cluster_n` is 1";
  // The warpgroup that gathers keeps more registers for itself.
  const int sums = options.tile_m * options.tile_n / (config.takes_turns() ? 128 : 128 * config.consumers);
  const int gathered_bytes = options.tile_m * options.tile_k * byte_size(spec.a.element);
  if (config.consumers > 2 || sums > (config.threads_read_operand ? 64 : 160) || gathered_bytes > 32 << 10)
    return "the tile does not fit in the registers beside the gather's addresses";
  return nullptr;
}

}  // namespace

std::vector<Candidate> rank_embedded_gemm(const RankRequest& request, const GemmSpec& given, LoadOfA load,
                                          double reuse) {
  const GemmSpec spec = for_tile_loaders(given), packed = packed_spec(request.target, spec);
  std::vector<Candidate> candidates;
  const char* obstacle = "";
  for (const auto& [options, seconds] :
       rank_with_reuse(request.target, spec, request.pinned.as<GemmOptions>(),
                       {request.compute_units, request.memory_bandwidth}, reuse)) {
    const auto config = std::get<GemmConfig>(configure(request.target, packed, options));
    if (const char* rule = embedding_obstacle(packed, config, load)) {
      obstacle = rule;
      continue;
    }
    candidates.push_back(gemm_candidate(options, seconds));
    if (!request.wants_all) break;
  }
  if (candidates.empty()) {
    throw Error(fmt::format(
        "no \"{}\" on {} can have \"{}\": {}.\n  Leave options unset, and the cost model picks them.",
        request.spec.op().name, request.target.name, request.pinned.to_string(), obstacle));
  }
  return candidates;
}

void add_embedded_gemm(BundleVariant& variant, const Target& target, const GemmSpec& given,
                       const Settings& configuration, const EmbeddedGemm& gemm) {
  const GemmSpec spec = for_tile_loaders(given);
  const GemmConfig config =
      choose_config(target, {target.compute_units}, spec, configuration.as<GemmOptions>());
  if (const char* rule = embedding_obstacle(spec, config, LoadOfA::as_a_tensor))
    throw Error(fmt::format("\"{}\" cannot have \"{}\": {}.", gemm.name, configuration.to_string(), rule));
  add_gemm_launches(variant, target, spec, config, gemm);
}

}  // namespace wavesmith::kernels
