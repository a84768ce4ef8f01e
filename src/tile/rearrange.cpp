// Tiles whose elements are other tiles', in other cells. Each tries to ask its source for the layout in which
// nothing has to move.
#include <algorithm>

#include "tile/conversion.hpp"
#include "tile/tile_data.hpp"

namespace wavesmith {

using namespace detail;

namespace {

PlacedTile placed_in(const TilePointer& tile, const Distribution& layout) {
  return {layout, tile->shape(), tile->slots(layout)};
}

// Whether it has been computed already, or would have to be converted anyway.
bool has_its_layout(const TilePointer& tile) { return tile->insistence() > 2; }

// The plan of a tile that follows its source's layout if that has one, as `follow` says.
TileData::Plan plan_after(const TilePointer& source, Shape shape,
                          const std::function<std::optional<Distribution>(const Distribution&)>& follow) {
  TileData::Plan plan = source->derived_plan();
  plan.shape = shape;
  if (!plan.preferred) return plan;
  plan.preferred = [=] {
    const std::optional<Distribution> layout = follow(source->layout());
    return layout ? *layout : default_layout(source->b, shape);
  };
  return plan;
}

std::vector<TilePointer> parts_of(const std::vector<Tile>& parts, SourceLocation where) {
  if (parts.empty()) fail(where, "at least one part is needed.");
  std::vector<TilePointer> tiles;
  for (const Tile& part : parts) {
    const TilePointer& tile = tiles.emplace_back(TileData::of(part, where));
    const SourceScope scope(tile->b, where);
    require(scope, &Recorder::of(tile->b) == &Recorder::of(tiles[0]->b),
            "these parts belong to different kernels.");
    require(scope, tile->element() == tiles[0]->element(),
            "the parts have one element type, not {} and {}.\n  Convert them with `cast`.",
            name_of(tiles[0]->element()), name_of(tile->element()));
  }
  return tiles;
}

TilePointer most_insistent(const std::vector<TilePointer>& tiles) {
  return std::ranges::max(tiles, {}, &TileData::insistence);
}

void add_sources(TileData::Plan& plan, const std::vector<TilePointer>& tiles) {
  for (const TilePointer& tile : tiles) {
    plan.cost = std::max(plan.cost, tile->cost());
    plan.depth = std::max(plan.depth, tile->depth() + 1);
  }
}

// A tile in which each element of `source` becomes `count` neighbours. `expand` gives their slots, in order.
TileData::Plan expansion_plan(const TilePointer& source, Axis axis, int count,
                              const TileData::Recipe& expand) {
  const Shape shape = resized(source->shape(), axis, along(source->shape(), axis) * count);
  TileData::Plan plan =
      plan_after(source, shape, [=](const Distribution& layout) { return layout.expanded(axis, count); });
  plan.recipe = [=](const Distribution& layout) {
    const std::optional<Distribution> narrow = layout.contracted(axis, count);
    if (narrow) return reordered(expand(*narrow), narrow->expanded(axis, count), layout);
    const Distribution own = source->layout();
    return rearranged(source->b, {own.expanded(axis, count), shape, expand(own)}, layout, shape);
  };
  return plan;
}

// The reverse. `contract` gets slots in which each `count` neighbours are adjacent.
TileData::Plan contraction_plan(const SourceScope& scope, const TilePointer& source, Axis axis, int count,
                                const std::function<Value(const Value&)>& contract) {
  const int size = along(source->shape(), axis);
  require(scope, count > 0 && size % count == 0, "{} {}s do not divide into groups of {}.", size,
          axis == Axis::row ? "row" : "column", count);
  TileData::Plan plan =
      plan_after(source, resized(source->shape(), axis, size / count),
                 [=](const Distribution& layout) { return layout.contracted(axis, count); });
  plan.recipe = [=](const Distribution& layout) {
    return contract(source->slots(layout.expanded(axis, count)));
  };
  return plan;
}

}  // namespace

Tile broadcast(const TileArgument& x, Shape shape) {
  const TilePointer source = data_of(x);
  const SourceScope scope(source->b, x.where);
  const auto [rows, columns] = source->shape();
  if (source->shape() == shape) return x.tile;
  require(
      scope, (rows == shape.rows || rows == 1) && (columns == shape.columns || columns == 1),
      "a {} tile does not broadcast to {}: along each axis, its size must be the same or 1.\n  `transpose`, "
      "`slice` or `reshape` it.",
      describe(source->shape()), describe(shape));
  return TileData::deferred(
      source->b, {.shape = shape,
                  .element = source->element(),
                  .cost = source->cost(),
                  .recipe = [=](const Distribution& layout) { return source->slots(layout, shape); },
                  .depth = source->depth() + 1});
}

Tile transpose(const TileArgument& x) {
  const TilePointer source = data_of(x);
  const SourceScope scope(source->b, x.where);
  const Shape shape = flipped(source->shape());
  if (source->is_placed() && source->cost() == TileData::Cost::conversion)
    return TileData::in_registers(source->layout().transposed(), shape, source->slots(source->layout()));
  TileData::Plan plan = plan_after(source, shape, &Distribution::transposed);
  plan.recipe = [=](const Distribution& layout) { return source->slots(layout.transposed()); };
  return TileData::deferred(source->b, std::move(plan));
}

Tile reshape(const TileArgument& x, Shape shape) {
  const TilePointer source = data_of(x);
  const SourceScope scope(source->b, x.where);
  const Shape old = source->shape();
  require(scope,
          shape.rows > 0 && std::int64_t{shape.rows} * shape.columns == std::int64_t{old.rows} * old.columns,
          "a {} tile cannot become {}, which has another number of elements.", describe(old),
          describe(shape));
  TileData::Plan plan =
      plan_after(source, shape, [=](const Distribution& layout) { return layout.reshaped(shape); });
  plan.recipe = [=](const Distribution& layout) {
    if (const auto same = layout.reshaped(old); same && !has_its_layout(source)) return source->slots(*same);
    const CellMap in_order([=]<typename T>(const Cell<T>& cell) {
      const T index = cell.row * shape.columns + cell.column;
      return Cell<T>{quotient(index, old.columns), remainder(index, old.columns)};
    });
    return rearranged(source->b, placed_in(source, source->layout()), layout, shape, in_order);
  };
  return TileData::deferred(source->b, std::move(plan));
}

Tile slice(const TileArgument& x, Cell<int> first, Shape shape) {
  const TilePointer source = data_of(x);
  const SourceScope scope(source->b, x.where);
  const Shape whole = source->shape();
  require(scope,
          std::min(first.row, first.column) >= 0 && std::min(shape.rows, shape.columns) > 0 &&
              shape.rows <= whole.rows - first.row && shape.columns <= whole.columns - first.column,
          "a {} tile has no {} slice at ({}, {}).", describe(whole), describe(shape), first.row,
          first.column);
  if (shape == whole) return x.tile;
  TileData::Plan plan = plan_after(source, shape, [=](const Distribution& layout) {
    return has_its_layout(source) ? std::optional(layout.trimmed(shape)) : std::nullopt;
  });
  plan.recipe = [=](const Distribution& layout) {
    const auto copies = [&](Axis axis) {
      return static_cast<int>(ceil_div(along(whole, axis), along(layout.shape(), axis)));
    };
    const std::int64_t slots = std::int64_t{layout.slots()} * copies(Axis::row) * copies(Axis::column);
    const Distribution own = source->layout();
    const bool may_repeat = !has_its_layout(source) && slots <= std::min(2 * own.slots(), Type::max_length);
    const Distribution from =
        may_repeat
            ? layout.repeated(Axis::column, copies(Axis::column)).repeated(Axis::row, copies(Axis::row))
            : own;
    const CellMap moved([=]<typename T>(const Cell<T>& cell) {
      return Cell<T>{cell.row + first.row, cell.column + first.column};
    });
    return rearranged(source->b, placed_in(source, from), layout, shape, moved);
  };
  return TileData::deferred(source->b, std::move(plan));
}

Tile join(const std::vector<Tile>& parts, Axis axis, SourceLocation where) {
  const std::vector<TilePointer> tiles = parts_of(parts, where);
  const Builder b = tiles[0]->b;
  const SourceScope scope(b, where);
  Shape shape = resized(tiles[0]->shape(), axis, 0);
  for (const TilePointer& tile : tiles) {
    require(scope, along(tile->shape(), other(axis)) == along(shape, other(axis)),
            "tiles of {} and {} cannot be joined along this axis, since they differ along the other.",
            describe(tiles[0]->shape()), describe(tile->shape()));
    along(shape, axis) += along(tile->shape(), axis);
    check_shape(b, shape, u8);
  }
  const TilePointer leader = most_insistent(tiles);
  TileData::Plan plan =
      plan_after(leader, shape, [=](const Distribution& layout) -> std::optional<Distribution> {
        const int size = along(layout.shape(), axis);
        if (std::ranges::any_of(
                tiles, [&](const TilePointer& tile) { return along(tile->shape(), axis) % size != 0; }))
          return std::nullopt;
        return layout.repeated(axis, along(shape, axis) / size);
      });
  add_sources(plan, tiles);
  plan.recipe = [=](const Distribution& layout) {
    std::vector<Value> elements(layout.slots());
    int start = 0;
    for (const TilePointer& tile : tiles) {
      const CellMap moved([=](auto cell) {
        along(cell, axis) = along(cell, axis) - start;
        return cell;
      });
      const Distribution from = has_its_layout(tile) ? tile->layout() : layout.trimmed(tile->shape());
      const Value slots = rearranged(b, placed_in(tile, from), layout, shape, moved);
      for (int slot = 0; slot < layout.slots(); ++slot) {
        elements[slot] = start == 0
                             ? slots[slot]
                             : select(layout.is_before(b, slot, axis, start), elements[slot], slots[slot]);
      }
      start += along(tile->shape(), axis);
    }
    return concat(elements);
  };
  return TileData::deferred(b, std::move(plan));
}

Tile interleave(const std::vector<Tile>& parts, Axis axis, SourceLocation where) {
  const std::vector<TilePointer> tiles = parts_of(parts, where);
  const SourceScope scope(tiles[0]->b, where);
  for (const TilePointer& tile : tiles) {
    require(scope, tile->shape() == tiles[0]->shape(), "the parts have one shape, not {} and {}.",
            describe(tiles[0]->shape()), describe(tile->shape()));
  }
  const auto count = static_cast<int>(tiles.size());
  TileData::Plan plan = expansion_plan(most_insistent(tiles), axis, count, [=](const Distribution& layout) {
    std::vector<Value> elements(tiles.size() * layout.slots());
    for (int part = 0; part < count; ++part) {
      const Value slots = tiles[part]->slots(layout);
      for (int slot = 0; slot < layout.slots(); ++slot) elements[slot * count + part] = slots[slot];
    }
    return concat(elements);
  });
  add_sources(plan, tiles);
  return TileData::deferred(tiles[0]->b, std::move(plan));
}

std::vector<Tile> split(const TileArgument& x, int parts, Axis axis) {
  const TilePointer source = data_of(x);
  const SourceScope scope(source->b, x.where);
  std::vector<Tile> tiles;
  for (int part = 0; part < std::max(parts, 1); ++part) {
    const auto pick = [=](const Value& slots) {
      std::vector<Value> elements;
      for (int slot = part; slot < slots.type().length; slot += parts) elements.push_back(slots[slot]);
      return concat(elements);
    };
    tiles.push_back(TileData::deferred(source->b, contraction_plan(scope, source, axis, parts, pick)));
  }
  return tiles;
}

Tile unpack4(const TileArgument& packed, Format4 format, Scalar to, Axis axis) {
  const TilePointer source = data_of(packed);
  const SourceScope scope(source->b, packed.where);
  // This refuses the wrong types now.
  const int count =
      unpack4(Recorder::of(source->b).constant(source->element(), 0, packed.where), format, to).type().length;
  TileData::Plan plan = expansion_plan(source, axis, count, [=](const Distribution& layout) {
    return unpack4(source->slots(layout), format, to);
  });
  plan.element = to;
  return TileData::deferred(source->b, std::move(plan));
}

Tile pack4(const TileArgument& values, Format4 format, Axis axis) {
  const TilePointer source = data_of(values);
  const SourceScope scope(source->b, values.where);
  const auto pack = [=](const Value& slots) { return pack4(slots, format); };
  TileData::Plan plan = contraction_plan(scope, source, axis, 2, pack);
  plan.element =
      pack(Recorder::of(source->b).constant(vector_of(source->element(), 2), 0, values.where)).type().element;
  return TileData::deferred(source->b, std::move(plan));
}

}  // namespace wavesmith
