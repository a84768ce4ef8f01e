// Counts bank conflicts, and global bytes used against bytes moved.
#include <algorithm>
#include <bit>

#include "sim/checker/wave_checker.hpp"

namespace wavesmith::sim {
namespace {

using LaneAddresses = WaveChecker::LaneAddresses;

// The aligned units that some of the lanes touch, each once.
std::vector<std::uint64_t> units_touched(const LaneAddresses& access, std::uint64_t lanes, int unit_bytes) {
  std::vector<std::uint64_t> units;
  units.reserve(256);
  for (lanes &= access.lanes; lanes != 0; lanes &= lanes - 1) {
    const std::uint64_t address = access.addresses[std::countr_zero(lanes)];
    for (std::uint64_t unit = address / unit_bytes; unit * unit_bytes < address + access.bytes; ++unit)
      units.push_back(unit);
  }
  std::ranges::sort(units);
  units.erase(std::ranges::unique(units).begin(), units.end());
  return units;
}

// Hopper serves two phases of a wide load at once if the lanes come in pairs that read the same address.
bool reads_in_pairs(const LaneAddresses& access) {
  return std::ranges::any_of(std::array{1, 2}, [&](int distance) {
    for (int lane = 0; lane < 32; ++lane) {
      const bool both_active = (access.lanes >> lane & access.lanes >> (lane ^ distance) & 1) != 0;
      if (both_active && access.addresses[lane] != access.addresses[lane ^ distance]) return false;
    }
    return true;
  });
}

}  // namespace

void WaveChecker::count_shared(SharedAccess access, const LaneAddresses& lanes) {
  if (lanes.lanes == 0) return;
  const Target& target = checker_.launch().target;
  const bool merged =
      !target.is_amd() && access == SharedAccess::read && lanes.bytes > 4 && reads_in_pairs(lanes);
  const BankPhases& chip = bank_phases(target, access, merged ? lanes.bytes / 2 : lanes.bytes);
  LineProfile& line = checker_.profile(current_.site);
  ++line.shared_instructions;
  line.phases_assumed = line.phases_assumed || chip.assumed;
  for (const std::uint64_t phase : chip.phases) {
    if ((phase & lanes.lanes) == 0) continue;
    std::array<int, 64> words_in_bank{};
    for (const std::uint64_t word : units_touched(lanes, phase, 4)) ++words_in_bank[word % chip.banks];
    ++line.shared_phases;
    line.bank_conflicts += std::ranges::max(words_in_bank) - 1;
  }
}

void WaveChecker::count_global(const LaneAddresses& lanes) {
  if (lanes.lanes == 0) return;
  const int sector = checker_.launch().target.sector_bytes;
  const int grain = std::min(lanes.bytes & -lanes.bytes, 4);
  LineProfile& line = checker_.profile(current_.site);
  line.global_bytes_used += std::ssize(units_touched(lanes, ~0ULL, grain)) * grain;
  line.global_bytes_moved += std::ssize(units_touched(lanes, ~0ULL, sector)) * sector;
}

void WaveChecker::count_global_range(std::uint64_t address, int bytes) {
  const int sector = checker_.launch().target.sector_bytes;
  LineProfile& line = checker_.profile(current_.site);
  line.global_bytes_used += bytes;
  line.global_bytes_moved += ceil_div(static_cast<std::int64_t>(address % sector) + bytes, sector) * sector;
}

}  // namespace wavesmith::sim
