#include "kernels/fused_linear/input_norm.hpp"

#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"

namespace wavesmith::kernels {

InputNorm::InputNorm(const Builder& b, const Specialization& given, int tokens)
    : b_(b),
      given_(given),
      tokens_(tokens),
      waves_(b.options().threads / b.target().wave_size),
      wave_sums_(b.shared("squares", f32, std::int64_t{waves_} * tokens)) {}

void InputNorm::measure(const Value& first_row, const Value& row_stride, const Value& token_count) {
  const auto& spec = given_.as<ProjectionSpec>();
  const StreamProblem in_order{.activation = given_.dtype("x"), .k = spec.k};
  const int k = static_cast<int>(spec.k), pass = 8 * b_.options().threads;
  const int loads_in_flight = std::min(static_cast<int>(ceil_div(k, pass)), 4);
  Var squares = b_.var(b_.constant(vector_of(f32, tokens_), 0));
  b_.for_range(0, k, loads_in_flight * pass, [&](const Value& first) {
    std::vector<Value> loaded, sums;
    for (int token = 0; token < tokens_; ++token) {
      for (int i = 0; i < loads_in_flight; ++i) {
        const Value column = first + i * pass + 8 * b_.thread_id();
        loaded.push_back(load_x(b_, in_order, {}, first_row + token * row_stride, spec.alignment,
                                {b_.constant(i32, token), column, token < token_count && column < k}));
      }
    }
    for (int token = 0; token < tokens_; ++token) {
      Value sum = b_.constant(vector_of(f32, 2), 0);
      for (int i = 0; i < 4 * loads_in_flight; ++i) {
        const Value pair = cast(slice(loaded[token * loads_in_flight + i / 4], i % 4 * 2, 2), f32);
        sum = fma(pair, pair, sum);
      }
      sums.push_back(sum[0] + sum[1]);
    }
    squares += concat(sums);
  });
  Value total = wave_reduce(squares, std::plus<>());
  if (waves_ > 1) {
    b_.store_if(b_.lane_id() == 0, wave_sums_ + b_.wave_id() * tokens_, total);
    b_.barrier_keeping_copies();
    total = b_.load(wave_sums_, tokens_);
    for (int wave = 1; wave < waves_; ++wave) total = total + b_.load(wave_sums_ + wave * tokens_, tokens_);
  }
  factors_ = rsqrt(fma(total, 1.0 / k, given_.real("epsilon")));
}

Value InputNorm::apply(const Value& token, const Value& x, const Value& weight) const {
  Value factor = factors_[0];
  for (int i = 1; i < tokens_; ++i) factor = select(token == i, factors_[i], factor);
  return cast(cast(x, f32) * factor * cast(weight, f32), x.type().element);
}

}  // namespace wavesmith::kernels
