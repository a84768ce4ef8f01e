// How the pipelined kernel brings keys and values into shared memory.
#pragma once

#include <numeric>

#include "kernels/attention/items.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {

struct SeenKeys {
  Var first, count;
};

// The entries of a sequence's page table that are in use, in shared memory. Read from global memory, each
// would hold up a copy; and on AMD, waiting for it would wait for every copy in flight too.
class PageWindow {
 public:
  explicit PageWindow(const Inputs& inputs)
      : in_(inputs),
        entries_(in_.problem.page_size >= 8 && !in_.config.takes_turns ? 256 : 1024),
        pages_(in_.b.shared("pages", i32, entries_)) {}

  // How many blocks of keys it can hold, wherever in a page they start.
  [[nodiscard]] int blocks() const {
    const std::int64_t keys = std::int64_t{entries_ - 1} * in_.problem.page_size - overrun();
    return static_cast<int>(std::min<std::int64_t>(keys / in_.config.options.tile_keys, 1 << 20));
  }

  void fill(const TileScores& scores, const Blocks& blocks) const {
    const Builder& b = in_.b;
    constexpr int loads_in_flight = 4;
    const int page_size = in_.problem.page_size;
    const int tile_keys = in_.config.options.tile_keys;
    const Value end_key = blocks.end * tile_keys;
    const int threads = b.options().threads;
    const Value first_entry = blocks.first * tile_keys / page_size;
    // In turns, a block on either side is looked up too, and then masked.
    const Value end_entry =
        in_.config.takes_turns ? first_entry + entries_ : ceil_div(end_key + overrun(), page_size);
    const Value& sequence = scores.queries().sequence;
    // Or what follows from it would hold registers throughout the main loop.
    const Value thread = in_.config.takes_turns ? not_hoisted(b, b.thread_id()) : b.thread_id();
    b.for_range(first_entry + thread, end_entry, loads_in_flight * threads, [&](const Value& first) {
      std::array<Inputs::Page, loads_in_flight> pages;
      for (int i = 0; i < loads_in_flight; ++i) {
        const Value entry = first + i * threads;
        const Value is_seen = entry < ceil_div(min(end_key, scores.end_key()), page_size) &&
                              entry >= scores.first_key() / page_size;
        pages.at(i) = in_.page_at(sequence, entry, is_seen);
      }
      for (int i = 0; i < loads_in_flight; ++i) {
        const Value entry = first + i * threads;
        in_.report(sequence, pages.at(i));
        b.store_if(entry < end_entry, pages_ + (entry & (entries_ - 1)), pages.at(i).index);
      }
    });
    b.barrier();
  }

  // One head of the cache, as a matrix of the `seen` keys, which may change from run to run.
  [[nodiscard]] MatrixView view(const TensorParam& cache, const TileScores& scores, const SeenKeys& seen,
                                const Value& first_column, int columns) const {
    const Value kv_head = scores.queries().first_head / in_.group;
    const auto address = [=, this, &seen](const Value& row, const Value& column) {
      const Value key = cast(row, u32);
      const Value page = in_.b.load(pages_ + (key / in_.problem.page_size & (entries_ - 1)));
      const Value is_seen = key - cast(seen.first, u32) < cast(seen.count, u32);
      return ElementAddress{in_.key_offset(cache, page, kv_head, key) + column,
                            is_seen && cast(column, i32) < columns - first_column};
    };
    return MatrixView::gathered(cache.data + first_column, address,
                                {std::gcd(columns, 16), cache.format.alignment});
  }

 private:
  // In a loader's last pass, idle threads look up this many keys past the tile at most.
  [[nodiscard]] int overrun() const { return in_.b.options().threads / 4; }

  const Inputs& in_;
  int entries_;
  Value pages_;
};

// The tiles of K and V. If the values are a view of the keys, they are loaded once.
class KeysAndValues {
 public:
  using Body = std::function<void(const SharedTile& keys, const SharedTile& values)>;
  using TileBody = std::function<void(const SharedTile& tile)>;

  KeysAndValues(const Inputs& in, const Item& item, const TileScores& scores)
      : in_(in),
        scores_(scores),
        seen_{in.b.var(scores.first_key()), in.b.var(scores.end_key() - scores.first_key())} {
    const Builder& b = in.b;
    if (in.problem.is_paged()) window_.emplace(in);
    // In turns, the values before the item's first block are multiplied by 0, so they must arrive as zeros.
    const Value skipped = in.config.takes_turns
                              ? min(item.blocks.first * in.config.options.tile_keys, item.sequence.keys)
                              : b.constant(i32, 0);
    const auto view = [&](const TensorParam& cache, const Value& first_column, int columns) {
      if (window_) return window_->view(cache, scores, seen_, first_column, columns);
      const Value start = in.key_offset(cache, in.batch_of(item.sequence.index), item.first_head / in.group,
                                        item.sequence.key_start + skipped);
      return MatrixView::strided(cache.data + start + first_column, item.sequence.keys - skipped,
                                 columns - first_column, cache.strides[2],
                                 {std::gcd(columns, 16), cache.format.alignment, cache.format.max_pitch});
    };
    const int tile_keys = in.config.options.tile_keys;
    loaders_.emplace_back(b, view(in.k, b.constant(i32, 0), in.problem.head_size),
                          Shape{tile_keys, padded_head_size(in.problem.head_size)}, options(), here());
    if (!in.config.shares_tiles)
      loaders_.emplace_back(b, view(in.v, item.first_column, in.problem.value_size).transposed(),
                            Shape{in.config.tile_values, tile_keys}, options(), here());
    if (in.config.prefetches) {
      pipeline_.emplace(b, loaders_, in.config.options.stages, here());
      return;
    }
    for (const TileLoader& loader : loaders_)
      tiles_.emplace_back(b, tiles_.empty() ? "keys" : "values", loader.format(), 1, here());
  }

  // Reads the first part of the page table, if there is one.
  void look_up(const Blocks& blocks) const {
    if (window_) window_->fill(scores_, held_from(blocks.first, blocks));
  }

  // After `look_up`.
  void for_each_block(const Blocks& blocks, const Body& body) const {
    for_each_run(blocks, [&](const Blocks& held) { run(held, body); });
  }

  // Likewise. A run is as many blocks as the page table's window holds.
  void for_each_run(const Blocks& blocks, const std::function<void(const Blocks& held)>& body) const {
    if (!window_) return body(blocks);
    in_.b.for_range(blocks.first, blocks.end, window_->blocks(), [&](const Value& first) {
      const Blocks held = held_from(first, blocks);
      body(held);
      in_.b.when(held.end < blocks.end, [&] { look_up({held.end, blocks.end}); });
    });
  }

  // For one run, in AMD's ping-pong schedule, with one step more than there are blocks. The first half of a
  // step gets the values of the block before, and the second half the block's keys.
  void for_each_block_in_turns(const Blocks& blocks, const TileBody& with_values, const TileBody& with_keys) {
    Value first = in_.b.constant(i32, 0);  // The strided views start at the first block.
    if (window_) {
      const int tile_keys = in_.config.options.tile_keys;
      first = blocks.first;
      seen_.first = max(scores_.first_key(), first * tile_keys);
      seen_.count = max(min(scores_.end_key(), blocks.end * tile_keys) - seen_.first, 0);
    }
    TileStrip values = loaders_[1].row(0);
    values.lags = true;
    pipeline_.value().run_ping_pong(
        {first, first + (blocks.end - blocks.first) + 1}, {loaders_[0].column(0), values},
        [&](const std::vector<SharedTile>& tiles) { with_values(tiles[1]); },
        [&](const std::vector<SharedTile>& tiles) { with_keys(tiles[0]); });
  }

 private:
  [[nodiscard]] Blocks held_from(const Value& first, const Blocks& blocks) const {
    return {first, min(first + window_.value().blocks(), blocks.end)};
  }

  [[nodiscard]] LoaderOptions options() const {
    // Turns with three stages have no room for direct copies, which a small tile would get even on gfx942.
    const bool may_copy = in_.config.prefetches && (!in_.config.takes_turns || in_.config.options.stages > 3);
    return {.method = may_copy ? CopyMethod::automatic : CopyMethod::registers,
            .access = {.cache = {.non_temporal = in_.config.streams_cache}}};
  }

  void run(const Blocks& blocks, const Body& body) const {
    const Builder& b = in_.b;
    const StepBody step = [&](const std::vector<SharedTile>& tiles) {
      body(tiles[0],
           in_.config.shares_tiles ? tiles[0].columns(0, in_.config.tile_values).transposed() : tiles[1]);
    };
    if (pipeline_) {
      std::vector<TileStrip> strips = {loaders_[0].column(0)};
      if (!in_.config.shares_tiles) strips.push_back(loaders_[1].row(0));
      if (in_.config.interleaves_loads) {
        return pipeline_->run_interleaved({blocks.first, blocks.end}, strips,
                                          [&](const auto& tiles, const auto& start_loads) {
                                            start_loads(0);
                                            start_loads(1);
                                            step(tiles);
                                          });
      }
      return pipeline_->run({blocks.first, blocks.end}, strips, step);
    }
    if (in_.config.reads_ahead) return run_in_one_tile(blocks, step);
    // Each block is loaded only when its turn has come, so that none waits in registers.
    b.for_range(blocks.first, blocks.end, [&](const Value& block) {
      b.barrier();
      loaders_[0].commit(loaders_[0].fetch({block, 0}), tiles_[0]);
      if (!in_.config.shares_tiles) loaders_[1].commit(loaders_[1].fetch({0, block}), tiles_[1]);
      b.barrier();
      step(tiles_);
    });
  }

  // Shared memory has room for one block of MLA's keys, so the next waits in registers.
  void run_in_one_tile(const Blocks& blocks, const StepBody& step) const {
    const Builder& b = in_.b;
    const TileLoader& loader = loaders_[0];
    b.when(blocks.first < blocks.end, [&] {
      std::vector<Var> fetched;
      for (const Value& chunk : loader.fetch({blocks.first, 0})) fetched.push_back(b.var(chunk));
      b.for_range(blocks.first, blocks.end, [&](const Value& block) {
        b.barrier_keeping_copies();
        loader.commit({fetched.begin(), fetched.end()}, tiles_[0]);
        b.when(block + 1 < blocks.end,
               [&] { std::ranges::copy(loader.fetch({block + 1, 0}), fetched.begin()); });
        b.barrier_keeping_copies();
        step(tiles_);
      });
    });
  }

  const Inputs& in_;
  const TileScores& scores_;
  SeenKeys seen_;
  std::optional<PageWindow> window_;
  std::vector<TileLoader> loaders_;
  std::optional<Pipeline> pipeline_;
  std::vector<SharedTile> tiles_;  // Without a pipeline.
};

}  // namespace wavesmith::kernels
