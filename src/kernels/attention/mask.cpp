#include "kernels/attention/mask.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include <fmt/core.h>

#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int shows_key = 1;
constexpr int changes_score = 2;

TensorFormat mask_format(Scalar element, bool is_aligned) {
  if (!is_aligned) return {.element = element, .rank = 4, .contiguous_axis = std::nullopt};
  return {.element = element, .rank = 4, .alignment = 16, .extent_multiple = 16 / byte_size(element)};
}

}  // namespace

int mask_words(const AttentionConfig& config) {
  return static_cast<int>(std::bit_ceil<std::uint64_t>(ceil_div(config.options.tile_keys, 64) * 2));
}

// A bias for each head has very many blocks, and the first row of each nearly always settles its state.
int summary_waves(const AttentionConfig& config) {
  const MaskForm form = config.problem.mask.value();
  return form.has_heads && !form.is_boolean() ? 1 : summary_block_waves;
}

Formula mask_stride(int axis) {
  return fmt::format("(mask.extents[{0}] == 1 ? 0 : mask.strides[{0}])", axis);
}

MaskTensor::MaskTensor(const Builder& b, MaskForm form, bool is_aligned)
    : b_(b), form_(form), tensor_(b.tensor_param("mask", mask_format(form.element, is_aligned))) {}

Mask::Mask(const Builder& b, const AttentionConfig& config)
    : MaskTensor(b, config.problem.mask.value(), config.has_aligned_bias()), config_(config) {
  if (!config.summarizes_mask()) return;
  states_ = b.param("mask_states", pointer_to(u8));
  if (form_.is_boolean()) bits_ = b.param("mask_bits", pointer_to(u32));
  batches_ = b.param("mask_batches", i32);
  packs_ = b.param("mask_packs", i32);
  tiles_ = b.param("mask_tiles", i32);
  blocks_ = b.param("key_blocks", i32);
}

Value MaskTensor::offset_of(const Value& sequence, const Value& head, const Value& query,
                            const Value& key) const {
  const std::vector<Value>& strides = tensor_.strides;
  return sequence * strides[0] + head * strides[1] + query * strides[2] + key * strides[3];
}

Value MaskTensor::offset_of(const TileQueries& tile, const Value& row, const Value& key) const {
  return offset_of(tile.sequence, tile.head_of(row), tile.query_start + tile.query_of(row), key);
}

Value MaskTensor::applied(const Value& products, const std::optional<Value>& scale,
                          const Value& elements) const {
  if (form_.is_boolean()) return select(elements != 0, products, minus_infinity);
  return scale ? fma(products, *scale, cast(elements, f32)) : products + cast(elements, f32);
}

Value MaskTensor::changed(const Value& score, const ScorePlace& place, const Value& query_start) const {
  return applied(score, std::nullopt,
                 b_.load_if(place.exists, tensor_.data + offset_of(place.batch, place.head,
                                                                   query_start + place.query, place.key)));
}

Value Mask::summary_index(const TileQueries& tile, const Value& block) const {
  const Value pack = min(tile.sequence, batches_ - 1) * packs_ + min(tile.first_head / tile.pack, packs_ - 1);
  return (pack * tiles_ + min(tile.first_row / config_.options.tile_queries, tiles_ - 1)) * blocks_ + block;
}

Value Mask::state(const TileQueries& tile, const Value& block) const {
  if (!config_.summarizes_mask()) return b_.constant(i32, +changes_some);
  return cast(b_.load_if(block < blocks_, states_ + summary_index(tile, block)), i32);
}

Blocks Mask::trimmed(const TileQueries& tile, const Blocks& blocks) const {
  if (!config_.summarizes_mask()) return blocks;
  constexpr int loads_in_flight = 4;
  const int lanes = b_.target().wave_size;
  Var first = b_.var(blocks.end);
  Var end = b_.var(0);
  b_.for_range(blocks.first, blocks.end, loads_in_flight * lanes, [&](const Value& start) {
    for (int i = 0; i < loads_in_flight; ++i) {
      const Value block = min(start + b_.lane_id() + i * lanes, blocks.end - 1);
      const Value is_visible = state(tile, block) != +hides_all;
      first = select(is_visible, min(first, block), first);
      end = select(is_visible, max(end, block + 1), end);
    }
  });
  const Value lowest = uniform(wave_reduce(first, [](const Value& x, const Value& y) { return min(x, y); }));
  return {lowest,
          max(lowest, uniform(wave_reduce(end, [](const Value& x, const Value& y) { return max(x, y); })))};
}

Value Mask::last_visible(const TileQueries& tile, const Value& first, const Value& end) const {
  if (!config_.summarizes_mask()) return end - 1;
  Var top = b_.var(end - 1);
  Var found = b_.var(b_.constant(u64, 0));
  b_.while_loop(
      [&] {
        const Value block = max(top - b_.lane_id(), first);
        found = ballot(block == first || state(tile, block) != +hides_all);
        return found == 0;
      },
      [&] { top -= b_.target().wave_size; });
  return top - cast(popcount(~found & (found - 1)), i32);
}

TileScores::MaskBlock Mask::fetch_bits(const Products& products, const Value& index,
                                       const Value& changes) const {
  const int words = mask_words(config_);
  const Value rows = products.score_rows.indices();
  const Value first_row = cast(index, i64) * config_.options.tile_queries;
  std::vector<Value> of_rows;
  for (int i = 0; i < rows.type().length; ++i)
    of_rows.push_back(b_.load_if(changes, bits_ + (first_row + rows[i]) * words, words));

  const auto apply = [=, this, &products](const RegisterTile& scores, const std::optional<Value>&) {
    // With the thread's own column shifted out, each slot tests a constant bit.
    const Value own_column =
        cast(scores.layout.element_at(scores.team.thread(b_), b_.constant(i32, 0)).column, u32);
    std::vector<Value> spread_words(words);
    for (int word = 0; word < words; ++word) {
      std::vector<Value> per_row(of_rows.size());
      std::ranges::transform(of_rows, per_row.begin(),
                             [&](const Value& row) { return select(changes, row[word] >> own_column, ~0U); });
      spread_words[word] = products.score_rows.spread(concat(per_row));
    }
    std::vector<Value> bits(scores.slots());
    for (int slot = 0; slot < scores.slots(); ++slot) {
      const int column = scores.layout.element_at(0, slot).column;
      bits[slot] = spread_words[column / 32][slot] & 1U << column % 32;
    }
    return applied(scores.values, std::nullopt, concat(bits));
  };
  return {changes, apply};
}

TileScores::MaskBlock Mask::fetch(const Products& products, const TileQueries& tile, const Value& block,
                                  const Value& changes) const {
  if (!bits_.empty()) return fetch_bits(products, summary_index(tile, block), changes);
  const auto address = [&](const Value& row, const Value& key) {
    const Value own_row = cast(row, i32);
    return ElementAddress{offset_of(tile, own_row, key),
                          changes && own_row < tile.rows && cast(key, i32) < cast(tensor_.extents[3], i32)};
  };
  const MatrixView view =
      MatrixView::gathered(tensor_.data, address, {tensor_.format.extent_multiple, tensor_.format.alignment});
  const Value loaded =
      load_tile(b_, view, {0, block},
                products.scores(b_.constant(vector_of(f32, products.qk.layout().slots()), 0)))
          .values;
  return {changes, [=, this](const RegisterTile& scores, const std::optional<Value>& scale) {
            return applied(scores.values, scale, loaded);
          }};
}

// A wave reads a row at a time, which is coalesced whatever the alignment, and a ballot packs it.
Value Mask::scan_rows(const TileQueries& tile, const Value& index, const Value& block, const Value& first_row,
                      int rows) const {
  const int lanes = b_.target().wave_size;
  const int tile_keys = config_.options.tile_keys;
  const int parts =
      form_.is_boolean() ? mask_words(config_) * 32 / lanes : static_cast<int>(ceil_div(tile_keys, lanes));
  std::vector<std::pair<Value, Value>> loaded;  // Whether the element exists, and what it is.
  for (int i = 0; i < rows; ++i) {
    for (int part = 0; part < parts; ++part) {
      const Value column = b_.lane_id() + part * lanes;
      const Value key = block * tile_keys + column;
      const Value exists = first_row + i < tile.rows && column < tile_keys && key < tile.keys;
      loaded.emplace_back(exists, b_.load_if(exists, tensor_.data + offset_of(tile, first_row + i, key)));
    }
  }
  Value shows = b_.constant(i1, false);
  Value changes = shows;
  for (int i = 0; i < rows; ++i) {
    std::vector<Value> words;
    for (int part = 0; part < parts; ++part) {
      const auto& [exists, element] = loaded[i * parts + part];
      const Value is_seen =
          exists && (form_.is_boolean() ? element != 0 : cast(element, f32) != minus_infinity);
      shows = shows || is_seen;
      changes = changes || (exists && (form_.is_boolean() ? element == 0 : cast(element, f32) != 0));
      if (form_.is_boolean())
        words.push_back(slice(bitcast(ballot(is_seen), vector_of(u32, 2)), 0, lanes / 32));
    }
    if (!form_.is_boolean()) continue;
    const Value row = cast(index, i64) * config_.options.tile_queries + first_row + i;
    b_.store_if(b_.lane_id() == 0, bits_ + row * mask_words(config_), concat(words));
  }
  return select(ballot(shows) != 0, shows_key, b_.constant(i32, 0)) |
         select(ballot(changes) != 0, changes_score, b_.constant(i32, 0));
}

void Mask::summarize(
    const std::function<TileQueries(const Value&, const Value&, const Value&)>& tile_at) const {
  const int waves = summary_waves(config_);
  const int wave_rows = config_.options.tile_queries / waves;
  const int rows_at_once = std::gcd(wave_rows, 8);
  const Value count = batches_ * packs_ * tiles_ * blocks_;
  const Value wanted = b_.block_id() * (summary_block_waves / waves) + b_.wave_id() / waves;
  const Value index = min(wanted, count - 1);
  const Value block = index % blocks_;
  const Value rest = index / blocks_;
  const TileQueries tile = tile_at(rest / tiles_ / packs_, rest / tiles_ % packs_, rest % tiles_);

  const Value first_row = b_.wave_id() % waves * wave_rows;
  Var row = b_.var(first_row);
  Var found = b_.var(0);
  if (!form_.is_boolean()) found = scan_rows(tile, index, block, first_row, 1);
  // Every row of a boolean mask needs its bits.
  const auto is_open = [&] {
    const Value has_rows = row < first_row + wave_rows;
    return form_.is_boolean() ? has_rows
                              : has_rows && row < tile.rows && found != (shows_key | changes_score);
  };
  b_.while_loop(is_open, [&] {
    found = found | scan_rows(tile, index, block, row, rows_at_once);
    row += rows_at_once;
  });
  if (waves > 1) {
    const Value of_waves = b_.shared("found", i32, waves);
    b_.store_if(b_.lane_id() == 0, of_waves + b_.wave_id(), found);
    b_.barrier();
    for (int wave = 0; wave < waves; ++wave) found = found | b_.load(of_waves + wave);
  }
  const Value state =
      select((found & shows_key) == 0, +hides_all,
             select((found & changes_score) == 0, b_.constant(i32, +changes_none), +changes_some));
  b_.store_if(wanted < count && first_row == 0 && b_.lane_id() == 0, states_ + index, cast(state, u8));
}

}  // namespace wavesmith::kernels
