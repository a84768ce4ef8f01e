#include <algorithm>
#include <limits>
#include <utility>

#include "tile/helpers.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/tile_queue.hpp"
#include "wavesmith/tile/widen.hpp"

namespace wavesmith::hopper {

using namespace detail;

namespace {

constexpr int gathering_warps = 4;
// Eight lanes copy 128 bytes of a row, so the warpgroup copies this many rows with one instruction.
constexpr int rows_per_pass = 16;
constexpr std::int64_t no_row = std::numeric_limits<std::int64_t>::min();

SharedFormat gathered_format(const Builder& b, const TensorParam& tensor, Shape shape,
                             const QueueOptions& options, const GatherOptions& gather, SourceLocation where) {
  const SourceScope scope(b, where);
  const Scalar element = gather.element.value_or(tensor.format.element);
  require(scope, options.consumers.first_thread >= warpgroup_threads,
          "the first {} threads fill a `GatherQueue`, so its consumers cannot start at thread {}.",
          warpgroup_threads, options.consumers.first_thread);
  require(
      scope,
      shape.rows > 0 && shape.rows % rows_per_pass == 0 && shape.columns * byte_size(element) % 128 == 0 &&
          byte_size(element) >= byte_size(tensor.format.element),
      "a `GatherQueue` needs a multiple of 16 rows, each a multiple of 128 bytes, and cannot narrow them; "
      "these are {}×{} {}, from {}.",
      shape.rows, shape.columns, name_of(element), name_of(tensor.format.element));
  require(
      scope,
      gather.box_rows == 0 || (gather.box_rows > 0 && gather.box_rows % 8 == 0 &&
                               shape.rows % gather.box_rows == 0 && element == tensor.format.element),
      "a box has a multiple of 8 rows that divides the tile's {}, and is not converted; `box_rows` is {}.",
      shape.rows, gather.box_rows);
  return {element, shape};
}

}  // namespace

GatherQueue::GatherQueue(const Builder& b, const TensorParam& tensor, Shape shape,
                         const QueueOptions& options, const GatherOptions& gather, SourceLocation where)
    : TileQueue(b, tensor, gathered_format(b, tensor, shape, options, gather, where), options,
                gather.box_rows, gathering_warps, where),
      tensor_(tensor),
      gather_(gather) {
  holds_copies_ = gather.is_for_wgmma && tiles_.format().element == tensor.format.element;
  if (holds_copies_ && gather_.box_rows > 0)
    was_copied_ = b.shared("was_copied", i32, options.stages, 4, where);
}

// The first warp announces the bytes of all.
void GatherQueue::publish(const SourceScope& scope, const Value& note, int bytes) {
  b_.wave_barrier();
  b_.when(
      b_.thread_id() == 0,
      [&] {
        write_note(scope, note);
        if (!was_copied_.empty()) b_.store(was_copied_ + stage_, bytes == 0 ? 1 : 0);
        mbarrier_arrive(barriers_ + stage_, bytes);
      },
      [&] { b_.when(b_.lane_id() == 0, [&] { mbarrier_arrive(barriers_ + stage_); }); });
}

// Each row's address is found by one lane of the warp that copies it, and handed round with a shuffle.
void GatherQueue::push_rows(const RowFunction& address, const Operand& columns, const Value& note,
                            SourceLocation where) {
  const SourceScope scope(b_, where);
  const SharedFormat& format = tiles_.format();
  const int length = 16 / byte_size(format.element);
  const bool converts = format.element != tensor_.format.element;
  const Value lane = b_.lane_id();
  std::vector<Value> own_offsets;
  for (int first = 0; first < format.shape.rows; first += warpgroup_threads) {
    const Value row = first + quotient(lane, 4) * rows_per_pass + b_.wave_id() * 4 + remainder(lane, 4);
    const ElementAddress own = call_back(b_, address, min(row, format.shape.rows - 1));
    own_offsets.push_back(select(b_.constant(i1, own.valid), integer(b_, own.offset, i64), no_row));
  }

  const SharedTile tile = Unchecked::stage(tiles_, stage_);
  const Cell<Value> own{quotient(b_.thread_id(), 8), remainder(lane, 8) * length};
  // A batch of loads that are to be converted is in flight at once, and the first during the wait.
  constexpr std::size_t batch = 16;
  std::vector<std::pair<Cell<int>, Value>> loaded;
  bool has_stage = false;
  const auto store_loaded = [&] {
    if (!std::exchange(has_stage, true)) wait_for_free_stage();
    for (const auto& [shift, values] : std::exchange(loaded, {}))
      b_.store(Unchecked::at(tile, own.row, own.column, shift), widen(b_, values, format.element));
  };
  if (!converts) store_loaded();
  for (int row = 0; row < format.shape.rows; row += rows_per_pass) {
    const Value offset = shuffle(own_offsets[row / warpgroup_threads], row / 4 % 32 + quotient(lane, 8));
    const Value exists = offset != no_row;
    const Value source = tensor_.data + select(exists, offset, 0) + own.column;
    for (int column = 0; column < format.shape.columns; column += 8 * length) {
      const Value is_valid = exists && own.column < integer(b_, columns, i32) - column;
      if (!converts) {
        copy_async(Unchecked::at(tile, own.row, own.column, {row, column}), source + column, 16, is_valid,
                   gather_.evict_first);
        continue;
      }
      loaded.emplace_back(Cell<int>{row, column}, b_.load_if(is_valid, source + column, length));
      if (loaded.size() == batch) store_loaded();
    }
  }
  store_loaded();
  if (!converts) {
    mbarrier_await_copies(barriers_ + stage_);
  } else {
    fence_async_proxy(b_);
  }
  publish(scope, note, 0);
  advance();
}

void GatherQueue::push_boxes(const BoxFunction& corner, const Value& note, SourceLocation where) {
  const SourceScope scope(b_, where);
  require(scope, gather_.box_rows > 0, "this queue has no boxes.\n  Set `box_rows`.");
  // A warp issues its lanes' copies one after another, so the boxes are dealt out among the warps.
  const int boxes = tiles_.format().shape.rows / gather_.box_rows;
  const Value box = b_.lane_id() * gathering_warps + b_.wave_id();
  const Value first_row = min(box, boxes - 1) * gather_.box_rows;
  const std::vector<Operand> own_corner = call_back(b_, corner, first_row);
  wait_for_free_stage();
  publish(scope, note, tiles_.format().bytes());
  b_.when(box < boxes, [&] { load_box(own_corner, first_row); });
  advance();
}

void GatherQueue::push_note(const Operand& note) {
  const SourceScope scope(b_, note.where());
  wait_for_free_stage();
  publish(scope, Call(b_, note.where()).get(note, i32), 0);
  advance();
}

}  // namespace wavesmith::hopper
