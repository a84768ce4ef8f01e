#pragma once

#include <optional>
#include <string_view>

#include "wavesmith/builder/builder.hpp"
#include "wavesmith/tile/layout.hpp"

namespace WAVESMITH_API wavesmith {

/// The threads that do a job together. The default is the whole block. All of them make the calls, and no
/// others: put those of a smaller team in a branch.
struct Team {
  int first_thread = 0;
  int threads = 0;  ///< 0 is all the rest.
  int barrier = 1;  ///< The named barrier on which a part of a block meets, which only Hopper allows.
  /// This many such teams lie side by side and run the same code, each alone and with a barrier of its own.
  int copies = 1;

  [[nodiscard]] int size(const Builder& b, SourceLocation where = here()) const;
  /// Counted from the team's first.
  [[nodiscard]] Value thread(const Builder& b, SourceLocation where = here()) const;
  /// `Builder::barrier` for the team alone.
  void sync(const Builder& b, SourceLocation where = here()) const;
};

/// How a tile lies in shared memory.
struct SharedFormat {
  Scalar element = f32;
  Shape shape;
  /// Whether each column is contiguous, rather than each row.
  bool transposed = false;
  /// 32, 64 or 128 cuts the tile into slabs that wide, and permutes the 16-byte units of each row so that
  /// columns spread over the banks, as TMA and wgmma do. 0 is plain. Unset, it is the widest that the shape
  /// allows.
  std::optional<int> swizzle_bytes = {};
  /// A gap of 4 bytes after every 12, as gfx950's 12-byte copies leave.
  bool padded = false;
  /// Another permutation than TMA's: for each bit of the stored row's index, lowest first, what it XORs into
  /// the index of the 16-byte unit. Loaders set it on AMD, whose reads group lanes in other ways.
  std::vector<int> row_bit_flips = {};

  [[nodiscard]] Layout layout(SourceLocation where = here()) const;
  /// Of one tile, up to where the next may start.
  [[nodiscard]] int bytes(SourceLocation where = here()) const;
};

class SharedTile {
 public:
  /// Allocates `count` tiles, one after another, and is the first.
  SharedTile(const Builder& b, std::string_view name, const SharedFormat& format, int count = 1,
             SourceLocation where = here());

  /// With the swizzle made explicit.
  [[nodiscard]] const SharedFormat& format() const { return format_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] Value base() const;

  // `stage` and `at` refuse a constant that is out of range. Otherwise the simulator stops where a pointer
  // that is out of range is used, so a mask may still leave it unused.

  /// The tile `index` places further on in the allocation.
  [[nodiscard]] SharedTile stage(const Operand& index) const;
  /// The same memory, with rows and columns swapped.
  [[nodiscard]] SharedTile transposed() const;
  /// A pointer to the element at (row, column) + shift. Pointers that differ only in `shift` share their
  /// arithmetic.
  [[nodiscard]] Value at(const Operand& row, const Operand& column, Cell<int> shift = {}) const;

 private:
  friend class OperandReader;
  friend struct detail::Unchecked;
  SharedTile(const SharedFormat& format, const Value& allocation);
  [[nodiscard]] Value at_slot(const Value& slot, int further) const;

  SharedFormat format_;
  Layout layout_;
  Value allocation_;
  Value start_;  // In elements, from the allocation.
  Value stage_;  // The same in tiles, as i64.
  int count_;
  bool is_pipelined_ = false;  // Its pipeline waits for the wgmmas that read it, before it is refilled.
};

/// A tile, or some of its slots, spread over the registers of a team.
struct RegisterTile {
  Layout layout;
  Team team;
  Value values;  ///< A vector: this thread's slots, from `first_slot` on.
  int first_slot = 0;

  [[nodiscard]] int slots() const { return values.type().length; }
  /// The same places with other values, such as `tile.with(tile.values * 2.0f)`.
  [[nodiscard]] RegisterTile with(const Operand& others) const;
  /// `count` of its slots. Working on a part at a time saves registers.
  [[nodiscard]] RegisterTile part(int first, int count, SourceLocation where = here()) const;
};

RegisterTile cast(const RegisterTile& tile, Scalar to, SourceLocation where = here());

}  // namespace wavesmith
