#include "tile/global_access.hpp"

namespace wavesmith::detail {

bool ViewData::allows_width(int bytes, Shape tile) const {
  const int size = byte_size(element());
  if (bytes == size) return true;
  const int length = bytes / size;
  return bytes % size == 0 && tile.columns % length == 0 && promises.run % length == 0 &&
         promises.alignment >= access_alignment(bytes);
}

bool ViewData::uses_buffer(const Target& target, Shape tile, const AccessOptions& options) const {
  if (!target.is_amd() || !promises.limit || *promises.limit >= 1LL << 32) return false;
  const std::int64_t limit = *promises.limit;
  const std::int64_t column_step = !address && known_integer(column_stride) == 1 ? 1 : limit;
  const std::int64_t farthest = address ? limit : (tile.rows - 1) * limit + (tile.columns - 1) * column_step;
  return farthest * byte_size(element()) + 16 <= options.out_of_range;
}

Value Chunks::has_chunk(const Value& thread, int pass) const {
  const int left = count() - pass * threads;
  return left >= threads ? builder_of(thread).constant(i1, true) : thread < left;
}

std::pair<Cell<Value>, Cell<int>> Chunks::cell(const Value& thread, int pass) const {
  const int per_row = tile.columns / length;
  const int first = pass * threads;
  const Value chunk = thread + first % per_row;
  return {{quotient(chunk, per_row), remainder(chunk, per_row) * length}, {first / per_row, 0}};
}

int coalesced_width(const ViewData& view, Shape tile, int threads, int most) {
  const int size = byte_size(view.element());
  int bytes = 16;
  while (bytes > size && (bytes > most || !view.allows_width(bytes, tile) ||
                          tile.rows * tile.columns * size / bytes < threads))
    bytes /= 2;
  return bytes;
}

void check_options(const SourceScope& scope, const AccessOptions& options, Scalar element) {
  require(scope, options.max_bytes >= byte_size(element), "`max_bytes` is {}, and one {} takes {}.",
          options.max_bytes, name_of(element), byte_size(element));
  // The compiler may move a small part of an offset into the instruction, and the sum must not wrap.
  require(scope, options.out_of_range % 16 == 0 && options.out_of_range <= 0xFFFF0000,
          "the out-of-range offset {:#x} could wrap or split an access.\n  Use a multiple of 16 up to "
          "0xFFFF0000.",
          options.out_of_range);
}

Cell<Value> origin_of(const Builder& b, const ViewData& view, Shape tile, const TileIndex& index,
                      Scalar type) {
  const Shape size = flipped(tile, view.transposed);
  return flipped(
      Cell<Value>{integer(b, index.row, type) * size.rows + integer(b, index.shift.row, type),
                  integer(b, index.column, type) * size.columns + integer(b, index.shift.column, type)},
      view.transposed);
}

std::vector<Operand> tma_coordinates(const Builder& b, const ViewData& view, const Cell<Value>& cell,
                                     const Operand& batch) {
  const TensorFormat& format = view.tensor.value().format;
  const Cell<Value> corner = flipped(cell, format.contiguous_axis == format.rank - 2);
  if (format.rank == 2) return {corner.row, corner.column};
  return {integer(b, batch, i32), corner.row, corner.column};
}

TileAccess::TileAccess(const Builder& b, const ViewData& view, Shape tile, const TileIndex& index,
                       const AccessOptions& options)
    : b_(b),
      view_(view),
      options_(options),
      uses_buffer_(view.uses_buffer(b.target(), tile, options)),
      origin_(origin_of(b, view, tile, index, i64)),
      base_(view.pointer) {
  if (view.address) return;
  base_ = base_ + (integer(b, index.batch, i64) * view.batch_stride + origin_.row * view.row_stride +
                   origin_.column * view.column_stride);
  const auto inside = [&](Axis axis, const Value& start, const Value& extent, int size) {
    if (index.inside && (*index.inside == axis) != view.transposed) return Value();
    return cast(select(cast(start, u64) < cast(extent, u64), min(extent - start, size), 0), i32);
  };
  inside_ = {inside(Axis::row, origin_.row, view.rows, tile.rows),
             inside(Axis::column, origin_.column, view.columns, tile.columns)};
}

TileAccess::Element TileAccess::locate(const Cell<Value>& cell, Cell<int> shift,
                                       const Operand& wanted) const {
  const Scalar type = uses_buffer_ ? u32 : i64;
  Element element{.valid = b_.constant(i1, wanted)};
  if (view_.address) {
    const ElementAddress address = call_back(b_, view_.address, origin_.row + cast(cell.row + shift.row, i64),
                                             origin_.column + cast(cell.column + shift.column, i64));
    element = {cast(integer(b_, address.offset, i64), type), element.valid && b_.constant(i1, address.valid)};
  } else {
    const Value row_stride = cast(view_.row_stride, type);
    const Value column_stride = cast(view_.column_stride, type);
    element.offset = cast(cell.row, type) * row_stride + cast(cell.column, type) * column_stride +
                     (row_stride * shift.row + column_stride * shift.column);
    // With the shift on the uniform side, a thread needs no register for each shifted row.
    if (!inside_.row.empty()) element.valid = element.valid && cell.row < inside_.row - shift.row;
    if (!inside_.column.empty()) element.valid = element.valid && cell.column < inside_.column - shift.column;
  }
  if (uses_buffer_)
    element.offset =
        select(element.valid, element.offset * byte_size(view_.element()), options_.out_of_range);
  return element;
}

Value TileAccess::load(const Element& element, int length) const {
  if (uses_buffer_) return amd::buffer_load(buffer(), element.offset, length, options_.cache);
  return b_.load_if(element.valid, pointer(element), length);
}

void TileAccess::store(const Element& element, const Value& values) const {
  if (uses_buffer_) return amd::buffer_store(buffer(), element.offset, values, options_.cache);
  b_.store_if(element.valid, pointer(element), values);
}

}  // namespace wavesmith::detail
