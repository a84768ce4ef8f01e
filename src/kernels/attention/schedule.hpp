// The schedule of a paged batch, which one small kernel writes into the workspace before attention runs. The
// lengths lie on the device, so only a kernel can balance them.
#pragma once

#include "wavesmith/builder/builder.hpp"

namespace wavesmith::kernels {

// A record of the schedule is this many i32s.
inline constexpr int record_length = 8;

// The fields of the schedule's header.
enum ScheduleHeader : std::uint8_t { unit_count, has_bad_starts };
// Those of a sequence's record, and then the two more of a unit's. A unit is one split of one tile, for every
// KV head.
enum ScheduleField : std::uint8_t {
  query_start_field,
  queries_field,
  keys_field,
  splits_field,
  first_part_field,  // Where its rows start among the partial results.
  sequence_field,
  first_row_field,
  split_field,
  is_spoiled_field = first_row_field,  // Of a sequence. Whoever meets a bad page sets it.
};

// Only a sequence of this many queries or fewer takes a fixed number of splits. Longer ones have tiles
// enough.
inline constexpr int most_queries_to_split = 8;
// The most splits that the schedule chooses by itself.
inline constexpr int most_chosen_splits = 256;

// The largest decode batch that does without the planner. See own_schedule.hpp.
inline constexpr int most_own_sequences = 32;

// The parameters that point at a schedule.
struct Schedule {
  explicit Schedule(const Builder& b)
      : header(b.param("schedule", pointer_to(i32))),
        sequences(b.param("sequence_records", pointer_to(i32))),
        units(b.param("unit_records", pointer_to(i32))),
        owners(b.param("token_owners", pointer_to(i32))) {}

  Value header;
  Value sequences;
  Value units;   // The longest first.
  Value owners;  // With query starts: each token's sequence, or -1.
};

}  // namespace wavesmith::kernels
