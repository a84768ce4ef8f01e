// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (SC11).
#include <numbers>
#include <numeric>

#include "tile/conversion.hpp"
#include "tile/tile_data.hpp"
#include "tile/tile_rules.hpp"

namespace wavesmith {

using namespace detail;

namespace {

using RandomWords = std::array<Value, 4>;

Value low_word(const Value& wide) { return cast(wide, u32); }
Value high_word(const Value& wide) { return cast(cast(wide, u64) >> 32, u32); }

// The top 24 bits, which f32 holds exactly.
Value unit_interval(const Value& word, int plus = 0) { return cast((word >> 8) + plus, f32) * 0x1p-24F; }

// Element (row, column) is number column % 4 of what `transform` makes of the counter (column / 4, row).
Tile random_tile(const Builder& b, const Operand& seed, const Cell<Operand>& index, Shape shape,
                 Scalar element, RandomWords (*transform)(const RandomWords&)) {
  const SourceScope scope(b, seed.where());
  check_shape(b, shape, element);
  const bool is_unsigned =
      seed.literal() != nullptr ? seed.literal()->bits_as(u64).has_value() : seed.value()->type() == u64;
  const Value key = is_unsigned ? b.constant(u64, seed) : integer(b, seed, i64);
  const Cell<Value> tile{integer(b, index.row, i64), integer(b, index.column, i64)};
  require_uniform(b, key, "seed");
  for (const Value& entry : {tile.row, tile.column}) require_uniform(b, entry, "index");
  request_run(b, shape, 4);
  const auto recipe = [=](const Distribution& layout) {
    const Distribution order = layout.with_slots_along(Axis::column);
    const int length = std::gcd(std::gcd(order.run(Axis::column), 4), shape.columns);
    const Cell<Value> own = order.thread_cell(b);
    std::vector<Value> elements;
    for (int slot = 0; slot < order.slots(); slot += length) {
      const Cell<int> step = order.slot_cell(slot);
      const Value row = tile.row * shape.rows + cast(own.row + step.row, i64);
      const Value column = tile.column * shape.columns + cast(own.column + step.column, i64);
      const RandomWords words =
          transform(philox({low_word(column >> 2), high_word(column >> 2), low_word(row), high_word(row)},
                           {low_word(key), high_word(key)}));
      for (int i = 0; i < length; ++i) {
        Value chosen = words.at(i);
        for (int first = length; first < 4; first += length)
          chosen = select((low_word(column) & 3) == first, words.at(first + i), chosen);
        elements.push_back(chosen);
      }
    }
    return reordered(concat(elements), order, layout);
  };
  return TileData::deferred(b, {shape, element, TileData::Cost::nothing, recipe});
}

}  // namespace

std::array<Value, 4> philox(const std::array<Value, 4>& counter, const std::array<Value, 2>& key,
                            SourceLocation where) {
  const SourceScope scope(builder_of({counter[0], where}), where);
  for (const Value& word : {counter[0], counter[1], counter[2], counter[3], key[0], key[1]}) {
    require(scope, word.type().is_number() && word.type().element == u32,
            "Philox takes u32, not {}.\n  Convert it with `cast`.", word.type().to_string());
  }
  RandomWords words = counter;
  for (std::uint32_t round = 0; round < 10; ++round) {
    const Value first = cast(words[0], u64) * 0xD2511F53U;
    const Value second = cast(words[2], u64) * 0xCD9E8D57U;
    words = {high_word(second) ^ words[1] ^ (key[0] + round * 0x9E3779B9U), low_word(second),
             high_word(first) ^ words[3] ^ (key[1] + round * 0xBB67AE85U), low_word(first)};
  }
  return words;
}

Tile randint(const Builder& b, const Operand& seed, const Cell<Operand>& index, Shape shape) {
  return random_tile(b, seed, index, shape, u32, [](const RandomWords& words) { return words; });
}

Tile rand(const Builder& b, const Operand& seed, const Cell<Operand>& index, Shape shape) {
  return random_tile(b, seed, index, shape, f32, [](const RandomWords& words) {
    return RandomWords{unit_interval(words[0]), unit_interval(words[1]), unit_interval(words[2]),
                       unit_interval(words[3])};
  });
}

Tile randn(const Builder& b, const Operand& seed, const Cell<Operand>& index, Shape shape) {
  // Box and Muller's transform, of each pair.
  return random_tile(b, seed, index, shape, f32, [](const RandomWords& words) {
    RandomWords normal;
    for (const int first : {0, 2}) {
      const Value radius = sqrt(log(unit_interval(words.at(first), 1)) * -2.0F);
      const Value angle = unit_interval(words.at(first + 1)) * (2 * std::numbers::pi_v<float>);
      normal.at(first) = radius * cos(angle);
      normal.at(first + 1) = radius * sin(angle);
    }
    return normal;
  });
}

}  // namespace wavesmith
