#include "kernels/append_kv/destination.hpp"

#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::kernels {

DestinationFinder::DestinationFinder(const Builder& b, const Bindings& given) : b_(b) {
  if (given.has("slots")) {
    slots_ = b.param("slots", pointer_to(given.dtype("slots")));
    return;
  }
  page_table_ = b.tensor_param("page_table", {i32, 2, std::nullopt});
  kv_lengths_ = b.param("kv_lengths", pointer_to(i32));
  if (has_query_starts(given)) q_starts_ = b.param("q_starts", pointer_to(i32));
}

// If the sequence is sound and has the token, an i64 with the sequence above the token's index in it, so that
// one maximum finds both. Otherwise -1.
Value DestinationFinder::claim_of(const Value& sequence, const Value& token, const Value& tokens,
                                  const Value& capacity) const {
  const Value start = q_starts_ ? b_.load(*q_starts_ + sequence) : sequence;
  const Value end = q_starts_ ? b_.load(*q_starts_ + sequence + 1) : sequence + 1;
  const Value length = b_.load(kv_lengths_ + sequence);
  const Value has_sound_starts = start >= 0 && start <= end && end <= tokens;
  b_.expect(
      has_sound_starts,
      "q_starts gives sequence {} the tokens from {} up to {}, of {}.\n  The starts must not decrease, and "
      "must lie within \"k\".",
      {sequence, start, end, tokens});
  const Value has_sound_length = length >= end - start && length <= capacity;
  b_.expect(
      has_sound_length || length == 0 || !has_sound_starts,
      "kv_lengths gives sequence {} a length of {}, but it has {} new tokens, and its page table holds {}."
      "\n  A length counts the new tokens too.",
      {sequence, length, end - start, capacity});
  return select(has_sound_starts && has_sound_length && start <= token && token < end,
                cast(sequence, i64) << 32 | cast(length - (end - token), i64), -1);
}

// The threads share out all the sequences. A binary search would wait for more loads in turn, and one bad
// start would lead it past sound sequences.
Value DestinationFinder::search(const Value& token, const Value& tokens, const Value& capacity) const {
  const int threads = b_.options().threads, waves = threads / b_.target().wave_size;
  Var best = b_.var(b_.constant(i64, -1));
  b_.for_range(b_.thread_id(), cast(page_table_.extents[0], i32), threads,
               [&](const Value& sequence) { best = max(best, claim_of(sequence, token, tokens, capacity)); });
  Value claim = wave_reduce(best, [](const Value& one, const Value& other) { return max(one, other); });
  if (waves == 1) return claim;
  const Value claims = b_.shared("claims", i64, waves);
  b_.store_if(b_.lane_id() == 0, claims + b_.wave_id(), claim);
  b_.barrier_keeping_copies();
  for (int wave = 0; wave < waves; ++wave) claim = max(claim, b_.load(claims + wave));
  return claim;
}

Destination DestinationFinder::find(const Value& token, const Value& tokens,
                                    const TensorParam& k_pages) const {
  const Value &pages = k_pages.extents[0], &page_size = k_pages.extents[2];
  if (slots_) {
    const Value slot = cast(b_.load(*slots_ + token), i64), page = slot / page_size;
    b_.expect(slot < 0 || page < pages, "slots gives token {} the slot {}, and the KV cache has {}.",
              {token, slot, pages * page_size});
    return {slot >= 0 && page < pages, page, slot - page * page_size, b_.constant(i32, 0)};
  }
  const Value capacity = page_table_.extents[1] * page_size;
  const Value claim = q_starts_ ? search(token, tokens, capacity) : claim_of(token, token, tokens, capacity);
  const Value is_claimed = claim >= 0, sequence = claim >> 32;
  const Value index = select(is_claimed, cast(claim, i32), 0), entry = index / cast(page_size, i32);
  const Value page = b_.load_if(
      is_claimed, page_table_.data + (sequence * page_table_.strides[0] + entry * page_table_.strides[1]));
  const Value is_inside = page >= 0 && page < pages;
  b_.expect(!is_claimed || is_inside,
            "page_table gives sequence {} the page {} in its entry {}, and the KV cache has {} pages.",
            {sequence, page, entry, pages});
  return {is_claimed && is_inside, cast(page, i64), index - entry * page_size, index};
}

}  // namespace wavesmith::kernels
