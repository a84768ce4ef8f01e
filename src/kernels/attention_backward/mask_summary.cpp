#include "kernels/attention_backward/mask_summary.hpp"

#include <fmt/core.h>

#include "kernels/division.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int cell_waves = 4;
constexpr unsigned cell_shows_key = 1, cell_changes_score = 2;
constexpr unsigned in_every_byte = 0x01010101;

}  // namespace

void add_mask_summary(const Target& target, const BackwardProblem& problem, MainKernels& main) {
  const auto unless_repeated = [](int axis, const Formula& size) {
    return fmt::format("{} == 0 ? 1 : {}", mask_stride(axis), size);
  };
  main.definitions.insert(
      main.definitions.end(),
      {{"mask_batches", unless_repeated(0, "batch")},
       {"mask_heads", unless_repeated(1, "heads")},
       {"mask_query_cells", unless_repeated(2, fmt::format("ceil_div(queries, {})", mask_cell_size))},
       {"mask_key_cells", fmt::format("ceil_div(kv_length, {})", mask_cell_size)},
       {"mask_cells", "mask_batches * mask_heads * mask_query_cells * mask_key_cells"}});
  main.workspace.emplace_back("mask_states", "mask_cells");

  const Builder b("attention_backward_mask_summary", target, {.threads = cell_waves * target.wave_size});
  const MaskTensor mask(b, problem.mask.value(), false);
  const MaskSummary summary(b);
  follow_previous_kernel(b);
  summary.summarize(mask, problem.mask.value().is_boolean());
  main.launches.push_back({b.finish(), {"mask_cells"}});
}

MaskSummary::MaskSummary(const Builder& b)
    : b_(b),
      states_(b.param("mask_states", pointer_to(u32))),
      batches_(b.param("mask_batches", i32)),
      heads_(b.param("mask_heads", i32)),
      query_cells_(b.param("mask_query_cells", i32)),
      key_cells_(b.param("mask_key_cells", i32)) {}

void MaskSummary::summarize(const MaskTensor& mask, bool is_boolean) const {
  constexpr int wave_rows = mask_cell_size / cell_waves;
  constexpr int rows_in_flight = 8;
  const TensorParam& tensor = mask.tensor();
  const Value cell = b_.block_id();
  const Value row_of_cells = cell / key_cells_;
  const Value matrix = row_of_cells / query_cells_;
  const Value first_key = cell % key_cells_ * mask_cell_size + b_.lane_id();
  Var row = b_.var(row_of_cells % query_cells_ * mask_cell_size + b_.wave_id() * wave_rows);
  const Value last_row = cast(tensor.extents[2], i32) - 1;
  const Value last_key = cast(tensor.extents[3], i32) - 1;
  const Value end = min(row + wave_rows, last_row + 1);
  Var state = b_.var(b_.constant(u32, 0));
  // The first rows of a bias nearly always settle it.
  b_.while_loop([&] { return row < end && state != (cell_shows_key | cell_changes_score); },
                [&] {
                  Value shows = b_.constant(i1, false);
                  Value changes = shows;
                  for (int down = 0; down < rows_in_flight; ++down) {
                    for (int across = 0; across < mask_cell_size; across += b_.target().wave_size) {
                      const Value element =
                          b_.load(tensor.data + mask.offset_of(matrix / heads_, matrix % heads_,
                                                               min(row + down, last_row),
                                                               min(first_key + across, last_key)));
                      shows = shows || (is_boolean ? element != 0 : !(cast(element, f32) == minus_infinity));
                      changes = changes || (is_boolean ? element == 0 : !(cast(element, f32) == 0));
                    }
                  }
                  state = state | cast(ballot(shows) != 0, u32) * cell_shows_key |
                          cast(ballot(changes) != 0, u32) * cell_changes_score;
                  row += rows_in_flight;
                });
  b_.store_if(b_.lane_id() == 0, bitcast(states_ + cell, pointer_to(u8)) + b_.wave_id(), cast(state, u8));
}

Value MaskSummary::state_of(const Value& batch, const Value& head, const Value& query_cell,
                            const Value& key_cell) const {
  const Value matrix = min(batch, batches_ - 1) * heads_ + min(head, heads_ - 1);
  return b_.load(states_ + ((matrix * query_cells_ + min(query_cell, query_cells_ - 1)) * key_cells_ +
                            min(key_cell, key_cells_ - 1)));
}

Value MaskSummary::changes(const ScoreTile& tile, int queries, int keys) const {
  const auto state_at = [&](int query, int key) {
    return state_of(tile.sequence.index, tile.head, quotient_of(tile.first_query + query, mask_cell_size),
                    quotient_of(tile.first_key + key, mask_cell_size));
  };
  // One side is a whole cell, and the other may straddle two.
  Value state = state_at(0, 0);
  if (mask_cell_size % queries != 0 || mask_cell_size % keys != 0)
    state = state | state_at(queries - 1, keys - 1);
  return (uniform(state) & (cell_changes_score * in_every_byte)) != 0;
}

RowRange MaskSummary::trimmed(const KeyItem& item, bool is_of_keys, const RowRange& rows) const {
  const Value own = quotient_of(item.first_row, mask_cell_size);
  Var begin = b_.var(rows.end);
  Var end = b_.var(0);
  b_.for_range(item.first_head, item.first_head + min(item.heads, heads_), [&](const Value& head) {
    b_.for_range(quotient_of(rows.begin, mask_cell_size) + b_.lane_id(),
                 quotient_of(rows.end + (mask_cell_size - 1), mask_cell_size), b_.target().wave_size,
                 [&](const Value& cell) {
                   const Value state =
                       state_of(item.sequence.index, head, is_of_keys ? cell : own, is_of_keys ? own : cell);
                   const Value shows = (state & (cell_shows_key * in_every_byte)) != 0;
                   begin = select(shows, min(begin, cell * mask_cell_size), begin);
                   end = select(shows, max(end, (cell + 1) * mask_cell_size), end);
                 });
  });
  const Value least = uniform(wave_reduce(begin, [](const Value& x, const Value& y) { return min(x, y); }));
  const Value most = uniform(wave_reduce(end, [](const Value& x, const Value& y) { return max(x, y); }));
  const Value first = max(least, rows.begin);
  return {first, max(min(most, rows.end), first)};
}

}  // namespace wavesmith::kernels
