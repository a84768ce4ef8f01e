// Follows a recipe: picks a variant, and makes its kernels' arguments from the bundle's.
#include "wavesmith/runtime/bundle.hpp"

#include <atomic>
#include <deque>

#include "runtime/backend.hpp"
#include "runtime/bundle/recent_runs.hpp"
#include "runtime/bundle/recipe.hpp"
#include "runtime/bundle/workspaces.hpp"
#include "support/fail.hpp"

namespace wavesmith {

using detail::ArgumentView;
using detail::Recipe;

namespace {

// One call's arguments, and the variant for them.
class Run {
 public:
  Run(const Recipe& recipe, std::span<const Argument> arguments)
      : recipe_(recipe), views_(checked(arguments)), value_of_(recipe.formulas, views_) {
    require(recipe.checks);
    const auto found = std::ranges::find_if(
        recipe.variants, [&](const Recipe::Variant& variant) { return value_of_(variant.when) != 0; });
    if (found == recipe.variants.end()) {
      fail("no variant of bundle \"{}\" is for these arguments. Its variants are: {}.", recipe.name,
           joined(recipe.variants, std::mem_fn(&Recipe::Variant::name), "; "));
    }
    variant_ = &*found;
    require(variant_->checks);
  }

  [[nodiscard]] const Recipe::Variant& variant() const { return *variant_; }

  std::int64_t workspace_bytes() {
    const std::int64_t bytes = value_of_(variant_->workspace_bytes);
    if (bytes < variant_->zeroed_bytes) {
      fail("bundle \"{}\" asks for a workspace of {} bytes, of which {} are to be zeroed.", recipe_.name,
           bytes, variant_->zeroed_bytes);
    }
    return bytes;
  }

  Grid grid(const Recipe::Launch& launch) {
    return {value_of_(launch.blocks[0]), value_of_(launch.blocks[1]), value_of_(launch.blocks[2])};
  }

  void pack(const detail::LoadedProgram& program, const Recipe::Launch& launch, const Buffer& workspace,
            std::byte* block) {
    using enum Recipe::Source::Kind;
    for (int index = 0; const Recipe::Source& source : launch.sources) {
      switch (source.kind) {
        case parameter: program.pack(index, views_[*source.parameter], block); break;
        case formula: program.pack(index, ArgumentView(Argument(value_of_(source.formula))), block); break;
        case fixed: program.pack(index, source.fixed, block); break;
        case view: program.pack(index, view_from(source, workspace), block); break;
      }
      ++index;
    }
  }

 private:
  [[nodiscard]] std::vector<ArgumentView> checked(std::span<const Argument> arguments) const {
    const std::vector<Parameter>& parameters = recipe_.formulas.parameters();
    if (arguments.size() != parameters.size()) {
      fail("bundle \"{}\" takes {} arguments ({}), not {}.", recipe_.name, parameters.size(),
           joined(parameters, std::mem_fn(&Parameter::name)), arguments.size());
    }
    std::vector<ArgumentView> views(arguments.begin(), arguments.end());
    for (std::size_t index = 0; index < views.size(); ++index) conform(views[index], index);
    return views;
  }

  // The kernels check the rest. This much makes the formulas mean something.
  void conform(ArgumentView& view, std::size_t index) const {
    const Parameter& parameter = recipe_.formulas.parameters()[index];
    const auto refuse = [&](const std::string& why) {
      fail("argument {} of bundle \"{}\", \"{}\", {}.", index + 1, recipe_.name, parameter.name, why);
    };
    if (const ArgumentView::Kind kind = ArgumentView::kind_of(parameter); view.kind != kind)
      refuse(
          fmt::format("must be {}, not {}", ArgumentView::describe(kind), ArgumentView::describe(view.kind)));
    const Scalar element = detail::element_of(parameter);
    if (!view.is_null() && view.element != element)
      refuse(fmt::format("must hold {}, not {}", name_of(element), name_of(view.element)));
    view.element = element;
    if (view.kind != ArgumentView::Kind::tensor) return;
    const std::size_t rank = std::get<TensorFormat>(parameter.type).rank;
    if (view.rank < 1 || view.rank > rank || view.stride_count != view.rank) {
      refuse(fmt::format("must have up to {} axes; it has {} extents and {} strides", rank, view.rank,
                         view.stride_count));
    }
    if (std::ranges::min(view.own_extents()) < 0)
      refuse(fmt::format("has a negative extent: ({})", joined(view.own_extents())));
    for (; view.rank < rank; view.stride_count = ++view.rank) {
      std::shift_right(view.extents.begin(), view.extents.end(), 1);
      std::shift_right(view.strides.begin(), view.strides.end(), 1);
      view.extents[0] = 1;
      view.strides[0] = 0;
    }
  }

  void require(const std::vector<Recipe::Check>& checks) {
    for (const Recipe::Check& check : checks) {
      if (value_of_(check.holds) != 0) continue;
      std::string message = check.pieces.front();
      for (std::size_t i = 0; i < check.values.size(); ++i)
        message += std::to_string(value_of_(check.values[i])) + check.pieces[i + 1];
      throw Error(message);
    }
  }

  ArgumentView view_from(const Recipe::Source& source, const Buffer& workspace) {
    ArgumentView view = source.parameter ? views_[*source.parameter] : ArgumentView(workspace);
    const int size = byte_size(source.fixed.element);
    if (!source.parameter) view.size /= size;
    view.kind = source.fixed.kind;
    view.element = source.fixed.element;
    view.rank = view.stride_count = source.extents.size();
    for (std::size_t axis = 0; axis < view.rank; ++axis) {
      view.extents.at(axis) = value_of_(source.extents[axis]);
      view.strides.at(axis) = value_of_(source.strides[axis]);
    }
    const std::int64_t bytes = value_of_(source.formula);
    // A tensor's bounds are checked when it is packed.
    if (bytes % size != 0 || __builtin_add_overflow(view.offset, bytes / size, &view.offset) ||
        (view.rank == 0 && (view.offset < 0 || view.offset > view.size))) {
      fail("bundle \"{}\" has a view {} bytes into {} elements of {}, where none starts.", recipe_.name,
           bytes, view.size, name_of(view.element));
    }
    return view;
  }

  const Recipe& recipe_;
  std::vector<ArgumentView> views_;
  detail::Formulas::Evaluation value_of_;
  const Recipe::Variant* variant_ = nullptr;
};

}  // namespace

struct Bundle::State {
  State(const Device& on, const BundleSpec& spec, const Load& load)
      : device(on), recipe(spec, on.compute_units(), [&](const Kernel& kernel) {
          return programs.emplace_back(load(kernel))->module->resident_blocks;
        }) {
    for (const Recipe::Variant& variant : recipe.variants) workspaces.emplace_back(on, variant.zeroed_bytes);
  }

  // All are packed before any is queued, so that bad arguments leave nothing half done.
  void pack(Run& run, const Buffer& workspace, detail::RecentRun& to) const {
    to.is_valid = false;
    to.grids.clear();
    to.arguments.clear();
    for (const Recipe::Launch& launch : run.variant().launches) {
      const detail::LoadedProgram& program = *programs[launch.kernel];
      detail::PackedLaunch packed;
      program.begin(run.grid(launch), packed);
      run.pack(program, launch, workspace, packed.arguments.data());
      to.grids.push_back(packed.grid);
      to.arguments.insert(to.arguments.end(), packed.arguments.begin(),
                          packed.arguments.begin() + program.kernel.function().argument_bytes());
    }
    to.workspace_address = workspace.address();
    to.is_valid = true;
  }

  void queue(const detail::RecentRun& run, void* stream) const {
    const std::byte* next = run.arguments.data();
    for (std::size_t i = 0; const Recipe::Launch& launch : recipe.variants[run.variant].launches) {
      const detail::LoadedProgram& program = *programs[launch.kernel];
      const int bytes = program.kernel.function().argument_bytes();
      detail::PackedLaunch packed;
      packed.grid = run.grids[i++];
      std::copy_n(next, bytes, packed.arguments.begin());
      next += bytes;
      program.queue(packed, stream);
    }
  }

  static inline std::atomic<std::uint64_t> count = 0;
  std::uint64_t serial = ++count;  // An address could be used again.
  Device device;
  std::vector<std::shared_ptr<const detail::LoadedProgram>> programs;  // For each of the recipe's kernels.
  Recipe recipe;
  std::deque<detail::Workspaces> workspaces;  // For each variant.
};

Bundle::Bundle(const Device& device, const BundleSpec& spec, const Load& load)
    : state_(std::make_shared<State>(device, spec, load)) {}

const std::string& Bundle::name() const { return state_->recipe.name; }
const std::vector<Parameter>& Bundle::parameters() const { return state_->recipe.formulas.parameters(); }

const std::string& Bundle::variant_for(std::span<const Argument> arguments) const {
  return Run(state_->recipe, arguments).variant().name;
}

std::int64_t Bundle::workspace_bytes(std::span<const Argument> arguments) const {
  return Run(state_->recipe, arguments).workspace_bytes();
}

void Bundle::run(const BundleRunOptions& options, std::span<const Argument> arguments) const {
  State& bundle = *state_;
  const detail::Backend& backend = *detail::RuntimeAccess::backend(bundle.device);
  void* stream = options.stream ? detail::RuntimeAccess::handle_on(backend, *options.stream) : nullptr;
  detail::RecentRun& recent =
      detail::RecentRun::find(bundle.serial, parameters(), arguments, options.workspace, stream);
  std::optional<Run> run;
  if (!recent.is_valid) {
    recent.variant = &run.emplace(bundle.recipe, arguments).variant() - bundle.recipe.variants.data();
    recent.workspace_bytes = run->workspace_bytes();
  }
  detail::Workspaces& workspaces = bundle.workspaces[recent.variant];
  const detail::Workspaces::Lease lease =
      recent.workspace_bytes > 0 ? workspaces.take(options.workspace, recent.workspace_bytes, options.stream)
                                 : detail::Workspaces::Lease{};
  // The stream's own workspace moves when it grows.
  if (!recent.is_valid || recent.workspace_address != lease.memory.address())
    bundle.pack(run ? *run : run.emplace(bundle.recipe, arguments), lease.memory, recent);

  if (!options.workspace.is_null()) workspaces.zero(lease, options.stream);
  try {
    bundle.queue(recent, stream);
  } catch (const Error&) {
    const std::exception_ptr cause = std::current_exception();
    try {
      workspaces.zero(lease, options.stream);
    } catch (const Error&) {
      std::rethrow_exception(cause);  // A GPU that has faulted runs nothing more.
    }
    throw;
  }
}

}  // namespace wavesmith
