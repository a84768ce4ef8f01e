#include "wavesmith/tile/schedule.hpp"

#include <algorithm>
#include <numeric>

#include "tile/helpers.hpp"
#include "tile/reciprocal.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/persistent.hpp"

namespace wavesmith {

using namespace detail;

namespace {

// A tile's sums in the workspace. They keep the order of the registers, 16 bytes at a time, so that each
// access of a wave is contiguous.
class PartialTile {
 public:
  PartialTile(const Builder& b, const Value& workspace, const Value& index, const RegisterTile& like)
      : b_(b),
        slots_(like.slots()),
        length_(std::gcd(slots_, 16 / byte_size(workspace.type().element))),
        threads_(like.team.size(b)),
        start_(workspace + index * (threads_ * slots_)),
        own_(like.team.thread(b) * length_) {}

  void store(const Value& values) const {
    for (int slot = 0; slot < slots_; slot += length_) {
      const Value part = slice(values, slot, length_);
      if (uses_buffers()) {
        amd::buffer_store(buffer(slot), own_bytes(), part);
      } else {
        b_.store(pointer(slot), part);
      }
    }
  }

  void add_atomically(const Value& values) const {
    for (int slot = 0; slot < slots_; ++slot)
      b_.atomic(AtomicOp::add, pointer(slot - slot % length_) + slot % length_, values[slot]);
  }

  [[nodiscard]] Value load(int first, int count) const {
    std::vector<Value> parts;
    for (int slot = first; slot < first + count; slot += length_) {
      parts.push_back(uses_buffers() ? amd::buffer_load(buffer(slot), own_bytes(), length_)
                                     : b_.load(pointer(slot), length_));
    }
    return concat(parts);
  }

 private:
  [[nodiscard]] bool uses_buffers() const { return b_.target().has(Feature::buffer_instructions); }
  [[nodiscard]] Value pointer(int slot) const { return start_ + own_ + slot * threads_; }
  // AMD's immediate offsets are short, and a pointer for each access would take two vector registers.
  [[nodiscard]] amd::BufferResource buffer(int slot) const {
    return {start_ + slot * threads_, amd::out_of_range};
  }
  [[nodiscard]] Value own_bytes() const { return cast(own_ * byte_size(start_.type().element), u32); }

  Builder b_;
  int slots_;
  int length_;
  int threads_;
  Value start_;
  Value own_;
};

Value grid_count(const Builder& b, const Operand& count, std::string_view name, Scalar type) {
  const Value wide = integer(b, count, i64);
  // Straight from its own type, so that an i32 is not widened and narrowed again.
  return checked(cast(Call(b, count.where()).get(count, i64), type), is_below(wide, 1LL << 31),
                 fmt::format("a grid has 0 to 2^31 - 1 {}, not {{}}.", name), {wide});
}

// With room to step past the last tile.
Value as_unsigned(const Value& count) { return cast(count, count.type() == i32 ? u32 : u64); }

// A part at a time: the sums and a whole partial tile would not fit the registers together.
Value sum_in_order(const Builder& b, Type type, const Value& first_run, const Value& last_run,
                   const std::function<PartialTile(const Value& run)>& partial) {
  constexpr int slots_at_once = 64;
  const int slots = type.length;
  std::vector<Value> parts;
  for (int first = 0; first < slots; first += slots_at_once) {
    const int count = std::min(slots_at_once, slots - first);
    Var sum = b.var(b.constant(vector_of(type.element, count), 0));
    b.for_range(first_run, last_run + 1, [&](const Value& run) { sum += partial(run).load(first, count); });
    parts.push_back(sum);
  }
  return concat(parts);
}

}  // namespace

std::int64_t SchedulePolicy::workers(std::int64_t tiles, std::int64_t steps, std::int64_t resident) const {
  std::int64_t pieces = std::max<std::int64_t>(steps, 1);
  if (partition == Partition::whole_tiles) pieces = 1;
  if (partition == Partition::aligned) pieces = std::clamp<std::int64_t>(splits, 1, pieces);
  return std::min(resident, std::min(tiles, resident) * std::min(pieces, resident));
}

std::int64_t SchedulePolicy::partial_sums(std::int64_t blocks, Shape tile) const {
  if (partition == Partition::whole_tiles) return 0;
  // A run may share the tile that it starts in and the one that it ends in. Atomics need one for each shared
  // tile.
  return (reduction == Reduction::ordered ? 2 : 1) * blocks * tile.rows * tile.columns;
}

TileSchedule::Divisor::Divisor(const Value& by) : value(max(by, 1)) {
  if (by.type() != i32) return;
  const Builder b = builder_of(by);
  const Value divisor = cast(value, u32);
  if (!b.target().has(Feature::scalar_registers)) {
    reciprocal = quick_reciprocal(divisor);
    return;
  }
  if (known_integer(by)) {
    reciprocal = UINT32_MAX / divisor;
    return;
  }
  // Only a true division stays in scalar registers, and it takes 25 instructions before the first load. The
  // count of chiplets and the last band's height are usually powers of two.
  Var result = b.var(b.constant(u32, UINT32_MAX) >> cast(popcount(divisor - 1), u32));
  b.when((divisor & (divisor - 1)) != 0, [&] { result = UINT32_MAX / divisor; });
  reciprocal = result;
}

Value TileSchedule::Divisor::quotient_of(const Value& number) const {
  if (reciprocal.empty()) return number / value;
  return quotient_by_reciprocal(number, value, reciprocal);
}

TileSchedule::TileSchedule(const Builder& b, const TileGrid& grid, const SchedulePolicy& policy,
                           ScheduleWorkspace workspace, SourceLocation where)
    : b_(b), policy_(policy), workspace_(std::move(workspace)), index_(grid.index) {
  const SourceScope scope(b, where);
  require(scope, policy.band >= 1, "a band has at least one row, not {}.", policy.band);
  require(scope, index_ == i32 || index_ == i64, "tiles are counted in i32 or i64, not {}.", name_of(index_));
  const Value rows = grid_count(b, grid.rows, "rows", index_);
  const Value columns = grid_count(b, grid.columns, "columns", index_);
  steps_ = grid_count(b, grid.steps, "steps", i32);
  batches_ = grid_count(b, grid.batches, "batches", index_);
  if (index_ == i32) {
    const Value in_a_batch = cast(rows, i64) * cast(columns, i64);
    const Value fits = min(in_a_batch, 1LL << 31) * cast(batches_, i64) <= INT32_MAX;
    require(scope, known_integer(fits) != 0,
            "this grid's tiles are too many to count in i32.\n  Set `index` to i64.");
    b.expect(fits, "{} batches of {} tiles are too many to count in i32.", {batches_, in_a_batch});
  }
  per_batch_ = Divisor(rows * columns);
  per_band_ = Divisor(min(rows, policy.band) * columns);
  if (grid.chiplets) {
    const Value wide = integer(b, *grid.chiplets, i64);
    chiplets_ = Divisor(checked(cast(wide, index_), is_below(wide - 1, 1 << 16),
                                "a device has 1 to 65536 chiplets, not {}.", {wide}));
  }
  whole_bands_ = rows / policy.band;
  last_height_ = Divisor(rows % policy.band);
  worker_ = quotient(b.block_id(), b.options().cluster);
  workers_ = quotient(b.grid_size(), b.options().cluster);
  const Value workers = cast(workers_, index_);
  Value tiles = batches_ * rows * columns;
  if (index_ == i64) {
    tiles = checked(tiles, rows * columns <= INT64_MAX / max(batches_, 1),
                    "{} batches of {} tiles are too many to count in i64.", {batches_, rows * columns});
  }
  whole_tiles_ = tiles;
  if (policy.partition == Partition::whole_tiles) return;

  require(
      scope,
      workspace_.counters.type() == pointer_to(i32) && (workspace_.partial_sums.type() == pointer_to(f32) ||
                                                        workspace_.partial_sums.type() == pointer_to(f64) ||
                                                        workspace_.partial_sums.type() == pointer_to(i32)),
      "blocks that share tiles need a workspace: a global i32* of counters, and a global f32*, f64* or i32* "
      "of partial sums.");
  require(scope, policy.splits >= 1, "`splits` must be at least 1, not {}.", policy.splits);
  const Value last_round = tiles % workers;
  shared_tiles_ = policy.partition == Partition::aligned ? last_round : tiles;
  if (policy.partition == Partition::stream_k_tail) {
    // Workers at different K no longer share operands in L2. That costs more than a round that is half full
    // wastes.
    const Value full_enough = last_round == 0 || (tiles > workers && last_round >= workers - last_round);
    shared_tiles_ = select(full_enough, 0, select(tiles > workers, last_round + workers, tiles));
  }
  shared_tiles_ = select(steps_ > 0, shared_tiles_, 0);  // A tile with no steps still has to be stored.
  whole_tiles_ = tiles - shared_tiles_;
  if (policy.partition == Partition::aligned) {
    parts_ = Divisor(min(min(steps_, policy.splits), workers_ / max(cast(shared_tiles_, i32), 1)));
  } else {
    runs_ = min(cast(workers_, i64), cast(shared_tiles_, i64) * cast(steps_, i64));
  }
}

Value TileSchedule::run_start(const Value& run) const {
  return min(cast(run, i64), runs_) * cast(shared_tiles_, i64) * cast(steps_, i64) / max(runs_, 1);
}

std::pair<Value, Value> TileSchedule::sharers_of(const Value& tile) const {
  const Value index = tile - whole_tiles_;
  if (policy_.partition == Partition::aligned)
    return {cast(index, i32) * parts_.value, (cast(index, i32) + 1) * parts_.value - 1};
  const Value steps = cast(steps_, i64);
  const auto run_holding = [&](const Value& step) {
    return cast(((step + 1) * runs_ - 1) / (cast(shared_tiles_, i64) * steps), i32);
  };
  return {run_holding(cast(index, i64) * steps), run_holding(cast(index + 1, i64) * steps - 1)};
}

// The order is `chiplet_order`'s. Only whole tiles go to the blocks in turn, and so to the chiplets.
Value TileSchedule::ordered_by_chiplet(const Value& tile) const {
  const Target& target = b_.target();
  const int run = target.compute_units / target.chiplets;
  if (chiplets_.value.empty()) return chiplet_order(tile, whole_tiles_, target.chiplets, run);
  const Value turn = chiplets_.quotient_of(tile);
  const Value in_run = cast(as_unsigned(turn) % run, index_);
  const Value round_start = (turn - in_run) * chiplets_.value;
  return select(whole_tiles_ - round_start >= chiplets_.value * run,
                round_start + (tile - turn * chiplets_.value) * run + in_run, tile);
}

// The order is `banded_order`'s.
TileWork TileSchedule::work_on(const Value& tile, const Value& begin, const Value& end) const {
  const Value index = ordered_by_chiplet(tile);
  const Value batch = known_integer(batches_) == 1 ? b_.constant(index_, 0) : per_batch_.quotient_of(index);
  const Value in_batch = index - batch * per_batch_.value;
  const Value band = per_band_.quotient_of(in_batch);
  const Value in_band = in_batch - band * per_band_.value;
  const Value is_whole = band < whole_bands_;
  const Value column =
      select(is_whole, cast(as_unsigned(in_band) / policy_.band, index_), last_height_.quotient_of(in_band));
  const Value row =
      band * policy_.band + in_band - column * select(is_whole, policy_.band, last_height_.value);
  return {cast(row, i32), cast(column, i32), cast(batch, i32), {begin, end}, begin == 0, end == steps_, tile};
}

TileWork TileSchedule::step_at(const Operand& index) const {
  const SourceScope scope(b_, index.where());
  const Value given = integer(b_, index, i64);
  const Value tiles = cast(shared_tiles_.empty() ? whole_tiles_ : whole_tiles_ + shared_tiles_, i64);
  const Value linear = checked(given, given >= 0 && steps_ > 0 && given / cast(max(steps_, 1), i64) < tiles,
                               "a grid of {} tiles of {} steps has no step {}.", {tiles, steps_, given});
  const Value step = cast(linear % cast(steps_, i64), i32);
  return work_on(cast(linear / cast(steps_, i64), index_), step, step + 1);
}

Steps equal_part(const Value& steps, const Operand& parts, const Value& part, SourceLocation where) {
  const Builder b = builder_of({steps, where});
  const SourceScope scope(b, where);
  const Value given = integer(b, parts, i32);
  const Value count = checked(given, steps >= 0 && part >= 0 && part < given,
                              "{} steps in {} splits have no split {}.", {steps, given, part});
  const Value share = cast(cast(steps, u32) / cast(count, u32), i32);
  const auto start = [&](const Value& index) { return index * share + min(index, steps - share * count); };
  return {start(part), start(part + 1)};
}

void TileSchedule::for_each(const std::function<void(const TileWork&)>& body, SourceLocation where) const {
  const SourceScope scope(b_, where);
  if (policy_.partition == Partition::aligned) return for_each_aligned(body);
  if (policy_.partition != Partition::whole_tiles) return for_each_in_run(body);
  b_.for_range(cast(worker_, index_), whole_tiles_, cast(workers_, index_),
               [&](const Value& tile) { call_back(b_, body, work_on(tile, b_.constant(i32, 0), steps_)); });
}

// The parts make one more round. One loop takes them and the whole tiles, so that the body is compiled once.
void TileSchedule::for_each_aligned(const std::function<void(const TileWork&)>& body) const {
  const Value own_tile = parts_.quotient_of(worker_);
  const Steps own_part = equal_part(steps_, parts_.value, worker_ - own_tile * parts_.value);
  const Value items = as_unsigned(whole_tiles_) + as_unsigned(shared_tiles_ * cast(parts_.value, index_));
  const Scalar type = items.type().element;
  b_.for_range(cast(worker_, type), items, cast(workers_, type), [&](const Value& item) {
    const Value whole = item < as_unsigned(whole_tiles_);
    call_back(b_, body,
              work_on(select(whole, cast(item, index_), whole_tiles_ + cast(own_tile, index_)),
                      select(whole, 0, own_part.begin), select(whole, steps_, own_part.end)));
  });
}

// Likewise, one loop takes the whole tiles and then the run.
void TileSchedule::for_each_in_run(const std::function<void(const TileWork&)>& body) const {
  const Value first_step = run_start(worker_);
  const Value steps = cast(max(steps_, 1), i64);
  Var next_whole = b_.var(as_unsigned(cast(worker_, index_)));
  Var next_shared = b_.var(whole_tiles_ + cast(first_step / steps, index_));
  Var next_step = b_.var(cast(first_step % steps, i32));
  Var steps_left = b_.var(run_start(worker_ + 1) - first_step);
  Value whole;
  b_.while_loop(
      [&] { return (whole = next_whole < as_unsigned(whole_tiles_)) || steps_left > 0; },
      [&] {
        const Value begin = select(whole, 0, next_step);
        const Value end = select(whole, steps_, cast(min(steps, cast(begin, i64) + steps_left), i32));
        const TileWork work = work_on(select(whole, cast(next_whole, index_), next_shared), begin, end);
        next_whole += as_unsigned(cast(select(whole, workers_, 0), index_));
        next_shared += cast(!whole, index_);
        next_step = select(whole, next_step, 0);
        steps_left -= cast(select(whole, 0, end - begin), i64);
        call_back(b_, body, work);
      });
}

Value TileSchedule::arrives_last(const Team& team, const Value& counter, const Value& others) const {
  const Value verdict = b_.shared("arrived_last", i32, 1, 4);
  // After this the first thread's release covers the team's stores. Without cumulative releases that takes
  // the full barrier, at which each wave finishes its own.
  const auto meet = [&] {
    if (!b_.target().has(Feature::cumulative_release)) return team.sync(b_);
    if (team.size(b_) == b_.options().threads) return b_.barrier_keeping_copies();
    hopper::named_barrier(b_, team.barrier, team.size(b_));
  };
  meet();
  b_.when(team.thread(b_) == 0, [&] {
    const Value before = b_.atomic(AtomicOp::add, counter, 1, {Order::acq_rel});
    const Value last = checked(before, before >= 0 && before <= others,
                               "a tile's counter is {}, and {} other workers share the tile.\n  The "
                               "workspace's counters must start at 0.",
                               {before, others}) == others;
    // The addition has acquired all the others, and none follows, so the reset needs no atomic.
    b_.when(last, [&] { b_.store(counter, 0); });
    b_.store(verdict, cast(last, i32));
  });
  meet();
  return uniform(b_.load(verdict)) != 0;
}

void TileSchedule::when_complete(const TileWork& work, const RegisterTile& sums,
                                 const std::function<void(const RegisterTile&)>& body,
                                 SourceLocation where) const {
  const SourceScope scope(b_, where);
  if (policy_.partition == Partition::whole_tiles) return call_back(b_, body, sums);
  const Scalar element = workspace_.partial_sums.type().element;
  require(scope, sums.values.type().element == element,
          "the partial accumulator must be {}, not {}.\n  Convert it inside the body.", name_of(element),
          name_of(sums.values.type().element));
  // A tile has one counter and one place in the workspace, so parts that came one by one would be mixed up.
  require(scope, sums.slots() == sums.layout.slots(),
          "these are {} of the tile's {} slots.\n  Pass the whole accumulator, and take parts of it inside "
          "the body.",
          sums.slots(), sums.layout.slots());
  require(scope, sums.team.copies == 1,
          "the workspace holds one partial accumulator for each block, so its team cannot have copies.");
  const int cluster = b_.options().cluster;
  const Value zeros = b_.constant(sums.values.type(), 0);
  Var total = b_.var(sums.values);
  Var complete = b_.var(work.is_first && work.is_last);
  b_.when(!complete, [&] {
    const std::pair<Value, Value> sharers = sharers_of(work.tile);
    const Value& first = sharers.first;
    const Value& last = sharers.second;
    const auto block_of = [&](const Value& run) {
      return cast(run * cluster + remainder(b_.block_id(), cluster), i64);
    };
    const bool ordered = policy_.reduction == Reduction::ordered;
    // A run is the first of at most one shared tile, so its number serves for the tile's counter.
    const auto partial = [&](const Value& run) {
      return PartialTile(b_, workspace_.partial_sums,
                         ordered ? 2 * block_of(run) + cast(run == first, i64) : block_of(first), sums);
    };
    ordered ? partial(worker_).store(total) : partial(worker_).add_atomically(total);
    complete = arrives_last(sums.team, workspace_.counters + block_of(first), last - first);
    // Its own sums come back from memory too. That keeps the order fixed, and frees their registers.
    total = zeros;
    b_.when(complete, [&] {
      total = ordered ? sum_in_order(b_, sums.values.type(), first, last, partial)
                      : partial(first).load(0, sums.slots());
      if (!ordered) partial(first).store(zeros);
    });
  });
  b_.when(complete, [&] { call_back(b_, body, sums.with(total)); });
}

}  // namespace wavesmith
