// The reference of "attention".
#include "kernels/attention/reference.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/attention/dropout.hpp"

namespace wavesmith::kernels {
namespace {

class AttentionReference {
 public:
  AttentionReference(const Call& call, Comparison& comparison)
      : call_(call), comparison_(comparison), scoring_(call, comparison, "k"), size_(call.axis("value_dim")) {
    const auto starts = [&](const char* name, const char* axis) {
      return call.has(name) ? comparison.input(name).row({})
                            : std::vector{0.0, static_cast<double>(call.axis(axis))};
    };
    query_starts_ = starts("query_starts", "queries");
    key_starts_ = starts("key_starts", "kv_length");
    is_sound_ =
        are_sound(query_starts_, call.axis("queries")) && are_sound(key_starts_, call.axis("kv_length"));
  }

  void compare() {
    constexpr double cost_of_decoding = 32;
    const std::int64_t queries = call_.axis("queries");
    const std::int64_t group = call_.axis("heads") / call_.axis("kv_heads");
    const double cost = static_cast<double>((call_.axis("kv_length") + 8) * size_) *
                        (8 + cost_of_decoding / static_cast<double>(std::min<std::int64_t>(queries, 8)));
    const auto chosen = comparison_.choose({call_.axis("batch"), call_.axis("heads"), queries}, cost);
    for (const std::int64_t batch : chosen[0]) {
      for (const std::int64_t head : chosen[1]) {
        for (const std::int64_t query : chosen[2]) compare_query(batch, head, head / group, query);
      }
    }
  }

 private:
  void compare_query(std::int64_t batch, std::int64_t head, std::int64_t kv_head, std::int64_t query) {
    const auto expect = [&](const std::function<Expected(std::int64_t)>& result_at) {
      expect_query(call_, comparison_, {batch, head, query}, result_at);
    };
    if (!is_sound_) return expect([](std::int64_t) { return Expected{NAN}; });
    const auto next =
        std::ranges::upper_bound(query_starts_, static_cast<double>(query)) - query_starts_.begin();
    if (next == 0 || next == std::ssize(query_starts_)) {
      return expect([&](std::int64_t column) {
        return Expected{column < size_ ? comparison_.input("o")(batch, head, query, column)
                                       : comparison_.input("log_sum_exp")(batch, head, query)};
      });
    }
    if (const std::array wanted = {batch, kv_head, std::int64_t{next}};
        std::exchange(held_, wanted) != wanted) {
      keys_.clear();
      values_.clear();
      for (auto key = static_cast<std::int64_t>(key_starts_[next - 1]);
           static_cast<double>(key) < key_starts_[next]; ++key) {
        keys_.push_back(comparison_.input("k").row({batch, kv_head, key}));
        values_.push_back(comparison_.input("v").row({batch, kv_head, key}));
      }
    }
    const std::int64_t own_query = query - static_cast<std::int64_t>(query_starts_[next - 1]);
    const ExactDropout dropout(call_, comparison_, call_.has("query_starts") ? next - 1 : batch, head);
    const std::int64_t position =
        call_.choice("causal_alignment") == "first_key"
            ? own_query
            : query - static_cast<std::int64_t>(query_starts_[next]) + std::ssize(keys_);
    const std::vector<Expected> results =
        scoring_.attend(comparison_.input("q").row({batch, head, query}), {batch, head, query}, position,
                        keys_, values_, [&](std::int64_t key) { return dropout.factor(own_query, key); });
    expect([&](std::int64_t column) { return results[column]; });
  }

  const Call& call_;
  Comparison& comparison_;
  ExactScoring scoring_;
  std::int64_t size_;
  std::vector<double> query_starts_, key_starts_;
  bool is_sound_ = true;
  std::array<std::int64_t, 3> held_ = {-1};  // The batch, the KV head and the sequence of these rows.
  Rows keys_, values_;
};

// The sequences of a variable-length batch have random lengths, and together all the rows.
std::optional<std::vector<double>> generate_input(const Call& call, std::string_view name,
                                                  std::mt19937_64& random) {
  if (name == "mask") return random_mask(call, random);
  if (!name.ends_with("_starts")) return std::nullopt;
  return random_starts(call.axis("starts"), call.axis(name == "query_starts" ? "queries" : "kv_length"),
                       random);
}

// Each visible score takes one product with a key and one with a value. Lengths lie on the device, so the
// sequences of a variable-length batch count as equal. The diagonal of a causal mask counts half, as is the
// custom.
double attention_flops(const Call& call) {
  const auto size = [&](const char* axis) { return static_cast<double>(call.axis(axis)); };
  const double sequences = call.has("query_starts") ? std::max(size("sequences"), 1.0) : 1;
  const double queries = size("queries") / sequences, keys = size("kv_length") / sequences;
  const double side = std::min(queries, keys);
  double scores = queries * keys;
  if (call.flag("causal"))
    scores = call.choice("causal_alignment") == "last_key" ? side * keys - side * side / 2
                                                           : queries * side - side * side / 2;
  const Window window = Window::of(call);
  if (window.before && (window.after || call.flag("causal")))
    scores = std::min(scores, queries * (static_cast<double>(*window.before) +
                                         static_cast<double>(call.flag("causal") ? 0 : *window.after) + 1));
  return 2 * scores * sequences * size("batch") * size("heads") * (size("head_dim") + size("value_dim"));
}

}  // namespace

bool are_sound(const std::vector<double>& starts, std::int64_t rows) {
  return std::ranges::is_sorted(starts) && starts.front() >= 0 && starts.back() <= static_cast<double>(rows);
}

Reference attention_reference() {
  return {
      .compute = [](const Call& call,
                    Comparison& comparison) { AttentionReference(call, comparison).compare(); },
      .samples =
          {"batch=1 heads=2 queries=80 head_dim=64",
           ("batch=2 heads=2 kv_heads=1 queries=20 kv_length=150 head_dim=128 dtype=f16 causal=1 "
            "window=70 soft_cap=2 log_sum_exp=1"),
           "batch=1 heads=3 queries=40 head_dim=40 alibi=1 window_before=9 window_after=3 scale=-0.2",
           ("batch=1 heads=1 queries=90 kv_length=120 head_dim=64 query_starts=1 key_starts=1 starts=4 "
            "causal=1 causal_alignment=first_key batch_invariant=1"),
           "batch=1 heads=4 kv_heads=2 queries=1 kv_length=800 head_dim=64 causal=1 log_sum_exp=1",
           ("batch=2 heads=1 queries=40 kv_length=200 head_dim=96 value_dim=64 mask=u8 broadcast=heads "
            "sinks=1"),
           "batch=1 heads=2 queries=24 kv_length=72 head_dim=64 dtype=fp8 q_scale=0.5 v_scale=2 mask=bf16",
           ("batch=2 heads=2 kv_heads=1 queries=20 kv_length=140 head_dim=64 causal=1 dropout=0.3 seed=5 "
            "random_state=1")},
      .shape = {"batch", "heads", "queries", "head_dim"},
      .defaults = Settings::parse("kv_heads=heads kv_length=queries value_dim=head_dim"),
      .generate = generate_input,
      .flops = attention_flops};
}

}  // namespace wavesmith::kernels
