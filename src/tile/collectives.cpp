// Reductions, scans and histograms. Each goes digit by digit: through a thread's slots, then over lanes by
// shuffles, and then over the other threads through shared memory.
#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "tile/tile_data.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith {

using namespace detail;

namespace {

using Digits = std::vector<Distribution::Digit>;
using Tuple = std::vector<Value>;

// Partial results that would take more shared memory than this go in several rounds.
constexpr int most_partial_bytes = 16 << 10;

bool is_constant(const Value& value) { return Recorder::of(value)->constant_bits(value).has_value(); }

Tuple select_each(const Value& condition, const Tuple& if_true, const Tuple& if_false) {
  Tuple chosen;
  for (std::size_t i = 0; i < if_true.size(); ++i)
    chosen.push_back(select(condition, if_true[i], if_false[i]));
  return chosen;
}

// What another thread has. A constant is the same there.
Tuple moved_by(const Tuple& tuple, const std::function<Value(const Value&)>& move) {
  Tuple moved;
  for (const Value& value : tuple) moved.push_back(is_constant(value) ? value : move(value));
  return moved;
}

// The tiles of a collective, as a tuple in each slot, and how two tuples combine.
class Tuples {
 public:
  // An operation with an `identity` is one of ours. It has one tile, takes vectors too, and gives the same
  // bits either way round.
  Tuples(const std::vector<Tile>& tiles, TupleCombine combine, Tuple identity, SourceLocation where)
      : b(first_of(tiles, where)->b),
        combine_(std::move(combine)),
        identity_(std::move(identity)),
        width_(tiles.size()) {
    const SourceScope scope(b, where);
    std::vector<TilePointer> data;
    for (const Tile& tile : tiles) data.push_back(TileData::of(tile, where));
    shape = common_shape(scope, data);
    const TilePointer leader = leader_of(data, shape);
    layout = leader ? leader->layout() : default_layout(b, shape);
    items.resize(layout.slots());
    for (const TilePointer& tile : data) {
      const Value slots = tile->slots(layout, shape);
      for (int slot = 0; slot < layout.slots(); ++slot) items[slot].push_back(slots[slot]);
    }
  }

  static const TilePointer& first_of(const std::vector<Tile>& tiles, SourceLocation where) {
    if (tiles.empty()) fail(where, "at least one tile is needed.");
    return TileData::of(tiles[0], where);
  }

  [[nodiscard]] const Tuple& identity() const { return identity_; }

  // Makes the slots past `bounds` count for nothing. Without an identity, each tuple gets a flag for that.
  void leave_out_padding(Shape bounds) {
    if (bounds == layout.shape()) return;
    for (int slot = 0; slot < layout.slots(); ++slot) {
      const Value is_inside = layout.is_inside(b, slot, bounds);
      if (identity_.empty()) {
        items[slot].push_back(is_inside);
      } else {
        items[slot] = select_each(is_inside, items[slot], identity_);
      }
    }
  }

  [[nodiscard]] Tuple combine(const Tuple& first, const Tuple& second) const {
    if (!identity_.empty()) return combine_(first, second);
    const bool has_flags = first.size() > width_;
    if (has_flags && known_integer(second.back()) == 0) return first;
    if (has_flags && known_integer(first.back()) == 0) return second;
    const auto values = [&](const Tuple& tuple) {
      return Tuple(tuple.begin(), tuple.begin() + static_cast<std::ptrdiff_t>(width_));
    };
    Tuple result = call_back(b, combine_, values(first), values(second));
    const auto describe = [](const Tuple& tuple) {
      return joined(types_of(tuple), std::mem_fn(&Type::to_string));
    };
    if (types_of(result) != types_of(values(first)))
      Call(b, here()).fail("`combine` takes ({}) twice, and must give the same, not ({}).",
                           describe(values(first)), describe(result));
    if (!has_flags) return result;
    result = select_each(first.back(), select_each(second.back(), result, values(first)), values(second));
    result.push_back(first.back() || second.back());
    return result;
  }

  // Pairwise, which rounds less than a running sum. Neighbours in registers go as vectors, which AMD packs.
  [[nodiscard]] Tuple combine_all(std::vector<Tuple> tuples, bool are_neighbours = false) const {
    while (tuples.size() > 1) {
      const std::size_t half = (tuples.size() + 1) / 2;
      const bool packs = are_neighbours && !identity_.empty() && tuples.size() % 4 == 0;
      for (std::size_t i = 0; half + i < tuples.size(); i += packs ? 2 : 1) {
        if (packs) {
          const auto pair = [&](std::size_t first) {
            return Tuple{concat({tuples[first][0], tuples[first + 1][0]})};
          };
          const Value both = combine(pair(i), pair(half + i))[0];
          tuples[i] = {both[0]};
          tuples[i + 1] = {both[1]};
        } else {
          tuples[i] = combine(tuples[i], tuples[half + i]);
        }
      }
      tuples.resize(half);
    }
    return tuples[0];
  }

  [[nodiscard]] std::vector<Tile> tiles(const Distribution& result_layout, Shape result_shape,
                                        const std::vector<Tuple>& tuples) const {
    std::vector<Tile> results;
    for (std::size_t i = 0; i < width_; ++i) {
      std::vector<Value> slots;
      for (const Tuple& tuple : tuples) slots.push_back(tuple[i]);
      results.push_back(TileData::in_registers(result_layout, result_shape, concat(slots)));
    }
    return results;
  }

  Builder b;
  Shape shape;
  Distribution layout{{}};
  std::vector<Tuple> items;

 private:
  TupleCombine combine_;
  Tuple identity_;
  std::size_t width_;
};

// How partial results pass between the threads that differ in some digits.
struct PartialExchange {
  Digits across;
  Digits merged;    // The threads that differ in these have one partial result between them,
  Value is_writer;  // which this says who writes.
  Digits sharing;   // Those that differ in these, some of `merged`, each read a part of the results.
};

// For each item, the tuples of all the threads that it is exchanged with, in their order.
std::vector<std::vector<Tuple>> exchange_partials(const Builder& b, const Distribution& layout,
                                                  const PartialExchange& exchange,
                                                  const std::vector<Tuple>& items) {
  Digits kept;
  for (const Distribution::Digit& digit : layout.digits()) {
    if (digit.is_thread && digit.weight > 0 &&
        std::ranges::count(exchange.across, digit) + std::ranges::count(exchange.merged, digit) == 0)
      kept.push_back(digit);
  }
  const int count = count_of(exchange.across);
  const int wanted = count / count_of(exchange.sharing);
  const Value start = packed_digits(b, kept) * count;
  const Value is_writer = exchange.is_writer && layout.is_owner(b);
  const auto stored_as = [](const Value& value) { return value.type() == i1 ? u8 : value.type().element; };
  const auto bytes_of = [&](const Value& value) {
    return round_up(count_of(kept) * count * byte_size(stored_as(value)), 16);
  };
  int item_bytes = 0;
  for (const Value& value : items[0]) item_bytes += bytes_of(value);
  const std::size_t batch = std::max(1, most_partial_bytes / item_bytes);

  std::vector<std::vector<Tuple>> results(items.size(), std::vector<Tuple>(wanted));
  for (std::size_t first = 0; first < items.size(); first += batch) {
    const std::size_t end = std::min(first + batch, items.size());
    const Scratch scratch(b, static_cast<int>(end - first) * item_bytes);
    const auto for_each_value = [&](const auto& body) {
      int offset = 0;
      for (std::size_t item = first; item < end; ++item) {
        for (const Value& value : items[item])
          body(item, value,
               scratch.pointer(stored_as(value), std::exchange(offset, offset + bytes_of(value))) + start);
      }
    };
    const auto write = [&] {
      for_each_value([&](std::size_t /*item*/, const Value& value, const Value& memory) {
        b.store(memory + packed_digits(b, exchange.across), cast(value, stored_as(value)));
      });
    };
    if (known_integer(is_writer) == 1) {
      write();
    } else {
      b.when(is_writer, write);
    }
    scratch.publish();
    for_each_value([&](std::size_t item, const Value& value, const Value& memory) {
      const int length = std::gcd(wanted, 16 / byte_size(stored_as(value)));
      for (int i = 0; i < wanted; i += length) {
        const Value loaded = b.load(memory + packed_digits(b, exchange.sharing) * wanted + i, length);
        for (int j = 0; j < length; ++j)
          results[item][i + j].push_back(is_constant(value) ? value : cast(loaded[j], value.type().element));
      }
    });
  }
  return results;
}

void combine_over_lanes(const Tuples& tuples, const Digits& lanes, std::vector<Tuple>& items) {
  const Builder& b = tuples.b;
  if (!lanes.empty()) Timeline::of(b).require_whole_block(blamed(b, here()));
  for (const Distribution::Digit& digit : lanes) {
    for (Tuple& own : items) {
      const Tuple partner = moved_by(own, [&](const Value& value) { return shuffle_xor(value, digit.step); });
      if (!tuples.identity().empty()) {
        own = tuples.combine(own, partner);
        continue;
      }
      // Both lanes combine in the same order, so that they agree to the bit.
      const Value is_upper = (b.thread_id() & digit.step) != 0;
      own = tuples.combine(select_each(is_upper, partner, own), select_each(is_upper, own, partner));
    }
  }
}

std::vector<Tile> reduce_tuples(Tuples tuples, std::optional<Axis> axis) {
  const Builder& b = tuples.b;
  Distribution layout = tuples.layout;
  Shape shape = tuples.shape;
  Shape bounds = layout.shape();
  Digits lanes;
  Digits far;
  for (const Axis each : {Axis::column, Axis::row}) {
    if (axis.value_or(each) != each) continue;
    for (const Distribution::Digit& digit : layout.digits_along(each)) {
      if (digit.is_thread) (is_lane_digit(b, digit) ? lanes : far).push_back(digit);
    }
    along(bounds, each) = std::exchange(along(shape, each), 1);
    layout = layout.collapsed(each);
  }
  std::ranges::sort(lanes, {}, &Distribution::Digit::step);
  tuples.leave_out_padding(bounds);

  std::vector<std::vector<Tuple>> groups(layout.slots());
  for (int slot = 0; slot < tuples.layout.slots(); ++slot) {
    const Cell<int> cell = tuples.layout.slot_cell(slot);
    if (cell.row < bounds.rows && cell.column < bounds.columns)
      groups[layout.slot_of(cell)].push_back(tuples.items[slot]);
  }
  std::vector<Tuple> items;
  const bool are_neighbours = tuples.layout.run(axis.value_or(Axis::column)) > 1;
  for (const std::vector<Tuple>& group : groups) items.push_back(tuples.combine_all(group, are_neighbours));
  combine_over_lanes(tuples, lanes, items);
  if (!far.empty()) {
    // A few partial results are quickest to read whole. Many are shared out among the lanes.
    PartialExchange exchange{far, lanes, packed_digits(b, lanes) == 0};
    for (int each = count_of(far); each > 8 && each % 2 == 0 && exchange.sharing.size() < lanes.size();
         each /= 2)
      exchange.sharing.push_back(lanes[exchange.sharing.size()]);
    groups = exchange_partials(b, tuples.layout, exchange, items);
    for (std::size_t i = 0; i < items.size(); ++i) items[i] = tuples.combine_all(groups[i]);
    combine_over_lanes(tuples, exchange.sharing, items);
  }
  return tuples.tiles(layout, shape, items);
}

// A scan goes up through levels, each some neighbouring digits of one kind, and hands prefixes back down.
class Scanner {
 public:
  Scanner(Tuples tuples, Axis axis, Direction direction)
      : tuples_(std::move(tuples)), b_(tuples_.b), is_reversed_(direction == Direction::reverse) {
    for (const Distribution::Digit& digit : tuples_.layout.digits_along(axis)) {
      const Kind kind = !digit.is_thread ? Kind::slots : is_lane_digit(b_, digit) ? Kind::lanes : Kind::far;
      const bool continues = !levels_.empty() && levels_.back().kind == kind &&
                             (kind != Kind::lanes || digit.step == 2 * levels_.back().digits.back().step);
      if (!continues) levels_.push_back({kind});
      levels_.back().digits.push_back(digit);
    }
    // Going forward, the padding comes last, and reaches nothing.
    if (is_reversed_)
      tuples_.leave_out_padding(resized(tuples_.layout.shape(), axis, along(tuples_.shape, axis)));
  }

  [[nodiscard]] std::vector<Tile> run() const {
    std::vector<Tuple> results = tuples_.items;
    if (!levels_.empty()) {
      const std::vector<Prefix> all = prefixes(0, tuples_.items, {}, b_.constant(i1, true));
      std::ranges::transform(all, results.begin(), &Prefix::tuple);
    }
    return tuples_.tiles(tuples_.layout, tuples_.shape, results);
  }

 private:
  enum class Kind : std::uint8_t { slots, lanes, far };
  struct Level {
    Kind kind;
    Digits digits;
  };
  // What comes before an element. An empty tuple is nothing in every thread.
  struct Prefix {
    Tuple tuple;
    std::optional<Value> exists;  // Unset, it does.
  };
  // By slot: each item's prefix within its level, the level's totals, and the slot of each item's total.
  struct Step {
    std::vector<Prefix> local;
    std::vector<Tuple> totals;
    std::vector<int> total_of;
    Value holds_total;
  };

  [[nodiscard]] Prefix only_if(const Value& exists, const Tuple& tuple) const {
    if (tuples_.identity().empty()) return {tuple, exists};
    return {select_each(exists, tuple, tuples_.identity())};
  }

  [[nodiscard]] Prefix join(const Prefix& earlier, const Prefix& later) const {
    if (earlier.tuple.empty()) return later;
    if (later.tuple.empty()) return earlier;
    Prefix both{tuples_.combine(earlier.tuple, later.tuple)};
    if (later.exists) both.tuple = select_each(*later.exists, both.tuple, earlier.tuple);
    if (earlier.exists) both.tuple = select_each(*earlier.exists, both.tuple, later.tuple);
    if (earlier.exists && later.exists) both.exists = *earlier.exists || *later.exists;
    return both;
  }

  // This thread's place among those of a level, in the order of the scan.
  [[nodiscard]] Value position(const Digits& digits) const {
    return is_reversed_ ? count_of(digits) - 1 - packed_digits(b_, digits) : packed_digits(b_, digits);
  }

  void scan_slots(const Digits& digits, const std::vector<Tuple>& items, bool is_inclusive,
                  Step& step) const {
    const int count = count_of(digits);
    for (int first = 0; first < std::ssize(items); ++first) {
      if (items[first].empty() ||
          std::ranges::any_of(digits, [&](const auto& digit) { return digit.of(first) != 0; }))
        continue;
      Prefix running;
      for (int i = 0; i < count; ++i) {
        int slot = first;
        int rest = is_reversed_ ? count - 1 - i : i;
        for (const Distribution::Digit& digit : digits)
          slot += std::exchange(rest, rest / digit.count) % digit.count * digit.step;
        const Prefix before = std::exchange(running, join(running, {items[slot]}));
        step.local[slot] = is_inclusive ? running : before;
        step.total_of[slot] = first;
      }
      step.totals[first] = running.tuple;
    }
  }

  // Hillis and Steele's scan. Unless `shares_totals`, only the last lane has the totals.
  void scan_lanes(const Digits& digits, const std::vector<Tuple>& items, bool is_inclusive,
                  bool shares_totals, Step& step) const {
    Timeline::of(b_).require_whole_block(blamed(b_, here()));
    const int count = count_of(digits);
    const int stride = digits[0].step;
    const auto earlier_by = [&](int distance, const Tuple& tuple) {
      return only_if(position(digits) >= distance, moved_by(tuple, [&](const Value& value) {
                       return (is_reversed_ ? shuffle_down : shuffle_up)(value, distance * stride,
                                                                         count * stride);
                     }));
    };
    const int bits = (count - 1) * stride;
    const Value last_lane = is_reversed_ ? b_.lane_id() & ~bits : b_.lane_id() | bits;
    for (std::size_t slot = 0; slot < items.size(); ++slot) {
      if (items[slot].empty()) continue;
      Tuple running = items[slot];
      for (int distance = 1; distance < count; distance *= 2)
        running = join(earlier_by(distance, running), {running}).tuple;
      step.local[slot] = is_inclusive ? Prefix{running} : earlier_by(1, running);
      step.totals[slot] =
          shares_totals ? moved_by(running, [&](const Value& value) { return shuffle(value, last_lane); })
                        : running;
    }
  }

  void scan_far(const PartialExchange& exchange, const std::vector<Tuple>& items, bool is_inclusive,
                Step& step) const {
    std::vector<Tuple> present;
    std::ranges::copy_if(items, std::back_inserter(present), [](const Tuple& item) { return !item.empty(); });
    std::vector<std::vector<Tuple>> all = exchange_partials(b_, tuples_.layout, exchange, present);
    const Value own = position(exchange.across);
    auto partials = all.begin();
    for (std::size_t slot = 0; slot < items.size(); ++slot) {
      if (items[slot].empty()) continue;
      if (is_reversed_) std::ranges::reverse(*partials);
      Tuple running = partials->front();
      Tuple chosen = running;
      for (int i = 1; i < std::ssize(*partials); ++i) {
        if (!is_inclusive && i > 1) chosen = select_each(own >= i, running, chosen);
        running = tuples_.combine(running, (*partials)[i]);
        if (is_inclusive) chosen = select_each(own >= i, running, chosen);
      }
      step.local[slot] = is_inclusive ? Prefix{chosen} : only_if(own > 0, chosen);
      step.totals[slot] = running;
      ++partials;
    }
  }

  // The first level's prefixes include the items themselves. `merged` are the thread digits of earlier
  // levels.
  [[nodiscard]] std::vector<Prefix> prefixes(std::size_t level, const std::vector<Tuple>& items,
                                             Digits merged, const Value& is_writer) const {
    const auto& [kind, digits] = levels_[level];
    const bool is_last = level + 1 == levels_.size();
    Step step{std::vector<Prefix>(items.size()), std::vector<Tuple>(items.size()),
              std::vector<int>(items.size()), is_writer};
    std::iota(step.total_of.begin(), step.total_of.end(), 0);
    if (kind == Kind::slots) {
      scan_slots(digits, items, level == 0, step);
    } else {
      if (kind == Kind::lanes) {
        scan_lanes(digits, items, level == 0, !is_last && levels_[level + 1].kind != Kind::far, step);
      } else {
        scan_far({digits, merged, is_writer}, items, level == 0, step);
      }
      step.holds_total = is_writer && position(digits) == count_of(digits) - 1;
      merged.insert(merged.end(), digits.begin(), digits.end());
    }
    if (is_last) return step.local;
    const std::vector<Prefix> outer = prefixes(level + 1, step.totals, merged, step.holds_total);
    for (std::size_t slot = 0; slot < items.size(); ++slot) {
      if (!items[slot].empty()) step.local[slot] = join(outer[step.total_of[slot]], step.local[slot]);
    }
    return step.local;
  }

  Tuples tuples_;
  Builder b_;
  bool is_reversed_;
  std::vector<Level> levels_;
};

Tile widened(const TileArgument& x) {
  const Scalar element = data_of(x)->element();
  return bit_width(element) < 32 ? cast(x, is_float(element) ? f32 : i32) : x.tile;
}

Tuples tuples_for(const Tile& x, Value (*combine)(const Operand&, const Operand&), const Value& identity,
                  SourceLocation where) {
  return {{x},
          [combine](const Tuple& first, const Tuple& second) { return Tuple{combine(first[0], second[0])}; },
          {identity},
          where};
}

Tuples addends(const TileArgument& x) {
  const Builder& b = data_of(x)->b;
  const Tile wide = widened(x);
  // Adding -0 changes no float.
  const Value zero =
      is_float(wide.element()) ? b.constant(wide.element(), -0.0) : b.constant(wide.element(), 0);
  return tuples_for(wide, operator+, zero, x.where);
}

// Of a tile that is at least 32 bits wide.
Tile extreme(const Tile& x, std::optional<Axis> axis, bool is_largest, SourceLocation where) {
  const Builder& b = TileData::of(x, where)->b;
  const Scalar type = x.element();
  const std::uint64_t highest = low_bits(bit_width(type) - (is_signed_integer(type) ? 1 : 0));
  const Value identity = is_float(type)
                             ? b.constant(type, std::numeric_limits<double>::quiet_NaN())
                             : Recorder::of(b).constant(
                                   type, is_largest ? ~highest & low_bits(bit_width(type)) : highest, where);
  using Function = Value (*)(const Operand&, const Operand&);
  return reduce_tuples(tuples_for(x, is_largest ? Function{max} : Function{min}, identity, where), axis)[0];
}

// Two plain reductions take fewer instructions than one of pairs.
Tile index_of_extreme(const TileArgument& x, Axis axis, bool is_largest) {
  const Builder& b = data_of(x)->b;
  const SourceScope scope(b, x.where);
  const Tile wide = widened(x);
  const int size = along(wide.shape(), axis);
  const Tile is_extreme = wide == extreme(wide, axis, is_largest, x.where);
  const Tile first = min(where(is_extreme, iota(b, wide.shape(), axis), size), axis);
  return is_float(wide.element()) ? where(first == size, 0, first) : first;  // If all are NaN.
}

}  // namespace

Tile sum(const TileArgument& x, std::optional<Axis> axis) {
  const SourceScope scope(data_of(x)->b, x.where);
  return reduce_tuples(addends(x), axis)[0];
}

Tile max(const TileArgument& x, std::optional<Axis> axis) {
  const SourceScope scope(data_of(x)->b, x.where);
  return cast(extreme(widened(x), axis, true, x.where), x.tile.element());
}

Tile min(const TileArgument& x, std::optional<Axis> axis) {
  const SourceScope scope(data_of(x)->b, x.where);
  return cast(extreme(widened(x), axis, false, x.where), x.tile.element());
}

Tile argmax(const TileArgument& x, Axis axis) { return index_of_extreme(x, axis, true); }
Tile argmin(const TileArgument& x, Axis axis) { return index_of_extreme(x, axis, false); }

std::vector<Tile> reduce(const std::vector<Tile>& tiles, std::optional<Axis> axis,
                         const TupleCombine& combine, SourceLocation where) {
  const SourceScope scope(Tuples::first_of(tiles, where)->b, where);
  return reduce_tuples({tiles, combine, {}, where}, axis);
}

std::vector<Tile> scan(const std::vector<Tile>& tiles, Axis axis, const TupleCombine& combine,
                       Direction direction, SourceLocation where) {
  const SourceScope scope(Tuples::first_of(tiles, where)->b, where);
  return Scanner({tiles, combine, {}, where}, axis, direction).run();
}

Tile cumsum(const TileArgument& x, Axis axis, Direction direction) {
  const SourceScope scope(data_of(x)->b, x.where);
  return Scanner(addends(x), axis, direction).run()[0];
}

Tile histogram(const TileArgument& x, int bins, std::optional<Axis> axis) {
  const Builder& b = data_of(x)->b;
  const SourceScope scope(b, x.where);
  require(scope, is_integer(x.tile.element()),
          "a histogram counts integers, not {}.\n  Work out each element's bin, and `cast` it.",
          name_of(x.tile.element()));
  require(scope, bins > 0, "a histogram has at least one bin, not {}.", bins);
  const Shape shape = axis ? resized(x.tile.shape(), *axis, bins) : Shape{1, bins};
  check_shape(b, shape, i32);
  const Tile values = widened(x).convert(x.tile.layout());
  const Axis across = axis.value_or(Axis::column);
  const Shape lines = resized(shape, across, 1);
  const Tile line_starts = iota(b, lines, other(across)) * bins;
  const Tile counters = line_starts + iota(b, shape, across);

  const Scratch scratch(b, shape.rows * shape.columns * 4);
  const Value memory = scratch.pointer(i32);
  store(b, memory, counters, 0);
  scratch.publish();
  const Tile is_counted = cast(values, bit_width(values.element()) == 64 ? u64 : u32) < bins;
  atomic(b, AtomicOp::add, memory, line_starts + cast(values, i32), 1, {.mask = is_counted},
         {.scope = Scope::block});
  scratch.publish();
  const Tile counts = load(b, memory, counters);
  return counts.convert(counts.layout());
}

}  // namespace wavesmith
