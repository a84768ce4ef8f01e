#include "wavesmith/target/banks.hpp"

#include <algorithm>

#include "target/description.hpp"

namespace wavesmith {

const BankPhases& bank_phases(const Target& target, SharedAccess access, int bytes) {
  const detail::ChipDescription& chip = detail::description_of(target);
  const int words = std::clamp(bytes / 4, 1, 4);
  if (access == SharedAccess::write) return chip.shared_writes.at(words - 1);
  if (access == SharedAccess::read_transposed && words == 2 && chip.transposed_reads)
    return *chip.transposed_reads;
  return chip.shared_reads.at(words - 1);
}

}  // namespace wavesmith
