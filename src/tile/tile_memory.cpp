// Loads, stores and atomics of tile values.
#include <algorithm>
#include <numeric>
#include <utility>

#include "tile/conversion.hpp"
#include "tile/tile_data.hpp"
#include "tile/tile_rules.hpp"
#include "wavesmith/builder/amd.hpp"
#include "wavesmith/tile/register_math.hpp"

namespace wavesmith {

using namespace detail;

namespace {

// A tile whose accesses would cover fewer adjacent bytes than this is converted. The first cache makes up for
// more in a load than in a store.
constexpr int least_loaded_run = 16;
constexpr int least_stored_run = 32;

std::size_t mixed(std::size_t hash, std::size_t code) {
  return hash == 0 ? 0 : (hash * 0x9E3779B97F4A7C15 + code * 2) | 1;
}

// A store may be meant to replace what a load of the same shape has read, even through another parameter.
// Accesses with the same `placement` deal memory out to a tile's cells in the same way. With 0, it is
// unknown.
void note_tile_access(const Builder& b, AddressSpace space, Shape shape, const Distribution& layout,
                      std::size_t placement, bool is_store) {
  const std::int64_t size = std::int64_t{shape.rows} << 32 | shape.columns;
  Timeline::Memory memory{-(size * 2 + (space == AddressSpace::shared ? 1 : 0)), placement};
  for (const Distribution::Digit& digit : layout.digits()) {
    if (!digit.is_thread) break;
    const std::size_t code =
        (std::size_t{1} * digit.weight << 12 | digit.count << 1) + static_cast<int>(digit.axis);
    memory.owners = digit.weight == 0 ? 0 : mixed(memory.owners, code);
  }
  if (is_store) return Timeline::of(b).begin_writes(memory, blamed(b, here()));
  Timeline::of(b).end_reads(memory);
}

// The addresses of a tile's elements, and which of them exist.
class TileAddresses {
 public:
  // Adjacent slots that one instruction moves.
  struct Piece {
    Value is_wanted;
    Value pointer;
    Value buffer_offset;  // In the pointer's place, and masked already.
  };

  TileAddresses(const Builder& b, const TensorParam& tensor, TensorIndex index, Shape shape,
                const TileAccessOptions& options)
      : TileAddresses(b, tensor.data, shape, options) {
    const SourceScope scope(b, here());
    const TensorFormat& format = tensor.format;
    const Cell<int> axes = axes_of(scope, format.rank, index, options);
    for (int axis = 0; axis < format.rank; ++axis) {
      const Value& extent = tensor.extents.at(axis);
      const Value& stride = tensor.strides.at(axis);
      const Axis own = axis == axes.row ? Axis::row : Axis::column;
      const bool is_tiled = axis == along(axes, own);
      const Value shift = integer(b, is_tiled ? along(options.shift, own) : 0, i64);
      require_uniform(b, shift, "shift");
      if (const Tile* coordinates = index[axis].tile()) {
        gathers_.push_back({operand(*coordinates), shift, stride, extent});
        continue;
      }
      const int size = is_tiled ? along(shape, own) : 1;
      const Value place = integer(b, *index[axis].scalar(), i64);
      require_uniform(b, place, "index");
      if (size > 1) {
        check_no_wrap(*index[axis].scalar(), place, size);
        // A column counts as the last axis but one, as it would in a matrix.
        note_placement(format.rank == 1 && own == Axis::row ? 2 : format.rank - axis, own, shift, size);
      }
      const Value start = place * size + shift;
      const bool is_contiguous = axis == format.contiguous_axis;
      // Tiles at small constant places along a row share their base, and the 64-bit step of their bounds.
      const std::int64_t known = known_integer(start).value_or(-1);
      const bool is_near = size > 1 && known >= 0 && known < 1 << 24;
      if (is_near && is_contiguous) {
        skipped_ = static_cast<int>(known);
      } else {
        base_ = base_ + start * stride;
      }
      if (size == 1) {
        exists_ = exists_ && is_below(start, extent);
        continue;
      }
      // The largest power of two that is known to divide the start.
      const int step = static_cast<int>(std::gcd<std::int64_t>(size, known_integer(shift).value_or(1)));
      Side& side = along(sides_, own);
      side.stride = stride;
      side.reach = is_contiguous ? 1 : axis >= format.rank - 2 ? format.max_pitch : std::nullopt;
      if (is_contiguous) {
        contiguous_ = own;
        longest_ = std::gcd(std::gcd(step, format.extent_multiple),
                            std::min(16, format.alignment) / byte_size(format.element));
      }
      if (step == size && is_contiguous && format.extent_multiple % size == 0) {
        exists_ = exists_ && is_below(start, extent);
      } else if (is_near) {
        side.count = cast(min(extent, INT32_MAX), i32) - known;
      } else if (const Value* given = index[axis].scalar()->value();
                 given != nullptr && given->type() == i32 && known_integer(shift) == 0 &&
                 is_power_of_two(size)) {
        // Counting in tiles leaves only 32-bit steps in a loop.
        const Value whole = cast(min(cast(extent, u64) / size, INT32_MAX), u32);
        const Value at = cast(*given, u32);
        side.count = select(at < whole, size, select(at == whole, cast(extent, i32) & (size - 1), 0));
      } else if (step == size || Recorder::of(b).is_never_negative(start)) {
        side.count = select(is_below(start, extent), cast(min(extent - start, size), i32), 0);
      } else {
        const Value first = cast(min(max(-start, 0), size), i32);
        side.first = first;
        side.count = cast(min(max(extent - start, 0), size), i32) - first;
      }
    }
    const auto varies = [&](const TilePointer& tile) {
      return along(tile->shape(), contiguous_.value_or(Axis::column)) > 1;
    };
    if (std::ranges::any_of(operands_, varies)) longest_ = 1;
  }

  TileAddresses(const Builder& b, const Value& pointer, const Tile& offsets, Shape shape,
                const TileAccessOptions& options)
      : TileAddresses(b, pointer, shape, options) {
    require(
        SourceScope(b, here()),
        !options.axes && known_integer(options.shift.row) == 0 && known_integer(options.shift.column) == 0,
        "`shift` and `axes` are for a tensor, and this is a pointer.\n  Add to the offsets.");
    gathers_.push_back({operand(offsets), b.constant(i64, 0), b.constant(i64, 1)});
  }

  [[nodiscard]] Shape shape() const { return shape_; }
  [[nodiscard]] Scalar element() const { return base_.type().element; }
  [[nodiscard]] const std::vector<TilePointer>& operands() const { return operands_; }

  void request_vectors() const {
    if (contiguous_) request_run(b_, flipped(shape_, contiguous_ == Axis::row), longest_);
  }

  [[nodiscard]] Distribution coalesced_layout() const {
    if (contiguous_ == Axis::row) return default_layout(b_, flipped(shape_)).transposed();
    return default_layout(b_, shape_);
  }

  // The same cells in each thread, in the order in which `locate` takes them.
  [[nodiscard]] Distribution ordered(const Distribution& layout) const {
    return contiguous_ ? layout.with_slots_along(*contiguous_) : layout;
  }

  [[nodiscard]] int length(const Distribution& layout) const {
    return contiguous_ ? std::min(longest_, ordered(layout).run(*contiguous_)) : 1;
  }

  // Whether a wave would touch memory in runs of fewer bytes than this, and often enough to repay a
  // conversion.
  [[nodiscard]] bool is_scattered(const Distribution& layout, int bytes) const {
    if (!contiguous_ || shape_.rows * shape_.columns < 4 * layout.threads()) return false;
    const auto run = [&](const Distribution& each) {
      return each.wave_run(*contiguous_, length(each), b_.target().wave_size) * byte_size(element());
    };
    return run(layout) < bytes && run(layout) < run(coalesced_layout());
  }

  // One for each `length` slots of `ordered(layout)`.
  [[nodiscard]] std::vector<Piece> locate(const Distribution& layout, int length, const Value& takes_part,
                                          bool may_use_buffer) const {
    const Distribution order = ordered(layout);
    const auto slots_of = [&](const TilePointer& tile) {
      return reordered(tile->slots(layout, shape_), layout, order);
    };
    const Value mask = mask_ ? slots_of(mask_) : Value();
    std::vector<Value> coordinates;
    for (const Gather& gather : gathers_) coordinates.push_back(slots_of(gather.coordinates));
    const Cell<Value> own = order.thread_cell(b_);
    const bool is_buffer = may_use_buffer && uses_buffer();

    std::vector<Piece> pieces;
    for (int slot = 0; slot < order.slots(); slot += length) {
      const Cell<int> step = order.slot_cell(slot);
      const Cell<Value> further{b_.constant(i32, step.row), b_.constant(i32, step.column)};
      const Value is_unmasked = mask_ ? mask[slot] : b_.constant(i1, true);
      const Cell<Value> is_inside{this->is_inside(order, slot, Axis::row),
                                  this->is_inside(order, slot, Axis::column)};
      Piece& piece = pieces.emplace_back(
          Piece{exists_ && takes_part && is_inside.row && is_inside.column && is_unmasked});
      if (is_buffer) {
        // The buffer's size masks the tile as a whole, and the end of a single run.
        Value is_kept = is_unmasked;
        for (const Axis axis : {Axis::row, Axis::column}) {
          if (!is_one_run() || axis != contiguous_) is_kept = is_kept && along(is_inside, axis);
        }
        const int size = byte_size(element());
        const Value first = select(takes_part, offset_of(own, u32) * size, amd::out_of_range);
        piece.buffer_offset =
            select(is_kept, first + (offset_of(further, u32) + skipped_) * size, amd::out_of_range);
        continue;
      }
      piece.pointer = base_ + offset_of(own, i64);
      for (std::size_t i = 0; i < gathers_.size(); ++i) {
        const Value coordinate = cast(coordinates[i][slot], i64) + gathers_[i].shift;
        piece.pointer = piece.pointer + coordinate * gathers_[i].stride;
        if (gathers_[i].extent)
          piece.is_wanted = piece.is_wanted && is_below(coordinate, *gathers_[i].extent);
      }
      piece.pointer = piece.pointer + (offset_of(further, i64) + skipped_);
    }
    return pieces;
  }

  void note_access(const Distribution& layout, bool is_store) const {
    const Type type = base_.type();
    for (const AddressSpace space : {AddressSpace::global, AddressSpace::shared}) {
      if (type.is_pointer(space))
        note_tile_access(b_, space, shape_, layout, gathers_.empty() ? placement_ : 0, is_store);
    }
  }

  [[nodiscard]] amd::BufferResource buffer() const {
    Value bytes = b_.constant(u32, amd::out_of_range);
    if (const Axis axis = contiguous_.value_or(Axis::column); is_one_run()) {
      // A clamp on both sides would take a vector instruction, and the size must be in a scalar register.
      const Value size = b_.constant(i32, along(shape_, axis));
      const Value end = along(sides_, axis).count.value_or(size) + skipped_;
      bytes = min(cast(end, u32), cast(size + skipped_, u32)) * byte_size(element());
    }
    return {base_, select(exists_, bytes, 0)};
  }

 private:
  // One of the tile's axes, if it runs along one of the tensor's.
  struct Side {
    std::optional<Value> stride;
    std::optional<std::int64_t> reach = 0;  // The most that the stride can be, if it is known.
    // The cells that are inside the tensor. Unset, they start at 0 and are all. With no `first`, the count
    // may be negative, or pass the tile's size.
    std::optional<Value> first;
    std::optional<Value> count;
  };
  struct Gather {
    TilePointer coordinates;
    Value shift;
    Value stride;
    std::optional<Value> extent;
  };

  TileAddresses(const Builder& b, const Value& pointer, Shape shape, const TileAccessOptions& options)
      : b_(b), shape_(shape), base_(Call(b, here()).get(pointer)), exists_(b.constant(i1, true)) {
    const SourceScope scope(b, here());
    require(scope, base_.type().is_pointer(), "a pointer is needed here, not {}.", base_.type().to_string());
    check_shape(b, shape, element());
    require_uniform(b, base_, "pointer");
    require_uniform(b, options.fill, "fill");
    if (const Tile* mask = options.mask.tile()) {
      mask_ = operand(*mask, true);
    } else {
      exists_ = b.constant(i1, *options.mask.scalar());
      require_uniform(b, exists_, "mask");
    }
  }

  void check_no_wrap(const Operand& given, const Value& place, int size) {
    if (given.value() != nullptr && bit_width(given.value()->type().element) < 64) return;
    const std::int64_t most = (std::int64_t{1} << 62) / size;
    base_ = checked(
        base_, place >= -most && place <= most,
        fmt::format("the index {{}} is too large: it counts tiles of {} elements, and must be within ±{}.",
                    size, most),
        {place});
  }

  // The index has no part in it, since tiles at two indices are the same or apart.
  void note_placement(int axis_from_end, Axis own, const Value& shift, int size) {
    placement_ = mixed(placement_, axis_from_end * 2 + static_cast<int>(own));
    if (const std::optional<std::int64_t> known = known_integer(shift)) {
      placement_ = mixed(placement_, (*known % size + size) % size);
    } else if (Recorder::of(b_).is_at_top_level()) {
      placement_ = mixed(placement_, std::size_t{1} * size + Timeline::id_of(shift));
    } else {
      placement_ = 0;  // It may change from one pass of a loop to the next.
    }
  }

  TilePointer operand(const Tile& tile, bool is_mask = false) {
    const SourceScope scope(b_, here());
    std::ignore = as_tile(b_, tile, shape_, i32);  // It must broadcast.
    require(scope, !is_mask || tile.element() == i1, "a mask is of i1, not {}.\n  Compare it with 0.",
            name_of(tile.element()));
    require(scope, is_mask || is_integer(tile.element()), "a tile of coordinates holds integers, not {}.",
            name_of(tile.element()));
    return operands_.emplace_back(TileData::of(tile, here()));
  }

  // The tensor's axes for the tile's rows and columns, or -1. It leaves one entry in `index` for each axis.
  Cell<int> axes_of(const SourceScope& scope, int rank, TensorIndex& index,
                    const TileAccessOptions& options) const {
    const bool is_column = shape_.columns == 1 && shape_.rows > 1;
    if (rank == 1 && index.size() == 2) {
      const auto is_zero = [&](int entry) {
        return index[entry].scalar() != nullptr && known_integer(*index[entry].scalar()) == 0;
      };
      const int unused = is_column || (shape_.rows == 1 && shape_.columns == 1 && !is_zero(0)) ? 1 : 0;
      if (is_zero(unused)) index.erase(index.begin() + unused);
    }
    require(scope, std::ssize(index) == rank,
            "this tensor has {} {}, and the index has {} {}.\n  Give one entry for each axis.", rank,
            rank == 1 ? "axis" : "axes", index.size(), index.size() == 1 ? "entry" : "entries");
    if (rank == 1) {
      require(scope, index[0].tile() != nullptr || is_column || shape_.rows == 1,
              "a tensor of one axis is a row or a column, and has no {} tile.", describe(shape_));
      require(scope, !options.axes, "`axes` names two axes of the tensor, and this has only one.");
      const bool runs_down = is_column || (shape_ == Shape{1, 1} && known_integer(options.shift.row) != 0);
      require(scope, known_integer(runs_down ? options.shift.column : options.shift.row) == 0,
              "this tensor of one axis is a {}, so it has no {} to shift by.\n  Give `shift` as {}.",
              runs_down ? "column" : "row", runs_down ? "columns" : "rows", runs_down ? "(n, 0)" : "(0, n)");
      return runs_down ? Cell<int>{0, -1} : Cell<int>{-1, 0};
    }
    const auto [row, column] = options.axes.value_or(Cell<int>{-2, -1});
    require(scope,
            std::min(row, column) >= -rank && std::max(row, column) < rank && (row - column) % rank != 0,
            "`axes` names two different axes of the tensor, which has {}, and cannot be ({}, {}).", rank, row,
            column);
    return {(row + rank) % rank, (column + rank) % rank};
  }

  [[nodiscard]] Value offset_of(const Cell<Value>& cell, Scalar type) const {
    Value offset = b_.constant(type, 0);
    for (const Axis axis : {Axis::row, Axis::column}) {
      if (const std::optional<Value>& stride = along(sides_, axis).stride)
        offset = offset + cast(along(cell, axis), type) * cast(*stride, type);
    }
    return offset;
  }

  [[nodiscard]] Value is_inside(const Distribution& layout, int slot, Axis axis) const {
    const Side& side = along(sides_, axis);
    const int size = along(shape_, axis);
    const int step = along(layout.slot_cell(slot), axis);
    if (!side.count || step >= size) return layout.is_before(b_, slot, axis, size);
    const Value own = along(layout.thread_cell(b_), axis);
    if (side.first) return cast(own + (step - *side.first), u32) < cast(*side.count, u32);
    if (const auto count = known_integer(*side.count))
      return layout.is_before(b_, slot, axis, static_cast<int>(std::clamp<std::int64_t>(*count, 0, size)));
    const bool overhangs = step + along(layout.last_thread_cell(), axis) >= size;
    // With the step on the uniform side, a thread needs no register for it.
    return own < (overhangs ? min(*side.count, size) : *side.count) - step;
  }

  [[nodiscard]] bool is_one_run() const {
    return contiguous_ && along(shape_, other(*contiguous_)) == 1 && !along(sides_, *contiguous_).first;
  }

  [[nodiscard]] bool uses_buffer() const {
    if (!b_.target().has(Feature::buffer_instructions) || !gathers_.empty()) return false;
    std::int64_t farthest = 16 + std::int64_t{skipped_} * byte_size(element());
    for (const Axis axis : {Axis::row, Axis::column}) {
      const std::int64_t reach = along(sides_, axis).reach.value_or(amd::out_of_range);
      farthest +=
          (along(shape_, axis) - 1) * std::min<std::int64_t>(reach, amd::out_of_range) * byte_size(element());
    }
    return farthest <= amd::out_of_range;
  }

  Builder b_;
  Shape shape_;
  Value base_;
  int skipped_ = 0;  // Elements from the base to the tile.
  Value exists_;     // What is the same for all the elements.
  Cell<Side> sides_;
  std::vector<Gather> gathers_;
  TilePointer mask_;
  std::vector<TilePointer> operands_;
  std::optional<Axis> contiguous_;
  std::size_t placement_ = 1;  // For `note_tile_access`.
  int longest_ = 1;            // The most elements that one access may move.
};

// By words where it can, so that narrow elements stay packed.
Value filled_unless(const Value& is_wanted, const Value& loaded, const Value& fill) {
  const Type type = loaded.type();
  if (Recorder::of(fill)->constant_bits(fill) == 0 || known_integer(is_wanted) == 1) return loaded;
  const Type words =
      type.bytes() % 4 == 0 && bit_width(type.element) < 32 ? vector_of(u32, type.bytes() / 4) : type;
  return bitcast(
      select(is_wanted, bitcast(loaded, words), bitcast(builder_of(fill).constant(type, fill), words)), type);
}

Tile load_from(const Builder& b, const TileAddresses& from, const Operand& given_fill) {
  const Value fill = b.constant(from.element(), given_fill);
  const auto read = [=](const Distribution& layout) {
    const int length = from.length(layout);
    std::vector<Value> parts;
    for (const TileAddresses::Piece& piece : from.locate(layout, length, b.constant(i1, true), true)) {
      Value loaded = b.constant(vector_of(from.element(), length), fill);
      if (known_integer(piece.is_wanted) != 0) {
        loaded = piece.pointer.empty() ? amd::buffer_load(from.buffer(), piece.buffer_offset, length)
                                       : b.load_if(piece.is_wanted, piece.pointer, length);
      }
      parts.push_back(filled_unless(piece.is_wanted, loaded, fill));
    }
    from.note_access(layout, false);
    return reordered(concat(parts), from.ordered(layout), layout);
  };
  from.request_vectors();
  TileData::Plan plan{.shape = from.shape(),
                      .element = from.element(),
                      .cost = TileData::Cost::reload,
                      .insists = true,
                      .reads_memory = true};
  plan.preferred = [from] {
    const TilePointer leader = leader_of(from.operands(), from.shape());
    return leader && leader->insistence() > 2 ? leader->layout() : from.coalesced_layout();
  };
  plan.recipe = [=](const Distribution& layout) {
    if (std::min(from.shape().rows, from.shape().columns) == 1 ||
        !from.is_scattered(layout, least_loaded_run))
      return read(layout);
    const Distribution coalesced = from.coalesced_layout();
    return rearranged(b, {coalesced, from.shape(), read(coalesced)}, layout, from.shape());
  };
  for (const TilePointer& tile : from.operands()) plan.depth = std::max(plan.depth, tile->depth() + 1);
  return TileData::deferred(b, std::move(plan));
}

// The values of a store, cast, and in a layout that memory takes well.
PlacedTile outgoing(const Builder& b, const TileAddresses& to, const TileOperand& values) {
  Timeline::of(b).require_whole_block(blamed(b, here()));
  const TilePointer tile = data_of(cast(as_tile(b, values, to.shape(), to.element()), to.element()));
  std::vector<TilePointer> tiles = to.operands();
  tiles.insert(tiles.begin(), tile);
  to.request_vectors();
  const TilePointer leader = leader_of(tiles, to.shape());
  Distribution layout = leader && leader->insistence() > 1 ? leader->layout() : to.coalesced_layout();
  if (to.is_scattered(layout, least_stored_run)) {
    if (tile->is_placed()) {
      const RegisterTile longer = with_long_runs({layout.layout(), {}, tile->slots(layout)});
      if (const auto runs = Distribution::of(longer.layout);
          runs && runs != layout && !to.is_scattered(*runs, least_stored_run)) {
        Recorder::of(b).function().conversions.push_back({blamed(b, here()), "shuffles"});
        return {*runs, to.shape(), longer.values};
      }
    }
    layout = to.coalesced_layout();
  }
  return {layout, to.shape(), tile->slots(layout)};
}

void store_to(const Builder& b, const TileAddresses& to, const TileOperand& values) {
  const PlacedTile tile = outgoing(b, to, values);
  const Value slots = reordered(tile.slots, tile.layout, to.ordered(tile.layout));
  const int length = to.length(tile.layout);
  const std::vector<TileAddresses::Piece> pieces =
      to.locate(tile.layout, length, tile.layout.is_owner(b), true);
  to.note_access(tile.layout, true);
  int slot = 0;
  for (const TileAddresses::Piece& piece : pieces) {
    const Value part = slice(slots, std::exchange(slot, slot + length), length);
    if (known_integer(piece.is_wanted) == 0) continue;
    if (piece.pointer.empty()) {
      amd::buffer_store(to.buffer(), piece.buffer_offset, part);
    } else {
      b.store_if(piece.is_wanted, piece.pointer, part);
    }
  }
}

Tile update(const Builder& b, AtomicOp op, const TileAddresses& to, const TileOperand& values,
            const Operand& fill, AtomicOptions ordering) {
  const PlacedTile tile = outgoing(b, to, values);
  const Distribution order = to.ordered(tile.layout);
  const Value slots = reordered(tile.slots, tile.layout, order);
  const int length = op == AtomicOp::add && is_float(to.element()) ? to.length(tile.layout) : 1;
  const std::vector<TileAddresses::Piece> pieces =
      to.locate(tile.layout, length, tile.layout.is_owner(b), false);
  to.note_access(tile.layout, true);
  std::vector<Value> parts;
  for (const TileAddresses::Piece& piece : pieces) {
    Var old = b.var(b.constant(vector_of(to.element(), length), fill));
    const auto apply = [&] {
      old = b.atomic(op, piece.pointer, slice(slots, static_cast<int>(parts.size()) * length, length),
                     ordering);
    };
    if (known_integer(piece.is_wanted) == 1) {
      apply();
    } else if (known_integer(piece.is_wanted) != 0) {
      b.when(piece.is_wanted, apply);
    }
    parts.push_back(old.value());
  }
  // The threads that only replicate an element are told its old value if anything asks for that.
  const PlacedTile olds{order, to.shape(), concat(parts), true};
  return TileData::deferred(
      b, {to.shape(), to.element(), TileData::Cost::conversion,
          [=](const Distribution& layout) { return rearranged(b, olds, layout, olds.shape); },
          [own = order] { return own; }, true});
}

// The shape to which a store's values, coordinates and mask broadcast.
Shape shape_of_access(const SourceScope& scope, TensorIndex operands, const TileOperand& values,
                      const TileAccessOptions& options) {
  operands.push_back(values);
  operands.push_back(options.mask);
  std::vector<TilePointer> tiles;
  for (const TileOperand& operand : operands) {
    if (operand.tile() != nullptr) tiles.push_back(TileData::of(*operand.tile(), operand.where()));
  }
  return common_shape(scope, tiles);
}

// Calls `access(slot, length, is_inside, pointer)` for each vector of a layout whose slots run as memory
// does.
void visit_shared(const Builder& b, const SharedTile& tile, const Distribution& layout,
                  const std::function<void(int, int, const Value&, const Value&)>& access) {
  const Axis contiguous = tile.format().transposed ? Axis::row : Axis::column;
  const int length = std::min(
      {layout.run(contiguous), as_stored(tile).layout().run(), 16 / byte_size(tile.format().element)});
  const Cell<Value> own = layout.thread_cell(b);
  for (int slot = 0; slot < layout.slots(); slot += length) {
    access(slot, length, layout.is_inside(b, slot, tile.format().shape),
           Unchecked::at(tile, own.row, own.column, layout.slot_cell(slot)));
  }
}

Distribution layout_for_shared(const Builder& b, const SharedFormat& format) {
  const Shape stored = flipped(format.shape, format.transposed);
  request_run(b, stored, 16 / byte_size(format.element));
  return format.transposed ? default_layout(b, stored).transposed() : default_layout(b, stored);
}

void note_shared_access(const Builder& b, const SharedFormat& format, const Distribution& layout,
                        bool is_store) {
  note_tile_access(b, AddressSpace::shared, flipped(format.shape, format.transposed),
                   format.transposed ? layout.transposed() : layout, 1, is_store);
}

void store_shared(const Builder& b, const SharedTile& to, const TileArgument& tile, bool may_replace) {
  const SourceScope scope(b, tile.where);
  const SharedFormat& format = to.format();
  const TilePointer data = data_of(cast(as_tile(b, tile, format.shape, format.element), format.element));
  const Distribution layout = data->insistence() > 1 ? data->layout() : layout_for_shared(b, format);
  const Distribution order = layout.with_slots_along(format.transposed ? Axis::row : Axis::column);
  const Value slots = reordered(data->slots(layout), layout, order);
  if (may_replace) note_shared_access(b, format, layout, true);
  visit_shared(b, to, order, [&](int slot, int length, const Value& is_inside, const Value& pointer) {
    b.store_if(is_inside && layout.is_owner(b), pointer, slice(slots, slot, length));
  });
}

}  // namespace

Tile load(const Builder& b, const TensorParam& tensor, const TensorIndex& index, Shape shape,
          const TileAccessOptions& options, SourceLocation where) {
  const SourceScope scope(b, where);
  Tile tile = load_from(b, {b, tensor, index, shape, options}, options.fill);
  if (const TilePointer& data = TileData::of(tile, where); !data->is_placed())
    data->source = {tensor, index, options};
  return tile;
}

void store(const Builder& b, const TensorParam& tensor, const TensorIndex& index, const TileArgument& tile,
           const TileAccessOptions& options) {
  const SourceScope scope(b, tile.where);
  store_to(b, {b, tensor, index, shape_of_access(scope, index, tile, options), options}, tile);
}

Tile atomic(const Builder& b, AtomicOp op, const TensorParam& tensor, const TensorIndex& index,
            const TileArgument& tile, const TileAccessOptions& options, AtomicOptions ordering) {
  const SourceScope scope(b, tile.where);
  return update(b, op, {b, tensor, index, shape_of_access(scope, index, tile, options), options}, tile,
                options.fill, ordering);
}

Tile load(const Builder& b, const Value& pointer, const TileArgument& offsets,
          const TileAccessOptions& options) {
  const SourceScope scope(b, offsets.where);
  return load_from(b, {b, pointer, offsets.tile, shape_of_access(scope, {}, offsets, options), options},
                   options.fill);
}

void store(const Builder& b, const Value& pointer, const TileArgument& offsets, const TileOperand& values,
           const TileAccessOptions& options) {
  const SourceScope scope(b, offsets.where);
  store_to(b, {b, pointer, offsets.tile, shape_of_access(scope, {offsets}, values, options), options},
           values);
}

Tile atomic(const Builder& b, AtomicOp op, const Value& pointer, const TileArgument& offsets,
            const TileOperand& values, const TileAccessOptions& options, AtomicOptions ordering) {
  const SourceScope scope(b, offsets.where);
  return update(b, op,
                {b, pointer, offsets.tile, shape_of_access(scope, {offsets}, values, options), options},
                values, options.fill, ordering);
}

Tile load(const Builder& b, const SharedTile& from, SourceLocation where) {
  const SourceScope scope(b, where);
  std::ignore = Call(b, where).get(from.base());
  const SharedFormat& format = from.format();
  const auto read = [=](const Distribution& layout) {
    const Distribution order = layout.with_slots_along(from.format().transposed ? Axis::row : Axis::column);
    std::vector<Value> parts;
    visit_shared(b, from, order, [&](int /*slot*/, int length, const Value& is_inside, const Value& pointer) {
      parts.push_back(b.load_if(is_inside, pointer, length));
    });
    note_shared_access(b, from.format(), layout, false);
    return reordered(concat(parts), order, layout);
  };
  return TileData::deferred(b, {format.shape, format.element, TileData::Cost::reload, read,
                                [b, format] { return layout_for_shared(b, format); }, true, true});
}

void store(const Builder& b, const SharedTile& to, const TileArgument& tile) {
  store_shared(b, to, tile, true);
}

void detail::store_to_scratch(const Builder& b, const SharedTile& to, const Tile& tile) {
  store_shared(b, to, tile, false);
}

void print(const Builder& b, std::string_view label, const TileArgument& tile) {
  const SourceScope scope(b, tile.where);
  constexpr int columns_per_line = 16;
  const Scalar element = data_of(tile)->element() == i1 ? u8 : tile.tile.element();
  const int rows = tile.tile.shape().rows;
  const int columns = tile.tile.shape().columns;
  std::string name;
  for (const char letter : label) name.append(letter == '%' ? 2 : 1, letter);
  const char* conversion = is_float(element) ? " %g" : is_signed_integer(element) ? " %d" : " %u";

  const Tile placed = tile.tile.convert(tile.tile.layout());
  const Scratch scratch(b, rows * columns * byte_size(element));
  const Value memory = scratch.pointer(element);
  store(b, memory, iota(b, {rows, 1}, Axis::row) * columns + iota(b, {1, columns}, Axis::column), placed);
  scratch.publish();
  const auto print_line = [&](const Value& row, const Value& first, int count) {
    std::string format = name + (columns > columns_per_line ? "[%d, %d:%d] =" : "[%d] =");
    std::vector<Operand> values = {row};
    if (columns > columns_per_line) values.insert(values.end(), {first, first + count});
    for (int i = 0; i < count; ++i) {
      format += conversion;
      values.emplace_back(b.load(memory + (row * columns + first + i)));
    }
    b.printf(format + "\n", values);
  };
  const int rest = columns % columns_per_line;
  b.when(b.thread_id() == 0, [&] {
    b.for_range(b.constant(i32, 0), rows, [&](const Value& row) {
      if (columns > rest) {
        b.for_range(b.constant(i32, 0), columns - rest, columns_per_line,
                    [&](const Value& first) { print_line(row, first, columns_per_line); });
      }
      if (rest > 0) print_line(row, b.constant(i32, columns - rest), rest);
    });
  });
}

}  // namespace wavesmith
