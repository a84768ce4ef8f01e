// Tiles that are functions of their cells, and of other tiles' elements.
#include <algorithm>

#include "tile/tile_data.hpp"
#include "tile/tile_rules.hpp"

namespace wavesmith {

using namespace detail;

namespace {

// An operand of `map`: a tile, or else a scalar.
struct MapInput {
  TilePointer tile;
  std::optional<Operand> scalar;
};

Value checked_result(const Builder& b, const Value& result, int length) {
  const Call call(b, here());
  Value spread = call.spread(call.get(result), length);
  if (!spread.type().is_number() || spread.type().length != length) {
    call.fail("a function of elements must give a number for each, and for {} this gives {}.", length,
              result.type().to_string());
  }
  return spread;
}

// Runs the function in a region that the kernel never gets, which also refuses operands of the wrong types.
Scalar result_type(const Builder& b, const std::vector<MapInput>& inputs, const ElementFunction& function) {
  std::vector<Type> types;
  for (const MapInput& input : inputs) types.emplace_back(input.tile ? input.tile->element() : i32);
  Scalar element = f32;
  Recorder::of(b).record_region(Repetition::once, types, blamed(b, here()),
                                [&](const std::vector<Value>& elements) {
                                  std::vector<Operand> operands;
                                  for (std::size_t i = 0; i < inputs.size(); ++i)
                                    operands.push_back(inputs[i].scalar.value_or(elements[i]));
                                  element = checked_result(b, function(operands), 1).type().element;
                                  return std::vector<Value>();
                                });
  return element;
}

Value with_padding_of_one(const Builder& b, const Value& slots, const Distribution& layout, Shape shape) {
  if (is_float(slots.type().element) || layout.shape() == shape) return slots;
  std::vector<Value> is_inside(layout.slots());
  for (int slot = 0; slot < layout.slots(); ++slot) is_inside[slot] = layout.is_inside(b, slot, shape);
  return select(concat(is_inside), slots, 1);
}

Tile map_two(const TileOperand& a, const TileOperand& b, Value (*function)(const Operand&, const Operand&),
             std::optional<int> divisor = {}) {
  return map({a, b}, [function](const std::vector<Operand>& x) { return function(x[0], x[1]); },
             {true, divisor});
}

}  // namespace

// The demand is a `checked` whose condition is left open. Nothing uses it, so only the Timeline sees it.
void detail::require_uniform(const Builder& b, const Operand& scalar, std::string_view role) {
  if (scalar.value() == nullptr) return;
  const Call call(b, scalar.where());
  Value value = call.get(scalar);
  if (value.type() == i1) value = cast(value, i32);
  if (call.recorder().constant_bits(value)) return;
  const std::string message = fmt::format(
      "a tile's {} must be the same in every thread, and this one depends on the thread.\n  For a number "
      "that "
      "differs between elements, use a tile, such as `iota`.",
      role);
  call.recorder().emit({.opcode = ir::Opcode::checked,
                        .assembly = std::make_shared<const ir::AssemblyText>(ir::AssemblyText{message, {}}),
                        .where = call.where()},
                       {value, Timeline::of(b).placeholder(i1, call.where())}, {value.type()});
}

Tile detail::as_tile(const Builder& b, const TileOperand& operand, Shape shape, Scalar literal_type) {
  if (const Tile* tile = operand.tile()) {
    require(SourceScope(b, operand.where()),
            &Recorder::of(TileData::of(*tile, operand.where())->b) == &Recorder::of(b),
            "this tile belongs to another kernel.");
    return broadcast({*tile, operand.where()}, shape);
  }
  const Operand& scalar = *operand.scalar();
  return full(b, shape, scalar, scalar.literal() != nullptr ? std::optional(literal_type) : std::nullopt);
}

Tile iota(const Builder& b, Shape shape, Axis axis, SourceLocation where) {
  const SourceScope scope(b, where);
  return TileData::deferred(b, {shape, i32, TileData::Cost::nothing, [=](const Distribution& layout) {
                                  const Value first = along(layout.thread_cell(b), axis);
                                  std::vector<Value> indices(layout.slots());
                                  for (int slot = 0; slot < layout.slots(); ++slot)
                                    indices[slot] = first + along(layout.slot_cell(slot), axis);
                                  return concat(indices);
                                }});
}

Tile full(const Builder& b, Shape shape, const Operand& value, std::optional<Scalar> element) {
  const SourceScope scope(b, value.where());
  const Value scalar = element ? b.constant(*element, value) : Call(b, value.where()).get(value);
  require(scope, scalar.type() == scalar.type().element, "a tile is filled with a number, not {}.",
          scalar.type().to_string());
  require_uniform(b, scalar, "value");
  return TileData::deferred(
      b, {shape, scalar.type().element, TileData::Cost::nothing,
          [=](const Distribution& layout) { return Call(b, here()).spread(scalar, layout.slots()); }});
}

Tile zeros(const Builder& b, Shape shape, Scalar element, SourceLocation where) {
  const SourceScope scope(b, where);
  return full(b, shape, Recorder::of(b).constant(element, 0, blamed(b, where)));
}

Tile map(const std::vector<TileOperand>& operands, const ElementFunction& function, MapOptions options) {
  const SourceLocation where = operands.empty() ? here() : operands[0].where();
  std::vector<MapInput> inputs;
  std::vector<TilePointer> tiles;
  for (const TileOperand& operand : operands) {
    if (operand.tile() != nullptr) {
      inputs.push_back({tiles.emplace_back(TileData::of(*operand.tile(), where))});
    } else {
      inputs.push_back({nullptr, *operand.scalar()});
    }
  }
  if (tiles.empty()) fail(where, "at least one operand must be a tile.\n  Make one with `full`.");
  const Builder b = tiles[0]->b;
  const SourceScope scope(b, where);
  require(scope, function != nullptr, "a function is needed here, and this one is empty.");
  for (const MapInput& input : inputs) {
    if (!input.scalar || input.scalar->value() == nullptr) continue;
    const Type type = Call(b, where).get(*input.scalar).type();
    require(scope, type == type.element, "beside a tile, a Value must be one number, not {}.",
            type.to_string());
    require_uniform(b, *input.scalar, "scalar operand");
  }
  const Shape shape = common_shape(scope, tiles);
  const TileData::Recipe recipe = [=](const Distribution& layout) {
    std::vector<Operand> arguments;
    for (const MapInput& input : inputs) {
      if (input.scalar) {
        arguments.push_back(*input.scalar);
        continue;
      }
      const Value slots = input.tile->slots(layout, shape);
      const bool is_divisor = options.divisor == std::ssize(arguments);
      arguments.emplace_back(is_divisor ? with_padding_of_one(b, slots, layout, shape) : slots);
    }
    return checked_result(b, options.is_pure ? function(arguments) : call_back(b, function, arguments),
                          layout.slots());
  };

  const TilePointer leader = leader_of(tiles, shape);
  if (!options.is_pure || (leader && leader->is_placed() && leader->cost() == TileData::Cost::conversion)) {
    check_shape(b, shape, u8);
    const Distribution layout = leader ? leader->layout() : default_layout(b, shape);
    return TileData::in_registers(layout, shape, recipe(layout));
  }
  TileData::Plan plan = leader ? leader->derived_plan() : TileData::Plan{.shape = shape};
  plan.element = result_type(b, inputs, function);
  plan.recipe = recipe;
  for (const TilePointer& tile : tiles) {
    plan.cost = std::max(plan.cost, tile->cost());
    plan.depth = std::max(plan.depth, tile->depth() + 1);
  }
  return TileData::deferred(b, std::move(plan));
}

Tile map(const TileArgument& x, Value (*function)(const Operand&)) {
  if (function == nullptr) fail(x.where, "a function is needed here, and this one is empty.");
  return map({x}, [function](const std::vector<Operand>& operands) { return function(operands[0]); }, {true});
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
#define WAVESMITH_TILE_BINARY(name, ...)                   \
  Tile name(const TileArgument& a, const TileOperand& b) { \
    return map_two(a, b, name __VA_OPT__(, ) __VA_ARGS__); \
  }                                                        \
  Tile name(const Operand& a, const TileArgument& b) {     \
    return map_two(a, b, name __VA_OPT__(, ) __VA_ARGS__); \
  }
#define WAVESMITH_TILE_UNARY(name) \
  Tile name(const TileArgument& x) { return map(x, name); }
// NOLINTEND(bugprone-macro-parentheses)

// clang-format off
WAVESMITH_TILE_BINARY(operator+)  WAVESMITH_TILE_BINARY(operator-)     WAVESMITH_TILE_BINARY(operator*)
WAVESMITH_TILE_BINARY(operator&)  WAVESMITH_TILE_BINARY(operator|)     WAVESMITH_TILE_BINARY(operator^)
WAVESMITH_TILE_BINARY(operator<<) WAVESMITH_TILE_BINARY(operator>>)    WAVESMITH_TILE_BINARY(operator==)
WAVESMITH_TILE_BINARY(operator!=) WAVESMITH_TILE_BINARY(operator<)     WAVESMITH_TILE_BINARY(operator<=)
WAVESMITH_TILE_BINARY(operator>)  WAVESMITH_TILE_BINARY(operator>=)    WAVESMITH_TILE_BINARY(operator&&)
WAVESMITH_TILE_BINARY(operator||) WAVESMITH_TILE_BINARY(operator/, 1)  WAVESMITH_TILE_BINARY(operator%, 1)
WAVESMITH_TILE_BINARY(min)        WAVESMITH_TILE_BINARY(max)           WAVESMITH_TILE_BINARY(pow)
WAVESMITH_TILE_BINARY(mul_hi)     WAVESMITH_TILE_BINARY(fast_divide)

WAVESMITH_TILE_UNARY(operator-)   WAVESMITH_TILE_UNARY(operator~)      WAVESMITH_TILE_UNARY(operator!)
WAVESMITH_TILE_UNARY(abs)         WAVESMITH_TILE_UNARY(popcount)       WAVESMITH_TILE_UNARY(clz)
WAVESMITH_TILE_UNARY(isnan)       WAVESMITH_TILE_UNARY(isinf)          WAVESMITH_TILE_UNARY(floor)
WAVESMITH_TILE_UNARY(ceil)        WAVESMITH_TILE_UNARY(round_even)     WAVESMITH_TILE_UNARY(sqrt)
WAVESMITH_TILE_UNARY(exp2)        WAVESMITH_TILE_UNARY(exp)            WAVESMITH_TILE_UNARY(log)
WAVESMITH_TILE_UNARY(log2)        WAVESMITH_TILE_UNARY(rsqrt)          WAVESMITH_TILE_UNARY(tanh)
WAVESMITH_TILE_UNARY(erf)         WAVESMITH_TILE_UNARY(sin)            WAVESMITH_TILE_UNARY(cos)
WAVESMITH_TILE_UNARY(fast_exp2)   WAVESMITH_TILE_UNARY(fast_sigmoid)   WAVESMITH_TILE_UNARY(fast_exp)
WAVESMITH_TILE_UNARY(fast_log2)   WAVESMITH_TILE_UNARY(fast_log)       WAVESMITH_TILE_UNARY(fast_sqrt)
WAVESMITH_TILE_UNARY(fast_rsqrt)  WAVESMITH_TILE_UNARY(fast_reciprocal)
#undef WAVESMITH_TILE_BINARY
#undef WAVESMITH_TILE_UNARY

Tile fma(const TileArgument& a, const TileOperand& b, const TileOperand& c) {
  // clang-format on
  return map({a, b, c}, [](const std::vector<Operand>& x) { return fma(x[0], x[1], x[2]); }, {true});
}

Tile where(const TileOperand& condition, const TileOperand& if_true, const TileOperand& if_false) {
  return map({condition, if_true, if_false},
             [](const std::vector<Operand>& x) { return select(x[0], x[1], x[2]); }, {true});
}

Tile cast(const TileArgument& x, Scalar to) {
  if (data_of(x)->element() == to) return x.tile;
  return map({x}, [to](const std::vector<Operand>& operands) { return cast(operands[0], to); }, {true});
}

Tile bitcast(const TileArgument& x, Scalar to) {
  const auto same_bytes = [to](const std::vector<Operand>& operands) {
    return bitcast(operands[0], vector_of(to, operands[0].value()->type().length));
  };
  return map({x}, same_bytes, {true});
}

}  // namespace wavesmith
