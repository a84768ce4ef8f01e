// What a decode's arguments must be, the choice of a kernel for them, and the launches.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "kernels/attention/arguments.hpp"
#include "kernels/attention/config.hpp"
#include "kernels/attention/parts.hpp"

namespace wavesmith {

using namespace kernels;

namespace {

constexpr int max_grid_side = 65535;
constexpr int max_splits = 1024;

void check_page_table(const PagedDecodeArguments& arguments) {
  const Tensor& table = arguments.page_table;
  const std::int64_t batch = arguments.q.extents[0];
  if (table.extents.size() != 2 || table.strides.size() != 2 || table.extents[0] != batch ||
      table.extents[1] < 0 || element_or(table, i32) != i32) {
    throw Error(
        fmt::format("the page table must be i32 [batch, most pages] with a batch of {}, and it is {} {}.",
                    batch, name_of(element_or(table, i32)), shape_text(table)));
  }
  const std::int64_t page_size = arguments.k.extents[2];
  if (page_size < 1 || page_size > max_attention_length / std::max<std::int64_t>(table.extents[1], 1)) {
    throw Error(
        fmt::format("a page has at least 1 key, and a sequence's pages at most {}; these are {} pages of {}.",
                    max_attention_length, table.extents[1], page_size));
  }
  if (batch > 0 && arguments.lengths.is_null())
    throw Error("a decode needs `lengths`, with an i32 for each sequence.");
  check_buffer("`lengths`", arguments.lengths, i32, batch);
}

void check_arguments(const PagedDecodeArguments& arguments) {
  const Tensor &q = arguments.q, &k = arguments.k, &v = arguments.v, &o = arguments.o;
  for (const auto& [name, tensor] : {std::pair("Q", &q), {"O", &o}})
    check_axes(name, *tensor, 3, "[batch, heads, head size]");
  for (const auto& [name, tensor] : {std::pair("K", &k), {"V", &v}})
    check_axes(name, *tensor, 4, "[pages, key heads, page size, head size]");
  const Scalar element = element_or(q, bf16);
  if (o.extents != q.extents || v.extents != k.extents || k.extents[3] != q.extents[2] ||
      element_or(o, element) != element || element_or(v, element) != element_or(k, element)) {
    const auto describe = [&](const Tensor& tensor) {
      return fmt::format("{} {}", name_of(element_or(tensor, element)), shape_text(tensor));
    };
    throw Error(fmt::format(
        "Q is {}, K is {}, V is {} and O is {}.\n  O must be as Q, V as K, and all of one head size.",
        describe(q), describe(k), describe(v), describe(o)));
  }
  check_head_size(q.extents[2], element);
  check_groups(q.extents[1], k.extents[1]);
  if (std::max(q.extents[0], q.extents[1]) > max_grid_side) {
    throw Error(
        fmt::format("a decode has at most {0} sequences and {0} heads, and Q is {1}.\n  Split the batch.",
                    max_grid_side, shape_text(q)));
  }
  check_page_table(arguments);
  check_buffer("`log_sum_exp`", arguments.log_sum_exp, f32, q.extents[0] * q.extents[1]);
}

void check_spec(const Target& target, const PagedDecodeSpec& spec) {
  check_head_size(spec.head_size, spec.element);
  const Scalar cache = spec.cache_element;
  if (cache != spec.element && cache != target.native_e4m3 && cache != target.native_e5m2) {
    throw Error(fmt::format(
        "on {} the cache for queries of {} holds that type, {} or {}; not {}.{}", target.name,
        name_of(spec.element), name_of(target.native_e4m3), name_of(target.native_e5m2), name_of(cache),
        is_fp8(cache) ? "\n  The two fp8 families give the same bytes different values, so convert the data."
                      : ""));
  }
  if (spec.cache_alignment != 8 && spec.cache_alignment != 16) {
    throw Error(fmt::format(
        "a cache's rows must start at multiples of 8 or 16 bytes, and these start at multiples of {}.",
        spec.cache_alignment));
  }
  if (spec.page_size < 1 || spec.page_size > max_attention_length || spec.group < 1)
    throw Error(fmt::format("a spec cannot have pages of {} keys and groups of {} heads.", spec.page_size,
                            spec.group));
}

DecodeConfig choose_config(const Target& target, const PagedDecodeSpec& spec,
                           const PagedDecodeOptions& options) {
  check_spec(target, spec);
  if (std::min({options.splits, options.tile_keys, options.stages}) < 0 || options.splits > max_splits ||
      options.tile_keys > 128 || options.tile_keys % 16 != 0) {
    throw Error(
        fmt::format("a decode has up to {} splits, and tiles of up to 128 keys in sixteens; not {} and {}.",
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

// For arguments that have been checked.
BundleSpec decode_recipe(const Target& target, const PagedDecodeSpec& spec, const DecodeConfig& config) {
  constexpr int least_keys = 128;
  constexpr int most_chosen = 256;
  const BundleView outputs;
  const BundleView maxima{.offset_bytes = "output_bytes"};
  const BundleView sums{.offset_bytes = "output_bytes + sum_bytes"};
  const BundleLaunch parts{build_decode(target, spec, config),
                           {"tiles", "splits", "batch"},
                           {{"part_outputs", outputs}, {"part_maxima", maxima}, {"part_sums", sums}}};
  const BundleLaunch merge{build_decode_merge(target, spec, config), {"heads", "batch"}, parts.arguments};
  // The splits fill the chip once, unless that leaves them too few keys.
  const Formula fitting =
      fmt::format("max(min({}.resident_blocks / (tiles * batch), page_table.extents[1] * {} / {}, {}), 1)",
                  parts.kernel.name(), spec.page_size, least_keys, most_chosen);
  BundleSpec bundle{
      "paged_decode",
      {{.name = "usual",
        .launches = {parts, merge},
        .definitions = {{"batch", "q.extents[0]"},
                        {"heads", "q.extents[1]"},
                        {"group", "heads / k.extents[1]"},
                        {"tiles", fmt::format("k.extents[1] * ceil_div(group, {})", config.tile_heads)},
                        {"splits",
                         config.options.splits > 0 ? std::to_string(config.options.splits) : fitting},
                        {"sum_bytes", "batch * heads * splits * 4"},
                        {"output_bytes", fmt::format("sum_bytes * {}", padded_head_size(spec.head_size))}},
        .workspace_bytes = "output_bytes + 2 * sum_bytes"}}};
  bundle.outputs = std::vector<BundleOutput>{{"o"}, {"log_sum_exp"}};
  return bundle;
}

}  // namespace

PagedDecodeSpec PagedDecodeSpec::of(const PagedDecodeArguments& arguments) {
  check_arguments(arguments);
  const Tensor &q = arguments.q, &k = arguments.k;
  const Scalar element = element_or(q, bf16);
  return {.element = element,
          .cache_element = element_or(k, element),
          .head_size = static_cast<int>(q.extents[2]),
          .page_size = static_cast<int>(k.extents[2]),
          .group = q.extents[1] > 0 ? q.extents[1] / k.extents[1] : 1,
          .query_alignment = row_alignment(q),
          .cache_alignment = std::min(row_alignment(k), row_alignment(arguments.v))};
}

struct PagedDecodePlan::State {
  State(const Device& on, const PagedDecodeSpec& problem, const PagedDecodeOptions& options)
      : spec(problem),
        config(choose_config(on.target(), spec, options)),
        recipe(decode_recipe(on.target(), spec, config)),
        bundle(on, recipe) {}

  // In the order in which the two kernels first name them.
  [[nodiscard]] std::array<Argument, 10> list(const PagedDecodeArguments& arguments) const {
    const PagedDecodeSpec given = PagedDecodeSpec::of(arguments);
    if (given.head_size != spec.head_size || given.page_size != spec.page_size) {
      throw Error(fmt::format(
          "this plan was made for heads of {} and pages of {}, not {} and {}.\n  Make another from "
          "`PagedDecodeSpec::of` these arguments.",
          spec.head_size, spec.page_size, given.head_size, given.page_size));
    }
    const double scale = double{checked_scale(arguments.scale, given.head_size)} * arguments.k_scale;
    checked_scale(static_cast<float>(scale), 0);
    return {arguments.q,           arguments.k,
            arguments.v,           arguments.page_table,
            arguments.lengths,     scale,
            arguments.rule_data,   arguments.o,
            arguments.log_sum_exp, checked_scale(arguments.v_scale, 0)};
  }

  PagedDecodeSpec spec;
  DecodeConfig config;
  BundleSpec recipe;
  Bundle bundle;
};

PagedDecodePlan::PagedDecodePlan(const Device& device, const PagedDecodeSpec& spec,
                                 const PagedDecodeOptions& options)
    : state_(std::make_shared<State>(device, spec, options)) {}

const PagedDecodeOptions& PagedDecodePlan::options() const { return state_->config.options; }

std::vector<Kernel> PagedDecodePlan::kernels() const {
  const std::vector<BundleLaunch>& launches = state_->recipe.variants.front().launches;
  return {launches[0].kernel, launches[1].kernel};
}

std::int64_t PagedDecodePlan::workspace_bytes(const PagedDecodeArguments& arguments) const {
  const auto list = state_->list(arguments);
  return arguments.q.is_empty() ? 0 : state_->bundle.workspace_bytes(list);
}

void PagedDecodePlan::run(const PagedDecodeArguments& arguments, const std::optional<Stream>& stream) const {
  const auto list = state_->list(arguments);
  if (!arguments.q.is_empty()) state_->bundle.run({stream, arguments.workspace}, list);
}

void paged_decode(const Device& device, const PagedDecodeArguments& arguments,
                  const PagedDecodeOptions& options) {
  const PagedDecodePlan plan(device, PagedDecodeSpec::of(arguments), options);
  plan.run(arguments);
  device.synchronize();
}

}  // namespace wavesmith
