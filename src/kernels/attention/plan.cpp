// What attention's arguments must be, the choice of a kernel for them, and the launch.
#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include "kernels/attention/arguments.hpp"
#include "kernels/attention/config.hpp"
#include "kernels/attention/parts.hpp"

namespace wavesmith {

using namespace kernels;

namespace {

void check_starts(const AttentionArguments& arguments) {
  const Buffer& starts = arguments.query_starts;
  if (starts.is_null() != arguments.key_starts.is_null())
    throw Error("a packed batch needs both `query_starts` and `key_starts`.");
  if (starts.is_null()) return;
  if (arguments.q.extents[0] != 1 || starts.size() < 1 || starts.size() > max_attention_length) {
    throw Error(
        fmt::format("a packed batch has tensors with a batch of 1, and one more start than sequences; Q is "
                    "{}, and there are "
                    "{} starts.",
                    shape_text(arguments.q), starts.size()));
  }
  check_buffer("`query_starts`", starts, i32, starts.size());
  check_buffer("`key_starts`", arguments.key_starts, i32, starts.size());
}

void check_arguments(const AttentionArguments& arguments) {
  const Tensor &q = arguments.q, &k = arguments.k, &v = arguments.v, &o = arguments.o;
  const Scalar element = element_or(q, element_or(k, bf16));
  for (const auto& [name, tensor] : {std::pair("Q", &q), {"K", &k}, {"V", &v}, {"O", &o}}) {
    check_axes(name, *tensor, 4, "[batch, heads, length, head size]");
    if (element_or(*tensor, element) == element) continue;
    throw Error(fmt::format("{} holds {} and Q holds {}; they must be alike.", name,
                            name_of(tensor->buffer.element()), name_of(element)));
  }
  if (o.extents != q.extents || v.extents != k.extents || k.extents[0] != q.extents[0] ||
      k.extents[3] != q.extents[3]) {
    throw Error(
        fmt::format("Q is {}, K is {}, V is {} and O is {}.\n  They are [batch, heads, length, head size]: O "
                    "must be as Q, V "
                    "as K, and all of one batch and head size.",
                    shape_text(q), shape_text(k), shape_text(v), shape_text(o)));
  }
  check_head_size(q.extents[3], element);
  check_groups(q.extents[1], k.extents[1]);
  if (std::max({q.extents[0], q.extents[1], q.extents[2], k.extents[2]}) > max_attention_length ||
      q.extents[0] * q.extents[1] > max_attention_length) {
    throw Error(fmt::format("lengths, and the batch times the heads, are at most {}; Q is {} and K is {}.",
                            max_attention_length, shape_text(q), shape_text(k)));
  }
  check_starts(arguments);
  check_buffer("`log_sum_exp`", arguments.log_sum_exp, f32, q.extents[0] * q.extents[1] * q.extents[2]);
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
    throw Error(
        fmt::format("a tile on {} has 64, 128 or 192 queries, not {}.", target.name, options.tile_queries));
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
    throw Error(fmt::format("a tile on {} has a multiple of {} queries, not {}.", target.name, wave_queries,
                            options.tile_queries));
  }
  config.wave_queries = wave_queries;
  config.threads = options.tile_queries / wave_queries * target.wave_size;
}

AttentionConfig choose_config(const Target& target, const AttentionSpec& spec,
                              const AttentionOptions& options) {
  check_head_size(spec.head_size, spec.element);
  if (spec.queries < 0 || spec.queries > max_attention_length || spec.alignment < 2 || spec.alignment > 16 ||
      !std::has_single_bit(static_cast<unsigned>(spec.alignment))) {
    throw Error(fmt::format("a spec has 0 to {} queries and an alignment of 2, 4, 8 or 16, not {} and {}.",
                            max_attention_length, spec.queries, spec.alignment));
  }
  if (std::min({options.tile_queries, options.tile_keys, options.stages}) < 0 || options.tile_queries > 256 ||
      options.tile_keys > 256 || options.tile_keys % 16 != 0 || options.stages == 1 || options.stages > 8) {
    throw Error(
        fmt::format("a tile has up to 256 queries, and up to 256 keys in sixteens, with 2 to 8 stages; not "
                    "{}×{} with {}.",
                    options.tile_queries, options.tile_keys, options.stages));
  }
  AttentionConfig config{options};
  if (target.has(Feature::tma) && target.has(Feature::wgmma) && spec.alignment >= 16) {
    configure_warp_specialized(config, target, spec);
  } else {
    configure_pipelined(config, target, spec);
  }
  return config;
}

}  // namespace

AttentionSpec AttentionSpec::of(const AttentionArguments& arguments) {
  check_arguments(arguments);
  const Tensor& q = arguments.q;
  const bool packed = !arguments.query_starts.is_null();
  AttentionSpec spec{
      .element = element_or(q, element_or(arguments.k, bf16)),
      .head_size = static_cast<int>(q.extents[3]),
      .queries =
          ceil_div(q.extents[2], packed ? std::max<std::int64_t>(1, arguments.query_starts.size() - 1) : 1),
      .packed = packed,
      .positive_scale = checked_scale(arguments.scale, q.extents[3]) >= 1e-30F};
  for (const Tensor* tensor : {&q, &arguments.k, &arguments.v, &arguments.o}) {
    spec.alignment = std::min(spec.alignment, row_alignment(*tensor));
    const std::int64_t pitch = tensor->extents[2] > 1 ? tensor->strides[2] : 0;
    spec.near_rows = spec.near_rows && pitch >= 0 && pitch <= near_row_limit;
  }
  return spec;
}

struct AttentionPlan::State {
  State(const Device& on, const AttentionSpec& problem, const AttentionOptions& options)
      : spec(problem),
        config(choose_config(on.target(), spec, options)),
        recipe(attention_recipe(on.target(), spec, config)),
        bundle(on, recipe) {}

  void check_promises(const AttentionSpec& given) const {
    const auto require = [](bool holds, const std::string& what) {
      if (!holds)
        throw Error("this plan was made for " + what +
                    ".\n  Make another from `AttentionSpec::of` these arguments.");
    };
    require(given.head_size == spec.head_size,
            fmt::format("heads of {}, not {}", spec.head_size, given.head_size));
    require(given.packed == spec.packed, spec.packed ? "a packed batch" : "a batch that is not packed");
    require(given.positive_scale || !spec.positive_scale, "a positive scale");
  }

  [[nodiscard]] std::vector<Argument> list(const AttentionArguments& arguments) const {
    check_promises(AttentionSpec::of(arguments));
    std::vector<Argument> all;
    all.reserve(bundle.parameters().size());
    for (const Tensor* tensor : {&arguments.q, &arguments.k, &arguments.v, &arguments.o})
      all.emplace_back(*tensor);
    all.insert(all.end(), {checked_scale(arguments.scale, spec.head_size), arguments.log_sum_exp});
    if (spec.packed) all.insert(all.end(), {arguments.query_starts, arguments.key_starts});
    if (!config.options.rules.empty()) all.emplace_back(arguments.rule_data);
    return all;
  }

  AttentionSpec spec;
  AttentionConfig config;
  BundleSpec recipe;
  Bundle bundle;
};

AttentionPlan::AttentionPlan(const Device& device, const AttentionSpec& spec, const AttentionOptions& options)
    : state_(std::make_shared<State>(device, spec, options)) {}

const AttentionOptions& AttentionPlan::options() const { return state_->config.options; }
const Kernel& AttentionPlan::kernel() const { return state_->recipe.variants.back().launches.front().kernel; }

std::int64_t AttentionPlan::workspace_bytes(const AttentionArguments& arguments) const {
  return state_->bundle.workspace_bytes(state_->list(arguments));
}

void AttentionPlan::run(const AttentionArguments& arguments, const std::optional<Stream>& stream) const {
  state_->bundle.run({stream, arguments.workspace}, state_->list(arguments));
}

BundleSpec attention_bundle(const Target& target, const AttentionSpec& spec,
                            const AttentionOptions& options) {
  BundleSpec bundle = attention_recipe(target, spec, choose_config(target, spec, options));
  add_requirements(bundle, spec);
  return bundle;
}

Kernel attention_kernel(const Target& target, const AttentionSpec& spec, const AttentionOptions& options) {
  return build_attention(target, spec, choose_config(target, spec, options));
}

void attention(const Device& device, const AttentionArguments& arguments, const AttentionOptions& options) {
  const AttentionPlan plan(device, AttentionSpec::of(arguments), options);
  plan.run(arguments);
  device.synchronize();
}

}  // namespace wavesmith
