#include "kernels/attention/items.hpp"

#include "kernels/attention/own_schedule.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

// Takes the lowest digit off a number that is not negative.
Value take_digit(Value& number, const Operand& base) {
  const Value digit = number % base;
  number = number / base;
  return digit;
}

}  // namespace

Value Items::count() const {
  const Value packs = in_.heads / in_.pack * in_.config.slices();
  if (in_.schedule) {
    const Value is_planned = in_.own_units.empty() ? in_.b.constant(i1, true) : in_.own_units == 0;
    return uniform(in_.b.load_if(is_planned, in_.schedule->header + +unit_count)) * packs;
  }
  return cast(in_.q.extents[0], i32) * packs * in_.tiles * in_.splits;
}

Item Items::plain_item() const {
  const Value zero = in_.b.constant(i32, 0);
  return {in_.dense_sequence(zero), zero, zero, zero, {zero, zero}, in_.splits, zero};
}

void Items::place_variable_length(Item& item, const Value& tile) const {
  const Starts queries{in_.b, in_.query_starts, in_.sequences, in_.query_rows};
  const auto [index, first_row] = queries.place_of(tile, in_.config.options.tile_queries, in_.pack);
  item.sequence = packed_sequence(queries, {in_.b, in_.key_starts, in_.sequences, in_.key_rows}, index);
  item.first_row = first_row;
}

Blocks Items::blocks_of(const Item& item, const Value& split) const {
  const TileScores tile = scores(item);
  Blocks ruled = tile.blocks();
  if (!narrows_blocks()) return ruled;
  Blocks own = in_.mask ? in_.mask->trimmed(tile.queries(), ruled) : ruled;
  if (in_.problem.splits_keys) {
    Value each = own.end - own.first;
    const Value extra = take_digit(each, item.splits);
    const Value first = own.first + split * each + min(split, extra);
    own = {first, first + each + cast(split < extra, i32)};
    // The warp-specialised kernels take an item's first and last blocks to be visible.
    if (in_.mask && in_.config.style != AttentionStyle::pipelined)
      own = in_.mask->trimmed(tile.queries(), own);
  }
  const Value has_blocks = own.first < own.end;
  return {select(has_blocks, own.first, ruled.end), select(has_blocks, own.end, ruled.end)};
}

Item Items::at(const Value& index, const Value& count) const {
  const Builder& b = in_.b;
  const AttentionConfig& config = in_.config;
  const Value packs = in_.heads / in_.pack;
  Item item = plain_item();
  // A dense batch goes from its end, since under a causal mask the last queries take longest.
  Value rest = in_.schedule ? index : count - 1 - index;
  Value split = b.constant(i32, 0);
  if (config.slices() > 1) item.first_column = take_digit(rest, config.slices()) * config.tile_values;
  if (in_.schedule) {
    item.first_head = take_digit(rest, packs) * in_.pack;
    Var record =
        b.var(b.load_if(index < count, in_.schedule->units + cast(rest, i64) * record_length, record_length));
    if (!in_.own_units.empty())
      b.when(in_.own_units > 0, [&] { record = OwnSchedule(in_).unit_record(rest); });
    const Value unit = uniform(record);
    split = unit[split_field];
    item.sequence = in_.scheduled_sequence(unit);
    item.first_row = unit[first_row_field];
    item.splits = max(unit[splits_field], 1);
    item.first_part = unit[first_part_field] + split;
  } else {
    if (in_.problem.splits_keys) split = take_digit(rest, in_.splits);
    // A few heads at a time, so that their keys stay in L2.
    const Cell<Value> place =
        banded_order(rest, cast(in_.q.extents[0], i32) * packs, in_.tiles, config.heads_together);
    // A bias for each head is usually larger than the keys, and shared by the batch.
    const bool shares_bias = in_.problem.mask && in_.problem.mask->has_heads;
    const Value batches = cast(in_.q.extents[0], i32);
    item.sequence.index = shares_bias ? place.row % batches : place.row / packs;
    item.first_head = (shares_bias ? place.row / batches : place.row % packs) * in_.pack;
    item.first_row = place.column * config.options.tile_queries;
    item.first_part = item.sequence.index * in_.query_rows * in_.heads * in_.splits + split;
    if (in_.problem.batching == Batching::variable_length) place_variable_length(item, place.column);
  }
  item.blocks = blocks_of(item, split);
  return item;
}

Value Items::is_empty(const Item& item) const { return item.first_row >= item.sequence.queries * in_.pack; }

TileScores Items::scores(const Item& item) const {
  const Value rows =
      min(max(item.sequence.queries * in_.pack - item.first_row, 0), in_.config.options.tile_queries);
  return {in_.scoring, in_.tile_of(item.sequence, item.first_head, item.first_row, rows, in_.pack)};
}

bool Items::narrows_blocks() const { return in_.problem.splits_keys || in_.config.summarizes_mask(); }

std::vector<Value*> Items::noted_fields(Item& item) const {
  Sequence& sequence = item.sequence;
  std::vector<Value*> fields = {&sequence.index, &item.first_head, &item.first_row};
  const auto add_if = [&](bool varies, std::initializer_list<Value*> more) {
    if (varies) fields.insert(fields.end(), more);
  };
  add_if(in_.problem.batching != Batching::dense, {&sequence.query_start, &sequence.queries, &sequence.keys});
  add_if(in_.problem.batching == Batching::variable_length, {&sequence.key_start});
  add_if(in_.config.slices() > 1, {&item.first_column});
  add_if(narrows_blocks(), {&item.blocks.first, &item.blocks.end});
  add_if(in_.problem.splits_keys, {&item.first_part});
  add_if(in_.problem.is_paged(), {&item.splits});
  return fields;
}

int Items::note_length() const {
  Item item;
  return static_cast<int>(noted_fields(item).size());
}

Value Items::note_of(Item item) const {
  std::vector<Value> numbers;
  for (const Value* field : noted_fields(item)) numbers.push_back(*field);
  return concat(numbers);
}

Item Items::item_of(const Value& note) const {
  Item item = plain_item();
  int next = 0;
  for (Value* field : noted_fields(item)) *field = note[next++];
  if (!narrows_blocks()) item.blocks = scores(item).blocks();
  return item;
}

}  // namespace wavesmith::kernels
