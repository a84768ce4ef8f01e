#include "tile/arch/lds_swizzle.hpp"

#include "wavesmith/target/banks.hpp"

namespace wavesmith::detail {

// A phase of a transposed read covers a few units of rows that lie 4, 8 or 16 apart, so those bits of the row
// must move the unit.
std::vector<int> flips_for_lds(const Target& target, const SharedFormat& format, int stored_rows) {
  const int size = byte_size(format.element);
  const bool wide = format.swizzle_bytes == 128;
  std::vector<int> flips;
  if (!target.has(Feature::mfma) || format.swizzle_bytes < 64 || size > 2) return flips;
  const bool reads_transposed = target.has(Feature::transposed_lds_reads);
  if (format.transposed && size == 2) flips = {0, wide ? 4 : 0, reads_transposed ? 2 : 0, 2};
  if (format.transposed && size == 1) flips = {0, wide ? 4 : 0, 2, 0, 1};
  const bool has_64_banks = bank_phases(target, SharedAccess::read, 16).banks == 64;
  // Two rows of 128 bytes span 64 banks. A phase of the instruction that is 32 wide has rows 24 apart,
  // which TMA's permutation would put in the same ones. These flips suit transposed reads of the tile too.
  if (!format.transposed && size == 2 && wide && has_64_banks) flips = {0, 4, 2, 3};
  // Rows of 64 bytes of fp8 go to the instruction that is 32 wide.
  if (!format.transposed && size == 1 && !wide && has_64_banks) flips = {0, 0, 0, 1, 2};
  return stored_rows % (1 << flips.size()) == 0 ? flips : std::vector<int>();
}

}  // namespace wavesmith::detail
