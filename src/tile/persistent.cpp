#include "wavesmith/tile/persistent.hpp"

#include "tile/helpers.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith {

using namespace detail;

namespace {

// `last_ticket`, if there is one, is the fetch after which nobody draws again, so whoever gets it resets the
// counter.
Value draw(const Builder& b, const SourceScope& scope, const WorkCounter& counter, const Value& last_ticket) {
  require(scope, counter.counters.type() == pointer_to(i64), "a work counter is a global i64*, not {}.",
          counter.counters.type().to_string());
  require(scope, counter.increment >= 1, "a fetch takes at least one item, not {}.", counter.increment);
  const auto take = [&] {
    const Value place = counter.counters + counter.index;
    Value ticket = b.atomic(AtomicOp::add, place, counter.increment);
    if (!last_ticket.empty()) b.when(ticket == last_ticket, [&] { b.atomic_store(place, 0); });
    return ticket;
  };
  if (counter.taker == Taker::thread) return take();

  const bool whole_waves = b.options().threads % b.target().wave_size == 0;
  if (b.options().threads == b.target().wave_size) {
    Var ticket = b.var(b.constant(i64, 0));
    b.when(b.thread_id() == 0, [&] { ticket = take(); });
    return uniform(shuffle(ticket, 0));
  }
  const Value slot = counter.slot.empty() ? b.shared("work_slot", i64, 1, 8) : counter.slot;
  require(scope, slot.type() == pointer_to(i64, AddressSpace::shared), "the slot is a shared i64*, not {}.",
          slot.type().to_string());
  b.when(b.thread_id() == 0, [&] { b.store(slot, take()); });
  b.barrier();
  const Value ticket = b.load(slot);
  b.barrier();  // Or the first wave could write its next ticket before a slow one has read this.
  return whole_waves ? uniform(ticket) : ticket;
}

}  // namespace

Value fetch_work(const Builder& b, const WorkCounter& counter, SourceLocation where) {
  const SourceScope scope(b, where);
  return draw(b, scope, counter, {});
}

void persistent_loop(const Builder& b, const Operand& count, const std::function<void(Value)>& body,
                     Taker taker) {
  const SourceScope scope(b, count.where());
  const bool by_thread = taker == Taker::thread;
  b.for_range(by_thread ? b.global_thread_id() : cast(b.block_id(), i64), integer(b, count, i64),
              cast(b.grid_size(), i64) * (by_thread ? b.options().threads : 1),
              [&](const Value& item) { call_back(b, body, item); });
}

void persistent_loop(const Builder& b, const Operand& count, const WorkCounter& counter,
                     const std::function<void(Value)>& body) {
  const SourceScope scope(b, count.where());
  const Value items = max(integer(b, count, i64), 0);
  const Value blocks =
      counter.blocks ? integer(b, *counter.blocks, i64)
                     : cast(b.grid_size(0), i64) * cast(b.grid_size(1), i64) * cast(b.grid_size(2), i64);
  // Every taker ends on exactly one fetch that finds nothing.
  const Value takers = blocks * (counter.taker == Taker::thread ? b.options().threads : 1);
  const int increment = std::max(counter.increment, 1);
  const Value last_ticket = (ceil_div(items, increment) + takers - 1) * increment;
  Value first;
  b.while_loop([&] { return (first = draw(b, scope, counter, last_ticket)) < items; },
               [&] {
                 if (increment == 1) return call_back(b, body, first);
                 b.for_range(first, min(first + increment, items),
                             [&](const Value& item) { call_back(b, body, item); });
               });
}

Cell<Value> banded_order(const Operand& index, const Operand& rows, const Operand& columns, int band) {
  const Call call{index, rows, columns};
  const SourceScope scope = call.scope();
  require(scope, band >= 1, "a band has at least one row, not {}.", band);
  const std::vector<Value> counts = call.unify({index, rows, columns});
  const Value exists =
      counts[0] >= 0 && counts[1] > 0 && counts[2] > 0 && counts[0] / max(counts[2], 1) < counts[1];
  const Value per_band =
      checked(counts[2], exists, "there is no tile {} in a grid of {} by {}.", counts) * min(counts[1], band);
  const Value bands_before = counts[0] / per_band;
  const Value within = counts[0] - bands_before * per_band;
  const Value height = min(counts[1] - bands_before * band, band);
  const Value column = within / height;
  return {bands_before * band + (within - column * height), column};
}

Value chiplet_order(const Operand& index, const Operand& count, const Operand& chiplets, int run) {
  const Call call{index, count, chiplets};
  const SourceScope scope = call.scope();
  const Value given = integer(call.builder(), chiplets, i64);
  const std::optional<std::int64_t> known = known_integer(given);
  require(scope, known.value_or(1) >= 1 && run >= 1 && run <= INT32_MAX / known.value_or(1),
          "there cannot be {} chiplets with runs of {}.", known.value_or(1), run);
  const std::vector<Value> counts = call.unify({index, count});
  const Value& id = counts[0];
  if (known == 1) return id;
  const Value ways = checked(cast(given, id.type().element), is_below(given - 1, INT32_MAX / run),
                             fmt::format("there cannot be {{}} chiplets with runs of {}.", run), {given});
  const Value turn = id / ways;
  const Value in_run = turn % run;
  const Value round_start = (turn - in_run) * ways;
  return select(id < counts[1] && counts[1] - round_start >= ways * run,
                round_start + (id - turn * ways) * run + in_run, id);
}

}  // namespace wavesmith
