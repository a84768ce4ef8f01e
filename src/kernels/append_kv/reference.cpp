// What "append_kv" must write and leave alone, and its sample batches.
#include <algorithm>

#include "kernels/append_kv/cache_reference.hpp"
#include "kernels/append_kv/definition.hpp"
#include "kernels/rope/rotation.hpp"

namespace wavesmith::kernels {
namespace {

std::vector<Expected> new_head(const Call& call, const Comparison& comparison, const std::string& name,
                               std::int64_t token, std::int64_t head, double position) {
  const std::vector<double> row = comparison.input(name).row({token, head});
  if (name != "v") return rotated_exactly(call, row, position, call.integer("rotary_offset"));
  std::vector<Expected> unchanged(row.size());
  std::ranges::transform(row, unchanged.begin(), [](double element) { return Expected{element}; });
  return unchanged;
}

void compare_append(const Call& call, Comparison& comparison) {
  const std::vector<TokenPlace> places = token_places(call, comparison);
  for (const std::string name : {"k", "v"}) {
    if (!call.has(name)) continue;
    const double cost = 400.0 * static_cast<double>(comparison.input(name).extents.back());
    compare_pages(call, comparison, name, places, cost, [&](std::int64_t token, std::int64_t head) {
      return new_head(call, comparison, name, token, head, places[token].position);
    });
  }
  if (!call.has("q")) return;
  const auto chosen = comparison.choose({std::ssize(places), call.axis("heads")},
                                        400.0 * static_cast<double>(call.axis("head_dim")));
  for (const std::int64_t token : chosen[0]) {
    for (const std::int64_t head : chosen[1]) {
      const std::vector<Expected> row = new_head(call, comparison, "q", token, head, places[token].position);
      for (std::int64_t i = 0; i < std::ssize(row); ++i)
        comparison.expect("rotated_q", {token, head, i}, row[i]);
    }
  }
}

double appended_bytes(const Call& call) {
  const std::int64_t cached = call.axis("kv_heads") * (call.axis("head_dim") + call.axis("value_dim"));
  const std::int64_t of_q = 2 * call.axis("heads") * call.axis("head_dim");
  return static_cast<double>(call.axis("tokens") * ((cached + of_q) * byte_size(call.dtype("k")) +
                                                    cached * byte_size(call.dtype("k_pages"))));
}

}  // namespace

Reference append_reference() {
  return {
      .compute = compare_append,
      .samples =
          {"tokens=9 kv_heads=2 head_dim=64 batch=3 q_starts=1 pages=7 max_pages=3 page_size=4 base=10000",
           "tokens=3 kv_heads=2 head_dim=48 value_dim=32 page_size=3 dtype=f16",
           ("tokens=5 kv_heads=1 head_dim=576 v=0 v_pages=0 batch=2 q_starts=1 pages=12 max_pages=6 "
            "page_size=1 base=10000 rotary_offset=512 interleaved=1 heads=16 q=1 rotated_q=1"),
           ("tokens=5 kv_heads=3 head_dim=22 page_table=0 kv_lengths=0 slots=i64 pages=2 page_size=2 "
            "dtype=f32 base=100 rotary_dim=10 rotary_offset=3 positions=1"),
           ("tokens=4 kv_heads=2 head_dim=128 page_size=2 cache_dtype=fp8 k_scale=0.005 v_scale=0.3 "
            "heads=6 q=1 rotated_q=1 base=500000 scaling=llama3 factor=8 original_length=8192")},
      .shape = {"tokens", "kv_heads", "head_dim"},
      .defaults = Settings::parse("v=1 v_pages=1 page_table=1 kv_lengths=1 value_dim=head_dim heads=kv_heads "
                                  "batch=tokens pages=tokens max_pages=1 page_size=16"),
      .generate = generate_batch,
      .bytes = appended_bytes};
}

}  // namespace wavesmith::kernels
