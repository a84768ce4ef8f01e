#include "kernels/attention_backward/specialized_items.hpp"

#include "kernels/division.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {

StepCursor::StepCursor(const Builder& b, const PassItem& item)
    : row(b.var(item.first_step_row)), head(b.var(item.first_head)), item_(item) {}

void StepCursor::advance() {
  const Value wraps = head + 1 == item_.first_head + item_.heads;
  head = select(wraps, item_.first_head, head + 1);
  row += select(wraps, item_.row_change, 0);
}

PassItems::PassItems(const BackwardInputs& inputs, const ScoreGradients& gradients, const BackwardPass& pass)
    : in_(inputs),
      gradients_(gradients),
      pass_(pass),
      counters_(in_.b.param("counters", pointer_to(i32))),
      unit_tiles_(in_.b.param("unit_tiles", i32)),
      item_heads_(pass.keeps_keys() ? in_.b.param("item_heads", i32) : in_.b.constant(i32, 1)) {
  static_assert(pass_kept_rows == mask_cell_size);
  if (in_.problem.mask) mask_summary_.emplace(in_.b);
}

bool PassItems::is_triangular() const { return in_.problem.window.after && !in_.problem.is_variable_length; }

PassItem PassItems::item_at(const Value& unit, const Value& rank, const Value& is_reversed) const {
  const Builder& b = in_.b;
  const bool keeps_keys = pass_.keeps_keys();
  const Value first_head = unit * item_heads_;  // Among those of the whole batch.
  const Value batch = first_head / in_.heads;
  const SequenceTile tile = keeps_keys ? in_.key_tile(batch, rank, pass_kept_rows)
                                       : in_.query_tile(batch, unit_tiles_ - 1 - rank, pass_kept_rows);
  PassItem item;
  item.sequence = tile.sequence;
  item.first_row = tile.first_row;
  item.first_head = first_head - batch * in_.heads;
  item.heads = item_heads_;
  item.kv_head = item.first_head / in_.group;
  item.split = keeps_keys ? unit % in_.head_splits : b.constant(i32, 0);

  RowRange rows = keeps_keys ? gradients_.queries_seeing(tile.sequence, tile.first_row, pass_kept_rows)
                             : gradients_.keys_seen(tile.sequence, tile.first_row, pass_kept_rows);
  if (mask_summary_) rows = mask_summary_->trimmed(item, keeps_keys, rows);
  const int height = pass_.step_rows;
  const Value first = quotient_of(rows.begin, height);
  const Value end = select(rows.begin < rows.end, quotient_of(rows.end + (height - 1), height), first);
  item.steps = (end - first) * item.heads;
  // Unless reversed, it starts where all of the unit's tiles have work. The direction orders the sums.
  const Value is_turned = in_.problem.is_batch_invariant ? b.constant(i1, false) : is_reversed;
  const Value goes_down = keeps_keys ? !is_turned : is_turned;
  item.first_step_row = select(goes_down, end - 1, first) * height;
  item.row_change = select(goes_down, b.constant(i32, -height), height);
  return item;
}

void PassItems::for_each(const std::function<void(const PassItem&)>& body) const {
  const Builder& b = in_.b;
  const Value units = in_.batches * in_.heads / item_heads_;
  const Value blocks = b.grid_size();
  const auto run_item = [&](const Value& unit, const Value& rank, const Value& is_reversed) {
    const PassItem item = item_at(unit, rank, is_reversed);
    if (!in_.problem.is_variable_length) return body(item);
    b.when(item.first_row < (pass_.keeps_keys() ? item.sequence.keys : item.sequence.queries),
           [&] { body(item); });
  };
  const auto for_each_ticket = [&](const Value& tickets, const std::function<void(const Value&)>& run) {
    Var ticket = b.var(b.block_id());
    b.while_loop([&] { return ticket < tickets; },
                 [&] {
                   run(ticket);
                   b.when(b.lane_id() == 0,
                          [&] { ticket = b.atomic(AtomicOp::add, counters_ + pass_.counter, 1); });
                   ticket = blocks + shuffle(ticket, 0);
                 });
  };
  if (!is_triangular()) {
    return for_each_ticket(units * unit_tiles_, [&](const Value& ticket) {
      run_item(ticket / unit_tiles_, ticket % unit_tiles_, b.constant(i1, false));
    });
  }

  // Two tiles a block are as much work as a pair, and so can make up for the pairs' uneven end.
  const Value last_units = min(units, (2 * blocks - 1) / unit_tiles_ + 1);
  const Value unit_pairs = quotient_of(unit_tiles_ + 1, 2);
  const Value pairs = (units - last_units) * unit_pairs;
  for_each_ticket(pairs + last_units * unit_tiles_, [&](const Value& ticket) {
    const Value is_pair = ticket < pairs;
    const Value late = max(ticket - pairs, 0);
    const Value unit = select(is_pair, ticket / unit_pairs, units - last_units + late % last_units);
    const Value rank = select(is_pair, ticket % unit_pairs, late / last_units);
    const Value partner = unit_tiles_ - 1 - rank;
    b.for_range(0, 1 + cast(is_pair && partner != rank, i32), [&](const Value& half) {
      run_item(unit, select(half == 0, rank, partner), half == 1 || late >= blocks);
    });
  });
}

std::vector<Value*> PassItems::noted_fields(PassItem& item) const {
  Sequence& sequence = item.sequence;
  std::vector<Value*> fields = {&sequence.index, &item.first_row,      &item.first_head,
                                &item.steps,     &item.first_step_row, &item.row_change};
  if (pass_.keeps_keys()) fields.insert(fields.end(), {&item.kv_head, &item.split});
  if (in_.problem.is_variable_length)
    fields.insert(fields.end(),
                  {&sequence.query_start, &sequence.queries, &sequence.key_start, &sequence.keys});
  return fields;
}

int PassItems::note_length() const {
  PassItem item;
  return static_cast<int>(noted_fields(item).size());
}

Value PassItems::note_of(PassItem item) const {
  std::vector<Value> numbers;
  for (const Value* field : noted_fields(item)) numbers.push_back(*field);
  return concat(numbers);
}

PassItem PassItems::item_of(const Value& note) const {
  const Value zero = in_.b.constant(i32, 0);
  PassItem item;
  item.sequence = {zero, zero, in_.query_rows, zero, in_.key_rows};
  item.heads = item_heads_;
  int next = 0;
  for (Value* field : noted_fields(item)) *field = note[next++];
  return item;
}

}  // namespace wavesmith::kernels
