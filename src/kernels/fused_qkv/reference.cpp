// What "fused_qkv" must write and leave alone, and its samples.
#include <cmath>

#include "kernels/append_kv/cache_reference.hpp"
#include "kernels/fused_linear/exact_projection.hpp"
#include "kernels/fused_qkv/definition.hpp"
#include "kernels/rope/rotation.hpp"

namespace wavesmith::kernels {
namespace {

void normalize_head(std::vector<Expected>& head, const std::vector<double>& weight, double epsilon) {
  long double squares = 0, square_errors = 0;
  for (const Expected& one : head) {
    squares += one.value * one.value;
    square_errors += one.error * one.error;
  }
  const long double count = head.size(), factor = 1 / std::sqrt(squares / count + epsilon);
  const long double factor_error = 2 * std::sqrt(square_errors / count) * factor + 0x1p-19;
  for (std::size_t i = 0; i < head.size(); ++i) {
    const long double gain = factor * weight[i];
    head[i] = {head[i].value * gain,
               std::abs(gain) * (head[i].error + std::abs(head[i].value) * factor_error)};
  }
}

// `name` is "q", "k" or "v".
std::vector<Expected> projected_head(const Call& call, const Comparison& comparison, const std::string& name,
                                     std::int64_t token, std::int64_t head, double position) {
  const std::int64_t size = call.axis("head_dim");
  if (name != "q") head += call.axis("q_heads");
  if (name == "v") head += call.axis("kv_heads");
  const ExactProjection projection(call, comparison, {token});
  std::vector<Expected> row(size);
  for (std::int64_t i = 0; i < size; ++i) row[i] = projection.row(head * size + i)[0];
  if (name == "v") return row;
  if (call.has("q_norm_weight"))
    normalize_head(row, comparison.input(name + "_norm_weight").row({}), call.real("epsilon"));
  return rotated_exactly(call, row, position);
}

void compare_qkv(const Call& call, Comparison& comparison) {
  const std::vector<TokenPlace> places = token_places(call, comparison);
  const double cost = 32.0 * static_cast<double>(call.axis("head_dim") * call.axis("k"));
  for (const std::string name : {"k", "v"}) {
    compare_pages(call, comparison, name, places, cost, [&](std::int64_t token, std::int64_t head) {
      return projected_head(call, comparison, name, token, head, places[token].position);
    });
  }
  const auto chosen = comparison.choose({std::ssize(places), call.axis("q_heads")}, cost);
  for (const std::int64_t token : chosen[0]) {
    for (const std::int64_t head : chosen[1]) {
      const std::vector<Expected> row =
          projected_head(call, comparison, "q", token, head, places[token].position);
      for (std::int64_t i = 0; i < std::ssize(row); ++i) comparison.expect("q", {token, head, i}, row[i]);
    }
  }
}

std::optional<std::vector<double>> generate_step(const Target& target, const Call& call,
                                                 std::string_view input, std::mt19937_64& random) {
  return input == "packed" ? generate_weights(target, call, input, random)
                           : generate_batch(call, input, random);
}

double step_bytes(const Call& call) {
  const Tensor weights = call.tensor(call.has("packed") ? "packed" : "weight");
  return static_cast<double>(weights.extents[0] * weights.extents[1] * (call.has("packed") ? 4 : 2) +
                             2 * call.axis("tokens") * (call.axis("k") + call.axis("rows")));
}

}  // namespace

Reference qkv_reference() {
  return {
      .compute = compare_qkv,
      .samples =
          {("tokens=2 n=128 k=256 kv_heads=1 head_dim=32 page_size=4 norm_weight=1 base=500000 "
            "scaling=llama3 factor=8 original_length=8192 constant_weights=1"),
           ("tokens=5 n=140 k=72 kv_heads=2 head_dim=20 page_size=2 norm_weight=1 bias=1 q_norm_weight=1 "
            "k_norm_weight=1 base=100 rotary_dim=12 dtype=f16 constant_weights=1"),
           ("tokens=3 n=0 k=128 weight=0 packed=1 out_features=48 kv_heads=1 head_dim=16 page_size=2 "
            "page_table=0 kv_lengths=0 slots=i64 positions=1 base=100 interleaved=1 cache_dtype=fp8 "
            "k_scale=0.5 v_scale=2")},
      .shape = {"tokens", "n", "k", "kv_heads", "head_dim"},
      .defaults = Settings::parse("weight=1 page_table=1 kv_lengths=1 pages=tokens max_pages=1 page_size=16"),
      .flops = projection_flops,
      .bytes = step_bytes,
      .generate_for = generate_step};
}

}  // namespace wavesmith::kernels
