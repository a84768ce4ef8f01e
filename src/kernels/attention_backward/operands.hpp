// How the portable kernels bring their operands to the matrix instructions.
#pragma once

#include <variant>

#include "kernels/attention_backward/inputs.hpp"
#include "kernels/attention_backward/portable.hpp"
#include "wavesmith/tile/loader.hpp"
#include "wavesmith/tile/mma.hpp"

namespace wavesmith::kernels {

// A product on single waves' instructions of 16 rows, so that one's sums are laid out as another's operand.
Mma wave_product(const Builder& b, Scalar element, MmaShape shape, MmaOptions options);

// Adds A·Wᵀ, with the reads in the order in which they are needed.
void accumulate_in_slices(const Mma& product, Accumulator& sums, const SharedTile& a, const SharedTile& w);
// Rounds f32 to the nearest of `element`. Ties may go away from zero.
RegisterTile as_operand(const Builder& b, const RegisterTile& tile, Scalar element);

// The block's own rows of a matrix, which are the A of a product at every step. A barrier must precede that.
class HeldRows {
 public:
  HeldRows(const Builder& b, std::string_view name, const Mma& product, const MatrixView& view,
           const Value& tile, bool in_registers);

  // The sums start from `first`, if it is given.
  [[nodiscard]] RegisterTile times(const SharedTile& streamed, const Value& first = {}) const;
  // Null if they are in registers.
  [[nodiscard]] const SharedTile* shared() const { return std::get_if<SharedTile>(&rows_); }

 private:
  const Mma& product_;
  std::variant<RegisterTile, SharedTile> rows_;
};

// Two stages of one matrix's tiles. A step loads the next one's tile, from a view that may be another head's.
class StreamedTiles {
 public:
  StreamedTiles(const Builder& b, std::string_view name, const MatrixView& like, Shape shape);

  [[nodiscard]] SharedTile at(const Value& stage) const { return tiles_.stage(stage); }
  // Gives what is left for `commit` to do, if the tile goes through registers.
  [[nodiscard]] std::vector<Value> start(const MatrixView& view, const Value& tile, const Value& stage) const;
  void commit(const std::vector<Value>& fetched, const Value& stage) const;

 private:
  Builder b_;
  TileLoader loader_;
  SharedTile tiles_;
};

// Rounds dS to an operand, times its unit where it has one. What is summed from it then has that unit too.
class GradientUnit {
 public:
  GradientUnit(const BackwardInputs& in, const Sequence& sequence, const Value& kv_head);

  [[nodiscard]] RegisterTile rounded(const RegisterTile& gradients) const;
  [[nodiscard]] RegisterTile removed_from(const RegisterTile& sums) const;

 private:
  Builder b_;
  Scalar element_;
  Value unit_;
};

// A barrier after which every wave's copies have landed.
void await_tiles(const Builder& b);
// Keeps the compiler from moving loads across this point, towards their use.
void pin_order(const Builder& b);

}  // namespace wavesmith::kernels
