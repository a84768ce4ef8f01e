#include <cmath>
#include <cstdio>

#include "tile/amd_assembly.hpp"
#include "tile/tile_testing.hpp"

namespace wavesmith::test {
namespace {

using amd::MxFormat;
using Lines = std::vector<AssemblyLine>;

// The registers of one side of an instruction, and the size × depth matrix that they stand for once scaled.
struct Fragment {
  Fragment(Dice& dice, int size, MxFormat format, int scale_byte, bool scaled) {
    // Bits, bits of mantissa, and bias.
    constexpr std::array<std::array<int, 3>, 5> formats = {
        {{8, 3, 7}, {8, 2, 15}, {6, 3, 1}, {6, 2, 3}, {4, 1, 1}}};
    const auto [bits, mantissa, bias] = formats.at(static_cast<int>(format));
    const int depth = 2048 / size;
    for (std::uint32_t& word : scales) {
      for (int byte = 0; byte < 4; ++byte) word = word << 8 | dice.between(125, 129);
    }
    for (int lane = 0; lane < 64; ++lane) {
      for (int e = 0; e < 32; ++e) {
        const int sign = dice.between(0, 1), power = dice.between(0, 1), half = dice.between(0, 1);
        const unsigned code = sign << (bits - 1) | (bias + power) << mantissa | half << (mantissa - 1);
        for (int bit = 0; bit < bits; ++bit)
          words[lane * 8 + (e * bits + bit) / 32] |= (code >> bit & 1) << (e * bits + bit) % 32;
        const int row = lane % size, group = lane / size;
        const int k = bits == 8 ? depth / 2 * (e / 16) + 16 * group + e % 16 : 32 * group + e;
        const int scale =
            scaled ? static_cast<int>(scales[row + size * (k / 32)] >> 8 * scale_byte & 0xFF) - 127 : 0;
        matrix[row * depth + k] = std::ldexp((1 - 2 * sign) * (1 + 0.5 * half), power + scale);
      }
    }
  }

  std::vector<std::uint32_t> words = std::vector<std::uint32_t>(512);
  std::vector<std::uint32_t> scales = std::vector<std::uint32_t>(64);
  std::vector<double> matrix = std::vector<double>(2048);
};

// A wave that loads two fragments and their scales, and stores what `work` makes of them.
Kernel wave_kernel(int size, const std::function<Value(const Builder&, amd::PinnedStep, Value zeros)>& work) {
  const Builder b("pinned", Target::named("gfx950"), {.threads = 64});
  const auto own = [&](const char* name, int length) {
    return b.load(b.param(name, pointer_to(u32)) + b.thread_id() * length, length);
  };
  const amd::PinnedStep step{own("a", 8), own("b", 8), 0, own("a_scale", 1), own("b_scale", 1)};
  const Value result = work(b, step, b.constant(vector_of(f32, size * size / 64), 0));
  b.store(b.param("out", pointer_to(f32)) + b.thread_id() * result.type().length, result);
  return b.finish();
}

amd::PinnedStep unscaled(const amd::PinnedStep& step) { return {step.a, step.b, step.sums}; }

// Two accumulators: the first gets the product twice, and the second starts at 1 and gets it once.
Kernel cluster_kernel(const amd::PinnedOptions& options, bool scaled) {
  return wave_kernel(options.form.size, [&](const Builder& b, amd::PinnedStep step, const Value& zeros) {
    if (!scaled) step = unscaled(step);
    amd::PinnedStep second = step;
    second.sums = 1;
    return concat(amd::pinned_mma(b, {zeros, zeros + 1}, {step, second, step}, options));
  });
}

Lines compiled_lines(const Kernel& kernel) { return assembly_lines(compile(kernel).assembly); }

std::vector<Lines::const_iterator> mfmas(const Lines& lines) {
  std::vector<Lines::const_iterator> found;
  for (auto line = lines.begin(); line != lines.end(); ++line) {
    if (line->is("v_mfma")) found.push_back(line);
  }
  return found;
}

int wait_states_between(Lines::const_iterator first, Lines::const_iterator second) {
  int count = 0;
  while (++first != second) count += first->wait_states();
  return count;
}

int nops_from(Lines::const_iterator line, int direction) {
  int count = 0;
  while ((line += direction)->is("s_nop")) count += line->wait_states();
  return count;
}

TEST(PinnedMma, MultipliesEveryPairOfFormatsInBothShapes) {
  const Device simulator = Device::open("sim:gfx950");
  const Device emulator = Device::open("emu:gfx950", {.sim = {.check = true}});
  Dice dice(1);
  for (int i = 0; i < 100 && !HasFailure(); ++i) {
    SCOPED_TRACE(i);
    const int size = i < 50 ? 16 : 32, depth = 2048 / size, slots = size * size / 64;
    const bool scaled = i % 2 == 1;
    const amd::ScaledMmaForm form{size, MxFormat(i / 2 % 5), MxFormat(i / 10 % 5), dice.between(0, 3),
                                  dice.between(0, 3)};
    const Fragment a(dice, size, form.a, form.a_scale_byte, scaled);
    const Fragment b(dice, size, form.b, form.b_scale_byte, scaled);
    std::vector<double> expected(128UL * slots);
    for (int lane = 0; lane < 64; ++lane) {
      for (int slot = 0; slot < slots; ++slot) {
        const int row = 8 * (slot / 4) + 4 * (lane / size) + slot % 4;
        double sum = 0;
        for (int k = 0; k < depth; ++k) sum += a.matrix[row * depth + k] * b.matrix[lane % size * depth + k];
        expected[2 * lane * slots + slot] = 2 * sum;
        expected[(2 * lane + 1) * slots + slot] = sum + 1;
      }
    }
    for (const Device& device : {simulator, emulator}) {
      if (device.name() == emulator.name() && i % 7 != 0 && !is_long_run()) continue;
      const Buffer out = device.allocate(f32, std::ssize(expected));
      device.load(cluster_kernel({.form = form, .gap = i % 3}, scaled))
          .launch({}, device.upload(a.words), device.upload(b.words), device.upload(a.scales),
                  device.upload(b.scales), out);
      EXPECT_TRUE(same_elements(out.values(), expected)) << device.name();
    }
  }
}

TEST(PinnedMma, ItsResultMayBeUsedAtOnce) {
  const Kernel kernel =
      wave_kernel(16, [](const Builder& b, const amd::PinnedStep& step, const Value& zeros) {
        const Value ones = b.constant(vector_of(e4m3, 32), 1);
        return amd::pinned_mma(b, zeros, {ones, bitcast(step.b, vector_of(u64, 4))}) + 1;
      });
  const Device device = Device::open("sim:gfx950");
  const Buffer ones = device.upload(e4m3, std::vector<double>(2048, 1)).as(u32);
  const Buffer out = device.allocate(f32, 256);
  device.load(kernel).launch({}, ones, ones, ones, ones, out);
  EXPECT_THAT(out.values(), testing::Each(129));

  const Lines lines = compiled_lines(kernel);
  ASSERT_EQ(mfmas(lines).size(), 1);
  EXPECT_GE(nops_from(mfmas(lines)[0], -1), 2);
  EXPECT_GE(nops_from(mfmas(lines)[0], 1), 12);
}

TEST(PinnedMma, AClusterKeepsItsRegistersGapsAndWaitStates) {
  const std::vector<std::pair<amd::ScaledMmaForm, int>> waits_after = {
      {{16, MxFormat::e2m1, MxFormat::e5m2}, 12},
      {{16, MxFormat::e2m1, MxFormat::e3m2}, 8},
      {{32, MxFormat::e4m3, MxFormat::e2m3}, 20},
      {{32, MxFormat::e2m1, MxFormat::e2m1}, 12}};
  int gap = 0;
  for (const auto& [form, wait_after] : waits_after) {
    const Lines lines = compiled_lines(cluster_kernel({.form = form, .gap = gap}, gap % 2 == 0));
    const auto steps = mfmas(lines);
    ASSERT_EQ(steps.size(), 3);
    for (const auto& step : steps) {
      EXPECT_THAT(step->operands[0], testing::StartsWith("v["));
      EXPECT_THAT(step->operands[1], testing::StartsWith("a["));
      EXPECT_THAT(step->operands[2], testing::StartsWith("a["));
      EXPECT_EQ(step->operands[3], step->operands[0]);
    }
    EXPECT_EQ(steps[2]->operands[0], steps[0]->operands[0]);
    EXPECT_NE(steps[1]->operands[0], steps[0]->operands[0]);
    EXPECT_EQ(wait_states_between(steps[0], steps[1]), gap);
    EXPECT_EQ(wait_states_between(steps[1], steps[2]), gap);
    EXPECT_GE(nops_from(steps[0], -1), 2);
    EXPECT_THAT(nops_from(steps[2], 1), AllOf(testing::Ge(wait_after), testing::Le(wait_after + 2)));
    gap += 7;
  }
}

// The mnemonic, how many registers each matrix takes, and the modifiers that are not 0.
std::vector<std::string> encoding_of(const AssemblyLine& line) {
  std::vector<std::string> parts = {line.mnemonic};
  for (const std::string& operand : line.operands) {
    int first = 0, last = 0;
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): these are small numbers, and counted.
    if (std::sscanf(operand.c_str(), "%*1[av][%d:%d]", &first, &last) == 2) {
      parts.push_back(std::to_string(last - first + 1));
    } else if (operand.find(':') != std::string::npos && operand.find_first_of("1234") != std::string::npos) {
      parts.push_back(operand);
    }
  }
  return parts;
}

TEST(PinnedMma, EncodesFormatsAndScaleBytesAsLlvmDoes) {
  for (int i = 0; i < 10; ++i) {
    const amd::ScaledMmaForm form{i < 5 ? 16 : 32, MxFormat(i % 5), MxFormat((2 * i + 1) % 5), i % 4,
                                  (i / 2 + 1) % 4};
    const Lines lines = compiled_lines(
        wave_kernel(form.size, [&](const Builder& b, const amd::PinnedStep& step, const Value& zeros) {
          const Value sums = amd::pinned_mma(b, zeros, step, {.form = form});
          return amd::scaled_mma(form, step.a, step.b, sums, step.a_scale, step.b_scale);
        }));
    ASSERT_EQ(mfmas(lines).size(), 2);
    EXPECT_EQ(encoding_of(*mfmas(lines)[0]), encoding_of(*mfmas(lines)[1]));
  }
}

TEST(PinnedMma, WaitsForACompiledMfmaWhoseResultItReads) {
  // The compiled instruction takes 8 passes: 10 wait states until its result is other sums, 12 until it is an
  // operand or a scale.
  const auto distance =
      [](int size, const std::function<void(const Value& result, Value& sums, amd::PinnedStep&)>& use) {
        const Lines lines =
            compiled_lines(wave_kernel(size, [&](const Builder& b, amd::PinnedStep step, Value sums) {
              const Value operand = bitcast(slice(step.a, 0, 4), vector_of(bf16, 8));
              use(mma({32, 32, 16, bf16}, operand, operand, b.constant(vector_of(f32, 16), 0)), sums, step);
              return amd::pinned_mma(b, sums, step, {.form = {size}});
            }));
        return wait_states_between(mfmas(lines).at(0), mfmas(lines).at(1));
      };
  EXPECT_GE(distance(32, [](const Value& result, Value& sums, auto&) { sums = result; }), 10);
  EXPECT_GE(distance(16, [](const Value& result, Value& sums, auto&) { sums = slice(result, 4, 4); }), 10);
  EXPECT_GE(distance(16, [](const Value& result, Value&, auto& step) { step.b = slice(result, 8, 8); }), 12);
  EXPECT_GE(
      distance(16, [](const Value& result, Value&, auto& step) { step.b_scale = bitcast(result[3], u32); }),
      12);
}

TEST(PinnedMma, ScaledAndUnscaledStepsOnOneAccumulatorStandApart) {
  const Lines lines =
      compiled_lines(wave_kernel(16, [](const Builder& b, const amd::PinnedStep& step, const Value& zeros) {
        return amd::pinned_mma(b, std::vector{zeros}, {step, step, unscaled(step)})[0];
      }));
  const auto steps = mfmas(lines);
  ASSERT_EQ(steps.size(), 3);
  EXPECT_EQ(wait_states_between(steps[0], steps[1]), 0);
  EXPECT_EQ(wait_states_between(steps[1], steps[2]), 10);
}

TEST(PinnedMma, AShortWaitIsRefusedUnlessUnchecked) {
  const auto refusal = [](const amd::PinnedOptions& options) {
    return error_of([&] { cluster_kernel(options, false); });
  };
  EXPECT_THAT(refusal({.wait_after = 9}),
              AllOf(HasSubstr("pinned_mma_test.cpp"), HasSubstr("needs 12"), HasSubstr("`unchecked`")));
  EXPECT_THAT(refusal({.wait_before = 1}), HasSubstr("needs 2"));
  EXPECT_THAT(refusal({.wait_after = -1, .unchecked = true}), HasSubstr("0 to 256"));
  EXPECT_THAT(refusal({.gap = -1}), HasSubstr("0 to 256"));
  const Lines lines = compiled_lines(cluster_kernel({.wait_after = 3, .unchecked = true}, false));
  EXPECT_EQ((mfmas(lines).at(2) + 1)->wait_states(), 3);
}

TEST(PinnedMma, BadOperandsAndChipsAreRefused) {
  const auto refusal = [](const char* chip,
                          const std::function<void(amd::PinnedStep&, amd::ScaledMmaForm&)>& spoil) {
    const Builder b("refused", Target::named(chip));
    const Value fragment = b.constant(vector_of(u32, 8), 0);
    amd::PinnedStep step{fragment, fragment};
    amd::PinnedOptions options;
    spoil(step, options.form);
    return error_of([&] { amd::pinned_mma(b, b.constant(vector_of(f32, 4), 0), step, options); });
  };
  const auto names_the_line = HasSubstr("pinned_mma_test.cpp");
  for (const char* chip : {"gfx942", "sm_90a"})
    EXPECT_THAT(refusal(chip, [](auto&, auto&) {}), AllOf(names_the_line, HasSubstr("gfx950")));
  EXPECT_THAT(refusal("gfx950", [](auto& step, auto&) { step.sums = 1; }), HasSubstr("accumulator 1"));
  EXPECT_THAT(refusal("gfx950", [](auto& step, auto&) { step.a_scale = step.a[0]; }),
              HasSubstr("both scales"));
  EXPECT_THAT(refusal("gfx950", [](auto& step, auto&) { step.a = slice(step.a, 0, 4); }), names_the_line);
  EXPECT_THAT(refusal("gfx950", [](auto& step, auto&) { step.b = {}; }), names_the_line);
  EXPECT_THAT(refusal("gfx950", [](auto&, auto& form) { form.a_scale_byte = 4; }), names_the_line);
  for (const int size : {0, 32, INT32_MAX})
    EXPECT_THAT(refusal("gfx950", [&](auto&, auto& form) { form.size = size; }), names_the_line);
}

}  // namespace
}  // namespace wavesmith::test
