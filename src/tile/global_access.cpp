#include "tile/global_access.hpp"

namespace wavesmith::detail {
namespace {

// The first element of a tile.
Cell<Value> origin_of(const Builder& b, const ViewData& view, Shape tile, const TileIndex& index,
                      Scalar type) {
  const Shape size = flipped(tile, view.transposed);
  return flipped(
      Cell<Value>{integer(b, index.row, type) * size.rows + integer(b, index.shift.row, type),
                  integer(b, index.column, type) * size.columns + integer(b, index.shift.column, type)},
      view.transposed);
}

Cell<Value> narrow_origin(const Builder& b, const ViewData& view, Shape tile, const TileIndex& index,
                          std::string_view message) {
  const Cell<Value> wide = origin_of(b, view, tile, index, i64);
  const Cell<Value> narrow = origin_of(b, view, tile, index, i32);
  const auto coordinate = [&](const Value& value, const Value& exact, int size) {
    return checked(value, fits_i32(exact) && fits_i32(exact + (size - 1)), message, {exact});
  };
  return {coordinate(narrow.row, wide.row, tile.rows), coordinate(narrow.column, wide.column, tile.columns)};
}

}  // namespace

bool ViewData::allows_width(int bytes, Shape tile) const {
  const int size = byte_size(element());
  if (bytes == size) return true;
  const int length = bytes / size;
  return bytes % size == 0 && tile.columns % length == 0 && promises.run % length == 0 &&
         promises.alignment >= access_alignment(bytes);
}

bool ViewData::uses_buffer(const Target& target, Shape tile, const AccessOptions& options) const {
  if (!target.has(Feature::buffer_instructions) || !promises.limit || *promises.limit >= 1LL << 32)
    return false;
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

Cell<Value> tma_origin(const Builder& b, const ViewData& view, Shape tile, const TileIndex& index) {
  return narrow_origin(b, view, tile, index,
                       "TMA's coordinates are 32 bits wide, and this tile starts at {}.");
}

std::vector<Operand> tma_coordinates(const Builder& b, const ViewData& view, const Cell<Value>& cell,
                                     const Operand& batch) {
  if (view.stack) return view.stack->corner(cell, integer(b, batch, i32));
  const TensorFormat& format = view.tensor.value().format;
  const Cell<Value> corner = flipped(cell, format.contiguous_axis == format.rank - 2);
  std::vector<Operand> coordinates;
  for (const Value& index : view.leading) coordinates.emplace_back(integer(b, index, i32));
  if (format.rank == 3 && view.leading.empty()) coordinates.emplace_back(integer(b, batch, i32));
  coordinates.insert(coordinates.end(), {corner.row, corner.column});
  return coordinates;
}

TileAccess::TileAccess(const Builder& b, const ViewData& view, Shape tile, const TileIndex& index,
                       const AccessOptions& options)
    : b_(b),
      view_(view),
      options_(options),
      uses_buffer_(view.uses_buffer(b.target(), tile, options)),
      origin_(view.is_narrow ? narrow_origin(b, view, tile, index,
                                             "a narrow view's cells fit i32, and this tile starts at {}.")
                             : origin_of(b, view, tile, index, i64)),
      base_(view.pointer) {
  if (view.describe_row) batch_ = integer(b, index.batch, i64);
  if (view.address) return;
  const Cell<Value> origin{cast(origin_.row, i64), cast(origin_.column, i64)};
  const Value batch = integer(b, index.batch, i64);
  // A stride that suits a buffer instruction fits i32, which makes the product shorter.
  const bool has_short_stride = view.is_narrow && uses_buffer_ && tile.rows > 1;
  const Value row_stride = has_short_stride ? cast(cast(view.row_stride, i32), i64) : view.row_stride;
  base_ = base_ + (batch * view.batch_stride + origin.row * row_stride + origin.column * view.column_stride);
  find_bounds(tile, index);
  if (!view.tensor || view.tensor->format.rank != 3 || !view.leading.empty()) return;
  const Value& batches = view.tensor->extents[0];
  base_ = checked(base_, is_below(batch, batches) || origin.row >= view.rows || origin.column >= view.columns,
                  "this tile is in batch {}, and the tensor has {} batches.", {batch, batches});
}

void TileAccess::find_bounds(Shape tile, const TileIndex& index) {
  const auto bound = [&](Axis axis, Value Cell<Value>::* side, const Operand& shift, const Value& extent,
                         int size) {
    const Value start = cast(origin_.*side, i64);
    if (index.inside && (*index.inside == axis) != view_.transposed) {
      base_ = checked(base_, start >= 0 && start + size <= extent,
                      "this tile is promised to lie inside its view, but has elements {} to {} of {}.",
                      {start, start + (size - 1), extent});
      return;
    }
    const std::optional<std::int64_t> known_shift = known_integer(shift);
    if (known_shift && *known_shift % size != 0 && known_integer(start >= 0) != 1) {
      before_.*side = cast(min(max(-start, 0), size), i32);
      inside_.*side = cast(min(max(extent - start, 0), size), i32);
      return;
    }
    // The check of the far edge serves for the near one too, as long as no tile straddles that.
    if (view_.is_narrow) {
      inside_.*side = select(origin_.*side < 0, 0, cast(extent, i32) - origin_.*side);
    } else {
      inside_.*side = cast(select(cast(start, u64) < cast(extent, u64), min(extent - start, size), 0), i32);
    }
    if (known_shift) return;
    base_ =
        checked(base_, start >= 0 || start <= -size,
                "this tile starts at {}, so it lies partly before its view.\n  Only a constant `shift` may "
                "do that; or use a gathered view.",
                {start});
  };
  const Cell<Operand> shift = flipped(index.shift, view_.transposed);
  bound(Axis::row, &Cell<Value>::row, shift.row, view_.rows, tile.rows);
  bound(Axis::column, &Cell<Value>::column, shift.column, view_.columns, tile.columns);
}

std::vector<Value> TileAccess::describe(const Value& row) const {
  const Value index = origin_.row + cast(row, i64);
  return view_.describe_row ? call_back(b_, view_.describe_row, batch_, index) : std::vector{index};
}

TileAccess::Element TileAccess::gather(const Cell<Value>& cell, const std::vector<Value>& described) const {
  const auto address_of = [&](const Value& column) {
    const ElementAddress address = call_back(b_, view_.address, described, column);
    return Element{integer(b_, address.offset, i64), b_.constant(i1, address.valid)};
  };
  Element element = address_of(cell.column);
  const auto [run, alignment, limit] = view_.promises;
  const Value offset = element.offset;
  if (limit) {
    element.valid = checked(
        element.valid, !element.valid || (offset >= 0 && offset <= *limit),
        fmt::format("this view promises offsets of 0 to {}, and gives {{}} for cell ({{}}, {{}}).", *limit),
        {offset, cell.row, cell.column});
  }
  if (run == 1) return element;
  // A broken run nearly always shows in its last element, and trying each would slow the simulator.
  const Value further = run - 1 - (cell.column % run + run) % run;
  const Element last = address_of(cell.column + further);
  element.valid = checked(
      element.valid, last.valid == element.valid && (!last.valid || last.offset == offset + further),
      fmt::format(
          "this view promises runs of {} columns, but in row {{}} column {{}} does not continue the run "
          "of column {{}}.",
          run),
      {cell.row, cell.column + further, cell.column});
  return element;
}

TileAccess::Element TileAccess::locate(const Cell<Value>& cell, Cell<int> shift, const Operand& wanted,
                                       const std::vector<Value>* described) const {
  const Scalar type = uses_buffer_ ? u32 : i64;
  Element element{.valid = b_.constant(i1, wanted)};
  if (view_.address) {
    const Value row = cell.row + shift.row;
    const Element address =
        gather({origin_.row + cast(row, i64), origin_.column + cast(cell.column + shift.column, i64)},
               described != nullptr ? *described : describe(row));
    element = {cast(address.offset, type), element.valid && address.valid};
  } else {
    const Value row_stride = cast(view_.row_stride, type);
    const Value column_stride = cast(view_.column_stride, type);
    element.offset = cast(cell.row, type) * row_stride + cast(cell.column, type) * column_stride +
                     (row_stride * shift.row + column_stride * shift.column);
    // With the shift on the uniform side, a thread needs no register for each shifted row.
    if (!inside_.row.empty()) element.valid = element.valid && cell.row < inside_.row - shift.row;
    if (!inside_.column.empty()) element.valid = element.valid && cell.column < inside_.column - shift.column;
    if (!before_.row.empty()) element.valid = element.valid && cell.row >= before_.row - shift.row;
    if (!before_.column.empty())
      element.valid = element.valid && cell.column >= before_.column - shift.column;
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
