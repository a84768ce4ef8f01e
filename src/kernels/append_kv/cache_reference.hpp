// The reference of a write into a paged KV cache, for each operator that has append_kv's tables.
#pragma once

#include "wavesmith/operator/verify.hpp"

namespace wavesmith::kernels {

struct TokenPlace {
  std::int64_t slot = -1;  // Negative if the token is not written.
  double position = 0;
};

std::vector<TokenPlace> token_places(const Call& call, const Comparison& comparison);

// `name` is "k" or "v". `new_head` gives one head of a token before it is quantised, at so many
// multiplications.
void compare_pages(
    const Call& call, Comparison& comparison, const std::string& name, const std::vector<TokenPlace>& places,
    double cost, const std::function<std::vector<Expected>(std::int64_t token, std::int64_t head)>& new_head);

// A sample's tables and positions.
std::optional<std::vector<double>> generate_batch(const Call& call, std::string_view input,
                                                  std::mt19937_64& random);

}  // namespace wavesmith::kernels
