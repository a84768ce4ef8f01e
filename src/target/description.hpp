// Each file of chips/ describes one chip. docs/hardware.md gives the source of each fact.
#pragma once

#include <array>
#include <optional>

#include "support/bits.hpp"
#include "wavesmith/target/banks.hpp"

namespace wavesmith::detail {

// A chip's public `Target`, and the facts that only the library needs.
struct ChipDescription {
  Target target;
  // How shared memory serves lanes that each access 1, 2, 3 and 4 words.
  std::array<BankPhases, 4> shared_reads;
  std::array<BankPhases, 4> shared_writes;
  // For a transposed read of two words. Unset where that is served as any other read.
  std::optional<BankPhases> transposed_reads;
  int shared_granule_bytes = 0;  // A block's shared memory is rounded up to a multiple of this.
  // The wait states that follow an MFMA, beyond those of CDNA3. See hazards.hpp.
  int extra_mfma_wait_states = 0;
  int shortest_mfma_passes = 4;  // Of four cycles, for a 16×16 MFMA of 16-bit elements.
  // Whether memory instructions name their scope with sc0 and sc1. CDNA2's have glc instead.
  bool has_scope_bits = true;
  bool runs_on_later_gpus = false;  // Through its PTX.
  // Set where the hardware counts a grid's x axis in threads, not in blocks.
  std::optional<std::int64_t> max_grid_threads;
};

ChipDescription describe_gfx942();
ChipDescription describe_gfx950();
ChipDescription describe_sm_90a();
ChipDescription describe_gfx90a();
ChipDescription describe_sm_80();
ChipDescription describe_sm_89();

// In the order of `Chip`.
inline constexpr std::array chip_describers = {describe_gfx942, describe_gfx950, describe_sm_90a,
                                               describe_gfx90a, describe_sm_80,  describe_sm_89};

const ChipDescription& description_of(const Target& target);

// Groups of `lanes` neighbours are served one after another.
inline BankPhases phases_in_turn(int wave_size, int lanes, int banks) {
  BankPhases result{.banks = banks};
  for (int first = 0; first < wave_size; first += lanes) result.phases.push_back(low_bits(lanes) << first);
  return result;
}

// The upper half of a wave of 64 repeats the groups of the lower.
inline BankPhases phases_in_both_halves(std::initializer_list<std::uint64_t> lower, int banks) {
  BankPhases result{.banks = banks, .phases = lower};
  for (const std::uint64_t lanes : lower) result.phases.push_back(lanes << 32);
  return result;
}

// Marks phases of which we know no measurement.
inline BankPhases assumed(BankPhases phases) {
  phases.assumed = true;
  return phases;
}

}  // namespace wavesmith::detail
