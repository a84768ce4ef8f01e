#include "tile/conversion.hpp"

#include <algorithm>

#include "tile/tile_data.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::detail {
namespace {

// Beyond this many shuffles, vector accesses to shared memory are cheaper.
constexpr int most_shuffles = 32;
// A larger tile goes through shared memory in several rounds.
constexpr int most_staged_bytes = 32 << 10;

bool contains(Shape shape, Cell<int> cell) {
  return cell.row >= 0 && cell.row < shape.rows && cell.column >= 0 && cell.column < shape.columns;
}

Value contains(Shape shape, const Cell<Value>& cell) {
  return cast(cell.row, u32) < shape.rows && cast(cell.column, u32) < shape.columns;
}

void note_conversion(const Builder& b, const char* method) {
  Recorder::of(b).function().conversions.push_back({blamed(b, here()), method});
}

// The cells of a layout's places, with or without digits.
struct Places {
  int threads;
  int slots;
  std::function<Cell<int>(int thread, int slot)> on_host;
  std::function<Cell<Value>(int slot)> on_device;
  Value is_owner;
};

Places places_of(const Builder& b, const Distribution& layout) {
  std::vector<Cell<int>> threads(layout.threads());
  std::vector<Cell<int>> slots(layout.slots());
  for (int thread = 0; thread < layout.threads(); ++thread) threads[thread] = layout.thread_cell(thread);
  for (int slot = 0; slot < layout.slots(); ++slot) slots[slot] = layout.slot_cell(slot);
  return {layout.threads(), layout.slots(),
          [=](int thread, int slot) {
            return Cell<int>{threads[thread].row + slots[slot].row,
                             threads[thread].column + slots[slot].column};
          },
          [slots, own = layout.thread_cell(b)](int slot) {
            return Cell<Value>{own.row + slots[slot].row, own.column + slots[slot].column};
          },
          layout.is_owner(b)};
}

Places places_of(const Builder& b, const Layout& layout) {
  const auto on_device = [=](int slot) {
    return Unchecked::element_at(layout, b.thread_id(), b.constant(i32, slot));
  };
  const Cell<Value> first = on_device(0);
  const bool replicates = layout.threads() * layout.slots() > layout.shape().rows * layout.shape().columns;
  return {layout.threads(), layout.slots(),
          [=](int thread, int slot) { return Unchecked::element_at(layout, thread, slot); }, on_device,
          replicates ? Unchecked::place_of(layout, first.row, first.column).thread == b.thread_id()
                     : b.constant(i1, true)};
}

// How one side of a conversion reaches the copy of the source that lies in shared memory.
class StagedSide {
 public:
  struct Staging {
    Shape shape;
    Axis contiguous;
    int pitch;

    template <typename T>
    [[nodiscard]] T offset(const Cell<T>& cell) const {
      return along(cell, other(contiguous)) * pitch + along(cell, contiguous);
    }
  };

  StagedSide(const Builder& b, Places places, Shape shape, CellMap source, Staging staging, int longest)
      : b_(b),
        places_(std::move(places)),
        shape_(shape),
        source_(std::move(source)),
        staging_(staging),
        length_(longest) {
    for (int thread = 0; thread < places_.threads; ++thread) {
      for (int slot = 0; slot < places_.slots; ++slot) {
        const Cell<int> cell = places_.on_host(thread, slot);
        const Cell<int> from = source_.on_host(cell);
        offsets_.push_back(contains(shape, cell) && contains(staging.shape, from) ? staging.offset(from)
                                                                                  : none);
      }
    }
    while (!allows(length_)) length_ /= 2;
  }

  [[nodiscard]] int length() const { return length_; }

  // Calls `access(slot, is_wanted, offset)` for each vector that some thread has in [begin, end).
  void visit(int begin, int end, const std::function<void(int, const Value&, const Value&)>& access) const {
    for (int slot = 0; slot < places_.slots; slot += length_) {
      int existing = 0;
      int within = 0;
      for (int thread = 0; thread < places_.threads; ++thread) {
        const int offset = offsets_[thread * places_.slots + slot];
        existing += offset != none ? 1 : 0;
        within += offset >= begin && offset < end ? 1 : 0;
      }
      if (within == 0) continue;
      const Cell<Value> cell = places_.on_device(slot);
      const Cell<Value> from = source_.on_device(cell);
      const Value offset = staging_.offset(from) - begin;
      Value is_wanted = b_.constant(i1, true);
      if (existing < places_.threads) is_wanted = contains(shape_, cell) && contains(staging_.shape, from);
      if (within < existing) is_wanted = is_wanted && cast(offset, u32) < end - begin;
      access(slot, is_wanted, offset);
    }
  }

 private:
  static constexpr int none = -1;

  [[nodiscard]] bool allows(int length) const {
    if (places_.slots % length != 0) return false;
    for (int i = 0; i < std::ssize(offsets_); ++i) {
      const int first = offsets_[i - i % length];
      if (first == none ? offsets_[i] != none : first % length != 0 || offsets_[i] != first + i % length)
        return false;
    }
    return true;
  }

  Builder b_;
  Places places_;
  Shape shape_;
  CellMap source_;
  Staging staging_;
  int length_;
  std::vector<int> offsets_;  // By thread and slot.
};

Value through_shared_memory(const Builder& b, const Value& slots, const Places& from, Shape from_shape,
                            const Places& to, Shape shape, const CellMap& source, Axis contiguous) {
  if (slots.type().element == i1)
    return cast(through_shared_memory(b, cast(slots, u8), from, from_shape, to, shape, source, contiguous),
                i1);
  note_conversion(b, "shared memory");
  const Scalar element = slots.type().element;
  const int size = byte_size(element);
  const int unit = 16 / size;
  // An odd number of 16-byte units spreads the rows over the banks.
  const int width = along(from_shape, contiguous);
  const int pitch = width < unit ? width : (static_cast<int>(ceil_div(width, unit)) | 1) * unit;
  const StagedSide::Staging staging{from_shape, contiguous, pitch};
  const StagedSide writer(b, from, from_shape, {}, staging, unit);
  const StagedSide reader(b, to, shape, source, staging, unit);

  const int total = round_up(along(from_shape, other(contiguous)) * pitch, unit);
  const auto rounds = ceil_div(std::int64_t{total} * size, most_staged_bytes + most_staged_bytes / 8);
  const int window = round_up(static_cast<int>(ceil_div(total, rounds)), unit);
  std::vector<Value> parts(to.slots / reader.length());
  for (int begin = 0; begin < total; begin += window) {
    const Scratch scratch(b, window * size);
    const Value memory = scratch.pointer(element);
    writer.visit(begin, begin + window, [&](int slot, const Value& is_wanted, const Value& offset) {
      b.store_if(is_wanted && from.is_owner, memory + offset, slice(slots, slot, writer.length()));
    });
    scratch.publish();
    reader.visit(begin, begin + window, [&](int slot, const Value& is_wanted, const Value& offset) {
      Value& part = parts[slot / reader.length()];
      const Value loaded = b.load_if(is_wanted, memory + offset, reader.length());
      part = part.empty() ? loaded : select(is_wanted, loaded, part);
    });
  }
  for (Value& part : parts) {
    if (part.empty()) part = slice(concat(std::vector(reader.length(), slots[0])), 0, reader.length());
  }
  return concat(parts);
}

// Where a slot of the result comes from, over all threads.
struct SlotSources {
  std::vector<int> slots;
  bool crosses_lanes = false;
};

// Nothing if an element must come from another wave.
std::optional<std::vector<SlotSources>> sources_in_wave(const Builder& b, const PlacedTile& from,
                                                        const Distribution& to, Shape shape,
                                                        const CellMap& source) {
  const int wave_size = b.options().threads % b.target().wave_size == 0 ? b.target().wave_size : 1;
  // A place is the sum of what its row, its column and the digits that replicate contribute.
  Cell<std::vector<Place<int>>> places;
  for (const Axis axis : {Axis::row, Axis::column}) {
    for (Cell<int> cell; along(cell, axis) < along(from.shape, axis); ++along(cell, axis))
      along(places, axis).push_back({from.layout.thread_of(cell, 0), from.layout.slot_of(cell)});
  }
  std::vector<Cell<int>> slot_cells(to.slots());
  for (int slot = 0; slot < to.slots(); ++slot) slot_cells[slot] = to.slot_cell(slot);

  std::vector<SlotSources> sources(to.slots());
  for (int thread = 0; thread < to.threads(); ++thread) {
    const Cell<int> own = to.thread_cell(thread);
    const int copy = from.owners_only ? 0 : from.layout.thread_of({}, thread);
    for (int slot = 0; slot < to.slots(); ++slot) {
      const Cell<int> cell{own.row + slot_cells[slot].row, own.column + slot_cells[slot].column};
      const Cell<int> wanted = source.on_host(cell);
      if (!contains(shape, cell) || !contains(from.shape, wanted)) continue;
      const Place<int> row = places.row[wanted.row];
      const Place<int> column = places.column[wanted.column];
      const int holder = copy + row.thread + column.thread;
      if (holder / wave_size != thread / wave_size) return std::nullopt;
      SlotSources& found = sources[slot];
      found.crosses_lanes = found.crosses_lanes || holder != thread;
      if (std::ranges::count(found.slots, row.slot + column.slot) == 0)
        found.slots.push_back(row.slot + column.slot);
    }
  }
  return sources;
}

Value within_waves(const Builder& b, const PlacedTile& from, const Distribution& to, const CellMap& source,
                   const std::vector<SlotSources>& sources) {
  const Places places = places_of(b, to);
  const Value like = from.owners_only ? b.constant(i32, 0) : b.thread_id();
  std::vector<Value> elements;
  for (const auto& [slots, crosses_lanes] : sources) {
    if (slots.size() <= 1 && !crosses_lanes) {
      elements.push_back(from.slots[slots.empty() ? 0 : slots[0]]);
      continue;
    }
    const Cell<Value> cell = source.on_device(places.on_device(static_cast<int>(elements.size())));
    const Value wanted = from.layout.slot_of(b, cell);
    Value element;
    for (const int slot : slots) {
      const Value candidate =
          crosses_lanes ? shuffle(from.slots[slot], from.layout.thread_of(b, cell, like)) : from.slots[slot];
      element = element.empty() ? candidate : select(wanted == slot, candidate, element);
    }
    elements.push_back(element);
  }
  return concat(elements);
}

}  // namespace

Value reordered(const Value& slots, const Distribution& from, const Distribution& to) {
  if (from == to) return slots;
  std::vector<Value> elements(to.slots());
  for (int slot = 0; slot < to.slots(); ++slot) elements[slot] = slots[from.slot_of(to.slot_cell(slot))];
  return concat(elements);
}

std::optional<Value> renamed(const Builder& b, const PlacedTile& from, const Distribution& to) {
  const auto sources = sources_in_wave(b, from, to, from.shape, {});
  const auto is_free = [](const SlotSources& found) {
    return found.slots.size() <= 1 && !found.crosses_lanes;
  };
  if (!sources || !std::ranges::all_of(*sources, is_free)) return std::nullopt;
  return within_waves(b, from, to, {}, *sources);
}

Value rearranged(const Builder& b, const PlacedTile& from, const Distribution& to, Shape shape,
                 const CellMap& source) {
  if (const auto sources = sources_in_wave(b, from, to, shape, source)) {
    int shuffles = 0;
    int selects = 0;
    for (const auto& [slots, crosses_lanes] : *sources) {
      shuffles += crosses_lanes ? static_cast<int>(slots.size()) : 0;
      selects += std::max(0, static_cast<int>(slots.size()) - 1);
    }
    if (shuffles <= most_shuffles && selects <= most_shuffles + 3 * to.slots()) {
      if (shuffles + selects > 0) note_conversion(b, shuffles > 0 ? "shuffles" : "registers");
      if (shuffles > 0) Timeline::of(b).require_whole_block(blamed(b, here()));
      return within_waves(b, from, to, source, *sources);
    }
  }
  const auto vector_length = [&](Axis axis) {
    return from.layout.with_slots_along(axis).run(axis) + to.with_slots_along(axis).run(axis);
  };
  const bool is_column_major =
      from.shape.columns == 1 || vector_length(Axis::row) > vector_length(Axis::column);
  const Axis contiguous = is_column_major && from.shape.rows > 1 ? Axis::row : Axis::column;
  const Distribution writer = from.layout.with_slots_along(contiguous);
  const Distribution reader = to.with_slots_along(contiguous);
  return reordered(through_shared_memory(b, reordered(from.slots, from.layout, writer), places_of(b, writer),
                                         from.shape, places_of(b, reader), shape, source, contiguous),
                   reader, to);
}

Value converted(const Builder& b, const Value& slots, const Layout& from, const Layout& to, Shape shape) {
  return through_shared_memory(b, slots, places_of(b, from), shape, places_of(b, to), shape, {},
                               Axis::column);
}

}  // namespace wavesmith::detail
