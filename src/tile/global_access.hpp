#pragma once

#include "tile/helpers.hpp"
#include "wavesmith/tile/gathered_rows.hpp"

namespace wavesmith::detail {

// See `stacked_view`.
struct Stack {
  int rows = 0;  // Of a layer. No box may cross from one to the next.
  std::function<std::vector<Operand>(const Cell<Value>& cell, const Value& batch)> corner;  // For TMA.
};

class Im2colSource;

// A view as it is stored: if any axis is contiguous, it is the columns. So are the shapes and cells in this
// file.
struct ViewData {
  static const ViewData& of(const MatrixView& view) { return *view.data_; }
  [[nodiscard]] MatrixView view() const { return MatrixView(*this); }

  Value pointer;
  Value rows, columns, row_stride, column_stride, batch_stride;  // i64. Empty for a gathered view.
  decltype(RowGather::address) address;
  ViewPromises promises;
  bool transposed = false;  // Whether the author sees it the other way round.
  std::optional<TensorParam> tensor;
  std::optional<Stack> stack = {};
  std::vector<Value> leading = {};  // i64 indices along the tensor's other axes, if the view has fixed them.
  bool is_narrow = false;           // See `narrow_view`.
  decltype(RowGather::describe) describe_row = nullptr;  // Without it, a row is described by its index.
  std::shared_ptr<const Im2colSource> im2col = nullptr;  // Then `address` refuses every cell.

  [[nodiscard]] Scalar element() const { return pointer.type().element; }
  // Whether a thread may move this many bytes of a tile's row at once.
  [[nodiscard]] bool allows_width(int bytes, Shape tile) const;
  [[nodiscard]] bool uses_buffer(const Target& target, Shape tile, const AccessOptions& options) const;
};

// How threads share a tile in chunks of `length` adjacent columns, a pass at a time.
struct Chunks {
  Shape tile;
  int length;
  int threads;

  [[nodiscard]] int count() const { return tile.rows * (tile.columns / length); }
  [[nodiscard]] int passes() const { return static_cast<int>(ceil_div(count(), threads)); }
  // False for the threads that have nothing to do in a last, partial pass.
  [[nodiscard]] Value has_chunk(const Value& thread, int pass) const;
  // The chunk's first element, as a part that depends on the thread and one that does not.
  [[nodiscard]] std::pair<Cell<Value>, Cell<int>> cell(const Value& thread, int pass) const;
};

// The widest power of two, up to `most` bytes, that the view and the tile allow, and that leaves no thread
// idle.
int coalesced_width(const ViewData& view, Shape tile, int threads, int most);
void check_options(const SourceScope& scope, const AccessOptions& options, Scalar element);

// The first element of a tile, in TMA's 32-bit coordinates.
Cell<Value> tma_origin(const Builder& b, const ViewData& view, Shape tile, const TileIndex& index);
// Those of an element, for a map of the view's tensor.
std::vector<Operand> tma_coordinates(const Builder& b, const ViewData& view, const Cell<Value>& cell,
                                     const Operand& batch);

// Reads and writes the elements of one tile of a view, masking those that are not there.
class TileAccess {
 public:
  struct Element {
    Value offset;  // u32 bytes into the buffer, already masked; or i64 elements from the pointer.
    Value valid;
  };

  TileAccess(const Builder& b, const ViewData& view, Shape tile, const TileIndex& index,
             const AccessOptions& options);

  // Of a gathered view. `row` counts from the tile's first.
  [[nodiscard]] std::vector<Value> describe(const Value& row) const;
  // `described` is what `describe` gave for the cell's row, if it has been called.
  [[nodiscard]] Element locate(const Cell<Value>& cell, Cell<int> shift, const Operand& wanted,
                               const std::vector<Value>* described = nullptr) const;
  [[nodiscard]] Value load(const Element& element, int length) const;
  void store(const Element& element, const Value& values) const;

  [[nodiscard]] amd::BufferResource buffer() const { return {base_, options_.out_of_range}; }
  [[nodiscard]] Value pointer(const Element& element) const { return base_ + element.offset; }

 private:
  void find_bounds(Shape tile, const TileIndex& index);
  [[nodiscard]] Element gather(const Cell<Value>& cell, const std::vector<Value>& described) const;

  Builder b_;
  const ViewData& view_;
  AccessOptions options_;
  bool uses_buffer_;
  Cell<Value> origin_;  // i64, or i32 in a narrow view.
  Cell<Value> inside_;  // The tile's rows and columns below these are there. Empty where all are promised.
  Cell<Value> before_;  // How many of those lie before the view instead. Empty where none can.
  Value base_;
  Value batch_;  // i64, for `describe_row`.
};

}  // namespace wavesmith::detail
