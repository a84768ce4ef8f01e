#include "tile/tile_data.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "tile/conversion.hpp"

namespace wavesmith::detail {
namespace {

// A longer chain of recipes is recorded at once, so that neither that nor its destruction runs out of stack.
constexpr int deepest_recipe = 48;

// The longest run, up to `most`, that divides the rows and leaves no thread idle.
int useful_run(const Builder& b, Shape shape, int most) {
  const auto share =
      static_cast<unsigned>(ceil_div(std::int64_t{shape.rows} * shape.columns, b.options().threads));
  return std::gcd(shape.columns, std::min(most, static_cast<int>(std::bit_ceil(share))));
}

}  // namespace

std::string describe(Shape shape) { return fmt::format("{}×{}", shape.rows, shape.columns); }

void check_shape(const Builder& b, Shape shape, Scalar element) {
  const SourceScope scope(b, here());
  require(scope, shape.rows > 0 && shape.columns > 0,
          "a tile has at least one row and column, and cannot be {}.", describe(shape));
  const int threads = b.options().threads;
  const Target& target = b.target();
  const int registers = std::min(target.max_registers_per_thread, target.registers_per_unit / threads);
  const int most = std::min(Type::max_length, registers * 4 / byte_size(element));
  const std::int64_t share = ceil_div(std::int64_t{shape.rows} * shape.columns, threads);
  require(scope, share <= most,
          "a {} tile of {} is too large for the registers: each of the {} threads would hold {} elements, "
          "and on {} "
          "it can hold {}.\n  Loop over smaller tiles{}.",
          describe(shape), name_of(element), threads, share, target.name, most,
          registers == target.max_registers_per_thread && threads < target.max_threads
              ? ", or give the block more threads"
              : "");
}

void request_run(const Builder& b, Shape shape, int length) {
  Timeline::Run& run = Timeline::of(b).runs[shape.columns];
  if (!run.is_settled) run.length = std::max(run.length, useful_run(b, shape, length));
}

Distribution default_layout(const Builder& b, Shape shape) {
  const int threads = b.options().threads;
  const auto [entry, is_new] = Timeline::of(b).runs.try_emplace(shape.columns);
  if (is_new) entry->second.length = useful_run(b, shape, 4);
  entry->second.is_settled = true;
  const int run = entry->second.length;
  const int chunks = shape.columns / run;

  // Of the ways that take the fewest slots, the one with the fewest threads in a row that still cover a cache
  // line. Those need the fewest steps to reduce a row.
  std::optional<Distribution> best;
  const Distribution block({{true, threads}});
  std::vector<int> choices;
  for (const Distribution::Digit& digit : block.digits()) choices.push_back(digit.step);
  choices.push_back(threads);
  for (const int across : choices) {
    if (across < std::min({chunks, threads, std::max(8, 32 / run)})) continue;
    const int down = threads / across;
    const Distribution layout(
        {{true, across, Axis::column, run},
         {true, down, Axis::row, 1},
         {false, run, Axis::column, 1},
         {false, static_cast<int>(ceil_div(chunks, across)), Axis::column, run * across},
         {false, static_cast<int>(ceil_div(shape.rows, down)), Axis::row, down}});
    if (!best || layout.slots() < best->slots()) best = layout;
  }
  return best.value_or(block).trimmed(shape);
}

TileData::TileData(Builder builder, Plan plan)
    : b(std::move(builder)), where(blamed(b, here())), mark(Timeline::of(b).mark()), plan_(std::move(plan)) {}

Tile TileData::deferred(const Builder& b, Plan plan) {
  // What costs nothing may never be in registers as a whole.
  check_shape(b, plan.shape, plan.cost == Cost::nothing && !is_float(plan.element) ? u8 : plan.element);
  Tile tile;
  tile.data_ = std::make_shared<TileData>(b, std::move(plan));
  tile.witness_ = Timeline::of(b).placeholder(i32, tile.data_->where);
  if (tile.data_->depth() <= deepest_recipe) return tile;
  const Distribution layout = tile.data_->layout();
  return in_registers(layout, tile.shape(), tile.data_->slots(layout));
}

Tile TileData::in_registers(const Distribution& layout, Shape shape, const Value& slots) {
  const Builder b = builder_of(slots);
  Recorder::of(b).check_usable(slots, blamed(b, here()));
  Tile tile = deferred(b, {.shape = shape, .element = slots.type().element, .cost = Cost::conversion});
  tile.data_->versions_.push_back({layout, Timeline::id_of(slots), tile.data_->mark.time});
  return tile;
}

const TilePointer& TileData::of(const Tile& tile, SourceLocation where) {
  if (tile.empty()) fail(where, "this Tile is empty: nothing was ever assigned to it.");
  const Call call(tile.data_->b, where);
  call.recorder().check_recording(call.where());
  call.recorder().check_usable(tile.witness_, call.where());
  return tile.data_;
}

const TileData& TileData::peek(const Tile& tile) {
  if (tile.empty()) fail("this Tile is empty: nothing was ever assigned to it.");
  return *tile.data_;
}

Distribution TileData::layout() const {
  if (is_placed()) return versions_.front().layout;
  return plan_.preferred ? plan_.preferred() : default_layout(b, shape());
}

int TileData::insistence() const {
  if (is_placed()) return cost() == Cost::conversion ? 5 : 3;
  if (plan_.insists) return cost() == Cost::conversion ? 4 : 2;
  return plan_.preferred ? 1 : 0;
}

TileData::Plan TileData::derived_plan() {
  Plan plan{.shape = shape(),
            .element = element(),
            .cost = cost(),
            .insists = insistence() > 1,
            .depth = depth() + 1};
  if (insistence() > 0) plan.preferred = [self = shared_from_this()] { return self->layout(); };
  return plan;
}

const TileData::Version* TileData::usable_version(const Distribution* layout) const {
  const auto found =
      std::ranges::find_if(versions_, [&, now = Timeline::of(b).now()](const Version& version) {
        return version.time <= now && (layout == nullptr || version.layout == *layout);
      });
  return found == versions_.end() ? nullptr : &*found;
}

Value TileData::make(const Distribution& layout) {
  Timeline& timeline = Timeline::of(b);
  if (const Version* version = usable_version(nullptr); version != nullptr && cost() != Cost::nothing) {
    const PlacedTile placed{version->layout, shape(), timeline.value_of(version->slots, where)};
    // A row or a column is small, so the cache still has it.
    if (cost() == Cost::conversion || std::min(shape().rows, shape().columns) > 1)
      return rearranged(b, placed, layout, shape());
    if (std::optional<Value> same = renamed(b, placed, layout)) return *std::move(same);
  }
  const SourceScope outside(b, std::nullopt);
  const SourceScope own(b, where);
  if (!plan_.reads_memory || timeline.is_in_the_past()) return plan_.recipe(layout);
  ir::ValueId made = 0;
  timeline.record_at(mark, [&] { made = Timeline::id_of(plan_.recipe(layout)); });
  return timeline.value_of(made, where);
}

Value TileData::slots(const Distribution& layout) {
  Timeline& timeline = Timeline::of(b);
  if (const Version* version = usable_version(&layout)) return timeline.value_of(version->slots, where);
  const SourceScope scope(b, where);
  require(
      scope, layout.slots() <= Type::max_length,
      "this needs {} elements of a {} tile in each thread, which is too many for the registers.\n  Loop over "
      "smaller tiles.",
      layout.slots(), describe(shape()));
  const bool is_first_read = plan_.reads_memory && versions_.empty();
  const auto record = [&] {
    const ir::ValueId made = Timeline::id_of(make(layout));
    versions_.push_back({layout, made, timeline.now()});
  };
  if (timeline.is_in_the_past() || is_first_read) {
    timeline.record_at(mark, record);
  } else {
    timeline.record_in(mark.region, record);
  }
  return timeline.value_of(versions_.back().slots, where);
}

Value TileData::slots(const Distribution& layout, Shape whole) {
  Distribution own = layout;
  for (const Axis axis : {Axis::row, Axis::column}) {
    if (along(shape(), axis) < along(whole, axis)) own = own.collapsed(axis);
  }
  return reordered(slots(own), own, layout);
}

Shape common_shape(const SourceScope& scope, const std::vector<TilePointer>& tiles) {
  Shape shape{1, 1};
  for (const TilePointer& tile : tiles) {
    require(scope, &Recorder::of(tile->b) == &Recorder::of(tiles[0]->b),
            "the tiles from {} and {} belong to different kernels.", tiles[0]->where.to_string(),
            tile->where.to_string());
    for (const Axis axis : {Axis::row, Axis::column}) {
      const int size = along(tile->shape(), axis);
      int& common = along(shape, axis);
      require(scope, size == common || size == 1 || common == 1,
              "tiles of {} do not broadcast: along each axis, the sizes must be equal or 1.\n  Give them the "
              "same "
              "shape, or `transpose`, `slice` or `reshape` one.",
              joined(tiles, [](const TilePointer& each) { return describe(each->shape()); }));
      common = std::max(common, size);
    }
  }
  return shape;
}

TilePointer leader_of(const std::vector<TilePointer>& tiles, Shape shape) {
  TilePointer leader;
  for (const TilePointer& tile : tiles) {
    if (tile->shape() == shape && tile->insistence() > (leader ? leader->insistence() : 0)) leader = tile;
  }
  return leader;
}

Scratch::Scratch(const Builder& b, int bytes) : b_(b) {
  Timeline& timeline = Timeline::of(b);
  const std::vector<ir::SharedArray>& arrays = Recorder::of(b).function().shared_arrays;
  const SourceLocation where = blamed(b, here());
  timeline.require_whole_block(where);
  outer_use_ = timeline.scratch_in_use;
  // A few small users get arrays of their own, which saves the barriers between them.
  if (bytes <= 512 && arrays.size() < 16) {
    array_ = static_cast<int>(arrays.size());
    b.shared(fmt::format("tile_partials_{}", array_), u8, bytes,
             std::max(16, static_cast<int>(std::bit_floor<unsigned>(bytes))));
  } else {
    if (!timeline.scratch_array) {
      b.shared("tile_scratch", u8, 16, 1024);
      timeline.scratch_array = static_cast<int>(arrays.size()) - 1;
    }
    array_ = *timeline.scratch_array;
    offset_ = round_up(outer_use_, 1024);
    timeline.grow_array(array_, offset_ + bytes, where);
    timeline.scratch_in_use = offset_ + bytes;
  }
  timeline.begin_writes({array_}, where);
}

Scratch::~Scratch() {
  Timeline& timeline = Timeline::of(b_);
  timeline.scratch_in_use = outer_use_;
  timeline.end_reads({array_});
}

Value Scratch::pointer(Scalar element, int byte_offset) const {
  const Value bytes =
      Call(b_, here()).value(ir::Opcode::shared_array, {}, pointer_to(u8, AddressSpace::shared), {array_});
  return bitcast(bytes + (offset_ + byte_offset), pointer_to(element, AddressSpace::shared));
}

SharedTile Scratch::tile(const SharedFormat& format, int byte_offset) const {
  return Unchecked::placed(resolved(format, blamed(b_, here())), pointer(format.element, byte_offset));
}

}  // namespace wavesmith::detail
