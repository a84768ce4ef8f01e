// The gradients of RMSNorm, LayerNorm and softmax. With x̂ for the normalised row, g for dy · weight, and r
// for the factor that normalises,
//
//     a norm has  dx = r · (g − mean(g) − x̂ · mean(g · x̂)),  where RMSNorm leaves out mean(g),
//     softmax has dx = y · (dy − Σ dy · y).
//
// They are bound by memory, so blocks are persistent, read each row once, and keep the sums for the weight
// and the bias in registers. A row takes one reduction, unless that overflows, underflows or cancels.
#include <bit>
#include <limits>

#include "kernels/norm/backward.hpp"
#include "kernels/norm/row_ring.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/tile/tile.hpp"

namespace wavesmith::kernels {
namespace {

// One of a thread's vectors, in the tensors' own types. What the call does not have is empty.
struct RowVectors {
  Value dy, x, residual, dsum, weight;  // For softmax, `x` is y.
  Value is_inside;
};

// Goes over a thread's vectors of a row, and may do so several times.
using RowPass = std::function<void(const std::function<void(const RowVectors&)>&)>;

// x̂ = (x · unit − shift) · scale − offset. `unit` is a power of two that keeps the squares in range, and
// `shift` is near enough to the mean that they do not cancel. For most rows they are 1 and 0.
struct RowStatistics {
  Value unit, shift, scale, offset;
  Value factor;      // r
  Value mean_g;      // For softmax, Σ dy · y, and it has nothing else.
  Value projection;  // mean(g · x̂)

  [[nodiscard]] Value packed() const {
    return concat({unit, shift, scale, offset, factor, mean_g, projection, unit});
  }
  static RowStatistics unpacked(const Value& v) { return {v[0], v[1], v[2], v[3], v[4], v[5], v[6]}; }
};

// The parameters that both kernels have, and the arithmetic on a block's rows.
class RowGradients {
 public:
  RowGradients(const Builder& b, const Specialization& given, int threads_per_row)
      : b_(b),
        spec_(given.as<NormBackwardSpec>()),
        names_(norm_backward_matrices(given)),
        element_(given.dtype("dy")),
        threads_{b.options().threads / threads_per_row, threads_per_row} {
    for (const std::string& name : names_) matrices_.push_back(matrix(name));
    if (spec_.kind == Norm::softmax) return;
    if (given.has("weight")) weight_ = b.param("weight", pointer_to(given.dtype("weight")));
    epsilon_ = b.param("epsilon", f32);
  }

  [[nodiscard]] TensorParam matrix(const std::string& name) const {
    return b_.tensor_param(name, {.element = element_, .alignment = spec_.vector * byte_size(element_)});
  }
  [[nodiscard]] const std::vector<TensorParam>& matrices() const { return matrices_; }

  [[nodiscard]] Value weight_at(const RowPlace& place) const {
    return weight_.empty() ? Value() : b_.load_if(place.is_inside, weight_ + place.column, spec_.vector);
  }

  [[nodiscard]] RowVectors vectors(const std::function<Value(std::size_t matrix)>& read, const Value& weight,
                                   const RowPlace& place) const {
    const auto named = [&](const char* name) {
      const auto found = std::ranges::find(names_, name);
      return found == names_.end() ? Value() : read(found - names_.begin());
    };
    return {read(0), read(1), named("residual"), named("dsum"), weight, place.is_inside};
  }

  // `exists` has an element for each of the block's rows.
  [[nodiscard]] RowStatistics statistics(const RowPass& pass, const Tile& exists) const {
    if (spec_.kind != Norm::softmax) return norm_statistics(pass, exists);
    const Value dot = own(sums_of_products(
        pass, 1, [](const RowVectors& in) { return Products{{cast(in.dy, f32), cast(in.x, f32)}}; })[0]);
    return {dot, dot, dot, dot, dot, dot, dot};
  }

  // x̂, which softmax does not have, and dx.
  [[nodiscard]] std::pair<Value, Value> gradient(const RowVectors& in, const RowStatistics& row) const {
    const Value dy = cast(in.dy, f32);
    const auto result = [&](const Value& a, const Value& b) {
      return cast(in.dsum.empty() ? a * b : fma(a, b, cast(in.dsum, f32)), element_);
    };
    if (spec_.kind == Norm::softmax) return {{}, result(cast(in.x, f32), dy - row.mean_g)};
    const Value d = deviation(in, row.unit, row.shift);
    const Value normalised = is_centred() ? fma(d, row.scale, -row.offset) : d * row.scale;
    const Value g = is_centred() ? weighted(in) - row.mean_g : weighted(in);
    return {normalised, result(fma(normalised, -row.projection, g), row.factor)};
  }

 private:
  // The two factors of each sum's terms. Without the second, the first is summed as it is.
  using Products = std::vector<std::pair<Value, Value>>;

  static constexpr float f32_infinity = std::numeric_limits<float>::infinity();

  [[nodiscard]] bool is_centred() const { return spec_.kind == Norm::layer; }

  [[nodiscard]] static Value weighted(const RowVectors& in) {
    return in.weight.empty() ? cast(in.dy, f32) : cast(in.dy, f32) * cast(in.weight, f32);
  }

  // As the forward has it, the sum with the residual is rounded to their type.
  [[nodiscard]] Value rounded_input(const RowVectors& in) const {
    const Value x = cast(in.x, f32);
    return in.residual.empty() ? x : cast(cast(x + cast(in.residual, f32), element_), f32);
  }

  // It is 0 past the row's end.
  [[nodiscard]] Value deviation(const RowVectors& in, const Value& unit, const Value& shift) const {
    const auto moved = [&](const Value& x) {
      return is_centred() ? fma(x, unit, select(in.is_inside, -shift, 0.0F)) : x * unit;
    };
    const Value x = rounded_input(in);
    if (in.residual.empty()) return moved(x);
    // Where the rounding overflows, the forward goes on with the true sum.
    return select(abs(x) < f32_infinity, moved(x), fma(cast(in.x, f32), unit, moved(cast(in.residual, f32))));
  }

  // Each thread's values lie one under another, so that one reduction does them all.
  [[nodiscard]] Layout layout_of(int values) const {
    return Layout()
        .repeat_slots(values, Axis::row)
        .repeat_threads(threads_.columns, Axis::column)
        .repeat_threads(threads_.rows, Axis::row);
  }
  [[nodiscard]] Tile of_threads(const Value& values) const {
    return Tile(RegisterTile{layout_of(values.type().length), {}, values});
  }
  // What a tile with an element for each row has for this thread's.
  [[nodiscard]] Value own(const Tile& of_rows) const {
    return broadcast(of_rows, threads_).registers(layout_of(1)).values;
  }

  [[nodiscard]] std::vector<Tile> sums_of_products(
      const RowPass& pass, int count, const std::function<Products(const RowVectors&)>& products) const {
    const int width = std::min(spec_.vector, 2);  // AMD multiplies pairs.
    std::vector<Var> partial;
    partial.reserve(count);
    for (int i = 0; i < count; ++i) partial.push_back(b_.var(b_.constant(vector_of(f32, width), 0)));
    pass([&](const RowVectors& in) {
      const Products terms = products(in);
      for (int first = 0; first < spec_.vector; first += width) {
        for (int i = 0; i < count; ++i) {
          const Value factor = slice(terms[i].first, first, width);
          partial[i] = terms[i].second.empty()
                           ? factor + partial[i]
                           : fma(factor, slice(terms[i].second, first, width), partial[i]);
        }
      }
    });
    std::vector<Value> totals;
    totals.reserve(count);
    for (const Var& pair : partial) totals.push_back(width == 1 ? pair : pair.value()[0] + pair.value()[1]);
    return split(sum(of_threads(concat(totals)), Axis::column), count, Axis::row);
  }

  // The power of two that brings the larger of the row's elements and √epsilon near to 1.
  [[nodiscard]] Tile unit_of(const RowPass& pass) const {
    Var largest = b_.var(fast_sqrt(abs(epsilon_) * 0x1p-64F) * 0x1p32F);
    pass([&](const RowVectors& in) {
      const Value magnitudes = abs(rounded_input(in));
      for (int i = 0; i < spec_.vector; ++i) largest = max(largest, magnitudes[i]);
    });
    const Tile exponent = bitcast(max(of_threads(largest), Axis::column), i32) >> 23;
    return bitcast((254 - min(max(exponent, 1), 253)) << 23, f32);
  }

  [[nodiscard]] RowStatistics norm_statistics(const RowPass& pass, const Tile& exists) const {
    // One brings the row into range, and two more find even a constant row's mean exactly.
    const int most_retries = is_centred() ? 3 : 1;
    const auto share =
        static_cast<float>(1.0 / static_cast<double>(std::max<std::int64_t>(spec_.columns, 1)));
    const Shape shape{threads_.rows, 1};
    TileVar unit = b_.var(full(b_, shape, 1.0F, f32)), shift = b_.var(zeros(b_, shape));
    Var retries = b_.var(b_.constant(i32, 0));
    Var result = b_.var(b_.constant(vector_of(f32, norm_statistics_floats), 0));
    TileVar drift = b_.var(zeros(b_, shape)), is_settled = b_.var(exists);

    const auto attempt = [&] {
      const Value own_unit = own(unit), own_shift = own(shift);
      const std::vector<Tile> sums = sums_of_products(pass, is_centred() ? 4 : 2, [&](const RowVectors& in) {
        const Value d = deviation(in, own_unit, own_shift), g = weighted(in);
        return Products{{d, d}, {g, d}, {d, {}}, {g, {}}};
      });
      Tile variance = sums[0] * share, covariance = sums[1] * share, mean_g = zeros(b_, shape);
      if (is_centred()) {
        drift = sums[2] * share;
        mean_g = sums[3] * share;
        variance = max(variance - drift * drift, 0.0F);
        covariance = covariance - drift * mean_g;
      }
      const Tile total = variance + unit * epsilon_ * unit;
      const Tile is_in_range = sums[0] + abs(sums[1]) + total < f32_infinity && total >= 0x1p-40F;
      is_settled = !exists || ((is_in_range || retries > 0) && drift * drift <= total);
      // Only in a constant row can so little be left, and its epsilon may have underflowed. A total
      // below 0 comes from a negative epsilon, and gives NaN.
      const Tile is_constant = total < 0x1p-100F;
      const Tile root = rsqrt(where(is_constant, epsilon_, total));
      const Tile scale = where(is_constant, root * 0.0F, root);
      const RowStatistics found{own_unit,
                                own_shift,
                                own(scale),
                                own(drift * scale),
                                own(where(is_constant, root, root * unit)),
                                own(mean_g),
                                own(covariance * scale)};
      result = found.packed();
      return retries < most_retries && !min(is_settled).scalar();
    };
    // A row that is settled keeps its numbers, so its result does not depend on the block's other rows.
    const auto adjust = [&] {
      const Tile fitting = where(is_settled, unit, unit_of(pass));
      const Tile correction = where(!is_settled && abs(drift) < f32_infinity, drift, 0.0F);
      shift = where(retries == 0, correction * fitting, shift + correction);
      unit = fitting;
      retries += 1;
    };
    // The first attempt stands outside the loop, where its unit and shift are constants.
    b_.when(attempt(), [&] {
      b_.while_loop(
          [&] {
            adjust();
            return attempt();
          },
          [] {});
    });
    return RowStatistics::unpacked(result);
  }

  Builder b_;
  NormBackwardSpec spec_;
  std::vector<std::string> names_;
  Scalar element_;
  Shape threads_;
  std::vector<TensorParam> matrices_;
  Value weight_, epsilon_;
};

}  // namespace

Kernel norm_statistics_kernel(const Target& target, const Specialization& given) {
  constexpr int threads = 512;
  const auto& spec = given.as<NormBackwardSpec>();
  const int vectors_in_flight = spec.vector >= 4 ? 2 : 4;
  const Builder b("row_statistics", target, {.threads = threads});
  const RowGradients rows(b, given, threads);
  const Value statistics = b.param("statistics", pointer_to(f32));
  const std::vector<TensorParam>& matrices = rows.matrices();
  const int columns = static_cast<int>(spec.columns), piece = threads * spec.vector;
  follow_previous_kernel(b);

  b.for_range(
      cast(b.block_id(), i64), matrices[0].extents[0], cast(b.grid_size(), i64), [&](const Value& row) {
        const RowPass pass = [&](const std::function<void(const RowVectors&)>& body) {
          b.for_range(b.constant(i32, 0), columns, vectors_in_flight * piece, [&](const Value& first) {
            std::vector<RowVectors> batch;
            for (int i = 0; i < vectors_in_flight; ++i) {
              const Value column = first + b.thread_id() * spec.vector + i * piece;
              const RowPlace place{column, column < columns};
              const auto read = [&](std::size_t matrix) {
                const Value start = matrices[matrix].data + row * matrices[matrix].strides[0];
                return b.load_if(place.is_inside, start + column, spec.vector);
              };
              batch.push_back(rows.vectors(read, rows.weight_at(place), place));
            }
            std::ranges::for_each(batch, body);
          });
        };
        const RowStatistics found = rows.statistics(pass, full(b, {1, 1}, true, i1));
        b.store_if(b.thread_id() == 0, statistics + row * norm_statistics_floats, found.packed());
      });
  return b.finish();
}

Kernel norm_backward_kernel(const Target& target, const Specialization& given,
                            const NormBackwardConfig& config) {
  const auto& spec = given.as<NormBackwardSpec>();
  const Builder b(given.op().name, target,
                  {.threads = config.threads(), .min_blocks_per_unit = 512 / config.threads()});
  const RowGradients rows(b, given, config.threads_per_row);
  const TensorParam dx = rows.matrix("dx");
  const bool covers_rows = config.covers_rows(spec);
  const Value statistics = covers_rows ? Value() : b.param("statistics", pointer_to(f32));
  const std::vector<std::string> sum_names = norm_backward_sums(given);
  std::vector<TensorParam> partials;
  partials.reserve(sum_names.size());
  for (const std::string& name : sum_names) {
    const int width = std::min(spec.vector, 4);
    partials.push_back(b.tensor_param("partial_" + name,
                                      {.element = f32, .alignment = 4 * width, .extent_multiple = width}));
  }
  follow_previous_kernel(b);

  const int columns = static_cast<int>(spec.columns), piece = config.threads_per_row * spec.vector;
  const Value first_piece = covers_rows ? b.constant(i32, 0) : b.block_id(0) * config.vectors;
  const Value own_column = first_piece * piece + (b.thread_id() & (config.threads_per_row - 1)) * spec.vector;
  // Holding more of the weight would spill. It then comes from the first cache at each use.
  const bool holds_weight = config.vectors * spec.vector <= 24;
  std::vector<RowPlace> places;
  std::vector<Value> weights;
  std::vector<Var> sums;  // For each place, one for each of the names.
  sums.reserve(config.vectors * sum_names.size());
  for (int i = 0; i < config.vectors; ++i) {
    const Value column = own_column + i * piece;
    const bool is_whole = covers_rows && (i + 1) * piece <= columns;
    places.push_back({column, is_whole ? b.constant(i1, true) : column < columns});
    if (holds_weight) weights.push_back(rows.weight_at(places.back()));
    for (std::size_t j = 0; j < sum_names.size(); ++j)
      sums.push_back(b.var(b.constant(vector_of(f32, spec.vector), 0)));
  }

  const Value row_count = rows.matrices()[0].extents[0];
  const auto take_row = [&](const Value& first, const Value& row, const RowRing::Reader& read) {
    const auto vectors_at = [&](std::size_t place) {
      return rows.vectors([&](std::size_t matrix) { return read(matrix, place); },
                          holds_weight ? weights[place] : rows.weight_at(places[place]), places[place]);
    };
    const RowPass pass = [&](const std::function<void(const RowVectors&)>& body) {
      for (std::size_t place = 0; place < places.size(); ++place) body(vectors_at(place));
    };
    const Tile exists = config.rows() == 1 ? full(b, {1, 1}, true, i1)
                                           : iota(b, {config.rows(), 1}, Axis::row) < row_count - first;
    const RowStatistics found =
        covers_rows
            ? rows.statistics(pass, exists)
            : RowStatistics::unpacked(b.load_if(row < row_count, statistics + row * norm_statistics_floats,
                                                norm_statistics_floats));
    const auto finish_vector = [&](std::size_t place) {
      const RowVectors in = vectors_at(place);
      const auto [normalised, gradient] = rows.gradient(in, found);
      b.store(dx.data + row * dx.strides[0] + places[place].column, gradient);
      for (std::size_t i = 0; i < sum_names.size(); ++i) {
        Var& total = sums[place * sum_names.size() + i];
        total =
            sum_names[i] == "dweight" ? fma(cast(in.dy, f32), normalised, total) : total + cast(in.dy, f32);
      }
    };
    // The vectors that need a branch go first. The compiler would move the others' sums past it, and spill.
    b.when(config.rows() == 1 ? b.constant(i1, true) : row < row_count, [&] {
      for (std::size_t place = places.size(); place-- > 0;)
        b.when(places[place].is_inside, [&] { finish_vector(place); });
    });
  };
  const Value offset = config.rows() == 1
                           ? b.constant(i64, 0)
                           : cast(b.thread_id() >> std::countr_zero<unsigned>(config.threads_per_row), i64);
  RowRing(b, rows.matrices(), places, spec.vector, config.stages)
      .for_each_row(cast(b.block_id(1), i64) * config.rows(), cast(b.grid_size(1), i64) * config.rows(),
                    offset, take_row);

  const Layout layout = Layout()
                            .repeat_slots(spec.vector, Axis::column)
                            .repeat_threads(config.threads_per_row, Axis::column)
                            .repeat_threads(config.rows(), Axis::row);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    const TensorParam& partial = partials[i % partials.size()];
    const std::size_t place = i / partials.size();
    if (config.rows() == 1) {  // A tile's store would take shared memory to change the layout.
      const Value start = partial.data + b.block_id(1) * partial.strides[0];
      b.store_if(places[place].is_inside, start + places[place].column, sums[i]);
    } else {
      const Tile of_block = sum(Tile(RegisterTile{layout, {}, sums[i]}), Axis::row);
      store(b, partial, {b.block_id(1), first_piece + static_cast<int>(place)}, of_block);
    }
  }
  return b.finish();
}

}  // namespace wavesmith::kernels
