// Checks a GEMM's arguments, and hands them to a bundle of one configuration.
#include <mutex>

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

// A bundle's arguments. Making them anew would take a fifth of a run's own time on the host, so a plan keeps
// the memory of its last list for the next.
class ArgumentList {
 public:
  struct Spare {
    std::mutex mutex;
    std::vector<Argument> list;
  };

  // While another thread has the spare list, this one makes its own.
  explicit ArgumentList(Spare& spare)
      : turn_(spare.mutex, std::try_to_lock), list_(turn_ ? spare.list : own_) {}
  ArgumentList(const ArgumentList&) = delete;
  ArgumentList& operator=(const ArgumentList&) = delete;
  ~ArgumentList() {
    // The plan must not keep its caller's buffers alive.
    for (Argument& argument : list_) {
      if (auto* tensor = std::get_if<Tensor>(&argument)) tensor->buffer = {};
      if (auto* buffer = std::get_if<Buffer>(&argument)) *buffer = {};
    }
  }

  // In the order of `gemm_interface`.
  std::span<const Argument> fill(const GemmSpec& spec, const GemmSizes& sizes,
                                 const GemmArguments& arguments) {
    check_against(spec, arguments);
    std::size_t count = 0;
    const auto add = [&](const auto& argument) {
      if (count == list_.size()) list_.emplace_back(0);
      list_[count++] = argument;
    };
    for (const Tensor* tensor : {&arguments.a, &arguments.b, &arguments.c}) add(*tensor);
    add(Literal(arguments.alpha));
    if (spec.reads_c) add(Literal(arguments.beta));
    if (spec.bias) add(arguments.bias);
    if (spec.a_scaling != Scaling::none) add(sizes.a_scales);
    if (spec.b_scaling != Scaling::none) add(sizes.b_scales);
    for (const Tensor& input : arguments.inputs) add(input);
    if (spec.grouped) add(arguments.group_sizes);
    return list_;
  }

 private:
  std::unique_lock<std::mutex> turn_;
  std::vector<Argument> own_;
  std::vector<Argument>& list_;
};

}  // namespace

struct GemmPlan::State {
  GemmSpec spec;
  GemmOptions options;
  Kernel multiplier;
  Bundle bundle;
  ArgumentList::Spare spare_list = {};
};

GemmPlan::GemmPlan(const Device& device, const GemmSpec& spec, const GemmOptions& options) {
  const GemmConfig config =
      choose_config(device.target(), device.compute_units(), spec, or_tuned(device, spec, options));
  const GemmVariant only = gemm_variant(device.target(), spec, config);
  BundleSpec recipe = gemm_interface(spec);
  recipe.variants = {only.variant};
  state_ = std::make_shared<State>(spec, config.options, only.multiplier, Bundle(device, recipe));
}

const GemmOptions& GemmPlan::options() const { return state_->options; }
const Kernel& GemmPlan::kernel() const { return state_->multiplier; }

std::int64_t GemmPlan::workspace_bytes(const GemmArguments& arguments) const {
  const GemmSpec& spec = state_->spec;
  const GemmSizes sizes(arguments, spec.epilogue.gated);
  if (sizes.is_empty()) return 0;
  return state_->bundle.workspace_bytes(ArgumentList(state_->spare_list).fill(spec, sizes, arguments));
}

void GemmPlan::run(const GemmArguments& arguments, const std::optional<Stream>& stream) const {
  const GemmSpec& spec = state_->spec;
  const GemmSizes sizes(arguments, spec.epilogue.gated);
  if (sizes.is_empty()) return;
  state_->bundle.run({stream, arguments.workspace},
                     ArgumentList(state_->spare_list).fill(spec, sizes, arguments));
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
