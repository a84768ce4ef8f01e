// The sizes that follow from a configuration of the weight stream. Its kernel and its cost model share them.
#pragma once

#include "kernels/quantized_linear/weight_stream.hpp"

namespace wavesmith::kernels {

struct StreamSizes {
  StreamSizes(const Target& target, const StreamProblem& problem, const StreamConfig& config);

  [[nodiscard]] int x_elements() const { return x_buffers * tokens * x_stride; }
  [[nodiscard]] int sum_elements() const { return parts * tokens * sum_stride; }
  [[nodiscard]] int shared_bytes() const { return 2 * x_elements() + 4 * (sum_elements() + ring_words); }
  /// Which quarter of a row's chunk this lane loads.
  [[nodiscard]] Value quarter(const Builder& b) const {
    return lane_rows == 1 ? b.lane_id() >> 4 : b.lane_id() & 3;
  }

  int threads;
  int tokens;
  int atom_tokens;  ///< Of one matrix instruction.
  int lane_rows;    ///< The rows of a tile that one lane loads.
  int steps;        ///< Of all K.
  int block_steps;
  int rounds;        ///< In a round, each of a block's waves takes one step.
  int panel_rounds;  ///< x is staged in panels of this many rounds, two at a time if there are several.
  int panels;
  bool copies_x;  ///< Each round is a panel, which cp.async copies as far ahead as the weights.
  int x_buffers;
  int panel_columns;
  int x_stride;
  int x_vectors;  ///< Of a panel, for each thread.
  int parts;      ///< Partial sums of each result.
  int own_pairs;  ///< Those that one block of a cluster finishes.
  int sum_stride;
  int scale_words;  ///< Of one row for one step.
  int slot_words;   ///< A thread's share of one staged step.
  int ring_words;   ///< Of all steps in flight, if they are staged.
};

}  // namespace wavesmith::kernels
