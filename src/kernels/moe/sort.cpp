// A counting sort of the slots by expert, in one launch. Every block counts all the ids, which costs less
// than a second kernel would, and then places its own share. The order within an expert depends on the timing
// of atomics, but no row's result depends on where it lies.
#include <fmt/core.h>

#include "kernels/moe/routing.hpp"

namespace wavesmith::kernels::moe {
namespace {

constexpr AtomicOptions within_block{.scope = Scope::block};

// Calls `body` for each slot in [begin, end) that names an expert.
void for_each_routed_slot(const Builder& b, const ExpertIds& ids, const Value& begin, const Value& end,
                          int loads_in_flight, const std::function<void(Value slot, Value expert)>& body) {
  const int threads = b.options().threads;
  b.for_range(begin + b.thread_id(), end, loads_in_flight * threads, [&](const Value& first) {
    std::vector<Value> chosen(loads_in_flight);
    for (int i = 0; i < loads_in_flight; ++i) chosen[i] = ids.expert_of(first + i * threads);
    for (int i = 0; i < loads_in_flight; ++i) {
      const Value slot = first + i * threads;
      b.when(slot < end && chosen[i] >= 0, [&] { body(slot, chosen[i]); });
    }
  });
}

// For a pair of i32: the sum over the block's earlier threads.
Value sum_of_earlier_threads(const Builder& b, const Value& own) {
  const int lanes = b.target().wave_size;
  const Value wave_sums = b.shared("wave_sums", i32, 2 * b.options().threads / lanes);
  Value sum = own;
  for (int distance = 1; distance < lanes; distance *= 2)
    sum = sum + shuffle_up(sum, distance) * cast(b.lane_id() >= distance, i32);
  b.store_if(b.lane_id() == lanes - 1, wave_sums + 2 * b.wave_id(), sum);
  b.barrier();
  const Value earlier = b.load_if(b.lane_id() < b.wave_id(), wave_sums + 2 * b.lane_id(), 2);
  return sum - own + wave_reduce(earlier, [](const Value& x, const Value& y) { return x + y; });
}

}  // namespace

BundleLaunch sort_launch(const Experts& experts, const MoeConfig& config) {
  const std::int64_t usual_slots = experts.tokens * experts.top_k;
  const int threads = usual_slots > 1024 ? 1024 : 256;
  const int loads_in_flight = static_cast<int>(std::clamp<std::int64_t>(usual_slots / threads, 1, 8));
  const int own_experts = divided_up(experts.experts, threads);
  const int padded_experts = own_experts * threads;
  const int granule = config.granule();

  const Builder b("moe_sort", experts.target, {.threads = threads});
  const ExpertIds ids(b, experts);
  const TileList list(b, config);
  const Value token_of_row = list_param(b, "token_of_row");
  const Value row_of_slot = list_param(b, "row_of_slot");
  const Value counters = list_param(b, "counters");  // With which the projections share out tiles.
  // For each expert, the slots before this block's share; then all its other slots.
  const Value counts = b.shared("counts", i32, 2LL * padded_experts);
  for (int i = 0; i < 2 * own_experts; ++i) b.store(counts + b.thread_id() + i * threads, 0);
  b.barrier();
  follow_previous_kernel(b);

  const Value share = ceil_div(ids.slots(), b.grid_size());
  const Value begin = b.block_id() * share, end = min(begin + share, ids.slots());
  for_each_routed_slot(
      b, ids, b.constant(i32, 0), ids.slots(), loads_in_flight, [&](const Value& slot, const Value& expert) {
        b.atomic(AtomicOp::add, counts + select(slot < begin, expert, expert + padded_experts), 1,
                 within_block);
      });
  b.barrier();

  const Value first_expert = b.thread_id() * own_experts;
  std::vector<Value> before, rows, sizes;
  Value own = b.constant(vector_of(i32, 2), 0);
  for (int i = 0; i < own_experts; ++i) {
    before.push_back(b.load(counts + first_expert + i));
    rows.push_back(before[i] + b.load(counts + first_expert + (padded_experts + i)));
    sizes.push_back(concat({(rows[i] + (granule - 1)) & -granule, list.tiles_for(rows[i])}));
    own = own + sizes[i];
  }
  Value start = sum_of_earlier_threads(b, own);  // The first row and the first tile.
  const Value writes_list = b.block_id() == 0;
  for (int i = 0; i < own_experts; ++i) {
    b.store(counts + first_expert + i, start[0] + before[i]);
    b.when(writes_list, [&] { list.write_expert(start[1], first_expert + i, start[0], rows[i]); });
    start = start + sizes[i];
  }
  b.when(writes_list && b.thread_id() == threads - 1, [&] {
    list.write_count(start[1]);
    b.store(counters, b.constant(vector_of(i32, 2), 0));
  });
  b.barrier();

  for_each_routed_slot(b, ids, begin, end, std::min(loads_in_flight, 2),
                       [&](const Value& slot, const Value& expert) {
                         const Value row = b.atomic(AtomicOp::add, counts + expert, 1, within_block);
                         b.store(token_of_row + row, quotient_of(slot, experts.top_k));
                         b.store(row_of_slot + slot, row);
                       });
  return {b.finish(), {fmt::format("min(ceil_div(slots, 1024), {})", config.sort_blocks)}};
}

}  // namespace wavesmith::kernels::moe
