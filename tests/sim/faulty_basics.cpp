// Unwritten memory, bad addresses, divergence, and kernels that never end.
#include "sim/faulty_kernels.hpp"

namespace wavesmith::test {
namespace {

using enum Finding::Kind;

void unwritten_shared(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.threads);
  k.b.store_if(k.t != (k.mended ? -1 : 17), tile + k.t, 1);
  k.b.barrier();
  k.b.store(k.out + k.t, k.b.load(k.blamed(tile) + (k.t ^ 1)));
  k.expected = {unwritten, "tile", {"shared \"tile\" [element 17] in block 0", "nothing has written"}};
}

void unwritten_global(Draft& k) {
  k.b.store_if(k.t != (k.mended ? -1 : 17), k.fresh + k.t, 1);
  k.b.barrier();
  k.b.store(k.out + k.t, k.b.load(k.blamed(k.fresh) + (k.t ^ 1)));
  k.expected = {unwritten, "fresh", {"global \"fresh\" [element 17]", "nothing has written"}};
}

void counter_never_zeroed(Draft& k) {
  k.b.atomic(AtomicOp::add, k.blamed(k.mended ? k.out : k.fresh), 1);
  k.expected = {unwritten, "fresh", {"[element 0]", "updates it atomically"}};
  k.mended_result = k.threads;
}

void misaligned_vector(Draft& k) {
  const Value from = k.in + k.t * 4 + (k.mended ? 4 : 2);
  k.b.store(k.out + k.t * 4, k.b.load(k.blamed(from), 4));
  k.expected = {stopped, "", {"misaligned", "multiple of 16"}};
  k.mended_result = 4;
}

void past_the_end_of_global(Draft& k) {
  const int first = FaultyKernel::buffer_elements - k.threads + (k.mended ? 0 : 1);
  k.b.store(k.out + k.t, k.b.load(k.blamed(k.in) + first + k.t));
  k.expected = {stopped, "", {"out of bounds", "offset 16384"}};
}

void past_the_end_of_shared(Draft& k) {
  const Value tile = k.b.shared("tile", i32, k.threads);
  k.b.store(k.blamed(tile) + k.t + (k.mended ? 0 : 1), k.t);
  k.b.barrier();
  k.b.store(k.out + k.t, k.b.load(tile + (k.t | 1)));
  k.expected = {stopped, "", {"out of bounds", "shared \"tile\""}};
}

void divergent_barrier(Draft& k) {
  k.b.when((k.mended ? k.b.block_id() : k.t) % 2 == 0, [&] { k.blamed(k.b).barrier(); });
  k.expected = {stopped, "", {"needs every lane"}};
}

void not_uniform(Draft& k) {
  k.b.store(k.out + k.t, uniform(k.blamed(k.t) / (k.mended ? k.lanes : 16)));
  k.expected = {stopped, "", {"must be the same throughout the wave", "lanes 0 and 16"}};
}

void wave_skips_a_barrier(Draft& k) {
  k.b.when(k.wave < (k.mended ? 2 : 1), [&] { k.blamed(k.b).barrier(); });
  k.expected = {stopped, "", {"deadlock", "1 of 2 waves have reached"}};
}

void endless_loop(Draft& k) {
  Var count = k.b.var(0);
  k.blamed(k.b).while_loop([&] { return count != (k.mended ? 10 : 9); }, [&] { count += 2; });
  k.b.store(k.out + k.t, count);
  k.expected = {stopped, "", {"loop passes", "going round a loop"}};
  k.mended_result = 10;
}

// Two of the three blocks are resident at once.
void spin_on_an_absent_block(Draft& k) {
  const auto too_few = [&] { return k.b.atomic_load(k.flag) < (k.mended ? 2 : 3); };
  k.b.when(k.t == 0, [&] {
    k.b.atomic(AtomicOp::add, k.flag, 1);
    k.blamed(k.b).while_loop(too_few, nullptr);
  });
  k.expected = {stopped, "", {"deadlock", "cannot start"}};
}

}  // namespace

std::vector<FaultyKernel> basic_faults() {
  return {
      {"unwritten_shared", unwritten_shared},
      {"unwritten_global", unwritten_global},
      {"counter_never_zeroed", counter_never_zeroed},
      {"misaligned_vector", misaligned_vector},
      {"past_the_end_of_global", past_the_end_of_global},
      {"past_the_end_of_shared", past_the_end_of_shared},
      {.name = "divergent_barrier", .write = divergent_barrier, .may_hang = true},
      {"not_uniform", not_uniform},
      {.name = "wave_skips_a_barrier", .write = wave_skips_a_barrier, .may_hang = true},
      {.name = "endless_loop", .write = endless_loop, .may_hang = true},
      {.name = "spin_on_an_absent_block", .write = spin_on_an_absent_block, .blocks = 3, .may_hang = true},
  };
}

}  // namespace wavesmith::test
