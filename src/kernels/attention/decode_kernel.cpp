// Decode over a KV cache, paged or not. A block takes one part of one sequence's keys, for the query heads
// that share a key head. Blocks are small, so that many fit a compute unit and their loads keep its memory
// busy.
#include <limits>
#include <numeric>

#include "kernels/attention/config.hpp"
#include "kernels/attention/fallback.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int wave_heads = 16;

// The entries of a sequence's page table that are in use, in shared memory. Read from global memory, each
// would hold up a copy; and on AMD, waiting for it would wait for every copy in flight too.
class PageWindow {
 public:
  PageWindow(const Builder& b, const PagedDecodeSpec& spec, int entries)
      : b_(b), spec_(spec), entries_(entries), pages_(b.shared("pages", i32, entries)) {}

  // How many keys it can hold, wherever in a page they start.
  [[nodiscard]] std::int64_t keys() const { return std::int64_t{entries_ - 1} * spec_.page_size; }

  // Takes the pages of the keys from `begin` up to `end`, as `page_of` gives them.
  void fill(const Value& begin, const Value& end, const std::function<Value(Value entry)>& page_of) const {
    b_.for_range(begin / spec_.page_size + b_.thread_id(), ceil_div(end, spec_.page_size),
                 b_.options().threads,
                 [&](const Value& entry) { b_.store(pages_ + (entry & (entries_ - 1)), page_of(entry)); });
    b_.barrier();
  }

  // Of a u32 key, from the start of its head in the first page.
  [[nodiscard]] Value row_offset(const TensorParam& cache, const Value& key) const {
    const Value page = cast(b_.load(pages_ + (key / spec_.page_size & (entries_ - 1))), u32);
    return cast(page, i64) * cache.strides[0] + cast(key % spec_.page_size, i64) * cache.strides[2];
  }

 private:
  Builder b_;
  PagedDecodeSpec spec_;
  int entries_;
  Value pages_;
};

// One head of a cache, as a matrix of the sequence's keys from `begin` up to `end`.
MatrixView key_range(const PagedDecodeSpec& spec, const Value& head,
                     const std::function<Value(const Value& key)>& row_offset, const Value& begin,
                     const Value& end) {
  const auto address = [=](const Value& row, const Value& column) {
    const Value key = cast(row, u32);
    return ElementAddress{row_offset(key) + column,
                          key - cast(begin, u32) < cast(end - begin, u32) && column < spec.head_size};
  };
  return MatrixView::gathered(head, address,
                              {.run = std::gcd(spec.head_size, 16), .alignment = spec.cache_alignment});
}

// Where a cache of fp8 is widened to, since the queries and the weights keep 16 bits.
std::optional<SharedTile> wide_tile(const Builder& b, std::string_view name, const TileLoader& loader,
                                    Scalar element) {
  const SharedFormat& format = loader.format();
  if (!is_fp8(format.element)) return std::nullopt;
  return SharedTile(b, name, {element, format.shape, format.transposed});
}

Value scale_with_that_of_keys(const Builder& b) {
  const Value scale = cast(b.param("scale", f32), f64);
  return scale * cast(b.param("k_scale", f32), f64);
}

// The parameters that both kernels have.
struct DecodeInputs {
  DecodeInputs(const Builder& builder, const PagedDecodeSpec& spec, const DecodeConfig& config)
      : b(builder),
        is_paged(config.is_paged),
        page_size(spec.page_size),
        q(b.tensor_param("q", {.element = spec.element, .rank = 3, .alignment = spec.query_alignment})),
        k(b.tensor_param("k", {.element = spec.cache_element, .rank = 4, .alignment = spec.cache_alignment})),
        v(b.tensor_param("v", {.element = spec.cache_element, .rank = 4, .alignment = spec.cache_alignment})),
        table(is_paged ? b.tensor_param("page_table", {.element = i32, .contiguous_axis = std::nullopt})
                       : TensorParam()),
        lengths(is_paged ? b.param("lengths", pointer_to(i32)) : Value()),
        part_outputs(b.param("part_outputs", pointer_to(f32))),
        part_maxima(b.param("part_maxima", pointer_to(f32))),
        part_sums(b.param("part_sums", pointer_to(f32))),
        group(b.param("group", i32)),
        scale(scale_with_that_of_keys(b)),
        scoring{b,
                config.options.rules,
                cast(scale, f32),
                false,
                b.param("rule_data", pointer_to(f32)),
                config.options.tile_keys,
                spec.element} {}

  // A number from the device's memory, which is 0 where it is not sound.
  struct Checked {
    Value number, is_sound;
  };

  [[nodiscard]] Checked length_of(const Value& sequence) const {
    if (!is_paged) return {cast(k.extents[2], i32), b.constant(i1, true)};
    const Value claimed = uniform(b.load(lengths + sequence));
    const Value capacity = select(k.extents[0] > 0, table.extents[1] * page_size, 0);
    const Value fits = claimed >= 0 && cast(claimed, i64) <= capacity;
    b.expect(fits, "sequence {} has a KV length of {}, and its pages allow 0 to {}.",
             {sequence, claimed, capacity});
    return {select(fits, claimed, 0), fits};
  }

  [[nodiscard]] Checked page_of(const Value& sequence, const Value& entry, const Value& is_wanted) const {
    const Value page = b.load_if(is_wanted, table.data + (cast(sequence, i64) * table.strides[0] +
                                                          cast(entry, i64) * table.strides[1]));
    const Value exists = page >= 0 && cast(page, i64) < k.extents[0];
    b.expect(exists, "entry {} of sequence {}'s page table is {}, and the KV cache has {} pages.",
             {entry, sequence, page, k.extents[0]});
    return {select(exists, page, 0), exists};
  }

  [[nodiscard]] TileScores scores(const Value& sequence, const Value& first_head, const Value& heads,
                                  const Value& length) const {
    return {scoring, {sequence, first_head, b.constant(i32, 0), heads, length - 1, length, true}};
  }

  Builder b;
  bool is_paged;
  int page_size;
  TensorParam q, k, v, table;
  Value lengths;
  Value part_outputs;  // [batch, heads, splits, padded head size]
  // Each is [batch, heads, splits]. As one log-sum-exp, a large maximum would swallow the sum.
  Value part_maxima, part_sums;
  Value group;
  Value scale;  // With `k_scale`, which may take it out of f32's range.
  Scoring scoring;
};

Value head_of(const TensorParam& tensor, const Value& sequence, const Value& head) {
  return tensor.data + (cast(sequence, i64) * tensor.strides[0] + cast(head, i64) * tensor.strides[1]);
}

}  // namespace

// The grid is tiles of heads, by splits, by sequences.
Kernel build_decode(const Target& target, const PagedDecodeSpec& spec, const DecodeConfig& config) {
  const Builder b("paged_decode", target, {.threads = config.tile_heads / wave_heads * target.wave_size});
  const MmaShape tile{config.tile_heads, config.options.tile_keys, padded_head_size(spec.head_size)};
  const DecodeInputs in(b, spec, config);
  const TensorParam &q = in.q, &k = in.k, &v = in.v;
  const Value& group = in.group;

  overlap_launches(b);
  const Value sequence = b.block_id(2);
  const Value key_head = b.block_id(0) / ceil_div(group, tile.m);
  const Value in_group = b.block_id(0) % ceil_div(group, tile.m) * tile.m;
  const Value first_head = key_head * group + in_group;
  const Value heads = min(group - in_group, tile.m);

  const DecodeInputs::Checked length = in.length_of(sequence);
  Var is_sound = b.var(length.is_sound);
  const TileScores scores = in.scores(sequence, first_head, heads, length.number);
  const auto page_of = [&](const Value& entry) {
    const DecodeInputs::Checked page =
        in.page_of(sequence, entry,
                   entry * spec.page_size < scores.end_key() && entry >= scores.first_key() / spec.page_size);
    is_sound = is_sound && page.is_sound;
    return page.number;
  };

  std::optional<PageWindow> window;
  if (config.is_paged) window.emplace(b, spec, config.table_entries);
  const auto visible_keys = [&](const TensorParam& cache) {
    const auto row_offset = [=, &window](const Value& key) {
      return window ? window->row_offset(cache, key) : cast(key, i64) * cache.strides[2];
    };
    const Value head =
        window ? cache.data + cast(key_head, i64) * cache.strides[1] : head_of(cache, sequence, key_head);
    return key_range(spec, head, row_offset, scores.first_key(), scores.end_key());
  };
  const TileLoader keys(b, visible_keys(k), {tile.n, tile.k});
  const TileLoader values(b, visible_keys(v).transposed(), {tile.k, tile.n});
  const Pipeline pipeline(b, {keys, values}, config.options.stages);
  // f16 holds every fp8, and is the cheaper to convert to.
  const Scalar value_element = is_fp8(spec.cache_element) ? f16 : spec.element;
  const std::optional<SharedTile> wide_keys = wide_tile(b, "wide_keys", keys, spec.element);
  const std::optional<SharedTile> wide_values = wide_tile(b, "wide_values", values, value_element);
  const Products products(b, spec.element, value_element, tile, {}, wave_heads);

  const MatrixView query_rows =
      MatrixView::strided(head_of(q, sequence, first_head), heads, spec.head_size, q.strides[1],
                          {.run = 8, .alignment = spec.query_alignment});
  const HeldQueries queries(b, products, query_rows);
  RunningSoftmax softmax(b, products.score_rows, value_element);
  Var output = b.var(b.constant(vector_of(f32, products.pv.layout().slots()), 0));

  const Value splits = b.grid_size(1);
  const Value per_split = ceil_div(scores.end_block() - scores.first_block(), splits);
  const Value begin = scores.first_block() + b.block_id(1) * per_split;
  const Value end = min(begin + per_split, scores.end_block());
  const int per_window =
      static_cast<int>(std::min<std::int64_t>(window ? window->keys() / tile.n : INT32_MAX, 1 << 20));
  b.for_range(begin, end, per_window, [&](const Value& first) {
    const Value stop = min(first + per_window, end);
    if (window) window->fill(first * tile.n, stop * tile.n, page_of);
    Var block = b.var(first);
    pipeline.run({first, stop}, {keys.column(0), values.row(0)}, [&](const auto& tiles) {
      if (wide_keys && wide_values) {
        convert_tile(b, tiles[0], *wide_keys);
        convert_tile(b, tiles[1], *wide_values);
        b.barrier_keeping_copies();
      }
      const RegisterTile dots = queries.times(wide_keys.value_or(tiles[0]));
      const RegisterTile weights =
          softmax.add(scores.apply(products.score_rows, dots, block),
                      [&](const Value& factors) { output = products.scaled_output(output, factors).values; });
      Accumulator sums = products.pv.starting_from(products.output(output));
      products.pv.accumulate(sums, cast(weights, value_element), wide_values.value_or(tiles[1]));
      output = products.pv.finish(sums).values;
      block += 1;
    });
  });

  const RunningSoftmax::Totals totals = softmax.totals();
  const Value part = (cast(sequence, i64) * q.extents[1] + cast(first_head, i64)) * cast(splits, i64) +
                     cast(b.block_id(1), i64);
  store_tile(b,
             MatrixView::strided(in.part_outputs + part * tile.k, heads, tile.k, splits * tile.k,
                                 {.run = 4, .alignment = 16}),
             {0, 0}, products.scaled_output(output, totals.inverse()));
  const auto store_per_head = [&](const Value& to, const Value& per_row) {
    products.score_rows.for_each(per_row, [&](const Value& row, const Value& value) {
      b.store_if(row < heads, to + part + row * splits, value);
    });
  };
  store_per_head(in.part_maxima, totals.largest);
  store_per_head(in.part_sums, totals.sum_without_headroom());
  // Whichever thread met a bad page spoils the part, and the merge then spoils the sequence.
  b.barrier();
  b.for_range(0, select(is_sound, 0, heads), [&](const Value& row) {
    b.store(in.part_sums + part + row * splits, std::numeric_limits<float>::quiet_NaN());
  });
  return b.finish();
}

// Merging is a softmax again, over the parts' maxima. A block takes one head of one sequence, as a tile
// with a row for each element of the output and a column for each part.
Kernel build_decode_merge(const Target& target, const PagedDecodeSpec& spec, const DecodeConfig& config) {
  const int size = padded_head_size(spec.head_size);
  const Layout layout = Layout()
                            .repeat_slots(4, Axis::row)
                            .repeat_threads(8, Axis::column)
                            .repeat_threads(size / 4, Axis::row)
                            .repeat_slots(8, Axis::column);
  const int tile_parts = layout.shape().columns;
  const Builder b("paged_decode_merge", target, {.threads = layout.threads()});
  const DecodeInputs in(b, spec, config);
  const TensorParam o = b.tensor_param("o", {.element = spec.element, .rank = 3});
  const Value log_sum_exp = b.param("log_sum_exp", pointer_to(f32));
  const Value splits = b.param("splits", i32);
  const Value v_scale = b.param("v_scale", f32);

  overlap_launches(b);
  const Value head = b.block_id(0);
  const Value sequence = b.block_id(1);
  const Value index = cast(sequence, i64) * o.extents[1] + cast(head, i64);
  const Value first_part = index * cast(splits, i64);
  const MatrixView outputs =
      MatrixView::strided(in.part_outputs + first_part * size, splits, size, size, {4, 16, size})
          .transposed();

  const TileRows rows(b, layout);
  const RegisterTile model{layout, {}, b.constant(vector_of(f32, layout.slots()), 0)};
  const auto add = [](const Value& x, const Value& y) { return x + y; };
  RunningSoftmax softmax(b, rows, f32);
  Var merged = b.var(rows.filled(0));
  Var sum = b.var(rows.filled(0));
  b.for_range(0, ceil_div(splits, tile_parts), [&](const Value& i) {
    const auto per_part = [&](const Value& numbers) {
      return load_row(b, MatrixView::strided(numbers + first_part, 1, splits, 0, {.limit = 0}), {0, i},
                      model);
    };
    const RegisterTile parts = load_tile(b, outputs, {0, i}, model);
    const RegisterTile maxima = per_part(in.part_maxima);
    const RegisterTile sums = per_part(in.part_sums);
    const RegisterTile present =
        rows.mask(maxima, std::nullopt, splits - i * tile_parts, -std::numeric_limits<float>::infinity());
    const BlockScores scores{present, rows.reduce_own(present, [](Value x, Value y) { return max(x, y); })};
    const auto rescale = [&](const Value& factors) {
      sum *= factors;
      merged *= factors;
    };
    const Value weights = softmax.add(scores, rescale).values * sums.values;
    sum += rows.reduce_own(model.with(weights), add);
    merged += rows.reduce_own(model.with(weights * parts.values), add);
  });

  RunningSoftmax::Totals totals = softmax.totals();
  totals.sum = rows.reduce_across(sum, add);
  const Value result = cast(rows.reduce_across(merged, add) * totals.inverse() * v_scale, spec.element);
  rows.for_each(result, [&](const Value& row, const Value& value) {
    b.store_if(row < spec.head_size, head_of(o, sequence, head) + row, value);
  });
  const auto store_log_sum = [&](const Value& value) {
    b.store_if(b.thread_id() == 0 && address_of(log_sum_exp) != 0, log_sum_exp + index, value);
  };
  store_log_sum(totals.log_sum_exp()[0]);

  // Each wave redoes its own columns, so that none need ask the others.
  const Value is_ordinary =
      all_finite(result) && is_finite(totals.sum[0]) && in.scoring.is_accurate(totals.largest[0]);
  b.when(ballot(!is_ordinary) != 0, [&] {
    const DecodeInputs::Checked length = in.length_of(sequence);
    const auto locate = [&](const Value& key, const Value& is_wanted) {
      // Without pages, a sequence is as one page that holds all its keys.
      const DecodeInputs::Checked page = in.is_paged ? in.page_of(sequence, key / spec.page_size, is_wanted)
                                                     : DecodeInputs::Checked{sequence, b.constant(i1, true)};
      const Value row = in.is_paged ? key % spec.page_size : key;
      const auto offset = [&](const TensorParam& cache) {
        return cast(page.number, i64) * cache.strides[0] + cast(head / in.group, i64) * cache.strides[1] +
               cast(row, i64) * cache.strides[2];
      };
      return KeyOffsets{offset(in.k), offset(in.v), page.is_sound};
    };
    const int wave_columns = size * target.wave_size / layout.threads();
    store_log_sum(attend_in_f64(in.scores(sequence, head, b.constant(i32, 1), length.number),
                                {.row = b.constant(i32, 0),
                                 .q = head_of(in.q, sequence, head),
                                 .o = head_of(o, sequence, head),
                                 .k = in.k.data,
                                 .v = in.v.data,
                                 .locate = locate,
                                 .head_size = spec.head_size,
                                 .alignment = spec.query_alignment / byte_size(spec.element),
                                 .scale = in.scale,
                                 .v_scale = cast(v_scale, f64),
                                 .first_column = b.wave_id() * wave_columns,
                                 .columns = wave_columns,
                                 .is_sound = length.is_sound}));
  });
  return b.finish();
}

}  // namespace wavesmith::kernels
