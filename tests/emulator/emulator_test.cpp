// What the emulator says of our own kernels. The tests in Python hold it to other compilers' code.
#include <algorithm>
#include <random>

#include <fmt/core.h>

#include "common/devices.hpp"

namespace wavesmith::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

class Emulator : public OnDevice {
 protected:
  [[nodiscard]] Device checked() const {
    return Device::open(GetParam(), {.sim = {.check = true, .seed = 1}});
  }
};
WAVESMITH_TEST_ON(Emulator, "emu:gfx942", "emu:gfx950");

TEST_P(Emulator, ARaceNamesItsLinesAndInstructions) {
  const Builder b("racy", target(), {.threads = 128});
  const Value out = b.param("out", pointer_to(i32));
  const Value words = b.shared("words", i32, 128);
  const SourceLocation writes = (b.store(words + b.thread_id(), b.thread_id()), here());
  const SourceLocation reads = (b.store(out + b.thread_id(), b.load(words + (b.thread_id() ^ 64))), here());
  const Device device = checked();
  const Program program = device.load(b.finish());
  EXPECT_THAT(error_of([&] { program.launch({}, device.allocate(i32, 128)); }, Error::Kind::fault),
              AllOf(HasSubstr("race on shared \"words\""), HasSubstr(writes.to_string()),
                    HasSubstr("ds_write_b32"), HasSubstr(reads.to_string()), HasSubstr("ds_read_b32")));
}

TEST_P(Emulator, AFaultNamesItsLineWithoutTheChecker) {
  const Builder b("strays", target(), {.threads = 64});
  const SourceLocation line = (b.store(b.param("out", pointer_to(i32)) + b.thread_id(), 1), here());
  const Program program = device().load(b.finish());
  EXPECT_THAT(error_of([&] { program.launch({}, device().allocate(i32, 63)); }, Error::Kind::fault),
              AllOf(HasSubstr(line.to_string() + ": out of bounds"), HasSubstr("global_store_dword")));
}

TEST_P(Emulator, InlineAssemblyNeedsNoMeaningAndIsCheckedToo) {
  for (const bool waits : {true, false}) {
    const Builder b("loads", target(), {.threads = 64});
    const Value place = b.param("data", pointer_to(i32)) + b.thread_id();
    const Assembly load{fmt::format("global_load_dword $0, $1, off\n{}", waits ? "s_waitcnt vmcnt(0)" : ""),
                        {{i32}},
                        {{place}}};
    const SourceLocation line = (b.store(place, inline_assembly(b, load)[0] + 1), here());
    const Device device = checked();
    const Buffer data = device.upload(std::vector<int>(64, 41));
    const auto run = [&] { device.load(b.finish()).launch({}, data); };
    if (waits) {
      run();
      EXPECT_THAT(data.download<int>(), testing::Each(42));
    } else {
      EXPECT_THAT(error_of(run, Error::Kind::fault),
                  AllOf(HasSubstr(line.to_string() + ": wave 0 loads it"), HasSubstr("s_waitcnt vmcnt(0)")));
    }
  }
}

TEST_P(Emulator, ThePaddingThatAWidenedLoadReadsNeedNotBeWritten) {
  const Builder b("widened", target(), {.threads = 64});
  const Value bytes = b.shared("bytes", u8, 256);
  b.store(bytes + 4 * b.thread_id(), b.constant(u8, 1));
  b.barrier();
  const Assembly load{"ds_read_b32 $0, $1\ns_waitcnt lgkmcnt(0)", {{i32}}, {{bytes + b.param("first", i32)}}};
  inline_assembly(b, load);
  const Program program = checked().load(b.finish());
  program.launch({}, 4);
  EXPECT_THAT(error_of([&] { program.launch({}, 5); }, Error::Kind::fault), HasSubstr("nothing has written"));
}

// One tile, whose steps each block takes one of.
Kernel fix_up_kernel(const Target& target, const SchedulePolicy& policy) {
  const Builder b("fix_up", target, {.threads = 128});
  const Value out = b.param("out", pointer_to(f32));
  const ScheduleWorkspace workspace{b.param("counters", pointer_to(i32)),
                                    b.param("partials", pointer_to(f32))};
  const TileSchedule schedule(b, {1, 1, b.param("steps", i32)}, policy, workspace);
  const Layout layout = Layout().repeat_slots(4, Axis::column).repeat_threads(128, Axis::row);
  schedule.for_each([&](const TileWork& work) {
    const Value sums = b.constant(vector_of(f32, 4), 1) * cast(work.steps.end, f32);
    schedule.when_complete(work, {layout, {}, sums}, [&](const RegisterTile& total) {
      b.store(out + 4 * b.thread_id(), total.values);
    });
  });
  return b.finish();
}

TEST_P(Emulator, StreamKsFixUpNeedsItsWriteBackItsWaitAndItsInvalidation) {
  using Words = std::vector<std::uint32_t>;
  constexpr std::uint32_t nop = 0xBF800000, wait = 0xBF8C0F70, write_back = 0xE0A08000,
                          invalidate = 0xE0A48000;
  const std::vector<std::pair<Words, Words>> replacements = {{{}, {}},
                                                             {{write_back, 0}, {nop, nop}},
                                                             {{write_back, 0, wait}, {write_back, 0, nop}},
                                                             {{invalidate, 0}, {nop, nop}}};
  const SchedulePolicy policy{.partition = Partition::stream_k};
  const std::vector<std::byte> original = compile(fix_up_kernel(target(), policy)).binary;
  for (const auto& [before, after] : replacements) {
    std::vector<std::byte> binary = original;
    const auto found = std::ranges::search(binary, std::as_bytes(std::span(before)));
    ASSERT_EQ(found.size(), 4 * before.size());
    std::ranges::copy(std::as_bytes(std::span(after)), found.begin());
    const Device device = checked();
    const Buffer out = device.allocate(f32, 512);
    const auto run = [&] {
      device.load_binary(binary, "fix_up")
          .launch({.blocks = 4, .threads = 128}, {out, device.upload(std::vector<int>(4)),
                                                  device.allocate(f32, policy.partial_sums(4, {128, 4})), 4});
    };
    if (before.empty()) {
      run();
      EXPECT_THAT(out.values(), testing::Each(1 + 2 + 3 + 4));
    } else {
      EXPECT_THAT(error_of(run, Error::Kind::fault),
                  AllOf(HasSubstr("race on global"), HasSubstr("buffer_wbl2")));
    }
  }
}

TEST_P(Emulator, BinaryLaunchesAreCheckedAgainstTheMetadata) {
  const Builder b("fills", target(), {.threads = 64});
  const Value out = b.param("out", pointer_to(i32));
  b.store(out + b.thread_id(), b.param("value", i32));
  const std::vector<std::byte> binary = compile(b.finish()).binary;
  const BinaryProgram program = device().load_binary(binary, "fills");
  const Buffer data = device().allocate(i32, 64);
  program.launch({.threads = 64}, {data, 7});
  EXPECT_THAT(data.download<int>(), testing::Each(7));
  EXPECT_THAT(error_of([&] { program.launch({.threads = 64}, {data, 7.0}); }),
              HasSubstr("4 bytes, not of 8"));
  EXPECT_THAT(error_of([&] { program.launch({.threads = 65}, {data, 7}); }), HasSubstr("1 to 64 threads"));
  const Device simulator = Device::open(fmt::format("sim:{}", target().name));
  EXPECT_THAT(error_of([&] { (void)simulator.load_binary(binary, "fills"); }),
              HasSubstr("Use " + GetParam()));
  EXPECT_THAT(error_of([] { Device::open("emu:sm_90a"); }), HasSubstr("only AMD's"));
}

// Whatever the words are, they run or end in an Error.
TEST_P(Emulator, RandomInstructionsHarmNothing) {
  const Builder b("random", target(), {.threads = 64});
  b.store(b.shared("lds", i32, 64) + b.thread_id(), 0);
  b.barrier();
  std::vector<AssemblyResult> registers(4, {vector_of(u32, 16)});
  registers.push_back({vector_of(u32, 16), Register::accumulator});
  inline_assembly(b, {".long 0xBF80000F, 0xBF80000F, 0xBF80000F, 0xBF80000F", registers});
  std::vector<std::byte> binary = compile(b.finish()).binary;
  std::vector<std::uint32_t> words(4, 0xBF80000F);
  const auto place = std::ranges::search(binary, std::as_bytes(std::span(words)));
  ASSERT_FALSE(place.empty());
  int completed = 0;
  const int trials = is_long_run() ? 50000 : 1000;
  for (int trial = 0; trial < trials; ++trial) {
    std::mt19937 random(trial);
    // Mostly low registers and few modifiers, as most other operands are refused.
    const auto with_few_ones = [&](std::uint32_t where) -> std::uint32_t {
      const std::uint32_t bits = random();
      return bits & (random() | ~where);
    };
    words = {with_few_ones(0xFFFF), with_few_ones(~0U), 0xBF800000, 0xBF800000};
    if (trial % 2 == 0) words[1] &= 0x047C3F1F;
    if (trial % 4 != 0) words[0] |= 0xC0000000;
    std::ranges::copy(std::as_bytes(std::span(words)), place.begin());
    const Device device = Device::open(GetParam(), {.sim = {.check = true, .max_loop_passes = 100}});
    try {
      device.load_binary(binary, "random").launch({.threads = 64}, {});
      ++completed;
    } catch (const Error& error) {
      EXPECT_EQ(error.kind(), Error::Kind::fault) << error.what();
    }
  }
  EXPECT_GT(completed, trials / 50);
}

TEST(EmulatedLongMfma, GetsTheTwentiethWaitStateThatLlvmOverlooks) {
  for (const char* reader : {"v_add_f32_e64 v0, -|v15|, 1.0", "v_mov_b32 v3, 0"}) {
    const Builder b("long_mfma", Target::named("gfx950"), {.threads = 64});
    const std::string text = "v_mfma_f32_32x32x64_f8f6f4 v[0:15], v[16:23], v[16:23], 0\ns_nop 15\ns_nop 2\n";
    inline_assembly(b, {text + reader, {{vector_of(u32, 16)}, {vector_of(u32, 8)}}});
    const Device device = Device::open("emu:gfx950", {.sim = {.check = true}});
    EXPECT_NO_THROW(device.load(b.finish()).launch({}));
  }
}

TEST(EmulatedPinnedMma, OursIsCleanAndTheBlockThatEndsInNop8IsNot) {
  const auto run = [](const amd::PinnedOptions& options) {
    const Builder b("pinned", Target::named("gfx950"), {.threads = 64});
    const Value ones = b.load(b.param("ones", pointer_to(e4m3)) + 32 * b.thread_id(), 32);
    const Value sums = amd::pinned_mma(b, b.constant(vector_of(f32, 4), 0), {ones, ones}, options);
    b.store(b.param("out", pointer_to(f32)) + 4 * b.thread_id(), sums + 1);
    const Device device = Device::open("emu:gfx950", {.sim = {.check = true}});
    const Buffer out = device.allocate(f32, 256);
    device.load(b.finish()).launch({}, device.upload(e4m3, std::vector<double>(2048, 1)), out);
    return out.values();
  };
  EXPECT_THAT(run({}), testing::Each(129));
  EXPECT_THAT(error_of([&] { run({.wait_after = 9, .unchecked = true}); }, Error::Kind::fault),
              AllOf(HasSubstr("too few wait states"), HasSubstr("emulator_test.cpp"),
                    HasSubstr("v_mfma_f32_16x16x128_f8f6f4"), HasSubstr("needs 12 between them")));
}

}  // namespace
}  // namespace wavesmith::test
