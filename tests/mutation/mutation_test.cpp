// Shows that the checker notices when a kernel loses any one piece of its synchronisation.
#include <algorithm>
#include <cstdlib>
#include <map>

#include <fmt/core.h>

#include "common/devices.hpp"
#include "mutation/mutants.hpp"
#include "mutation/subjects.hpp"
#include "mutation/survivors.hpp"

namespace wavesmith::test {
namespace {

using testing::ContainsRegex;
using testing::IsEmpty;
using testing::MatchesRegex;

// A regular expression that picks subjects by name.
constexpr const char* subjects_variable = "WAVESMITH_MUTATION_SUBJECTS";

bool is_whole_run() { return is_long_run() && std::getenv(subjects_variable) == nullptr; }

std::vector<Subject> subjects_to_run() {
  std::vector<Subject> subjects;
  for (const auto make : {gemm_subjects, attention_subjects, kv_cache_subjects, moe_subjects, conv2d_subjects,
                          convolution_example_subjects, stream_k_example_subjects})
    std::ranges::move(make(), std::back_inserter(subjects));
  // gfx90a synchronises as gfx942 does, and sm_89 as sm_80. Of sm_80's kernels, only the GEMM has a loop of
  // its own.
  std::erase_if(subjects, [](const Subject& subject) {
    return subject.kernel.target().chip > Chip::sm_90a && !subject.name.starts_with("sm_80 multistage");
  });
  if (is_whole_run()) return subjects;
  const char* named = std::getenv(subjects_variable);
  const auto wanted =
      ContainsRegex(named != nullptr ? named
                                     : "gfx950 direct copies, stream-k ordered|sm_90a (cp.async|cluster), "
                                       "whole|append_kv|merge_attention|mask summary");
  std::erase_if(subjects, [&](const Subject& subject) { return !testing::Value(subject.name, wanted); });
  return subjects;
}

std::vector<Finding> findings_in(const Kernel& kernel, const Subject& subject) {
  return check(kernel.target(), [&](const Device& device) { subject.launch(device, device.load(kernel)); })
      .findings;
}

const KnownSurvivor* listing_of(const Subject& subject, const Mutant& mutant) {
  for (const KnownSurvivor& known : known_survivors()) {
    if (testing::Value(subject.name, ContainsRegex(known.kernels)) &&
        testing::Value(mutant.name, MatchesRegex(known.mutants)) &&
        mutant.where.to_string().starts_with(known.file)) {
      return &known;
    }
  }
  return nullptr;
}

void print_row(std::string_view name, int mutants, int reported) {
  fmt::print("{:<44}{:>8}{:>10}{:>8.1f}%\n", name, mutants, reported, 100.0 * reported / mutants);
  std::fflush(stdout);
}

TEST(Mutation, EveryMutantIsReportedOrKnownToSurvive) {
  std::map<const KnownSurvivor*, std::vector<std::string>> survivors;
  int all_mutants = 0;
  int all_reported = 0;
  fmt::print("{:<44}{:>8}{:>10}\n", "kernel", "mutants", "reported");
  for (const Subject& subject : subjects_to_run()) {
    ASSERT_THAT(findings_in(subject.kernel, subject), IsEmpty()) << subject.name;
    const std::vector<Mutant> mutants = mutants_of(subject.kernel);
    ASSERT_FALSE(mutants.empty()) << subject.name;
    int reported = 0;
    for (const Mutant& mutant : mutants) {
      const std::string label =
          fmt::format("{}: {} ({})", subject.name, mutant.name, mutant.where.to_string());
      const KnownSurvivor* listing = listing_of(subject, mutant);
      if (findings_in(mutant.kernel, subject).empty()) {
        survivors[listing].push_back(label);
        EXPECT_TRUE(listing != nullptr) << label << " survives, and is not on the list.";
      } else {
        ++reported;
        EXPECT_TRUE(listing == nullptr) << label << " is reported, so the list is wrong to excuse it.";
      }
    }
    print_row(subject.name, static_cast<int>(mutants.size()), reported);
    all_mutants += static_cast<int>(mutants.size());
    all_reported += reported;
  }
  print_row("all", all_mutants, all_reported);

  for (const auto& [listing, labels] : survivors) {
    fmt::print("\n{} survive: {}\n", labels.size(), listing != nullptr ? listing->reason : "NOT ON THE LIST");
    for (const std::string& label : labels) fmt::print("  {}\n", label);
  }
  if (!is_whole_run()) return;
  for (const KnownSurvivor& known : known_survivors())
    EXPECT_TRUE(survivors.contains(&known)) << '"' << known.mutants << "\" is listed, and matches nothing.";
}

}  // namespace
}  // namespace wavesmith::test
