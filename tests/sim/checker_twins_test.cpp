// Each faulty kernel gives its finding, whatever the seed, and its mended twin gives none.
#include <algorithm>
#include <ostream>
#include <set>

#include "builder/refusal.hpp"
#include "sim/faulty_kernels.hpp"

namespace wavesmith::test {

static void PrintTo(const FaultyKernel& kernel, std::ostream* stream) { *stream << kernel.name; }

namespace {

using testing::HasSubstr;

class CheckerTwins : public testing::TestWithParam<FaultyKernel> {
 protected:
  using Visit = std::function<void(const Draft&, const Kernel&, SimOptions)>;

  static void for_each_target_and_seed(bool mended, const Visit& visit) {
    for (const Target& target : swept_targets()) {
      if (!GetParam().applies_to(target)) continue;
      const Draft draft = GetParam().draft(target, mended);
      const Kernel kernel = draft.b.finish();
      for (int seed = 0; seed < (is_long_run() ? 500 : 12) && !HasFailure(); ++seed) {
        SCOPED_TRACE(std::string(target.name) + ", seed " + std::to_string(seed));
        visit(draft, kernel, faulty_kernel_options(seed));
      }
    }
  }
};

TEST_P(CheckerTwins, TheFaultIsReported) {
  for_each_target_and_seed(false, [](const Draft& draft, const Kernel& kernel, SimOptions options) {
    const CheckReport report =
        check(kernel.target(), [&](const Device& device) { (void)GetParam().run(device, kernel); }, options);
    SCOPED_TRACE(testing::PrintToString(report));
    ASSERT_FALSE(report.is_clean());
    const ExpectedFinding& expected = draft.expected;
    const auto names_the_lines = [&](const Finding& found) {
      return std::ranges::all_of(draft.blamed_lines, [&](SourceLocation line) {
        return found.to_string().find(line.to_string()) != std::string::npos;
      });
    };
    const auto match = std::ranges::find_if(report.findings, names_the_lines);
    const Finding& finding = match != report.findings.end() ? *match : report.findings[0];
    if (finding.kind == Finding::Kind::stopped && !expected.or_stops_with.empty()) {
      EXPECT_THAT(finding.summary, HasSubstr(expected.or_stops_with));
      return;
    }
    EXPECT_EQ(name_of(finding.kind), name_of(expected.kind));
    EXPECT_EQ(finding.buffer, expected.buffer);
    for (const std::string& words : expected.words) EXPECT_THAT(finding.to_string(), HasSubstr(words));
    EXPECT_FALSE(draft.blamed_lines.empty());
    EXPECT_TRUE(names_the_lines(finding));
    // The fault may go on to stop the launch, but must not show twice.
    const auto is_another = [&](const Finding& other) {
      return &other != &finding && other.kind != Finding::Kind::stopped;
    };
    EXPECT_LE(std::ranges::count_if(report.findings, is_another), expected.most_others);
  });
}

TEST_P(CheckerTwins, TheMendedTwinIsClean) {
  for_each_target_and_seed(true, [](const Draft& draft, const Kernel& kernel, SimOptions options) {
    int result = 0;
    const CheckReport report = check(
        kernel.target(), [&](const Device& device) { result = GetParam().run(device, kernel); }, options);
    ASSERT_TRUE(report.is_clean()) << report;
    if (!draft.mended_result) return;
    EXPECT_EQ(result, *draft.mended_result);
    options.copies_land_early = true;
    const Device eager = Device::open("sim:" + std::string(kernel.target().name), {.sim = options});
    EXPECT_EQ(GetParam().run(eager, kernel), *draft.mended_result);
  });
}

TEST_P(CheckerTwins, TheEmulatorTellsThemApartToo) {
  // Once compiled, these faults are no longer in the code, or are things that the chip allows.
  const std::set<std::string> lost = {
      "lanes_of_one_wave",   "lanes_write_one_word", "lds_barrier_for_global_memory",
      "sum_of_block_scope",  "mixed_scopes",         "copy_source_overwritten",
      "misaligned_vector",   "divergent_barrier",    "not_uniform",
      "wave_skips_a_barrier"};
  SimOptions options = faulty_kernel_options(1);
  options.check = true;
  for (const char* chip : {"gfx942", "gfx950"}) {
    const Target& target = Target::named(chip);
    if (!GetParam().applies_to(target) || (target.chip == Chip::gfx942 && !is_long_run())) continue;
    for (const bool mended : {true, false}) {
      const Draft draft = GetParam().draft(target, mended);
      const Device device = Device::open(std::string("emu:") + chip, {.sim = options});
      try {
        const int result = GetParam().run(device, draft.b.finish());
        if (mended) {
          EXPECT_EQ(result, draft.mended_result.value_or(result));
        }
      } catch (const Error& error) {
        ASSERT_EQ(error.kind(), Error::Kind::fault) << error.what();
      }
      EXPECT_EQ(device.report().is_clean(), mended || lost.contains(GetParam().name)) << device.report();
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, CheckerTwins, testing::ValuesIn(faulty_kernels()),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace wavesmith::test
