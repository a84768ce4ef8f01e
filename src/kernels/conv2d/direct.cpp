// A direct convolution for depthwise filters and narrow groups, which give the matrix units too little to sum
// over. A thread computes a vector of channels for a small patch of outputs, whose windows share their loads.
// A block keeps its channels' filters in shared memory.
#include <map>

#include <fmt/core.h>

#include "kernels/conv2d/image.hpp"
#include "kernels/conv2d/kernels.hpp"
#include "kernels/division.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int direct_threads = 256;
constexpr int most_filter_bytes = 32 << 10;  // Of a block, in f32.

// The outputs of one thread.
struct DirectOptions {
  int rows = 1;
  int columns = 4;

  void fields(auto visit) {
    visit("rows", rows);
    visit("columns", columns);
  }
};

int weights_in_a_filter(const ConvProblem& problem) { return problem.taps() * problem.group_channels; }
bool can_share_rows(const ConvProblem& problem) {
  return problem.down.stride == 1 && problem.down.dilation == 1;
}

// How a block's threads divide the channels and the patches.
struct DirectBlock {
  explicit DirectBlock(const ConvProblem& problem) {
    if (problem.group_filters == 1) vector = std::min(problem.x.vector, problem.y.vector);
    if (problem.group_channels > 1) vector = problem.group_channels;
    const int vectors = problem.filters() / vector;
    const int wanted = problem.x.layout == ImageLayout::strided ? 1 : std::min(128 / vector, 64);
    const int most = std::min(wanted, most_filter_bytes / (4 * vector * weights_in_a_filter(problem)));
    across = divided_up(vectors, most);
    lanes = divided_up(vectors, across);
  }

  [[nodiscard]] int channels() const { return lanes * vector; }
  [[nodiscard]] int patches() const { return direct_threads / lanes; }

  int vector = 1;
  int lanes = 0;   // The threads that share a patch.
  int across = 0;  // The blocks that cover the channels.
};

class DirectKernel {
 public:
  DirectKernel(const Target& target, const std::string& name, const ConvProblem& problem, DirectOptions patch)
      : problem_(problem), patch_(patch), b_(name, target, {.threads = direct_threads}) {}

  Kernel build() {
    const Value block = cast(b_.block_id(), u32), thread = cast(b_.thread_id(), u32);
    const Value first_channel = block % block_.across * block_.channels();
    follow_previous_kernel(b_);
    stage_filters(first_channel);
    b_.barrier();

    const Value lane = thread % block_.lanes, channel = first_channel + lane * block_.vector;
    b_.when(thread < block_.patches() * block_.lanes && channel < problem_.filters(), [&] {
      const Value bias = bias_of(channel);
      b_.for_range(block / block_.across * block_.patches() + thread / block_.lanes, patches_.count(),
                   cast(b_.grid_size(), u32) / block_.across * block_.patches(), [&](const Value& index) {
                     const Pixel patch = patches_.at(index);
                     const Pixel first{patch.image, patch.row * patch_.rows, patch.column * patch_.columns};
                     store(first, channel, convolve(first, channel, lane), bias);
                   });
    });
    return b_.finish();
  }

 private:
  // Shared memory holds [weight of a filter][part of a vector][lane], so that the lanes read adjacent 16
  // bytes.
  [[nodiscard]] Value staged(const Value& weight, const Value& element, const Value& lane) const {
    const Value within = (element / part_ * block_.lanes + lane) * part_ + element % part_;
    return filters_ + cast(weight * block_.channels() + within, i32);
  }

  void stage_filters(const Value& first_channel) const {
    const int weights = weights_in_a_filter(problem_), count = block_.channels() * weights;
    const auto stage = [&](const Value& index) {
      const Value own = index / weights, weight = index % weights, tap = weight / problem_.group_channels;
      // What lies past the last filter is never used, and a repeated load needs no branch.
      const std::array<Value, 4> place = {min(first_channel + own, problem_.filters() - 1),
                                          weight % problem_.group_channels, tap / problem_.across.taps,
                                          tap % problem_.across.taps};
      Value from = w_.data;
      for (int axis = 0; axis < 4; ++axis) from = from + cast(place.at(axis), i64) * w_.strides[axis];
      return std::pair(staged(weight, own % block_.vector, own / block_.vector), b_.load(from));
    };
    // A load takes far longer than a store, so many are in flight at once.
    const int at_once = std::min(divided_up(count, direct_threads), 16);
    b_.for_range(cast(b_.thread_id(), u32), count, at_once * direct_threads, [&](const Value& first) {
      std::vector<std::pair<Value, Value>> loaded;
      for (int i = 0; i < at_once; ++i) loaded.push_back(stage(first + i * direct_threads));
      for (int i = 0; i < at_once; ++i)
        b_.store_if(first + i * direct_threads < count, loaded[i].first, cast(loaded[i].second, f32));
    });
  }

  [[nodiscard]] Value weights_of(const Value& weight, const Value& lane) const {
    std::vector<Value> parts;
    for (int element = 0; element < block_.vector; element += part_)
      parts.push_back(b_.load(staged(weight, b_.constant(u32, element), lane), part_));
    return concat(parts);
  }

  [[nodiscard]] Value bias_of(const Value& channel) const {
    std::vector<Value> elements;
    for (int i = 0; i < block_.vector; ++i)
      elements.push_back(problem_.bias ? cast(b_.load(bias_ + cast(channel, i64) + i), f32)
                                       : b_.constant(f32, 0));
    return concat(elements);
  }

  // Between the patch's first input and that of a tap of one of its columns.
  [[nodiscard]] int distance_of(int column, int tap) const {
    return column * problem_.across.stride + tap * problem_.across.dilation;
  }

  // What one row of the filter meets, by `distance_of`. `row` counts from the corner.
  [[nodiscard]] std::map<int, Value> load_row(const Pixel& corner, const Value& start,
                                              const Value& row) const {
    const Value has_row = x_.has(2, corner.row + row), first = start + x_.offset(2, row);
    std::map<int, Value> inputs;
    for (int tap = 0; tap < problem_.across.taps; ++tap) {
      for (int column = 0; column < patch_.columns; ++column) inputs.try_emplace(distance_of(column, tap));
    }
    for (auto& [distance, input] : inputs) {
      input = x_.load(first + x_.offset(3, b_.constant(u32, distance)),
                      has_row && x_.has(3, corner.column + distance), block_.vector);
    }
    return inputs;
  }

  void add_row(std::span<Var> sums, const std::map<int, Value>& inputs, const Value& tap_row,
               const Value& lane) const {
    const int channels = problem_.group_channels;
    for (int tap = 0; tap < problem_.across.taps; ++tap) {
      for (int channel = 0; channel < channels; ++channel) {
        const Value weights = weights_of((tap_row * problem_.across.taps + tap) * channels + channel, lane);
        for (int column = 0; column < patch_.columns; ++column) {
          const Value input = cast(inputs.at(distance_of(column, tap)), f32);
          sums[column] = fma(weights, channels > 1 ? input[channel] : input, sums[column]);
        }
      }
    }
  }

  // The sums for the patch's outputs, row by row.
  [[nodiscard]] std::vector<Var> convolve(const Pixel& first, const Value& channel, const Value& lane) const {
    const ConvWindow& down = problem_.down;
    const Pixel corner{first.image, first_tap(down, first.row), first_tap(problem_.across, first.column)};
    const Value start =
        x_.offset(corner) + x_.offset(1, channel / problem_.group_filters * problem_.group_channels);
    std::vector<Var> sums;
    for (int i = 0; i < patch_.rows * patch_.columns; ++i)
      sums.push_back(b_.var(b_.constant(vector_of(f32, block_.vector), 0)));
    b_.for_range(b_.constant(u32, 0), down.taps + patch_.rows - 1, [&](const Value& input_row) {
      const std::map<int, Value> inputs = load_row(corner, start, input_row * down.dilation);
      for (int row = 0; row < patch_.rows; ++row) {
        const std::span<Var> own = std::span(sums).subspan(std::size_t{1} * row * patch_.columns);
        b_.when(input_row - row < down.taps, [&] { add_row(own, inputs, input_row - row, lane); });
      }
    });
    return sums;
  }

  void store(const Pixel& first, const Value& channel, const std::vector<Var>& sums,
             const Value& bias) const {
    const Epilogue activation = epilogue_of(problem_.activation);
    for (int i = 0; i < std::ssize(sums); ++i) {
      Value result = sums[i] + bias;
      if (activation.function) result = activation.function({.b = b_, .x = result});
      const Pixel output{first.image, first.row + i / patch_.columns, first.column + i % patch_.columns};
      b_.store_if(y_.has(2, output.row) && y_.has(3, output.column),
                  y_.tensor.data + cast(y_.offset(output) + y_.offset(1, channel), i64),
                  cast(result, problem_.result));
    }
  }

  const ConvProblem& problem_;
  DirectOptions patch_;
  Builder b_;
  DirectBlock block_{problem_};
  int part_ = std::min(block_.vector, 4);
  ImageParam x_{b_, "x", problem_.element, problem_.x};
  TensorParam w_ = b_.tensor_param("w", {problem_.element, 4, std::nullopt});
  ImageParam y_{b_, "y", problem_.result, problem_.y};
  Value bias_ = b_.param("bias", pointer_to(problem_.bias.value_or(f32)));
  PixelGrid patches_{b_, "patches"};
  Value filters_ = b_.shared("filters", f32, std::int64_t{block_.channels()} * weights_in_a_filter(problem_));
};

}  // namespace

bool suits_direct_kernel(const ConvProblem& problem) {
  // A narrow group is one vector of x and one of y.
  const int channels = problem.group_channels;
  const bool is_narrow = problem.groups >= 4 && !problem.w_is_matrix && problem.group_filters == channels &&
                         problem.x.vector == channels && problem.y.vector == channels;
  // A row of the filter is unrolled, and a vector's filters must fit shared memory.
  return (problem.is_depthwise() || is_narrow) && problem.across.taps * channels <= 32 &&
         4LL * problem.full_vector() * weights_in_a_filter(problem) <= most_filter_bytes;
}

std::vector<Candidate> rank_direct(const RankRequest& request, const ConvProblem& problem) {
  // A larger patch shares more loads, but must leave a thread for each of the chip's lanes.
  const std::int64_t vectors = problem.pixels * (problem.filters() / DirectBlock(problem).vector);
  const int units = request.compute_units > 0 ? request.compute_units : request.target.compute_units;
  const auto most_outputs =
      static_cast<int>(std::clamp<std::int64_t>(vectors / units / (2LL * direct_threads), 2, 64));
  std::vector<std::string> patches;
  for (const bool is_too_large : {false, true}) {
    for (const DirectOptions size : {DirectOptions{2, 4}, {1, 4}, {1, 2}, {2, 2}, {1, 8}, {1, 1}}) {
      if ((size.rows * size.columns > most_outputs) == is_too_large &&
          (size.rows == 1 || can_share_rows(problem)))
        patches.push_back(Settings::of(size).to_string());
    }
  }
  return among(patches)(request);
}

void add_direct(BundleVariant& variant, const Target& target, const ConvProblem& problem,
                const Settings& configuration, const ConvTensors& tensors) {
  const auto patch = configuration.as<DirectOptions>();
  if (std::min(patch.rows, patch.columns) < 1 || std::max(patch.rows, patch.columns) > 8)
    throw Error(
        fmt::format("`rows` and `columns` are each 1 to 8, not {} and {}.", patch.rows, patch.columns));
  if (patch.rows > 1 && !can_share_rows(problem))
    throw Error("`rows` above 1 needs a stride and a dilation of 1 along the height.");
  require_format(variant, tensors.x, problem.x, problem.element, tensors.x.of);
  require_format(variant, tensors.y, problem.y, problem.result, tensors.y.of);

  BundleView patches = tensors.y;
  patches.extents[2] = fmt::format("ceil_div({}, {})", patches.extents[2], patch.rows);
  patches.extents[3] = fmt::format("ceil_div({}, {})", patches.extents[3], patch.columns);
  // A block that takes several turns stages its filters once for all of them.
  const DirectBlock block(problem);
  BundleLaunch launch{DirectKernel(target, tensors.name, problem, patch).build(),
                      {fmt::format("{0} * min(ceil_div({1}, {2}), ceil_div(4 * {3}.resident_blocks, {0}))",
                                   block.across, pixels_in(patches), block.patches(), tensors.name)},
                      PixelGrid::arguments("patches", patches)};
  launch.arguments.insert({{"x", tensors.x}, {"w", tensors.w}, {"y", tensors.y}, {"bias", tensors.bias}});
  variant.launches.push_back(std::move(launch));
}

}  // namespace wavesmith::kernels
