#include "wavesmith/tile/matrix_view.hpp"

#include <map>
#include <numeric>

#include "tile/global_access.hpp"

namespace wavesmith {

using namespace detail;

namespace {

void check_view(const SourceScope& scope, const Value& data, const ViewPromises& promises) {
  require(scope, data.type().is_pointer(AddressSpace::global), "a view needs a global pointer, not {}.",
          data.type().to_string());
  require(scope,
          promises.run >= 1 && (promises.alignment == 0 || is_power_of_two(promises.alignment)) &&
              promises.limit.value_or(0) >= 0,
          "a view cannot promise a run of {}, an alignment of {} and a limit of {}.\n"
          "  The run is at least 1, the alignment a power of two, and the limit not negative.",
          promises.run, promises.alignment, promises.limit.value_or(0));
}

// Of the last two axes.
ViewData matrices_of(const Builder& b, const TensorParam& tensor) {
  const TensorFormat& format = tensor.format;
  const bool transposed = format.contiguous_axis == format.rank - 2;
  const int row_axis = format.rank - (transposed ? 1 : 2);
  const int column_axis = format.rank - (transposed ? 2 : 1);
  return {.pointer = tensor.data,
          .rows = tensor.extents[row_axis],
          .columns = tensor.extents[column_axis],
          .row_stride = tensor.strides[row_axis],
          .column_stride = tensor.strides[column_axis],
          .batch_stride = format.rank == 3 ? tensor.strides[0] : b.constant(i64, 0),
          .promises = {format.contiguous_axis == column_axis ? format.extent_multiple : 1, format.alignment,
                       format.max_pitch},
          .transposed = transposed,
          .tensor = tensor};
}

ViewData view_of(const TensorParam& tensor, SourceLocation where) {
  const Builder b = builder_of({tensor.data, where});
  const SourceScope scope(b, where);
  require(scope, tensor.format.rank == 2 || tensor.format.rank == 3,
          "a matrix view needs a tensor of 2 or 3 axes, not {}.", tensor.format.rank);
  return matrices_of(b, tensor);
}

ViewData view_at(const TensorParam& tensor, const std::vector<Operand>& leading, SourceLocation where) {
  const Builder b = builder_of({tensor.data, where});
  const SourceScope scope(b, where);
  require(scope, std::ssize(leading) == tensor.format.rank - 2,
          "a matrix has 2 axes, and a tensor of {} with {} leading indices leaves {}.", tensor.format.rank,
          leading.size(), tensor.format.rank - std::ssize(leading));
  ViewData view = matrices_of(b, tensor);
  view.batch_stride = b.constant(i64, 0);
  for (std::size_t axis = 0; axis < leading.size(); ++axis) {
    const Value wanted = integer(b, leading[axis], i64);
    const Value index =
        checked(wanted, is_below(wanted, tensor.extents[axis]),
                fmt::format("axis {} of this tensor has {{}} elements, and no index {{}}.", axis),
                {tensor.extents[axis], wanted});
    view.pointer = view.pointer + index * tensor.strides[axis];
    view.leading.push_back(index);
  }
  // If a leading axis is the contiguous one, a matrix may start at any element.
  if (tensor.format.contiguous_axis.value_or(tensor.format.rank) < std::ssize(leading))
    view.promises.alignment = 0;
  return view;
}

// Visits a register tile in groups of slots that are adjacent in memory.
class RegisterWalk {
 public:
  RegisterWalk(const Builder& b, const SourceScope& scope, const ViewData& view, const TileIndex& index,
               const RegisterTile& tile, const AccessOptions& options)
      : layout_(view.transposed ? tile.layout.transposed() : tile.layout),
        access_(b, view, layout_.shape(), index, options),
        thread_(member_of(b, tile.team)),
        first_slot_(tile.first_slot) {
    check_options(scope, options, view.element());
    require(scope,
            layout_.threads() == tile.team.size(b) && first_slot_ >= 0 &&
                first_slot_ + tile.slots() <= layout_.slots(),
            "the tile's layout has {} threads of {} slots, but its team has {} and its values are slots {} "
            "to {}.",
            layout_.threads(), layout_.slots(), tile.team.size(b), first_slot_,
            first_slot_ + tile.slots() - 1);
    require(scope, layout_.threads() * layout_.slots() == layout_.shape().rows * layout_.shape().columns,
            "each slot of a register tile holds an element, so its layout cannot be padded.");
    const int size = byte_size(view.element());
    const int most =
        std::min(options.max_bytes, size * std::gcd(layout_.run(), std::gcd(first_slot_, tile.slots())));
    length_ = coalesced_width(view, layout_.shape(), 1, most) / size;
  }

  [[nodiscard]] int length() const { return length_; }
  [[nodiscard]] const TileAccess& access() const { return access_; }
  [[nodiscard]] Cell<int> shift(int slot) const { return layout_.element_at(0, first_slot_ + slot); }
  [[nodiscard]] bool is_separable() const { return layout_.is_separable(); }

  [[nodiscard]] TileAccess::Element locate(int slot) const {
    const bool separable = is_separable();
    return access_.locate(
        Unchecked::element_at(layout_, thread_, number_like(thread_, separable ? 0 : first_slot_ + slot)),
        separable ? shift(slot) : Cell<int>{}, true);
  }

 private:
  Layout layout_;
  TileAccess access_;
  Value thread_;
  int first_slot_;
  int length_ = 1;
};

void check_element(const SourceScope& scope, const ViewData& view, Scalar element) {
  require(scope, view.element() == element,
          "cannot store a tile of {} to a view of {}.\n  Convert it with `cast`.", name_of(element),
          name_of(view.element()));
}

}  // namespace

MatrixView::MatrixView(ViewData data) : data_(std::make_shared<const ViewData>(std::move(data))) {}

MatrixView::MatrixView(const TensorParam& tensor, SourceLocation where)
    : MatrixView(view_of(tensor, where)) {}

MatrixView::MatrixView(const TensorParam& tensor, const std::vector<Operand>& leading, SourceLocation where)
    : MatrixView(view_at(tensor, leading, where)) {}

MatrixView MatrixView::strided(const Value& data, const Operand& rows, const Operand& columns,
                               const Operand& row_stride, ViewPromises promises) {
  const Builder b = builder_of({data, rows.where()});
  const SourceScope scope(b, rows.where());
  check_view(scope, data, promises);
  const Value width = integer(b, columns, i64);
  const Value stride = integer(b, row_stride, i64);
  const Value height = integer(b, rows, i64);
  // A promise about a view without elements cannot matter, nor one about the stride of a single row.
  Value pointer = data;
  if (promises.run > 1) {
    pointer = checked(
        pointer, width % promises.run == 0 || width < 0 || height <= 0,
        fmt::format("this view promises runs of {} columns, and has {{}} columns.", promises.run), {width});
  }
  if (promises.limit) {
    pointer = checked(
        pointer, (stride >= 0 && stride <= *promises.limit) || width <= 0 || height <= 1,
        fmt::format("this view promises a row stride of 0 to {}, and has {{}}.", *promises.limit), {stride});
  }
  return MatrixView(
      ViewData{pointer, height, width, stride, b.constant(i64, 1), b.constant(i64, 0), nullptr, promises});
}

MatrixView MatrixView::gathered(const Value& data, AddressFunction address, ViewPromises promises,
                                SourceLocation where) {
  const SourceScope scope(builder_of({data, where}), where);
  check_view(scope, data, promises);
  require(scope, address != nullptr, "a gathered view needs an address function.");
  const auto of_cell = [of = std::move(address)](const std::vector<Value>& row, const Value& column) {
    return of(row.front(), column);
  };
  return MatrixView(ViewData{.pointer = data, .address = of_cell, .promises = promises});
}

MatrixView gathered_rows(const Value& data, RowGather gather, ViewPromises promises, SourceLocation where) {
  const SourceScope scope(builder_of({data, where}), where);
  check_view(scope, data, promises);
  require(scope, gather.describe && gather.address, "a `RowGather` needs both of its functions.");
  return ViewData{.pointer = data,
                  .address = std::move(gather.address),
                  .promises = promises,
                  .describe_row = std::move(gather.describe)}
      .view();
}

MatrixView MatrixView::transposed() const {
  ViewData swapped = *data_;
  swapped.transposed = !swapped.transposed;
  return MatrixView(std::move(swapped));
}

MatrixView narrow_view(const MatrixView& view, SourceLocation where) {
  ViewData data = ViewData::of(view);
  const SourceScope scope(builder_of({data.pointer, where}), where);
  require(scope, !data.address, "`narrow_view` takes a strided view, and this one is gathered.");
  data.pointer =
      checked(data.pointer, fits_i32(data.rows) && fits_i32(data.columns),
              "a narrow view's extents fit i32, and this one's are {} and {}.", {data.rows, data.columns});
  data.is_narrow = true;
  return data.view();
}

RegisterTile load_tile(const Builder& b, const MatrixView& from, const TileIndex& index,
                       const RegisterTile& like, AccessOptions options, SourceLocation where) {
  const SourceScope scope(b, where);
  const ViewData& view = ViewData::of(from);
  const RegisterWalk walk(b, scope, view, index, like, options);
  std::vector<Value> parts;
  for (int slot = 0; slot < like.slots(); slot += walk.length())
    parts.push_back(walk.access().load(walk.locate(slot), walk.length()));
  return like.with(concat(parts));
}

RegisterTile load_row(const Builder& b, const MatrixView& from, const TileIndex& index,
                      const RegisterTile& like, SourceLocation where) {
  const SourceScope scope(b, where);
  ViewData view = ViewData::of(from);
  require(scope, !view.address && !view.transposed,
          "`load_row` needs a strided view whose rows are stored as rows.");
  const Value row = integer(b, index.row, i64);
  view.pointer = checked(view.pointer + row * view.row_stride, row >= 0 && row < view.rows,
                         "`load_row` is given row {}, and the view has {} rows.", {row, view.rows});
  view.rows = b.constant(i64, like.layout.shape().rows);
  view.row_stride = b.constant(i64, 0);
  const RegisterWalk walk(b, scope, view, {0, index.column, index.batch, Axis::row}, like, {});
  std::map<int, Value> by_column;  // A thread holds each of its columns in several rows.
  std::vector<Value> parts;
  for (int slot = 0; slot < like.slots(); slot += walk.length()) {
    Value& part = by_column[walk.is_separable() ? walk.shift(slot).column : slot];
    if (part.empty()) part = walk.access().load(walk.locate(slot), walk.length());
    parts.push_back(part);
  }
  return like.with(concat(parts));
}

void store_tile(const Builder& b, const MatrixView& to, const TileIndex& index, const RegisterTile& tile,
                AccessOptions options, SourceLocation where) {
  const SourceScope scope(b, where);
  check_element(scope, ViewData::of(to), tile.values.type().element);
  const RegisterWalk walk(b, scope, ViewData::of(to), index, tile, options);
  for (int slot = 0; slot < tile.slots(); slot += walk.length())
    walk.access().store(walk.locate(slot), slice(tile.values, slot, walk.length()));
}

void store_tile(const Builder& b, const MatrixView& to, const TileIndex& index, const SharedTile& tile,
                Team team, AccessOptions options, SourceLocation where) {
  const SourceScope scope(b, where);
  const ViewData& view = ViewData::of(to);
  check_element(scope, view, tile.format().element);
  check_options(scope, options, view.element());
  const SharedTile source = view.transposed ? tile.transposed() : tile;
  const Shape shape = source.format().shape;
  const int size = byte_size(view.element());
  const int width =
      coalesced_width(view, shape, team.size(b), std::min(options.max_bytes, source.layout().run() * size));
  const Chunks chunks{shape, width / size, team.size(b)};
  const TileAccess access(b, view, shape, index, options);
  const Value thread = member_of(b, team);
  for (int pass = 0; pass < chunks.passes(); ++pass) {
    const auto [cell, shift] = chunks.cell(thread, pass);
    const Value wanted = chunks.has_chunk(thread, pass);
    access.store(access.locate(cell, shift, wanted),
                 b.load_if(wanted, Unchecked::at(source, cell.row, cell.column, shift), chunks.length));
  }
}

}  // namespace wavesmith
