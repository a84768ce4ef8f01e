// The reference of "attention_backward". It takes o and the log-sum-exp as they are given.
#include "kernels/attention/reference.hpp"

#include <cmath>

#include "kernels/attention/dropout.hpp"
#include "kernels/attention_backward/problem.hpp"
#include "kernels/attention_backward/score_gradients.hpp"

namespace wavesmith::kernels {
namespace {

// A number, and a bound of the kernels' error in it.
struct Bounded {
  double value = 0;
  double error = 0;
};

// A sum of rows, each times a factor that a kernel rounds to 16 bits.
class RowSum {
 public:
  explicit RowSum(std::int64_t columns) : sums_(columns) {}

  void add(const Bounded& factor, const std::vector<double>& row) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      sums_[i].value += factor.value * row[i];
      sums_[i].error += factor.error * std::abs(row[i]);
    }
  }

  void expect(Comparison& comparison, const char* output, std::array<std::int64_t, 4> index,
              double scale) const {
    for (const Bounded& sum : sums_) {
      const bool is_finite = std::isfinite(sum.value) && std::isfinite(sum.error);
      comparison.expect(output, index,
                        {sum.value * scale, is_finite ? sum.error * std::abs(scale) : HUGE_VAL, !is_finite});
      ++index.back();
    }
  }

 private:
  std::vector<Bounded> sums_;
};

class BackwardReference {
 public:
  BackwardReference(const Call& call, Comparison& comparison)
      : call_(call),
        comparison_(comparison),
        scoring_(call, comparison, "k"),
        roundoff_((call.dtype("q") == bf16 ? 0x1p-8 : 0x1p-11) + 0x1p-16),
        smallest_(call.dtype("q") == bf16 ? 0x1p-120 : 0x1p-25),
        smallest_gradient_(
            needs_gradient_units(comparison.device().target(), specialize(call).as<BackwardProblem>())
                ? 0x1p-27 * gradient_bound()
                : smallest_),
        scale_(static_cast<float>(call.number("scale"))),
        group_(call.axis("heads") / std::max<std::int64_t>(call.axis("kv_heads"), 1)),
        query_starts_(starts_of("query_starts", "queries")),
        key_starts_(starts_of("key_starts", "kv_length")),
        is_sound_(are_sound(query_starts_, call.axis("queries")) &&
                  are_sound(key_starts_, call.axis("kv_length"))) {}

  void compare() {
    const auto size = [&](const char* axis) { return static_cast<double>(call_.axis(axis) + 1); };
    const double score_cost = 8 * (size("head_dim") + size("value_dim"));
    for_chosen({"batch", "heads", "queries"}, size("kv_length") * score_cost,
               &BackwardReference::compare_query);
    for_chosen({"batch", "kv_heads", "kv_length"},
               size("queries") * static_cast<double>(group_ + 1) * score_cost,
               &BackwardReference::compare_key);
    if (!call_.has("d_sinks")) return;
    const auto heads =
        comparison_.choose({call_.axis("heads")}, size("batch") * size("queries") * score_cost);
    for (const std::int64_t head : heads[0]) compare_sink(head);
  }

 private:
  struct Query {
    std::vector<std::int64_t> index;
    std::vector<double> q, d_o;
    double log_sum = 0;
    Bounded delta;
    ExactDropout dropout;
    std::int64_t own_row = 0, position = 0;
  };
  // What one score adds to the gradients.
  struct Terms {
    Bounded weight, of_score, of_product;
  };

  [[nodiscard]] std::vector<double> starts_of(const char* name, const char* axis) const {
    return call_.has(name) ? comparison_.input(name).row({})
                           : std::vector{0.0, static_cast<double>(call_.axis(axis))};
  }

  // Of the rows that are finite.
  [[nodiscard]] double largest_norm(const char* name) const {
    const HostTensor& tensor = comparison_.input(name);
    double largest = 0;
    for (std::int64_t batch = 0; batch < tensor.extents[0]; ++batch) {
      for (std::int64_t head = 0; head < tensor.extents[1]; ++head) {
        for (std::int64_t row = 0; row < tensor.extents[2]; ++row) {
          const std::vector<double> numbers = tensor.row({batch, head, row});
          const double norm = std::sqrt(dot(numbers, numbers).value);
          if (std::isfinite(norm)) largest = std::max(largest, norm);
        }
      }
    }
    return largest;
  }

  // What a chip that flushes subnormals takes its unit of dS from.
  [[nodiscard]] double gradient_bound() const {
    return largest_norm("d_o") * (dropout_scale(dropout_of(call_)) * largest_norm("v") + largest_norm("o"));
  }

  static std::optional<std::int64_t> sequence_of(const std::vector<double>& starts, std::int64_t row) {
    const auto next = std::ranges::upper_bound(starts, static_cast<double>(row)) - starts.begin();
    return next == 0 || next == std::ssize(starts) ? std::nullopt : std::optional(next - 1);
  }

  static Visible rows_of(const std::vector<double>& starts, std::int64_t sequence) {
    return {static_cast<std::int64_t>(starts[sequence]), static_cast<std::int64_t>(starts[sequence + 1])};
  }

  void for_chosen(const std::array<const char*, 3>& axes, double cost,
                  void (BackwardReference::*compare_row)(std::int64_t, std::int64_t, std::int64_t)) {
    const auto chosen =
        comparison_.choose({call_.axis(axes[0]), call_.axis(axes[1]), call_.axis(axes[2])}, cost);
    for (const std::int64_t batch : chosen[0]) {
      for (const std::int64_t head : chosen[1]) {
        for (const std::int64_t row : chosen[2]) (this->*compare_row)(batch, head, row);
      }
    }
  }

  [[nodiscard]] Query query_at(std::int64_t batch, std::int64_t head, std::int64_t row,
                               std::int64_t sequence) const {
    Query query{{batch, head, row},
                comparison_.input("q").row({batch, head, row}),
                comparison_.input("d_o").row({batch, head, row}),
                comparison_.input("log_sum_exp")(batch, head, row),
                {},
                {call_, comparison_, call_.has("query_starts") ? sequence : batch, head}};
    query.delta = dot(query.d_o, comparison_.input("o").row({batch, head, row}));
    if (call_.has("d_log_sum_exp")) query.delta.value -= comparison_.input("d_log_sum_exp")(batch, head, row);
    const Visible queries = rows_of(query_starts_, sequence);
    const Visible keys = rows_of(key_starts_, sequence);
    query.own_row = row - queries.begin;
    query.position = call_.choice("causal_alignment") == "first_key"
                         ? query.own_row
                         : row - queries.end + keys.end - keys.begin;
    return query;
  }

  static Bounded dot(const std::vector<double>& left, const std::vector<double>& right) {
    Bounded sum;
    for (std::size_t i = 0; i < left.size(); ++i) {
      sum.value += left[i] * right[i];
      sum.error += 0x1p-21 * std::abs(left[i] * right[i]);
    }
    return sum;
  }

  // Decodes one sequence's keys and values, unless they are held already.
  void hold_keys(std::int64_t batch, std::int64_t kv_head, std::int64_t sequence) {
    if (const std::array wanted = {batch, kv_head, sequence}; std::exchange(held_, wanted) == wanted) return;
    keys_.clear();
    values_.clear();
    queries_.clear();
    for (auto [row, end] = rows_of(key_starts_, sequence); row < end; ++row) {
      keys_.push_back(comparison_.input("k").row({batch, kv_head, row}));
      values_.push_back(comparison_.input("v").row({batch, kv_head, row}));
    }
  }

  // What the rounding of the log-sum-exp allows. The bound keeps its product with a gradient of 0 a number.
  static double largest_weight(const Query& query, double power) {
    return std::exp(std::min(power + 0x1p-21 * (std::abs(query.log_sum) + 16), 256.0));
  }

  // `key` counts among those that are held.
  [[nodiscard]] std::optional<Terms> terms_of(const Query& query, std::int64_t key) const {
    if (!has_bias_ && std::isfinite(query.log_sum) && std::abs(query.log_sum) >= unresolved_log_sum)
      return Terms{{0, HUGE_VAL}, {0, HUGE_VAL}, {0, HUGE_VAL}};
    const auto [begin, end] = scoring_.visible(query.position, std::ssize(keys_));
    if (key < begin || key >= end || query.log_sum == -HUGE_VAL) return std::nullopt;
    const auto score = scoring_.score_of(query.q, query.index, query.position, keys_, key);
    if (!score) return std::nullopt;
    const double power = score->value - query.log_sum;
    const double weight = std::exp(power);
    const double weight_error = largest_weight(query, power + score->error) - weight;
    const Bounded product = dot(query.d_o, values_[key]);
    const double kept = query.dropout.factor(query.own_row, key);
    const double difference = kept * product.value - query.delta.value;
    const double of_score = weight * difference;
    const double error = (weight_error + 0x1p-120) * std::abs(difference) +
                         weight * (kept * product.error + query.delta.error);
    const double derivative_error =
        call_.has("soft_cap") ? 0x1p-20 + 2 * score->error / call_.real("soft_cap") : 0;
    return Terms{{kept * weight, kept * (weight_error + weight * roundoff_ + smallest_)},
                 {of_score, error + 0x1p-21 * std::abs(of_score)},
                 {of_score * score->derivative,
                  error + std::abs(of_score) * (score->derivative * roundoff_ + derivative_error) +
                      smallest_gradient_}};
  }

  void expect_no_sequence(const char* output, std::int64_t batch, std::int64_t head, std::int64_t row,
                          const char* axis) {
    for (std::int64_t column = 0; column < call_.axis(axis); ++column)
      comparison_.expect(output, {batch, head, row, column}, {is_sound_ ? 0 : NAN});
  }

  void compare_query(std::int64_t batch, std::int64_t head, std::int64_t row) {
    const std::optional<std::int64_t> sequence = is_sound_ ? sequence_of(query_starts_, row) : std::nullopt;
    if (!sequence) return expect_no_sequence("dq", batch, head, row, "head_dim");
    hold_keys(batch, head / group_, *sequence);
    const Query query = query_at(batch, head, row, *sequence);
    const bool has_mask_gradient = call_.has("d_mask");
    RowSum dq(call_.axis("head_dim"));
    for (std::int64_t key = 0; key < std::ssize(keys_); ++key) {
      const std::optional<Terms> terms = terms_of(query, key);
      if (terms) dq.add(terms->of_product, keys_[key]);
      const Bounded of_mask = terms ? terms->of_score : Bounded();
      if (has_mask_gradient)
        comparison_.expect("d_mask", {batch, head, row, key}, {of_mask.value, of_mask.error});
    }
    dq.expect(comparison_, "dq", {batch, head, row, 0}, scale_);
  }

  void compare_key(std::int64_t batch, std::int64_t kv_head, std::int64_t row) {
    const std::optional<std::int64_t> sequence = is_sound_ ? sequence_of(key_starts_, row) : std::nullopt;
    if (!sequence) {
      expect_no_sequence("dk", batch, kv_head, row, "head_dim");
      return expect_no_sequence("dv", batch, kv_head, row, "value_dim");
    }
    hold_keys(batch, kv_head, *sequence);
    if (queries_.empty()) {
      for (std::int64_t head = kv_head * group_; head < (kv_head + 1) * group_; ++head) {
        for (auto [query, end] = rows_of(query_starts_, *sequence); query < end; ++query)
          queries_.push_back(query_at(batch, head, query, *sequence));
      }
    }
    RowSum dk(call_.axis("head_dim")), dv(call_.axis("value_dim"));
    for (const Query& query : queries_) {
      const std::optional<Terms> terms = terms_of(query, row - rows_of(key_starts_, *sequence).begin);
      if (!terms) continue;
      dk.add(terms->of_product, query.q);
      dv.add(terms->weight, query.d_o);
    }
    dk.expect(comparison_, "dk", {batch, kv_head, row, 0}, scale_);
    dv.expect(comparison_, "dv", {batch, kv_head, row, 0}, 1);
  }

  // A sink is a score whose value is zero.
  void compare_sink(std::int64_t head) {
    if (!is_sound_) return comparison_.expect("d_sinks", {head}, {NAN});
    const double sink = comparison_.input("sinks")(head);
    Bounded sum;
    for (std::int64_t batch = 0; batch < call_.axis("batch"); ++batch) {
      for (std::int64_t row = 0; row < call_.axis("queries"); ++row) {
        const std::optional<std::int64_t> sequence = sequence_of(query_starts_, row);
        if (!sequence) continue;
        const Query query = query_at(batch, head, row, *sequence);
        if (query.log_sum == -HUGE_VAL) continue;
        const double weight = std::exp(sink - query.log_sum);
        const double weight_error = largest_weight(query, sink - query.log_sum) - weight;
        sum.value -= weight * query.delta.value;
        sum.error += weight * query.delta.error + weight_error * std::abs(query.delta.value);
      }
    }
    comparison_.expect("d_sinks", {head}, {sum.value, sum.error});
  }

  const Call& call_;
  Comparison& comparison_;
  ExactScoring scoring_;
  double roundoff_, smallest_, smallest_gradient_, scale_;
  std::int64_t group_;
  std::vector<double> query_starts_, key_starts_;
  bool is_sound_;
  bool has_bias_ = specialize(call_).as<BackwardProblem>().has_any_bias();
  std::array<std::int64_t, 3> held_ = {-1};  // The batch, the KV head and the sequence of these rows.
  Rows keys_, values_;
  std::vector<Query> queries_;  // Of the whole group. They are decoded when a key first needs them.
};

// The true log-sum-exp would cost a forward pass on the host. This one is a little above that of normal
// random inputs, so no weight exceeds 1.
std::optional<std::vector<double>> generate_backward_input(const Call& call, std::string_view name,
                                                           std::mt19937_64& random) {
  if (name != "log_sum_exp") return attention_reference().generate(call, name, random);
  const double deviation =
      std::abs(call.number("scale")) * std::sqrt(static_cast<double>(call.axis("head_dim")));
  const double least = std::log(static_cast<double>(call.axis("kv_length") + 1)) + 3 * deviation;
  std::vector<double> log_sums(call.axis("batch") * call.axis("heads") * call.axis("queries"));
  for (double& log_sum : log_sums) log_sum = std::uniform_real_distribution(least, least + 1)(random);
  return log_sums;
}

// Five products for the forward pass's two, as is the custom, even where the kernels take more.
double backward_flops(const Call& call) {
  const auto head = static_cast<double>(call.axis("head_dim"));
  const auto value = static_cast<double>(call.axis("value_dim"));
  return attention_reference().flops(call) * (3 * head + 2 * value) / (head + value);
}

}  // namespace

Reference attention_backward_reference() {
  return {
      .compute = [](const Call& call,
                    Comparison& comparison) { BackwardReference(call, comparison).compare(); },
      .samples =
          {"batch=1 heads=1 queries=80 head_dim=64",
           ("batch=1 heads=2 kv_heads=1 queries=40 kv_length=150 head_dim=128 dtype=f16 causal=1 window=70 "
            "soft_cap=2 sinks=1 d_sinks=1 dropout=0.2 seed=3"),
           ("batch=1 heads=1 queries=70 kv_length=90 head_dim=40 query_starts=1 key_starts=1 starts=4 "
            "causal=1 causal_alignment=first_key deterministic=1 d_log_sum_exp=1"),
           "batch=2 heads=1 queries=20 kv_length=40 head_dim=64 value_dim=32 mask=f32 d_mask=1 alibi=1"},
      .shape = {"batch", "heads", "queries", "head_dim"},
      .defaults = attention_reference().defaults,
      .generate = generate_backward_input,
      .flops = backward_flops};
}

}  // namespace wavesmith::kernels
