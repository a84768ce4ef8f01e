// NVIDIA's Ada: Ampere with fp8, and smaller compute units. The usual card is the L40S.
#include "target/description.hpp"

namespace wavesmith::detail {

ChipDescription describe_sm_89() {
  using enum Feature;
  ChipDescription description = describe_sm_80();
  Target& target = description.target;
  target.chip = Chip::sm_89;
  target.name = "sm_89";
  target.compute_capability = 89;
  target.shared_bytes = 101376;
  target.max_threads_per_unit = 1536;
  target.max_blocks_per_unit = 24;
  target.compute_units = 142;
  target.matrix_instructions.insert(target.matrix_instructions.end(), {{16, 8, 32, e4m3}, {16, 8, 32, e5m2}});
  target.features.insert(target.features.end(),
                         {fp8_products, narrow_fp8_accumulator, fp8_conversions, fp8_to_f16_pairs});
  // Its accumulator is reported to be as narrow as Hopper's.
  target.fp8_accumulation_error = 0x1p-7;
  target.rates = {.megahertz = 2520,
                  .products_per_cycle = 512,
                  .shared_bytes_per_cycle = 128,
                  .terabytes_per_second = 0.69};
  return description;
}

}  // namespace wavesmith::detail
