#include "kernels/moe/routing.hpp"

#include "wavesmith/builder/streaming.hpp"

namespace wavesmith::kernels::moe {
namespace {

// Before the wait, L1 may hold what an earlier call had at this address. Atomic loads go to L2.
Value load_routing(const Builder& b, const Value& pointer, int length, bool is_early) {
  if (!is_early || !b.target().has(Feature::programmatic_dependent_launch)) return b.load(pointer, length);
  std::vector<Value> words(length);
  for (int i = 0; i < length; ++i) words[i] = b.atomic_load(pointer + i);
  return concat(words);
}

}  // namespace

ExpertIds::ExpertIds(const Builder& b, const Experts& experts)
    : b_(b),
      ids_(b.tensor_param("expert_ids", {experts.given.dtype("expert_ids"), 2, std::nullopt})),
      experts_(experts.experts),
      top_k_(experts.top_k) {}

void ExpertIds::declare_constant() {
  wavesmith::declare_constant(ids_.data);
  is_read_early_ = true;
}

Value ExpertIds::given(const Value& token, const Operand& choice) const {
  return load_routing(b_, ids_.data + (token * ids_.strides[0] + choice * ids_.strides[1]), 1,
                      is_read_early_);
}

Value ExpertIds::classified(const Value& id) const {
  return select(id >= skipped && id < experts_, cast(id, i32), out_of_range);
}

Value ExpertIds::expert_of(const Value& slot) const {
  const Value kept = min(slot, slots() - 1);
  return select(slot < slots(), classified(given(quotient_of(kept, top_k_), remainder_of(kept, top_k_))),
                skipped);
}

TileList::TileList(const Builder& b, const MoeConfig& config)
    : b_(b), config_(config), words_(list_param(b, "tiles")) {}

Value TileList::tiles_for(const Value& rows) const {
  return quotient_of(rows + (config_.tile_tokens - 1), config_.tile_tokens);
}

void TileList::write_expert(const Value& first_tile, const Value& expert, const Value& first_row,
                            const Value& rows) const {
  b_.for_range(0, tiles_for(rows), [&](const Value& tile) {
    b_.store(entry(first_tile + tile), concat({expert, first_row, rows, tile}));
  });
}

void TileList::declare_constant() {
  wavesmith::declare_constant(words_);
  is_read_early_ = true;
}

Value TileList::load(const Value& pointer, int length) const {
  const Value value = load_routing(b_, pointer, length, is_read_early_);
  return b_.target().has(Feature::scalar_registers) ? uniform(value) : value;
}

Value TileList::items(int columns) const { return load(words_, 1) * columns; }

ExpertTile TileList::item(const Value& index, int columns) const {
  constexpr int band = 8;  // The tiles of rows that take each tile of weights together.
  const int granule = config_.granule();
  const Value found = load(entry(quotient_of(index, columns)), entry_words);
  const Value rows = found[2], tiles = tiles_for(rows);
  const Value first_in_band = found[3] - remainder_of(found[3], band);
  const Value height = cast(min(tiles - first_in_band, band), u32);
  const Value place = cast((found[3] - first_in_band) * columns + remainder_of(index, columns), u32);
  const Value tile = first_in_band + cast(place % height, i32);

  // The first tiles take one granule more.
  const Value granules = cast(quotient_of(rows + (granule - 1), granule), u32);
  const Value each = cast(granules / cast(tiles, u32), i32), spare = cast(granules, i32) - each * tiles;
  const Value begin = (tile * each + min(tile, spare)) * granule;
  return {found[0], found[1] + begin, min((each + cast(tile < spare, i32)) * granule, rows - begin),
          cast(place / height, i32)};
}

}  // namespace wavesmith::kernels::moe
