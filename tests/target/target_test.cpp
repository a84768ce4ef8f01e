#include "builder/refusal.hpp"

namespace wavesmith::test {
namespace {

TEST(Targets, AreFoundByName) {
  for (const Target& target : Target::all()) EXPECT_EQ(&Target::named(target.name), &target);
  EXPECT_INVALID(Target::named("sm_80"), "\"sm_80\"", "gfx942, gfx950, sm_90a");
}

TEST(Targets, MultiplyOnlyTheirOwnFp8Family) {
  EXPECT_EQ(Target::named("gfx942").native_e4m3, e4m3fnuz);
  EXPECT_EQ(Target::named("gfx950").native_e4m3, e4m3);
  EXPECT_EQ(Target::named("sm_90a").native_e5m2, e5m2);
  for (const Target& target : Target::all()) {
    for (const MatrixInstruction& instruction : target.matrix_instructions) {
      EXPECT_THAT(instruction.input, testing::AnyOf(f16, bf16, target.native_e4m3, target.native_e5m2))
          << target.name;
    }
  }
}

TEST(Targets, AnEditedCopyCannotClaimMoreThanTheChipHas) {
  Target generous = Target::named("gfx942");
  generous.shared_bytes = 1 << 20;
  const Builder b("k", generous);
  EXPECT_REFUSED(b.shared("tile", u8, 65537), "gfx942 has 65536");
}

}  // namespace
}  // namespace wavesmith::test
