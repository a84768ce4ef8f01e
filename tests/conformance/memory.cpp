// Loads, stores, barriers, atomics and printf.
#include <algorithm>

#include "conformance/probe.hpp"

namespace wavesmith::test {
namespace {

constexpr std::array orders = {Order::relaxed, Order::acquire, Order::release, Order::acq_rel};
constexpr std::array scopes = {Scope::block, Scope::device, Scope::system};

void accesses(Probe& p) {
  const Builder& b = p.b;
  for (const Type type : {Type(u8), Type(bf16), vector_of(u8, 3), vector_of(u16, 2), vector_of(u16, 3),
                          Type(f64), vector_of(u32, 3), vector_of(e4m3fnuz, 16), vector_of(u32, 8)}) {
    const int n = type.length;
    const std::string name = type.to_string();
    const std::vector<Bits> data = p.random_bits(type.element, p.threads() * n);
    const Value from = p.input(type.element, data) + p.thread * n;
    const Value wanted = p.thread % 3 == 1;
    // The lanes that are masked point far outside the buffer.
    p.expect_bits("load_if of " + name, b.load_if(wanted, select(wanted, from, from - (1LL << 40)), n),
                  [&](int t, int e) { return t % 3 == 1 ? data[t * n + e] : 0; });

    const std::vector<Bits> before = p.random_bits(type.element, p.threads() * n);
    std::vector<Bits> after = before;
    for (std::size_t i = 0; i < after.size(); ++i) after[i] = i / n % 3 == 1 ? data[i] : before[i];
    b.store_if(wanted, p.array("store_if of " + name, type.element, before, after) + p.thread * n,
               b.load(from, n));

    const Value slots = b.shared("slots_" + name, type.element, std::int64_t{256} * n);
    b.store(slots + b.thread_id() * n, b.load(from, n));
    n % 2 == 0 ? b.barrier() : b.barrier_keeping_copies();
    p.expect_bits("another wave's shared " + name, b.load(slots + (b.thread_id() + 65) % 256 * n, n),
                  [&](int t, int e) { return data[(t / 256 * 256 + (t + 65) % 256) * n + e]; });

    const Value neighbours = b.shared("neighbours_" + name, type.element, std::int64_t{256} * n);
    b.store(neighbours + b.thread_id() * n, b.load(from, n));
    b.wave_barrier();
    p.expect_bits("another lane's shared " + name, b.load(neighbours + (b.thread_id() ^ 5) * n, n),
                  [&](int t, int e) { return data[(t ^ 5) * n + e]; });
  }
}

void pointers(Probe& p) {
  const Builder& b = p.b;
  const Value global = p.input(u32, {0x03020100, 0x07060504, 0x0b0a0908, 0x0f0e0d0c});
  const Value shared = p.shared_input(u32, {0x03020100, 0x07060504, 0x0b0a0908, 0x0f0e0d0c});
  for (const Value& base : {global, shared}) {
    const std::string name = base.type().to_string();
    const Value bytes = bitcast(base, pointer_to(u8, base.type().space));
    p.expect("a negative i8 offset from " + name, b.load(bytes + 15 + cast(-(p.thread % 16), i8)),
             [](int t, int) { return 15 - t % 16; });
    p.expect("minus a u32 from " + name, b.load(bytes + 15 - cast(p.thread % 16, u32)),
             [](int t, int) { return 15 - t % 16; });
    p.expect("address_of " + name, address_of(base + p.thread % 4) - address_of(base),
             [](int t, int) { return t % 4 * 4; });
  }
  p.expect("the alignment of a shared array", address_of(shared) % 1024, [](int, int) { return 0; });
}

Bits updated(AtomicOp op, Scalar type, Bits old, Bits value) {
  const bool less = is_signed_integer(type) ? decode(type, value) < decode(type, old) : value < old;
  switch (op) {
    case AtomicOp::add:
      return is_float(type) ? encode(type, decode(type, old) + decode(type, value)) : old + value;
    case AtomicOp::min: return less ? value : old;
    case AtomicOp::max: return less ? old : value;
    case AtomicOp::bit_and: return old & value;
    case AtomicOp::bit_or: return old | value;
    case AtomicOp::bit_xor: return old ^ value;
    default: return value;
  }
}

// Four threads of different waves update each slot, and then each thread updates one of its own.
void atomic_updates(Probe& p, Scalar type, const Value& slots) {
  constexpr std::array names = {"add", "min", "max", "and", "or", "xor", "exchange"};
  const Builder& b = p.b;
  const auto operands = [&] {
    std::vector<Bits> bits = p.random_bits(type, p.threads());
    for (Bits& element : bits)
      element = is_float(type) ? encode(type, static_cast<double>(element % 99)) : element;
    return bits;
  };
  const std::vector<Bits> start = operands();
  const std::vector<Bits> change = operands();
  const Value first = p.load_bits(type, [&](int t, int) { return start[t]; });
  const Value second = p.load_bits(type, [&](int t, int) { return change[t]; });
  const Value own = slots + p.thread;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const auto op = static_cast<AtomicOp>(i);
    if (is_float(type) && op != AtomicOp::add && op != AtomicOp::exchange) continue;
    const std::string label = fmt::format("atomic {} through {}", names.at(i), slots.type().to_string());
    b.atomic_store(own, first);
    p.expect_bits(label + ", old value", b.atomic(op, own, second), [&](int t, int) { return start[t]; });
    p.expect_bits(label, b.atomic_load(own),
                  [&](int t, int) { return updated(op, type, start[t], change[t]); });
    if (op == AtomicOp::exchange) continue;
    b.atomic_store(own, first);
    b.barrier();
    b.atomic(op, slots + p.thread % 64, second);
    b.barrier();
    p.expect_bits(label + ", contended", b.atomic_load(own), [&](int t, int) {
      Bits slot = start[t];
      for (int other = t; t < 64 && other < p.threads(); other += 64)
        slot = updated(op, type, slot, change[other]);
      return slot;
    });
  }
  if (!is_float(type)) {
    const std::string label = "compare_exchange through " + slots.type().to_string();
    p.expect_bits(label + ", old value", b.compare_exchange(own, second ^ cast(p.thread & 1, type), first),
                  [&](int t, int) { return change[t]; });
    p.expect_bits(label, b.atomic_load(own), [&](int t, int) { return t % 2 == 0 ? start[t] : change[t]; });
  }
  b.atomic_store(own, 0);
}

Value slots_in(Probe& p, AddressSpace space, Scalar type) {
  const std::vector<Bits> zeros(p.threads());
  if (space == AddressSpace::global) return p.array("atomic slots", type, zeros, zeros);
  return p.b.shared(fmt::format("slots_{}", name_of(type)), type, p.threads());
}

void atomics_in(Probe& p, AddressSpace space) {
  for (const Scalar type : {i32, u32, i64, u64, f32, f64}) atomic_updates(p, type, slots_in(p, space, type));
}

// Each thread updates a slot of its own, and then every thread one of the first three. The sums are exact.
void vector_atomics(Probe& p, AddressSpace space, Type type, AtomicOp op) {
  const Builder& b = p.b;
  const int n = type.length;
  const std::vector<double> numbers = p.small_integers(2 * p.threads() * n);
  const auto start = [&](int t, int e) { return encode(type.element, numbers[t * n + e]); };
  const auto change = [&](int t, int e) { return start(t + p.threads(), e); };
  const std::string label = fmt::format("atomic_{}_{}", static_cast<int>(op), type.to_string());
  const std::vector<Bits> zeros(static_cast<std::size_t>(p.threads()) * n);
  const Value slots = space == AddressSpace::global ? p.array(label, type.element, zeros, zeros)
                                                    : b.shared(label, type.element, std::ssize(zeros));
  const Value own = slots + p.thread * n;
  const Value second = p.load_bits(type, change);
  b.store(own, p.load_bits(type, start));
  b.barrier();
  p.expect_bits(label + ", old value", b.atomic(op, own, second), start);
  b.barrier();
  b.atomic(op, slots + p.thread % 3 * n, second);
  b.barrier();
  p.expect_bits(label, b.load(own, n), [&](int t, int e) {
    Bits slot = updated(op, type.element, start(t, e), change(t, e));
    for (int other = t; t < 3 && other < p.threads(); other += 3)
      slot = updated(op, type.element, slot, change(other, e));
    return slot;
  });
  b.barrier();
  b.store(own, b.constant(type, 0));
}

void vector_atomics_in(Probe& p, AddressSpace space) {
  for (const Type type :
       {Type(f16), Type(bf16), vector_of(f16, 2), vector_of(bf16, 2), vector_of(bf16, 3), vector_of(f16, 4),
        vector_of(bf16, 16), vector_of(f32, 2), vector_of(f32, 3), vector_of(f32, 4), vector_of(f64, 2)}) {
    vector_atomics(p, space, type, AtomicOp::add);
  }
  vector_atomics(p, space, vector_of(i32, 4), AtomicOp::max);
}

void orders_and_scopes(Probe& p) {
  const Builder& b = p.b;
  for (const AddressSpace space : {AddressSpace::global, AddressSpace::shared}) {
    const Value own = slots_in(p, space, i32) + p.thread;
    for (const Scope scope : scopes) {
      for (const Order order : orders) {
        const bool acquires = order == Order::acquire || order == Order::acq_rel;
        const bool releases = order == Order::release || order == Order::acq_rel;
        b.atomic_store(own, p.thread, {releases ? Order::release : Order::relaxed, scope});
        const Value added = b.atomic(AtomicOp::add, own, 1, {order, scope});
        if (order != Order::relaxed) b.fence(order, scope);
        const Value swapped = b.compare_exchange(own, p.thread + 1, p.thread + 2, {order, scope});
        const Value loaded = b.atomic_load(own, {acquires ? Order::acquire : Order::relaxed, scope});
        p.expect(fmt::format("order {} and scope {} through {}", static_cast<int>(order),
                             static_cast<int>(scope), own.type().to_string()),
                 concat({added, swapped, loaded}), [](int t, int e) { return t + e; });
      }
    }
    b.atomic_store(own, 0);
  }
}

// No block waits for another, so this cannot hang however few are resident.
void last_block_sums(Probe& p) {
  const Builder& b = p.b;
  const int blocks = p.threads() / 256;
  std::vector<Bits> parts(p.threads());
  std::vector<Bits> sums(256);
  for (int t = 0; t < p.threads(); ++t) sums[t % 256] += parts[t] = 3 * t + 1;
  const Value partial = p.output("partial results", i32, parts);
  const Value total = p.output("their sums", i32, sums);
  const Value counter = p.array("the counter", i32, {0}, {static_cast<Bits>(blocks)});
  const Value ticket = b.shared("ticket", i32, 1);
  b.store(partial + p.thread, 3 * p.thread + 1);
  b.barrier();
  b.when(b.thread_id() == 0, [&] { b.store(ticket, b.atomic(AtomicOp::add, counter, 1, {Order::acq_rel})); });
  b.barrier();
  b.when(b.load(ticket) == blocks - 1, [&] {
    Var sum = b.var(0);
    b.for_range(b.thread_id(), p.threads(), 256, [&](const Value& i) { sum += b.load(partial + i); });
    b.store(total + b.thread_id(), sum);
  });
}

void printing(Probe& p) {
  const Builder& b = p.b;
  p.expect("a store beside printf", p.thread, [](int t, int) { return t; });
  b.when(p.thread % 100 == 1, [&] { b.printf("thread %03d is 100%% here\n", {p.thread}); });
  for (const char* number : {"001", "101", "201"})
    p.expect_line(fmt::format("thread {} is 100% here", number));
  b.when(p.thread == 2, [&] {
    const Value minus_two = -p.thread;
    b.printf("%d %i %u %x %d %d\n", {cast(minus_two, i8), cast(minus_two, i64), cast(minus_two, u16),
                                     minus_two, cast(minus_two, u64), minus_two < 0});
    b.printf("%f %.2e %g %+6.1f %g\n",
             {cast(minus_two, f16), cast(minus_two, f64) / 3, cast(minus_two, bf16),
              1.25F * cast(p.thread, f32), cast(minus_two, b.target().native_e4m3)});
    b.printf("no values {}\n");
  });
  p.expect_line("-2 -2 65534 fffffffe 18446744073709551614 1");
  p.expect_line("-2.000000 -6.67e-01 -2   +2.5 -2");
  p.expect_line("no values {}");
}

}  // namespace

std::vector<Recipe> memory_recipes() {
  return {{"accesses", accesses, {}, 2},
          {"pointers", pointers},
          {"global_atomics", [](Probe& p) { atomics_in(p, AddressSpace::global); }},
          {"shared_atomics", [](Probe& p) { atomics_in(p, AddressSpace::shared); }},
          {"global_vector_atomics",
           [](Probe& p) { vector_atomics_in(p, AddressSpace::global); },
           {.threads = 128}},
          {"shared_vector_atomics",
           [](Probe& p) { vector_atomics_in(p, AddressSpace::shared); },
           {.threads = 128}},
          {"orders_and_scopes", orders_and_scopes},
          {"last_block_sums", last_block_sums, {}, 24},
          {"printing", printing}};
}

}  // namespace wavesmith::test
