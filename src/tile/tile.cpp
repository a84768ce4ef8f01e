// Tile and TileVar.
#include "wavesmith/tile/tile.hpp"

#include "tile/conversion.hpp"
#include "tile/tile_data.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith {

using namespace detail;

namespace {

void check_covers(const SourceScope& scope, const Builder& b, const Layout& layout, Shape shape) {
  require(scope,
          layout.threads() == b.options().threads && layout.shape().rows >= shape.rows &&
              layout.shape().columns >= shape.columns,
          "a layout of {} cannot hold a {} tile in a block of {} threads.\n  It must cover the tile, and "
          "have all "
          "the block's threads; `replicate_threads` adds some.",
          layout.to_string(), describe(shape), b.options().threads);
  const auto [row, column] = Unchecked::element_at(layout, 0, layout.slots() - 1);
  require(
      scope,
      layout.digits() || (row < layout.shape().rows && column < layout.shape().columns &&
                          layout.threads() * layout.slots() == layout.shape().rows * layout.shape().columns),
      "a tile cannot have a padded layout, nor one with XORs that replicates.");
}

}  // namespace

Tile::Tile(const RegisterTile& tile, std::optional<Shape> shape, SourceLocation where) {
  const Builder b = builder_of({tile.values, where});
  const SourceScope scope(b, where);
  require(
      scope,
      tile.team.size(b) == b.options().threads && tile.first_slot == 0 && tile.slots() == tile.layout.slots(),
      "a Tile is spread over the whole block, and this RegisterTile has {} of {} slots in {} of {} threads.",
      tile.slots(), tile.layout.slots(), tile.team.size(b), b.options().threads);
  require(scope, tile.values.type().is_number(), "a tile holds numbers, not {}.",
          tile.values.type().to_string());
  const Shape own = shape.value_or(tile.layout.shape());
  check_shape(b, own, tile.values.type().element);
  check_covers(scope, b, tile.layout, own);
  if (const std::optional<Distribution> layout = Distribution::of(tile.layout)) {
    *this = TileData::in_registers(*layout, own, tile.values);
  } else {
    const Distribution plain = default_layout(b, own);
    *this = TileData::in_registers(plain, own, converted(b, tile.values, tile.layout, plain.layout(), own));
  }
}

Shape Tile::shape() const { return TileData::peek(*this).shape(); }
Scalar Tile::element() const { return TileData::peek(*this).element(); }
Layout Tile::layout() const { return TileData::peek(*this).layout().layout(); }

Tile Tile::convert(const Layout& layout, SourceLocation where) const {
  const SourceScope scope(TileData::of(*this, where)->b, where);
  require(scope, layout.digits().has_value(),
          "a Tile cannot keep a layout with XORs or padding.\n  `registers(layout)` gives its slots in one "
          "with XORs.");
  return {registers(layout, where), shape(), where};
}

RegisterTile Tile::registers(const std::optional<Layout>& layout, SourceLocation where) const {
  TileData& data = *TileData::of(*this, where);
  const SourceScope scope(data.b, where);
  const Layout wanted = layout ? *layout : this->layout();
  check_covers(scope, data.b, wanted, shape());
  if (const std::optional<Distribution> digits = Distribution::of(wanted))
    return {wanted, {}, data.slots(*digits)};
  const Distribution own = data.layout();
  return {wanted, {}, converted(data.b, data.slots(own), own.layout(), wanted, shape())};
}

Value Tile::scalar(SourceLocation where) const {
  TileData& data = *TileData::of(*this, where);
  const Builder& b = data.b;
  const SourceScope scope(b, where);
  require(scope, shape() == Shape{1, 1},
          "only a 1×1 tile is a scalar, and this is {}.\n  Reduce it, or `slice` it.", describe(shape()));
  Timeline& timeline = Timeline::of(b);
  const ir::ValueId slots = Timeline::id_of(data.slots(Distribution({{true, b.options().threads}})));
  ir::ValueId result = slots;
  // An integer is likely to become an address or a loop's bound.
  if (is_integer(element()) && b.target().has(Feature::scalar_registers) &&
      b.options().threads % b.target().wave_size == 0 && !known_integer(timeline.value_of(slots, where))) {
    timeline.record_in(data.mark.region,
                       [&] { result = Timeline::id_of(uniform(timeline.value_of(slots, where))); });
  }
  Value value = timeline.value_of(result, where);
  timeline.declare_uniform(value);
  return value;
}

std::optional<Builder> owner_of(const TileOperand& operand) {
  if (const Tile* tile = operand.tile()) return TileData::peek(*tile).b;
  return operand.scalar()->value() != nullptr ? std::optional(builder_of(*operand.scalar())) : std::nullopt;
}

// The kernel's Var holds a placeholder, since the vector's length is known only once there is a layout.
class detail::TileVariable : public std::enable_shared_from_this<TileVariable> {
 public:
  explicit TileVariable(TilePointer initial) : initial_(std::move(initial)), first_(content_of(initial_)) {}

  [[nodiscard]] const TileData& initial() const { return *initial_; }
  [[nodiscard]] int region() const { return first_.mark.region; }
  [[nodiscard]] Value first_token() const { return token_of(first_); }

  [[nodiscard]] Tile read(const Value& token) {
    const Builder& b = initial_->b;
    const auto slots = [self = shared_from_this(), id = Timeline::id_of(token)](const Distribution& wanted) {
      const TileData& like = *self->initial_;
      const Distribution layout = self->settle(wanted);
      Timeline& timeline = Timeline::of(like.b);
      const Value held = timeline.placeholder(vector_of(like.element(), layout.slots()), like.where);
      timeline.stand_for(Timeline::id_of(held), timeline.value_of(id, like.where));
      return layout == wanted ? held : rearranged(like.b, {layout, like.shape(), held}, wanted, like.shape());
    };
    if (layout_) return TileData::in_registers(*layout_, initial_->shape(), slots(*layout_));
    const auto preferred = [self = shared_from_this()] {
      return self->layout_ ? *self->layout_ : self->initial_->layout();
    };
    return TileData::deferred(b, {initial_->shape(), initial_->element(), TileData::Cost::nothing, slots,
                                  preferred, false, false, initial_->depth() + 1});
  }

  // Gives the token that stands for the tile.
  [[nodiscard]] Value assign(const TilePointer& tile) {
    Content content = content_of(tile);
    if (!layout_ && tile->insistence() > 1) settle(tile->layout());
    if (layout_) {
      Timeline::of(tile->b).stand_for(content.token, tile->slots(*layout_));
    } else {
      // The rest of the body may yet ask for a layout.
      Timeline::of(tile->b).at_region_end([self = shared_from_this(), content](bool is_complete) {
        if (is_complete) fill(content, self->settle(content.tile->layout()));
      });
    }
    return token_of(content);
  }

 private:
  struct Content {
    TilePointer tile;
    Timeline::Mark mark;
    ir::ValueId token;
  };

  static Content content_of(const TilePointer& tile) {
    Timeline& timeline = Timeline::of(tile->b);
    const ir::ValueId token = Timeline::id_of(timeline.placeholder(i32, tile->where));
    timeline.stand_for(token, tile->b.constant(i32, 0));
    return {tile, timeline.mark(), token};
  }

  static Value token_of(const Content& content) {
    return Timeline::of(content.tile->b)
        .value_of(content.token, blamed(content.tile->b, content.tile->where));
  }

  static void fill(const Content& content, const Distribution& layout) {
    Timeline& timeline = Timeline::of(content.tile->b);
    timeline.record_at(content.mark, [&] { timeline.stand_for(content.token, content.tile->slots(layout)); });
  }

  Distribution settle(const Distribution& wanted) {
    if (!layout_) {
      fill(first_, wanted);
      layout_ = wanted;
    }
    return *layout_;
  }

  TilePointer initial_;
  Content first_;
  std::optional<Distribution> layout_;
};

namespace {

const TileData& initial_of(const std::shared_ptr<TileVariable>& variable) {
  if (!variable) fail("this TileVar was moved from.");
  return variable->initial();
}

}  // namespace

TileVar::TileVar(std::shared_ptr<TileVariable> variable, Var token)
    : variable_(std::move(variable)), token_(std::move(token)) {}

TileVar Builder::var(const TileArgument& initial) const {
  const SourceScope scope(*this, initial.where);
  const TilePointer& tile = data_of(initial);
  require(scope, &Recorder::of(tile->b) == recorder_.get(), "the tile from {} belongs to another kernel.",
          tile->where.to_string());
  check_shape(*this, tile->shape(), tile->element());
  auto variable = std::make_shared<TileVariable>(tile);
  Var token = var(variable->first_token());
  return {std::move(variable), std::move(token)};
}

Shape TileVar::shape() const { return initial_of(variable_).shape(); }
Scalar TileVar::element() const { return initial_of(variable_).element(); }

Tile TileVar::value(SourceLocation where) const {
  const Builder& b = initial_of(variable_).b;
  const SourceScope scope(b, where);
  return variable_->read(Call(b, where).get(token_));
}

TileVar& TileVar::operator=(const TileOperand& value) {
  const Builder b = initial_of(variable_).b;
  const SourceScope scope(b, value.where());
  std::ignore = Call(b, value.where()).get(token_);
  const Scalar element = initial_of(variable_).element();
  const Shape shape = initial_of(variable_).shape();
  if (const Tile* given = value.tile()) {
    const Shape own = TileData::of(*given, value.where())->shape();
    require(scope,
            (own.rows == shape.rows || own.rows == 1) && (own.columns == shape.columns || own.columns == 1),
            "a variable of {} cannot take a {} tile.\n  Give its first value the shape that it will have.",
            describe(shape), describe(own));
  }
  const TilePointer tile = TileData::of(as_tile(b, value, shape, element), value.where());
  require(scope, tile->element() == element,
          "a variable of {} cannot take {}.\n  Convert the tile with `cast`.", name_of(element),
          name_of(tile->element()));
  if (Timeline::of(b).region() == variable_->region()) {
    // No branch or loop joins this with the old value, so it is free to have another layout.
    variable_ = std::make_shared<TileVariable>(tile);
    token_ = variable_->first_token();
  } else {
    token_ = variable_->assign(tile);
  }
  return *this;
}

TileVar& TileVar::operator=(const TileVar& other) {
  return *this = TileOperand(other, initial_of(other.variable_).where);
}

TileVar& TileVar::operator+=(const TileOperand& value) {
  return *this = {TileArgument(*this, value.where()) + value, value.where()};
}
TileVar& TileVar::operator-=(const TileOperand& value) {
  return *this = {TileArgument(*this, value.where()) - value, value.where()};
}
TileVar& TileVar::operator*=(const TileOperand& value) {
  return *this = {TileArgument(*this, value.where()) * value, value.where()};
}

}  // namespace wavesmith
