// Races between blocks, and atomics whose order or scope is too weak.
#include "sim/faulty_kernels.hpp"

namespace wavesmith::test {
namespace {

using enum Finding::Kind;
using enum Order;

void blocks_write_one_element(Draft& k) {
  const Value block = k.b.block_id();
  k.b.store(k.blamed(k.out) + block * (k.mended ? k.threads : k.threads - 1) + k.t, block + 1);
  k.expected = {race,
                "out",
                {"global \"out\" [element " + std::to_string(k.threads - 1) + "]", "of block 0 writes it",
                 "of block 1 writes it", "Nothing orders the two blocks"}};
}

void sum_without_atomics(Draft& k) {
  k.b.when(k.t == 0, [&] {
    if (k.mended) return void(k.b.atomic(AtomicOp::add, k.out, 1));
    k.b.store(k.blamed(k.out), k.b.load(k.out) + 1);
  });
  k.expected = {race, "out", {"global \"out\" [element 0]", "Nothing orders the two blocks"}};
  k.mended_result = 2;
}

void sum_of_block_scope(Draft& k) {
  const Scope scope = k.mended ? Scope::device : Scope::block;
  k.b.atomic(AtomicOp::add, k.blamed(k.out), 1, {.scope = scope});
  k.expected = {race, "out", {"updates it atomically", "not atomic for other blocks"}};
  k.mended_result = 2 * k.threads;
}

void mixed_scopes(Draft& k) {
  const auto add_one = [&] { k.b.atomic(AtomicOp::add, k.blamed(k.out), 1); };
  k.b.when(k.t == 0, [&] {
    add_one();
    const Scope scope = k.mended ? Scope::device : Scope::block;
    k.b.when(k.b.block_id() == 0, [&] { k.b.atomic(AtomicOp::add, k.blamed(k.out), 1, {.scope = scope}); });
    add_one();
  });
  k.expected = {race, "out", {"not atomic for other blocks"}};
  k.mended_result = 5;
}

void write_sevens(Draft& k) {
  k.b.for_range(k.t, 256, k.threads, [&](const Value& i) { k.b.store(k.blamed(k.fresh) + i, 7); });
  k.b.barrier();
}

void sum_sevens(Draft& k) {
  Var sum = k.b.var(0);
  k.b.for_range(0, 256, [&](const Value& i) { sum += k.b.load(k.blamed(k.fresh) + i); });
  k.b.store(k.out, sum);
  k.expected = {race,
                "fresh",
                {"global \"fresh\" [element 0]", "wave 0 of block 0 writes it", "wave 0 of block 1 reads it",
                 "a release by the first and an acquire by the second", "device's scope"}};
  k.mended_result = 1792;
}

struct Handover {
  Order store = relaxed;
  Order load = relaxed;
  std::optional<Scope> fence_before = {};
  std::optional<Scope> fence_after = {};
};

// Block 0 writes 256 sevens and sets a flag. Block 1 waits for the flag and sums them.
void hand_over(Draft& k, const Handover& how) {
  k.b.when(k.b.block_id() == 0, [&] {
    write_sevens(k);
    k.b.when(k.t == 0, [&] {
      if (how.fence_before) k.b.fence(release, *how.fence_before);
      k.b.atomic_store(k.flag, 1, {how.store});
    });
  });
  k.b.when(k.b.block_id() == 1 && k.t == 0, [&] {
    k.b.while_loop([&] { return k.b.atomic_load(k.flag, {how.load}) == 0; }, nullptr);
    if (how.fence_after) k.b.fence(acquire, *how.fence_after);
    sum_sevens(k);
  });
}

void relaxed_flag(Draft& k) { hand_over(k, k.mended ? Handover{release, acquire} : Handover{}); }
void flag_without_release(Draft& k) { hand_over(k, {k.mended ? release : relaxed, acquire}); }
void flag_without_acquire(Draft& k) { hand_over(k, {release, k.mended ? acquire : relaxed}); }

void flag_with_one_fence(Draft& k) {
  hand_over(k, {.fence_before = Scope::device,
                .fence_after = k.mended ? std::optional(Scope::device) : std::nullopt});
}

void flag_with_a_block_fence(Draft& k) {
  hand_over(k, {.fence_before = k.mended ? Scope::device : Scope::block, .fence_after = Scope::device});
}

// Nobody waits: whichever block draws the second ticket does the sum.
void relaxed_ticket(Draft& k) {
  k.b.store(k.blamed(k.fresh) + k.b.block_id() * k.threads + k.t, 7);
  k.b.barrier();
  k.b.when(k.t == 0, [&] {
    k.b.when(k.b.atomic(AtomicOp::add, k.flag, 1, {k.mended ? acq_rel : relaxed}) == 1, [&] {
      Var sum = k.b.var(0);
      k.b.for_range(0, 2 * k.threads, [&](const Value& i) { sum += k.b.load(k.blamed(k.fresh) + i); });
      k.b.store(k.out, sum);
    });
  });
  k.expected = {race, "fresh", {"Nothing orders the two blocks"}};
  k.mended_result = 14 * k.threads;
}

// A release covers what other waves wrote only if a barrier has made that known to the releasing thread.
void release_before_the_barrier(Draft& k) {
  k.b.when(k.t == k.lanes, [&] { k.b.store(k.blamed(k.out) + 1 + k.b.block_id(), 7); });
  if (k.mended) k.b.barrier();
  k.b.when(k.t == 0, [&] {
    k.b.when(k.b.atomic(AtomicOp::add, k.flag, 1, {acq_rel}) == 1,
             [&] { k.b.store(k.out, k.b.load(k.blamed(k.out) + 2 - k.b.block_id())); });
  });
  k.expected = {race, "out", {"wave 1 of block", "Nothing orders the two blocks"}};
  k.mended_result = 7;
}

// A fence releases only what its own thread knows of by then.
void fence_before_the_barrier(Draft& k) {
  k.b.when(k.t == k.lanes, [&] { k.b.store(k.blamed(k.out) + 1 + k.b.block_id(), 7); });
  if (!k.mended) k.blamed(k.b).fence(release, Scope::device);
  k.blamed(k.b).barrier();
  k.b.when(k.t == 0, [&] {
    if (k.mended) k.b.fence(release, Scope::device);
    k.b.when(k.b.atomic(AtomicOp::add, k.blamed(k.flag), 1) == 1, [&] {
      k.b.fence(acquire, Scope::device);
      k.b.store(k.out, k.b.load(k.blamed(k.out) + 2 - k.b.block_id()));
    });
  });
  k.expected = {race, "out", {"wave 1 of block", "Move the fence after the barrier"}};
  k.mended_result = 7;
}

void acquire_after_the_barrier(Draft& k) {
  const Value ticket = k.b.shared("ticket", i32, 1);
  k.b.when(k.t == 0, [&] {
    k.b.store(k.blamed(k.out) + 1 + k.b.block_id(), 7);
    k.b.store(ticket, k.b.atomic(AtomicOp::add, k.flag, 1, {release}));
    if (k.mended) k.b.fence(acquire, Scope::device);
  });
  k.b.barrier();
  k.b.when(k.t == k.lanes && k.b.load(ticket) == 1, [&] {
    if (!k.mended) k.b.fence(acquire, Scope::device);
    k.b.store(k.out, k.b.load(k.blamed(k.out) + 2 - k.b.block_id()));
  });
  k.expected = {race, "out", {"The release is there", "before any barrier"}};
  k.mended_result = 7;
}

}  // namespace

std::vector<FaultyKernel> global_faults() {
  const auto two_blocks = [](const char* name, void (*write)(Draft&), bool spins = false) {
    return FaultyKernel{.name = name, .write = write, .blocks = 2, .may_hang = spins};
  };
  return {
      two_blocks("blocks_write_one_element", blocks_write_one_element),
      two_blocks("sum_without_atomics", sum_without_atomics),
      two_blocks("sum_of_block_scope", sum_of_block_scope),
      two_blocks("mixed_scopes", mixed_scopes),
      two_blocks("relaxed_flag", relaxed_flag, true),
      two_blocks("flag_without_release", flag_without_release, true),
      two_blocks("flag_without_acquire", flag_without_acquire, true),
      two_blocks("flag_with_one_fence", flag_with_one_fence, true),
      two_blocks("flag_with_a_block_fence", flag_with_a_block_fence, true),
      two_blocks("relaxed_ticket", relaxed_ticket),
      two_blocks("release_before_the_barrier", release_before_the_barrier),
      two_blocks("fence_before_the_barrier", fence_before_the_barrier),
      two_blocks("acquire_after_the_barrier", acquire_after_the_barrier),
  };
}

}  // namespace wavesmith::test
