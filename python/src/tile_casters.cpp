#include "tile_casters.hpp"

namespace wavesmith::python {
namespace {

/// The items of a tuple or a list, if there are from `least` to `most`. A vector Value is a sequence too, and
/// must not pass for one of these.
std::vector<nb::object> items_of(nb::handle object, std::size_t least, std::size_t most) {
  if (!nb::isinstance<nb::tuple>(object) && !nb::isinstance<nb::list>(object)) return {};
  std::vector<nb::object> items;
  for (const nb::handle item : object) {
    if (items.size() == most) return {};
    items.push_back(nb::borrow(item));
  }
  if (items.size() < least) items.clear();
  return items;
}

std::vector<int> integers_of(nb::handle object, std::size_t count) {
  std::vector<int> integers;
  for (const nb::object& item : items_of(object, count, count)) {
    if (!nb::try_cast(item, integers.emplace_back())) return {};
  }
  return integers;
}

}  // namespace

std::optional<Shape> to_shape(nb::handle object) {
  const std::vector<int> sides = integers_of(object, 2);
  if (sides.empty()) return std::nullopt;
  return Shape{sides[0], sides[1]};
}

std::optional<MmaShape> to_mma_shape(nb::handle object) {
  const std::vector<int> sides = integers_of(object, 3);
  if (sides.empty()) return std::nullopt;
  return MmaShape{sides[0], sides[1], sides[2]};
}

std::optional<Cell<int>> to_cell(nb::handle object) {
  const std::optional<Shape> pair = to_shape(object);
  if (!pair) return std::nullopt;
  return Cell<int>{pair->rows, pair->columns};
}

std::optional<Steps> to_steps(nb::handle object) {
  const std::vector<nb::object> items = items_of(object, 2, 2);
  if (items.empty()) return std::nullopt;
  return Steps{operand_for("the first step", items[0]), operand_for("the end of the steps", items[1])};
}

std::optional<TileIndex> to_tile_index(nb::handle object) {
  const std::vector<nb::object> items = items_of(object, 2, 5);
  if (items.empty()) return std::nullopt;
  TileIndex index{operand_for("a tile's row", items[0]), operand_for("a tile's column", items[1])};
  if (items.size() > 2) index.batch = operand_for("a tile's batch", items[2]);
  if (items.size() > 3 && !nb::try_cast(items[3], index.inside)) return std::nullopt;
  if (items.size() > 4) {
    const std::vector<nb::object> shift = items_of(items[4], 2, 2);
    if (shift.empty()) return std::nullopt;
    index.shift = {operand_for("a shift", shift[0]), operand_for("a shift", shift[1])};
  }
  return index;
}

std::optional<AnyView> to_view(nb::handle object) {
  if (nb::isinstance<MatrixView>(object)) return AnyView{nb::cast<const MatrixView&>(object)};
  if (nb::isinstance<TensorParam>(object))
    return AnyView{{nb::cast<const TensorParam&>(object), python_line()}};
  return std::nullopt;
}

}  // namespace wavesmith::python
