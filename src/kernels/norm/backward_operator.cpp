// The operators "rms_norm_backward", "layer_norm_backward" and "softmax_backward", which share their kernels.
#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include "kernels/division.hpp"
#include "kernels/norm/backward.hpp"
#include "kernels/norm/column_sums.hpp"
#include "kernels/norm/row_ring.hpp"

namespace wavesmith::kernels {
namespace {

constexpr int most_backward_threads = 512;
constexpr int most_backward_blocks = 65535;

Signature norm_backward_signature(Norm kind) {
  const bool is_softmax = kind == Norm::softmax;
  Signature s;
  s.dtype("dtype", {bf16, f16, f32});
  const auto matrix = [](Declaration& tensor) -> Declaration& {
    return tensor.contiguous_rows().at_least(1).merging_leading_axes();
  };
  const std::vector<NamedAxis> axes = {"rows", "columns"};
  matrix(s.input("dy", axes, "dtype", "The gradient of the result."));
  matrix(s.input(is_softmax ? "y" : "x", axes, "dtype",
                 is_softmax ? "The forward's result." : "The forward's input."));
  matrix(s.output("dx", axes, "dtype", "The gradient of x, which is also that of a residual."))
      .in_place_with({"dy", "dsum"});
  if (!is_softmax) {
    s.dtype("weight_dtype", {bf16, f16, f32}, "dtype");
    s.dtype("bias_dtype", {bf16, f16, f32}, "weight_dtype");
    s.input("weight", {"columns"}, "weight_dtype", "The forward's weight.").optional().dense();
    matrix(
        s.input("residual", axes, "dtype", "The forward's residual. Leave it out if x is the forward's sum."))
        .optional();
    s.output("dweight", {"columns"}, "weight_dtype", "The gradient of the weight.").optional().dense();
    s.output("dbias", {"columns"}, "bias_dtype", "The gradient of the bias.").optional().dense();
    s.real("epsilon", 1e-5, "The forward's epsilon.").at_run_time().within(-3.4e38, 3.4e38);
  }
  matrix(s.input("dsum", axes, "dtype", "The gradient of the forward's sum, which is added to dx."))
      .optional();
  require_norm_sizes(s, "dy");
  s.shardings = {{{"rows"}, is_softmax ? "1" : "!has_dweight && !has_dbias"}};
  if (!is_softmax) s.shardings.push_back({.axes = {"rows"}, .gives_partial_sums = true});
  return s;
}

// What a chip and a specialization allow, and the choices that follow from a few.
class NormBackwardRules {
 public:
  NormBackwardRules(const Target& target, const Specialization& given)
      : target_(target),
        spec_(given.as<NormBackwardSpec>()),
        vector_bytes_(spec_.vector * byte_size(given.dtype("dy"))),
        matrices_(static_cast<int>(norm_backward_matrices(given).size())),
        sums_(static_cast<int>(norm_backward_sums(given).size())),
        is_in_shared_memory_(RowRing::is_in_shared_memory(target, vector_bytes_)) {}

  // Fills in the choices that are 0, and checks the others.
  [[nodiscard]] NormBackwardConfig resolved(NormBackwardConfig config) const {
    const auto row_vectors = static_cast<int>(std::max<std::int64_t>(spec_.columns / spec_.vector, 1));
    if (config.threads_per_row == 0) {
      // Short rows still get the threads to cover a cache line with each access.
      const int wanted =
          std::max(divided_up(row_vectors, usual_vectors()), std::min(row_vectors, 128 / vector_bytes_));
      config.threads_per_row = std::min<int>(most_backward_threads, std::bit_ceil<unsigned>(wanted));
    }
    require_within("threads_per_row", config.threads_per_row, most_backward_threads);
    if (!std::has_single_bit<unsigned>(config.threads_per_row))
      throw Error(fmt::format("`threads_per_row` must be a power of two, not {}.", config.threads_per_row));
    if (config.vectors == 0) {
      config.vectors = divided_up(row_vectors, config.threads_per_row);
      if (config.vectors > most_vectors() || most_stages(config) < 2)
        config.vectors = std::min(most_vectors(), std::max(16 / vector_bytes_, 1));
    }
    require_within("vectors", config.vectors, most_vectors());
    if (config.stages == 0) {
      // Blocks of fewer threads share a compute unit, so that one works while another reduces.
      const int fitting = most_stages(config) * config.threads() / most_backward_threads;
      config.stages = is_in_shared_memory_ ? std::min(most_stages(config), std::clamp(fitting, 2, 4)) : 2;
    }
    require_within("stages", config.stages, most_stages(config));
    if (config.blocks != 0) require_within("blocks", config.blocks, most_backward_blocks);
    return config;
  }

 private:
  static void require_within(const char* name, int value, int most) {
    if (value < 1 || value > most)
      throw Error(fmt::format("here `{}` must be from 1 to {}, not {}.", name, most, value));
  }

  // Each element takes a register for each sum and for the weight, and more if the ring lies in registers.
  [[nodiscard]] int most_vectors() const {
    if (is_in_shared_memory_) return std::min((sums_ == 2 ? 24 : 32) / spec_.vector, 8);
    const int registers =
        std::min(target_.registers_per_unit / most_backward_threads, target_.max_registers_per_thread);
    const int for_vector = 6 * spec_.vector + 2 * matrices_ * divided_up(vector_bytes_, 4);
    return std::clamp(registers * 3 / 4 / for_vector, 1, 8);
  }

  [[nodiscard]] int usual_vectors() const { return std::min(most_vectors(), std::max(24 / spec_.vector, 1)); }

  [[nodiscard]] int most_stages(const NormBackwardConfig& config) const {
    constexpr int for_reductions = 2048, deepest = 8;
    if (!is_in_shared_memory_) return 3;
    // Rows of one block add up their sums through shared memory.
    const int spare = for_reductions + (config.rows() > 1 ? 16 << 10 : 0);
    const int stage_bytes = config.threads() * config.vectors * vector_bytes_ * matrices_;
    return std::min((target_.shared_bytes - spare) / stage_bytes, deepest);
  }

  const Target& target_;
  NormBackwardSpec spec_;
  int vector_bytes_;
  int matrices_;
  int sums_;
  bool is_in_shared_memory_;
};

std::vector<Candidate> rank_norm_backward(const RankRequest& request) {
  const NormBackwardRules rules(request.target, request.spec);
  const NormBackwardConfig usual = rules.resolved(request.pinned.as<NormBackwardConfig>());
  std::vector<Candidate> candidates = {{Settings::of(usual)}};
  if (!request.pinned.empty()) return candidates;
  const int threads = usual.threads_per_row;
  for (const NormBackwardConfig& other : {NormBackwardConfig{threads * 2}, NormBackwardConfig{threads / 2},
                                          NormBackwardConfig{threads, usual.vectors, usual.stages - 1},
                                          NormBackwardConfig{threads, usual.vectors, usual.stages + 1},
                                          NormBackwardConfig{threads, usual.vectors, usual.stages + 2}}) {
    try {
      const Settings settings = Settings::of(rules.resolved(other));
      if (std::ranges::count(candidates, settings, &Candidate::configuration) == 0)
        candidates.push_back({settings});
    } catch (const Error&) {
      continue;  // The chip has no room for it.
    }
  }
  return candidates;
}

std::vector<BundleVariant> build_norm_backward(const Target& target, const Specialization& given,
                                               const Settings& configuration) {
  const auto& spec = given.as<NormBackwardSpec>();
  const auto config = configuration.as<NormBackwardConfig>();
  const std::int64_t stretches =
      std::max<std::int64_t>(divided_up(spec.columns, config.block_columns(spec)), 1);
  const Formula limit = config.blocks > 0
                            ? std::to_string(config.blocks)
                            : fmt::format("{}.resident_blocks / {}", given.op().name, stretches);
  BundleVariant variant{
      .name = "usual",
      .definitions = {{"blocks", fmt::format("max(min(ceil_div(rows, {}), {}), 1)", config.rows(), limit)}}};
  BundleLaunch main{norm_backward_kernel(target, given, config), {std::to_string(stretches), "blocks"}};
  const auto reserve = [&](const Formula& floats) {
    const Formula start = variant.workspace_bytes;
    variant.workspace_bytes += fmt::format(" + round_up(4 * {}, 128)", floats);
    return start;
  };

  if (!config.covers_rows(spec)) {
    const BundleView statistics{.offset_bytes = reserve(fmt::format("rows * {}", norm_statistics_floats))};
    main.arguments["statistics"] = statistics;
    variant.launches.push_back({norm_statistics_kernel(target, given),
                                {"max(min(rows, 1048576), 1)"},
                                {{"statistics", statistics}}});
  }
  std::vector<ColumnSum> sums;
  decltype(main.arguments) partials;
  for (const std::string& name : norm_backward_sums(given)) {
    sums.push_back({"partial_" + name, name, given.dtype(name)});
    partials[sums.back().from] = main.arguments[sums.back().from] =
        BundleView{.offset_bytes = reserve("blocks * columns"),
                   .extents = {"blocks", "columns"},
                   .strides = {"columns", "1"}};
  }
  variant.launches.push_back(main);
  if (!sums.empty()) {
    const int width = std::min(spec.vector, 4);
    variant.launches.push_back(column_sums_launch(
        target, {.element = f32, .alignment = 4 * width, .extent_multiple = width}, spec.columns, sums));
    variant.launches.back().arguments.merge(partials);
  }
  return {variant};
}

template <Norm kind>
Operator define_norm_backward() {
  const std::string forward = norm_name(kind);
  return {
      .name = forward + "_backward",
      .description =
          kind == Norm::softmax
              ? "The gradient of `softmax`: dx = y · (dy − Σ dy · y)."
              : fmt::format("The gradients of `{}` for its input, its weight and its bias.", forward),
      .signature = norm_backward_signature(kind),
      .specialize =
          [](const Call& call) {
            return Specialization(call,
                                  NormBackwardSpec{kind, call.axis("columns"), widest_norm_vector(call)});
          },
      .implementations = {{.name = "persistent", .rank = rank_norm_backward, .build = build_norm_backward}},
      .reference = norm_backward_reference(kind)};
}

const OperatorRegistration rms_backward_registration("rms_norm_backward", define_norm_backward<Norm::rms>);
const OperatorRegistration layer_backward_registration("layer_norm_backward",
                                                       define_norm_backward<Norm::layer>);
const OperatorRegistration softmax_backward_registration("softmax_backward",
                                                         define_norm_backward<Norm::softmax>);

std::vector<std::string> given_among(const Specialization& spec, std::initializer_list<const char*> names) {
  std::vector<std::string> given;
  for (const char* name : names) {
    if (spec.signature().find(name) && spec.has(name)) given.emplace_back(name);
  }
  return given;
}

}  // namespace

std::vector<std::string> norm_backward_matrices(const Specialization& spec) {
  return given_among(spec, {"dy", "x", "y", "residual", "dsum"});
}

std::vector<std::string> norm_backward_sums(const Specialization& spec) {
  return given_among(spec, {"dweight", "dbias"});
}

}  // namespace wavesmith::kernels
