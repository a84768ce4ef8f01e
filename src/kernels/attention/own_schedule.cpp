#include "kernels/attention/own_schedule.hpp"

#include "wavesmith/builder/streaming.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

// Lengths of a split that are tried, from the one that would fill the units exactly to one that surely fits.
constexpr int tried_lengths = 4;

// Rounds up. f32 is exact for the quotients that matter, and several times as fast as integer division.
Value splits_for(const Value& blocks, const Value& length) {
  return cast(min(max(ceil(fast_divide(blocks, length) - 0.001F), 1), most_chosen_splits), i32);
}

}  // namespace

OwnSchedule::OwnSchedule(const Inputs& in) : in_(in) {
  const Builder& b = in.b;
  const Value lane = b.lane_id(), zero = b.constant(i32, 0);
  const Value exists = lane < in.sequences;
  const Value claimed = b.load_if(exists, in.kv_lengths + lane);
  const Value fits = claimed >= 0 && claimed <= in.kv_capacity;
  b.expect(fits, "sequence {} has a KV length of {}, and its pages allow 0 to {}.",
           {lane, claimed, in.kv_capacity});
  keys_ = select(fits, claimed, 0);
  const Value takes_part = exists && fits;

  const Sequence own{min(lane, in.sequences - 1), zero, b.constant(i32, 1), zero, keys_};
  const Blocks range = TileScores(in.scoring, in.tile_of(own, zero, zero, in.group, in.group)).blocks();
  const Value blocks = select(takes_part, cast(max(range.end - range.first, 1), f32), 0);
  const Value total = wave_reduce(blocks, std::plus<>());

  // Rounding up adds less than a unit to each sequence.
  const auto tried = [&](int i) {
    const Value spare = cast(in.sequences, f32) * (static_cast<float>(i) / (tried_lengths - 1));
    const Value length =
        max(fast_divide(total, cast(in.own_units, f32) - spare), in.config.least_own_blocks());
    return select(takes_part, splits_for(blocks, length), 0);
  };
  splits_ = tried(tried_lengths - 1);
  for (int i = tried_lengths - 2; i >= 0; --i) {
    const Value finer = tried(i);
    splits_ = select(wave_reduce(finer, std::plus<>()) <= in.own_units, finer, splits_);
  }

  Value through = splits_;
  for (int distance = 1; distance < most_own_sequences; distance *= 2)
    through = through + select(lane >= distance, shuffle_up(through, distance), 0);
  first_unit_ = through - splits_;
}

Value OwnSchedule::unit_record(const Value& unit) const {
  const Value owners = ballot(cast(unit - first_unit_, u32) < cast(splits_, u32));
  const Value sequence = select(owners != 0, cast(popcount(owners - 1), i32), 0);
  const Value found = shuffle(concat({keys_, splits_, first_unit_}), sequence);
  return concat({sequence, cast(owners != 0, i32), found[0], found[1], found[2] * in_.heads, sequence,
                 in_.b.constant(i32, 0), select(owners != 0, unit - found[2], 0)});
}

Value OwnSchedule::sequence_record(const Value& sequence) const {
  const Value found = shuffle(concat({keys_, splits_, first_unit_}), sequence);
  return concat({sequence, in_.b.constant(i32, 1), found[0], found[1], found[2] * in_.heads, sequence,
                 cast(found[1] == 0, i32), in_.b.constant(i32, 0)});
}

bool looks_up_early(const Inputs& in) {
  return in.problem.has_constant_tables && in.config.may_schedule_itself() &&
         in.b.target().has(Feature::programmatic_dependent_launch);
}

void start_early_look_up(const Inputs& in) {
  for (const Value& table : {in.kv_lengths, in.page_table.data, in.scoring.data}) declare_constant(table);
  in.b.when(in.own_units == 0, [&] { follow_previous_kernel(in.b); });
}

void end_early_look_up(const Inputs& in, const TileScores& scores, const Blocks& blocks,
                       const Value& is_empty) {
  const Builder& b = in.b;
  const int tile_keys = in.config.options.tile_keys, line = 128 / byte_size(in.problem.cache_element);
  const Value key = blocks.first * tile_keys + b.lane_id();
  const Value is_seen = !is_empty && in.own_units > 0 && key >= scores.first_key() &&
                        key < min(scores.end_key(), blocks.end * tile_keys);
  const Inputs::Page page = in.page_at(scores.queries().sequence, key / in.problem.page_size, is_seen);
  b.when(page.is_sound, [&] {
    for (const auto& [cache, size] :
         {std::pair(&in.k, in.problem.head_size), {&in.v, in.problem.value_size}}) {
      const Value row =
          cache->data + in.key_offset(*cache, page.index, scores.queries().first_head / in.group, key);
      for (int column = 0; column < size; column += line) prefetch_to_l2(row + column);
    }
  });
  // A spare block leaves its place to the next kernel. One block must wait, or this kernel could end first.
  b.when(!is_empty || b.block_id() == 0, [&] { follow_previous_kernel(b); });
}

}  // namespace wavesmith::kernels
