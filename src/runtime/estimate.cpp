#include "wavesmith/runtime/estimate.hpp"

#include "runtime/backend.hpp"
#include "sim/timing/chip.hpp"
#include "sim/timing/estimator.hpp"
#include "support/fail.hpp"

namespace wavesmith {
namespace {

std::string loop_text(const SteadyLoop& loop) {
  std::vector<std::string> counts;
  for (const auto& [kind, count] : loop.instructions) {
    if (count > 0) counts.push_back(fmt::format("{:.4g} {}", count, kind));
  }
  return fmt::format(
      "  steady loop   at {:#x}: {} passes of {:.0f} cycles, with the matrix unit {:.1f}% busy\n"
      "  in one pass   a wave has {:.0f} MFMA cycles, and {}\n",
      loop.address, loop.passes, loop.cycles, 100 * loop.matrix_share, loop.matrix_cycles, joined(counts));
}

std::string stalls_text(std::string_view heading, const std::vector<Stall>& stalls) {
  constexpr std::size_t most_lines = 12;
  if (stalls.empty()) return "";
  std::string text = fmt::format("  {:<19} matrix idle  wave time\n", heading);
  for (const Stall& stall : std::span(stalls).first(std::min(stalls.size(), most_lines))) {
    text += fmt::format("    {:<17} {:>10.1f}% {:>9.1f}%", stall.cause, 100 * stall.idle_share,
                        100 * stall.wave_share);
    if (stall.where.line != 0) text += "  " + stall.where.to_string();
    if (!stall.instruction.empty()) text += "  " + stall.instruction;
    text += '\n';
  }
  return text;
}

std::string launch_text(const LaunchEstimate& launch) {
  std::string text = fmt::format(
      "{}: an estimated {:.1f} us, with the matrix units {:.1f}% busy\n"
      "  blocks        {}, {} at once on each CU\n"
      "  chip          a clock of {:.0f} MHz, and {:.0f} cycles for a load that misses L1\n",
      launch.kernel, launch.chip.seconds * 1e6, 100 * launch.matrix_share, launch.blocks,
      launch.demand.resident, launch.chip.megahertz, launch.chip.load_latency);
  if (launch.loop) text += loop_text(*launch.loop);
  text += stalls_text("by cause", launch.causes) + stalls_text("by place", launch.stalls);
  for (const std::string& warning : launch.warnings) text += fmt::format("  note: {}\n", warning);
  return text;
}

}  // namespace

double Estimate::seconds() const {
  double sum = 0;
  for (const LaunchEstimate& launch : launches) sum += launch.chip.seconds;
  return sum;
}

std::string Estimate::to_string() const {
  if (launches.empty())
    return "The timing model estimates nothing, because no launch was made on its device.\n";
  return fmt::format("The timing model estimates {:.1f} us. Nothing here was measured.\n{}", seconds() * 1e6,
                     joined(launches, launch_text, ""));
}

Estimate estimate(const Device& device, const std::function<void()>& work, const EstimateOptions& options) {
  if (!device.name().starts_with("emu:")) {
    fail("the timing model runs on an emulator, not on {}.\n  Use emu:gfx90a, emu:gfx942 or emu:gfx950.",
         device.name());
  }
  // NOLINTNEXTLINE(misc-const-correctness): the device adds launches to it.
  sim::timing::Estimator estimator(detail::RuntimeAccess::backend(device)->context(), device.target(),
                                   options);
  work();
  return estimator.result();
}

std::vector<TimingTerm> timing_terms(const Target& target, const TermScales& scales) {
  return sim::timing::Terms::of(target, scales).list();
}

ChipEstimate estimate_chip(const Target& target, const LaunchDemand& demand, const TermScales& scales) {
  return sim::timing::estimate_chip(target, sim::timing::Terms::of(target, scales), demand);
}

}  // namespace wavesmith
