#pragma once

#include "wavesmith/tile/tiles.hpp"

namespace WAVESMITH_API wavesmith {

enum class MatrixSide { a, b };

/// Which lane and slot hold each element of an instruction's operand, as M×K for A and N×K for B.
Layout operand_layout(const Target& target, const MatrixInstruction& instruction, MatrixSide side,
                      SourceLocation where = here());

enum class ReadInstruction {
  vector,                    ///< Plain reads along K.
  elements,                  ///< One element at a time: the fallback, where K is not contiguous.
  read_transposed,           ///< gfx950's `ds_read_b64_tr_b16` and `_b8`.
  load_matrices,             ///< Hopper's `ldmatrix`.
  load_matrices_transposed,  ///< `ldmatrix.trans`.
};

/// Reads a matrix instruction's operand fragment from a shared tile whose columns are the K axis. The tile
/// may be stored transposed or not.
class OperandReader {
 public:
  OperandReader(const Target& target, const MatrixInstruction& instruction, MatrixSide side,
                const SharedFormat& format, SourceLocation where = here());

  [[nodiscard]] ReadInstruction instruction() const { return instruction_; }
  /// How many reads make one operand.
  [[nodiscard]] int reads() const { return layout_.slots() / length_; }

  /// The element that a lane points at in one of the reads, for the operand that starts at row 0 and column
  /// `k`.
  [[nodiscard]] Cell<int> address(int lane, int k, int read) const;
  [[nodiscard]] Cell<Value> address(const Value& lane, const Operand& k, int read) const;

  /// The operand whose corner is at row `first_row` + `corner.row`, column `corner.column`. The corner must
  /// be a multiple of the instruction's size.
  [[nodiscard]] Value read(const Builder& b, const SharedTile& tile, const Operand& first_row,
                           Cell<int> corner = {}) const;

 private:
  friend class Mma;
  OperandReader(const Target& target, Layout layout, const SharedFormat& format, SourceLocation where);

  template <typename T>
  Cell<T> pointed_at(const T& lane, int read) const;
  // `first_row` is known to be a multiple of `row_multiple`.
  [[nodiscard]] Value read(const Builder& b, const SharedTile& tile, const Operand& first_row,
                           Cell<int> corner, int row_multiple) const;
  [[nodiscard]] std::optional<int> flipped_bits(const Layout& tile, Cell<int> shift, int row_multiple) const;

  Layout layout_;
  SharedFormat format_;
  ReadInstruction instruction_ = ReadInstruction::elements;
  int length_ = 1;  // The elements that a lane gets from one read.
};

}  // namespace wavesmith
