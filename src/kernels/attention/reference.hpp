// The references of "attention" and "paged_attention", which compute in f64, one query at a time.
#pragma once

#include "kernels/attention/definition.hpp"
#include "wavesmith/operator/verify.hpp"

namespace wavesmith::kernels {

using Rows = std::vector<std::vector<double>>;

// The keys from `begin` up to `end`, in the order of one sequence.
struct Visible {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

class ExactScoring {
 public:
  struct Score {
    double value, error;
    double derivative;  // With respect to the scaled product.
  };

  ExactScoring(const Call& call, const Comparison& comparison, const char* keys);

  [[nodiscard]] Visible visible(std::int64_t position, std::int64_t keys) const;
  // Nothing, if the mask tensor hides the key.
  [[nodiscard]] std::optional<Score> score_of(const std::vector<double>& query,
                                              const std::vector<std::int64_t>& index, std::int64_t position,
                                              const Rows& keys, std::int64_t key) const;
  // A query's output, and then its log-sum-exp. `index` is the query's along the leading axes of the mask.
  // `dropout` gives what each key's weight is multiplied by.
  [[nodiscard]] std::vector<Expected> attend(
      const std::vector<double>& query, const std::vector<std::int64_t>& index, std::int64_t position,
      const Rows& keys, const Rows& values,
      const std::function<double(std::int64_t)>& dropout = nullptr) const;

 private:
  [[nodiscard]] double slope(std::int64_t head) const;
  [[nodiscard]] double mask_at(std::vector<std::int64_t> index, std::int64_t key) const;

  const Call& call_;
  const Comparison& comparison_;
  double roundoff_, smallest_weight_;
  std::int64_t heads_, value_size_;
  double scale_, value_scale_, cap_;
  bool has_alibi_, has_mask_;
  Window window_;
};

// `index` is that of the log-sum-exp. `result_at` takes a column, or the value size for the log-sum-exp.
void expect_query(const Call& call, Comparison& comparison, std::vector<std::int64_t> index,
                  const std::function<Expected(std::int64_t)>& result_at);
// `count` rising numbers, from 0 to `rows`.
std::vector<double> random_starts(std::int64_t count, std::int64_t rows, std::mt19937_64& random);
// Each row has a stretch that is hidden, one that is left as it is, and one that is random.
std::vector<double> random_mask(const Call& call, std::mt19937_64& random);

bool are_sound(const std::vector<double>& starts, std::int64_t rows);

Reference attention_reference();
Reference paged_attention_reference();

}  // namespace wavesmith::kernels
