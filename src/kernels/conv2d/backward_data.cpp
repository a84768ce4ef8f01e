// The operator "conv2d_backward_data". It runs the forward's kernels on dy, once for each phase.
#include <fmt/core.h>

#include "kernels/conv2d/backward_phases.hpp"
#include "kernels/conv2d/backward_ranking.hpp"
#include "kernels/conv2d/backward_reference.hpp"
#include "kernels/conv2d/definition.hpp"
#include "kernels/conv2d/kernels.hpp"
#include "kernels/conv2d/packing.hpp"

namespace wavesmith::kernels {
namespace {

Signature backward_data_signature() {
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  s.input("dy", {"batch", "filters", "dy_height", "dy_width"}, "dtype", "The gradient of conv2d's y.");
  s.input("w", {"filters", "group_channels", "filter_height", "filter_width"}, "dtype", "The filters.");
  s.output("dx", {"batch", {"channels", "channels"}, {"height", "height"}, {"width", "width"}}, "dtype",
           "The gradient of x.");
  s.define("channels", "groups * group_channels");
  const auto declare_side = [&](const std::string& side, const char* padding) {
    const std::string letter = side.substr(0, 1);
    s.integer("output_padding_" + letter, 0,
              fmt::format(
                  "How far the padded x's {} goes beyond the last window. It is less than the stride.", side))
        .within(0, 1 << 20);
    s.define(side, fmt::format("(dy_{0} - 1) * stride_{1} + (filter_{0} - 1) * dilation_{1} + 1 - ({2}) + "
                               "output_padding_{1}",
                               side, letter, padding));
    s.require(fmt::format("output_padding_{0} < stride_{0}", letter),
              fmt::format("\"output_padding_{0}\" must be less than the stride of {{stride_{0}}}, and it is "
                          "{{output_padding_{0}}}.",
                          letter));
    s.require(fmt::format("dy_{} >= 1", side), fmt::format("the {} of \"dy\" cannot be 0.", side));
  };
  declare_side("height", "pad_top + pad_bottom");
  declare_side("width", "pad_left + pad_right");
  declare_conv_geometry(s);
  s.shardings = {{{"batch"}}};
  return s;
}

Phases phases_of(const Bindings& bindings, const ConvProblem& forward) {
  return {forward,
          {forward.down, static_cast<int>(bindings.integer("output_padding_h"))},
          {forward.across, static_cast<int>(bindings.integer("output_padding_w"))}};
}

bool has_several_convolutions(const Phases& phases) { return phases.count() > 1 && !phases.are_merged(); }

// Whether dy is made channels-last first, which each of the convolutions would otherwise do for itself.
bool copies_dy(const Phases& phases) {
  const ConvProblem& forward = phases.forward;
  return has_several_convolutions(phases) && forward.group_filters % forward.full_vector() == 0 &&
         forward.y.vector < forward.full_vector();
}

// How the convolutions get their filters.
enum class FilterSource : std::uint8_t {
  flipped_copy,
  strided_view,  // Of w, with negative strides, which the depthwise kernel takes.
  matrices,      // Of w's taps, which the GEMM loads transposed.
};

// The source that needs no copy, if there is one.
std::optional<FilterSource> source_in_place(const Target& target, const Phases& phases) {
  constexpr int least_box_rows = 64;
  const ConvProblem& forward = phases.forward;
  if (phases.are_merged()) return std::nullopt;
  if (forward.is_depthwise() && forward.group_filters == 1) return FilterSource::strided_view;
  const int vector = forward.full_vector();
  const bool has_matrices = forward.w.layout == ImageLayout::dense && forward.w.vector == vector &&
                            forward.group_filters % vector == 0;
  const bool can_stack = target.has(Feature::tma) && target.has(Feature::wgmma) && forward.element != f32 &&
                         forward.group_filters % least_box_rows == 0;
  if (has_matrices && (forward.taps() == 1 || can_stack)) return FilterSource::matrices;
  return std::nullopt;
}

// A configuration is that of the first phase's convolution, with `copies_w` where there is that choice.
Settings without_source(const Settings& configuration) { return without_option(configuration, "copies_w"); }

FilterSource source_in(const Settings& configuration, const Target& target, const Phases& phases) {
  const std::optional<FilterSource> in_place = source_in_place(target, phases);
  if (configuration.find("copies_w") == nullptr) return in_place.value_or(FilterSource::flipped_copy);
  if (configuration.get<bool>("copies_w")) return FilterSource::flipped_copy;
  if (in_place) return *in_place;
  throw Error(
      "this data gradient cannot have \"copies_w=0\": its kernels cannot read w where it lies.\n  Leave it "
      "unset.");
}

// For a dense image at an aligned address.
ImageFormat scratch_format(Scalar element, int run) {
  return {ImageLayout::dense, std::gcd(16 / byte_size(element), run), false};
}

// One of the convolutions of dy.
struct PhaseConvolution {
  PhaseConvolution(const Phases& phases, FilterSource source, int row_phase, int column_phase)
      : down(phases.are_merged() ? phases.down.merged() : phases.down.phase(row_phase)),
        across(phases.are_merged() ? phases.across.merged() : phases.across.phase(column_phase)),
        problem(phases.forward) {
    const ConvProblem& forward = phases.forward;
    problem.group_channels = forward.group_filters;
    problem.group_filters = forward.group_channels * (phases.are_merged() ? phases.count() : 1);
    problem.down = down.window;
    problem.across = across.window;
    problem.x = forward.y;
    if (copies_dy(phases)) problem.x = {ImageLayout::dense, forward.full_vector(), forward.has_narrow_copy};
    problem.w = source == FilterSource::strided_view
                    ? ImageFormat()
                    : scratch_format(forward.element, problem.group_channels);
    problem.w_is_matrix = source == FilterSource::matrices;
    problem.y = forward.x;
    if (phases.are_merged()) {
      problem.y =
          scratch_format(forward.result, problem.is_depthwise() ? problem.filters() : problem.group_filters);
    } else if (forward.down.stride > 1 || forward.across.stride > 1) {
      problem.y.layout = std::min(forward.x.layout, ImageLayout::channels_last);
    }
  }

  Phase down, across;
  ConvProblem problem;
};

Specialization specialize_backward_data(const Call& call) {
  ConvProblem forward = conv_problem_of(call, "dx", "w", "dy");
  // Here it is a group with one filter that makes the convolutions depthwise.
  const int groups = forward.group_filters == 1 ? 1 : forward.groups;
  forward.x = ImageFormat::of(call.tensor("dx"), forward.result, groups);
  forward.y = ImageFormat::of(call.tensor("dy"), forward.element, groups);

  // It is dy that may be copied. Several convolutions that each make a copy take theirs to be wide.
  const Phases phases = phases_of(call, forward);
  PhaseConvolution first(phases, FilterSource::flipped_copy, 0, 0);
  first.problem.x = forward.y;
  forward.has_narrow_copy =
      (copies_dy(phases) || !has_several_convolutions(phases)) &&
      has_narrow_copy(first.problem, call.tensor("dy"), call.axis("dy_width") + first.across.extra_size);
  return Specialization(call, conv_fields(forward), forward);
}

std::vector<Candidate> rank_phase(RankRequest request, const ConvProblem& problem) {
  if (!problem.w_is_matrix) return rank_convolution(request, problem);
  request.wants_all = true;
  std::vector<Candidate> candidates = rank_convolution(request, problem);
  for (Candidate& candidate : candidates) {
    if (has_narrow_rows(candidate.configuration.get<int>("tile_n"), problem.group_filters, problem.element))
      candidate.seconds *= awkward_tile_slowdown;
  }
  sort_by_seconds(candidates);
  return candidates;
}

// An estimate: a short launch, and w once each way at two thirds of the memory's speed.
double seconds_to_flip(const Target& target, const ConvProblem& forward) {
  const double bytes =
      1.0 * forward.filters() * forward.group_channels * forward.taps() * byte_size(forward.element);
  return 2.5e-6 + 3 * bytes / (target.rates.terabytes_per_second * 1e12);
}

// The first phase has the most taps.
std::vector<Candidate> rank_backward_data(const RankRequest& request) {
  const Phases phases = phases_of(request.spec, request.spec.as<ConvProblem>());
  RankRequest of_phase = request;
  of_phase.pinned = without_source(request.pinned);
  const bool is_pinned = request.pinned.find("copies_w") != nullptr;
  const FilterSource usual = source_in(request.pinned, request.target, phases);
  const auto ranked = [&](FilterSource source) {
    const ConvProblem first = PhaseConvolution(phases, source, 0, 0).problem;
    std::vector<Candidate> candidates = rank_phase(of_phase, first);
    if (!is_pinned && usual != FilterSource::matrices) return candidates;
    const bool copies = source == FilterSource::flipped_copy;
    const double own_share = 1.0 * first.taps() / phases.forward.taps();
    for (Candidate& candidate : candidates) {
      candidate.configuration.set("copies_w", copies);
      candidate.families.emplace_back(copies ? "w copied" : "w in place");
      if (copies) candidate.seconds += own_share * seconds_to_flip(request.target, phases.forward);
    }
    return candidates;
  };
  if (is_pinned || usual != FilterSource::matrices || !request.pinned.empty()) return ranked(usual);
  // A copy is worth its time if it allows better tiles. A direct kernel gives no estimate to compare.
  std::vector<Candidate> candidates = ranked(usual);
  for (const Candidate& copying : ranked(FilterSource::flipped_copy)) {
    if (copying.configuration.find("tile_n") != nullptr) candidates.push_back(copying);
  }
  sort_by_seconds(candidates);
  return candidates;
}

class BackwardDataWriter {
 public:
  BackwardDataWriter(const Target& target, const Specialization& spec, const Settings& configuration)
      : target_(target),
        spec_(spec),
        phases_(phases_of(spec, spec.as<ConvProblem>())),
        source_(source_in(configuration, target, phases_)),
        configuration_(without_source(configuration)),
        variant_{configuration.to_string()} {}

  BundleVariant write() {
    require_format(variant_, dx_, forward_.x, forward_.result, "dx");
    if (source_ == FilterSource::flipped_copy) add_flipped_filters();
    if (source_ == FilterSource::matrices)
      require_format(variant_, whole_image("w"), forward_.w, forward_.element, "w");
    if (copies_dy(phases_)) {
      const ImagePacking packing{forward_.element, forward_.y, forward_.groups, forward_.group_filters,
                                 forward_.group_filters};
      dy_ = add_packed_image(variant_, target_, "conv2d_pack_dy", packing, dy_, dy_.extents[3]);
    }
    if (phases_.are_merged()) {
      add_merged();
      return variant_;
    }
    if (!phases_.down.covers_all() || !phases_.across.covers_all())
      variant_.launches.push_back(place_phases(target_, phases_, dx_, std::nullopt));
    for (int index = 0; index < phases_.count(); ++index) {
      const PhaseConvolution one(phases_, source_, index / phases_.across.count(),
                                 index % phases_.across.count());
      add_convolution(variant_, target_, one.problem,
                      index == 0 ? configuration_ : later_configuration(one.problem),
                      {fmt::format("conv2d_phase{}", index), dy_, filters_of(one), inputs_of(one)});
    }
    return variant_;
  }

 private:
  // The later phases have shorter sums than the first, and get the cost model's tiles.
  [[nodiscard]] Settings later_configuration(const ConvProblem& problem) const {
    RankRequest request{.target = target_, .spec = spec_, .wants_all = false};
    const bool gathers = configuration_.find("im2col") != nullptr && !configuration_.get<bool>("im2col");
    if (gathers && !suits_direct_kernel(problem)) request.pinned.set("im2col", false);
    return rank_phase(request, problem).front().configuration;
  }

  void add_flipped_filters() {
    const std::int64_t taps =
        std::int64_t{phases_.padded_taps(phases_.down)} * phases_.padded_taps(phases_.across);
    variant_.workspace_bytes = fmt::format("round_up({}, 128)", taps * bytes_of_a_tap());
    variant_.launches.push_back(flip_filters(target_, phases_, whole_image("w"), {}));
  }

  void add_merged() {
    const PhaseConvolution all(phases_, source_, 0, 0);
    const BundleView merged = channels_last_view(
        variant_.workspace_bytes, {"batch", std::to_string(all.problem.filters()),
                                   size_of(all.down, "dy_height"), size_of(all.across, "dy_width")});
    variant_.workspace_bytes = fmt::format("{} + round_up(batch * {} * {}, 128)", merged.offset_bytes,
                                           merged.strides[0], byte_size(forward_.result));
    add_convolution(variant_, target_, all.problem, configuration_,
                    {"conv2d_phases", dy_, filters_of(all), merged});
    variant_.launches.push_back(place_phases(target_, phases_, dx_, merged));
  }

  [[nodiscard]] std::int64_t bytes_of_a_tap() const {
    return std::int64_t{forward_.filters()} * forward_.group_channels * byte_size(forward_.element);
  }

  static Formula size_of(const Phase& phase, const char* of_dy) {
    return fmt::format("({} + ({}))", of_dy, phase.extra_size);
  }

  static BundleView channels_last_view(const Formula& offset_bytes, const std::vector<Formula>& extents) {
    const Formula row = fmt::format("{} * {}", extents[3], extents[1]);
    return {.offset_bytes = offset_bytes,
            .extents = extents,
            .strides = {fmt::format("{} * {}", extents[2], row), "1", row, extents[1]}};
  }

  // The phase's taps of w, from the first to the last or from the last to the first.
  [[nodiscard]] BundleView taps_of(const PhaseConvolution& one, bool reversed) const {
    BundleView w = whole_image("w");
    for (const auto& [axis, phase, step] :
         {std::tuple(2, one.down, phases_.down.tap_step()), {3, one.across, phases_.across.tap_step()}}) {
      const int taps = phase.window.taps, start = phase.first_tap + (reversed ? (taps - 1) * step : 0);
      w.offset_bytes += fmt::format(" + {} * {} * {}", start, w.strides[axis], byte_size(forward_.element));
      w.extents[axis] = std::to_string(taps);
      w.strides[axis] = taps == 1 ? "0" : fmt::format("({}) * {}", reversed ? -step : step, w.strides[axis]);
    }
    return w;
  }

  [[nodiscard]] BundleView filters_of(const PhaseConvolution& one) const {
    if (source_ == FilterSource::strided_view) return taps_of(one, true);
    if (source_ == FilterSource::matrices) {
      const BundleView w = taps_of(one, false);
      const std::int64_t filter = std::int64_t{forward_.taps()} * forward_.group_channels;
      return {w.of,
              w.offset_bytes,
              {std::to_string(forward_.groups), w.extents[2], w.extents[3],
               std::to_string(forward_.group_filters), w.extents[1]},
              {std::to_string(forward_.group_filters * filter), w.strides[2], w.strides[3],
               std::to_string(filter), "1"}};
    }
    const int earlier_taps = phases_.taps_before(one.down.first_tap, one.across.first_tap);
    return channels_last_view(
        std::to_string(earlier_taps * bytes_of_a_tap()),
        {std::to_string(one.problem.filters()), std::to_string(one.problem.group_channels),
         std::to_string(one.problem.down.taps), std::to_string(one.problem.across.taps)});
  }

  [[nodiscard]] BundleView inputs_of(const PhaseConvolution& one) const {
    BundleView view = dx_;
    view.offset_bytes = fmt::format("({} < height && {} < width ? {} * {} + {} * {} : 0) * {}",
                                    one.down.first, one.across.first, one.down.first, dx_.strides[2],
                                    one.across.first, dx_.strides[3], byte_size(forward_.result));
    view.extents[2] = size_of(one.down, "dy_height");
    view.extents[3] = size_of(one.across, "dy_width");
    view.strides[2] = fmt::format("{} * {}", dx_.strides[2], forward_.down.stride);
    view.strides[3] = fmt::format("{} * {}", dx_.strides[3], forward_.across.stride);
    return view;
  }

  const Target& target_;
  const Specialization& spec_;
  Phases phases_;
  FilterSource source_;
  Settings configuration_;  // Of the first phase.
  const ConvProblem& forward_ = phases_.forward;
  BundleView dy_ = whole_image("dy");
  BundleView dx_ = whole_image("dx");
  BundleVariant variant_;
};

std::vector<BundleVariant> build_backward_data(const Target& target, const Specialization& spec,
                                               const Settings& configuration) {
  return {BackwardDataWriter(target, spec, configuration).write()};
}

Operator define_backward_data() {
  return {.name = "conv2d_backward_data",
          .description = "The gradient of conv2d with respect to x, which is also a transposed convolution.",
          .signature = backward_data_signature(),
          .specialize = specialize_backward_data,
          .implementations = {{.name = "a convolution for each phase",
                               .rank = rank_backward_data,
                               .build = build_backward_data}},
          .reference = backward_data_reference(),
          .guides = {"pixels"},
          .shared_plan = shared_conv_plan};
}

const OperatorRegistration backward_data_registration("conv2d_backward_data", define_backward_data);

}  // namespace
}  // namespace wavesmith::kernels
