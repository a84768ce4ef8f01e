// RMSNorm, LayerNorm and softmax. They are bound by memory, so a row is read once and kept in registers.
// The arithmetic is f32. A row for which that overflows, underflows or cancels is done again in f64.
#include <algorithm>
#include <bit>
#include <limits>
#include <numbers>

#include <fmt/core.h>

#include "kernels/norm/config.hpp"
#include "wavesmith/builder/builder.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/wave.hpp"
#include "wavesmith/runtime/argument_errors.hpp"

namespace wavesmith {
namespace {

using kernels::NormConfig;
using Combine = std::function<Value(Value, Value)>;

constexpr float infinity = std::numeric_limits<float>::infinity();

// A vector of a row, in the type of the arithmetic. Past the row's end it is zero.
struct Piece {
  Value column;
  Value is_inside;
  Value x;
};

// What a row's statistics make of its elements.
struct Normalisation {
  std::function<Value(Value)> apply;
  std::optional<Value> is_accurate;  // In f32. Unset, it always is.
};

// Pairwise, which rounds less than a running sum.
Value fold(const Value& vector, const Combine& combine) {
  const int half = vector.type().length / 2;
  return half == 0 ? vector : fold(combine(slice(vector, 0, half), slice(vector, half, half)), combine);
}

// A vector with the same sum as the squares of this one, for an instruction less in each pair.
Value paired_squares(const Value& vector) {
  const int half = vector.type().length / 2;
  if (half == 0) return vector * vector;
  const Value low = slice(vector, 0, half);
  const Value high = slice(vector, half, half);
  return fma(low, low, high * high);
}

// One thread's share of one row, and the kernel's parameters.
class Row {
 public:
  Row(const Builder& b, const NormSpec& spec, const NormConfig& config)
      : b_(b), spec_(spec), config_(config) {
    const Value block = cast(b.block_id(1), i64) * cast(b.grid_size(0), i64) + cast(b.block_id(0), i64);
    const Value row =
        block * (config.threads / config.threads_per_row) + cast(b.thread_id() / config.threads_per_row, i64);
    const auto start_of_row = [&](const TensorParam& matrix) {
      return matrix.data + row * matrix.strides[0];
    };

    const TensorParam x = parameter("x", spec.element, 2);
    x_ = start_of_row(x);
    y_ = start_of_row(parameter("y", spec.element, 2));
    if (spec.adds_residual) residual_ = start_of_row(parameter("residual", spec.element, 2));
    if (spec.stores_sum) sum_ = start_of_row(parameter("sum", spec.element, 2));
    if (spec.weight) weight_ = parameter("weight", *spec.weight, 1).data;
    if (spec.bias) bias_ = parameter("bias", *spec.bias, 1).data;

    // Threads beyond the last row still take part in shuffles and barriers, with a row of no length.
    length_ = select(row < x.extents[0], cast(x.extents[1], i32), 0);
    first_column_ = b.thread_id() % config.threads_per_row * spec.vector;
    held_ = read(first_column_, config.held_vectors);
  }

  [[nodiscard]] Scalar arithmetic() const { return arithmetic_; }

  // Stores the row as `normalise` says. The threads of a row agree on whether f32 served, and a row of
  // several waves has its block to itself, so the second attempt's barriers are safe.
  void compute(const std::function<Normalisation(const Row&)>& normalise) const {
    const Normalisation first = normalise(*this);
    if (!first.is_accurate) return write(first.apply);
    b_.when(*first.is_accurate, [&] { write(first.apply); });
    const Value is_left = !*first.is_accurate && length_ > 0;
    b_.when(ballot(is_left) != 0, [&] {
      b_.wave_barrier();
      const Row again = in_f64(is_left);
      again.write(normalise(again).apply);
    });
  }

  // Combines `term` of every element of the row, for all its threads. `term` gives a vector for each total.
  [[nodiscard]] std::vector<Value> reduce(std::string_view name, float identity, const Combine& combine,
                                          const std::vector<std::function<Value(Value)>>& terms) const {
    Var totals = b_.var(b_.constant(vector_of(arithmetic_, static_cast<int>(terms.size())), identity));
    const auto take = [&](const Piece& piece) {
      std::vector<Value> parts;
      for (const auto& term : terms)
        parts.push_back(select(piece.is_inside, fold(term(piece.x), combine), identity));
      totals = combine(totals, concat(parts));
    };
    std::ranges::for_each(held_, take);
    reread(take);
    const Value all = across_threads(name, totals, combine);
    std::vector<Value> results;
    for (int i = 0; i < std::ssize(terms); ++i) results.push_back(all[i]);
    return results;
  }

  [[nodiscard]] Value length() const { return cast(length_, arithmetic_); }

  void store_held_sums(const Operand& is_wanted = true) const {
    if (!spec_.stores_sum) return;
    for (const Piece& piece : held_)
      b_.store_if(piece.is_inside && is_wanted, sum_ + piece.column, cast(piece.x, spec_.element));
  }

 private:
  // The same row, or an empty one. It is read an element at a time, so that this rare path adds no registers.
  [[nodiscard]] Row in_f64(const Value& is_wanted) const {
    Row row = *this;
    row.arithmetic_ = f64;
    row.spec_.vector = 1;
    row.config_.held_vectors = 0;
    row.config_.rereads = true;
    row.vectors_in_flight_ = 1;
    row.length_ = select(is_wanted, length_, 0);
    row.first_column_ = b_.thread_id() % config_.threads_per_row;
    row.held_.clear();
    return row;
  }

  // Stores y = normalise(x) · weight + bias. Outputs may be inputs, so each piece is stored after its last
  // read.
  void write(const std::function<Value(Value)>& normalise) const {
    const auto store = [&](const Value& row, const Piece& piece, const Value& value) {
      b_.store_if(piece.is_inside, row + piece.column, cast(value, spec_.element));
    };
    const auto y_of = [&](const Piece& piece) {
      // These come from the first cache. Loading them all ahead would take registers, and so resident blocks.
      const auto per_column = [&](const Value& start) { return cast(load(start, piece), arithmetic_); };
      Value y = normalise(piece.x);
      if (spec_.weight && spec_.bias) return fma(y, per_column(weight_), per_column(bias_));
      if (spec_.weight) return y * per_column(weight_);
      if (spec_.bias) return y + per_column(bias_);
      return y;
    };
    // The sum has waited until now, since in place it destroys what a second attempt would read. To make up
    // for that, weights are loaded two at a time, unless a bias takes the registers.
    if (spec_.kind != Norm::softmax) store_held_sums();
    const std::size_t batch = spec_.stores_sum && !spec_.bias ? 2 : 1;
    for (std::size_t first = 0; first < held_.size(); first += batch) {
      std::vector<Value> ys;
      for (std::size_t i = first; i < std::min(first + batch, held_.size()); ++i)
        ys.push_back(y_of(held_[i]));
      for (std::size_t i = 0; i < ys.size(); ++i) store(y_, held_[first + i], ys[i]);
    }
    reread([&](const Piece& piece) {
      store(y_, piece, y_of(piece));
      if (spec_.stores_sum) store(sum_, piece, piece.x);
    });
  }

  [[nodiscard]] TensorParam parameter(std::string_view name, Scalar element, int rank) const {
    return b_.tensor_param(name, {.element = element,
                                  .rank = rank,
                                  .alignment = std::min(16, spec_.vector * byte_size(element)),
                                  .extent_multiple = spec_.vector});
  }

  [[nodiscard]] int columns_per_step() const { return config_.threads_per_row * spec_.vector; }

  [[nodiscard]] Value load(const Value& start, const Piece& piece) const {
    return b_.load_if(piece.is_inside, start + piece.column, spec_.vector);
  }

  // The sum is rounded to the elements' type. Where that overflows, f64 goes on with the true sum.
  [[nodiscard]] Value with_residual(const Value& x, const Value& residual) const {
    Value rounded = cast(cast(cast(x, f32) + cast(residual, f32), spec_.element), arithmetic_);
    if (arithmetic_ == f32) return rounded;
    return select(abs(rounded) < infinity, rounded, cast(x, f64) + cast(residual, f64));
  }

  // All the loads come before any use, so that they are in flight together.
  [[nodiscard]] std::vector<Piece> read(const Value& from, int count) const {
    std::vector<Piece> pieces;
    std::vector<Value> residuals;
    for (int i = 0; i < count; ++i) {
      const Value column = from + i * columns_per_step();
      Piece& piece = pieces.emplace_back(Piece{column, column < length_});
      piece.x = load(x_, piece);
      if (spec_.adds_residual) residuals.push_back(load(residual_, piece));
    }
    for (int i = 0; i < count; ++i) {
      Value& x = pieces[i].x;
      x = spec_.adds_residual ? with_residual(x, residuals[i]) : cast(x, arithmetic_);
    }
    return pieces;
  }

  // Goes along the part of the thread's share that did not fit in registers.
  void reread(const std::function<void(const Piece&)>& body) const {
    if (!config_.rereads) return;
    b_.for_range(first_column_ + config_.held_vectors * columns_per_step(), length_,
                 vectors_in_flight_ * columns_per_step(),
                 [&](Value column) { std::ranges::for_each(read(column, vectors_in_flight_), body); });
  }

  [[nodiscard]] Value across_threads(std::string_view name, Value value, const Combine& combine) const {
    const auto across_lanes = [&](int lanes) {
      for (int mask = lanes / 2; mask > 0; mask /= 2) value = combine(value, shuffle_xor(value, mask));
    };
    const int wave_size = b_.target().wave_size;
    across_lanes(std::min(config_.threads_per_row, wave_size));
    const int waves = config_.threads_per_row / wave_size;
    if (waves <= 1) return value;

    // Each reduction has an array of its own, so one barrier is enough.
    const int length = value.type().length;
    const Value partials = b_.shared(fmt::format("{}_{}", name, name_of(arithmetic_)), arithmetic_,
                                     config_.threads / wave_size * length);
    const Value wave = b_.wave_id();
    b_.store_if(b_.lane_id() == 0, partials + wave * length, value);
    b_.barrier();
    value = b_.load(partials + (wave / waves * waves + b_.lane_id() % waves) * length, length);
    across_lanes(waves);
    return value;
  }

  Builder b_;
  NormSpec spec_;
  NormConfig config_;
  Scalar arithmetic_ = f32;
  // For the part of a row that is not held, so many loads are issued before the first is used.
  int vectors_in_flight_ = 4;
  Value x_, y_, residual_, sum_, weight_, bias_;
  Value length_;
  Value first_column_;
  std::vector<Piece> held_;
};

Value inverse_root(const Value& x) { return x.type() == f64 ? 1.0 / sqrt(x) : rsqrt(x); }

// Below this, what f32 lost to underflow may matter.
constexpr float least_accurate = 0x1p-100F;

Normalisation rms_norm(const Row& row, const Value& epsilon) {
  const Value squares = row.reduce("squares", 0, std::plus<>(), {paired_squares})[0];
  const Value mean_square = squares / row.length() + cast(epsilon, row.arithmetic());
  const Value scale = inverse_root(mean_square);
  return {[=](Value x) { return x * scale; }, mean_square >= least_accurate && mean_square < infinity};
}

// The variance is taken about the mean, as mean(x²) − mean(x)² cancels when the mean is large. What rounding
// left wrong in the mean shows as the mean of the deviations, and is taken off too.
Normalisation layer_norm(const Row& row, const Value& epsilon) {
  const Value share = 1.0F / row.length();
  const Value sum = row.reduce("sums", 0, std::plus<>(), {std::identity()})[0];
  // A true division gives a constant row its exact mean.
  const Value mean = row.arithmetic() == f64 ? sum / row.length() : sum * share;
  const auto deviation = [=](Value x) { return x - mean; };
  const auto square = [&](Value x) { return paired_squares(deviation(x)); };
  const std::vector<Value> moments = row.reduce("moments", 0, std::plus<>(), {deviation, square});
  const Value drift = moments[0] * share;
  const Value variance = max(moments[1] * share - drift * drift, 0.0F) + cast(epsilon, row.arithmetic());
  const Value scale = inverse_root(variance);
  // A drift beyond the deviation cancels in turn, as in a large constant row.
  const Value is_accurate = moments[1] + variance < infinity && variance >= least_accurate &&
                            drift * drift <= variance && (sum == 0 || abs(mean) >= least_accurate);
  return {[=](Value x) { return fma(deviation(x), scale, -drift * scale); }, is_accurate};
}

Normalisation softmax(const Row& row, const NormSpec& spec) {
  const auto larger = [](Value a, Value b) { return max(a, b); };
  const Value largest = row.reduce("maxima", -infinity, larger, {std::identity()})[0];
  // Only the addition of a residual can overflow. The sums go now, so that the powers can take their
  // registers.
  const Value is_accurate = abs(largest) < infinity;
  row.store_held_sums(is_accurate);
  const Value shift = select(largest == -infinity, 0.0F, largest);
  const auto power = [shift, element = spec.element, arithmetic = row.arithmetic()](Value x) {
    const Value exponent = cast(x - shift, f32);
    // Rounding the product costs up to 88 ulp of f32, which 16 bits never see, and saves most of `exp`.
    return cast(element == f32 ? exp(exponent) : fast_exp2(exponent * std::numbers::log2e_v<float>),
                arithmetic);
  };
  const Value total = row.reduce("sums", 0, std::plus<>(), {power})[0];
  const Value scale = select(total == 0.0F, 0.0F, 1.0F / total);
  return {[=](Value x) { return power(x) * scale; },
          spec.adds_residual ? std::optional(is_accurate) : std::nullopt};
}

void check_spec(const NormSpec& spec) {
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

}  // namespace

NormConfig kernels::choose_norm_config(const NormSpec& spec, const NormOptions& options) {
  check_spec(spec);
  // Hopper gives each of 512 threads 128 registers, which hold 48 elements in f32 and the work on them, or 64
  // where that work is least. A vector takes a mask too, so fewer of the narrow ones fit.
  constexpr int most_threads = 512;
  const int most_elements = spec.vector == 8 && !spec.adds_residual ? 64 : 48;
  const int most_vectors = std::min(most_elements / spec.vector, 16);
  const auto vectors = static_cast<unsigned>(std::max<std::int64_t>(1, ceil_div(spec.columns, spec.vector)));

  int per_row = options.threads_per_row;
  if (per_row == 0) {
    // Holding 32 leaves room for several blocks, so that one loads while another reduces. Short rows still
    // get the threads to cover a cache line with each access.
    const unsigned for_registers = ceil_div(vectors, std::min(most_vectors, 32 / spec.vector));
    const unsigned for_a_line = std::min<unsigned>(vectors, 128 / (spec.vector * byte_size(spec.element)));
    per_row = std::min<int>(most_threads, std::bit_ceil(std::max(for_registers, for_a_line)));
  } else if (per_row < 0 || per_row > most_threads || !std::has_single_bit<unsigned>(per_row)) {
    throw Error(
        fmt::format("`threads_per_row` must be a power of two up to {}, not {}.", most_threads, per_row));
  }
  const auto share = static_cast<int>(ceil_div(vectors, per_row));
  const bool rereads = share > most_vectors;
  // A row that may span waves has its block to itself, so that it can meet at barriers of its own.
  return {.threads = per_row > 32 ? per_row : 128,
          .threads_per_row = per_row,
          .held_vectors = rereads ? most_vectors / 3 : share,  // The loop needs registers too.
          .rereads = rereads};
}

Kernel norm_kernel(const Target& target, const NormSpec& spec, const NormOptions& options) {
  const NormConfig config = kernels::choose_norm_config(spec, options);
  const Builder b(kernels::norm_name(spec.kind), target, {.threads = config.threads});
  const Value epsilon = b.param("epsilon", f32);
  Row(b, spec, config).compute([&](const Row& row) {
    if (spec.kind == Norm::rms) return rms_norm(row, epsilon);
    if (spec.kind == Norm::layer) return layer_norm(row, epsilon);
    return softmax(row, spec);
  });
  return b.finish();
}

}  // namespace wavesmith
