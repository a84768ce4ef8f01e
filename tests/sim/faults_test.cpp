// What a chip would get wrong silently, or hang on, is a fault with the line that caused it.
#include <cmath>

#include "sim/bench.hpp"

namespace wavesmith::test {
namespace {

using Faults = OnDevice;

TEST_P(Faults, GlobalAccessesStayInTheirBuffer) {
  for (const std::int64_t shift : {-1LL, 1LL, 1LL << 28}) {
    Bench k(target());
    const std::string line = LINE_OF(k.b.store(k.memory + k.t + shift, 1));
    expect_parts(k.fault(), {line, "out of bounds", "buffer of 1024 bytes", "of block 0 of kernel \"k\""});
  }
  Bench straddling(target());
  const std::string line = LINE_OF(straddling.b.load(straddling.memory + 252, 8));
  expect_parts(straddling.fault(), {line, "32 bytes at offset 1008"});
}

TEST_P(Faults, NullAndFreedPointersFaultAndTheDeviceGoesOn) {
  Bench k(target());
  k.b.store(k.memory + k.t, 1);
  const Program program = device().load(k.b.finish());
  EXPECT_THAT(error_of([&] { program.launch({}, Buffer()); }, Error::Kind::fault),
              testing::HasSubstr("in no buffer"));
  const Stream stream = device().create_stream();
  const Graph stale =
      stream.capture([&] { program.launch({.stream = stream}, device().allocate(i32, 256)); });
  const Buffer fresh = device().allocate(i32, 256);
  EXPECT_THAT(error_of([&] { stream.launch(stale); }, Error::Kind::fault),
              testing::HasSubstr("in no buffer"));
  program.launch({}, fresh);
  EXPECT_THAT(fresh.values(), testing::Each(1));
}

TEST_P(Faults, SharedAccessesCannotStrayIntoANeighbour) {
  for (const int shift : {-1, 1, 1 << 20}) {
    Bench k(target());
    k.b.shared("before", i32, 256);
    const Value middle = k.b.shared("middle", i32, 256);
    k.b.shared("after", i32, 256);
    const std::string line = LINE_OF(k.b.load(middle + k.t + shift));
    expect_parts(k.fault(), {line, "out of bounds", "shared \"middle\", which has 1024 bytes"});
  }
}

TEST_P(Faults, VectorsMustBeAligned) {
  for (const bool shared : {false, true}) {
    Bench k(target());
    const std::string line = LINE_OF(k.b.load((shared ? k.b.shared("tile", i32, 256) : k.memory) + 2, 4));
    expect_parts(k.fault(), {line, "misaligned", "multiple of 16", "8 past"});
  }
}

TEST_P(Faults, FreshMemoryIsPoisoned) {
  for (const Scalar type : {f16, bf16, f32, f64}) {
    EXPECT_THAT(device().allocate(type, 5000).values(), testing::Each(testing::IsNan()));
  }
  Bench k(target(), {.threads = 1});
  const Value slot = k.b.shared("slot", i32, 1);
  k.b.store(k.memory + k.b.block_id(), k.b.load(slot));
  k.b.store(slot, 5);
  EXPECT_THAT(k.run({0, 0, 0}, 3, {.resident = 1}), testing::Each(-1));
}

TEST_P(Faults, UndefinedArithmeticIsReported) {
  Bench by_zero(target());
  const std::string line = LINE_OF(by_zero.b.store(by_zero.memory, 7 % (by_zero.t - 3)));
  expect_parts(by_zero.fault(), {line, "lane 3 divides an integer by 0"});
  Bench overflow(target());
  overflow.b.store(overflow.memory, INT32_MIN / (overflow.b.load(overflow.memory) - 1));
  expect_parts(overflow.fault(), {"overflows"});
  Bench stuck(target());
  stuck.b.for_range(0, 4, stuck.t, [](const Value&) {});
  expect_parts(stuck.fault(), {"step must be positive", "lane 0's is 0"});
}

TEST_P(Faults, OperationsOfAWholeWaveCannotDiverge) {
  for (const bool shuffles : {false, true}) {
    Bench k(target());
    const std::string line =
        LINE_OF(k.b.when(k.t % 2 == 0, [&] { shuffles ? void(shuffle(k.t, 0)) : k.b.barrier(); }));
    expect_parts(k.fault(), {line, "needs every lane", "only " + std::to_string(target().wave_size / 2)});
  }
  Bench k(target());
  const std::string line = LINE_OF(uniform(k.t / 16));
  expect_parts(k.fault(), {line, "lanes 0 and 16"});
}

TEST_P(Faults, InlineAssemblyNeedsAMeaning) {
  Bench k(target());
  const std::string line = LINE_OF(inline_assembly(k.b, {.text = "anything"}));
  expect_parts(k.fault(), {line, "`meaning`"});
}

TEST_P(Faults, ABarrierThatAWaveSkipsIsADeadlock) {
  Bench k(target(), {.threads = 4 * target().wave_size});
  const std::string line = LINE_OF(k.b.when(k.b.wave_id() != 2, [&] { k.b.barrier(); }));
  expect_parts(k.fault(), {"deadlock", line + ": waiting at a barrier that 3 of 4 waves have reached"});
}

TEST_P(Faults, ASpinOnAFlagThatNobodySetsIsADeadlock) {
  Bench k(target());
  const std::string line = LINE_OF(k.b.while_loop([&] { return k.b.atomic_load(k.memory) == 0; }, nullptr));
  expect_parts(k.fault(3), {"deadlock", line + ": going round a loop"});
}

TEST_P(Faults, ASpinOnABlockThatCannotStartIsADeadlock) {
  Bench k(target(), {.threads = 64});
  k.b.when(k.b.block_id() == 5, [&] { k.b.atomic_store(k.memory, 1); });
  const std::string line = LINE_OF(k.b.while_loop([&] { return k.b.atomic_load(k.memory) == 0; }, nullptr));
  expect_parts(k.fault(6, {.resident = 4}), {"deadlock", line, "2 blocks cannot start"});
  EXPECT_THAT(k.run({0}, 6), testing::ElementsAre(1));
}

TEST_P(Faults, AnEndlessLoopIsStopped) {
  Bench k(target());
  Var count = k.b.var(0);
  const std::string line = LINE_OF(k.b.while_loop([&] { return count % 2 == 0; }, [&] { count += 2; }));
  expect_parts(k.fault(1, {.max_loop_passes = 1000}), {line, "1000 loop passes", "`max_loop_passes`"});
}

TEST_P(Faults, WhatWasPrintedBeforeOneIsDelivered) {
  std::string text;
  const Device printing =
      Device::open(device().name(), {.print = [&](std::string_view more) { text += more; }});
  Bench k(target(), {.threads = 1});
  k.b.printf("about to store\n");
  k.b.store(k.memory, 1);
  error_of([&] { printing.load(k.b.finish()).launch({}, Buffer()); }, Error::Kind::fault);
  EXPECT_EQ(text, "about to store\n");
}

WAVESMITH_TEST_ON_SIMULATORS(Faults);

TEST(AmdFaults, BuffersAndLdsBasesMustBeUniformAndWordsWhole) {
  const Target& target = Target::named("gfx950");
  Bench base(target);
  amd::buffer_load({base.memory + base.t, 4}, 0);
  expect_parts(base.fault(), {"a buffer's base must be the same"});
  Bench lds(target);
  amd::global_load_to_lds(lds.b.shared("tile", i32, 512) + lds.t, lds.memory, 4);
  expect_parts(lds.fault(), {"the LDS base"});
  Bench tail(target);
  amd::buffer_load({tail.memory, 6}, 4);
  expect_parts(tail.fault(), {"partly in range", "narrower access"});
  Bench wide(target, {.threads = 64});
  amd::global_load_to_lds(wide.b.shared("tile", i32, 192), wide.memory, 12);
  expect_parts(wide.fault(), {"12 bytes at offset 768 of shared \"tile\""});
}

TEST(AmdFaults, AScalarOperandOfInlineAssemblyMustBeUniform) {
  Bench k(Target::named("gfx942"));
  const std::string line = LINE_OF(inline_assembly(
      k.b, {.inputs = {{k.t}, {k.t, Register::scalar}}, .meaning = [] { return std::vector<Value>(); }}));
  expect_parts(k.fault(), {line, "scalar register", "lanes 0 and 1"});
}

}  // namespace
}  // namespace wavesmith::test
