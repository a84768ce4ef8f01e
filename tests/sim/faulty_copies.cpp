// Misuse of the copies that a wave waits for by count: AMD's into LDS, and `cp.async`.
#include "sim/faulty_kernels.hpp"

namespace wavesmith::test {
namespace {

using enum Finding::Kind;

// Each thread copies one word, as one group.
void start_copy(Draft& k, const Value& tile, const Value& from, SourceLocation where = here()) {
  const SourceScope scope(k.b, where);
  if (k.b.target().is_amd()) return amd::global_load_to_lds(tile + k.wave * k.lanes, from + k.t, 4);
  hopper::copy_async(tile + k.t, from + k.t, 4);
  hopper::copy_commit(k.b);
}

void wait_for_copies(Draft& k, int in_flight) {
  k.b.target().is_amd() ? amd::wait_lds_copies(k.b, in_flight) : hopper::copy_wait(k.b, in_flight);
}

void copy_never_waited_for(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.threads);
  start_copy(k, k.blamed(tile), k.rows.data);
  if (k.mended) wait_for_copies(k, 0);
  k.b.store(k.out + k.t, k.b.load(k.blamed(tile) + k.t));
  wait_for_copies(k, 0);
  k.expected = {
      race, "tile", {"[element 0]", "starts an async copy into it", "Wave 0 must wait for that copy first."}};
  k.mended_result = 1;
}

void wait_count_one_too_weak(Draft& k) {
  const Value first = k.b.shared("first", i32, k.threads);
  const Value second = k.b.shared("second", i32, k.threads);
  start_copy(k, k.blamed(first), k.in);
  start_copy(k, second, k.in);
  wait_for_copies(k, k.mended ? 1 : 2);
  k.blamed(k.b).barrier_keeping_copies();
  k.b.store(k.out + k.t, k.b.load(k.blamed(first) + (k.t ^ k.lanes)));
  wait_for_copies(k, 0);
  k.expected = {race, "first", {"does not wait for that copy before the barrier at"}};
  k.mended_result = k.lanes;
}

void wait_after_the_barrier(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.threads);
  start_copy(k, k.blamed(tile), k.in);
  if (k.mended) wait_for_copies(k, 0);
  k.blamed(k.b).barrier_keeping_copies();
  wait_for_copies(k, 0);
  k.b.store(k.out + k.t, k.b.load(k.blamed(tile) + (k.t ^ k.lanes)));
  k.expected = {race, "tile", {"does not wait for that copy before the barrier at"}};
  k.mended_result = k.lanes;
}

// One row of a double-buffered product with K = 256, in steps of 64. A's step j holds j + 1, and W is ones.
void double_buffered(Draft& k, bool waits, bool guards_refill) {
  const Value stages = k.b.shared("a_tile", i32, 2 * k.threads);
  const auto stage = [&](int step) { return stages + step % 2 * k.threads; };
  const auto fetch = [&](int step) { start_copy(k, k.blamed(stage(step)), k.fresh + step * k.threads); };
  for (int step = 0; step < 4; ++step) k.b.store(k.fresh + step * k.threads + k.t, step + 1);
  k.b.barrier();
  Var sum = k.b.var(0);
  fetch(0);
  for (int step = 0; step < 4; ++step) {
    if (step < 3) fetch(step + 1);
    if (waits) wait_for_copies(k, step < 3 ? 1 : 0);
    k.b.barrier_keeping_copies();
    k.b.for_range(0, 64, [&](const Value& i) {
      const Value element = stage(step) + (k.t + i) % k.threads;
      sum += k.b.load(k.blamed(element));
    });
    if (guards_refill) k.b.barrier_keeping_copies();
  }
  wait_for_copies(k, 0);
  k.b.store(k.out + k.t, sum);
  k.mended_result = 640;
}

void copy_crosses_a_barrier(Draft& k) {
  double_buffered(k, k.mended, true);
  k.expected = {
      race,
      "a_tile",
      {"starts an async copy into it", "reads it", "does not wait for that copy before the barrier at"}};
  k.expected.most_others = 1;  // The next copy into the stage.
}

void copy_refills_a_tile_in_use(Draft& k) {
  double_buffered(k, true, k.mended);
  k.expected = {race, "a_tile", {"starts an async copy into it", "reads it", "barrier"}};
}

void copy_source_overwritten(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.threads);
  start_copy(k, tile, k.blamed(k.rows.data));
  if (k.mended) wait_for_copies(k, 0);
  k.b.store(k.blamed(k.rows.data) + k.t, 2);
  wait_for_copies(k, 0);
  k.b.store(k.out + k.t, k.b.load(tile + k.t));
  k.expected = {race, "rows", {"starts an async copy from it", "must wait for that copy first"}};
  k.mended_result = 1;
}

void copy_not_committed(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.threads);
  hopper::copy_async(k.blamed(tile) + k.t, k.rows.data + k.t, 4);
  if (k.mended) hopper::copy_commit(k.b);
  hopper::copy_wait(k.b, 0);
  k.b.store(k.out + k.t, k.b.load(k.blamed(tile) + k.t));
  k.b.barrier();
  k.expected = {race, "tile", {"must wait for that copy"}};
  k.mended_result = 1;
}

// `cp.async` groups belong to the thread, so its wait says nothing of a neighbour's.
void copy_of_another_lane(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.threads);
  start_copy(k, k.blamed(tile), k.in);
  wait_for_copies(k, 0);
  if (k.mended) k.b.wave_barrier();
  k.b.store(k.out + k.t, k.b.load(k.blamed(tile) + (k.t ^ 1)));
  k.expected = {race, "tile", {"lane 1 and then lane 0", "`wave_barrier`"}};
  k.mended_result = 1;
}

}  // namespace

std::vector<FaultyKernel> copy_faults() {
  using enum FaultyKernel::Chips;
  return {
      {.name = "copy_never_waited_for", .write = copy_never_waited_for, .waves = 1},
      {"wait_count_one_too_weak", wait_count_one_too_weak},
      {"wait_after_the_barrier", wait_after_the_barrier},
      {"copy_crosses_a_barrier", copy_crosses_a_barrier},
      {"copy_refills_a_tile_in_use", copy_refills_a_tile_in_use},
      {"copy_source_overwritten", copy_source_overwritten},
      {"copy_not_committed", copy_not_committed, only_hopper},
      {"copy_of_another_lane", copy_of_another_lane, only_hopper},
  };
}

}  // namespace wavesmith::test
