#include "kernels/attention/producer.hpp"

#include <numeric>

#include "kernels/attention/starts.hpp"
#include "kernels/division.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int producer_barrier = 15;

// TMA leaves the consumers more issue slots, but whole rows by cp.async read memory about 5% faster.
bool gathers_cache(const AttentionConfig& config) {
  return config.problem.is_paged() || config.problem.isolates_sequences ||
         is_fp8(config.problem.cache_element) ||
         (config.has_producer_team() && config.streams_cache && config.options.tile_queries <= 64);
}

// The rows of a TMA box that never crosses a page, or 0 for no boxes.
int page_box_rows(const AttentionConfig& config) {
  const int rows = std::gcd(config.problem.page_size, config.options.tile_keys);
  if (config.options.tile_queries <= 64) return 0;
  return config.problem.is_paged() && !is_fp8(config.problem.cache_element) && rows % 16 == 0 ? rows : 0;
}

// Beside two consumer warpgroups. Gathering takes some, and converting holds a tile in registers.
int producer_registers(const AttentionConfig& config) {
  if (is_fp8(config.problem.cache_element)) return 88;
  if (config.queues_bias || gathers_cache(config)) return 56;
  return config.has_producer_team() ? 40 : 24;
}

std::optional<hopper::GatherOptions> query_gather(const AttentionProblem& problem) {
  if (!problem.packs_heads && !problem.isolates_sequences && !is_fp8(problem.query_element))
    return std::nullopt;
  return hopper::GatherOptions{problem.score_element()};
}

std::optional<hopper::GatherOptions> cache_gather(const AttentionConfig& config, Scalar element) {
  if (!gathers_cache(config)) return std::nullopt;
  // Beside boxes, the rows serve only the tiles that do not share their keys.
  const int box_rows = page_box_rows(config);
  return hopper::GatherOptions{element, box_rows, true, config.streams_cache || box_rows > 0};
}

}  // namespace

TileSource::TileSource(const Builder& b, const TensorParam& tensor, Shape shape,
                       const hopper::QueueOptions& options,
                       const std::optional<hopper::GatherOptions>& gather) {
  if (gather) {
    gathered.emplace(b, tensor, shape, options, *gather, here());
  } else {
    boxes.emplace(b, tensor, shape, options, here());
  }
}

Producer::Producer(const Inputs& inputs)
    : in_(inputs),
      b_(inputs.b),
      items_(inputs),
      queries_(b_, in_.q, {in_.config.options.tile_queries, padded_head_size(in_.problem.head_size)},
               {in_.config.query_stages, consumers, items_.note_length()}, query_gather(in_.problem)),
      keys_(b_, in_.k, {in_.config.options.tile_keys, padded_head_size(in_.problem.head_size)},
            {in_.config.options.stages, consumers, in_.config.summarizes_mask() ? 2 : 0,
             in_.config.streams_cache},
            cache_gather(in_.config, in_.problem.score_element())) {
  const AttentionConfig& config = in_.config;
  if (config.has_producer_team() && config.draws_items()) tickets_ = b_.shared("tickets", i32, 2);
  if (config.queues_bias) {
    biases_.emplace(b_, in_.mask.value().tensor(),
                    Shape{config.options.tile_queries, config.options.tile_keys},
                    hopper::QueueOptions{2, consumers}, hopper::GatherOptions{.is_for_wgmma = false}, here());
  }
  if (config.shares_tiles) return;
  values_.emplace(b_, in_.v, Shape{config.options.tile_keys, config.tile_values},
                  hopper::QueueOptions{config.options.stages, consumers, 0, config.streams_cache},
                  cache_gather(config, config.value_element()));
}

void Producer::run(const Builder::Body& consume) {
  const AttentionConfig& config = in_.config;
  follow_previous_kernel(b_);
  // The producer gives its registers to the consumers. A single consumer has all that it can use already.
  const int warpgroups = consumers.size(b_) / 128;
  const int own_registers = warpgroups == 2 ? producer_registers(config) : 32;
  const auto start_producing = [&] {
    const Value count = items_.count();
    Value first = b_.block_id();
    if (in_.problem.batching == Batching::variable_length) {
      const PackedBatch batch{in_.query_starts, in_.key_starts, in_.sequences,
                              in_.key_rows,     in_.o,          in_.log_sum_exp};
      // Bad starts leave no item to do.
      first = select(check_starts_on_device(b_, batch, consumers.first_thread), first, count);
    }
    if (warpgroups > 1) hopper::set_registers(b_, own_registers);
    if (config.has_producer_team()) return produce(first, count);
    b_.when(b_.thread_id() == 0, [&] { produce(first, count); });
  };
  b_.when(b_.wave_id() < 4, start_producing, [&] {
    if (warpgroups > 1) hopper::set_registers(b_, warpgroups == 2 ? (504 - own_registers) / 2 : 160);
    consume();
  });
}

bool Producer::loads_foreign_values() const {
  return in_.problem.batching == Batching::variable_length && keys_.boxes;
}

Value Producer::end_block(const Item& item) { return max(item.blocks.end, item.blocks.first + 1); }

KeyBlock Producer::block_after(const Value& previous, const TileScores& scores, const Products& products) {
  if (!in_.mask) return {previous - 1, std::nullopt};
  const Value note =
      in_.config.summarizes_mask() ? keys().note() : concat({previous - 1, b_.constant(i32, +changes_some)});
  const Value changes = note[1] == +changes_some;
  if (!biases_) return {note[0], in_.mask->fetch(products, scores.queries(), note[0], changes)};
  const auto add_bias = [this](const RegisterTile& dots, const std::optional<Value>& scale) {
    const Value bias = load_shared(b_, biases_->front(), dots).values;
    b_.wave_barrier();
    biases_->pop();
    return in_.mask->applied(dots.values, scale, bias);
  };
  return {note[0], TileScores::MaskBlock{changes, add_bias}};
}

void Producer::skip_mask(const KeyBlock& block) {
  if (!biases_) return;
  b_.when(block.mask.value().changes, [&] {
    std::ignore = biases_->front();
    biases_->pop();
  });
}

void Producer::by_one_thread(const Builder::Body& body) const {
  if (!in_.config.has_producer_team()) return body();
  b_.when(b_.thread_id() == 0, body);
}

void Producer::push_queries(const Item& item, const Value& note) {
  const TileQueries tile = items_.scores(item).queries();
  if (queries_.gathered) {
    const auto address = [&](const Value& row) {
      return ElementAddress{in_.row_offset(in_.q, tile, row), row < tile.rows};
    };
    b_.when(
        has_work(note), [&] { queries_.gathered->push_rows(address, in_.problem.head_size, note); },
        [&] { queries_.gathered->push_note(note); });
    return;
  }
  const std::vector<Operand> corner = {in_.batch_of(tile.sequence), tile.first_head,
                                       tile.query_start + tile.first_row, 0};
  by_one_thread([&] {
    b_.when(has_work(note), [&] { queries().push(corner, note); }, [&] { queries().push_note(note); });
  });
}

void Producer::push_block(TileSource& source, const TensorParam& cache, const Item& item,
                          const Value& block) {
  const AttentionProblem& problem = in_.problem;
  const bool is_keys = &source == &keys_;
  const TileScores scores = items_.scores(item);
  const Sequence& sequence = item.sequence;
  const Value kv_head = item.first_head / in_.group;
  const Value first_key = block * in_.config.options.tile_keys;
  const Value first_column = is_keys ? b_.constant(i32, 0) : item.first_column;
  const Value note = is_keys && in_.config.summarizes_mask()
                         ? concat({block, in_.mask->state(scores.queries(), block)})
                         : Value();
  if (source.boxes) {
    return by_one_thread([&] {
      source.boxes->push(
          {in_.batch_of(sequence.index), kv_head, sequence.key_start + first_key, first_column}, note);
    });
  }

  const auto page_of = [&](const Value& key, const Value& is_seen) {
    if (!problem.is_paged()) return Inputs::Page{in_.batch_of(sequence.index), is_seen};
    const Value entry = quotient_of(key, problem.page_size);
    Inputs::Page page = in_.page_at(sequence.index, entry, is_seen);
    if (is_keys) in_.report(sequence.index, page);
    return page;
  };
  const auto by_rows = [&] {
    const auto address = [&](const Value& row) {
      const Value key = first_key + row;
      const Inputs::Page page = page_of(key, key >= scores.first_key() && key < scores.end_key());
      return ElementAddress{
          in_.key_offset(cache, page.index, kv_head, sequence.key_start + key) + first_column, page.is_sound};
    };
    source.gathered->push_rows(address, (is_keys ? problem.head_size : problem.value_size) - first_column,
                               note);
  };
  if (page_box_rows(in_.config) == 0) return by_rows();
  const auto corner = [&](const Value& row) {
    const Value key = first_key + row;
    return std::vector<Operand>{page_of(key, b_.constant(i1, true)).index, kv_head,
                                remainder_of(key, problem.page_size), first_column};
  };
  // A box would bring along the unused part of a page, which may hold NaN.
  const Value is_whole =
      first_key >= scores.first_key() && first_key + in_.config.options.tile_keys <= scores.end_key();
  b_.when(
      is_whole && scores.queries().rows > 64, [&] { source.gathered->push_boxes(corner, note); }, by_rows);
}

void Producer::push_bias(const Item& item, const Value& block) {
  const Mask& mask = in_.mask.value();
  const TileQueries tile = items_.scores(item).queries();
  const Value first_key = block * in_.config.options.tile_keys;
  const auto address = [&](const Value& row) {
    return ElementAddress{mask.offset_of(tile, row, first_key), row < tile.rows};
  };
  b_.when(mask.state(tile, block) == +changes_some,
          [&] { biases_.value().push_rows(address, cast(mask.tensor().extents[3], i32) - first_key); });
}

// Tiles go out in the order in which the consumers want them: values one block behind keys.
void Producer::push_blocks(const Item& item, const Builder::Body& start_next_item) {
  const Value& first = item.blocks.first;
  const Value end = end_block(item);
  Var block = b_.var(end);
  b_.while_loop([&] { return block > first; },
                [&] {
                  const Value next = in_.mask
                                         ? in_.mask->last_visible(items_.scores(item).queries(), first, block)
                                         : block - 1;
                  push_block(keys_, in_.k, item, next);
                  if (values_) b_.when(block < end, [&] { push_block(*values_, in_.v, item, block); });
                  if (biases_) push_bias(item, next);
                  block = next;
                });
  // With one stage, the next queries must wait for this item's last scores, and would hold the values up.
  const bool queries_go_first = in_.config.query_stages > 1;
  if (queries_go_first) start_next_item();
  if (values_) push_block(*values_, in_.v, item, first);
  if (!queries_go_first) start_next_item();
}

void Producer::produce(const Value& first_item, const Value& count) {
  const Value no_work = b_.constant(vector_of(i32, items_.note_length()), -1);
  Var index = b_.var(first_item);
  Var note = b_.var(no_work);
  Var slot = b_.var(0);
  const auto draw = [&] {
    if (!in_.config.draws_items()) {
      index += b_.grid_size();
      return;
    }
    // Each item is followed by one draw, so the last draw is known, and leaves the counter at 0.
    by_one_thread([&] {
      const Value ticket = b_.atomic(AtomicOp::add, in_.counter, 1);
      b_.when(ticket == count - 1, [&] { b_.atomic_store(in_.counter, 0); });
      index = b_.grid_size() + ticket;
      if (!tickets_.empty()) b_.store(tickets_ + slot, index);
    });
    if (tickets_.empty()) return;
    hopper::named_barrier(b_, producer_barrier, consumers.first_thread);
    index = uniform(b_.load(tickets_ + slot));
    slot = slot ^ 1;
  };
  const auto start_item = [&] {
    note = no_work;
    b_.while_loop([&] { return index < count && !has_work(note); },
                  [&] {
                    const Item item = items_.at(index, count);
                    const auto take = [&] { note = items_.note_of(item); };
                    if (in_.problem.batching != Batching::variable_length) return take();
                    b_.when(items_.is_empty(item), draw, take);
                  });
    push_queries(items_.item_of(note), note);
  };

  start_item();
  b_.while_loop([&] { return has_work(note); },
                [&] {
                  push_blocks(items_.item_of(note), [&] {
                    draw();
                    start_item();
                  });
                });
}

}  // namespace wavesmith::kernels
