// A direct convolution for filters of one channel, which give the matrix units nothing to sum over. A thread
// computes a vector of channels for a strip of neighbouring outputs in one row, whose windows share their
// loads. A block keeps its channels' filters in shared memory.
#include <map>

#include <fmt/core.h>

#include "kernels/conv2d/image.hpp"
#include "kernels/conv2d/kernels.hpp"
#include "kernels/division.hpp"
#include "wavesmith/tile/dependent_launch.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int depthwise_threads = 256;
constexpr int most_filter_bytes = 32 << 10;  // Of a block, in f32.

// How a block's threads divide the channels and the strips.
struct DepthwiseBlock {
  explicit DepthwiseBlock(const ConvProblem& problem)
      : vector(problem.group_filters == 1 ? std::min(problem.x.vector, problem.y.vector) : 1) {
    const int vectors = problem.filters() / vector;
    const int wanted = problem.x.layout == ImageLayout::strided ? 1 : std::min(128 / vector, 64);
    const int most = std::min(wanted, most_filter_bytes / (4 * vector * problem.taps()));
    across = divided_up(vectors, most);
    lanes = divided_up(vectors, across);
  }

  [[nodiscard]] int channels() const { return lanes * vector; }
  [[nodiscard]] int strips() const { return depthwise_threads / lanes; }

  int vector;
  int lanes = 0;   // The threads that share a strip.
  int across = 0;  // The blocks that cover the channels.
};

class DepthwiseKernel {
 public:
  DepthwiseKernel(const Target& target, const std::string& name, const ConvProblem& problem, int strip)
      : problem_(problem), strip_(strip), b_(name, target, {.threads = depthwise_threads}) {}

  Kernel build() {
    const Value block = cast(b_.block_id(), u32), thread = cast(b_.thread_id(), u32);
    const Value first_channel = block % block_.across * block_.channels();
    follow_previous_kernel(b_);
    stage_filters(first_channel);
    b_.barrier();

    const Value lane = thread % block_.lanes, channel = first_channel + lane * block_.vector;
    b_.when(thread < block_.strips() * block_.lanes && channel < problem_.filters(), [&] {
      const Value bias = bias_of(channel);
      b_.for_range(block / block_.across * block_.strips() + thread / block_.lanes, strips_.count(),
                   cast(b_.grid_size(), u32) / block_.across * block_.strips(),
                   [&](const Value& index) { convolve(strips_.at(index), channel, lane, bias); });
    });
    return b_.finish();
  }

 private:
  // Shared memory holds [tap][part of a vector][lane], so that the lanes read adjacent 16 bytes.
  [[nodiscard]] Value staged(const Value& tap, const Value& element, const Value& lane) const {
    return filters_ +
           cast(tap * block_.channels() + (element / part_ * block_.lanes + lane) * part_ + element % part_,
                i32);
  }

  void stage_filters(const Value& first_channel) const {
    const int count = block_.channels() * problem_.taps();
    const auto stage = [&](const Value& index) {
      const Value own = index / problem_.taps(), tap = index % problem_.taps(), channel = first_channel + own;
      const Value from = w_.data + (cast(channel, i64) * w_.strides[0] +
                                    cast(tap / problem_.across.taps, i64) * w_.strides[2] +
                                    cast(tap % problem_.across.taps, i64) * w_.strides[3]);
      return std::pair(staged(tap, own % block_.vector, own / block_.vector),
                       b_.load_if(index < count && channel < problem_.filters(), from));
    };
    // A load takes far longer than a store, so many are in flight at once.
    const int at_once = std::min(divided_up(count, depthwise_threads), 8);
    b_.for_range(cast(b_.thread_id(), u32), count, at_once * depthwise_threads, [&](const Value& first) {
      std::vector<std::pair<Value, Value>> loaded;
      for (int i = 0; i < at_once; ++i) loaded.push_back(stage(first + i * depthwise_threads));
      for (int i = 0; i < at_once; ++i)
        b_.store_if(first + i * depthwise_threads < count, loaded[i].first, cast(loaded[i].second, f32));
    });
  }

  [[nodiscard]] Value weights_of(const Value& tap, const Value& lane) const {
    std::vector<Value> parts;
    for (int element = 0; element < block_.vector; element += part_)
      parts.push_back(b_.load(staged(tap, b_.constant(u32, element), lane), part_));
    return concat(parts);
  }

  [[nodiscard]] Value bias_of(const Value& channel) const {
    std::vector<Value> elements;
    for (int i = 0; i < block_.vector; ++i)
      elements.push_back(problem_.bias ? cast(b_.load(bias_ + cast(channel, i64) + i), f32)
                                       : b_.constant(f32, 0));
    return concat(elements);
  }

  void convolve(const Pixel& strip, const Value& channel, const Value& lane, const Value& bias) const {
    const ConvWindow &down = problem_.down, &across = problem_.across;
    const Value first_output = strip.column * strip_;
    const Pixel corner{strip.image, first_tap(down, strip.row), first_tap(across, first_output)};
    const Value start = x_.offset(corner) + x_.offset(1, channel / problem_.group_filters);
    std::vector<Var> sums;
    for (int i = 0; i < strip_; ++i) sums.push_back(b_.var(b_.constant(vector_of(f32, block_.vector), 0)));

    const auto add_row = [&](const Value& tap_row) {
      const Value has_row = x_.has(2, corner.row + tap_row * down.dilation);
      const Value row = start + x_.offset(2, tap_row * down.dilation);
      std::map<int, Value> inputs;  // By the distance from the corner.
      const auto distance_of = [&](int output, int tap) {
        return output * across.stride + tap * across.dilation;
      };
      for (int tap = 0; tap < across.taps; ++tap) {
        for (int output = 0; output < strip_; ++output) inputs[distance_of(output, tap)];
      }
      for (auto& [distance, input] : inputs) {
        input = x_.load(row + x_.offset(3, b_.constant(u32, distance)),
                        has_row && x_.has(3, corner.column + distance), block_.vector);
      }
      for (int tap = 0; tap < across.taps; ++tap) {
        const Value weights = weights_of(tap_row * across.taps + tap, lane);
        for (int output = 0; output < strip_; ++output)
          sums[output] = fma(cast(inputs[distance_of(output, tap)], f32), weights, sums[output]);
      }
    };
    b_.for_range(b_.constant(u32, 0), down.taps, add_row);

    const Epilogue activation = epilogue_of(problem_.activation);
    for (int output = 0; output < strip_; ++output) {
      Value result = sums[output] + bias;
      if (activation.function) result = activation.function({.b = b_, .x = result});
      const Value column = first_output + output;
      const Value offset = y_.offset({strip.image, strip.row, column}) + y_.offset(1, channel);
      b_.store_if(y_.has(3, column), y_.tensor.data + cast(offset, i64), cast(result, problem_.result));
    }
  }

  const ConvProblem& problem_;
  int strip_;
  Builder b_;
  DepthwiseBlock block_{problem_};
  int part_ = std::min(block_.vector, 4);
  ImageParam x_{b_, "x", problem_.element, problem_.x};
  TensorParam w_ = b_.tensor_param("w", {problem_.element, 4, std::nullopt});
  ImageParam y_{b_, "y", problem_.result, problem_.y};
  Value bias_ = b_.param("bias", pointer_to(problem_.bias.value_or(f32)));
  PixelGrid strips_{b_, "strips"};
  Value filters_ = b_.shared("filters", f32, std::int64_t{block_.channels()} * problem_.taps());
};

}  // namespace

// A row of the filter is unrolled.
bool suits_depthwise_kernel(const ConvProblem& problem) {
  return problem.is_depthwise() && problem.across.taps <= 32 && problem.taps() <= 1024;
}

std::vector<Candidate> rank_depthwise(const RankRequest& request, const ConvProblem& problem) {
  // Short strips give a small layer more threads.
  const std::int64_t vectors = problem.pixels * (problem.filters() / DepthwiseBlock(problem).vector);
  const bool is_small = vectors < 4LL * 2 * depthwise_threads * request.target.compute_units;
  return among({is_small ? "strip=2" : "strip=4", is_small ? "strip=4" : "strip=2", "strip=8", "strip=1"})(
      request);
}

void add_depthwise(BundleVariant& variant, const Target& target, const ConvProblem& problem,
                   const Settings& configuration, const ConvTensors& tensors) {
  const int strip = configuration.get<int>("strip");
  if (strip < 1 || strip > 8) throw Error(fmt::format("`strip` is 1 to 8, not {}.", strip));
  require_format(variant, tensors.x, problem.x, problem.element, tensors.x.of);
  require_format(variant, tensors.y, problem.y, problem.result, tensors.y.of);

  BundleView strips = tensors.y;
  strips.extents[3] = fmt::format("ceil_div({}, {})", strips.extents[3], strip);

  // A block that takes several strips stages its filters once for all of them.
  const DepthwiseBlock block(problem);
  BundleLaunch launch{DepthwiseKernel(target, tensors.name, problem, strip).build(),
                      {fmt::format("{0} * min(ceil_div({1}, {2}), ceil_div(4 * {3}.resident_blocks, {0}))",
                                   block.across, pixels_in(strips), block.strips(), tensors.name)},
                      PixelGrid::arguments("strips", strips)};
  launch.arguments.insert({{"x", tensors.x}, {"w", tensors.w}, {"y", tensors.y}, {"bias", tensors.bias}});
  variant.launches.push_back(std::move(launch));
}

}  // namespace wavesmith::kernels
