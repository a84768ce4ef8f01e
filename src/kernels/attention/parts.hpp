// What the attention kernels have in common: the two products, the rules for scores, and the running softmax.
#pragma once

#include <limits>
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

// Whether a thread can have more than 256 registers, which leaves room beside the output of the widest heads.
inline bool has_many_registers(const Target& target) { return target.max_registers_per_thread > 256; }

// Where the chip has programmatic dependent launch (PDL), this hides each kernel's launch behind the end of
// the one before. It precedes any access to memory.
void overlap_launches(const Builder& b);

Value is_finite(const Value& number);
// Whether all of a vector of 16-bit floats are.
Value all_finite(const Value& numbers);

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
  [[nodiscard]] bool changes_scores() const;
  // The scale, if it is left for the softmax to apply.
  [[nodiscard]] std::optional<Value> deferred_scale() const;
  // Whether f32 serves for a row whose largest score is this. A row without keys is not told from an
  // overflow.
  [[nodiscard]] Value is_accurate(const Value& largest) const;
  // One scaled score after every rule's `change`. Once a rule has masked it, it stays masked.
  [[nodiscard]] Value changed(const Value& score, const ScorePlace& place) const;

  Builder b;
  std::vector<ScoreRule> rules;
  Value scale;
  bool scale_is_positive;
  Value data;
  int tile_keys;
  Scalar element;  // Of Q.
};

// The rows of a tile: consecutive queries of one head, or consecutive heads of one query. All are i32.
struct TileQueries {
  Value batch, head, query;  // Of the first row.
  Value rows;                // How many exist; at least 1.
  Value position_offset;
  Value keys;
  bool rows_are_heads = false;
};

// A block of scores, ready for the softmax.
struct BlockScores {
  RegisterTile tile;
  Value own_largest;  // Per row, of this thread's part.
  // If set, an f32 that is not finite when one of this thread's scores was not, before the rules saw it. A
  // dot product that overflows halfway may end as minus infinity whatever its true sign, and would pass for
  // masked.
  std::optional<Value> overflow_probe = {};
};

// The online softmax of rows that arrive a block of columns at a time.
class RunningSoftmax {
 public:
  // Per row. `largest` is the largest score, or a little less. A row without keys has a sum of 0.
  struct Totals {
    [[nodiscard]] Value inverse() const;  // Of the sum, or 0.
    [[nodiscard]] Value sum_without_headroom() const;
    [[nodiscard]] Value log_sum_exp() const;

    Value largest, sum;
    int headroom = 0;
  };

  // The weights will be rounded to `weight_type`. The scores are to be multiplied by `scale`, which is
  // positive.
  RunningSoftmax(const Builder& b, const TileRows& rows, Scalar weight_type,
                 const std::optional<Value>& scale = {});

  // Gives a block's weights: e^score, times a factor that is the same throughout a row. When that factor
  // changes, `rescale` runs first, with what each row's sums over earlier weights must be multiplied by.
  [[nodiscard]] RegisterTile add(const BlockScores& scores,
                                 const std::function<void(const Value& factors)>& rescale);
  // The same for the first block of new rows.
  [[nodiscard]] RegisterTile restart(const BlockScores& scores);
  [[nodiscard]] Totals totals() const;

 private:
  [[nodiscard]] Value as_reference(const Value& scores) const;
  // The power of two that is a score's weight.
  [[nodiscard]] Value power(const Value& scores, const Value& reference) const;
  [[nodiscard]] RegisterTile weigh(const BlockScores& scores);

  Builder b_;
  const TileRows& rows_;
  // The reference weighs 2^headroom rather than 1. That is free, and keeps small weights from underflowing.
  int headroom_;
  std::optional<Value> unit_;  // scale · log2(e)
  // Per row, what is subtracted from the scores. With a unit, it is in powers of two, less the headroom.
  Var reference_;
  Var own_sum_;
};

// The rules, for one tile of queries.
class TileScores {
 public:
  struct Range {
    Value begin, end;
    bool has_begin = false;
  };

  TileScores(const Scoring& scoring, TileQueries queries);

  [[nodiscard]] const Scoring& scoring() const { return scoring_; }
  [[nodiscard]] Range range_of(const Value& row) const;
  [[nodiscard]] ScorePlace place_of(const Value& row, const Value& key) const;

  // The keys that any row sees, and the blocks that hold them.
  [[nodiscard]] const Value& first_key() const { return any_.begin; }
  [[nodiscard]] const Value& end_key() const { return any_.end; }
  [[nodiscard]] Value first_block() const;
  [[nodiscard]] Value end_block() const;

  // Scales, changes and masks the products of one block of keys. Only blocks on an edge pay for the mask.
  [[nodiscard]] BlockScores apply(const TileRows& rows, const RegisterTile& products,
                                  const Value& block) const;

  // The skipping of blocks takes the first and last rows' ranges to bound the others. This gives whether they
  // bound this row's, and has the simulator stop where they do not.
  [[nodiscard]] Value expect_rising_range(const Value& row) const;

 private:
  [[nodiscard]] QueryPlace place_of(const Value& row) const;
  [[nodiscard]] RegisterTile masked(const TileRows& rows, const RegisterTile& scores,
                                    const Value& first_key) const;

  const Scoring& scoring_;
  TileQueries queries_;
  Range any_;
  Range every_;
};

}  // namespace wavesmith::kernels
