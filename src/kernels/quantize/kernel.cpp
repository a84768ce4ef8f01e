// Quantisation is bound by memory, so a thread reads its values once and keeps them in registers until their
// scale is known. A scale that spans rows needs all blocks, so it takes three launches: one measures each
// row, one reduces those magnitudes to scales, and one reads the input again and encodes it.
#include <bit>
#include <numeric>

#include <fmt/core.h>

#include "kernels/quantize/definition.hpp"
#include "wavesmith/builder/streaming.hpp"
#include "wavesmith/tile/dependent_launch.hpp"
#include "wavesmith/wavesmith.hpp"

namespace wavesmith::kernels {
namespace {

// About what DRAM delivers within its latency.
constexpr std::int64_t prefetch_distance_bytes = 2560 << 10;

enum class QuantizePass : std::uint8_t { both, measure, encode };

// A run is the adjacent values that a thread takes at a time. A chunk is the part of a row in which each of
// the row's threads has `runs` of them.
struct RowGeometry {
  RowGeometry(const Target& target, const QuantizeSpec& spec, int share)
      : is_whole_row(spec.norm_weight || spec.quantizer.scaling == Scaling::row) {
    const int run = spec.quantizer.run(), usual_runs = std::max(share / run, 1);
    const int most_threads = is_whole_row ? 512 : 128;
    const int most_runs = is_whole_row ? std::max((spec.vector == 8 ? 64 : 32) / run, 1) : usual_runs;
    const std::int64_t row_runs = std::max<std::int64_t>(ceil_div(spec.width, run), 1);
    const bool fits = row_runs <= std::int64_t{most_threads} * most_runs;
    const std::int64_t span =
        ceil_div(row_runs, fits ? 1 : ceil_div(row_runs, std::int64_t{most_threads} * usual_runs));
    // Short rows still get the threads of a group, which also cover a cache line.
    const auto wanted = static_cast<int>(std::clamp<std::int64_t>(
        ceil_div(span, usual_runs), spec.quantizer.group().value_or(64) / run, most_threads));
    row_threads = wanted > target.wave_size
                      ? static_cast<int>(ceil_div(wanted, target.wave_size)) * target.wave_size
                      : static_cast<int>(std::bit_ceil<unsigned>(wanted));
    // A row that spans waves has its block to itself, so that its barriers hold up no other row.
    rows = row_threads > target.wave_size ? 1 : 128 / row_threads;
    runs = static_cast<int>(ceil_div(span, row_threads));
    chunks = ceil_div(row_runs, std::int64_t{row_threads} * runs);
  }

  [[nodiscard]] std::int64_t blocks_in_a_row() const { return is_whole_row ? 1 : chunks; }

  bool is_whole_row;  // One block takes all the chunks, and reads them for each use if there are several.
  int row_threads = 0;
  int rows = 0;  // In a block.
  int runs = 0;
  std::int64_t chunks = 0;
};

Value larger(const Value& a, const Value& b) { return max(a, b); }

// Over aligned groups of threads that are a power of two within a wave, or else the whole block.
Value reduce_threads(const Builder& b, Value x, int threads,
                     const std::function<Value(Value, Value)>& combine) {
  const int wave_size = b.target().wave_size, waves = threads / wave_size;
  for (int mask = 1; mask < std::min(threads, wave_size); mask *= 2) x = combine(x, shuffle_xor(x, mask));
  if (waves <= 1) return x;
  const Value of_waves = b.shared("of_waves", x.type().element, waves);
  b.store_if(b.lane_id() == 0, of_waves + b.wave_id(), x);
  b.barrier();
  const Value all = b.load(of_waves, waves);
  // If only one lane used the wave's maximum, it would not compile to a single `redux`.
  x = is_float(x.type().element) ? all[0] : combine(x, all[0]);
  for (int wave = 1; wave < waves; ++wave) x = combine(x, all[wave]);
  return x;
}

class RowQuantizer {
 public:
  RowQuantizer(const Builder& b, const QuantizeSpec& spec, const RowGeometry& geometry, QuantizePass pass)
      : b_(b), spec_(spec), geometry_(geometry), pass_(pass) {
    const auto across = static_cast<int>(geometry.blocks_in_a_row());
    row_ = cast(b.block_id() / across, i64) * geometry.rows + b.thread_id() / geometry.row_threads;
    chunk_ = b.block_id() % across;
    thread_ = b.thread_id() % geometry.row_threads;
    declare_parameters();
    follow_previous_kernel(b, NextKernel::before_wait);
    prefetch_later_rows();
    if (is_held()) held_ = read(chunk_);
    for (const Run& run : held_) write_sum(run);
    if (spec.norm_weight) find_norm();
  }

  void run() const {
    if (pass_ == QuantizePass::encode) return encode_with_known_scales();
    if (const std::optional<int> group = quantizer_.group()) {
      return for_each_run([&](const Run& run) {
        const Value values = normalized(run);
        const Value magnitude = reduce_threads(b_, Quantizer::magnitude(values), *group / run_, larger);
        const Value scale =
            publish(magnitude, run.column / *group, run.column % *group == 0 && run.column < spec_.width);
        if (pass_ == QuantizePass::both) write(run, quantizer_.encode(values, scale));
      });
    }
    Var highest = b_.var(b_.constant(u32, 0));
    for_each_run([&](const Run& run) { highest = max(highest, Quantizer::magnitude(normalized(run))); });
    const Value scale =
        publish(reduce_threads(b_, highest, geometry_.row_threads, larger), chunk_, thread_ == 0);
    if (pass_ == QuantizePass::both)
      for_each_run([&](const Run& run) { write(run, quantizer_.encode(normalized(run), scale)); });
  }

 private:
  // Past the end of a row its values are 0.
  struct Run {
    Value column;
    Value values;  // In f32, after the gate or the residual.
    Value sum = {};
    Value weights = {};
  };

  void declare_parameters() {
    const auto matrix = [&](const char* name, Scalar element, int bytes) {
      const TensorParam tensor =
          b_.tensor_param(name, {.element = element, .rank = 3, .alignment = std::min(bytes, 16)});
      if (std::ranges::count(std::array<std::string_view, 3>{"x", "up", "residual"}, name) > 0)
        inputs_.push_back(tensor);
      return tensor.data + (b_.block_id(1) * tensor.strides[0] + row_ * tensor.strides[1]);
    };
    const int input_bytes = spec_.vector * byte_size(spec_.input);
    x_ = matrix("x", spec_.input, input_bytes);
    row_exists_ = row_ < inputs_[0].extents[1];
    if (spec_.up == QuantizeSpec::Up::own_tensor) up_ = matrix("up", spec_.input, input_bytes);
    if (spec_.adds_residual) residual_ = matrix("residual", spec_.input, input_bytes);
    if (pass_ != QuantizePass::measure) {
      y_ = matrix("y", quantizer_.element, spec_.store_bytes);
      if (spec_.stores_sum) sum_ = matrix("sum", spec_.input, input_bytes);
      scales_ = b_.tensor_param("scales", {quantizer_.is_mx() ? u8 : f32, 3, std::nullopt});
    } else {
      scales_ = b_.tensor_param("magnitudes", {u32, 3});
    }
    if (spec_.has_fixed_scale) fixed_scale_ = b_.param("fixed_scale", pointer_to(f32));
    if (!spec_.norm_weight) return;
    const int weight_bytes = std::min(spec_.vector * byte_size(*spec_.norm_weight), 16);
    norm_weight_ =
        b_.tensor_param("norm_weight", {.element = *spec_.norm_weight, .rank = 1, .alignment = weight_bytes})
            .data;
    epsilon_ = b_.param("epsilon", f32);
  }

  [[nodiscard]] bool is_held() const { return !geometry_.is_whole_row || geometry_.chunks == 1; }
  [[nodiscard]] Value exists(const Value& column) const { return row_exists_ && column < spec_.width; }

  // A block that holds a long row loads nothing while it reduces and stores, and leaves room for few others.
  // This keeps DRAM busy meanwhile, as in the norms.
  void prefetch_later_rows() const {
    const std::int64_t bytes = spec_.width * byte_size(spec_.input) * (spec_.gate && up_.empty() ? 2 : 1);
    const bool is_aligned = spec_.vector * byte_size(spec_.input) >= 16;
    if (!b_.target().has(Feature::tma) || !geometry_.is_whole_row || !is_held() || geometry_.rows > 1 ||
        !is_aligned)
      return;
    if (!spec_.gate && !spec_.norm_weight) return;  // Enough such blocks are resident to do without.
    const Value later = row_ + ceil_div(prefetch_distance_bytes, bytes * std::ssize(inputs_));
    b_.when(thread_ == 0 && later < inputs_[0].extents[1], [&] {
      for (const TensorParam& input : inputs_)
        prefetch_to_l2(input.data + (b_.block_id(1) * input.strides[0] + later * input.strides[1]), bytes);
    });
  }

  // Each column of the result has `each` elements in this row.
  [[nodiscard]] Value load_run(const Value& row, const Value& column, int each = 1) const {
    std::vector<Value> parts;
    for (int i = 0; i < run_; i += spec_.vector) {
      for (int part = 0; part < each; ++part)
        parts.push_back(
            b_.load_if(exists(column + i), row + ((column + i) * each + part * spec_.vector), spec_.vector));
    }
    return concat(parts);
  }

  [[nodiscard]] Value gated(const Value& column) const {
    if (spec_.up != QuantizeSpec::Up::odd_columns)
      return (*spec_.gate)(load_run(x_, column), load_run(up_.empty() ? x_ + spec_.width : up_, column));
    const Value both = load_run(x_, column, 2);
    std::array<std::vector<Value>, 2> halves;
    for (int i = 0; i < 2 * run_; ++i) halves.at(i % 2).push_back(both[i]);
    return (*spec_.gate)(concat(halves[0]), concat(halves[1]));
  }

  [[nodiscard]] std::vector<Run> read(const Value& chunk) const {
    std::vector<Run> runs;
    for (int i = 0; i < geometry_.runs; ++i) {
      const Value column = ((chunk * geometry_.runs + i) * geometry_.row_threads + thread_) * run_;
      Value x = spec_.gate ? gated(column) : load_run(x_, column);
      if (spec_.adds_residual) x = x + load_run(residual_, column);
      Run run{column, cast(x, f32), x};
      // With few rows, a load after the reduction would add its whole latency.
      if (spec_.norm_weight) run.weights = load_run(norm_weight_, column);
      runs.push_back(std::move(run));
    }
    return runs;
  }

  void for_each_run(const std::function<void(const Run&)>& body) const {
    if (is_held()) return void(std::ranges::for_each(held_, body));
    b_.for_range(0, geometry_.chunks,
                 [&](const Value& chunk) { std::ranges::for_each(read(cast(chunk, i32)), body); });
  }

  // If the squares overflow or underflow, they are summed again after an exact multiplication by `gain_`.
  void find_norm() {
    const auto mean_square = [&](const Value& gain) {
      Var sum = b_.var(0.0F);
      for_each_run([&](const Run& run) {
        const Value x = run.values * gain;
        Value of_run = x[0] * x[0];
        for (int i = 1; i < run_; ++i) of_run = fma(x[i], x[i], of_run);
        sum += of_run;
      });
      const Value total = reduce_threads(b_, sum, geometry_.row_threads, std::plus<>());
      return fma(total, 1.0 / static_cast<double>(std::max<std::int64_t>(spec_.width, 1)),
                 epsilon_ * gain * gain);
    };
    Var mean = b_.var(mean_square(b_.constant(f32, 1)));
    gain_ = select(isinf(mean), 0x1p-96F, select(mean < 0x1p-100F, 0x1p96F, b_.constant(f32, 1)));
    b_.when(ballot(gain_ != 1.0F) != 0, [&] { mean = mean_square(gain_); });
    inverse_rms_ = rsqrt(mean);
  }

  [[nodiscard]] Value normalized(const Run& run) const {
    if (!spec_.norm_weight) return run.values;
    return run.values * gain_ * inverse_rms_ * cast(run.weights, f32);
  }

  [[nodiscard]] Value scale_at(const Operand& row, const Operand& column) const {
    return scales_.data +
           (b_.block_id(1) * scales_.strides[0] + row * scales_.strides[1] + column * scales_.strides[2]);
  }

  // Stores and gives the scale, or in the pass that only measures, the magnitude.
  Value publish(const Value& magnitude, const Value& column, const Value& is_writer) const {
    Value result = pass_ == QuantizePass::both ? quantizer_.scale(magnitude) : magnitude;
    b_.store_if(row_exists_ && is_writer, scale_at(row_, column), result);
    return result;
  }

  void encode_with_known_scales() const {
    if (spec_.has_fixed_scale) {
      const Value scale = b_.load(fixed_scale_);
      b_.store_if(b_.block_id() == 0 && b_.thread_id() == 0, scale_at(0, 0), scale);
      return for_each_run(
          [&](const Run& run) { write(run, quantizer_.encode_saturating(normalized(run), scale)); });
    }
    const std::optional<int> side = quantizer_.group();
    const Value of_tensor = side ? Value() : b_.load(scale_at(0, 0));
    for_each_run([&](const Run& run) {
      const Value scale =
          side ? b_.load_if(exists(run.column), scale_at(row_ / *side, run.column / *side)) : of_tensor;
      write(run, quantizer_.encode(normalized(run), scale));
    });
  }

  void write(const Run& run, const Value& codes) const {
    const int bytes = codes.type().length;
    for (int i = 0; i < bytes; i += spec_.store_bytes) {
      b_.store_if(exists(run.column + (quantizer_.is_mx() ? 0 : i)), y_ + (run.column / run_ * bytes + i),
                  slice(codes, i, spec_.store_bytes));
    }
    if (!is_held()) write_sum(run);
  }

  // A thread writes the sum of what it alone reads, after its last read, so the sum may replace an input.
  void write_sum(const Run& run) const {
    for (int i = 0; !sum_.empty() && i < run_; i += spec_.vector)
      b_.store_if(exists(run.column + i), sum_ + (run.column + i), slice(run.sum, i, spec_.vector));
  }

  const Builder& b_;
  const QuantizeSpec& spec_;
  const RowGeometry& geometry_;
  QuantizePass pass_;
  const Quantizer& quantizer_ = spec_.quantizer;
  int run_ = quantizer_.run();
  Value row_, chunk_, thread_, row_exists_;
  Value x_, up_, residual_, sum_, y_, norm_weight_;  // The starts of this thread's rows.
  Value fixed_scale_, epsilon_, gain_, inverse_rms_;
  TensorParam scales_;
  std::vector<TensorParam> inputs_;
  std::vector<Run> held_;
};

// A block reduces a column of magnitudes, or 128 rows of one, to a scale.
Kernel scales_kernel(const Target& target, const Quantizer& quantizer) {
  const std::optional<int> side = quantizer.group();
  const int threads = side.value_or(512), loads = side ? 1 : 8;
  const Builder b("quantize_scales", target, {.threads = threads});
  const TensorParam magnitudes = b.tensor_param("magnitudes", {u32, 3});
  const TensorParam scales = b.tensor_param("scales", {f32, 3, std::nullopt});
  follow_previous_kernel(b, NextKernel::before_wait);
  const Value batch = b.block_id(1), row = b.block_id() / scales.extents[2],
              column = b.block_id() % scales.extents[2];
  const Value first = row * threads,
              end = side ? min(first + *side, magnitudes.extents[1]) : magnitudes.extents[1];
  const Value start = magnitudes.data + (batch * magnitudes.strides[0] + column);
  Var highest = b.var(b.constant(u32, 0));
  b.for_range(first + b.thread_id(), end, threads * loads, [&](const Value& index) {
    for (int i = 0; i < threads * loads; i += threads)
      highest = max(highest, b.load_if(index + i < end, start + (index + i) * magnitudes.strides[1]));
  });
  b.store_if(b.thread_id() == 0,
             scales.data + (batch * scales.strides[0] + row * scales.strides[1] + column * scales.strides[2]),
             quantizer.scale(reduce_threads(b, highest, threads, larger)));
  return b.finish();
}

}  // namespace

BundleVariant quantize_variant(const Target& target, const QuantizeSpec& spec, int share,
                               const Formula& batch, const Formula& rows) {
  if (const Scalar element = spec.quantizer.element;
      is_fp8(element) && element != target.native_e4m3 && element != target.native_e5m2) {
    throw Error(
        fmt::format("{} does not compute with {}.\n  Ask for its own fp8, {} or {}, with \"out_dtype\".",
                    target.name, name_of(element), name_of(target.native_e4m3), name_of(target.native_e5m2)));
  }
  const RowGeometry geometry(target, spec, share);
  KernelOptions options{.threads = geometry.rows * geometry.row_threads};
  // Left alone, the compiler gives a gate so many registers that one block has the compute unit to itself.
  if (spec.gate && options.threads > 256 && geometry.runs <= 4 && geometry.chunks == 1 && spec.vector == 8 &&
      spec.input != f32)
    options.min_blocks_per_unit = 2;
  const auto launch_of = [&](QuantizePass pass) {
    const Builder b(pass == QuantizePass::measure ? "quantize_magnitudes" : "quantize", target, options);
    RowQuantizer(b, spec, geometry, pass).run();
    // A tensor without rows still has its scale.
    BundleLaunch launch{
        b.finish(),
        {fmt::format("max(ceil_div({}, {}), 1) * {}", rows, geometry.rows, geometry.blocks_in_a_row()),
         batch}};
    if (spec.norm_weight)
      launch.arguments["norm_weight"] = BundleView{"norm_weight", "0", {std::to_string(spec.width)}, {"1"}};
    return launch;
  };
  const bool by_blocks = spec.quantizer.scaling == Scaling::block;
  if (spec.has_fixed_scale) return {"usual", {launch_of(QuantizePass::encode)}};
  if (spec.quantizer.scaling != Scaling::tensor && !by_blocks)
    return {"usual", {launch_of(QuantizePass::both)}};

  const Formula across = std::to_string(by_blocks ? ceil_div(spec.width, 128) : geometry.blocks_in_a_row());
  const Formula in_a_batch = fmt::format("({}) * {}", rows, across);
  const BundleView matrix{.extents = {batch, rows, across}, .strides = {in_a_batch, across, "1"}};
  const BundleView column{.extents = {batch, in_a_batch, "1"}, .strides = {in_a_batch, "1", "1"}};
  BundleLaunch measure = launch_of(QuantizePass::measure);
  measure.arguments["magnitudes"] = matrix;
  const BundleLaunch reduce{scales_kernel(target, spec.quantizer),
                            {by_blocks ? fmt::format("ceil_div({}, 128) * {}", rows, across) : "1", batch},
                            {{"magnitudes", by_blocks ? matrix : column}}};
  return {.name = "usual",
          .launches = {measure, reduce, launch_of(QuantizePass::encode)},
          .workspace_bytes = fmt::format("4 * max(({}) * {}, 1)", batch, in_a_batch)};
}

}  // namespace wavesmith::kernels
