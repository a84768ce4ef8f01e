// What the attention kernels have in common: the two products, the rules for scores, and the running softmax.
#pragma once

#include <variant>

#include "wavesmith/kernels/attention.hpp"
#include "wavesmith/tile/mma.hpp"
#include "wavesmith/tile/pipeline.hpp"
#include "wavesmith/tile/register_math.hpp"

namespace wavesmith::kernels {

// So that a position plus a window stays within i32.
inline constexpr int max_attention_length = (1 << 30) - 1024;
inline constexpr float log2_e = 1.44269504F;

// Tiles are this wide, and masks cut them down to the head size.
constexpr int padded_head_size(int head_size) { return static_cast<int>(ceil_div(head_size, 64)) * 64; }

// On Hopper, hides each kernel's launch behind the end of the one before. It precedes any access to memory.
void overlap_launches(const Builder& b);

// scores = Q·Kᵀ and output += weights·V, with whole rows in each wave.
struct Products {
  // Without `wave_rows`, it is wgmma. `shape` is that of the first product.
  Products(const Builder& b, Scalar keys, Scalar values, MmaShape shape, Team team,
           std::optional<int> wave_rows);

  [[nodiscard]] RegisterTile scores(const Value& values) const { return {qk.layout(), team, values}; }
  [[nodiscard]] RegisterTile output(const Value& values) const { return {pv.layout(), team, values}; }
  [[nodiscard]] RegisterTile scaled_output(const Value& values, const Value& per_row) const {
    return output(values * output_rows.spread(per_row));
  }

  Team team;
  Mma qk, pv;
  TileRows score_rows, output_rows;
};

// A tile of queries, for a block whose waves all load and multiply. They stay in registers, unless the output
// leaves too few of those. Make it outside any loop or branch.
class HeldQueries {
 public:
  HeldQueries(const Builder& b, const Products& products, const MatrixView& view);

  [[nodiscard]] RegisterTile times(const SharedTile& keys) const;

 private:
  const Mma& qk_;
  std::variant<RegisterTile, SharedTile> tile_;
};

// What a kernel does to every score before the softmax.
struct Scoring {
  // What the softmax multiplies the result of `TileScores::apply` by, to get powers of two.
  [[nodiscard]] Value unit() const;
  [[nodiscard]] bool scales_first() const;

  Builder b;
  std::vector<ScoreRule> rules;
  Value scale;
  bool scale_is_positive;
  Value data;
  int tile_keys;
};

// The rows of a tile: consecutive queries of one head, or consecutive heads of one query. All are i32.
struct TileQueries {
  Value batch, head, query;  // Of the first row.
  Value rows;                // How many exist; at least 1.
  Value position_offset;
  Value keys;
  bool rows_are_heads = false;
};

// The rules, for one tile of queries.
class TileScores {
 public:
  TileScores(const Scoring& scoring, TileQueries queries);

  // The keys that any row sees, and the blocks that hold them.
  [[nodiscard]] const Value& first_key() const { return any_.begin; }
  [[nodiscard]] const Value& end_key() const { return any_.end; }
  [[nodiscard]] Value first_block() const;
  [[nodiscard]] Value end_block() const;

  // Scales, changes and masks the products of one block of keys. Only blocks on an edge pay for the mask.
  [[nodiscard]] RegisterTile apply(const TileRows& rows, const RegisterTile& products,
                                   const Value& block) const;
  // For the simulator: the skipping of blocks takes the first and last rows' ranges to bound the others.
  void expect_rising_ranges(const TileRows& rows) const;

 private:
  struct Range {
    Value begin, end;
    bool has_begin = false;
  };

  [[nodiscard]] QueryPlace place_of(const Value& row) const;
  [[nodiscard]] Range range_of(const Value& row) const;

  const Scoring& scoring_;
  TileQueries queries_;
  Range any_;
  Range every_;
};

// The softmax of rows that arrive a block of columns at a time.
class RunningSoftmax {
 public:
  struct Block {
    RegisterTile weights;
    Value correction;  // Per row: what everything summed from earlier weights must now be multiplied by.
  };
  struct Totals {
    // Per row. A row without keys has 0, and minus infinity.
    [[nodiscard]] Value inverse() const;
    [[nodiscard]] Value log_sum_exp() const;

    Value largest, sum;
  };

  RunningSoftmax(const Builder& b, const TileRows& rows);

  void restart();
  // The weights are 2^(scores · unit), less the same power throughout a row. `unit` is positive.
  [[nodiscard]] Block add(const RegisterTile& scores, const Operand& unit);
  [[nodiscard]] Totals totals() const;

 private:
  const TileRows& rows_;
  Var largest_;
  Var own_sum_;
};

}  // namespace wavesmith::kernels
