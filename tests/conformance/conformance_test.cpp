// Every probe is right on the simulator, compiles, and gives the simulator's bits on a GPU.
#include <set>

#include "common/devices.hpp"
#include "conformance/probe.hpp"

namespace wavesmith::test {
namespace {

struct Case {
  Recipe recipe;
  const Target* target;

  [[nodiscard]] std::string simulator() const { return fmt::format("sim:{}", target->name); }
  friend std::ostream& operator<<(std::ostream& out, const Case& self) { return out << self.recipe.name; }
};

std::vector<Case> cases_for(const Target& target) {
  std::vector<Case> cases;
  const auto add = [&](const std::vector<Recipe>& recipes) {
    for (const Recipe& recipe : recipes) cases.push_back({recipe, &target});
  };
  add(arithmetic_recipes());
  add(control_flow_recipes());
  add(memory_recipes());
  add(wave_recipes());
  if (target.is_amd()) {
    add(amd_recipes(target));
  } else {
    add(hopper_recipes(target));
  }
  if (target.has(Feature::tma)) add(tma_recipes());
  if (target.has(Feature::wgmma)) add(wgmma_recipes());
  return cases;
}

std::vector<Case> all_cases() {
  std::vector<Case> cases;
  for (const Target& target : Target::all()) std::ranges::copy(cases_for(target), std::back_inserter(cases));
  return cases;
}

// Outside a long run, the targets that are not swept take only the probes that they compile in their own way.
std::vector<Case> sampled_cases() {
  std::vector<Case> cases = all_cases();
  std::erase_if(cases, [](const Case& entry) {
    return entry.target->chip > swept_targets().back().chip &&
           !testing::Value(entry.recipe.name,
                           testing::ContainsRegex("matrix_instructions|vector_atomics|vector_casts|casts_"
                                                  "from_floats|last_block|copies|subnormal"));
  });
  return cases;
}

class Conformance : public testing::TestWithParam<Case> {};

TEST_P(Conformance, SimulatorGivesWhatTheHostExpects) {
  const Probe probe(GetParam().recipe, *GetParam().target);
  for (const SimOptions& options : {SimOptions{}, SimOptions{.seed = 7, .copies_land_early = true}}) {
    const std::string wrong = probe.differences(probe.run(GetParam().simulator(), options), probe.expected());
    ASSERT_TRUE(wrong.empty()) << "with seed " << options.seed << ":\n" << wrong;
  }
}

TEST_P(Conformance, Compiles) {
  const CompiledKernel compiled = compile(Probe(GetParam().recipe, *GetParam().target).kernel());
  EXPECT_THAT(compiled.assembly, testing::HasSubstr(GetParam().recipe.name));
  if (compiled.binary.empty() && !GetParam().target->is_amd()) GTEST_SKIP() << "no ptxas to assemble the PTX";
  EXPECT_GT(compiled.resources.value().blocks_per_unit, 0);
}

INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(sampled_cases()), [](const auto& info) {
  return fmt::format("{}_{}", info.param.recipe.name, info.param.target->name);
});

class EmulatorConformance : public testing::TestWithParam<Case> {};

TEST_P(EmulatorConformance, AgreesWithTheSimulator) {
  const Probe probe(GetParam().recipe, *GetParam().target);
  const std::string emulator = fmt::format("emu:{}", GetParam().target->name);
  const std::string wrong = probe.differences(probe.run(emulator, {.check = true, .seed = 3}),
                                              probe.run(GetParam().simulator()), 0);
  EXPECT_TRUE(wrong.empty()) << "the emulator's result comes first:\n" << wrong;
}

std::vector<Case> amd_cases() {
  std::vector<Case> cases = sampled_cases();
  std::erase_if(cases, [](const Case& entry) { return !entry.target->is_amd(); });
  return cases;
}

INSTANTIATE_TEST_SUITE_P(, EmulatorConformance, testing::ValuesIn(amd_cases()), [](const auto& info) {
  return fmt::format("{}_{}", info.param.recipe.name, info.param.target->name);
});

class GpuConformance : public testing::TestWithParam<Case> {};

TEST_P(GpuConformance, AgreesWithTheSimulator) {
  const GpuOrReason& gpu = shared_gpu(GetParam().target->is_amd() ? "hip" : "cuda");
  if (!gpu.device) GTEST_SKIP() << "no supported GPU: " << gpu.why_not;
  const Device& best = *gpu.device;
  if (best.target().chip != GetParam().target->chip) GTEST_SKIP() << "the GPU is " << best.target().name;
  const Probe probe(GetParam().recipe, best.target());
  // First, so that a kernel which hangs or faults never reaches the chip.
  const Outcome simulated = probe.run(GetParam().simulator());
  const std::string wrong = probe.differences(probe.run(best.name()), simulated, 2);
  EXPECT_TRUE(wrong.empty()) << "the GPU's result comes first:\n" << wrong;
}

INSTANTIATE_TEST_SUITE_P(, GpuConformance, testing::ValuesIn(all_cases()), [](const auto& info) {
  const Target& target = *info.param.target;
  return info.param.recipe.name + fmt::format("_{}_{}", target.name, target.is_amd() ? "hip" : "cuda");
});

// In a line of IR, the operation's name comes first, or after the results.
std::set<std::string> operations_in(const Kernel& kernel) {
  std::set<std::string> names;
  std::istringstream lines(kernel.to_string(false));
  for (std::string line; std::getline(lines, line);) {
    const std::size_t results = line.find(" = ");
    std::string name;
    std::istringstream(results == std::string::npos ? line : line.substr(results + 3)) >> name;
    names.insert(name);
  }
  return names;
}

TEST(ConformanceCoverage, EveryOperationIsProbedOnEveryTargetThatHasIt) {
  for (const Target& target : Target::all()) {
    std::set<std::string> used = {"constant"};  // These print inline, and every kernel has some.
    for (const Case& entry : cases_for(target))
      used.merge(operations_in(Probe(entry.recipe, target).kernel()));
    std::set<std::string_view> features = {"every_chip"};
    for (const Feature feature : target.features) features.insert(name_of(feature));
    const std::vector<std::pair<std::string, bool>> operations = {
#define OPERATION(name, effect, feature, rules, attributes) {#name, features.contains(#feature)},
#include "ir/operations.def"
#undef OPERATION
    };
    for (const auto& [name, exists] : operations) {
      EXPECT_EQ(used.contains(name), exists) << name << " on " << target.name;
    }
  }
}

TEST(ConformanceReport, NamesTheExpressionThatDiffers) {
  const Probe probe(
      {"wrong",
       [](Probe& p) { p.expect("t + 1", p.thread + 1, [](int t, int) { return t == 5 ? 0 : t + 1; }); }},
      Target::named("gfx950"));
  EXPECT_EQ(probe.differences(probe.run("sim:gfx950"), probe.expected()),
            "t + 1, thread 5, element 0: 6 (0x6), not 0 (0x0)\n");
}

}  // namespace
}  // namespace wavesmith::test
