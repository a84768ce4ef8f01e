// Misuse of TMA, mbarriers, wgmma and clusters.
#include "sim/faulty_kernels.hpp"

namespace wavesmith::test {
namespace {

using namespace hopper;
using enum Finding::Kind;

// A box has one word for each thread of two waves.
constexpr int box_bytes = 256;

struct Tma {
  explicit Tma(const Draft& k)
      : map(tensor_map(k.rows, {4, 16})),
        tile(k.b.shared("tile", i32, 128, 128)),
        full(k.b.shared("full", u64, 1)) {}

  TensorMap map;
  Value tile;
  Value full;
};

void initialize(const Draft& k, const Value& barrier) {
  k.b.when(k.t == 0, [&] {
    mbarrier_init(barrier, 1);
    fence_mbarrier_init(k.b);
  });
  k.b.barrier();
}

void load_box(const Draft& k, const Tma& tma, int announced_bytes = box_bytes,
              SourceLocation where = here()) {
  const SourceScope scope(k.b, where);
  k.b.when(k.t == 0, [&] {
    mbarrier_arrive(tma.full, announced_bytes);
    tma_load(tma.tile, tma.map, {0, 0}, tma.full);
  });
}

void tma_tile_read_early(Draft& k) {
  const Tma tma(k);
  initialize(k, tma.full);
  load_box(k, k.blamed(tma));
  k.b.barrier();
  if (k.mended) mbarrier_wait(tma.full, 0);
  k.b.store(k.out + k.t, k.b.load(k.blamed(tma.tile) + k.t));
  mbarrier_wait(tma.full, 0);
  k.expected = {race, "tile", {"starts a TMA copy into it", "has not waited for the mbarrier phase"}};
  k.mended_result = 1;
}

void stale_parity(Draft& k) {
  const Tma tma(k);
  initialize(k, tma.full);
  load_box(k, tma);
  mbarrier_wait(tma.full, 0);
  k.b.barrier();
  load_box(k, k.blamed(tma));
  k.b.barrier();
  mbarrier_wait(tma.full, k.mended ? 1 : 0);
  k.b.store(k.out + k.t, k.b.load(k.blamed(tma.tile) + k.t));
  k.b.barrier();
  mbarrier_wait(tma.full, 1);
  k.expected = {race, "tile", {"has not waited for the mbarrier phase"}};
  k.expected.most_others = 1;  // The stale wait can also miss its phase.
}

void tma_refills_a_tile_in_use(Draft& k) {
  const Tma tma(k);
  initialize(k, tma.full);
  load_box(k, tma);
  mbarrier_wait(tma.full, 0);
  k.b.barrier();
  k.b.store(k.out + k.t, k.b.load(k.blamed(tma.tile) + k.t));
  if (k.mended) k.b.barrier();
  load_box(k, k.blamed(tma));
  mbarrier_wait(tma.full, 1);
  k.expected = {race, "tile", {"wave 0 starts a TMA copy into it", "wave 1 reads it"}};
}

void tma_source_overwritten(Draft& k) {
  const Tma tma(k);
  initialize(k, tma.full);
  load_box(k, k.blamed(tma));
  k.b.barrier();
  if (k.mended) mbarrier_wait(tma.full, 0);
  k.b.when(k.t == 35, [&] { k.b.store(k.blamed(k.rows.data) + k.t, 2); });
  k.b.barrier();
  mbarrier_wait(tma.full, 0);
  k.expected = {
      race, "rows", {"global \"rows\" [2, 3]", "starts an async copy from it", "wait for that copy"}};
}

void too_few_bytes(Draft& k) {
  const Tma tma(k);
  initialize(k, tma.full);
  k.b.when(k.t == 0, [&] {
    mbarrier_arrive(k.blamed(tma.full), k.mended ? 2 * box_bytes : box_bytes);
    tma_load(tma.tile, tma.map, {0, 0}, tma.full);
    tma_load(k.blamed(tma.tile) + 64, tma.map, {4, 0}, tma.full);
  });
  k.b.barrier();
  mbarrier_wait(tma.full, 0);
  k.expected = {mbarrier, "full", {"wrong byte count", "must announce all the bytes"}};
}

void too_many_bytes(Draft& k) {
  const Tma tma(k);
  initialize(k, tma.full);
  load_box(k, tma, k.mended ? box_bytes : box_bytes + 16);
  mbarrier_wait(k.blamed(tma.full), 0);
  k.expected = {stopped, "", {"deadlock", "lacks 0 of 1 arrivals and 16 bytes"}};
}

void phase_can_be_missed(Draft& k) {
  const Value ready = k.b.shared("ready", u64, 1);
  initialize(k, ready);
  k.b.when(k.t == 0, [&] { mbarrier_arrive(ready); });
  k.b.when(k.wave == 1, [&] { mbarrier_wait(k.blamed(ready), 0); });
  if (k.mended) k.b.barrier();
  k.b.when(k.t == 0, [&] {
    // A pause usually lets the waiter through, and promises nothing.
    k.b.for_range(0, 2000, [](const Value&) {});
    mbarrier_arrive(k.blamed(ready));
  });
  k.expected = {mbarrier,
                "ready",
                {"a phase can be missed", "wave 1 waits for a phase"},
                "parity 0 lacks 1 of 1 arrivals"};
}

void init_without_fence(Draft& k) {
  const Tma tma(k);
  k.b.when(k.t == 0, [&] {
    mbarrier_init(k.blamed(tma.full), 1);
    if (k.mended) fence_mbarrier_init(k.b);
  });
  k.b.barrier();
  load_box(k, k.blamed(tma));
  mbarrier_wait(tma.full, 0);
  k.expected = {proxy_fence, "full", {"initialises it as an mbarrier", "`fence_mbarrier_init`"}};
}

void init_without_barrier(Draft& k) {
  const Value ready = k.b.shared("ready", u64, 1);
  k.b.when(k.t == 0, [&] { mbarrier_init(k.blamed(ready), 1); });
  if (k.mended) k.b.barrier();
  k.b.when(k.t == 32, [&] { mbarrier_arrive(k.blamed(ready)); });
  k.expected = {race, "ready", {"initialises it as an mbarrier", "No barrier"}, "is not initialised"};
}

void store_box(const Draft& k, const Tma& tma, SourceLocation where = here()) {
  const SourceScope scope(k.b, where);
  k.b.when(k.t == 0, [&] {
    tma_store(tma.tile, tma.map, {0, 0});
    tma_store_commit(k.b);
  });
}

void tma_store_without_proxy_fence(Draft& k) {
  const Tma tma(k);
  k.b.store(k.blamed(tma.tile) + k.t, k.t);
  if (k.mended) fence_async_proxy(k.b);
  k.b.barrier();
  store_box(k, k.blamed(tma));
  tma_store_wait(k.b, 0);
  k.expected = {proxy_fence, "tile", {"[elements 0-3]", "starts a TMA store from it", "`fence_async_proxy`"}};
}

// Other lanes have unfenced writes too, which do not matter since TMA does not read them.
void proxy_fence_before_the_write(Draft& k) {
  const Tma tma(k);
  k.b.store(tma.tile + 64 + k.t, k.t);
  k.b.when(k.t == 0, [&] {
    if (!k.mended) fence_async_proxy(k.b);
    k.b.store(k.blamed(tma.tile), k.b.constant(vector_of(i32, 64), 3));
    if (k.mended) fence_async_proxy(k.b);
  });
  store_box(k, k.blamed(tma));
  tma_store_wait(k.b, 0);
  k.expected = {proxy_fence, "tile", {"`fence_async_proxy` afterwards"}};
}

void tma_store_buffer_reused(Draft& k) {
  const Tma tma(k);
  k.b.store(tma.tile + k.t, k.t);
  fence_async_proxy(k.b);
  k.b.barrier();
  store_box(k, k.blamed(tma));
  if (k.mended) tma_store_wait(k.b, 0);
  k.blamed(k.b).barrier();
  k.b.store(k.blamed(tma.tile) + k.t, 1000);
  tma_store_wait(k.b, 0);
  k.expected = {race, "tile", {"Wave 0 does not wait for that store before the barrier at"}};
}

// 64 rows of 64 ones, which serve as both operands.
Value fill_with_ones(const Draft& k, SourceLocation where = here()) {
  const SourceScope scope(k.b, where);
  Value tile = k.b.shared("tile", bf16, 4096, 1024);
  k.b.store(tile + k.t * 32, k.b.constant(vector_of(bf16, 32), 1));
  return tile;
}

Value start_wgmma(Draft& k, const Value& tile, SourceLocation where = here()) {
  const SourceScope scope(k.b, where);
  const Value descriptor = matrix_descriptor(tile, {});
  Value sums = wgmma(wgmma_fence(k.b, {k.b.constant(vector_of(f32, 4), 0)})[0], descriptor, descriptor);
  wgmma_commit(k.b);
  k.mended_result = 16;
  return sums;
}

void keep(const Draft& k, const Value& sums, SourceLocation where = here()) {
  const SourceScope scope(k.b, where);
  k.b.store(k.out + k.t, cast(sums[0], i32));
}

void wgmma_without_proxy_fence(Draft& k) {
  const Value tile = fill_with_ones(k, k.blamed(here()));
  if (k.mended) fence_async_proxy(k.b);
  k.b.barrier();
  keep(k, wgmma_wait(k.b, 0, {start_wgmma(k, k.blamed(tile))})[0]);
  k.expected = {proxy_fence, "tile", {"starts a wgmma that reads it", "`fence_async_proxy`"}};
}

void proxy_fence_in_one_thread(Draft& k) {
  const Value tile = fill_with_ones(k, k.blamed(here()));
  k.b.when(k.b.lane_id() < (k.mended ? 32 : 1), [&] { fence_async_proxy(k.b); });
  k.b.barrier();
  keep(k, wgmma_wait(k.b, 0, {start_wgmma(k, k.blamed(tile))})[0]);
  k.expected = {proxy_fence, "tile", {"Each thread that writes"}};
}

void wgmma_tile_overwritten(Draft& k) {
  const Value tile = fill_with_ones(k);
  fence_async_proxy(k.b);
  k.b.barrier();
  Value sums = start_wgmma(k, k.blamed(tile));
  if (k.mended) sums = wgmma_wait(k.b, 0, {sums})[0];
  k.blamed(k.b).barrier();
  k.b.when(k.t == 0, [&] { k.b.store(k.blamed(tile), 2); });
  keep(k, k.mended ? sums : wgmma_wait(k.b, 0, {sums})[0]);
  k.expected = {race, "tile", {"[element 0]", "does not wait for that wgmma before the barrier at"}};
}

void accumulator_read_in_flight(Draft& k) {
  const Value tile = fill_with_ones(k);
  fence_async_proxy(k.b);
  k.b.barrier();
  const Value sums = start_wgmma(k, tile);
  keep(k, k.blamed(wgmma_wait(k.b, k.mended ? 0 : 1, {sums})[0]));
  wgmma_wait(k.b, 0);
  k.expected = {stopped, "", {"may still be in flight"}};
}

// A loop of three passes around wgmmas whose B is all ones. `in` makes values that LLVM cannot foresee.
struct WgmmaLoop {
  explicit WgmmaLoop(Draft& draft) : k(draft), ones(matrix_descriptor(fill_with_ones(k), {})) {
    fence_async_proxy(k.b);
    k.b.barrier();
  }

  // Each element is `number`.
  [[nodiscard]] Value loaded(Type type, const Operand& number, SourceLocation where = here()) const {
    const SourceScope scope(k.b, where);
    return concat(std::vector(type.length, cast(cast(k.b.load(k.in + number), f32), type.element)));
  }

  [[nodiscard]] Value start(const Value& first_sums, const Value& a, SourceLocation where = here()) const {
    const SourceScope scope(k.b, where);
    const bool a_is_shared = a.type() == u64;
    const std::vector fenced =
        wgmma_fence(k.b, a_is_shared ? std::vector{first_sums} : std::vector{first_sums, a});
    Value result = wgmma(fenced[0], a_is_shared ? a : fenced[1], ones);
    wgmma_commit(k.b);
    return result;
  }

  void run(const std::function<void(Value)>& pass, SourceLocation where = here()) const {
    const SourceScope scope(k.b, where);
    const Value passes = k.b.load(k.in + 3);
    k.b.for_range(0, passes, [&](const Value& i) {
      const SourceScope own_lines(k.b, std::nullopt);
      pass(i);
    });
  }

  void finish(int mended_result) const {
    keep(k, wgmma_wait(k.b, 0, {sums})[0]);
    k.mended_result = mended_result;
  }

  static constexpr Type a_type = vector_of(bf16, 8);
  static constexpr Type sums_type = vector_of(f32, 4);
  Draft& k;
  Value ones;
  Var sums = k.b.var(loaded(sums_type, 0));
};

ExpectedFinding rewritten(const std::string& operand) {
  return {stopped, "", {"overwrites the registers of " + operand, "may still be in flight", "`wgmma_wait`"}};
}

void a_rewritten_in_flight(Draft& k) {
  WgmmaLoop loop(k);
  loop.run([&](const Value& i) {
    wgmma_wait(k.b, k.mended ? 0 : 1);
    const Value a = loop.loaded(WgmmaLoop::a_type, k.blamed(i));
    loop.sums = loop.start(loop.sums, k.blamed(a));
  });
  loop.finish(16 * (0 + 1 + 2));
  k.expected = rewritten("operand A");
}

// The fault does not depend on the data: every pass loads the same numbers.
void a_loaded_before_the_wait(Draft& k) {
  WgmmaLoop loop(k);
  loop.run([&](const Value&) {
    if (k.mended) wgmma_wait(k.b, 0);
    const Value a = k.b.load(k.blamed(bitcast(k.flag, pointer_to(bf16))), 8);
    wgmma_wait(k.b, 0);
    loop.sums = loop.start(loop.sums, k.blamed(a));
  });
  loop.finish(0);
  k.expected = rewritten("operand A");
}

// Each A has a pass of the other's to finish in, but only with a wait after both.
void double_buffer_lacks_a_wait(Draft& k) {
  WgmmaLoop loop(k);
  loop.run([&](const Value& i) {
    loop.sums = loop.start(loop.sums, loop.loaded(WgmmaLoop::a_type, i));
    if (k.mended) wgmma_wait(k.b, 1);
    loop.sums = loop.start(loop.sums, loop.loaded(WgmmaLoop::a_type, k.blamed(i) + 1));
    wgmma_wait(k.b, 1);
  });
  loop.finish(16 * (1 + 3 + 5));
  k.expected = rewritten("operand A");
}

// The twin's A is the same in every pass, so it may stay in flight.
void a_variable_assigned_in_flight(Draft& k) {
  WgmmaLoop loop(k);
  Var a = k.b.var(loop.loaded(WgmmaLoop::a_type, 1));
  loop.run([&](const Value& i) {
    loop.sums = loop.start(loop.sums, k.blamed(Value(a)));
    if (!k.mended) a = loop.loaded(WgmmaLoop::a_type, i);
    wgmma_wait(k.b, 1);
  });
  loop.finish(16 * 3);
  k.expected = rewritten("operand A");
}

void accumulator_restarted_in_flight(Draft& k) {
  WgmmaLoop loop(k);
  loop.run([&](const Value& i) {
    if (k.mended) wgmma_wait(k.b, 0);
    loop.sums = loop.start(loop.loaded(WgmmaLoop::sums_type, k.blamed(i)), loop.ones);
  });
  loop.finish(2 + 16);
  k.expected = rewritten("the accumulator");
}

void accumulator_reset_in_flight(Draft& k) {
  WgmmaLoop loop(k);
  loop.run([&](const Value& i) {
    k.b.when(i == 1, [&] {
      if (k.mended) wgmma_wait(k.b, 0);
      loop.sums = loop.loaded(WgmmaLoop::sums_type, 5);
    });
    loop.sums = loop.start(k.blamed(Value(loop.sums)), loop.ones);
  });
  loop.finish(5 + 2 * 16);
  k.expected = rewritten("the accumulator");
}

// Each pass means to read the last one's product while its own is computed.
void result_overwritten_in_flight(Draft& k) {
  WgmmaLoop loop(k);
  loop.run([&](const Value&) {
    wgmma_fence(k.b, {});
    const Value zeros = k.b.constant(WgmmaLoop::sums_type, 0);
    const Value product = wgmma(k.blamed(zeros), loop.ones, loop.ones, {.overwrites = true});
    wgmma_commit(k.b);
    keep(k, k.blamed(wgmma_wait(k.b, 1, {loop.sums})[0]));
    loop.sums = k.mended ? wgmma_wait(k.b, 0, {product})[0] : product;
  });
  loop.finish(16);
  k.expected = {stopped, "", {"has run again while this result of it was in flight"}};
}

void block_exits_early(Draft& k) {
  const Value slot = k.b.shared("slot", i32, 1);
  k.b.when(k.t == 0, [&] { k.b.store(slot, 5); });
  cluster_barrier(k.b);
  k.b.when(cluster_rank(k.b) == 1, [&] { k.b.store(k.out + k.t, k.b.load(k.blamed(map_to_rank(slot, 0)))); });
  if (k.mended) cluster_barrier(k.b);
  k.expected = {
      early_exit, "slot", {"block 0 may end", "of block 1 reads it", "`cluster_barrier`"}, "which has ended"};
  k.mended_result = 5;
}

void block_barrier_for_a_peer(Draft& k) {
  const Value slot = k.b.shared("slot", i32, 1);
  const Value peers = map_to_rank(slot, 0);
  cluster_barrier(k.b);
  k.b.when(cluster_rank(k.b) == 1 && k.t == 0, [&] { k.b.store(k.blamed(peers), 5); });
  k.mended ? cluster_barrier(k.b) : k.b.barrier();
  k.b.when(cluster_rank(k.b) == 0, [&] { k.b.store(k.out + k.t, k.b.load(k.blamed(slot))); });
  cluster_barrier(k.b);
  k.expected = {
      race, "slot", {"in block 0", "wave 0 of block 1 writes it", "No cluster barrier or mbarrier"}};
  k.mended_result = 5;
}

void peer_may_not_have_started(Draft& k) {
  const Value slot = k.b.shared("slot", i32, 1);
  if (k.mended) cluster_barrier(k.b);
  k.b.when(cluster_rank(k.b) == 1 && k.t == 0, [&] { k.b.store(k.blamed(map_to_rank(slot, 0)), 5); });
  cluster_barrier(k.b);
  k.b.when(cluster_rank(k.b) == 0, [&] { k.b.store(k.out + k.t, k.b.load(slot)); });
  k.expected = {race, "slot", {"the start of a block", "wave 0 of block 1 writes it", "`cluster_barrier`"}};
  k.mended_result = 5;
}

void overwriting_wgmma_without_fence(Draft& k) {
  const Value tile = fill_with_ones(k);
  fence_async_proxy(k.b);
  k.b.barrier();
  keep(k, wgmma_wait(k.b, 0, {start_wgmma(k, tile)})[0]);
  if (k.mended) wgmma_fence(k.b, {});
  const Value descriptor = matrix_descriptor(tile, {});
  const Value sums =
      wgmma(k.blamed(k.b.constant(vector_of(f32, 4), 7)), descriptor, descriptor, {.overwrites = true});
  wgmma_commit(k.b);
  keep(k, wgmma_wait(k.b, 0, {sums})[0]);
  k.expected = {stopped, "", {"no `wgmma_fence`"}};
}

}  // namespace

std::vector<FaultyKernel> hopper_faults() {
  std::vector<FaultyKernel> kernels = {
      {"tma_tile_read_early", tma_tile_read_early},
      {.name = "stale_parity", .write = stale_parity, .may_hang = true},
      {"tma_refills_a_tile_in_use", tma_refills_a_tile_in_use},
      {"tma_source_overwritten", tma_source_overwritten},
      {.name = "too_few_bytes", .write = too_few_bytes, .may_hang = true},
      {.name = "too_many_bytes", .write = too_many_bytes, .may_hang = true},
      {.name = "phase_can_be_missed", .write = phase_can_be_missed, .may_hang = true},
      {.name = "init_without_fence", .write = init_without_fence, .may_hang = true},
      {.name = "init_without_barrier", .write = init_without_barrier, .may_hang = true},
      {"tma_store_without_proxy_fence", tma_store_without_proxy_fence},
      {"proxy_fence_before_the_write", proxy_fence_before_the_write},
      {"tma_store_buffer_reused", tma_store_buffer_reused},
      {.name = "wgmma_without_proxy_fence", .write = wgmma_without_proxy_fence, .waves = 4},
      {.name = "proxy_fence_in_one_thread", .write = proxy_fence_in_one_thread, .waves = 4},
      {.name = "wgmma_tile_overwritten", .write = wgmma_tile_overwritten, .waves = 4},
      {.name = "accumulator_read_in_flight", .write = accumulator_read_in_flight, .waves = 4},
      {.name = "a_rewritten_in_flight", .write = a_rewritten_in_flight, .waves = 4, .may_hang = true},
      {.name = "a_loaded_before_the_wait", .write = a_loaded_before_the_wait, .waves = 4, .may_hang = true},
      {.name = "double_buffer_lacks_a_wait",
       .write = double_buffer_lacks_a_wait,
       .waves = 4,
       .may_hang = true},
      {.name = "a_variable_assigned_in_flight",
       .write = a_variable_assigned_in_flight,
       .waves = 4,
       .may_hang = true},
      {.name = "accumulator_restarted_in_flight",
       .write = accumulator_restarted_in_flight,
       .waves = 4,
       .may_hang = true},
      {.name = "accumulator_reset_in_flight",
       .write = accumulator_reset_in_flight,
       .waves = 4,
       .may_hang = true},
      {.name = "result_overwritten_in_flight",
       .write = result_overwritten_in_flight,
       .waves = 4,
       .may_hang = true},
      {.name = "block_exits_early", .write = block_exits_early, .blocks = 2, .cluster = 2, .may_hang = true},
      {.name = "block_barrier_for_a_peer", .write = block_barrier_for_a_peer, .blocks = 2, .cluster = 2},
      {.name = "peer_may_not_have_started",
       .write = peer_may_not_have_started,
       .blocks = 2,
       .cluster = 2,
       .may_hang = true},
      {.name = "overwriting_wgmma_without_fence",
       .write = overwriting_wgmma_without_fence,
       .waves = 4,
       .may_hang = true},
  };
  for (FaultyKernel& kernel : kernels) kernel.chips = FaultyKernel::Chips::only_hopper;
  return kernels;
}

}  // namespace wavesmith::test
