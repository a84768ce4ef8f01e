// Hopper's barriers, clusters, cp.async, ldmatrix and stmatrix.
#include "conformance/probe.hpp"

namespace wavesmith::test {
namespace {

using namespace hopper;

// One warpgroup feeds two others through a ring of two slots, with the registers of a real GEMM.
void producer_and_consumers(Probe& p) {
  constexpr int steps = 7;
  const Builder& b = p.b;
  const Value ring = b.shared("ring", i32, 256);
  const Value full = b.shared("full", u64, 2);
  const Value empty = b.shared("empty", u64, 2);
  std::vector<Bits> sums(256);
  for (int t = 0; t < 256; ++t) {
    for (int step = 0; step < steps; ++step)
      sums[t] = 3 * sums[t] + static_cast<Bits>(step * 1000 + (t + 33) % 128);
  }
  const Value out = p.output("what the consumers saw", i32, sums);
  b.when(p.thread < 2, [&] {
    mbarrier_init(full + p.thread, 128);
    mbarrier_init(empty + p.thread, 256);
    fence_mbarrier_init(b);
  });
  b.barrier();
  const auto produce = [&] {
    set_registers(b, 40);
    b.for_range(0, steps, [&](const Value& step) {
      mbarrier_wait(empty + step % 2, (step / 2 + 1) % 2);
      b.store(ring + step % 2 * 128 + p.thread, step * 1000 + p.thread);
      mbarrier_arrive(full + step % 2);
    });
  };
  const auto consume = [&] {
    set_registers(b, 232);
    Var sum = b.var(0);
    b.for_range(0, steps, [&](const Value& step) {
      mbarrier_wait(full + step % 2, step / 2 % 2);
      sum = 3 * sum + b.load(ring + step % 2 * 128 + (p.thread + 33) % 128);
      mbarrier_arrive(empty + step % 2);
    });
    b.store(out + (p.thread - 128), sum);
  };
  b.when(b.wave_id() < 4, produce, consume);
}

void named_barriers(Probe& p) {
  const Builder& b = p.b;
  const Value slots = b.shared("slots", i32, 256);
  const Value group = b.wave_id() / 4;
  b.store(slots + p.thread, 5 * p.thread);
  named_barrier(b, 1 + group, 128);
  p.expect("within a warpgroup", b.load(slots + (p.thread ^ 96)), [](int t, int) { return 5 * (t ^ 96); });
  Var seen = b.var(-1);
  b.when(
      group == 0, [&] { named_barrier_arrive(b, 15, 256); },
      [&] {
        named_barrier(b, 15, 256);
        seen = b.load(slots + (p.thread - 128));
      });
  p.expect("after the other's arrival", seen, [](int t, int) { return t < 128 ? -1 : 5 * (t - 128); });
}

void clusters(Probe& p) {
  const Builder& b = p.b;
  const Value t = b.thread_id();
  const Value own = b.shared("own", i32, 256);
  const Value inbox = b.shared("inbox", i32, 64);
  const Value counter = b.shared("counter", u32, 1);
  const Value arrived = b.shared("arrived", u64, 1);
  const Value next = (cluster_rank(b) + 1) % 4;
  const auto neighbour = [](int thread, int by) { return thread / 256 * 256 + (thread + 64 * by) % 256; };
  p.expect("cluster_rank", cluster_rank(b), [](int thread, int) { return thread / 64 % 4; });
  b.store(own + 4 * t, concat({p.thread, p.thread + 1, p.thread + 2, p.thread + 3}));
  b.when(t == 0, [&] {
    b.store(counter, 0);
    mbarrier_init(arrived, 1);
    fence_mbarrier_init(b);
  });
  cluster_barrier(b);
  p.expect("a load from the next block", b.load(map_to_rank(own, next) + 4 * t, 4),
           [&](int thread, int e) { return neighbour(thread, 1) + e; });
  b.store(map_to_rank(inbox + t, next), p.thread);
  b.atomic(AtomicOp::add, map_to_rank(counter, t % 4), cast(t, u32));
  b.when(t == 0, [&] { mbarrier_arrive(map_to_rank(arrived, next)); });
  mbarrier_wait(arrived, 0);
  cluster_barrier(b);
  p.expect("a store from the previous block", b.load(inbox + t),
           [&](int thread, int) { return neighbour(thread, 3); });
  p.expect("atomics from every block", b.load(counter),
           [](int thread, int) { return 4 * (480 + 16 * (thread / 64 % 4)); });
}

// The barrier with which a cluster starts is emitted only by the tile helpers.
void cluster_start(Probe& p) {
  const Builder& b = p.b;
  const Value arrived = b.shared("arrived", u64, 1);
  b.when(b.thread_id() == 0, [&] {
    mbarrier_init(arrived, 1);
    fence_mbarrier_init(b);
  });
  std::ignore = ClusterSum(b, {}, 4);
  b.when(b.thread_id() == 0, [&] { mbarrier_arrive(map_to_rank(arrived, cluster_rank(b) ^ 1)); });
  mbarrier_wait(arrived, 0);
  cluster_barrier(b);
  p.expect("after the other block's arrival", cluster_rank(b),
           [](int thread, int) { return thread / 64 % 2; });
}

void async_copies(Probe& p) {
  const Builder& b = p.b;
  for (const int bytes : b.target().async_copy_bytes) {
    const int n = bytes / 4;
    const std::vector<Bits> data = p.random_bits(u32, 512 * n);
    const Value from = p.input(u32, data);
    const Value slots = p.shared_input(u32, std::vector<Bits>(data.size(), 9));
    const auto copied = [&](int index) { return index / n % 3 == 0 ? 0 : data[index]; };
    for (const Value& slot : {p.thread, p.thread + 256}) {
      copy_async(slots + slot * n, from + slot * n, bytes, slot % 3 != 0);
      copy_commit(b);
    }
    copy_wait(b, 1);
    b.barrier_keeping_copies();
    p.expect_shared(fmt::format("the first group of {} bytes", bytes), slots, 256 * n,
                    [&](int, int i) { return copied(i); });
    b.barrier();
    p.expect_shared(fmt::format("both groups of {} bytes", bytes), slots, 512 * n,
                    [&](int, int i) { return copied(i); });
  }
}

// Each thread reads what another warp has copied, with nothing but the mbarrier between them.
void awaited_copies(Probe& p) {
  const Builder& b = p.b;
  const std::vector<Bits> data = p.random_bits(u32, 256);
  const Value from = p.input(u32, data);
  const Value slots = b.shared("slots", u32, 256);
  const Value landed = b.shared("landed", u64, 1);
  b.when(b.thread_id() == 0, [&] { mbarrier_init(landed, 256); });
  b.barrier();
  copy_async(slots + p.thread, from + p.thread, 4);
  mbarrier_await_copies(landed);
  mbarrier_arrive(landed);
  mbarrier_wait(landed, 0);
  p.expect("another warp's copy", b.load(slots + (255 - p.thread)),
           [&](int thread, int) { return data[255 - thread]; });
}

void matrix_accesses(Probe& p) {
  const Builder& b = p.b;
  const std::vector<Bits> data = p.random_bits(u16, 256);
  const Value rows = p.shared_input(u16, data);
  const Value own_row = p.thread * 5 % 32 * 8;
  for (const int count : {1, 2, 4}) {
    for (const bool transposed : {false, true}) {
      const auto place = [&](int lane, int e) {
        const int across = 2 * (lane % 4) + e % 2;
        return (8 * (e / 2) + (transposed ? across : lane / 4)) * 5 % 32 * 8 +
               (transposed ? lane / 4 : across);
      };
      const std::string form = fmt::format(".x{}{}", count, transposed ? ".trans" : "");
      p.expect_bits("ldmatrix" + form, load_matrices(rows + own_row, count, transposed),
                    [&](int t, int e) { return data[place(t, e)]; });
      if (!b.target().has(Feature::stmatrix)) continue;

      std::vector<Bits> stored(256, 9);
      const Value to = p.shared_input(u16, stored);
      const auto fragment = [&](int t, int e) { return stored[place(t, e)] = data[t * 8 + e]; };
      store_matrices(to + own_row, p.load_bits(vector_of(u16, 2 * count), fragment), transposed);
      b.barrier();
      p.expect_shared("stmatrix" + form, to, 256, [&](int, int i) { return stored[i]; });
    }
  }
}

void early_start(Probe& p) {
  wait_for_previous_kernel(p.b);
  let_next_kernel_start(p.b);
  p.expect("a copy", p.load(i32, [](int t, int) { return 3 * t; }), [](int t, int) { return 3 * t; });
}

}  // namespace

std::vector<Recipe> hopper_recipes(const Target& target) {
  std::vector<Recipe> recipes = {{"named_barriers", named_barriers},
                                 {"async_copies", async_copies},
                                 {"matrix_accesses", matrix_accesses, {.threads = 32}}};
  if (!target.has(Feature::wgmma)) return recipes;
  recipes.insert(recipes.end(), {{"producer_and_consumers", producer_and_consumers, {.threads = 384}},
                                 {"clusters", clusters, {.threads = 64, .cluster = 4}, 8},
                                 {"cluster_start", cluster_start, {.threads = 64, .cluster = 2}, 4},
                                 {"early_start", early_start},
                                 {"awaited_copies", awaited_copies}});
  return recipes;
}

}  // namespace wavesmith::test
