#include "sim/timing/sampling.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "target/description.hpp"

namespace wavesmith::sim::timing {
namespace {

constexpr U64 l2_bytes_per_chiplet = 4 << 20;

struct Work {
  I64 block;
  double steps;
};

// A few blocks, and more if those differ. Steps of the golden ratio fall evenly on every axis of the grid.
std::vector<Work> sample_work(Tracer& tracer, const Work& first, bool& is_uneven) {
  constexpr std::size_t few = 3;
  constexpr std::size_t many = 21;
  const I64 blocks = block_count(tracer.dispatch.launch);
  std::vector<Work> samples = {first};
  for (std::size_t i = 1; i < std::min<std::size_t>(is_uneven ? many : few, blocks); ++i) {
    const double place = std::fmod(static_cast<double>(i) * 0.6180339887, 1.0);
    const auto block = static_cast<I64>(std::cmp_less_equal(blocks, many) && is_uneven
                                            ? static_cast<double>(i)
                                            : place * static_cast<double>(blocks));
    const auto steps = static_cast<double>(tracer.trace(block, Tracer::Extent::count_only).steps);
    samples.push_back({block, steps});
    is_uneven = is_uneven || std::abs(steps - first.steps) > 0.05 * first.steps;
  }
  return samples;
}

// For each allocation, the fraction of a block's lines that no other block brings into its chiplet's L2.
// Blocks go to the chiplets in turn, and those of one round are taken to keep in step.
std::map<U64, double> unshared_fractions(Tracer& tracer, const BlockTrace& typical) {
  constexpr I64 most_traced = 128;
  constexpr I64 lines_per_block = 512;
  I64 all_lines = 1;
  for (const auto& [allocation, loads] : typical.loads) all_lines += loads.new_lines;
  for (const auto& [allocation, loads] : typical.loads) {
    const I64 lines = std::min(loads.new_lines, lines_per_block * loads.new_lines / all_lines);
    if (100 * loads.new_lines > all_lines) tracer.wanted_lines[allocation] = lines;
  }
  const Launch& launch = tracer.dispatch.launch;
  const I64 blocks = block_count(launch);
  const I64 round = I64{tracer.resident} * launch.target.compute_units;
  const I64 first = blocks / round / 2 * round;
  const I64 end = std::min({blocks, first + round, first + most_traced * launch.target.chiplets});
  std::map<U64, Loads> together;
  for (I64 block = first; block < end; block += launch.target.chiplets) {
    for (auto& [allocation, loads] : tracer.trace(block, Tracer::Extent::first_loads).loads) {
      together[allocation].new_lines += std::ssize(loads.lines);
      together[allocation].lines.merge(loads.lines);
    }
  }
  std::map<U64, double> fractions;
  for (const auto& [allocation, loads] : together) {
    if (loads.new_lines == 0) continue;
    fractions[allocation] = static_cast<double>(loads.lines.size()) / static_cast<double>(loads.new_lines);
  }
  return fractions;
}

void add_traffic(Tracer& tracer, const BlockTrace& trace, LaunchDemand& demand) {
  const std::map<U64, double> unshared = unshared_fractions(tracer, trace);
  for (const auto& [allocation, loads] : trace.loads) {
    const auto found = unshared.find(allocation);
    const double own_part = static_cast<double>(loads.allocation_bytes) / demand.blocks;
    double fabric_bytes =
        static_cast<double>(loads.new_lines * line_bytes) * (found != unshared.end() ? found->second : 1);
    // A small buffer stays in each L2 from one round to the next.
    if (loads.allocation_bytes <= l2_bytes_per_chiplet / 2)
      fabric_bytes = std::min(fabric_bytes, own_part * tracer.dispatch.launch.target.chiplets);
    demand.l2_bytes += static_cast<double>(loads.l1_misses * line_bytes);
    demand.fabric_bytes += fabric_bytes;
    demand.memory_bytes += std::min(fabric_bytes, own_part);
  }
  demand.stored_bytes = static_cast<double>(trace.stored_bytes);
}

void add_activity(const std::vector<Cost>& costs, const BlockTrace& trace, LaunchDemand& demand) {
  for (const std::vector<Step>& steps : trace.waves) {
    for (const Step& step : steps) {
      const Cost& cost = costs[step.cost];
      demand.matrix_cycles += cost.matrix_cycles;
      if (cost.kind != Kind::matrix) demand.vector_cycles += cost.vector_cycles;
      demand.lds_cycles += cost.instruction->unit == emu::Unit::lds ? step.cycles : cost.copy_cycles;
    }
  }
}

// A block that draws one ticket from a counter may be counting arrivals, and the last to arrive has more to
// do, such as the reduction of split-K. This gives how many arrive before that one, or 0.
int arrivals_before_last(Tracer& tracer, I64 block, const BlockTrace& first) {
  constexpr int most_arrivals = 32;
  int found = 0;
  for (int earlier = 1; earlier < most_arrivals && found == 0 && first.most_tickets == 1; ++earlier) {
    tracer.earlier_arrivals = earlier;
    if (tracer.trace(block, Tracer::Extent::count_only).steps > first.steps) found = earlier;
  }
  tracer.earlier_arrivals = 0;
  return found;
}

}  // namespace

I64 block_count(const Launch& launch) { return I64{launch.grid[0]} * launch.grid[1] * launch.grid[2]; }

int resident_blocks(const emu::Dispatch& dispatch) {
  constexpr int most_waves_per_simd = 8;
  const Launch& launch = dispatch.launch;
  const Target& target = launch.target;
  const int registers = emu::vector_register_count(dispatch.emulator.object().descriptor);
  const int waves = simds * std::min(most_waves_per_simd, target.max_registers_per_thread / registers);
  const I64 shared_bytes =
      round_up(std::max(launch.shared_bytes, 1), detail::description_of(target).shared_granule_bytes);
  const I64 blocks = std::min<I64>({waves / launch.waves_per_block(), target.shared_bytes / shared_bytes,
                                    ceil_div(block_count(launch), target.compute_units)});
  return static_cast<int>(std::max<I64>(blocks, 1));
}

Sample::Sample(Tracer& tracer) : trace(tracer.trace(0, Tracer::Extent::whole)) {
  const Launch& launch = tracer.dispatch.launch;
  std::vector<Work> samples = sample_work(tracer, {0, static_cast<double>(trace.steps)}, is_uneven);
  double mean = 0;
  for (const Work& work : samples) mean += work.steps / static_cast<double>(samples.size());
  const auto blocks = static_cast<double>(block_count(launch));
  demand.resident = tracer.resident;
  demand.blocks = blocks;
  demand.rounds = std::ceil(blocks / launch.target.compute_units);
  I64 traced_block = 0;
  if (is_uneven) {
    const double last = std::ranges::max(samples, {}, &Work::block).steps;
    std::ranges::sort(samples, {}, &Work::steps);
    const Work typical =
        *std::ranges::lower_bound(samples, std::min(mean, samples.back().steps), {}, &Work::steps);
    traced_block = typical.block;
    std::set<U64> stored_by_first = std::move(trace.stored_to);  // It often writes a count for all.
    trace = tracer.trace(traced_block, Tracer::Extent::whole);
    trace.stored_to.merge(stored_by_first);
    demand.blocks = blocks * mean / typical.steps;
    // A CU that is free takes the next block, so the CUs end within one of the last blocks of each other.
    const double balanced = (demand.blocks / launch.target.compute_units) + last / typical.steps / 2;
    const double longest = samples.back().steps / typical.steps;
    demand.rounds = std::clamp(balanced, longest, longest * demand.rounds);
  }
  add_activity(tracer.costs, trace, demand);
  add_traffic(tracer, trace, demand);
  const Replay copies = replay(tracer);
  for (const int latency : {300, 700, 1200, 2400})
    demand.cycles_by_latency[latency] = static_cast<double>(run(copies, latency)) / copies.blocks;
  tracer.earlier_arrivals = arrivals_before_last(tracer, traced_block, trace);
  if (tracer.earlier_arrivals == 0) return;
  // The launch ends with such a block, so the last round counts in full.
  const double share = std::clamp(demand.resident / demand.rounds, 1.0 / (tracer.earlier_arrivals + 1), 1.0);
  trace = tracer.trace(traced_block, Tracer::Extent::whole);
  for (auto& [latency, cycles] : demand.cycles_by_latency)
    cycles += share * (static_cast<double>(run(replay(tracer), latency)) / copies.blocks - cycles);
}

// Where blocks share a CU, a second set shows how one's start overlaps another's loop.
Replay Sample::replay(const Tracer& tracer) const {
  const double most = tracer.resident == 1 ? 1 : 2 * tracer.resident;
  const int blocks = static_cast<int>(std::clamp<double>(std::round(demand.rounds), tracer.resident, most));
  return {trace, tracer.costs, tracer.terms, blocks, tracer.resident};
}

}  // namespace wavesmith::sim::timing
