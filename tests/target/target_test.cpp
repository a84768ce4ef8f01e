#include "builder/refusal.hpp"

namespace wavesmith::test {
namespace {

TEST(Targets, AreFoundByName) {
  for (const Target& target : Target::all()) EXPECT_EQ(&Target::named(target.name), &target);
  EXPECT_INVALID(Target::named("sm_75"), "\"sm_75\"", "gfx942, gfx950, sm_90a");
}

TEST(Targets, AreListedInTheOrderOfTheirChips) {
  for (const Target& target : Target::all())
    EXPECT_EQ(&Target::all()[static_cast<int>(target.chip)], &target);
}

TEST(Targets, NameTheirFeatures) {
  EXPECT_EQ(name_of(Feature::tma), "tma");
  EXPECT_EQ(name_of(Feature::mbarriers), "mbarriers");
  EXPECT_EQ(name_of(all_features().back()), "scheduling_hints");
  EXPECT_EQ(Target::names_with(Feature::wgmma), "sm_90a");
  EXPECT_EQ(Target::names_with(Feature::mfma), "gfx942, gfx950, gfx90a");
}

// The tile helpers rely on these, so a new chip's description must keep them.
TEST(Targets, HaveFeaturesThatGoTogether) {
  using enum Feature;
  const std::vector<std::pair<Feature, Feature>> needs = {{tma, mbarriers},
                                                          {wgmma, mma_sync},
                                                          {mx_products, mfma},
                                                          {direct_to_lds, scheduling_hints},
                                                          {cumulative_release, named_barriers},
                                                          {named_barriers, cp_async}};
  for (const Target& target : Target::all()) {
    SCOPED_TRACE(target.name);
    for (const auto& [feature, needed] : needs)
      EXPECT_TRUE(!target.has(feature) || target.has(needed))
          << name_of(feature) << " needs " << name_of(needed);
    EXPECT_NE(target.has(mfma), target.has(mma_sync));
    EXPECT_EQ(target.wave_size, target.has(mfma) ? 64 : 32);
    EXPECT_NE(target.has(cp_async), target.has(direct_to_lds));
    EXPECT_EQ(target.has(fp8_products),
              target.has(wgmma) || std::ranges::count(target.matrix_instructions, target.native_e4m3,
                                                      &MatrixInstruction::input) > 0);
    EXPECT_EQ(target.has(clusters), target.max_cluster > 1);
  }
}

TEST(Targets, MultiplyOnlyTheirOwnFp8Family) {
  EXPECT_EQ(Target::named("gfx942").native_e4m3, e4m3fnuz);
  EXPECT_EQ(Target::named("gfx950").native_e4m3, e4m3);
  EXPECT_EQ(Target::named("sm_90a").native_e5m2, e5m2);
  for (const Target& target : Target::all()) {
    for (const MatrixInstruction& instruction : target.matrix_instructions) {
      EXPECT_EQ(target.fp8_mismatch(instruction.input), std::nullopt) << target.name;
    }
  }
}

TEST(Targets, TakeTheLimitsOfAnotherGpu) {
  const Target& ampere = Target::named("sm_80");
  const Target& rtx_3090 = ampere.with_limits({86, 101376, 1536, 16});
  EXPECT_EQ(&ampere.with_limits(rtx_3090.limits()), &rtx_3090);
  EXPECT_EQ(&rtx_3090.with_limits(ampere.limits()), &ampere);
  EXPECT_EQ(rtx_3090.name, "sm_80");
  const Builder b("k", rtx_3090);
  EXPECT_REFUSED(b.shared("tile", u8, 101377), "sm_80 has 101376");
  EXPECT_REFUSED(Builder("k", rtx_3090, {.threads = 32, .min_blocks_per_unit = 17}), "1 to 16 blocks");
  EXPECT_REFUSED(Builder("k", rtx_3090, {.threads = 1024, .min_blocks_per_unit = 2}), "1 to 1 blocks");
  EXPECT_INVALID(Target::named("sm_89").with_limits(rtx_3090.limits()), "86 cannot run sm_89");
  EXPECT_INVALID(Target::named("sm_90a").with_limits({100, 232448, 2048, 32}), "100 cannot run sm_90a");
  EXPECT_INVALID(ampere.with_limits({86}), "0 bytes");
}

TEST(Targets, AnEditedCopyCannotClaimMoreThanTheChipHas) {
  Target generous = Target::named("gfx942");
  generous.shared_bytes = 1 << 20;
  const Builder b("k", generous);
  EXPECT_REFUSED(b.shared("tile", u8, 65537), "gfx942 has 65536");
}

}  // namespace
}  // namespace wavesmith::test
