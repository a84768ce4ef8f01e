// Routing lies on decode's critical path, so this kernel is built for latency. A wave takes one token, with
// no shared memory and no barrier. Each lane sorts its own few experts, and each of the top_k rounds is then
// one integer maximum over the wave, or two for scores of 32 bits.
#include <bit>
#include <numeric>

#include "kernels/route/definition.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

// Unsigned keys that order as (score, lowest index) does: the score's bits lie above the inverted index. NaN
// is the highest, −0 ties with +0, and no key is 0.
class RankKeys {
 public:
  explicit RankKeys(Scalar score) : score_(score), half_(bit_width(score)) {}

  [[nodiscard]] Value of(const Value& score, const Value& index) const {
    const Value bits = cast(bitcast(score, half_ == 16 ? u16 : u32), u32);
    const Value ordered = select(bits > sign(), bits ^ ones(), bits | sign());
    const Scalar key = half_ == 16 ? u32 : u64;
    return cast(select(isnan(score), ones(), ordered), key) << half_ | cast(cast(index, u32) ^ ones(), key);
  }
  [[nodiscard]] Value index(const Value& key) const { return cast(~cast(key, u32) & ones(), i32); }
  [[nodiscard]] Value score(const Value& key) const {
    const Value ordered = cast(key >> half_, u32);
    const Value bits = select(ordered >= sign(), ordered ^ sign(), ordered ^ ones());
    return cast(bitcast(cast(bits, half_ == 16 ? u16 : u32), score_), f32);
  }

  // Chips reduce 32 bits at a time.
  [[nodiscard]] Value highest_of_wave(const Value& key) const {
    const auto highest = [](const Value& word) {
      return wave_reduce(word, [](const Value& a, const Value& b) { return max(a, b); });
    };
    if (half_ == 16) return highest(key);
    const Value own = cast(key >> 32, u32), upper = highest(own);
    return cast(upper, u64) << 32 | cast(highest(select(own == upper, cast(key, u32), 0)), u64);
  }

 private:
  [[nodiscard]] std::uint32_t sign() const { return 1U << (half_ - 1); }
  [[nodiscard]] std::uint32_t ones() const { return sign() | (sign() - 1); }

  Scalar score_;
  int half_;
};

// Batcher's odd-even merge sort, highest first. The compiler drops what the first top_k do not need.
void sort_keys(std::vector<Value>& keys) {
  const auto count = static_cast<int>(keys.size());
  for (int run = 1; run < count; run *= 2) {
    for (int gap = run; gap >= 1; gap /= 2) {
      for (int start = gap % run; start + gap < count; start += 2 * gap) {
        for (int i = start; i < std::min(start + gap, count - gap); ++i) {
          if (i / (2 * run) != (i + gap) / (2 * run)) continue;
          const Value higher = max(keys[i], keys[i + gap]);
          keys[i + gap] = min(keys[i], keys[i + gap]);
          keys[i] = higher;
        }
      }
    }
  }
}

Value sum_of_lanes(Value x, int lanes) {
  for (int mask = 1; mask < lanes; mask *= 2) x = x + shuffle_xor(x, mask);
  return x;
}

class Router {
 public:
  Router(const Builder& b, const Specialization& given)
      : b_(b),
        given_(given),
        groups_(static_cast<int>(given.integer("groups"))),
        group_size_(static_cast<int>(given.as<RouteSpec>().experts) / groups_),
        group_lanes_(static_cast<int>(std::bit_floor<unsigned>(b.target().wave_size / groups_))),
        share_(static_cast<int>(ceil_div(group_size_, group_lanes_))),
        group_(b.lane_id() / group_lanes_),
        first_in_group_(b.lane_id() % group_lanes_ * share_),
        keys_(is_biased_ ? f32 : given.dtype("logits")) {}

  // Lane i gets the id and the weight of the i-th expert.
  [[nodiscard]] std::pair<Value, Value> choose(const Value& row, const Value& bias) const {
    const auto top_k = static_cast<int>(given_.integer("top_k"));
    const Value logits = read(row), wide = cast(logits, f32);
    // Scores rise with the logits, so without a bias only the chosen ones are ever computed.
    std::optional<Softmax> softmax;
    if (is_softmax_ && is_biased_) softmax = softmax_of(wide, largest_of(wide));
    std::vector<Value> keys =
        sorted_keys(is_biased_ ? score_of(wide, softmax) + cast(read(bias), f32) : logits);
    if (groups_ > 1 && given_.integer("top_groups") < groups_) drop_groups(keys);

    Value best, chosen;
    for (int round = 0; round < top_k; ++round) {
      const Value winner = keys_.highest_of_wave(keys[0]);
      if (round == 0) best = chosen = winner;
      chosen = select(b_.lane_id() == round, winner, chosen);
      const Value has_won = keys[0] == winner;
      for (int i = 0; i < share_; ++i)
        keys[i] = select(has_won, i + 1 < share_ ? Operand(keys[i + 1]) : Operand(0), keys[i]);
    }

    const Value id = keys_.index(chosen);
    const bool renormalizes = given_.flag("renormalize");
    if (is_softmax_ && !is_biased_) {
      const Value largest = keys_.score(best);
      softmax = renormalizes ? Softmax{largest, b_.constant(f32, 1)} : softmax_of(wide, largest);
    }
    Value weight = score_of(is_biased_ ? cast(b_.load(row + id), f32) : keys_.score(chosen), softmax);
    if (renormalizes) {
      const Value total = sum_of_lanes(select(b_.lane_id() < top_k, weight, 0.0F), top_k);
      weight = fast_divide(weight, total + route_epsilon);
    }
    return {id, given_.real("scale") == 1 ? weight : weight * given_.real("scale")};
  }

 private:
  struct Softmax {
    Value largest, inverse_sum;
  };

  // A lane holds `share_` adjacent experts of one group.
  [[nodiscard]] Value expert(int i) const { return group_ * group_size_ + first_in_group_ + i; }
  [[nodiscard]] Value exists(int i) const {
    if (groups_ * group_size_ == share_ * b_.target().wave_size) return b_.constant(i1, true);
    return group_ < groups_ && first_in_group_ + i < group_size_;
  }

  [[nodiscard]] Value read(const Value& row) const {
    const int widest = std::max(given_.as<RouteSpec>().alignment / byte_size(row.type().element), 1);
    const int vector = std::gcd(std::gcd(share_, group_size_), widest);
    std::vector<Value> parts;
    for (int i = 0; i < share_; i += vector) parts.push_back(b_.load_if(exists(i), row + expert(i), vector));
    return concat(parts);
  }

  [[nodiscard]] Value largest_of(const Value& logits) const {
    Value largest = b_.constant(f32, -INFINITY);
    for (int i = 0; i < share_; ++i) largest = select(exists(i), max(largest, logits[i]), largest);
    return wave_reduce(largest, [](const Value& a, const Value& b) { return max(a, b); });
  }

  [[nodiscard]] Softmax softmax_of(const Value& logits, const Value& largest) const {
    const Value powers = fast_exp(logits - largest);
    Value sum = select(exists(0), powers[0], 0.0F);
    for (int i = 1; i < share_; ++i) sum = sum + select(exists(i), powers[i], 0.0F);
    return {largest, fast_reciprocal(sum_of_lanes(sum, b_.target().wave_size))};
  }

  static Value score_of(const Value& logits, const std::optional<Softmax>& softmax) {
    return softmax ? fast_exp(logits - softmax->largest) * softmax->inverse_sum : fast_sigmoid(logits);
  }

  [[nodiscard]] std::vector<Value> sorted_keys(const Value& scores) const {
    std::vector<Value> keys(share_);
    for (int i = 0; i < share_; ++i) keys[i] = select(exists(i), keys_.of(scores[i], expert(i)), 0);
    sort_keys(keys);
    return keys;
  }

  // A dropped group's keys become 0, which is below even a score of −∞.
  void drop_groups(std::vector<Value>& keys) const {
    Value first = keys[0], second = share_ > 1 ? keys[1] : b_.constant(first.type(), 0);
    for (int mask = 1; mask < group_lanes_; mask *= 2) {
      const Value other = shuffle_xor(first, mask);
      if (is_biased_) second = max(min(first, other), max(second, shuffle_xor(second, mask)));
      first = max(first, other);
    }
    if (is_biased_ && group_size_ > 1) first = keys_.of(keys_.score(first) + keys_.score(second), group_);
    Value rank = b_.constant(i32, 0);
    for (int group = 0; group < groups_; ++group)
      rank = rank + cast(shuffle(first, group * group_lanes_) > first, i32);
    for (Value& key : keys) key = select(rank < given_.integer("top_groups"), key, 0);
  }

  const Builder& b_;
  const Specialization& given_;
  bool is_biased_ = given_.has("bias");
  bool is_softmax_ = given_.choice("scoring") == "softmax";
  int groups_, group_size_, group_lanes_, share_;
  Value group_, first_in_group_;
  RankKeys keys_;
};

}  // namespace

std::vector<BundleVariant> build_route(const Target& target, const Specialization& given,
                                       const Settings& configuration) {
  const int threads = configuration.get<int>("threads"), waves = threads / target.wave_size;
  const int alignment = given.as<RouteSpec>().alignment;
  const Builder b("route", target, {.threads = threads});
  const TensorParam logits =
      b.tensor_param("logits", {.element = given.dtype("logits"), .alignment = alignment});
  const TensorParam weights = b.tensor_param("weights", {f32}), ids = b.tensor_param("expert_ids", {i32});
  Value bias;
  if (given.has("bias"))
    bias = b.tensor_param("bias", {.element = given.dtype("bias"), .rank = 1, .alignment = alignment}).data;
  const Value token = cast(b.block_id(), i64) * waves + b.wave_id();
  const auto row_of = [&](const TensorParam& tensor) { return tensor.data + token * tensor.strides[0]; };
  const Router router(b, given);
  const bool starts_early = target.has(Feature::programmatic_dependent_launch);
  if (starts_early) hopper::let_next_kernel_start(b);
  b.when(token < logits.extents[0], [&] {
    const Value row = row_of(logits);
    if (starts_early) hopper::wait_for_previous_kernel(b);
    const auto [id, weight] = router.choose(row, bias);
    const Value is_chosen = b.lane_id() < given.integer("top_k");
    b.store_if(is_chosen, row_of(ids) + b.lane_id(), id);
    b.store_if(is_chosen, row_of(weights) + b.lane_id(), weight);
  });
  BundleLaunch launch{b.finish(), {"ceil_div(tokens, " + std::to_string(waves) + ")"}};
  if (given.has("bias")) launch.arguments["bias"] = BundleView{"bias", "0", {"experts"}, {"1"}};
  return {{.name = "usual", .launches = {launch}}};
}

}  // namespace wavesmith::kernels
