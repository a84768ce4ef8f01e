// Sorting and top-k. Both compare signed integers that are in the same order as the keys.
#include <algorithm>
#include <bit>
#include <limits>

#include "tile/conversion.hpp"
#include "tile/tile_data.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith {

using namespace detail;

namespace {

// Up to this k, taking the largest k times is cheaper than a sort.
constexpr int most_top_k_rounds = 16;
constexpr int most_exchanged_bytes = 16 << 10;

Scalar signed_of_width(int bits) { return bits == 16 ? i16 : bits == 64 ? i64 : i32; }
Scalar rank_type(Scalar element) { return bit_width(element) == 64 ? i64 : i32; }
std::int64_t highest_of_width(int bits) { return static_cast<std::int64_t>(low_bits(bits - 1)); }

// A negative float's other bits count downward. This is its own inverse.
Tile with_magnitude_flipped(const Tile& bits, int width) {
  return bits ^ ((bits >> (bit_width(bits.element()) - 1)) & highest_of_width(width));
}

// No float has the lowest rank, which would be a NaN's.
Tile ranks_of(const SourceScope& scope, const Tile& keys) {
  const Scalar element = keys.element();
  const int width = bit_width(element);
  require(scope, !is_fp8(element), "{} cannot be sorted.\n  `cast` it to f16 or f32.", name_of(element));
  if (element == u32 || element == u64)
    return bitcast(keys, rank_type(element)) ^ (-highest_of_width(width) - 1);
  if (!is_float(element)) return cast(keys, rank_type(element));
  const Tile bits = cast(bitcast(keys, signed_of_width(width)), rank_type(element));
  return where(keys == keys, with_magnitude_flipped(bits, width),
               highest_of_width(width));  // NOLINT(misc-redundant-expression)
}

Tile keys_of(const Tile& ranks, Scalar element) {
  const int width = bit_width(element);
  if (element == u32 || element == u64) return bitcast(ranks ^ (-highest_of_width(width) - 1), element);
  if (!is_float(element)) return cast(ranks, element);
  return bitcast(cast(with_magnitude_flipped(ranks, width), signed_of_width(width)), element);
}

// The layout itself if bits of the thread's index move along the axis, and else one in which they do.
Distribution with_binary_threads(const Distribution& layout, Shape shape, Axis axis) {
  const auto is_bit = [](const Distribution::Digit& digit) {
    return !digit.is_thread || (digit.count == 2 && is_power_of_two(digit.step));
  };
  if (std::ranges::all_of(layout.digits_along(axis), is_bit)) return layout;
  const int across = layout.threads() & -layout.threads();
  const int down = layout.threads() / across;
  return Distribution({{true, across, axis, 1}, {true, down, other(axis), 1}})
      .repeated(axis, static_cast<int>(ceil_div(along(shape, axis), across)))
      .repeated(other(axis), static_cast<int>(ceil_div(along(shape, other(axis)), down)))
      .trimmed(shape);
}

// A bitonic network. The order of its input does not matter, so the slots are taken to be the low bits of the
// position, which it uses most, and the lanes the next.
class SortingNetwork {
 public:
  // `tiles` are the ranks, and if there are more, the indices that break ties and then the payloads.
  SortingNetwork(const Builder& b, const std::vector<TilePointer>& tiles, Shape shape, Axis axis)
      : b_(b), shape_(shape) {
    const TilePointer leader = leader_of(tiles, shape);
    const Distribution given =
        with_binary_threads(leader ? leader->layout() : default_layout(b, shape), shape, axis);
    const Distribution from = given.with_slots_along(axis);
    const int lines = from.collapsed(axis).slots();
    const int held = from.slots() / lines;
    run_ = static_cast<int>(std::bit_ceil<unsigned>(held));
    std::vector<LayoutDigit> digits = {{false, run_, axis, 1}};
    for (Distribution::Digit digit : from.digits()) {
      if (digit.moves_along(axis)) {
        if (!digit.is_thread) continue;
        digit.weight = run_ << thread_bits_.size();
        thread_bits_.push_back(digit);
      }
      digits.push_back(static_cast<const LayoutDigit&>(digit));
    }
    layout_ = Distribution(digits);
    check_shape(b, {layout_.slots(), layout_.threads()}, tiles[0]->element());

    for (std::size_t i = 0; i < tiles.size(); ++i) {
      const Value slots = reordered(tiles[i]->slots(given, shape), given, from);
      std::vector<Value>& member = members_.emplace_back();
      for (int slot = 0; slot < layout_.slots(); ++slot) {
        const bool exists = slot % run_ < held;
        const int source = slot / run_ * held + (exists ? slot % run_ : 0);
        member.push_back(slots[source]);
        if (i > 1) continue;
        // Padding sorts to the end.
        const Value is_inside =
            exists ? from.is_before(b, source, axis, along(shape, axis)) : b.constant(i1, false);
        member.back() = select(is_inside, member.back(), highest_of_width(bit_width(tiles[i]->element())));
      }
    }
  }

  [[nodiscard]] std::vector<Tile> run() {
    if (!thread_bits_.empty()) Timeline::of(b_).require_whole_block(blamed(b_, here()));
    for (int size = 2; size <= run_ << thread_bits_.size(); size *= 2) {
      // Pairing each position with its mirror image lets every comparison point the same way.
      compare_across(size - 1);
      for (int distance = size / 4; distance > 0; distance /= 2) compare_across(distance);
    }
    std::vector<Tile> tiles;
    for (const std::vector<Value>& member : members_)
      tiles.push_back(TileData::in_registers(layout_, shape_, concat(member)));
    return tiles;
  }

 private:
  using Members = std::vector<std::vector<Value>>;

  [[nodiscard]] Value is_less(const Members& one, int slot, const Members& other, int other_slot) const {
    const Value less = one[0][slot] < other[0][other_slot];
    return less || (one[0][slot] == other[0][other_slot] && one[1][slot] < other[1][other_slot]);
  }

  // The slots of the thread whose index differs in these bits.
  [[nodiscard]] std::vector<Value> of_partner(const std::vector<Value>& own, int bits) const {
    const int threads = layout_.threads();
    std::vector<Value> theirs;
    if (bits < b_.target().wave_size && threads % b_.target().wave_size == 0) {
      for (const Value& value : own) theirs.push_back(shuffle_xor(value, bits));
      return theirs;
    }
    const Scalar element = own[0].type().element;
    const Scalar stored = element == i1 ? u8 : element;
    const int slots = layout_.slots();
    const int length = std::min(run_, 16 / byte_size(stored));
    const int batch =
        std::min(slots, std::max(1, most_exchanged_bytes / (threads * length * byte_size(stored))) * length);
    for (int first = 0; first < slots; first += batch) {
      const Scratch scratch(b_, batch * threads * byte_size(stored));
      const auto place = [&](const Value& thread, int slot) {
        return scratch.pointer(stored) + thread * length + (slot - first) * threads;
      };
      const int end = std::min(slots, first + batch);
      for (int slot = first; slot < end; slot += length)
        b_.store(place(b_.thread_id(), slot), cast(concat(std::span(own).subspan(slot, length)), stored));
      scratch.publish();
      for (int slot = first; slot < end; slot += length) {
        const Value loaded = cast(b_.load(place(b_.thread_id() ^ bits, slot), length), element);
        for (int i = 0; i < length; ++i) theirs.push_back(loaded[i]);
      }
    }
    return theirs;
  }

  // Puts the lesser of positions p and p ^ mask in the lower.
  void compare_across(int mask) {
    int bits = 0;
    int top = 0;
    for (const Distribution::Digit& digit : thread_bits_) {
      if ((mask & digit.weight) != 0) bits |= top = digit.step;
    }
    const Members own = members_;
    Members theirs = own;
    if (bits != 0) {
      for (std::vector<Value>& member : theirs) member = of_partner(member, bits);
    }
    for (int slot = 0; slot < layout_.slots(); ++slot) {
      const int partner = slot ^ (mask & (run_ - 1));
      const Value is_upper = bits != 0 ? (b_.thread_id() & top) != 0 : b_.constant(i1, slot > partner);
      if (own.size() == 1) {
        members_[0][slot] =
            select(is_upper, max(own[0][slot], theirs[0][partner]), min(own[0][slot], theirs[0][partner]));
        continue;
      }
      const Value swaps = bits != 0 ? is_less(theirs, partner, own, slot) ^ is_upper
                                    : is_less(own, std::max(slot, partner), own, std::min(slot, partner));
      for (std::size_t i = 0; i < own.size(); ++i)
        members_[i][slot] = select(swaps, theirs[i][partner], own[i][slot]);
    }
  }

  Builder b_;
  Shape shape_;
  Distribution layout_{{}};
  int run_ = 1;  // The slots of one line, a power of two.
  std::vector<Distribution::Digit> thread_bits_;
  Members members_;
};

// The sorted keys, and with `is_stable` their old indices and the payloads.
std::vector<Tile> sorted_tiles(const TileArgument& keys, const std::vector<Tile>& payloads, bool is_stable,
                               Axis axis, SortOrder order) {
  const Builder& b = data_of(keys)->b;
  const SourceScope scope(b, keys.where);
  const Shape shape = keys.tile.shape();
  const auto in_order = [&](const Tile& ranks) { return order == SortOrder::ascending ? ranks : ~ranks; };
  std::vector<TilePointer> tiles = {data_of(in_order(ranks_of(scope, keys.tile)))};
  if (is_stable) tiles.push_back(data_of(iota(b, shape, axis)));
  for (const Tile& payload : payloads) tiles.push_back(data_of(as_tile(b, payload, shape, i32)));
  std::vector<Tile> results = SortingNetwork(b, tiles, shape, axis).run();
  results[0] = keys_of(in_order(results[0]), keys.tile.element());
  return results;
}

}  // namespace

Tile sort(const TileArgument& keys, Axis axis, SortOrder order) {
  return sorted_tiles(keys, {}, false, axis, order)[0];
}

std::vector<Tile> sort(const TileArgument& keys, const std::vector<Tile>& payloads, Axis axis,
                       SortOrder order) {
  std::vector<Tile> results = sorted_tiles(keys, payloads, !payloads.empty(), axis, order);
  if (!payloads.empty()) results.erase(results.begin() + 1);
  return results;
}

TopK top_k(const TileArgument& x, int k, Axis axis) {
  const Builder& b = data_of(x)->b;
  const SourceScope scope(b, x.where);
  const Scalar element = x.tile.element();
  const int size = along(x.tile.shape(), axis);
  require(scope, k >= 1 && k <= size, "the top k of {} elements needs a k from 1 to {}, not {}.", size, size,
          k);
  const Shape shape = resized(x.tile.shape(), axis, k);
  if (k > most_top_k_rounds) {
    const std::vector<Tile> all = sorted_tiles(x, {}, true, axis, SortOrder::descending);
    return {slice(all[0], {}, shape), slice(all[1], {}, shape)};
  }

  Tile indices = iota(b, x.tile.shape(), axis);
  Tile ranks = ranks_of(scope, x.tile);
  // A narrow rank has room for the index, so that one reduction finds both.
  constexpr int last_index = 0xFFFF;
  const bool is_packed =
      (bit_width(element) < 16 || (bit_width(element) == 16 && element != u16)) && size <= last_index;
  if (is_packed) ranks = ranks << 16 | (last_index - indices);
  const Distribution own = data_of(ranks)->layout();
  ranks = ranks.convert(own.layout());
  const Layout layout = own.trimmed(resized(own.shape(), axis, k)).layout();
  const std::int64_t taken = -highest_of_width(bit_width(ranks.element())) - 1;
  const Tile place = iota(b, shape, axis);
  Tile top;
  Tile top_indices;
  const auto append = [&](Tile& list, int round, const Tile& found) {
    list = round == 0 ? broadcast(found, shape).convert(layout) : where(place == round, found, list);
  };
  for (int round = 0; round < k; ++round) {
    const Tile best = max(ranks, axis);
    append(top, round, best);
    if (is_packed) {
      ranks = where(ranks == best, taken, ranks);
      continue;
    }
    const Tile first = min(where(ranks == best, indices, size), axis);
    append(top_indices, round, first);
    const Tile is_taken = indices == broadcast(first, x.tile.shape()).convert(own.layout());
    ranks = where(is_taken, taken, ranks);
    // A wide integer may have the lowest rank itself.
    if (!is_float(element) && bit_width(element) >= 32) indices = where(is_taken, size, indices);
  }
  if (is_packed) return {keys_of(top >> 16, element), last_index - (top & last_index)};
  return {keys_of(top, element), top_indices};
}

}  // namespace wavesmith
