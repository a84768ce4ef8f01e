// Races within a block, for want of the right barrier.
#include "sim/faulty_kernels.hpp"

namespace wavesmith::test {
namespace {

using enum Finding::Kind;
using enum FaultyKernel::Chips;

void read_after_write(Draft& k) {
  const Value tile = k.b.shared("tile", i32, 8);
  k.b.when(k.t == 0, [&] { k.b.store(k.blamed(tile) + 5, 42); });
  if (k.mended) k.b.barrier();
  k.b.when(k.wave == 1, [&] { k.b.store(k.out + k.b.lane_id(), k.b.load(k.blamed(tile) + 5)); });
  k.expected = {
      race,
      "tile",
      {"shared \"tile\" [element 5] in block 0", "wave 0 writes it", "wave 1 reads it", "No barrier"}};
  k.mended_result = 42;
}

void write_after_read(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.threads);
  k.b.store(tile + k.t, k.t);
  k.b.barrier();
  k.b.store(k.out + k.t, k.b.load(k.blamed(tile) + (k.t ^ k.lanes)));
  if (k.mended) k.b.barrier();
  k.b.store(k.blamed(tile) + k.t, k.t + 1000);
  k.b.barrier();
  k.b.store(k.fresh + k.t, k.b.load(tile + (k.t ^ 1)));
  k.expected = {race, "tile", {"reads it", "writes it", "No barrier"}};
  k.mended_result = k.lanes;
}

void write_after_write(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.threads);
  k.b.store(k.blamed(tile) + k.t, 1);
  if (k.mended) k.b.barrier();
  k.b.store(k.blamed(tile) + (k.t ^ k.lanes), 2);
  k.b.barrier();
  k.b.store(k.out + k.t, k.b.load(tile + k.t));
  k.expected = {race, "tile", {"wave 0 writes it", "wave 1 writes it", "No barrier"}};
  k.mended_result = 2;
}

// Both waves may write the same value, but neither may then change it before the other has written.
void equal_writes_then_another(Draft& k) {
  const Value slot = k.b.shared("slot", i32, 1);
  k.b.when(k.b.lane_id() == 0, [&] { k.b.store(k.blamed(slot), 1); });
  if (k.mended) k.b.barrier();
  k.b.when(k.t == 0, [&] {
    // The pause lets the other wave write in between.
    k.b.for_range(0, 2000, [](const Value&) {});
    k.b.store(k.blamed(slot), 2);
  });
  k.b.barrier();
  k.b.store(k.out + k.t, k.b.load(slot));
  k.expected = {race, "slot", {"wave 0 writes it", "wave 1 writes it", "No barrier"}};
  k.mended_result = 2;
}

void lanes_of_one_wave(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.threads);
  k.b.store(k.blamed(tile) + k.t, k.t);
  if (k.mended) k.b.wave_barrier();
  k.b.store(k.out + k.t, k.b.load(k.blamed(tile) + (k.t ^ 1)));
  k.expected = {race, "tile", {"[element 1]", "lane 1 and then lane 0 of one wave", "`wave_barrier`"}};
  k.mended_result = 1;
}

void lanes_write_one_word(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.threads);
  k.b.store(k.blamed(tile) + (k.mended ? k.t : k.t / 2), k.t);
  k.b.barrier();
  k.b.store(k.out + k.t, k.b.load(tile + k.t / 2));
  k.expected = {race, "tile", {"[element 0]", "lane 0 and then lane 1 of one wave"}};
}

void tile_refilled_in_a_loop(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.threads);
  Var sum = k.b.var(0);
  k.b.for_range(0, 8, [&](const Value& step) {
    k.b.store(k.blamed(tile) + k.t, step);
    k.b.barrier();
    sum += k.b.load(k.blamed(tile) + (k.t ^ k.lanes));
    if (k.mended) k.b.barrier();
  });
  k.b.store(k.out + k.t, sum);
  k.expected = {race, "tile", {"reads it", "writes it", "No barrier"}};
  k.mended_result = 28;
}

// Wave 1 runs one barrier behind, as in a ping-pong, so the barrier between the two lines is not between the
// two accesses.
void barriers_paired_by_count(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.lanes);
  k.b.when(k.wave == 1, [&] { k.b.barrier(); });
  k.b.when(k.wave == 1, [&] { k.b.store(k.blamed(tile) + k.b.lane_id(), 9); });
  k.b.barrier();
  if (k.mended) k.b.barrier();
  k.b.when(k.wave == 0, [&] { k.b.store(k.out + k.t, k.b.load(k.blamed(tile) + k.t)); });
  k.b.when(k.wave == 0, [&] { k.b.barrier(); });
  k.expected = {race, "tile", {"wave 1 writes it", "wave 0 reads it", "No barrier"}};
  k.mended_result = 9;
}

void lds_barrier_for_global_memory(Draft& k) {
  k.b.store(k.blamed(k.flag) + k.t, k.t);
  k.mended ? k.b.barrier() : k.b.barrier_keeping_copies();
  k.b.store(k.out + k.t, k.b.load(k.blamed(k.flag) + (k.t ^ k.lanes)));
  k.expected = {race, "flag", {"global \"flag\" [element", "orders shared memory alone"}};
  k.mended_result = k.lanes;
}

void write_after_named_arrival(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.lanes);
  k.b.when(k.wave == 1, [&] {
    if (!k.mended) hopper::named_barrier_arrive(k.b, 1, 64);
    k.b.store(k.blamed(tile) + k.b.lane_id(), 3);
    if (k.mended) hopper::named_barrier_arrive(k.b, 1, 64);
  });
  k.b.when(k.wave == 0, [&] {
    hopper::named_barrier(k.b, 1, 64);
    k.b.store(k.out + k.t, k.b.load(k.blamed(tile) + k.t));
  });
  k.expected = {race, "tile", {"wave 1 writes it", "wave 0 reads it", "No barrier"}};
  k.mended_result = 3;
}

void named_barrier_of_another_pair(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.threads);
  k.b.store(k.blamed(tile) + k.t, k.t);
  hopper::named_barrier(k.b, 1 + (k.mended ? k.wave % 2 : k.wave / 2), 64);
  k.b.store(k.out + k.t, k.b.load(k.blamed(tile) + (k.t ^ 64)));
  k.expected = {race, "tile", {"No barrier that both waves take part in"}};
  k.mended_result = 64;
}

}  // namespace

std::vector<FaultyKernel> barrier_faults() {
  return {
      {"read_after_write", read_after_write},
      {"write_after_read", write_after_read},
      {"write_after_write", write_after_write},
      {"equal_writes_then_another", equal_writes_then_another},
      {.name = "lanes_of_one_wave", .write = lanes_of_one_wave, .waves = 1},
      {.name = "lanes_write_one_word", .write = lanes_write_one_word, .waves = 1},
      {"tile_refilled_in_a_loop", tile_refilled_in_a_loop},
      {.name = "barriers_paired_by_count", .write = barriers_paired_by_count, .may_hang = true},
      {"lds_barrier_for_global_memory", lds_barrier_for_global_memory, only_amd},
      {"write_after_named_arrival", write_after_named_arrival, only_hopper},
      {.name = "named_barrier_of_another_pair",
       .write = named_barrier_of_another_pair,
       .chips = only_hopper,
       .waves = 4},
  };
}

}  // namespace wavesmith::test
