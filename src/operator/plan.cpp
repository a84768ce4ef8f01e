#include "wavesmith/operator/plan.hpp"

#include <mutex>
#include <ranges>

#include "ir/function.hpp"
#include "operator/access.hpp"
#include "operator/interface.hpp"
#include "operator/parallel.hpp"
#include "operator/tuning_file.hpp"
#include "runtime/bundle/recipe.hpp"
#include "support/fail.hpp"
#include "target/gpus.hpp"

namespace wavesmith {
namespace {

using detail::OperatorAccess;

[[noreturn]] void refuse_presence(const Declaration& declaration, bool is_planned) {
  if (declaration.presence == Declaration::Presence::required) fail("\"{}\" is missing.", declaration.name);
  fail("this plan was made {} \"{}\".\n  Make another for these arguments.", is_planned ? "for" : "without",
       declaration.name);
}

ArgumentRef reference_to(const Call& call, int index) {
  ArgumentRef argument;
  argument.tensor = call.given_tensor(index);
  if (call.signature().declarations[index].is_run_time && call.has(index))
    argument.number = OperatorAccess::number(call, index);
  return argument;
}

// As a bundle takes it. Assigning to an argument of the same kind uses its memory again.
void assign(Argument& to, const Declaration& declaration, const ArgumentRef& given) {
  if (given.number) {
    to = *given.number;
  } else if (given.buffer != nullptr) {
    to = *given.buffer;
  } else if (given.tensor != nullptr && declaration.strides == Declaration::Strides::dense) {
    to = detail::dense_buffer(declaration, *given.tensor);
  } else if (given.tensor != nullptr) {
    to = *given.tensor;
  } else if (declaration.presence == Declaration::Presence::nullable) {
    to = Buffer();
  } else if (const auto* real = std::get_if<double>(&declaration.default_value)) {
    to = Literal(*real);
  } else if (const auto* integer = std::get_if<std::int64_t>(&declaration.default_value)) {
    to = Literal(*integer);
  } else {
    refuse_presence(declaration, true);
  }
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

  // `sources` has the place in the signature of each of the bundle's parameters, in rising order.
  template <typename ArgumentAt>
  std::span<const Argument> fill(const Signature& signature, std::span<const int> sources, int given,
                                 const ArgumentAt& argument_at) {
    list_.resize(sources.size(), 0);
    std::size_t next = 0;
    for (int index = 0; index < given || next < sources.size(); ++index) {
      const ArgumentRef argument = index < given ? argument_at(index) : ArgumentRef();
      if (next < sources.size() && sources[next] == index) {
        assign(list_[next++], signature.declarations[index], argument);
      } else if (argument.is_given()) {
        refuse_presence(signature.declarations[index], false);
      }
    }
    return list_;
  }

 private:
  std::unique_lock<std::mutex> turn_;
  std::vector<Argument> own_;
  std::vector<Argument>& list_;
};

Settings choose_configuration(const Device& device, const Specialization& spec, const Settings& pinned) {
  if (pinned.empty()) {
    if (std::optional<Settings> winner = detail::stored_winner(device, spec)) return *std::move(winner);
  }
  return rank_configurations(RankRequest::on(device, spec, pinned, false)).front().configuration;
}

// Loading takes the kernels in turn, and then finds them in the compile cache.
Bundle load_on_all_cores(const Device& device, const BundleSpec& recipe) {
  const std::vector<Kernel> kernels = kernels_of(recipe);
  if (kernels.size() > 1 && !device.is_simulated()) {
    detail::for_each_in_parallel(static_cast<int>(kernels.size()), [&](int index) {
      std::ignore =
          CompileCache::shared().compile(kernels[index], detail::compile_options_in(recipe, kernels[index]));
    });
  }
  return {device, recipe};
}

BundleSpec bundle_for_any_size(const RankRequest& request, const TunedOn* tuned) {
  const Specialization& spec = request.spec;
  if (spec.op().bundle_variants) return detail::bundle_of(spec, spec.op().bundle_variants(request, tuned));
  const std::optional<Settings> winner =
      tuned != nullptr ? tuned->file.find(tuned->device, spec) : std::nullopt;
  return plan_recipe(request.target, spec,
                     winner ? *winner : rank_configurations(request).front().configuration);
}

}  // namespace

struct Plan::State {
  State(const Device& on, const Specialization& made_for, const Settings& pinned)
      : device(on),
        spec(made_for),
        configuration(choose_configuration(on, spec, pinned)),
        recipe(plan_recipe(on.target(), spec, configuration)),
        bundle(load_on_all_cores(on, recipe)) {
    for (const Parameter& parameter : recipe.parameters)
      sources.push_back(spec.signature().index_of(parameter.name));
    try {
      code = detail::traced_code(spec, on.target());
    } catch (const Error&) {
      // Code may suit the real kernel and not the small one. Only a run by a `Call` needs it, and says so.
      code = "unknown";
    }
  }

  // The bundle checks the tensors, but knows nothing of what was built into its kernels.
  void check_attributes(const Call& call) const {
    if (&call.op() != &spec.op())
      fail("this plan is for \"{}\", and the call is for {}\"{}\".", spec.op().name,
           call.op().name == spec.op().name ? "another definition of " : "", call.op().name);
    call.check();
    for (int index = 0; const Declaration& declaration : spec.signature().declarations) {
      const AttributeValue &planned = spec.attribute(index), &given = call.attribute(index);
      ++index;
      if (&planned == &given || declaration.is_tensor() || declaration.is_run_time ||
          detail::attribute_text(planned) == detail::attribute_text(given))
        continue;
      fail("this plan was made for {0}={1}, and the call has {0}={2}.\n  Make another for these arguments.",
           declaration.name, detail::attribute_text(planned), detail::attribute_text(given));
    }
    if (detail::traced_code(call, device.target()) != code)
      fail("the call's code does something else than this plan's did.\n  Make another for these arguments.");
  }

  template <typename Use>
  auto with_list(const Call& call, const Use& use) {
    return use(ArgumentList(spare).fill(spec.signature(), sources,
                                        static_cast<int>(spec.signature().declarations.size()),
                                        [&](int index) { return reference_to(call, index); }));
  }

  template <typename Use>
  auto with_list(std::span<const ArgumentRef> arguments, const Use& use) {
    if (arguments.size() > spec.signature().declarations.size())
      fail("\"{}\" has {} arguments, not {}.", spec.op().name, spec.signature().declarations.size(),
           arguments.size());
    return use(ArgumentList(spare).fill(spec.signature(), sources, static_cast<int>(arguments.size()),
                                        [&](int index) { return arguments[index]; }));
  }

  Device device;
  Specialization spec;
  Settings configuration;
  std::string code;
  BundleSpec recipe;
  Bundle bundle;
  std::vector<int> sources;
  ArgumentList::Spare spare;
};

Plan::Plan(const Device& device, const Specialization& spec, const Settings& pinned)
    : state_(std::make_shared<State>(device, spec, pinned)) {}

void Plan::run(const Call& call, const BundleRunOptions& options) const {
  state_->check_attributes(call);
  OperatorAccess::run_unchecked(*this, call, options);
}

const std::string& OperatorAccess::code_of(const Plan& plan) { return plan.state_->code; }

void OperatorAccess::run_unchecked(const Plan& plan, const Call& call, const BundleRunOptions& options) {
  plan.state_->with_list(call,
                         [&](std::span<const Argument> list) { plan.state_->bundle.run(options, list); });
}

void Plan::run(std::span<const ArgumentRef> arguments, const BundleRunOptions& options) const {
  state_->with_list(arguments, [&](std::span<const Argument> list) { state_->bundle.run(options, list); });
}

std::int64_t Plan::workspace_bytes(const Call& call) const {
  state_->check_attributes(call);
  return state_->with_list(
      call, [&](std::span<const Argument> list) { return state_->bundle.workspace_bytes(list); });
}

std::int64_t Plan::workspace_bytes(std::span<const ArgumentRef> arguments) const {
  return state_->with_list(
      arguments, [&](std::span<const Argument> list) { return state_->bundle.workspace_bytes(list); });
}

const Device& Plan::device() const { return state_->device; }
const Specialization& Plan::specialization() const { return state_->spec; }
const Implementation& Plan::implementation() const {
  return choose_implementation(device().target(), state_->spec);
}
const Settings& Plan::configuration() const { return state_->configuration; }
const BundleSpec& Plan::recipe() const { return state_->recipe; }

BundleSpec plan_recipe(const Target& target, const Specialization& spec, const Settings& configuration) {
  return detail::bundle_of(spec, choose_implementation(target, spec).build(target, spec, configuration));
}

std::vector<Kernel> kernels_of(const BundleSpec& recipe) {
  std::vector<Kernel> kernels;
  const auto identity = [](const Kernel& kernel) { return &ir::Function::of(kernel); };
  for (const BundleVariant& variant : recipe.variants | std::views::reverse) {
    for (const BundleLaunch& launch : variant.launches) {
      if (std::ranges::count(kernels, identity(launch.kernel), identity) == 0)
        kernels.push_back(launch.kernel);
    }
  }
  return kernels;
}

BundleSpec operator_bundle(const Target& target, const Specialization& spec, const Settings& pinned) {
  // Unless the caller chooses the tiles, the bundle must load on every GPU that runs the target's code.
  const Target& limited = pinned == Settings() ? detail::portable_target(target) : target;
  return bundle_for_any_size({limited, spec, pinned, target.compute_units, false}, nullptr);
}

BundleSpec operator_bundle(const TunedOn& tuned, const Specialization& spec) {
  return bundle_for_any_size(RankRequest::on(tuned.device, spec, {}, false), &tuned);
}

std::vector<Argument> bundle_arguments(const std::vector<Parameter>& parameters, const Call& call) {
  const Signature& signature = call.signature();
  std::vector<int> sources;
  for (const Parameter& parameter : parameters) sources.push_back(signature.index_of(parameter.name));
  if (!std::ranges::is_sorted(sources))
    fail("these are not the parameters of a bundle of \"{}\".", call.op().name);
  ArgumentList::Spare spare;
  ArgumentList list(spare);
  const std::span<const Argument> filled =
      list.fill(signature, sources, static_cast<int>(signature.declarations.size()),
                [&](int index) { return reference_to(call, index); });
  return {filled.begin(), filled.end()};
}

}  // namespace wavesmith
