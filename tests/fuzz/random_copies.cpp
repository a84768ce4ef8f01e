// Asynchronous copies from the input into shared memory, with other statements in their shadow.
#include "fuzz/generator.hpp"
#include "support/fail.hpp"
#include "wavesmith/builder/amd.hpp"
#include "wavesmith/builder/hopper.hpp"

namespace wavesmith::test {

// Each thread has a slot of 1 or 4 words in `slots`.
void Generator::start_copy(const Value& slots, int bytes) {
  const int stride = bytes == 4 ? 1 : 4;
  const Value table = table_of(u32);
  const Value first_word = index_below(table_size / 4) * 4;
  if (!target_.is_amd()) {
    const Value valid = chance(30) ? condition() : b_.constant(i1, true);
    return hopper::copy_async(slots + b_.thread_id() * stride, table + first_word, bytes, valid, bytes != 8);
  }
  const Value wave_base = slots + b_.thread_id() / target_.wave_size * (target_.wave_size * stride);
  if (chance(50)) return amd::global_load_to_lds(wave_base, table + first_word, bytes);
  amd::buffer_load_to_lds(wave_base, {table, table_size * one_of({4, 4, 3})}, cast(first_word * 4, u32),
                          bytes);
}

void Generator::meanwhile() {
  for (int count = below(3); count > 0 && step_ < last_step_; --count) statement();
  allowed_ = Varies::by_lane;
}

void Generator::lane_copies() {
  const int bytes = target_.async_copy_bytes[below(static_cast<int>(target_.async_copy_bytes.size()))];
  const int stride = bytes == 4 ? 1 : 4;
  const int stages = 1 + below(3);
  // A wave may skip a masked copy altogether, so those cannot be waited for by count.
  const bool is_masked = chance(30);
  std::vector<Value> slots;
  for (int stage = 0; stage < stages; ++stage) {
    slots.push_back(b_.shared(fmt::format("stage{}_{}", step_, stage), u32, threads_ * stride));
    b_.store(slots.back() + b_.thread_id() * stride, b_.constant(vector_of(u32, stride), stage));
  }
  b_.barrier();
  for (const Value& stage : slots) {
    const Value flag = is_masked ? condition() : b_.constant(i1, true);
    b_.when(flag, [&] { start_copy(stage, bytes); });
    if (!target_.is_amd()) hopper::copy_commit(b_);
  }
  for (int stage = 0; stage < stages; ++stage) {
    meanwhile();
    if (chance(25)) {
      b_.barrier();
    } else {
      const int in_flight = is_masked ? 0 : stages - 1 - stage;
      (target_.is_amd() ? amd::wait_lds_copies : hopper::copy_wait)(b_, in_flight, here());
      b_.barrier_keeping_copies();
    }
    read_copied(slots[stage], threads_ * stride);
  }
  if (depth_ > 1) b_.barrier();  // A loop may come round to the stores again.
}

// The box may hang over any edge of the tensor.
void Generator::tensor_copy() {
  const int swizzle_bytes = one_of({0, 32, 64, 128});
  const int width = swizzle_bytes != 0 ? swizzle_bytes : one_of({16, 48});
  const int rows = one_of({8, 16});
  const hopper::TensorMap map = hopper::tensor_map(tensor_.value(), {rows, width}, swizzle_bytes);
  const Value box = b_.shared(fmt::format("box{}", step_), u8, rows * width, 1024);
  const Value landed = b_.shared(fmt::format("landed{}", step_), u64, 1);
  const Value leader = b_.thread_id() == below(threads_);
  b_.when(leader, [&] {
    hopper::mbarrier_init(landed, 1);
    hopper::fence_mbarrier_init(b_);
  });
  b_.barrier();
  const std::vector<Operand> corner = {index_below(16) - 2, (index_below(8) - 1) * 16};
  b_.when(leader, [&] {
    hopper::mbarrier_arrive(landed, rows * width);
    hopper::tma_load(box, map, corner, landed);
  });
  meanwhile();
  hopper::mbarrier_wait(landed, 0);
  read_copied(bitcast(box, pointer_to(u32, AddressSpace::shared)), rows * width / 4);
}

// By a plain load, or by one that the whole wave makes together.
void Generator::read_copied(const Value& words, int count) {
  const Value row = words + index_below(256) % (count / 4) * 4;
  const Value halves = bitcast(row, pointer_to(u16, AddressSpace::shared));
  drawn_ = Varies::by_lane;
  if ((target_.is_amd() && !target_.has(Feature::transposed_lds_reads)) || chance(50))
    return define(b_.load(row, one_of({1, 2, 4})));
  if (target_.is_amd()) return define_or_mask(amd::read_transposed(halves));
  const int matrices = one_of({1, 2, 4});
  define_or_mask(hopper::load_matrices(halves, matrices, chance(50)));
}

}  // namespace wavesmith::test
