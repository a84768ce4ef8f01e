// docs/hardware.md gives the source of each row.
#include "wavesmith/target/banks.hpp"

#include <algorithm>
#include <array>

#include "support/bits.hpp"

namespace wavesmith {
namespace {

BankPhases in_turn(int wave_size, int lanes, int banks, bool assumed) {
  BankPhases result{.banks = banks, .assumed = assumed};
  for (int first = 0; first < wave_size; first += lanes) result.phases.push_back(low_bits(lanes) << first);
  return result;
}

// The upper half of an AMD wave repeats the groups of the lower.
BankPhases in_both_halves(std::initializer_list<std::uint64_t> lower, int banks, bool assumed) {
  BankPhases result{.banks = banks, .phases = lower, .assumed = assumed};
  for (const std::uint64_t lanes : lower) result.phases.push_back(lanes << 32);
  return result;
}

BankPhases phases_of(Chip chip, SharedAccess access, int words) {
  if (chip == Chip::sm_90a) return in_turn(32, words == 3 ? 8 : 32 / words, 32, false);
  const bool gfx950 = chip == Chip::gfx950;
  if (words == 1) return in_turn(64, 32, 32, true);
  if (access == SharedAccess::write) return in_turn(64, words == 2 ? 16 : 8, 32, !gfx950 || words > 2);
  if (words == 2)
    return gfx950 ? in_turn(64, 32, 64, access == SharedAccess::read_transposed) : in_turn(64, 16, 32, true);
  if (gfx950 && words == 4) return in_both_halves({0x0FF0F00F, 0xF00F0FF0}, 64, false);
  return in_both_halves({0x00F0000F, 0x000F00F0, 0xF0000F00, 0x0F00F000}, 32, !gfx950);
}

}  // namespace

const BankPhases& bank_phases(const Target& target, SharedAccess access, int bytes) {
  static const auto table = [] {
    std::array<std::array<std::array<BankPhases, 4>, 3>, 3> all;
    for (int chip = 0; chip < 3; ++chip) {
      for (int kind = 0; kind < 3; ++kind) {
        for (int words = 1; words <= 4; ++words)
          all[chip][kind][words - 1] =
              phases_of(static_cast<Chip>(chip), static_cast<SharedAccess>(kind), words);
      }
    }
    return all;
  }();
  return table.at(static_cast<int>(target.chip))
      .at(static_cast<int>(access))
      .at(std::clamp(bytes / 4, 1, 4) - 1);
}

}  // namespace wavesmith
