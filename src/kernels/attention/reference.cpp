// Attention in f64, one query at a time.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "kernels/attention/definition.hpp"
#include "wavesmith/operator/verify.hpp"

namespace wavesmith::kernels {
namespace {

using Rows = std::vector<std::vector<double>>;

// The keys from `begin` up to `end`, in the order of one sequence.
struct Visible {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

class ExactScoring {
 public:
  ExactScoring(const Call& call, double key_scale, double value_scale)
      : element_(call.dtype("q")),
        heads_(call.axis("heads")),
        scale_(decode(f32, encode(f32, call.number("scale"))) * key_scale),
        value_scale_(value_scale),
        cap_(call.has("soft_cap") ? call.real("soft_cap") : 0),
        has_alibi_(call.flag("alibi")),
        window_(Window::of(call)) {
    if (call.flag("causal")) window_.after = 0;
  }

  [[nodiscard]] Visible visible(std::int64_t position, std::int64_t keys) const {
    const std::int64_t begin =
        window_.before ? std::clamp<std::int64_t>(position - *window_.before, 0, keys) : 0;
    return {begin, window_.after ? std::clamp(position + *window_.after + 1, begin, keys) : keys};
  }

  // A query's output, and then its log-sum-exp. The bound allows for the f32 sums behind the scores, for
  // rounding each weight to the element type, and for f16's weights below its normal range.
  [[nodiscard]] std::vector<Expected> attend(const std::vector<double>& query, std::int64_t head,
                                             std::int64_t position, const Rows& keys,
                                             const Rows& values) const {
    const auto [begin, end] = visible(position, std::ssize(keys));
    const std::size_t size = query.size();
    std::vector<double> weights;
    double largest = -HUGE_VAL;
    double score_error = 0;
    for (std::int64_t key = begin; key < end; ++key) {
      double score = 0;
      double magnitude = 0;
      for (std::size_t i = 0; i < size; ++i) {
        const double product = query[i] * keys[key][i] * scale_;
        score += product;
        magnitude += std::abs(product);
      }
      if (cap_ > 0) score = cap_ * std::tanh(score / cap_);
      const double bias = has_alibi_ ? slope(head) * static_cast<double>(std::abs(key - position)) : 0;
      largest = std::max(largest, weights.emplace_back(score - bias));
      score_error =
          std::max(score_error, 0x1p-21 * (magnitude + (cap_ > 0 ? 2 * std::abs(score) : 0) + bias));
    }
    double sum = 0;
    for (double& weight : weights) sum += weight = weight == -HUGE_VAL ? 0 : std::exp(weight - largest);

    const double roundoff = element_ == bf16 ? 0x1p-8 : 0x1p-11;
    const double smallest = element_ == bf16 ? 0x1p-125 : 0x1p-25;
    const double relative = roundoff + std::expm1(2 * score_error) + 0x1p-16;
    std::vector<double> output(size), bounds(size, smallest);
    for (std::int64_t key = begin; key < end && sum != 0; ++key) {
      const double weight = weights[key - begin];
      for (std::size_t i = 0; i < size; ++i) {
        const double value = values[key][i] * value_scale_ / sum;
        output[i] += weight * value;
        bounds[i] += (weight * relative + smallest) * std::abs(value);
      }
    }
    std::vector<Expected> results;
    for (std::size_t i = 0; i < size; ++i)
      results.push_back({output[i], std::isnan(bounds[i]) ? HUGE_VAL : bounds[i], !std::isfinite(output[i])});
    const double log_sum = sum == 0 ? -HUGE_VAL : largest + std::log(sum);
    results.push_back({log_sum, score_error + 0x1p-16 + 0x1p-21 * std::abs(log_sum), std::isnan(log_sum)});
    return results;
  }

 private:
  // As Press, Smith and Lewis choose them.
  [[nodiscard]] double slope(std::int64_t head) const {
    const auto regular = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(heads_));
    const double step =
        head < regular ? static_cast<double>(head + 1) : static_cast<double>(head - regular) + 0.5;
    return std::exp2(-8 * step / static_cast<double>(regular));
  }

  Scalar element_;
  std::int64_t heads_;
  double scale_;
  double value_scale_;
  double cap_;
  bool has_alibi_;
  Window window_;
};

void refuse_own_rules(const Call& call) {
  if (call.has("rules")) throw Error("the reference cannot compute score rules of your own.");
}

// `index` is that of the log-sum-exp. `result_at` takes a column, or the head size for the log-sum-exp.
void expect_query(const Call& call, Comparison& comparison, std::vector<std::int64_t> index,
                  std::int64_t size, const std::function<Expected(std::int64_t)>& result_at) {
  if (call.has("log_sum_exp")) comparison.expect("log_sum_exp", index, result_at(size));
  for (index.push_back(0); index.back() < size; ++index.back())
    comparison.expect("o", index, result_at(index.back()));
}

bool are_sound(const std::vector<double>& starts, std::int64_t rows) {
  return std::ranges::is_sorted(starts) && starts.front() >= 0 && starts.back() <= static_cast<double>(rows);
}

class AttentionReference {
 public:
  AttentionReference(const Call& call, Comparison& comparison)
      : call_(call), comparison_(comparison), scoring_(call, 1, 1), size_(call.axis("head_dim")) {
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
      expect_query(call_, comparison_, {batch, head, query}, size_, result_at);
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
    const std::int64_t position =
        call_.choice("causal_alignment") == "first_key"
            ? query - static_cast<std::int64_t>(query_starts_[next - 1])
            : query - static_cast<std::int64_t>(query_starts_[next]) + std::ssize(keys_);
    const std::vector<Expected> results =
        scoring_.attend(comparison_.input("q").row({batch, head, query}), head, position, keys_, values_);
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

void compare_paged(const Call& call, Comparison& comparison) {
  const auto in_f32 = [&](const char* name) { return decode(f32, encode(f32, call.number(name))); };
  const ExactScoring scoring(call, in_f32("k_scale"), in_f32("v_scale"));
  const std::int64_t size = call.axis("head_dim"), page_size = call.axis("page_size"),
                     pages = call.axis("pages");
  const std::int64_t capacity = pages > 0 ? call.axis("kv_length") : 0;
  const std::int64_t group = call.axis("heads") / call.axis("kv_heads");
  const auto chosen = comparison.choose({call.axis("batch"), call.axis("heads")},
                                        static_cast<double>((capacity + 8) * size) * 40);
  for (const std::int64_t batch : chosen[0]) {
    const auto length = static_cast<std::int64_t>(comparison.input("kv_lengths")(batch));
    for (const std::int64_t head : chosen[1]) {
      bool is_sound = length >= 0 && length <= capacity;
      Rows keys(is_sound ? length : 0), values(keys.size());
      const auto [begin, end] = scoring.visible(length - 1, std::ssize(keys));
      for (std::int64_t key = begin; key < end && is_sound; ++key) {
        const auto page = static_cast<std::int64_t>(comparison.input("page_table")(batch, key / page_size));
        is_sound = page >= 0 && page < pages;
        if (!is_sound) break;
        keys[key] = comparison.input("k_pages").row({page, head / group, key % page_size});
        values[key] = comparison.input("v_pages").row({page, head / group, key % page_size});
      }
      const std::vector<Expected> results =
          is_sound ? scoring.attend(comparison.input("q").row({batch, head}), head, length - 1, keys, values)
                   : std::vector(size + 1, Expected{NAN});
      expect_query(call, comparison, {batch, head}, size,
                   [&](std::int64_t column) { return results[column]; });
    }
  }
}

// Sequences of random lengths, which together have all the rows.
std::optional<std::vector<double>> generate_starts(const Call& call, std::string_view name,
                                                   std::mt19937_64& random) {
  if (!name.ends_with("_starts")) return std::nullopt;
  const auto rows = static_cast<std::uint64_t>(call.axis(name == "query_starts" ? "queries" : "kv_length"));
  std::vector<double> starts(call.axis("starts"));
  for (double& start : starts) start = static_cast<double>(random() % (rows + 1));
  std::ranges::sort(starts);
  starts.back() = static_cast<double>(rows);
  starts.front() = 0;
  return starts;
}

// The pages lie in random order, and each sequence ends somewhere in its last page.
std::optional<std::vector<double>> generate_pages(const Call& call, std::string_view name,
                                                  std::mt19937_64& random) {
  const std::int64_t pages = call.axis("pages"), capacity = pages > 0 ? call.axis("kv_length") : 0;
  if (name == "kv_lengths") {
    std::vector<double> lengths(call.axis("batch"));
    const auto page_size = static_cast<std::uint64_t>(call.axis("page_size"));
    for (double& length : lengths)
      length = capacity > 0 ? static_cast<double>(capacity - random() % page_size) : 0;
    return lengths;
  }
  if (name != "page_table") return std::nullopt;
  std::vector<double> table(call.axis("batch") * call.axis("max_pages"));
  for (std::int64_t i = 0; i < std::ssize(table) && pages > 0; ++i) table[i] = static_cast<double>(i % pages);
  std::ranges::shuffle(table, random);
  return table;
}

// Each visible score takes two products of head_dim terms. Lengths lie on the device, so the sequences of a
// variable-length batch count as equal. The diagonal of a causal mask counts half, as is the custom.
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
  return 4 * scores * sequences * size("batch") * size("heads") * size("head_dim");
}

// The keys and values that full tables lead to.
double paged_elements(const Call& call, const char* heads) {
  const Window window = Window::of(call);
  const std::int64_t keys = std::min(call.axis("kv_length"), window.before.value_or(INT64_MAX - 1) + 1);
  return 2 * static_cast<double>(keys) *
         static_cast<double>(call.axis("batch") * call.axis(heads) * call.axis("head_dim"));
}

}  // namespace

Reference attention_reference() {
  return {.compute =
              [](const Call& call, Comparison& comparison) {
                refuse_own_rules(call);
                AttentionReference(call, comparison).compare();
              },
          .samples =
              {"batch=1 heads=2 queries=80 head_dim=64",
               ("batch=2 heads=2 kv_heads=1 queries=20 kv_length=150 head_dim=128 dtype=f16 causal=1 "
                "window=70 soft_cap=2 log_sum_exp=1"),
               "batch=1 heads=3 queries=40 head_dim=40 alibi=1 window_before=9 window_after=3 scale=-0.2",
               ("batch=1 heads=1 queries=90 kv_length=120 head_dim=64 query_starts=1 key_starts=1 starts=4 "
                "causal=1 causal_alignment=first_key batch_invariant=1"),
               "batch=1 heads=4 kv_heads=2 queries=1 kv_length=800 head_dim=64 causal=1 log_sum_exp=1",
               "batch=2 heads=4 kv_heads=2 queries=1 kv_length=70 head_dim=64 causal=1 log_sum_exp=1"},
          .shape = {"batch", "heads", "queries", "head_dim"},
          .defaults = Settings::parse("kv_heads=heads kv_length=queries"),
          .generate = generate_starts,
          .flops = attention_flops};
}

Reference paged_attention_reference() {
  return {
      .compute =
          [](const Call& call, Comparison& comparison) {
            refuse_own_rules(call);
            compare_paged(call, comparison);
          },
      .samples = {"batch=2 heads=4 kv_heads=2 head_dim=128 pages=9 max_pages=4",
                  "batch=1 heads=2 head_dim=64 dtype=f16 cache_dtype=fp8 k_scale=0.5 v_scale=3 pages=3 "
                  "max_pages=3 page_size=100 log_sum_exp=1",
                  "batch=3 heads=3 kv_heads=1 head_dim=40 pages=50 max_pages=40 page_size=1 window=30 "
                  "soft_cap=2 alibi=1 batch_invariant=1"},
      .shape = {"batch", "heads", "head_dim", "pages", "max_pages"},
      .defaults = Settings::parse("kv_heads=heads page_size=16"),
      .generate = generate_pages,
      .flops = [](const Call& call) { return 2 * paged_elements(call, "heads"); },
      .bytes =
          [](const Call& call) {
            return paged_elements(call, "kv_heads") * byte_size(call.dtype("k_pages")) +
                   2.0 *
                       static_cast<double>(call.axis("batch") * call.axis("heads") * call.axis("head_dim")) *
                       byte_size(call.dtype("q"));
          }};
}

}  // namespace wavesmith::kernels
