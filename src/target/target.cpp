#include "wavesmith/target/target.hpp"

#include <algorithm>
#include <array>

#include "support/fail.hpp"
#include "target/description.hpp"

namespace wavesmith {
namespace {

// In the order of `Feature`.
constexpr auto feature_names = std::to_array<std::string_view>({"mfma",
                                                                "mma_sync",
                                                                "wgmma",
                                                                "mx_products",
                                                                "fp8_products",
                                                                "narrow_fp8_accumulator",
                                                                "fp8_conversions",
                                                                "fp8_to_f16_pairs",
                                                                "flushed_subnormals",
                                                                "bf16_conversions",
                                                                "bf16_arithmetic",
                                                                "tma",
                                                                "cp_async",
                                                                "direct_to_lds",
                                                                "buffer_instructions",
                                                                "l2_prefetch",
                                                                "ldmatrix",
                                                                "stmatrix",
                                                                "transposed_lds_reads",
                                                                "named_barriers",
                                                                "cumulative_release",
                                                                "mbarriers",
                                                                "clusters",
                                                                "programmatic_dependent_launch",
                                                                "scalar_registers",
                                                                "register_reallocation",
                                                                "scheduling_hints"});
static_assert(feature_names.size() == static_cast<std::size_t>(Feature::scheduling_hints) + 1);

const auto& chip_descriptions() {
  static const auto chips = [] {
    std::array<detail::ChipDescription, detail::chip_describers.size()> all{};
    std::ranges::transform(detail::chip_describers, all.begin(), [](auto describe) { return describe(); });
    return all;
  }();
  return chips;
}

}  // namespace

std::string_view name_of(Feature feature) { return feature_names.at(static_cast<std::size_t>(feature)); }

std::span<const Feature> all_features() {
  static constexpr auto features = [] {
    std::array<Feature, feature_names.size()> all{};
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = static_cast<Feature>(i);
    return all;
  }();
  return features;
}

const detail::ChipDescription& detail::description_of(const Target& target) {
  return chip_descriptions().at(static_cast<std::size_t>(target.chip));
}

std::string MatrixInstruction::to_string() const {
  return fmt::format("{}x{}x{} {}", m, n, k, tf32 ? "tf32" : name_of(input));
}

bool Target::has(Feature feature) const { return std::ranges::find(features, feature) != features.end(); }

bool Target::can_copy_async(int bytes) const {
  return std::ranges::find(async_copy_bytes, bytes) != async_copy_bytes.end();
}

std::optional<std::string> Target::fp8_mismatch(Scalar scalar) const {
  if (!is_fp8(scalar) || scalar == native_e4m3 || scalar == native_e5m2) return {};
  return fmt::format(
      "{} cannot compute with {}; its fp8 formats are {} and {}.\n"
      "  The two families give the same bytes different values, so convert the data.",
      name, name_of(scalar), name_of(native_e4m3), name_of(native_e5m2));
}

std::span<const Target> Target::all() {
  static const auto targets = [] {
    std::array<Target, detail::chip_describers.size()> list{};
    std::ranges::transform(chip_descriptions(), list.begin(), &detail::ChipDescription::target);
    return list;
  }();
  return targets;
}

const Target& Target::named(std::string_view name) {
  for (const Target& target : all()) {
    if (target.name == name) return target;
  }
  fail("\"{}\" is not a target.\n  The targets are {}.", name,
       joined(all(), [](const Target& target) { return target.name; }));
}

std::string Target::names_with(Feature feature) {
  std::vector<std::string_view> names;
  for (const Target& target : all()) {
    if (target.has(feature)) names.push_back(target.name);
  }
  return joined(names);
}

}  // namespace wavesmith
