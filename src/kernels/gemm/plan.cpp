// Checks a GEMM's arguments, and hands them to a bundle of one configuration.
#include <fmt/core.h>

#include "kernels/gemm/problem.hpp"
#include "kernels/gemm/variant.hpp"
#include "kernels/tuning_file.hpp"

namespace wavesmith {

using namespace kernels;

namespace {

void check_against(const GemmSpec& spec, const GemmArguments& arguments) {
  const auto require_same = [](bool planned, bool given, const char* what) {
    if (planned == given) return;
    throw Error(fmt::format("this plan was made {} {}.\n  Make another from `GemmSpec::of` these arguments.",
                            planned ? "for" : "without", what));
  };
  require_same(spec.bias.has_value(), !arguments.bias.is_null(), "a bias");
  require_same(spec.grouped, !arguments.group_sizes.is_null(), "groups");
  require_same(true,
               spec.a_scaling == arguments.a_scales.scaling && spec.b_scaling == arguments.b_scales.scaling,
               "other scales");
  require_same(true, spec.inputs.size() == arguments.inputs.size(), "another number of inputs");
  if (arguments.beta != 0 && !spec.reads_c)
    throw Error(fmt::format("beta is {}, and this plan never reads C.\n  Set `reads_c` in its spec.",
                            arguments.beta));
}

// In the order of `gemm_interface`.
std::vector<Argument> argument_list(const GemmSpec& spec, GemmTensors&& tensors,
                                    const GemmArguments& arguments) {
  check_against(spec, arguments);
  constexpr int usual_count = 6;
  std::vector<Argument> list;
  list.reserve(usual_count);
  for (Tensor* tensor : {&tensors.a, &tensors.b, &tensors.c}) list.emplace_back(std::move(*tensor));
  list.emplace_back(arguments.alpha);
  if (spec.reads_c) list.emplace_back(arguments.beta);
  if (spec.bias) list.emplace_back(arguments.bias);
  if (spec.a_scaling != Scaling::none) list.emplace_back(std::move(tensors.a_scales));
  if (spec.b_scaling != Scaling::none) list.emplace_back(std::move(tensors.b_scales));
  for (Tensor& input : tensors.inputs) list.emplace_back(std::move(input));
  if (spec.grouped) list.emplace_back(arguments.group_sizes);
  return list;
}

}  // namespace

struct GemmPlan::State {
  GemmSpec spec;
  GemmOptions options;
  Kernel multiplier;
  Bundle bundle;
};

GemmPlan::GemmPlan(const Device& device, const GemmSpec& spec, const GemmOptions& options) {
  const GemmConfig config =
      choose_config(device.target(), device.compute_units(), spec, or_tuned(device, spec, options));
  const GemmVariant only = gemm_variant(device.target(), spec, config);
  BundleSpec recipe = gemm_interface(spec);
  recipe.variants = {only.variant};
  state_ = std::make_shared<State>(State{spec, config.options, only.multiplier, Bundle(device, recipe)});
}

const GemmOptions& GemmPlan::options() const { return state_->options; }
const Kernel& GemmPlan::kernel() const { return state_->multiplier; }

std::int64_t GemmPlan::workspace_bytes(const GemmArguments& arguments) const {
  const GemmSpec& spec = state_->spec;
  GemmTensors tensors(arguments, spec.epilogue.gated);
  return tensors.is_empty()
             ? 0
             : state_->bundle.workspace_bytes(argument_list(spec, std::move(tensors), arguments));
}

void GemmPlan::run(const GemmArguments& arguments, const std::optional<Stream>& stream) const {
  const GemmSpec& spec = state_->spec;
  GemmTensors tensors(arguments, spec.epilogue.gated);
  if (tensors.is_empty()) return;
  state_->bundle.run({stream, arguments.workspace}, argument_list(spec, std::move(tensors), arguments));
}

Kernel gemm_kernel(const Target& target, const GemmSpec& spec, const GemmOptions& options) {
  const GemmConfig config = choose_config(target, target.compute_units, spec, options);
  return build_gemm(target, packed_spec(target, spec), config);
}

void gemm(const Device& device, const GemmArguments& arguments, const GemmOptions& options,
          Epilogue epilogue) {
  const GemmPlan plan(device, GemmSpec::of(arguments, std::move(epilogue)), options);
  plan.run(arguments);
  device.synchronize();
}

}  // namespace wavesmith
