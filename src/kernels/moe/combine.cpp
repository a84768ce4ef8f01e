// Adds up each token's rows with their weights, in f32 and in the order of its slots.
#include <cmath>
#include <numeric>

#include <fmt/core.h>

#include "kernels/moe/routing.hpp"
#include "wavesmith/builder/checked.hpp"

namespace wavesmith::kernels::moe {

BundleLaunch combine_launch(const Experts& experts, const MoeConfig& config) {
  constexpr int threads = 128;
  const int vector = std::gcd(experts.hidden, std::max(experts.y_alignment / 2, 1));
  const int parts = divided_up(experts.hidden, threads * vector);
  const Builder b("moe_combine", experts.target, {.threads = threads});
  const ExpertIds ids(b, experts);
  const TensorParam weights =
      b.tensor_param("expert_weights", {experts.given.dtype("expert_weights"), 2, std::nullopt});
  const TensorParam products = b.tensor_param("products", {.element = experts.dtype, .alignment = 16});
  const TensorFormat format{.element = experts.dtype, .alignment = 2 * vector};
  const TensorParam y = b.tensor_param("y", format);
  std::optional<TensorParam> residual;
  if (experts.given.has("residual")) residual = b.tensor_param("residual", format);
  const Value row_of_slot = config.method == Method::unsorted ? Value() : list_param(b, "row_of_slot");
  follow_previous_kernel(b);

  const Value token = quotient_of(b.block_id(), parts);
  const Value column = (remainder_of(b.block_id(), parts) * threads + b.thread_id()) * vector;
  b.when(column < experts.hidden, [&] {
    const auto place_in = [&](const TensorParam& tensor, const Value& row) {
      return tensor.data + row * tensor.strides[0] + column;
    };
    const Value addend = residual ? b.load(place_in(*residual, token), vector) : Value();
    // Each round of loads is in flight at once.
    std::vector<Value> chosen, factors, rows, terms;
    for (int i = 0; i < experts.top_k; ++i) {
      chosen.push_back(ids.given(token, i));
      factors.push_back(b.load(weights.data + (token * weights.strides[0] + i * weights.strides[1])));
    }
    for (int i = 0; i < experts.top_k; ++i) {
      const Value id = chosen[i], slot = token * experts.top_k + i;
      chosen[i] = ids.classified(id);
      expect_when_checked(
          b, chosen[i] != ExpertIds::out_of_range,
          fmt::format("token {{}} names expert {{}}, and \"expert_ids\" must be from -1 to {}.",
                      experts.experts - 1),
          {token, id});
      rows.push_back(row_of_slot.empty() ? slot : b.load_if(chosen[i] >= 0, row_of_slot + slot));
    }
    for (int i = 0; i < experts.top_k; ++i)
      terms.push_back(b.load_if(chosen[i] >= 0, place_in(products, rows[i]), vector));

    Value sum = b.constant(vector_of(f32, vector), 0);
    for (int i = 0; i < experts.top_k; ++i) {
      // A skipped slot's weight may be anything.
      const Value unrouted = select(chosen[i] == ExpertIds::skipped, b.constant(f32, 0), NAN);
      sum = fma(cast(terms[i], f32), select(chosen[i] >= 0, cast(factors[i], f32), unrouted), sum);
    }
    if (residual) sum = sum + cast(addend, f32);
    b.store(place_in(y, token), cast(sum, experts.dtype));
  });
  return {b.finish(), {fmt::format("tokens * {}", parts)}};
}

}  // namespace wavesmith::kernels::moe
