// The reference of "paged_attention".
#include <algorithm>
#include <cmath>

#include "kernels/attention/reference.hpp"

namespace wavesmith::kernels {
namespace {

class PagedReference {
 public:
  PagedReference(const Call& call, Comparison& comparison)
      : call_(call),
        comparison_(comparison),
        scoring_(call, comparison, "k_pages"),
        batch_(call.axis("batch")),
        tokens_(call.axis("tokens")),
        capacity_(call.axis("pages") > 0 ? call.axis("kv_length") : 0) {
    for (std::int64_t i = 0; i <= batch_; ++i)
      starts_.push_back(call.has("q_starts") ? static_cast<std::int64_t>(comparison.input("q_starts")(i))
                                             : i);
    for (std::int64_t i = 0; i < batch_; ++i) has_bad_starts_ = has_bad_starts_ || !has_sound_starts(i);
  }

  void compare() {
    const std::int64_t group = call_.axis("heads") / call_.axis("kv_heads");
    const auto chosen = comparison_.choose(
        {tokens_, call_.axis("heads")}, static_cast<double>((capacity_ + 8) * call_.axis("head_dim")) * 40);
    for (const std::int64_t head : chosen[1]) {
      for (const std::int64_t token : chosen[0]) compare_query(token, head, head / group);
    }
  }

 private:
  [[nodiscard]] bool has_sound_starts(std::int64_t sequence) const {
    return sequence < 0 || sequence >= batch_ ||
           (starts_[sequence] >= 0 && starts_[sequence] <= starts_[sequence + 1] &&
            starts_[sequence + 1] <= tokens_);
  }

  // A sequence beside a bad start keeps its tokens only if it overlaps no other. Any other sequence keeps
  // them unless it overlaps one like itself.
  [[nodiscard]] bool keeps_its_tokens(std::int64_t sequence) const {
    const auto is_suspect = [&](std::int64_t i) {
      return !has_sound_starts(i - 1) || !has_sound_starts(i + 1);
    };
    for (std::int64_t other = 0; other < batch_ && has_bad_starts_; ++other) {
      const bool overlaps =
          other != sequence && has_sound_starts(other) &&
          std::max(starts_[sequence], starts_[other]) < std::min(starts_[sequence + 1], starts_[other + 1]);
      if (overlaps && (is_suspect(sequence) || !is_suspect(other))) return false;
    }
    return has_sound_starts(sequence);
  }

  // Gives whether its length and every page that it sees are sound.
  bool gather(std::int64_t sequence, std::int64_t kv_head) {
    const auto length = static_cast<std::int64_t>(comparison_.input("kv_lengths")(sequence));
    if (length < 0 || length > capacity_) return false;
    const std::int64_t page_size = call_.axis("page_size"), pages = call_.axis("pages");
    keys_.assign(length, {});
    values_.assign(length, {});
    const std::int64_t begin =
        scoring_.visible(length - (starts_[sequence + 1] - starts_[sequence]), length).begin;
    for (std::int64_t key = begin; key < length; ++key) {
      const auto page = static_cast<std::int64_t>(comparison_.input("page_table")(sequence, key / page_size));
      if (page < 0 || page >= pages) return false;
      keys_[key] = comparison_.input("k_pages").row({page, kv_head, key % page_size});
      values_[key] = comparison_.input("v_pages").row({page, kv_head, key % page_size});
    }
    return true;
  }

  void compare_query(std::int64_t token, std::int64_t head, std::int64_t kv_head) {
    const std::int64_t size = call_.axis("value_dim");
    std::int64_t sequence = 0;
    while (sequence < batch_ &&
           !(starts_[sequence] <= token && token < starts_[sequence + 1] && keeps_its_tokens(sequence)))
      ++sequence;
    std::vector results(size + 1, Expected{NAN});
    if (sequence == batch_ && !has_bad_starts_) {
      results.assign(size, Expected{0});
      results.push_back({-HUGE_VAL});
    } else if (sequence < batch_) {
      if (const std::pair wanted(sequence, kv_head); std::exchange(held_, wanted) != wanted)
        is_sound_ = gather(sequence, kv_head);
      if (is_sound_)
        results = scoring_.attend(comparison_.input("q").row({token, head}), {token, head},
                                  token - starts_[sequence + 1] + std::ssize(keys_), keys_, values_);
    }
    expect_query(call_, comparison_, {token, head}, [&](std::int64_t column) { return results[column]; });
  }

  const Call& call_;
  Comparison& comparison_;
  ExactScoring scoring_;
  std::int64_t batch_, tokens_, capacity_;
  std::vector<std::int64_t> starts_;
  bool has_bad_starts_ = false;
  std::pair<std::int64_t, std::int64_t> held_ = {-1, -1};  // The sequence and the KV head of these rows.
  bool is_sound_ = false;
  Rows keys_, values_;
};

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
  if (name == "q_starts") return random_starts(call.axis("batch") + 1, call.axis("tokens"), random);
  if (name == "mask") return random_mask(call, random);
  if (name != "page_table") return std::nullopt;
  std::vector<double> table(call.axis("batch") * call.axis("max_pages"));
  for (std::int64_t i = 0; i < std::ssize(table) && pages > 0; ++i) table[i] = static_cast<double>(i % pages);
  std::ranges::shuffle(table, random);
  return table;
}

// The keys that a query sees if its table is full.
double full_length(const Call& call) {
  return static_cast<double>(
      std::min(call.axis("kv_length"), Window::of(call).before.value_or(INT64_MAX - 1) + 1));
}

double paged_flops(const Call& call) {
  return 2 * full_length(call) *
         static_cast<double>(call.axis("tokens") * call.axis("heads") *
                             (call.axis("head_dim") + call.axis("value_dim")));
}

double paged_bytes(const Call& call) {
  const std::int64_t head = call.axis("head_dim"), value = call.axis("value_dim");
  const std::int64_t cached = head + (common_problem(call, "k_pages", "v_pages").values_in_keys ? 0 : value);
  return full_length(call) * static_cast<double>(call.axis("batch") * call.axis("kv_heads") * cached *
                                                 byte_size(call.dtype("k_pages"))) +
         static_cast<double>(call.axis("tokens") * call.axis("heads") *
                             (head * byte_size(call.dtype("q")) + value * byte_size(call.dtype("o"))));
}

}  // namespace

Reference paged_attention_reference() {
  return {
      .compute = [](const Call& call, Comparison& comparison) { PagedReference(call, comparison).compare(); },
      .samples =
          {"batch=2 heads=4 kv_heads=2 head_dim=128 pages=9 max_pages=4 constant_tables=1",
           ("batch=1 heads=2 head_dim=64 dtype=f16 cache_dtype=fp8 k_scale=0.5 v_scale=3 pages=3 "
            "max_pages=3 page_size=100 log_sum_exp=1"),
           ("batch=3 heads=3 kv_heads=1 head_dim=40 pages=50 max_pages=40 page_size=1 window=30 "
            "soft_cap=2 alibi=1 batch_invariant=1"),
           "batch=3 tokens=50 q_starts=1 heads=3 kv_heads=1 head_dim=64 pages=30 max_pages=10 sinks=1",
           "batch=1 heads=16 kv_heads=1 head_dim=576 value_dim=512 view=v_pages,k_pages pages=5 max_pages=5"},
      .shape = {"batch", "heads", "head_dim", "pages", "max_pages"},
      .defaults = Settings::parse("tokens=batch kv_heads=heads value_dim=head_dim page_size=16"),
      .generate = generate_pages,
      .flops = paged_flops,
      .bytes = paged_bytes};
}

}  // namespace wavesmith::kernels
