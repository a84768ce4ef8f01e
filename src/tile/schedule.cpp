#include "wavesmith/tile/schedule.hpp"

#include <algorithm>
#include <numeric>

#include "tile/helpers.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/persistent.hpp"

namespace wavesmith {

using namespace detail;

namespace {

// A tile's sums in the workspace. They keep the order of the registers, four slots at a time, so that each
// access of a wave is contiguous.
class PartialTile {
 public:
  PartialTile(const Builder& b, const Value& workspace, const Value& index, const RegisterTile& like)
      : b_(b),
        slots_(like.slots()),
        length_(std::gcd(slots_, 4)),
        threads_(like.team.size(b)),
        start_(workspace + index * (threads_ * slots_)),
        own_(like.team.thread(b) * length_) {}

  void store(const Value& values) const {
    for (int slot = 0; slot < slots_; slot += length_) {
      const Value part = slice(values, slot, length_);
      b_.target().is_amd() ? amd::buffer_store(buffer(slot), own_bytes(), part)
                           : b_.store(pointer(slot), part);
    }
  }

  void add_atomically(const Value& values) const {
    for (int slot = 0; slot < slots_; ++slot)
      b_.atomic(AtomicOp::add, pointer(slot - slot % length_) + slot % length_, values[slot]);
  }

  [[nodiscard]] Value load(int first, int count) const {
    std::vector<Value> parts;
    for (int slot = first; slot < first + count; slot += length_) {
      parts.push_back(b_.target().is_amd() ? amd::buffer_load(buffer(slot), own_bytes(), length_)
                                           : b_.load(pointer(slot), length_));
    }
    return concat(parts);
  }

 private:
  [[nodiscard]] Value pointer(int slot) const { return start_ + own_ + slot * threads_; }
  // AMD's immediate offsets are short, and a pointer for each access would take two vector registers.
  [[nodiscard]] amd::BufferResource buffer(int slot) const {
    return {start_ + slot * threads_, amd::out_of_range};
  }
  [[nodiscard]] Value own_bytes() const { return cast(own_ * 4, u32); }

  Builder b_;
  int slots_;
  int length_;
  int threads_;
  Value start_;
  Value own_;
};

// A part at a time: the sums and a whole partial tile would not fit the registers together.
Value sum_in_order(const Builder& b, int slots, const Value& first_run, const Value& last_run,
                   const std::function<PartialTile(const Value& run)>& partial) {
  constexpr int slots_at_once = 64;
  std::vector<Value> parts;
  for (int first = 0; first < slots; first += slots_at_once) {
    const int count = std::min(slots_at_once, slots - first);
    Var sum = b.var(b.constant(vector_of(f32, count), 0));
    b.for_range(first_run, last_run + 1, [&](const Value& run) { sum += partial(run).load(first, count); });
    parts.push_back(sum);
  }
  return concat(parts);
}

}  // namespace

std::int64_t SchedulePolicy::workers(std::int64_t tiles, std::int64_t steps, std::int64_t resident) const {
  std::int64_t pieces = std::max<std::int64_t>(steps, 1);
  if (split == Split::whole_tiles) pieces = 1;
  if (split == Split::aligned) pieces = std::clamp<std::int64_t>(parts, 1, pieces);
  return std::min(resident, std::min(tiles, resident) * std::min(pieces, resident));
}

std::int64_t SchedulePolicy::partial_sums(std::int64_t blocks, Shape tile) const {
  if (split == Split::whole_tiles) return 0;
  // A run may share the tile that it starts in and the one that it ends in. Atomics need one for each shared
  // tile.
  return (reduction == Reduction::ordered ? 2 : 1) * blocks * tile.rows * tile.columns;
}

TileSchedule::TileSchedule(const Builder& b, const TileGrid& grid, const SchedulePolicy& policy,
                           ScheduleWorkspace workspace, SourceLocation where)
    : b_(b), policy_(policy), workspace_(std::move(workspace)) {
  const SourceScope scope(b, where);
  rows_ = integer(b, grid.rows, i64);
  columns_ = integer(b, grid.columns, i64);
  steps_ = integer(b, grid.steps, i64);
  batches_ = integer(b, grid.batches, i64);
  worker_ = cast(quotient(b.block_id(), b.options().cluster), i64);
  workers_ = cast(quotient(b.grid_size(), b.options().cluster), i64);
  const Value tiles = batches_ * rows_ * columns_;
  whole_tiles_ = tiles;
  if (policy.split == Split::whole_tiles) return;

  require(scope,
          workspace_.counters.type() == pointer_to(i32) && workspace_.partial_sums.type() == pointer_to(f32),
          "blocks that share tiles need a workspace: a global i32* of counters, and a global f32* of partial "
          "sums.");
  require(scope, policy.parts >= 1, "a tile is cut into at least one part, not {}.", policy.parts);
  const Value last_round = tiles % workers_;
  Value shared_tiles = policy.split == Split::aligned ? last_round : tiles;
  if (policy.split == Split::stream_k_tail) {
    // Workers at different K no longer share operands in L2. That costs more than a round that is half full
    // wastes.
    const Value full_enough = last_round == 0 || (tiles > workers_ && 2 * last_round >= workers_);
    shared_tiles = select(full_enough, 0, min(tiles, last_round + workers_));
  }
  shared_tiles = select(steps_ > 0, shared_tiles, 0);  // A tile with no steps still has to be stored.
  whole_tiles_ = tiles - shared_tiles;
  shared_steps_ = shared_tiles * steps_;
  // With a whole number of runs to a tile, every tile is cut at the same steps.
  runs_ = policy.split == Split::aligned
              ? shared_tiles * min(min(steps_, policy.parts), workers_ / max(shared_tiles, 1))
              : min(workers_, shared_steps_);
}

Value TileSchedule::run_start(const Value& run) const {
  return min(run, runs_) * shared_steps_ / max(runs_, 1);
}
Value TileSchedule::run_holding(const Value& step) const { return ((step + 1) * runs_ - 1) / shared_steps_; }

TileWork TileSchedule::work_on(const Value& tile, const Value& begin, const Value& end) const {
  const Target& target = b_.target();
  // Only whole tiles go to the blocks in turn, and so to the chiplets.
  const Value index =
      chiplet_order(tile, whole_tiles_, target.chiplets, target.compute_units / target.chiplets);
  const Value batch = known_integer(batches_) == 1 ? b_.constant(i64, 0) : index / (rows_ * columns_);
  const Cell<Value> cell = banded_order(index - batch * (rows_ * columns_), rows_, columns_, policy_.band);
  return {cast(cell.row, i32),
          cast(cell.column, i32),
          cast(batch, i32),
          {cast(begin, i32), cast(end, i32)},
          begin == 0,
          end == steps_,
          tile};
}

TileWork TileSchedule::decode(const Operand& index) const {
  const SourceScope scope(b_, index.where());
  const Value linear = integer(b_, index, i64);
  return work_on(linear / steps_, linear % steps_, linear % steps_ + 1);
}

void TileSchedule::for_each(const std::function<void(const TileWork&)>& body, SourceLocation where) const {
  const SourceScope scope(b_, where);
  if (policy_.split == Split::whole_tiles) {
    return b_.for_range(worker_, whole_tiles_, workers_, [&](const Value& tile) {
      call_back(b_, body, work_on(tile, b_.constant(i64, 0), steps_));
    });
  }
  // One loop takes both the whole tiles and the run, so that the body is compiled once.
  Var next_tile = b_.var(worker_);
  Var next_step = b_.var(run_start(worker_));
  const Value run_end = run_start(worker_ + 1);
  b_.while_loop([&] { return next_tile < whole_tiles_ || next_step < run_end; },
                [&] {
                  const Value whole = next_tile < whole_tiles_;
                  const Value shared_tile = next_step / max(steps_, 1);
                  const Value begin = select(whole, 0, next_step - shared_tile * steps_);
                  const Value end = select(whole, steps_, min(steps_, begin + run_end - next_step));
                  const TileWork work =
                      work_on(select(whole, next_tile, whole_tiles_ + shared_tile), begin, end);
                  next_tile += select(whole, workers_, 0);
                  next_step += select(whole, 0, end - begin);
                  call_back(b_, body, work);
                });
}

Value TileSchedule::arrives_last(const Team& team, const Value& counter, const Value& others) const {
  const Value verdict = b_.shared("arrived_last", i32, 1, 4);
  // After this the first thread's release covers the team's stores. On AMD that takes the full barrier, at
  // which each wave finishes its own.
  const auto meet = [&] {
    if (b_.target().is_amd()) return team.sync(b_);
    if (team.size(b_) == b_.options().threads) return b_.barrier_keeping_copies();
    hopper::named_barrier(b_, team.barrier, team.size(b_));
  };
  meet();
  b_.when(team.thread(b_) == 0, [&] {
    const Value last = b_.atomic(AtomicOp::add, counter, 1, {Order::acq_rel}) == cast(others, i32);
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
  if (policy_.split == Split::whole_tiles) return call_back(b_, body, sums);
  require(scope, sums.values.type().element == f32,
          "partial sums are f32, not {}.\n  Convert them inside the body.",
          name_of(sums.values.type().element));
  // A tile has one counter and one place in the workspace, so parts that came one by one would be mixed up.
  require(scope, sums.slots() == sums.layout.slots(),
          "these are {} of the tile's {} slots.\n  Pass all the sums, and take parts inside the body.",
          sums.slots(), sums.layout.slots());
  require(scope, sums.team.copies == 1,
          "a block has one place for its partial sums, so its team cannot have copies.");
  const int cluster = b_.options().cluster;
  const Value zeros = b_.constant(sums.values.type(), 0);
  Var total = b_.var(sums.values);
  Var complete = b_.var(work.is_first && work.is_last);
  b_.when(!complete, [&] {
    const Value tile_start = (work.tile - whole_tiles_) * steps_;
    const Value first = run_holding(tile_start);
    const Value last = run_holding(tile_start + steps_ - 1);
    const auto block_of = [&](const Value& run) {
      return run * cluster + cast(remainder(b_.block_id(), cluster), i64);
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
      total = ordered ? sum_in_order(b_, sums.slots(), first, last, partial)
                      : partial(first).load(0, sums.slots());
      if (!ordered) partial(first).store(zeros);
    });
  });
  b_.when(complete, [&] { call_back(b_, body, sums.with(total)); });
}

}  // namespace wavesmith
