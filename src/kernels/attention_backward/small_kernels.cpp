#include "kernels/attention_backward/small_kernels.hpp"

#include <bit>
#include <cmath>

#include "kernels/attention_backward/score_gradients.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/tile/tile.hpp"

namespace wavesmith::kernels {
namespace {

// A thread moves this many columns at a time. Every head size is a multiple of it.
constexpr int chunk_columns = 8;

Value load_chunk(const BackwardInputs& in, const Value& exists, const Value& pointer) {
  const int length = in.problem.alignment / byte_size(in.problem.element);
  std::vector<Value> parts;
  for (int first = 0; first < chunk_columns; first += length)
    parts.push_back(in.b.load_if(exists, pointer + first, length));
  return cast(concat(parts), f32);
}

void store_chunk(const BackwardInputs& in, const Value& exists, const Value& pointer, const Value& sums) {
  const int length = in.problem.alignment / byte_size(in.problem.element);
  const Value rounded = cast(sums, in.problem.element);
  for (int first = 0; first < chunk_columns; first += length)
    in.b.store_if(exists, pointer + first, slice(rounded, first, length));
}

Value sum_of_chunk(Value numbers) {
  for (int half = chunk_columns / 2; half > 0; half /= 2)
    numbers = slice(numbers, 0, half) + slice(numbers, half, half);
  return numbers;
}

// The block's tile of queries, whose rows its threads take a chunk at a time.
class QueryChunks {
 public:
  QueryChunks(const BackwardInputs& in, int columns)
      : in_(in),
        columns_(columns),
        lanes_(static_cast<int>(std::bit_ceil<unsigned>(columns / chunk_columns))) {
    const Value tiles = in.tiles_in(in.query_rows, in.row_padding);
    const Value rest = in.b.block_id() / tiles;
    head = rest / in.batches;
    tile = in.query_tile(rest % in.batches, in.b.block_id() % tiles, in.row_padding);
    first_in_workspace = in.workspace_row(tile.sequence, head) + tile.first_row;
    column = (in.b.thread_id() & (lanes_ - 1)) * chunk_columns;
  }

  // The lanes that share a row.
  [[nodiscard]] int lanes() const { return lanes_; }
  [[nodiscard]] int passes() const { return static_cast<int>(ceil_div(in_.row_padding, pass_rows())); }
  [[nodiscard]] Value is_wanted() const { return tile.first_row < tile.sequence.queries; }
  // Within the tile. It may lie past its end.
  [[nodiscard]] Value row(int pass) const { return in_.b.thread_id() / lanes_ + pass * pass_rows(); }
  [[nodiscard]] Value exists(int pass) const {
    return row(pass) < min(tile.sequence.queries - tile.first_row, in_.row_padding) && column < columns_;
  }
  [[nodiscard]] Value tensor_row(int pass) const {
    return tile.sequence.query_start + tile.first_row + row(pass);
  }
  // The i64 place of the tile's first query in "log_sum_exp".
  [[nodiscard]] Value first_log_sum_exp() const {
    return cast(in_.batch_of(tile.sequence) * in_.heads + head, i64) * in_.query_rows +
           (tile.sequence.query_start + tile.first_row);
  }
  [[nodiscard]] Value pointer(const TensorParam& tensor, int pass) const {
    return in_.row_of(tensor, tile.sequence, head, tensor_row(pass)) + column;
  }

  SequenceTile tile;
  Value head, column, first_in_workspace;

 private:
  [[nodiscard]] int pass_rows() const { return small_backward_threads / lanes_; }

  const BackwardInputs& in_;
  int columns_, lanes_;
};

// rowsum(dO ∘ O) for each pass, in all of a row's lanes.
std::vector<Value> output_dots(const BackwardInputs& in, const TensorParam& o, const QueryChunks& chunks) {
  std::vector<Value> products;
  for (int pass = 0; pass < chunks.passes(); ++pass) {
    products.push_back(load_chunk(in, chunks.exists(pass), chunks.pointer(o, pass)) *
                       load_chunk(in, chunks.exists(pass), chunks.pointer(in.d_o, pass)));
  }
  for (Value& dot : products) {
    dot = sum_of_chunk(dot);
    for (int lane = 1; lane < chunks.lanes(); lane *= 2) dot = dot + shuffle_xor(dot, lane);
  }
  return products;
}

void clear_dq_sums(const BackwardInputs& in, const Value& first_row) {
  const Builder& b = in.b;
  const int columns = in.problem.head_columns();
  b.for_range(b.thread_id() * 4, in.row_padding * columns, 4 * small_backward_threads,
              [&](const Value& place) {
                b.store(in.dq_sums + first_row * columns + place, b.constant(vector_of(f32, 4), 0));
              });
}

// Runs `body` for each chunk of `rows` rows in each of the tensor's heads, all over the grid. It gets the
// chunk's row among those, its column, the number of the head among the batch's, and that head's first
// element.
void for_each_chunk(const Builder& b, const TensorParam& tensor, const Value& rows, int columns,
                    const std::function<void(const Value& row, const Value& column, const Value& head,
                                             const Value& data)>& body) {
  const int row_chunks = columns / chunk_columns;
  const Value heads = cast(tensor.extents[1], i32);
  const Value count = tensor.extents[0] * heads * rows * row_chunks;
  b.for_range(b.global_thread_id(), count, cast(b.grid_size(), i64) * small_backward_threads,
              [&](const Value& chunk) {
                const Value row = chunk / row_chunks;
                const Value head = cast(row / rows, i32);
                body(cast(row - cast(head, i64) * rows, i32), cast(chunk % row_chunks, i32) * chunk_columns,
                     head,
                     tensor.data + (head / heads * tensor.strides[0] + head % heads * tensor.strides[1]));
              });
}

}  // namespace

Kernel build_backward_prepare(const Target& target, const BackwardProblem& problem, const MainKernels& main) {
  const Builder b("attention_backward_prepare", target, {.threads = small_backward_threads});
  const BackwardInputs in(b, problem, main.row_padding);
  const TensorParam o = b.tensor_param("o", in.d_o.format);
  const Value log_sum_exps = b.param("log_sum_exp", pointer_to(f32));
  const Value their_gradients = b.param("d_log_sum_exp", pointer_to(f32));
  const Value counters = main.counters > 0 ? b.param("counters", pointer_to(i32)) : Value();
  follow_previous_kernel(b);
  if (main.counters > 0)
    b.store_if(b.block_id() == 0 && b.thread_id() < main.counters, counters + b.thread_id(), 0);
  const QueryChunks chunks(in, problem.value_size);
  b.when(chunks.is_wanted(), [&] {
    std::vector<Value> given, gradients;
    for (int pass = 0; pass < chunks.passes(); ++pass) {
      const Value place = chunks.first_log_sum_exp() + chunks.row(pass);
      given.push_back(
          select(chunks.exists(pass), b.load_if(chunks.exists(pass), log_sum_exps + place), minus_infinity));
      gradients.push_back(
          b.load_if(chunks.exists(pass) && address_of(their_gradients) != 0, their_gradients + place));
    }
    const std::vector<Value> dots = output_dots(in, o, chunks);
    for (int pass = 0; pass < chunks.passes(); ++pass) {
      const Value sees_nothing = given[pass] == minus_infinity;
      const Value delta = select(sees_nothing, 0, dots[pass] - gradients[pass]);
      const Value writes = chunks.column == 0 && chunks.row(pass) < in.row_padding;
      const Value place = chunks.first_in_workspace + chunks.row(pass);
      b.store_if(writes, in.log_sums + place, ScoreGradients::log_sum_for(problem, given[pass]));
      b.store_if(writes, in.deltas + place, ScoreGradients::delta_for(problem, delta));
    }
    if (main.sums_dq) clear_dq_sums(in, chunks.first_in_workspace);
  });
  return b.finish();
}

Kernel build_dq_rounding(const Target& target, const BackwardProblem& problem, const MainKernels& main) {
  const Builder b("attention_backward_round_dq", target, {.threads = small_backward_threads});
  const BackwardInputs in(b, problem, main.row_padding);
  follow_previous_kernel(b);
  const QueryChunks chunks(in, problem.head_size);
  std::vector<Value> sums;
  for (int pass = 0; pass < chunks.passes(); ++pass) {
    const Value row = chunks.first_in_workspace + chunks.row(pass);
    sums.push_back(b.load_if(chunks.exists(pass), in.dq_sums + row * problem.head_columns() + chunks.column,
                             chunk_columns));
  }
  for (int pass = 0; pass < chunks.passes(); ++pass)
    store_chunk(in, chunks.exists(pass), chunks.pointer(in.dq, pass), sums[pass] * in.scale);
  return b.finish();
}

// No |dS| exceeds |dO|·|V| + |delta|, with the largest norms of any rows. The unit takes that to about 2^14.
Kernel build_gradient_units(const Target& target, const BackwardProblem& problem, const MainKernels& main) {
  const Builder b("attention_backward_units", target, {.threads = target.max_threads});
  const BackwardInputs in(b, problem, main.row_padding);
  follow_previous_kernel(b);
  const Sequence sequence = in.sequence_at(b.block_id() / in.kv_heads);
  const Value kv_head = b.block_id() % in.kv_heads;
  const auto squared_norm = [&](const Value& row) {
    Var squares = b.var(b.constant(vector_of(f32, chunk_columns), 0));
    b.for_range(0, problem.value_size, chunk_columns, [&](const Value& column) {
      const Value chunk = load_chunk(in, b.constant(i1, true), row + column);
      squares = fma(chunk, chunk, squares);
    });
    return sum_of_chunk(squares);
  };
  Var of_outputs = b.var(0.0F), of_values = b.var(0.0F), of_deltas = b.var(0.0F);
  b.for_range(kv_head * in.group, (kv_head + 1) * in.group, [&](const Value& head) {
    b.for_range(b.thread_id(), sequence.queries, target.max_threads, [&](const Value& query) {
      of_outputs =
          max(of_outputs, squared_norm(in.row_of(in.d_o, sequence, head, sequence.query_start + query)));
      of_deltas = max(of_deltas, abs(b.load(in.deltas + in.workspace_row(sequence, head) + query)));
    });
  });
  b.for_range(b.thread_id(), sequence.keys, target.max_threads, [&](const Value& key) {
    of_values = max(of_values, squared_norm(in.row_of(in.v, sequence, kv_head, sequence.key_start + key)));
  });
  const auto largest = [&](const Value& own) {
    const Layout one_each = Layout().repeat_threads(target.max_threads, Axis::column);
    return max(Tile(RegisterTile{one_each, {}, own})).scalar();
  };
  const Value bound =
      sqrt(largest(of_outputs) * largest(of_values)) * weight_factor(problem) + largest(of_deltas);
  const Value power = min(max(14 - problem.headroom() - ceil(log2(bound)), -60), 60);
  b.store_if(b.thread_id() == 0, in.units + b.block_id(), bitcast((cast(power, i32) + 127) << 23, f32));
  return b.finish();
}

// A sink has no value, so its gradient is the sum of minus its weight times delta.
Kernel build_sink_parts(const Target& target, const BackwardProblem& problem, const MainKernels& main) {
  const Builder b("attention_backward_sink_parts", target, {.threads = target.wave_size});
  const BackwardInputs in(b, problem, main.row_padding);
  const Value log_sum_exps = b.param("log_sum_exp", pointer_to(f32));
  const Value sinks = b.param("sinks", pointer_to(problem.sinks.value()));
  const Value parts = b.param("sink_parts", pointer_to(f32));
  const Value corrections = problem.has_any_bias() ? b.param("corrections", pointer_to(f32)) : Value();
  follow_previous_kernel(b);
  const QueryChunks chunks(in, problem.value_size);
  const Value sink = cast(b.load(sinks + chunks.head), f32);
  const Value rows = min(chunks.tile.sequence.queries - chunks.tile.first_row, in.row_padding);
  Var sum = b.var(0.0F);
  b.for_range(b.lane_id(), rows, target.wave_size, [&](const Value& row) {
    const Value given = b.load(log_sum_exps + chunks.first_log_sum_exp() + row);
    const Value place = chunks.first_in_workspace + row;
    Value power = (sink - given) * log2_e;
    // Without any keys, the kernel that writes them does not run.
    if (!corrections.empty()) power = power - b.load_if(in.key_rows > 0, corrections + place);
    sum += select(given == minus_infinity, 0, exp2(power) * b.load(in.deltas + place));
  });
  // The workspace's deltas are negated, and divided by the headroom.
  b.store_if(b.lane_id() == 0, parts + b.block_id(),
             wave_reduce(sum, std::plus<>()) * std::ldexp(1.0F, problem.headroom()));
  return b.finish();
}

Kernel build_sink_sum(const Target& target, const BackwardProblem& problem) {
  const Builder b("attention_backward_sum_sinks", target, {.threads = target.wave_size});
  const Value parts = b.param("sink_parts", pointer_to(f32));
  const Value count = b.param("parts_per_sink", i64);
  const Value gradients = b.param("d_sinks", pointer_to(problem.sinks.value()));
  follow_previous_kernel(b);
  Var sum = b.var(0.0F);
  b.for_range(cast(b.lane_id(), i64), count, target.wave_size,
              [&](const Value& part) { sum += b.load(parts + (b.block_id() * count + part)); });
  b.store_if(b.lane_id() == 0, gradients + b.block_id(),
             cast(wave_reduce(sum, std::plus<>()), problem.sinks.value()));
  return b.finish();
}

Kernel build_split_sum(const Target& target, const BackwardProblem& problem) {
  const Builder b("attention_backward_sum_splits", target, {.threads = small_backward_threads});
  const BackwardInputs in(b, problem, 1);
  follow_previous_kernel(b);
  const Value first =
      problem.is_variable_length ? in.starts_of_keys().at(b.constant(i32, 0)) : b.constant(i32, 0);
  const Value end = problem.is_variable_length ? in.starts_of_keys().at(in.sequences) : in.key_rows;
  const auto sum_splits = [&](const TensorParam& tensor, const Value& parts, int columns) {
    const Value split_size = cast(in.batches, i64) * in.kv_heads * in.key_rows * columns;
    for_each_chunk(
        b, tensor, max(end - first, 0), columns,
        [&](const Value& row, const Value& column, const Value& head, const Value& data) {
          const Value own = parts + (cast(head, i64) * in.key_rows + first + row) * columns + column;
          Var sum = b.var(b.load(own, chunk_columns) + b.load(own + split_size, chunk_columns));
          b.for_range(2, in.head_splits,
                      [&](const Value& split) { sum += b.load(own + split * split_size, chunk_columns); });
          store_chunk(in, b.constant(i1, true), data + (first + row) * tensor.strides[2] + column, sum);
        });
  };
  sum_splits(in.dk, in.dk_parts, problem.head_size);
  sum_splits(in.dv, in.dv_parts, problem.value_size);
  return b.finish();
}

Kernel build_gradient_fill(const Target& target, const BackwardProblem& problem) {
  const Builder b("attention_backward_fill", target, {.threads = small_backward_threads});
  const BackwardInputs in(b, problem, 1);
  const Value clears_all = b.param("clears_all", i32) != 0;
  const Value of_sinks = problem.sinks ? b.param("d_sinks", pointer_to(*problem.sinks)) : Value();
  follow_previous_kernel(b);
  const Value is_sound = problem.is_variable_length
                             ? starts_are_sound(in.starts_of_queries(), in.starts_of_keys())
                             : b.constant(i1, true);
  const Value filler = select(is_sound, b.constant(f32, 0), std::numeric_limits<float>::quiet_NaN());
  const auto fill = [&](const TensorParam& tensor, const Starts& starts, int columns) {
    Value first_kept = b.constant(i32, 0);
    Value kept = first_kept;
    if (problem.is_variable_length) {
      first_kept = starts.at(first_kept);
      kept = select(is_sound && !clears_all, starts.at(in.sequences) - first_kept, 0);
    }
    for_each_chunk(b, tensor, starts.rows - kept, columns,
                   [&](const Value& row, const Value& column, const Value& /*head*/, const Value& data) {
                     store_chunk(
                         in, b.constant(i1, true),
                         data + select(row < first_kept, row, row + kept) * tensor.strides[2] + column,
                         b.constant(vector_of(f32, chunk_columns), filler));
                   });
  };
  fill(in.dq, in.starts_of_queries(), problem.head_size);
  fill(in.dk, in.starts_of_keys(), problem.head_size);
  fill(in.dv, in.starts_of_keys(), problem.value_size);
  if (problem.sinks) {
    b.for_range(b.thread_id(), select(!is_sound && b.block_id() == 0, in.heads, 0), small_backward_threads,
                [&](const Value& head) { b.store(of_sinks + head, cast(filler, *problem.sinks)); });
  }
  return b.finish();
}

}  // namespace wavesmith::kernels
