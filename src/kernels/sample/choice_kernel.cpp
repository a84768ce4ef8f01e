// The second kernel chooses a row's token from the summaries of its groups.
//
// Every filter keeps the tokens down to some rank. Top-k's rank is found by radix selection. Top-p's is never
// needed: if the winner is not kept, then neither is any token below it, and the best of those above it is
// tried next. That takes about 1 - ln(top_p) tries, and ends with the best of all that are kept.
//
// The order of every sum depends on the vocabulary alone.
#include <algorithm>
#include <bit>

#include "kernels/sample/row.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int choice_threads = 512;
constexpr std::uint32_t sign_bit = 1U << 31;

// Unsigned integers that are in the order of the floats, with both zeros equal.
Value ordered_bits(const Value& number) {
  const Value bits = bitcast(number, u32);
  return select(bits >= sign_bit, -bits, bits + sign_bit);
}

// What lies below the bits of -∞ gives -∞ too.
Value from_ordered_bits(const Value& ordered) {
  constexpr std::uint32_t of_minus_infinity = 0x00800000;
  const Value bits = max(cast(ordered, u32), of_minus_infinity);
  return bitcast(select(bits >= sign_bit, bits - sign_bit, -bits), f32);
}

// A u64 whose maximum is the best score's, and among equal scores the lowest token's.
Value entry_of(const Value& score, const Value& token) {
  return (cast(ordered_bits(score), u64) << 32) | cast(~cast(token, u32), u64);
}
Value score_in(const Value& entry) { return from_ordered_bits(entry >> 32); }
Value token_in(const Value& entry) { return ~cast(entry, i32); }

class RowChoice {
 public:
  RowChoice(const SampleParameters& in, const SampledRow& row)
      : b_(in.b),
        in_(in),
        row_(row),
        of_waves_(b_.shared("of_waves", u64, waves_)),
        bins_(b_.shared("bins", i32, choice_threads)),
        found_bin_(b_.shared("found_bin", i32, 4)) {}

  [[nodiscard]] Value choose() {
    Var top = b_.var(b_.constant(u64, 0));
    for_each_summary([&](const Value&, const GroupSummary& group) {
      top = max(top, entry_of(group.largest, group.winner));
    });
    const Value best = best_in_block(top);
    largest_ = score_in(best);
    Var token = b_.var(token_in(best));
    b_.when(!row_.is_greedy && largest_ > no_logit, [&] { token = draw(); });
    return token;
  }

 private:
  using GroupFilter = std::function<Value(const GroupSummary&)>;
  using VectorVisitor = std::function<void(const Value& first_token, const Value& logits)>;
  using RankVisitor = std::function<void(const Value& rank)>;
  // It gives the visitor every rank from `floor` up, and may give lower ones too.
  using RankSource = std::function<void(const Value& floor, const RankVisitor&)>;

  // What a sweep finds.
  struct Totals {
    Var mass;
    Var winner;  // An entry.
  };

  [[nodiscard]] Value draw() {
    // No noise lets a token win that is this far behind the first.
    constexpr float hopeless = -40;
    const Value least_exponent = max(log2(row_.min_p), hopeless);
    Totals all{b_.var(0.0F), b_.var(b_.constant(u64, 0))};
    b_.when(
        row_.has_top_k, [&] { sweep(rank_of_kth(), nullptr, least_exponent, &all.mass, &all.winner); },
        [&] {
          for_each_summary([&](const Value&, const GroupSummary& group) {
            all.mass += group.mass * fast_exp2(row_.exponents(group.largest, largest_));
            all.winner = max(all.winner, entry_of(score_of(group), group.winner));
          });
        });
    Var token = b_.var(token_in(best_in_block(all.winner)));
    b_.when(row_.has_top_p || row_.min_p > 0, [&] {
      const Value mass_limit = row_.top_p * sum_in_block(all.mass);
      Var is_kept = b_.var(b_.constant(i1, false));
      b_.while_loop([&] { return !is_kept; },
                    [&] {
                      const Value logit = row_.logit_of(token);
                      const Value above = rank_of(logit, token) + 1;
                      is_kept = row_.exponents(logit, largest_) >= least_exponent;
                      b_.when(is_kept && row_.has_top_p, [&] { is_kept = is_in_nucleus(above, mass_limit); });
                      b_.when(!is_kept, [&] {
                        // The first token always remains, unless the logits are changing under this kernel.
                        const Value best = best_above(above, least_exponent);
                        is_kept = best == 0;
                        token = select(is_kept, token, token_in(best));
                      });
                    });
    });
    return token;
  }

  // The token that crosses the limit stays, and so the first always does.
  [[nodiscard]] Value is_in_nucleus(const Value& above, const Value& mass_limit) const {
    Var own = b_.var(0.0F);
    sweep(above, nullptr, {}, &own, nullptr);
    const Value mass = sum_in_block(own);
    return mass < mass_limit || mass == 0;
  }

  // The entry of the best token that reaches both the rank and the exponent.
  [[nodiscard]] Value best_above(const Value& floor, const Value& least_exponent) const {
    // Most groups' own winners qualify. Only a group with a better score than all those is worth reading.
    Var winner = b_.var(b_.constant(u64, 0));
    Var to_beat = b_.var(no_logit);
    b_.when(!row_.has_top_k, [&] {
      for_each_summary([&](const Value&, const GroupSummary& group) {
        const Value logit = row_.logit_of(group.winner);
        const Value qualifies =
            rank_of(logit, group.winner) >= floor && row_.exponents(logit, largest_) >= least_exponent;
        winner = max(winner, select(qualifies, entry_of(score_of(group), group.winner), 0));
      });
      to_beat = score_in(best_in_block(winner));
    });
    const auto matters = [&](const GroupSummary& group) {
      return row_.exponents(group.largest, largest_) >= least_exponent &&
             (row_.has_top_k || score_of(group) > to_beat);
    };
    sweep(floor, matters, least_exponent, nullptr, &winner);
    return best_in_block(winner);
  }

  [[nodiscard]] Value score_of(const GroupSummary& group) const {
    return group.score + row_.exponents(group.largest, largest_);
  }

  // Adds to this thread's mass and winner, from the tokens of at least this rank.
  void sweep(const Value& floor, const GroupFilter& matters, const Value& least_exponent, Var* mass,
             Var* winner) const {
    const Value floor_logit = logit_at(floor);
    const Value last_tie = token_mask_ - (cast(floor, i32) & token_mask_);
    for_each_vector(floor, matters, [&](const Value& first, const Value& logits) {
      std::vector<Value> kept;
      for (int i = 0; i < tokens_per_lane; ++i) {
        const Value is_kept = logits[i] > floor_logit || (logits[i] == floor_logit && first + i <= last_tie);
        kept.push_back(select(is_kept, logits[i], no_logit));
      }
      const Value exponents = row_.exponents(concat(kept), largest_);
      if (mass != nullptr) *mass += sum_of_elements(fast_exp2(exponents));
      if (winner == nullptr) return;
      b_.when(largest_element(exponents) >= least_exponent, [&] {
        const Value scores = select(exponents >= least_exponent, exponents + row_.noise(first), no_logit);
        const Value best = largest_element(scores);
        *winner = max(*winner, entry_of(best, first + first_index_of(b_, scores, best)));
      });
    });
  }

  // A floor that exactly top_k tokens reach.
  [[nodiscard]] Value rank_of_kth() {
    // The k best tokens are no worse than the k best groups' best, which rules out most groups.
    Var floor = b_.var(b_.constant(u64, 0));
    b_.when(row_.top_k <= in_.groups, [&] {
      floor = select_floor(floor, row_.top_k >> 2, [&](const Value&, const RankVisitor& visit) {
        for_each_summary([&](const Value& index, const GroupSummary& group) {
          visit(rank_of(group.largest, (index + 1) * group_size_ - 1));
        });
      });
      make_shortlist(floor);
    });
    return select_floor(floor, b_.constant(i32, 0), [&](const Value& least, const RankVisitor& visit) {
      const Value least_logit = logit_at(least);
      for_each_vector(least, nullptr, [&](const Value& first, const Value& logits) {
        b_.when(largest_element(logits) >= least_logit && first < in_.vocabulary, [&] {
          for (int i = 0; i < tokens_per_lane; ++i) visit(rank_of(logits[i], first + i));
        });
      });
    });
  }

  // Few lanes of a group hold a token that reaches the floor. If a wave's all fit its lanes, it deals them
  // out, and each later sweep takes it one step.
  void make_shortlist(const Value& floor) {
    const Value list = bins_ + b_.wave_id() * lanes_;
    const Value floor_logit = logit_at(floor);
    Var count = b_.var(0);
    search_groups(floor, nullptr, [&](const Value& first, const Value& logits) {
      const Value reaches = largest_element(logits) >= floor_logit;
      const Value others = ballot(reaches);
      const Value place = count + cast(popcount(others & earlier_lanes(b_)), i32);
      b_.store_if(reaches && place < lanes_, list + place, first);
      count += cast(popcount(others), i32);
    });
    b_.wave_barrier();
    has_shortlist_ = count <= lanes_;
    const Value is_listed = b_.lane_id() < count;
    shortlisted_ = select(is_listed, b_.load_if(is_listed, list + b_.lane_id()), in_.vocabulary);
  }

  // Narrows a range of ranks by histograms, to a floor that top_k ranks reach, and at most `excess` more.
  [[nodiscard]] Value select_floor(const Value& first_floor, const Value& excess,
                                   const RankSource& source) const {
    Var low = b_.var(first_floor), high = b_.var(rank_of(largest_, b_.constant(i32, 0)));
    Var wanted = b_.var(row_.top_k), within = b_.var(INT32_MAX);
    b_.while_loop([&] { return within - wanted > excess && low < high; },
                  [&] {
                    constexpr int bin_bits = std::countr_zero(unsigned{choice_threads});
                    const Value span = high - low;
                    const Value shift = cast(max(64 - bin_bits - cast(clz(span), i32), 0), u64);
                    b_.store(bins_ + b_.thread_id(), 0);
                    b_.barrier();
                    source(low, [&](const Value& rank) {
                      b_.when(high - rank <= span, [&] {
                        b_.atomic(AtomicOp::add, bins_ + cast((high - rank) >> shift, i32), 1,
                                  {.scope = Scope::block});
                      });
                    });
                    const Value found = find_bin(wanted);
                    high -= cast(found[0], u64) << shift;
                    low = high - min(high - low, (b_.constant(u64, 1) << shift) - 1);
                    wanted = found[1];
                    within = found[2];
                  });
    return low;
  }

  // The bin in which the running count reaches `wanted`, how many of its ranks are wanted, and its count.
  [[nodiscard]] Value find_bin(const Value& wanted) const {
    const Value zero = b_.constant(i32, 0);
    b_.store_if(b_.thread_id() == 0, found_bin_, concat({zero, zero, zero, zero}));
    b_.barrier();
    const Value count = b_.load(bins_ + b_.thread_id());
    Value through = count;
    for (int distance = 1; distance < lanes_; distance *= 2)
      through = through + select(b_.lane_id() >= distance, shuffle_up(through, distance), 0);
    const Value of_waves = from_each_wave(shuffle(through, lanes_ - 1));
    const Value before =
        through - count + wave_reduce(select(b_.lane_id() < b_.wave_id(), of_waves, 0), std::plus<>());
    b_.store_if(before < wanted && wanted <= before + count, found_bin_,
                concat({b_.thread_id(), wanted - before, count, zero}));
    b_.barrier();
    return b_.load(found_bin_, 4);
  }

  void for_each_summary(const std::function<void(const Value& index, const GroupSummary&)>& body) const {
    b_.for_range(b_.thread_id(), in_.groups, choice_threads, [&](const Value& group) {
      body(group, GroupSummary::unpack(b_.load(row_.summary_at(group), GroupSummary::words)));
    });
  }

  // Gives the lanes at least the logits that reach `floor`, in the groups that `matters` lets through.
  void for_each_vector(const Value& floor, const GroupFilter& matters, const VectorVisitor& body) const {
    b_.when(
        has_shortlist_, [&] { body(shortlisted_, row_.clean(row_.load(shortlisted_), shortlisted_)); },
        [&] { search_groups(floor, matters, body); });
  }

  // Likely tokens tend to be neighbours, so consecutive groups go to different waves.
  void search_groups(const Value& floor, const GroupFilter& matters, const VectorVisitor& body) const {
    b_.for_range(b_.wave_id(), in_.groups, choice_threads, [&](const Value& first_group) {
      const Value own = first_group + b_.lane_id() * waves_;
      const GroupSummary group =
          GroupSummary::unpack(b_.load_if(own < in_.groups, row_.summary_at(own), GroupSummary::words));
      const Value reaches = own < in_.groups && rank_of(group.largest, own * group_size_) >= floor;
      const Value live = ballot(matters ? reaches && matters(group) : reaches);
      Var left = b_.var(cast(live, lanes_ == 32 ? u32 : u64));
      b_.while_loop(
          [&] { return left != 0; },
          [&] {
            constexpr int loads_in_flight = 4;
            std::vector<Value> exists, firsts, stored;
            for (int i = 0; i < loads_in_flight; ++i) {
              const Value lane = cast(popcount(~left.value() & (left - 1)), i32);
              exists.push_back(left != 0);
              firsts.push_back(row_.first_token(select(exists[i], first_group + lane * waves_, in_.groups)));
              stored.push_back(row_.load(firsts[i]));
              left = left & (left - 1);
            }
            for (int i = 0; i < loads_in_flight; ++i)
              b_.when(exists[i], [&] { body(firsts[i], row_.clean(stored[i], firsts[i])); });
          });
    });
  }

  // A u64 that is higher for a larger logit, and then for a lower token. It has no unused bits, each of which
  // would cost the histograms time.
  [[nodiscard]] Value rank_of(const Value& logit, const Value& token) const {
    return (cast(ordered_bits(logit) >> unused_bits_, u64) << token_bits_) | cast(token_mask_ - token, u64);
  }

  [[nodiscard]] Value logit_at(const Value& rank) const {
    return from_ordered_bits(cast(rank >> token_bits_, u32) << unused_bits_);
  }

  // Lane i gets the value of wave i, modulo their count.
  [[nodiscard]] Value from_each_wave(const Value& value) const {
    const Value slots = bitcast(of_waves_, pointer_to(value.type().element, AddressSpace::shared));
    b_.barrier();
    b_.store_if(b_.lane_id() == 0, slots + b_.wave_id(), value);
    b_.barrier();
    return b_.load(slots + (b_.lane_id() & (waves_ - 1)));
  }

  [[nodiscard]] Value across_block(const Value& own,
                                   const std::function<Value(Value, Value)>& combine) const {
    Value all = from_each_wave(wave_reduce(own, combine));
    for (int mask = 1; mask < waves_; mask *= 2) all = combine(all, shuffle_xor(all, mask));
    return all;
  }
  [[nodiscard]] Value sum_in_block(const Value& own) const { return across_block(own, std::plus<>()); }
  [[nodiscard]] Value best_in_block(const Value& own) const {
    return across_block(own, [](const Value& x, const Value& y) { return max(x, y); });
  }

  // Of a logit in f32.
  static int unused_bits_of(Scalar element) {
    if (element == bf16) return 16;
    return element == f16 ? 13 : 0;
  }

  const Builder& b_;
  const SampleParameters& in_;
  const SampledRow& row_;
  int lanes_ = b_.target().wave_size;
  int waves_ = choice_threads / lanes_;
  int group_size_ = group_size_on(b_.target());
  int unused_bits_ = unused_bits_of(in_.logits.format.element);
  Value token_bits_ = cast(32 - clz(in_.groups * group_size_ - 1), u64);
  Value token_mask_ = (1 << cast(token_bits_, i32)) - 1;
  Value of_waves_, bins_, found_bin_;
  Var has_shortlist_ = b_.var(b_.constant(i1, false));  // Of this wave.
  Var shortlisted_ = b_.var(0);                         // This lane's first token.
  Value largest_;                                       // The row's largest logit.
};

}  // namespace

Kernel build_sample_choice(const Target& target, const Specialization& spec) {
  const Builder b("sample_choice", target, {.threads = choice_threads});
  const SampleParameters in(b, spec);
  const TensorParam tokens = b.tensor_param("tokens", {i32, 1, std::nullopt});
  follow_previous_kernel(b);
  const SampledRow row(in, b.block_id());
  const Value token = RowChoice(in, row).choose();
  b.store_if(b.thread_id() == 0, tokens.data + cast(b.block_id(), i64) * tokens.strides[0], token);
  return b.finish();
}

}  // namespace wavesmith::kernels
