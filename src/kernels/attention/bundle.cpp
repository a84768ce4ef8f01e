// How attention is launched, as a bundle's rules. A plan follows the same ones as a bundle that was saved.
#include <bit>

#include <fmt/core.h>

#include "kernels/attention/config.hpp"
#include "kernels/attention/parts.hpp"

namespace wavesmith::kernels {

BundleSpec attention_recipe(const Target& target, const AttentionSpec& spec, const AttentionConfig& config) {
  constexpr int counter_bytes = 16;
  constexpr std::int64_t max_items = 1 << 30;
  const TensorFormat format{spec.element, 4};
  BundleSpec bundle{"attention",
                    {},
                    {{"q", format},
                     {"k", format},
                     {"v", format},
                     {"o", format},
                     {"scale", f32},
                     {"log_sum_exp", pointer_to(f32)}}};
  bundle.outputs = std::vector<BundleOutput>{{"o"}, {"log_sum_exp"}};
  BundleLaunch launch{build_attention(target, spec, config), {"items"}};
  launch.arguments = {{"key_rows", "k.extents[2]"}, {"group", "q.extents[1] / k.extents[1]"}};
  const auto offer = [&](bool offered, const char* name, Scalar element) {
    if (offered) return bundle.parameters.push_back({name, pointer_to(element)});
    launch.arguments[name] = "null";
  };
  offer(spec.packed, "query_starts", i32);
  offer(spec.packed, "key_starts", i32);
  offer(!config.options.rules.empty(), "rule_data", f32);

  const int tile = config.options.tile_queries;
  bundle.definitions = {{"sequences", spec.packed ? "query_starts.size - 1" : "q.extents[0]"},
                        {"tiles_per_head", spec.packed ? fmt::format("q.extents[2] / {} + sequences", tile)
                                                       : fmt::format("ceil_div(q.extents[2], {})", tile)},
                        {"items", "q.extents[0] * q.extents[1] * tiles_per_head"}};
  BundleVariant usual{
      .name = "usual",
      .requirements = {
          {fmt::format("items <= {}", max_items),
           fmt::format("Q makes {{items}} tiles, and the limit is {}.\n  Split the batch.", max_items)}}};
  launch.arguments["counter"] = "null";
  if (const bool draws_items = !config.wave_queries; draws_items) {
    launch.blocks = {fmt::format("min(items, {}.resident_blocks)", launch.kernel.name())};
    launch.arguments["counter"] = BundleView();
    usual.workspace_bytes = usual.zeroed_bytes = std::to_string(counter_bytes);
  }
  usual.launches = {launch};
  if (spec.packed && config.wave_queries) {
    usual.launches.push_back({build_starts_check(target, spec),
                              {"min(items, 16)"},
                              {{"key_rows", launch.arguments.at("key_rows")}}});
  }

  // TMA cannot be given a tensor without elements, so a masked row of zeros stands in.
  BundleVariant keyless = usual;
  keyless.name = "no keys";
  keyless.when = "k.extents[2] == 0";
  keyless.workspace_bytes = keyless.zeroed_bytes =
      std::to_string(counter_bytes + spec.head_size * byte_size(spec.element));
  for (const char* name : {"k", "v"}) {
    keyless.launches[0].arguments[name] = BundleView{"workspace",
                                                     std::to_string(counter_bytes),
                                                     {"1", "1", "1", std::to_string(spec.head_size)},
                                                     {"0", "0", "0", "1"}};
  }
  bundle.variants = {
      {.name = "nothing to do", .when = "min(q.extents[0], q.extents[1], q.extents[2], sequences) == 0"},
      keyless,
      usual};
  return bundle;
}

void add_requirements(BundleSpec& bundle, const AttentionSpec& spec) {
  const auto require = [&](const Formula& holds, const std::string& message) {
    bundle.requirements.push_back({holds, message});
  };
  const auto shape = [](std::string_view name) {
    return fmt::format("{{{0}.extents[0]}}×{{{0}.extents[1]}}×{{{0}.extents[2]}}×{{{0}.extents[3]}}", name);
  };
  Formula agree = fmt::format("k.extents[0] == q.extents[0] && q.extents[3] == {0} && k.extents[3] == {0}",
                              spec.head_size);
  for (int axis = 0; axis < 4; ++axis)
    agree += fmt::format(" && o.extents[{0}] == q.extents[{0}] && v.extents[{0}] == k.extents[{0}]", axis);
  require(
      agree,
      fmt::format("Q is {}, K is {}, V is {} and O is {}.\n  They are [batch, heads, length, {}]: O must be "
                  "as Q, V as K, and all of one batch.",
                  shape("q"), shape("k"), shape("v"), shape("o"), spec.head_size));
  require("k.extents[1] > 0 ? q.extents[1] % k.extents[1] == 0 : q.extents[1] == 0",
          "{k.extents[1]} key heads cannot be shared evenly among {q.extents[1]} query heads.");
  require(
      fmt::format(
          "max(q.extents[0], q.extents[1], q.extents[2], k.extents[2], q.extents[0] * q.extents[1]) <= {}",
          max_attention_length),
      fmt::format("lengths, and the batch times the heads, are at most {}; Q is {} and K is {}.",
                  max_attention_length, shape("q"), shape("k")));
  if (spec.packed) {
    require(
        fmt::format(
            "q.extents[0] == 1 && sequences >= 0 && sequences < {} && key_starts.size == query_starts.size",
            max_attention_length),
        "a packed batch has tensors with a batch of 1, and one more start than sequences; here the batch is "
        "{q.extents[0]}, with {query_starts.size} and {key_starts.size} starts.");
  }
  require("log_sum_exp.address == 0 || log_sum_exp.size == q.extents[0] * q.extents[1] * q.extents[2]",
          "\"log_sum_exp\" must be null, or have an element for each query; it has {log_sum_exp.size}.");
  require("!scale.underflows", "the scale is so small that it is 0 in f32.");
  // Floats of one sign are ordered as their bits are.
  const auto bits = [](float number) { return std::bit_cast<std::uint32_t>(number); };
  if (spec.positive_scale) {
    require(fmt::format("scale.bits >= {} && scale.bits <= {}", bits(1e-30F), bits(1e30F)),
            "the scale must be 1e-30 to 1e30.");
  } else {
    require(fmt::format("scale.bits % {} <= {}", bits(-0.0F), bits(1e30F)),
            "the scale must lie within ±1e30.");
  }
}

}  // namespace wavesmith::kernels
