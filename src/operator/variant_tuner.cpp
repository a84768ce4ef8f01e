// Finds the fastest variant of a user's own bundle.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "operator/scratch_copies.hpp"
#include "operator/variant_results.hpp"
#include "wavesmith/operator/tuner.hpp"

namespace wavesmith {
namespace {

using detail::memory_of;

// They have the same content, since a kernel may find indices or lengths there.
std::vector<std::vector<Argument>> copy_sets(const Device& device, std::span<const Argument> like,
                                             const TimingMethod& method = {.rotated_bytes = 0}) {
  const auto name_at = [](std::size_t index) { return fmt::format("argument {}", index + 1); };
  double bytes = 0;
  for (std::size_t i = 0; i < like.size(); ++i) {
    if (const std::optional<Tensor> memory = memory_of(like[i]))
      bytes += detail::Reach(*memory, name_at(i)).bytes;
  }
  const int count = method.sets_for(bytes);
  std::vector<std::vector<Argument>> sets(count, {like.begin(), like.end()});
  for (std::size_t i = 0; i < like.size(); ++i) {
    const std::optional<Tensor> memory = memory_of(like[i]);
    if (!memory) continue;
    const std::vector<Tensor> copies = detail::scratch_copies(device, *memory, name_at(i), count);
    for (int set = 0; set < count; ++set)
      sets[set][i] =
          std::holds_alternative<Buffer>(like[i]) ? Argument(copies[set].buffer) : Argument(copies[set]);
  }
  return sets;
}

}  // namespace

VariantTuneResult tune_variants(const Device& device, const BundleSpec& spec, std::span<const Argument> like,
                                const TuneOptions& options) {
  if (options.tolerance && (std::isnan(*options.tolerance) || *options.tolerance < 0))
    throw Error(fmt::format("`tolerance` must be 0 or more, not {}.", *options.tolerance));
  // A bad spec and a damaged file are refused before the work.
  const std::vector<bool> is_read = parameters_read_by(spec);
  // Without ptxas, each load of a kernel runs the driver's compiler.
  const std::vector<Parameter> parameters =
      spec.parameters.empty() ? Bundle(device, spec).parameters() : spec.parameters;
  if (options.file) std::ignore = options.file->find(device, spec, like);
  const TimingMethod method = options.method.value_or(TimingMethod::on(device));
  const std::vector<std::vector<Argument>> sets = copy_sets(device, like, method);
  const Stream stream = device.create_stream();

  VariantTuneResult result;
  std::vector<Contender> contenders;
  std::optional<detail::VariantResult> first;
  const auto fresh_arguments = [&] { return copy_sets(device, like).front(); };
  for (const BundleVariant& variant : spec.variants) {
    const Bundle alone(device,
                       {spec.name, {variant}, parameters, spec.definitions, spec.requirements, spec.outputs});
    const auto run = [alone, stream](std::span<const Argument> arguments) {
      alone.run({stream}, arguments);
      stream.synchronize();
    };
    const detail::VariantResult outcome{variant.name, run, fresh_arguments()};
    try {
      run(outcome.arguments);
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::fault) throw;
      result.refusals.emplace(variant.name, error.what());
      continue;
    }
    if (first && options.tolerance)
      detail::require_same_results(*first, outcome, *options.tolerance, fresh_arguments, is_read);
    if (!first) first = outcome;
    contenders.emplace_back([&, alone](int set) { alone.run({stream}, sets[set]); });
    result.timings.push_back({variant.name});
  }
  if (contenders.empty()) {
    const std::string& name = spec.variants.front().name;
    throw Error(fmt::format("no variant of \"{}\" takes these arguments. For \"{}\": {}", spec.name, name,
                            result.refusals.at(name)));
  }

  const std::vector<double> seconds = method.time(stream, contenders, static_cast<int>(sets.size()));
  for (std::size_t i = 0; i < seconds.size(); ++i) result.timings[i].seconds = seconds[i];
  const VariantTiming best = device.is_simulated()
                                 ? result.timings.front()
                                 : std::ranges::min(result.timings, {}, &VariantTiming::seconds);
  result.winner = *std::ranges::find(spec.variants, best.name, &BundleVariant::name);
  result.is_stored = options.file && !device.is_simulated();
  if (result.is_stored) options.file->store(device, spec, like, best.name);
  return result;
}

}  // namespace wavesmith
