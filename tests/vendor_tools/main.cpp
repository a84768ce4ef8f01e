// The kernels that compare.py runs under NVIDIA's tools, and what the checker says of them.
#include <algorithm>
#include <cstdio>
#include <exception>
#include <set>
#include <sstream>

#include <fmt/format.h>

#include "sim/faulty_kernels.hpp"
#include "vendor_tools/bank_patterns.hpp"

namespace wavesmith::test {
namespace {

constexpr std::string_view usage = R"(usage: wavesmith_vendor_tools COMMAND
  findings                       each kernel that cannot hang, with our findings for it and for its twin
  run NAMES faulty|mended DEVICE launches those named, with commas between
  banks                          each access pattern, with our phases and conflicts for one instruction
  run-banks PASSES DEVICE        launches each pattern twice: with PASSES passes, and with twice as many
  ptx NAME                       the code of a pattern or of a faulty kernel
)";

const Target& hopper_target() { return Target::named("sm_90a"); }

std::vector<FaultyKernel> safe_kernels() {
  std::vector<FaultyKernel> kernels = faulty_kernels();
  std::erase_if(kernels, [](const FaultyKernel& kernel) {
    return kernel.may_hang || !kernel.applies_to(hopper_target());
  });
  return kernels;
}

Kernel kernel_of(const FaultyKernel& faulty, bool mended) {
  return faulty.draft(hopper_target(), mended).b.finish();
}

FaultyKernel safe_kernel(std::string_view name) {
  for (const FaultyKernel& kernel : safe_kernels()) {
    if (kernel.name == name) return kernel;
  }
  throw Error(fmt::format("no kernel that is safe on a GPU is named \"{}\".", name));
}

std::string kinds_found(const FaultyKernel& faulty, bool mended) {
  const auto work = [&](const Device& device) { (void)faulty.run(device, kernel_of(faulty, mended)); };
  std::set<std::string_view> kinds;
  for (const Finding& finding : check(hopper_target(), work, faulty_kernel_options(0)).findings)
    kinds.insert(name_of(finding.kind));
  return kinds.empty() ? "clean" : fmt::format("{}", fmt::join(kinds, ", "));
}

void print_findings() {
  for (const FaultyKernel& kernel : safe_kernels())
    fmt::print("{}\t{}\t{}\n", kernel.name, kinds_found(kernel, false), kinds_found(kernel, true));
}

void run_twins(const std::string& names, bool mended, std::string_view device_name) {
  const Device device = Device::open(device_name);
  std::istringstream list(names);
  for (std::string name; std::getline(list, name, ',');) {
    const FaultyKernel faulty = safe_kernel(name);
    fmt::print("{} finished with {}\n", name, faulty.run(device, kernel_of(faulty, mended)));
    std::fflush(stdout);
  }
}

// One pass less none leaves the instruction alone.
void print_banks() {
  for (const BankPattern& pattern : bank_patterns()) {
    std::int64_t phases = 0;
    std::int64_t conflicts = 0;
    for (const int passes : {0, 1}) {
      const auto work = [&](const Device& device) {
        pattern.run(device, device.load(pattern.kernel()), passes);
      };
      const CheckReport report = check(hopper_target(), work);
      if (!report.is_clean()) throw Error(report.findings[0].to_string());
      const int sign = passes == 0 ? -1 : 1;
      for (const LineProfile& line : report.profile) {
        phases += sign * line.shared_phases;
        conflicts += sign * line.bank_conflicts;
      }
    }
    fmt::print("{}\t{}\t{}\n", pattern.name, phases, conflicts);
  }
}

void run_banks(int passes, std::string_view device_name) {
  const Device device = Device::open(device_name);
  for (const BankPattern& pattern : bank_patterns()) {
    const Program program = device.load(pattern.kernel());
    for (const int count : {passes, 2 * passes}) pattern.run(device, program, count);
  }
}

void print_ptx(const std::string& name) {
  const std::vector<BankPattern> patterns = bank_patterns();
  const auto pattern = std::ranges::find(patterns, name, &BankPattern::name);
  const Kernel kernel = pattern != patterns.end() ? pattern->kernel() : kernel_of(safe_kernel(name), false);
  fmt::print("{}", compile(kernel, {.allow_degraded = true}).assembly);
}

int dispatch(const std::vector<std::string>& words) {
  const auto is = [&](std::string_view command, std::size_t operands) {
    return words.size() == operands + 1 && words[0] == command;
  };
  if (is("findings", 0)) {
    print_findings();
  } else if (is("run", 3) && (words[2] == "faulty" || words[2] == "mended")) {
    run_twins(words[1], words[2] == "mended", words[3]);
  } else if (is("banks", 0)) {
    print_banks();
  } else if (is("run-banks", 2)) {
    run_banks(std::stoi(words[1]), words[2]);
  } else if (is("ptx", 1)) {
    print_ptx(words[1]);
  } else {
    fmt::print(stderr, "{}", usage);
    return 2;
  }
  return 0;
}

}  // namespace
}  // namespace wavesmith::test

int main(int count, char** words) {
  try {
    return wavesmith::test::dispatch({words + 1, words + count});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "failed: %s\n", error.what());
    return 1;
  }
}
