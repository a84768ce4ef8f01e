// A GEMM for any M: a few configurations, and as formulas the checks that a plan makes in C++.
#include <algorithm>
#include <numeric>
#include <set>

#include <fmt/core.h>

#include "kernels/gemm/variant.hpp"
#include "kernels/tuning_file.hpp"

namespace wavesmith {

using namespace kernels;

namespace {

void require_extents(BundleSpec& bundle, const std::string& name, const std::array<Formula, 3>& extents) {
  bundle.requirements.push_back(
      {fmt::format("{0}.extents[0] == {1} && {0}.extents[1] == {2} && {0}.extents[2] == {3}", name,
                   extents[0], extents[1], extents[2]),
       fmt::format("\"{0}\" must be {{{1}}}×{{{2}}}×{{{3}}}, counting batches; it is "
                   "{{{0}.extents[0]}}×{{{0}.extents[1]}}×{{{0}.extents[2]}}.",
                   name, extents[0], extents[1], extents[2])});
}

void require_operands(BundleSpec& bundle, const GemmSpec& spec) {
  bundle.requirements.push_back(
      {fmt::format("max(batches, m, n, k) <= {}", max_gemm_extent),
       fmt::format(
           "M, N, K and the batch count are each 0 to {}; these are {{m}}, {{n}}, {{k}} and {{batches}}.",
           max_gemm_extent)});
  const auto stored = [&](Scaling scaling) {
    return is_mx(scaling) ? fmt::format("k / {} * {}", mx_block, mx_block * element_bits(u8, scaling) / 8)
                          : "k";
  };
  const Formula a_batches = spec.grouped ? "1" : "batches";
  require_extents(bundle, "a", {a_batches, "m", stored(spec.a_scaling)});
  require_extents(bundle, "b", {"batches", stored(spec.b_scaling), "n"});
  const std::array<Formula, 3> output = {a_batches, "m", spec.epilogue.gated ? "n / 2" : "n"};
  require_extents(bundle, "c", output);
  for (std::size_t i = 0; i < spec.inputs.size(); ++i)
    require_extents(bundle, fmt::format("input{}", i), output);
  if (spec.epilogue.gated)
    bundle.requirements.push_back({"n % 2 == 0", "this gated B has a multiple of 2 columns, not {n}."});
}

void require_extras(BundleSpec& bundle, const GemmSpec& spec) {
  const auto require_size = [&](std::string_view name, std::string_view size) {
    bundle.requirements.push_back(
        {fmt::format("{}.size == {}", name, size),
         fmt::format("\"{0}\" must have {{{1}}} elements, not {{{0}.size}}.", name, size)});
  };
  if (spec.bias) require_size("bias", spec.grouped ? "batches * n" : "n");
  if (spec.grouped) require_size("group_sizes", "batches");
  const auto rows_of = [](Scaling scaling, const Formula& rows) {
    if (scaling == Scaling::tensor) return Formula("1");
    return scaling == Scaling::block ? fmt::format("ceil_div({}, {})", rows, scale_block) : rows;
  };
  const auto steps_of = [](Scaling scaling) {
    return varies_along_k(scaling) ? fmt::format("ceil_div(k, {})", is_mx(scaling) ? mx_block : scale_block)
                                   : "1";
  };
  // One batch of scales serves all, as its stride is then 0.
  const auto batches_of = [](std::string_view name) {
    return fmt::format("({0}_scales.extents[0] == 1 ? 1 : {0}.extents[0])", name);
  };
  if (spec.a_scaling != Scaling::none)
    require_extents(bundle, "a_scales",
                    {batches_of("a"), rows_of(spec.a_scaling, "m"), steps_of(spec.a_scaling)});
  if (spec.b_scaling != Scaling::none)
    require_extents(bundle, "b_scales",
                    {batches_of("b"), steps_of(spec.b_scaling), rows_of(spec.b_scaling, "n")});
}

// Where M is the contiguous axis, a format's promises hold for some M only. This takes them away, and gives
// the condition under which that is needed.
Formula relax_for_any_m(GemmSpec& spec) {
  std::int64_t unit = 1;
  std::int64_t most = max_gemm_extent;
  std::vector<TensorFormat*> formats = {&spec.a, &spec.c};
  for (TensorFormat& input : spec.inputs) formats.push_back(&input);
  for (TensorFormat* format : formats) {
    if (contiguous_axis_of(*format) != 1) continue;
    const int size = byte_size(format->element);
    unit = std::lcm(unit, std::lcm(std::max(format->alignment / size, 1), format->extent_multiple));
    most = std::min(most, format->max_pitch.value_or(most));
    *format = {format->element, 3, 1, size};
  }
  return unit == 1 && most == max_gemm_extent ? "" : fmt::format("m % {} != 0 || m > {}", unit, most);
}

struct Choice {
  std::int64_t up_to = 0;  // The largest M that it is for.
  GemmConfig config;
};

// Walks down from the largest M. Each kernel costs space and time to load, so a configuration is kept for as
// long as the model finds it nearly as good as the best.
std::vector<Choice> choose_for_each_m(const Target& target, int units, GemmSpec spec,
                                      const GemmOptions& options,
                                      const std::map<std::int64_t, GemmOptions>& tuned) {
  constexpr double tolerance = 1.08;
  const std::int64_t given_m = spec.m;
  std::set<std::int64_t, std::greater<>> ladder = {given_m};
  for (std::int64_t m = 8; m <= 32768; m *= 2) ladder.insert(m);
  for (const auto& [m, winner] : tuned) ladder.insert(m);
  ladder.erase(0);
  std::vector<Choice> choices;
  for (const std::int64_t m : ladder) {
    spec.m = m;
    const auto best_with = [&](const GemmOptions& fixed) {
      return rank_gemm(target, spec, fixed, units).candidates.front();
    };
    const GemmCandidate best = best_with(tuned.contains(m) ? tuned.at(m) : options);
    if (!choices.empty()) {
      const GemmOptions& kept = choices.back().config.options;
      const bool may_differ = m != given_m && !tuned.contains(m);
      if (kept == best.options || (may_differ && best_with(kept).seconds <= tolerance * best.seconds))
        continue;
    }
    choices.push_back({m, choose_config(target, units, spec, best.options)});
  }
  std::ranges::reverse(choices);
  return choices;
}

BundleSpec bundle_for(const Target& target, int units, const GemmSpec& spec, const GemmOptions& options,
                      const std::map<std::int64_t, GemmOptions>& tuned) {
  const std::vector<Choice> choices = choose_for_each_m(target, units, spec, options, tuned);
  BundleSpec bundle = gemm_interface(spec);
  require_operands(bundle, spec);
  require_extras(bundle, spec);
  bundle.variants.push_back({.name = "nothing to do", .when = "min(batches, m, n) == 0"});
  const auto add = [&](const GemmSpec& promises, const GemmConfig& config, const Formula& when) {
    BundleVariant& variant = bundle.variants.emplace_back(gemm_variant(target, promises, config).variant);
    variant.name = fmt::format("{}: {}", when.empty() ? "any other m" : when, variant.name);
    if (!when.empty()) variant.when = when;
  };
  GemmSpec relaxed = spec;
  if (const Formula when = relax_for_any_m(relaxed); !when.empty())
    add(relaxed, choose_config(target, units, relaxed, options), when);
  for (const Choice& choice : choices)
    add(spec, choice.config, &choice == &choices.back() ? "" : fmt::format("m <= {}", choice.up_to));
  return bundle;
}

}  // namespace

BundleSpec gemm_bundle(const Target& target, const GemmSpec& spec, const GemmOptions& options) {
  return bundle_for(target, target.compute_units, spec, options, {});
}

BundleSpec gemm_bundle(const Device& device, const GemmSpec& spec, const TuningFile& file) {
  return bundle_for(device.target(), device.compute_units(), spec, {}, tuned_for_each_m(file, device, spec));
}

}  // namespace wavesmith
