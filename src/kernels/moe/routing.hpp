// The expert ids as kernels read them, and the list of tiles that the sort makes from them.
#pragma once

#include "kernels/moe/definition.hpp"

namespace wavesmith::kernels::moe {

/// Declares the parameter `expert_ids`.
class ExpertIds {
 public:
  static constexpr int skipped = -1;
  static constexpr int out_of_range = -2;

  ExpertIds(const Builder& b, const Experts& experts);

  /// Lets the ids be read before the wait for the previous kernel.
  void declare_constant();
  [[nodiscard]] Value slots() const { return cast(ids_.extents[0], i32) * top_k_; }
  /// The id just as it is stored.
  [[nodiscard]] Value given(const Value& token, const Operand& choice) const;
  /// An id as an i32 expert, or as one of the two constants.
  [[nodiscard]] Value classified(const Value& id) const;
  /// The same for an i32 slot. One beyond the last counts as skipped.
  [[nodiscard]] Value expert_of(const Value& slot) const;

 private:
  Builder b_;
  TensorParam ids_;
  int experts_;
  int top_k_;
  bool is_read_early_ = false;
};

/// Some rows of one expert, and a tile of its channels. All are i32.
struct ExpertTile {
  Value expert;
  Value first_row;
  Value rows;
  Value column;  ///< Counts tiles.
};

/// Declares the parameter `tiles`, which holds their count and then an entry for each. An expert's rows are
/// divided evenly among the fewest tiles that hold them.
class TileList {
 public:
  static constexpr int entry_words = 4;

  TileList(const Builder& b, const MoeConfig& config);

  // For the sort.
  [[nodiscard]] Value tiles_for(const Value& rows) const;
  void write_count(const Value& tiles) const { b_.store(words_, tiles); }
  void write_expert(const Value& first_tile, const Value& expert, const Value& first_row,
                    const Value& rows) const;

  /// Lets the list be read before the wait for the previous kernel.
  void declare_constant();
  /// An item is a tile of rows together with one of `columns` tiles of channels.
  [[nodiscard]] Value items(int columns) const;
  /// Neighbouring items share their weights, or else their rows, so that both stay in L2.
  [[nodiscard]] ExpertTile item(const Value& index, int columns) const;

 private:
  [[nodiscard]] Value entry(const Value& tile) const { return words_ + (tile + 1) * entry_words; }
  [[nodiscard]] Value load(const Value& pointer, int length) const;

  Builder b_;
  MoeConfig config_;
  Value words_;
  bool is_read_early_ = false;
};

}  // namespace wavesmith::kernels::moe
