// What is folded and shared while a kernel is built, and what decides the order of the rest.
#include "builder/refusal.hpp"

namespace wavesmith::test {
namespace {

using testing::HasSubstr;
using testing::Not;

// Stands for a C++ compiler that evaluates arguments from the left, or from the right.
Value in_either_order(bool left_first, const std::function<Value()>& left,
                      const std::function<Value()>& right) {
  const Value first = left_first ? left() : right();
  const Value second = left_first ? right() : left();
  return left_first ? first - second : second - first;
}

Kernel difference(const Target& target, bool left_first) {
  const Builder b("difference", target);
  const Value x = b.param("x", pointer_to(f32));
  const Value y = b.param("y", pointer_to(f32));
  const auto loads = [&] {
    return in_either_order(
        left_first, [&] { return b.load(x + b.thread_id()) * 3; },
        [&] { return exp(shuffle_xor(b.load(y + b.block_id()), 1)); });
  };
  Var sum = b.var(loads());
  b.for_range(0, b.grid_size(), [&](const Value& i) {
    sum += in_either_order(
        left_first, [&] { return cast(i + 7, f32) * loads(); }, [&] { return b.load(y + i) / 5; });
  });
  b.store(x + b.thread_id(), sum);
  return b.finish();
}

TEST(Ordering, TheOrderOfEvaluationChangesNoByte) {
  for (const Target& target : Target::all()) {
    const CompiledKernel one = compile(difference(target, true));
    const CompiledKernel other = compile(difference(target, false));
    EXPECT_EQ(one.kernel.to_string(false), other.kernel.to_string(false));
    EXPECT_EQ(one.assembly, other.assembly);
    EXPECT_TRUE(one.binary == other.binary) << target.name;
  }
}

TEST(Ordering, TheOrderOfEvaluationDoesNotMoveExpansionsThatBranchOrPureAssembly) {
  const auto text = [](bool left_first) {
    const Builder b("k", Target::named("gfx942"));
    const Value x = b.param("x", pointer_to(f32));
    const auto copied = [&](const Value& value) {
      return inline_assembly(
          b, {.text = "v_mov_b32 $0, $1", .results = {{f32}}, .inputs = {{value}}, .side_effects = false})[0];
    };
    b.store(x, in_either_order(
                   left_first, [&] { return copied(sin(b.load(x))); },
                   [&] { return cos(copied(b.load(x + 1))); }));
    return b.finish().to_string(false);
  };
  EXPECT_EQ(text(true), text(false));
}

TEST(Ordering, ABranchThatOnlyComputesStaysAfterTheLoadsThatItUses) {
  const Device device = Device::open("sim:gfx942");
  const Builder b("k", device.target(), {.threads = 1});
  const Value x = b.param("x", pointer_to(i32));
  const Value loaded = b.load(x);
  Var chosen = b.var(0);
  b.when(b.thread_id() == 0, [&] { chosen = loaded + 1; });
  b.store(x, chosen * 10 + loaded);
  const Buffer memory = device.upload(std::vector{4});
  device.load(b.finish()).launch({}, memory);
  EXPECT_THAT(memory.download<int>(), testing::ElementsAre(54));
}

TEST(Ordering, ALoadStaysOnItsSideOfAStore) {
  const Device device = Device::open("sim:gfx942");
  const Builder b("k", device.target(), {.threads = 1});
  const Value x = b.param("x", pointer_to(i32));
  const Value before = b.load(x);
  b.when(b.thread_id() == 0, [&] { b.store(x, 5); });
  b.store(x + 1, b.load(x));
  b.store(x + 2, before);
  const Buffer memory = device.upload(std::vector{1, 0, 0});
  device.load(b.finish()).launch({}, memory);
  EXPECT_THAT(memory.download<int>(), testing::ElementsAre(5, 5, 1));
}

TEST(Folding, ConstantsWrapAsTheChipWould) {
  const Builder b("k", Target::named("gfx942"));
  EXPECT_EQ(known_integer(b.constant(i8, 100) + 100), -56);
  EXPECT_EQ(known_integer(b.constant(i32, -7) / 2), -3);
  EXPECT_EQ(known_integer(b.constant(u32, 1) << 33), 2);
  EXPECT_EQ(known_integer(cast(b.constant(f32, 1e20), i16)), 32767);
  EXPECT_EQ(known_integer(ceil_div(b.constant(i32, INT32_MAX), 2)), 1 << 30);
  EXPECT_EQ(known_integer(concat({b.thread_id(), b.constant(i32, 4)})[1]), 4);
  EXPECT_EQ(known_integer(b.thread_id() * 0), 0);
  EXPECT_EQ(known_integer(b.thread_id()), std::nullopt);
  EXPECT_EQ(known_integer(2.0), std::nullopt);
}

TEST(Folding, SharesPureValuesAndDropsUnusedOnes) {
  const Builder b("k", Target::named("gfx942"));
  const Value x = b.param("x", pointer_to(i32));
  std::ignore = popcount(b.thread_id());
  b.store(x + 0, (b.thread_id() * 1 + 3) ^ (b.thread_id() + 3));
  EXPECT_THAT(b.finish().to_string(false),
              testing::EndsWith("{\n  %0: i32 = thread_id\n  %1: i32 = add %0, 3\n"
                                "  %2: i32 = bit_xor %1, %1\n  store %x, %2, true\n}\n"));
}

TEST(Folding, LeavesFloatIdentitiesAlone) {
  const Builder b("k", Target::named("gfx942"));
  const Value x = b.param("x", pointer_to(f32));
  b.store(x, (b.load(x) + 0) * 0);
  EXPECT_THAT(b.finish().to_string(false),
              testing::AllOf(HasSubstr("add %0, 0"), HasSubstr("mul %1, 0"), Not(HasSubstr("%x, 0"))));
}

}  // namespace
}  // namespace wavesmith::test
