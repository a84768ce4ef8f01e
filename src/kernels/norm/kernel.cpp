// RMSNorm, LayerNorm and softmax. They are bound by memory, so a row is read once and kept in registers.
// The arithmetic is f32. A row for which that overflows, underflows or cancels is done again in f64.
#include <algorithm>
#include <bit>
#include <limits>
#include <numbers>
#include <numeric>
#include <utility>

#include <fmt/core.h>

#include "kernels/norm/config.hpp"
#include "wavesmith/builder/hopper.hpp"
#include "wavesmith/runtime/argument_errors.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/tile/prefetch.hpp"

namespace wavesmith {
namespace {

using kernels::NormConfig;

constexpr float infinity = std::numeric_limits<float>::infinity();

// The columns of which each thread holds one vector, in the type of the arithmetic. Past a row's end they are
// zero.
struct Piece {
  Value index;
  Tile x;
};

// What the rows' statistics make of their elements.
struct Normalisation {
  std::function<Tile(const Tile&)> apply;
  std::optional<Tile> is_accurate;  // In f32, for each row. Unset, it always is.
};

// What a reduction makes of each element.
struct Term {
  std::function<Tile(const Tile&)> of = std::identity();
  bool is_squared = false;
};

enum class Total : std::uint8_t { sum, maximum };

// Rows with the same sums as the squares of these, for an instruction less in each pair.
Tile paired_squares(const Tile& x) {
  const Shape half{x.shape().rows, x.shape().columns / 2};
  if (half.columns == 0) return x * x;
  const Tile low = slice(x, {0, 0}, half);
  const Tile high = slice(x, {0, half.columns}, half);
  return fma(low, low, high * high);
}

// A block's rows, and the kernel's parameters.
class Rows {
 public:
  Rows(const Builder& b, const NormSpec& spec, const NormConfig& config)
      : b_(b),
        spec_(spec),
        config_(config),
        block_((cast(b.block_id(1), i64) * b.grid_size(0) + b.block_id(0)) >>
               std::countr_zero<unsigned>(config.blocks_per_row)) {
    x_ = parameter("x", spec.element, 2);
    y_ = parameter("y", spec.element, 2);
    if (spec.adds_residual) residual_ = parameter("residual", spec.element, 2);
    if (spec.stores_sum) sum_ = parameter("sum", spec.element, 2);
    if (spec.weight) weight_ = parameter("weight", *spec.weight, 1);
    if (spec.bias) bias_ = parameter("bias", *spec.bias, 1);
    length_ = cast(x_.extents[1], i32);
    if (config.blocks_per_row > 1) {
      // From here on, the tensors are this block's stretch of the rows.
      const Value start = hopper::cluster_rank(b) * config.block_columns;
      x_.extents[1] = cast(min(max(length_ - start, 0), config.block_columns), i64);
      for (TensorParam* tensor : {&x_, &y_, &residual_, &sum_, &weight_, &bias_}) {
        if (!tensor->data.empty()) tensor->data = tensor->data + start;
      }
    }
    // The shapes agree, so one set of masks serves them all.
    y_.extents = residual_.extents = sum_.extents = x_.extents;
    weight_.extents = bias_.extents = {x_.extents[1]};
    prefetch_later_rows();
    held_ = read(b.constant(i32, 0), config.held_vectors);
  }

  [[nodiscard]] Scalar arithmetic() const { return arithmetic_; }
  [[nodiscard]] Value length() const { return cast(length_, arithmetic_); }

  // Stores the rows as `normalise` says.
  void compute(const std::function<Normalisation(const Rows&)>& normalise) const {
    const Normalisation first = normalise(*this);
    if (!first.is_accurate) return write(first.apply, true);
    if (rows() == 1) {
      b_.when(first.is_accurate->scalar(), [&] { write(first.apply, true); });
    } else {
      write(first.apply, *first.is_accurate);
    }
    const Tile exists = iota(b_, {rows(), 1}, Axis::row) < x_.extents[0] - block_ * rows();
    const Tile is_left = !*first.is_accurate && exists;
    b_.when(max(is_left).scalar(), [&] {
      b_.barrier();
      const Rows again = in_f64(is_left);
      again.write(normalise(again).apply, is_left);
    });
  }

  // For each term, its total over each row.
  [[nodiscard]] std::vector<Tile> reduce(Total kind, const std::vector<Term>& terms) const {
    const float identity = kind == Total::sum ? 0 : -infinity;
    const auto combine = [&](const Tile& a, const Tile& b) { return kind == Total::sum ? a + b : max(a, b); };
    const auto over_rows = [&](const Tile& x) {
      return kind == Total::sum ? sum(x, Axis::column) : max(x, Axis::column);
    };
    // Each vector is reduced first, so that it takes one mask.
    const auto of_vectors = [&](const Term& term, const Piece& piece) {
      const Tile vectors = reshape(term.of(piece.x), {config_.threads, spec_.vector});
      return reshape(over_rows(term.is_squared ? paired_squares(vectors) : vectors),
                     {rows(), config_.threads_per_row});
    };
    // The terms lie one under another, so that one reduction does them all.
    const Shape shape{rows() * static_cast<int>(terms.size()), config_.threads_per_row};
    const Tile column = iota(b_, {1, shape.columns}, Axis::column) * spec_.vector;
    const auto of_piece = [&](const Piece& piece) {
      std::vector<Tile> parts;
      for (const Term& term : terms) parts.push_back(of_vectors(term, piece));
      return where(column + piece.index * piece_columns() < columns(), interleave(parts, Axis::row),
                   identity);
    };
    TileVar partial = b_.var(held_.empty() ? full(b_, shape, identity, arithmetic_) : of_piece(held_[0]));
    const auto take = [&](const Piece& piece) { partial = combine(partial, of_piece(piece)); };
    for (std::size_t i = 1; i < held_.size(); ++i) take(held_[i]);
    reread(take);
    const std::vector<Tile> of_blocks = gather_cluster(over_rows(partial));
    return split(std::accumulate(of_blocks.begin() + 1, of_blocks.end(), of_blocks[0], combine),
                 static_cast<int>(terms.size()), Axis::row);
  }

  void store_held_sums(const TileOperand& is_wanted) const {
    if (!spec_.stores_sum) return;
    for (const Piece& piece : held_) store(b_, sum_, {block_, piece.index}, piece.x, {.mask = is_wanted});
  }

 private:
  [[nodiscard]] int rows() const { return config_.threads / config_.threads_per_row; }
  [[nodiscard]] Value columns() const { return cast(x_.extents[1], i32); }
  [[nodiscard]] int piece_columns() const { return config_.threads_per_row * spec_.vector; }

  // A block loads nothing while it reduces and stores. This keeps DRAM busy meanwhile, and reads it in order.
  void prefetch_later_rows() const {
    const Shape shape{rows(), config_.block_columns};
    const std::int64_t row_bytes =
        std::int64_t{shape.columns} * config_.blocks_per_row * byte_size(spec_.element);
    const std::int64_t ahead =
        std::int64_t{1024} * config_.prefetch_kib / (row_bytes * rows() * (spec_.adds_residual ? 2 : 1));
    if (ahead == 0) return;
    prefetch(b_, x_, {block_ + ahead, 0}, shape);
    if (spec_.adds_residual) prefetch(b_, residual_, {block_ + ahead, 0}, shape);
  }

  // Some of the same rows. They are read an element at a time, so that this rare path adds no registers.
  [[nodiscard]] Rows in_f64(const Tile& is_wanted) const {
    Rows again = *this;
    again.arithmetic_ = f64;
    again.spec_.vector = 1;
    again.config_.held_vectors = 0;
    again.config_.rereads = true;
    again.vectors_in_flight_ = 1;
    again.is_read_ = is_wanted;
    again.held_.clear();
    return again;
  }

  // Stores y = normalise(x) · weight + bias. Outputs may be inputs, so each piece is stored after its last
  // read.
  void write(const std::function<Tile(const Tile&)>& normalise, const TileOperand& is_wanted) const {
    const auto put = [&](const TensorParam& matrix, const Piece& piece, const Tile& values) {
      store(b_, matrix, {block_, piece.index}, values, {.mask = is_wanted});
    };
    const auto y_of = [&](const Piece& piece) {
      // These come from the first cache. Loading them all ahead would take registers, and so resident blocks.
      const auto per_column = [&](const TensorParam& vector) {
        return cast(load(b_, vector, {piece.index}, {1, piece_columns()}), arithmetic_);
      };
      Tile y = normalise(piece.x);
      if (!spec_.weight) return spec_.bias ? y + per_column(bias_) : y;
      const Tile weight = per_column(weight_);
      return spec_.bias ? fma(y, weight, per_column(bias_)) : y * weight;
    };
    // The sum has waited until now, since in place it destroys what a second attempt would read. To make up
    // for that, weights are loaded two at a time, unless a bias takes the registers.
    if (spec_.kind != Norm::softmax) store_held_sums(is_wanted);
    const std::size_t batch = spec_.stores_sum && !spec_.bias ? 2 : 1;
    for (std::size_t first = 0; first < held_.size(); first += batch) {
      std::vector<Tile> ys;
      for (std::size_t i = first; i < std::min(first + batch, held_.size()); ++i)
        ys.push_back(y_of(held_[i]));
      for (std::size_t i = 0; i < ys.size(); ++i) put(y_, held_[first + i], ys[i]);
    }
    reread([&](const Piece& piece) {
      put(y_, piece, y_of(piece));
      if (spec_.stores_sum) put(sum_, piece, piece.x);
    });
  }

  [[nodiscard]] TensorParam parameter(std::string_view name, Scalar element, int rank) const {
    return b_.tensor_param(name, {.element = element,
                                  .rank = rank,
                                  .alignment = std::min(16, spec_.vector * byte_size(element)),
                                  .extent_multiple = spec_.vector});
  }

  // The sum is rounded to the elements' type. Where that overflows, f64 goes on with the true sum.
  [[nodiscard]] Tile with_residual(const Tile& x, const Tile& residual) const {
    Tile rounded = cast(cast(cast(x, f32) + cast(residual, f32), spec_.element), arithmetic_);
    if (arithmetic_ == f32) return rounded;
    return where(abs(rounded) < infinity, rounded, cast(x, f64) + cast(residual, f64));
  }

  // All the loads come before any use, so that they are in flight together.
  [[nodiscard]] std::vector<Piece> read(const Value& first, int count) const {
    const Layout layout = Layout()
                              .repeat_slots(spec_.vector, Axis::column)
                              .repeat_threads(config_.threads_per_row, Axis::column)
                              .repeat_threads(rows(), Axis::row);
    std::vector<Piece> pieces;
    for (int i = 0; i < count; ++i) {
      const auto piece_of = [&](const TensorParam& matrix) {
        return load(b_, matrix, {block_, first + i}, layout.shape(), {.mask = is_read_}).convert(layout);
      };
      const Tile x = piece_of(x_);
      pieces.push_back(
          {first + i, spec_.adds_residual ? with_residual(x, piece_of(residual_)) : cast(x, arithmetic_)});
    }
    return pieces;
  }

  // Goes along the part of the rows that did not fit in registers.
  void reread(const std::function<void(const Piece&)>& body) const {
    if (!config_.rereads) return;
    b_.for_range(config_.held_vectors, ceil_div(columns(), piece_columns()), vectors_in_flight_,
                 [&](const Value& first) { std::ranges::for_each(read(first, vectors_in_flight_), body); });
  }

  Builder b_;
  NormSpec spec_;
  NormConfig config_;
  Value block_;   // Which rows these are.
  Value length_;  // Of a whole row.
  Scalar arithmetic_ = f32;
  // For the part of a row that is not held, so many loads are issued before the first is used.
  int vectors_in_flight_ = 4;
  TensorParam x_, y_, residual_, sum_, weight_, bias_;
  TileOperand is_read_ = true;
  std::vector<Piece> held_;
};

Tile inverse_root(const Tile& x) { return x.element() == f64 ? 1.0 / sqrt(x) : rsqrt(x); }

// Below this, what f32 lost to underflow may matter.
constexpr float least_accurate = 0x1p-100F;

Normalisation rms_norm(const Rows& rows, const Value& epsilon) {
  const Tile squares = rows.reduce(Total::sum, {{.is_squared = true}})[0];
  const Tile mean_square = squares / rows.length() + cast(epsilon, rows.arithmetic());
  const Tile scale = inverse_root(mean_square);
  return {[=](const Tile& x) { return x * scale; }, mean_square >= least_accurate && mean_square < infinity};
}

// The variance is taken about the mean, as mean(x²) − mean(x)² cancels when the mean is large. What rounding
// left wrong in the mean shows as the mean of the deviations, and is taken off too.
Normalisation layer_norm(const Rows& rows, const Value& epsilon) {
  const Value share = 1.0F / rows.length();
  const Tile total = rows.reduce(Total::sum, {Term()})[0];
  // A true division gives a constant row its exact mean.
  const Tile mean = rows.arithmetic() == f64 ? total / rows.length() : total * share;
  const auto deviation = [=](const Tile& x) { return x - mean; };
  const std::vector<Tile> moments = rows.reduce(Total::sum, {{deviation}, {deviation, true}});
  const Tile drift = moments[0] * share;
  const Tile variance = max(moments[1] * share - drift * drift, 0.0F) + cast(epsilon, rows.arithmetic());
  const Tile scale = inverse_root(variance);
  // A drift beyond the deviation cancels in turn, as in a large constant row.
  const Tile is_accurate = moments[1] + variance < infinity && variance >= least_accurate &&
                           drift * drift <= variance && (total == 0 || abs(mean) >= least_accurate);
  return {[=](const Tile& x) { return fma(deviation(x), scale, -drift * scale); }, is_accurate};
}

Normalisation softmax(const Rows& rows, const NormSpec& spec) {
  const Tile largest = rows.reduce(Total::maximum, {Term()})[0];
  // Only the addition of a residual can overflow. The sums go now, so that the powers can take their
  // registers.
  const Tile is_accurate = abs(largest) < infinity;
  rows.store_held_sums(is_accurate);
  const Tile shift = where(largest == -infinity, 0.0F, largest);
  const auto power = [shift, element = spec.element, arithmetic = rows.arithmetic()](const Tile& x) {
    const Tile exponent = cast(x - shift, f32);
    // Rounding the product costs up to 88 ulp of f32, which 16 bits never see, and saves most of `exp`.
    return cast(element == f32 ? exp(exponent) : fast_exp2(exponent * std::numbers::log2e_v<float>),
                arithmetic);
  };
  const Tile total = rows.reduce(Total::sum, {{power}})[0];
  const Tile scale = where(total == 0.0F, 0.0F, 1.0F / total);
  return {[=](const Tile& x) { return power(x) * scale; },
          spec.adds_residual ? std::optional(is_accurate) : std::nullopt};
}

}  // namespace

void kernels::check_norm_spec(const NormSpec& spec) {
  for (const auto& [name, type] : {std::pair("x", spec.element),
                                   {"weight", spec.weight.value_or(f32)},
                                   {"bias", spec.bias.value_or(f32)}})
    require_dtype(name, type, std::array{bf16, f16, f32});
  if (spec.columns < 0 || spec.columns > kernels::max_norm_columns)
    throw Error(fmt::format("a row has 0 to {} columns, not {}.", kernels::max_norm_columns, spec.columns));
  if (!std::has_single_bit<unsigned>(spec.vector) || spec.vector < 1 ||
      spec.vector > 16 / byte_size(spec.element)) {
    throw Error(fmt::format("a vector of {} is a power of two up to {} elements, not {}.",
                            name_of(spec.element), 16 / byte_size(spec.element), spec.vector));
  }
  if (spec.kind == Norm::softmax && (spec.weight || spec.bias))
    throw Error("softmax takes no weight and no bias.\n  To add a mask, pass it as the residual.");
  if (spec.stores_sum && !spec.adds_residual)
    throw Error("there is no sum to store without a residual.\n  Pass both, or leave `sum` out.");
}

NormConfig kernels::choose_norm_config(const Target& target, const NormSpec& spec,
                                       const NormOptions& options) {
  check_norm_spec(spec);
  // Hopper gives each of 512 threads 128 registers, which hold 48 elements in f32 and the work on them, or 64
  // where that work is least. A vector takes a mask too, so fewer of the narrow ones fit.
  constexpr int most_threads = 512;
  const int most_elements = spec.vector == 8 && !spec.adds_residual ? 64 : 48;
  const int most_vectors = std::min(most_elements / spec.vector, 16);
  const std::int64_t row_vectors = std::max<std::int64_t>(1, ceil_div(spec.columns, spec.vector));
  // Holding 32 elements leaves room for several blocks, so that one loads while another reduces. Where a
  // prefetch keeps DRAM busy, four to six vectors are best whatever their type.
  const bool can_prefetch = target.has(Feature::tma) && spec.vector * byte_size(spec.element) == 16;
  const int usual_vectors = std::min(most_vectors, can_prefetch ? 6 : 32 / spec.vector);
  // A kernel with two reductions spends longer at barriers, so it would rather fill its registers than have
  // more waves or blocks wait for each other.
  const bool shuns_barriers = can_prefetch && spec.kind != Norm::rms;

  int blocks = options.blocks_per_row;
  if (blocks == 0) {
    const bool has_most_threads = options.threads_per_row == 0 || options.threads_per_row == most_threads;
    const int block_vectors =
        shuns_barriers ? most_threads / 2 * std::min(most_vectors, 8) : most_threads * usual_vectors;
    const unsigned for_registers = ceil_div(row_vectors, block_vectors);
    const int most_unsplit = can_prefetch && !shuns_barriers ? usual_vectors : most_vectors;
    const bool is_split = has_most_threads && ceil_div(row_vectors, most_threads) > most_unsplit;
    blocks = is_split ? std::min<int>(target.max_cluster, std::bit_ceil(for_registers)) : 1;
  } else if (blocks < 0 || blocks > target.max_cluster || !std::has_single_bit<unsigned>(blocks)) {
    throw Error(fmt::format("on {}, `blocks_per_row` must be a power of two up to {}, not {}.", target.name,
                            target.max_cluster, blocks));
  }
  const auto vectors = static_cast<unsigned>(ceil_div(row_vectors, blocks));

  int per_row = options.threads_per_row;
  if (per_row == 0) {
    // Short rows still get the threads to cover a cache line with each access.
    const unsigned for_registers = ceil_div(vectors, usual_vectors);
    const unsigned for_a_line = std::min<unsigned>(vectors, 128 / (spec.vector * byte_size(spec.element)));
    per_row = std::min<int>(most_threads, std::bit_ceil(std::max(for_registers, for_a_line)));
    if (shuns_barriers && std::cmp_less_equal(vectors, most_threads / 2 * most_vectors))
      per_row = std::min(per_row, most_threads / 2);
  } else if (per_row < 0 || per_row > most_threads || !std::has_single_bit<unsigned>(per_row)) {
    throw Error(
        fmt::format("`threads_per_row` must be a power of two up to {}, not {}.", most_threads, per_row));
  }
  const auto share = static_cast<int>(ceil_div(vectors, per_row));
  const bool rereads = share > most_vectors;
  if (options.prefetch_kib && *options.prefetch_kib < 0)
    throw Error(fmt::format("`prefetch_kib` must be 0 or more, not {}.", *options.prefetch_kib));
  // About what DRAM delivers within its latency. From twice that on, lines leave L2 before they are used.
  constexpr int usual_prefetch_kib = 2560;
  // Each row takes an instruction, which a short one does not repay.
  const bool prefetches = can_prefetch && !rereads && row_vectors >= 16;
  // A row that may span waves has its block to itself, so that its barriers hold up no other row.
  return {.threads = per_row > 32 ? per_row : 128,
          .threads_per_row = per_row,
          .blocks_per_row = blocks,
          .block_columns = static_cast<int>(vectors) * spec.vector,
          .held_vectors = rereads ? most_vectors / 3 : share,  // The loop needs registers too.
          .rereads = rereads,
          .prefetch_kib = options.prefetch_kib.value_or(prefetches ? usual_prefetch_kib : 0)};
}

Kernel norm_kernel(const Target& target, const NormSpec& spec, const NormOptions& options) {
  const NormConfig config = kernels::choose_norm_config(target, spec, options);
  const Builder b(kernels::norm_name(spec.kind), target,
                  {.threads = config.threads, .cluster = config.blocks_per_row});
  const Value epsilon = b.param("epsilon", f32);
  follow_previous_kernel(b);
  Rows(b, spec, config).compute([&](const Rows& rows) {
    if (spec.kind == Norm::rms) return rms_norm(rows, epsilon);
    if (spec.kind == Norm::layer) return layer_norm(rows, epsilon);
    return softmax(rows, spec);
  });
  return b.finish();
}

}  // namespace wavesmith
