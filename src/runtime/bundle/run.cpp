#include "runtime/bundle/run.hpp"

#include <utility>

#include "support/fail.hpp"
#include "wavesmith/runtime/argument_errors.hpp"

namespace wavesmith::detail {
namespace {

bool has_fitting_rank(const ArgumentView& view, const Parameter& parameter) {
  const auto* format = std::get_if<TensorFormat>(&parameter.type);
  return format == nullptr || (view.given_rank >= 1 && std::cmp_less_equal(view.given_rank, format->rank));
}

[[noreturn]] void refuse_rank(const ArgumentView& view, const Parameter& parameter) {
  fail("\"{}\" must have 1 to {} axes; it has {}.", parameter.name,
       std::get<TensorFormat>(parameter.type).rank, view.given_rank);
}

}  // namespace

Run::Run(const Recipe& recipe, std::span<const Argument> arguments, PackedRun& to)
    : recipe_(recipe), to_(to), evaluate_(recipe.formulas, take(arguments)) {
  require(recipe.checks);
  for (std::size_t index = 0; const Parameter& parameter : recipe.formulas.parameters()) {
    if (const ArgumentView& view = to.arguments[index++]; !has_fitting_rank(view, parameter))
      refuse_rank(view, parameter);
  }
  const auto variant = std::ranges::find_if(
      recipe.variants, [&](const Recipe::Variant& candidate) { return value_of(candidate.when) != 0; });
  if (variant == recipe.variants.end()) {
    fail("no variant of bundle \"{}\" is for these arguments. Its variants are: {}.", recipe.name,
         joined(recipe.variants, std::mem_fn(&Recipe::Variant::name), "; "));
  }
  require(variant->checks);
  to.variant = variant - recipe.variants.begin();
  to.workspace_bytes = value_of(variant->workspace_bytes);
  if (to.workspace_bytes < variant->zeroed_bytes) {
    fail("bundle \"{}\" asks for a workspace of {} bytes, of which {} are to be zeroed.", recipe.name,
         to.workspace_bytes, variant->zeroed_bytes);
  }
}

std::span<const ArgumentView> Run::take(std::span<const Argument> arguments) {
  const std::vector<Parameter>& parameters = recipe_.formulas.parameters();
  if (arguments.size() != parameters.size()) {
    fail("bundle \"{}\" takes {} arguments ({}), not {}.", recipe_.name, parameters.size(),
         joined(parameters, std::mem_fn(&Parameter::name)), arguments.size());
  }
  to_.is_valid = false;
  to_.guards.clear();
  to_.arguments.clear();
  to_.arguments.reserve(arguments.size());
  for (std::size_t index = 0; index < arguments.size(); ++index)
    conform(to_.arguments.emplace_back(arguments[index]), index);
  return to_.arguments;
}

// The kernels check the rest. This much makes the formulas mean something.
void Run::conform(ArgumentView& view, std::size_t index) const {
  const Parameter& parameter = recipe_.formulas.parameters()[index];
  if (const ArgumentView::Kind kind = ArgumentView::kind_of(parameter); view.kind != kind) {
    fail("argument {} of bundle \"{}\", \"{}\", must be {}, not {}.", index + 1, recipe_.name, parameter.name,
         ArgumentView::describe(kind), ArgumentView::describe(view.kind));
  }
  const Scalar element = element_of(parameter);
  if (!view.is_null()) require_dtype(parameter.name, view.element, element);
  view.element = element;
  if (view.kind != ArgumentView::Kind::tensor) return;
  if (view.stride_count != view.rank)
    fail("\"{}\" has {} extents and {} strides.", parameter.name, view.rank, view.stride_count);
  // A bundle that reads the rank has a better message for it, with the names of the axes.
  if (!has_fitting_rank(view, parameter) && !recipe_.formulas.reads_rank_of(static_cast<int>(index)))
    refuse_rank(view, parameter);
  view.fit_to_rank(std::get<TensorFormat>(parameter.type).rank);
  if (std::ranges::min(view.own_extents()) < 0) {
    fail("\"{}\" has a negative extent: ({}).", parameter.name,
         joined(view.own_extents().last(std::min(view.rank, view.given_rank))));
  }
}

inline std::int64_t Run::value_of(Formulas::Id formula) {
  const std::int64_t value = evaluate_(formula);
  if (recipe_.formulas.reads_address(formula)) to_.guards.push_back({formula, value});
  return value;
}

void Run::require(const std::vector<Recipe::Check>& checks) {
  for (const Recipe::Check& check : checks)
    check.require([&](Formulas::Id formula) { return value_of(formula); });
}

void Run::pack(std::span<const std::shared_ptr<const LoadedProgram>> programs, const Buffer& workspace) {
  const std::vector<Recipe::Launch>& launches = recipe_.variants[to_.variant].launches;
  const auto lines_of = [&](const Recipe::Launch& launch) {
    return ceil_div(programs[launch.kernel]->argument_bytes, argument_alignment);
  };
  std::size_t lines = 0;
  for (const Recipe::Launch& launch : launches) lines += lines_of(launch);
  to_.blocks.resize(lines);
  to_.memories.clear();
  to_.launches.clear();
  auto* block = reinterpret_cast<std::byte*>(to_.blocks.data());
  for (const Recipe::Launch& launch : launches) {
    const LoadedProgram& program = *programs[launch.kernel];
    const auto& [x, y, z] = launch.blocks;
    to_.launches.push_back(program.begin({value_of(x), value_of(y), value_of(z)}, block));
    for (int index = 0; const Recipe::Source& source : launch.sources)
      pack(program, index++, source, workspace, block);
    block += lines_of(launch) * sizeof(PackedRun::Line);
  }
  recipe_.overlap_rule.check_shapes(to_.arguments, to_.reaches);
  to_.is_valid = true;
}

void Run::pack(const LoadedProgram& program, int index, const Recipe::Source& source, const Buffer& workspace,
               std::byte* block) {
  using enum Recipe::Source::Kind;
  if (source.kind == formula)
    return program.pack(index, ArgumentView(Argument(value_of(source.formula))), block);
  if (source.kind == fixed) return program.pack(index, source.fixed, block);
  const ArgumentView& whole = source.parameter ? to_.arguments[*source.parameter] : ArgumentView(workspace);
  if (whole.kind == ArgumentView::Kind::number) return program.pack(index, whole, block);
  PackedRun::Memory& memory =
      to_.memories.emplace_back(PackedRun::Memory{&program, index, block, source.parameter, 0, whole});
  if (source.kind == view) shape_view(memory, source);
  program.pack(index, memory.view, block);
}

void Run::shape_view(PackedRun::Memory& memory, const Recipe::Source& source) {
  ArgumentView& view = memory.view;
  if (!source.parameter) view.size /= byte_size(source.fixed.element);
  view.kind = source.fixed.kind;
  view.element = source.fixed.element;
  view.rank = view.stride_count = source.extents.size();
  for (std::size_t axis = 0; axis < view.rank; ++axis) {
    view.extents.at(axis) = value_of(source.extents[axis]);
    view.strides.at(axis) = value_of(source.strides[axis]);
  }
  memory.offset_bytes = value_of(source.formula);
  memory.step_from(view.offset, recipe_);
}

}  // namespace wavesmith::detail
