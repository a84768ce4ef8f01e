// A small decode batch needs no planner, whose launch would take a third of its time. Each wave works out the
// whole schedule by itself, with a lane for each sequence.
#pragma once

#include "kernels/attention/inputs.hpp"

namespace wavesmith::kernels {

// The splits are about equally long, and as short as `Inputs::own_units` allows. Attention writes partial
// results even for a single split, so the merge sees every bad page, as a sum of NaN.
class OwnSchedule {
 public:
  // For a whole wave. It reads the KV lengths.
  explicit OwnSchedule(const Inputs& in);

  // The records that the planner would have written. A unit that is not needed has no queries.
  [[nodiscard]] Value unit_record(const Value& unit) const;
  [[nodiscard]] Value sequence_record(const Value& sequence) const;

 private:
  const Inputs& in_;
  // Of this lane's sequence. One whose length does not fit its pages has no splits.
  Value keys_, splits_, first_unit_;
};

// Whether attention works out its item before it waits for the previous kernel.
bool looks_up_early(const Inputs& in);
// Then this comes first. After the planner it waits as usual.
void start_early_look_up(const Inputs& in);
// And this follows the look-up. It fetches the item's first keys and values into L2, and waits.
void end_early_look_up(const Inputs& in, const TileScores& scores, const Blocks& blocks,
                       const Value& is_empty);

}  // namespace wavesmith::kernels
