// quantized_linear's kernels: one for each main loop, and one that aligns and orders x.
#include <cmath>
#include <numeric>

#include "kernels/quantized_linear/choices.hpp"
#include "kernels/quantized_linear/definition.hpp"
#include "wavesmith/builder/math.hpp"
#include "wavesmith/builder/streaming.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

// Neighbouring elements of one row of y.
struct OutputRun {
  Value token;
  Value column;
  int length = 1;
  Value inside;  // Whether the token exists.
};

// The bias, the epilogue and the stores. Loads are apart from their use, so that many can be in flight.
class LinearOutput {
 public:
  LinearOutput(const Builder& b, const Specialization& spec)
      : b_(b), epilogue_(epilogue_of(spec)), vector_(spec.as<QuantizedLinearSpec>().y_vector) {
    const auto format_for = [&](const std::string& name, bool has_vectors) {
      const Scalar element = spec.dtype(name);
      return has_vectors ? TensorFormat{.element = element, .alignment = vector_ * byte_size(element)}
                         : TensorFormat{.element = element, .contiguous_axis = std::nullopt};
    };
    columns_ = static_cast<int>(spec.integer("out_features") / (epilogue_.gated ? 2 : 1));
    y_ = b.tensor_param("y", format_for("y", true));
    if (spec.has("bias")) bias_ = b.param("bias", pointer_to(spec.dtype("bias")));
    for (int i = 0; i < epilogue_.inputs; ++i) {
      const std::string name = epilogue_input_name(i);
      inputs_.push_back(
          b.tensor_param(name, format_for(name, spec.as<QuantizedLinearSpec>().has_vector_inputs)));
    }
  }

  [[nodiscard]] bool is_gated() const { return epilogue_.gated; }
  [[nodiscard]] Value tokens() const { return cast(y_.extents[0], i32); }

  // For these columns of y, or for their up projections. It is empty if there is no bias.
  [[nodiscard]] Value load_bias(const Value& column, int length, bool is_up) const {
    if (bias_.empty() || (is_up && !is_gated())) return {};
    std::vector<Value> parts(length);
    for (int i = 0; i < length; ++i)
      parts[i] = b_.load_if(column + i < columns_, bias_ + column + (is_up ? columns_ + i : i));
    return concat(parts);
  }

  [[nodiscard]] std::vector<Value> load_inputs(const OutputRun& run) const {
    std::vector<Value> loaded;
    for (const TensorParam& input : inputs_) {
      const int width = input.format.contiguous_axis ? std::gcd(vector_, run.length) : 1;
      std::vector<Value> parts;
      for (int first = 0; first < run.length; first += width)
        parts.push_back(b_.load_if(exists(run, first), address(input, run, first), width));
      loaded.push_back(concat(parts));
    }
    return loaded;
  }

  void store(const OutputRun& run, const RowPair& sums, const RowPair& bias,
             const std::vector<Value>& inputs) const {
    const auto biased = [](const Value& sum, const Value& term) {
      return term.empty() ? sum : sum + cast(term, f32);
    };
    Value result = biased(sums.low, bias.low);
    if (epilogue_.function) {
      std::vector<Value> columns(run.length);
      for (int i = 0; i < run.length; ++i) columns[i] = run.column + i;
      EpilogueValues values{.b = b_,
                            .x = result,
                            .row = b_.constant(vector_of(i32, run.length), run.token),
                            .column = concat(columns)};
      if (is_gated()) values.up = biased(sums.high, bias.high);
      for (const Value& input : inputs) values.inputs.push_back(cast(input, f32));
      result = epilogue_.function(values);
      if (result.empty() || !result.type().is_number() || result.type().length != run.length)
        throw Error("an epilogue must return a vector of numbers as long as its `x`.");
    }
    result = cast(result, y_.format.element);
    const int width = std::gcd(vector_, run.length);
    for (int first = 0; first < run.length; first += width)
      b_.store_if(exists(run, first), address(y_, run, first), slice(result, first, width));
  }

 private:
  [[nodiscard]] Value exists(const OutputRun& run, int first) const {
    return run.inside && run.column + first < columns_;
  }
  [[nodiscard]] static Value address(const TensorParam& tensor, const OutputRun& run, int first) {
    return tensor.data + (run.column + first) * tensor.strides[1] + run.token * tensor.strides[0];
  }

  Builder b_;
  Epilogue epilogue_;
  int vector_;
  int columns_ = 0;
  TensorParam y_;
  Value bias_;
  std::vector<TensorParam> inputs_;
};

TensorParam x_parameter(const Builder& b, const Specialization& spec) {
  return b.tensor_param(
      "x", {.element = spec.dtype("x"), .alignment = spec.as<QuantizedLinearSpec>().x_alignment});
}

// For adjacent pairs, the rows in their order.
Value interleaved(const RowPair& pairs) {
  std::vector<Value> rows;
  for (int i = 0; i < pairs.low.type().length; ++i) rows.insert(rows.end(), {pairs.low[i], pairs.high[i]});
  return concat(rows);
}

}  // namespace

BundleLaunch order_x(const Target& target, const Specialization& spec, const BundleView& to) {
  constexpr int threads = 256;
  const StreamProblem problem = quantized_problem(spec);
  const int k = static_cast<int>(problem.k), blocks_per_row = divided_up(k, 8 * threads);
  const Builder b("quantized_linear_order", target, {.threads = threads});
  const TensorParam x = x_parameter(b, spec), packed = b.tensor_param("packed", packed_tensor_format);
  const TensorParam ordered = b.tensor_param("ordered", {.element = problem.activation, .alignment = 16});
  const Value token = b.block_id() / blocks_per_row,
              column = (b.block_id() % blocks_per_row * threads + b.thread_id()) * 8;
  follow_previous_kernel(b);
  b.store_if(column < k, ordered.data + token * ordered.strides[0] + column,
             load_x(b, problem, packed.data, x.data + token * x.strides[0], x.format.alignment,
                    {token, column, column < k}));
  return {b.finish(), {fmt::format("m * {}", blocks_per_row)}, {{"ordered", to}}};
}

BundleVariant quantized_linear_by_stream(const Target& target, const Specialization& spec,
                                         const StreamConfig& config) {
  const StreamProblem problem = quantized_problem(spec);
  const Builder b("quantized_linear", target, config.kernel_options(target));
  const TensorParam x = x_parameter(b, spec), packed = b.tensor_param("packed", packed_tensor_format);
  const LinearOutput output(b, spec);
  const WeightStream stream(b, problem, config);
  // Blocks that read the same weights are neighbours, so that they meet in L2.
  const Value token_blocks = cast(ceil_div(output.tokens(), config.tokens), u32),
              cluster = cast(b.block_id(), u32) / config.splits;
  const Value first_token = cast(cluster % token_blocks, i32) * config.tokens;
  const bool is_constant = spec.flag("constant_weights");
  const bool can_overlap = target.has(Feature::programmatic_dependent_launch);
  if (is_constant) declare_constant(packed.data);

  const auto runs_of = [&](const PairPlace& place) {
    std::vector<OutputRun> runs = {{first_token + place.token, place.rows.low, 1, place.inside}};
    if (!output.is_gated()) runs.push_back({first_token + place.token, place.rows.high, 1, place.inside});
    return runs;
  };
  StreamBlock block{.weights = packed.data,
                    .first_pair = cast(cluster / token_blocks, i32) * config.pairs_per_block(),
                    .token_count = min(output.tokens() - first_token, config.tokens),
                    .wait =
                        [&] {
                          if (!can_overlap) return;
                          hopper::wait_for_previous_kernel(b);
                          if (is_constant) hopper::let_next_kernel_start(b);
                        },
                    .loads_early = is_constant,
                    .load =
                        [&](const XPlace& place) {
                          return std::vector{load_x(b, problem, packed.data,
                                                    x.data + (first_token + place.token) * x.strides[0],
                                                    x.format.alignment, place)};
                        },
                    .x_address =
                        [&](const XPlace& place) {
                          return x.data + (first_token + place.token) * x.strides[0] + place.column;
                        },
                    // For each run: its two biases, and then its inputs.
                    .preload =
                        [&](const PairPlace& place) {
                          std::vector<Value> loaded;
                          for (const OutputRun& run : runs_of(place)) {
                            for (const bool is_up : {false, true})
                              loaded.push_back(output.load_bias(run.column, 1, is_up));
                            std::ranges::copy(output.load_inputs(run), std::back_inserter(loaded));
                          }
                          return loaded;
                        },
                    .finish =
                        [&](const PairPlace& place, const RowPair& sums, const std::vector<Value>& loaded) {
                          // Blocks that start early land unevenly on the compute units, which only early
                          // loads make up for.
                          if (can_overlap && !is_constant) hopper::let_next_kernel_start(b);
                          const std::vector<OutputRun> runs = runs_of(place);
                          const std::ptrdiff_t each = std::ssize(loaded) / std::ssize(runs);
                          for (int i = 0; i < std::ssize(runs); ++i) {
                            const auto own = loaded.begin() + i * each;
                            output.store(runs[i], {i == 0 ? sums.low : sums.high, sums.high},
                                         {own[0], own[1]}, {own + 2, own + each});
                          }
                        }};
  if (output.is_gated())
    block.rows = [&](const Value& pair) { return RowPair{pair, pair + static_cast<int>(problem.pairs)}; };
  stream.multiply(block);
  return {.name = "weight stream",
          .launches = {
              {b.finish(), {fmt::format("{} * ceil_div(m, {})", config.blocks(problem), config.tokens)}}}};
}

BundleVariant quantized_linear_by_unpacking(const Target& target, const Specialization& spec,
                                            const UnpackingConfig& config) {
  const StreamProblem problem = quantized_problem(spec);
  const PackedLayout layout(target, problem.packed.value(), problem.n, problem.k);
  const Builder b("quantized_linear", target, config.kernel_options());
  const TensorParam x = b.tensor_param("x", {.element = problem.activation, .alignment = 16});
  const TensorParam packed = b.tensor_param("packed", packed_tensor_format);
  const LinearOutput output(b, spec);
  UnpackingPipeline pipeline(b, layout, config, output.is_gated() ? Pairing::halves : Pairing::adjacent, x);

  // Tiles go down a band of a few thousand tokens, whose x stays in L2, and then on to the next rows of
  // weights.
  const int across = static_cast<int>(divided_up(problem.pairs, config.pairs_per_block()));
  const int band = static_cast<int>(std::clamp<std::int64_t>((8 << 20) / (config.tile_m * problem.k), 4, 16));
  const Value down = ceil_div(output.tokens(), config.tile_m);
  const auto for_each_tile = [&](const std::function<void(const UnpackingTile&)>& body) {
    const auto with = [&](const Value& index) {
      const Value top = index / (band * across) * band, height = min(down - top, band),
                  rest = index % (band * across);
      body({b.constant(i32, 0), rest / height * config.pairs_per_block(),
            (top + rest % height) * config.tile_m});
    };
    if (config.splits > 1) return with(b.block_id() / config.splits);
    b.for_range(b.block_id(), down * across, b.grid_size(), with);
  };

  const int per_pair = output.is_gated() ? 1 : 2;
  const auto consume = [&](const UnpackingTile& tile, const Value& is_tagged) {
    const Value column = (tile.first_pair + pipeline.own_pair()) * per_pair;
    const RowPair bias{output.load_bias(column, config.tiles * per_pair, false),
                       output.load_bias(column, config.tiles, true)};
    const Value poison = select(is_tagged, b.constant(f32, 1), NAN);
    pipeline.multiply([&](const std::vector<PairSums>& some) {
      std::vector<OutputRun> runs;
      std::vector<std::vector<Value>> inputs;
      for (const PairSums& one : some) {
        const Value token = tile.first_token + one.token;
        runs.push_back({token, column + one.tile * per_pair, one.sums.low.type().length * per_pair,
                        token < output.tokens()});
        inputs.push_back(output.load_inputs(runs.back()));
      }
      for (std::size_t i = 0; i < some.size(); ++i) {
        const auto part = [&](const Value& all) {
          return all.empty() ? all : slice(all, some[i].tile * per_pair, runs[i].length);
        };
        const RowPair& sums = some[i].sums;
        output.store(runs[i], {(output.is_gated() ? sums.low : interleaved(sums)) * poison, sums.high},
                     {part(bias.low), part(bias.high)}, inputs[i]);
      }
    });
  };
  pipeline.specialize(
      [&] {
        follow_previous_kernel(b);
        for_each_tile([&](const UnpackingTile& tile) { pipeline.load(tile); });
      },
      [&] {
        hopper::wait_for_previous_kernel(b);
        const Value is_tagged = has_tag(b, layout, packed.data);
        for_each_tile([&](const UnpackingTile& tile) { consume(tile, is_tagged); });
      });

  const Formula tiles = fmt::format("{} * ceil_div(m, {})", across, config.tile_m);
  BundleVariant variant{.name = "unpacking pipeline",
                        .launches = {{b.finish(),
                                      {config.splits > 1 ? fmt::format("{} * {}", tiles, config.splits)
                                                         : fmt::format("min({}, compute_units)", tiles)},
                                      unpacking_views(layout, "packed"),
                                      true}}};
  if (layout.format.has_order || spec.as<QuantizedLinearSpec>().x_alignment < 16) {
    const BundleView ordered{.extents = {"m", "round_up(k, 8)"}, .strides = {"round_up(k, 64)", "1"}};
    variant.launches[0].arguments["x"] = ordered;
    variant.launches.insert(variant.launches.begin(), order_x(target, spec, ordered));
    variant.workspace_bytes = "2 * m * round_up(k, 64)";
  }
  return variant;
}

}  // namespace wavesmith::kernels
