// Finds the fastest variant of a user's own bundle.
#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "kernels/scratch_copies.hpp"
#include "wavesmith/kernels/tuning.hpp"

namespace wavesmith {
namespace {

// Nothing, for a number and for memory without elements.
std::optional<Tensor> memory_of(const Argument& argument) {
  std::optional<Tensor> memory;
  if (const auto* tensor = std::get_if<Tensor>(&argument)) memory = *tensor;
  if (const auto* buffer = std::get_if<Buffer>(&argument)) memory = Tensor::dense(*buffer, {buffer->size()});
  return memory && !memory->is_empty() ? memory : std::nullopt;
}

// They have the same content, since a kernel may find indices or lengths there.
std::vector<std::vector<Argument>> copy_sets(const Device& device, std::span<const Argument> like,
                                             const TimingMethod& method = {.rotated_bytes = 0}) {
  const auto name_at = [](std::size_t index) { return fmt::format("argument {}", index + 1); };
  double bytes = 0;
  for (std::size_t i = 0; i < like.size(); ++i) {
    if (const std::optional<Tensor> memory = memory_of(like[i]))
      bytes += kernels::Reach(*memory, name_at(i)).bytes;
  }
  const int count = method.sets_for(bytes);
  std::vector<std::vector<Argument>> sets(count, {like.begin(), like.end()});
  for (std::size_t i = 0; i < like.size(); ++i) {
    const std::optional<Tensor> memory = memory_of(like[i]);
    if (!memory) continue;
    const std::vector<Tensor> copies =
        kernels::scratch_copies(device, *memory, name_at(i), count, kernels::Content::same);
    for (int set = 0; set < count; ++set)
      sets[set][i] =
          std::holds_alternative<Buffer>(like[i]) ? Argument(copies[set].buffer) : Argument(copies[set]);
  }
  return sets;
}

struct Outcome {
  std::string variant;
  std::vector<Argument> arguments;  // After one run.
};

// A variant that does less of the work would win.
void require_same(const Outcome& first, const Outcome& other, double tolerance) {
  constexpr std::int64_t at_once = 1 << 22;
  for (std::size_t index = 0; index < first.arguments.size(); ++index) {
    const std::optional<Tensor> memory = memory_of(first.arguments[index]);
    if (!memory) continue;
    const Buffer &left = memory->buffer, right = memory_of(other.arguments[index])->buffer;
    double largest = 0;
    double worst = 0;
    std::string difference;
    for (std::int64_t start = 0; start < left.size(); start += at_once) {
      const std::int64_t count = std::min(at_once, left.size() - start);
      const std::vector<double> a = left.slice(start, count).values(), b = right.slice(start, count).values();
      for (std::int64_t i = 0; i < count; ++i) {
        if (std::isfinite(a[i])) largest = std::max(largest, std::abs(a[i]));
        if (a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]))) continue;
        const double gap = std::isnan(a[i] - b[i]) ? HUGE_VAL : std::abs(a[i] - b[i]);
        if (gap <= worst) continue;
        worst = gap;
        difference = fmt::format("{} and {} in element {}", a[i], b[i], start + i);
      }
    }
    if (worst <= (is_float(left.element()) ? tolerance * largest : 0)) continue;
    throw Error(fmt::format(
        "variants \"{}\" and \"{}\" leave {} of argument {}.\n  Mend one, or have its `when` refuse these "
        "arguments. If both are right, raise or unset `tolerance`.",
        first.variant, other.variant, difference, index + 1));
  }
}

}  // namespace

VariantTuneResult tune_variants(const Device& device, const BundleSpec& spec, std::span<const Argument> like,
                                const TuneOptions& options) {
  // A bad spec and a damaged file are refused before the work.
  const Bundle whole(device, spec);
  if (options.file) std::ignore = options.file->find(device, spec, like);
  const TimingMethod method = options.method.value_or(TimingMethod::on(device));
  const std::vector<std::vector<Argument>> sets = copy_sets(device, like, method);
  const Stream stream = device.create_stream();

  VariantTuneResult result;
  std::vector<Contender> contenders;
  std::optional<Outcome> first;
  for (const BundleVariant& variant : spec.variants) {
    const Bundle alone(device,
                       {spec.name, {variant}, whole.parameters(), spec.definitions, spec.requirements});
    const Outcome outcome{variant.name, copy_sets(device, like).front()};
    try {
      alone.run({stream}, outcome.arguments);
      stream.synchronize();
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::fault) throw;
      result.refusals.emplace(variant.name, error.what());
      continue;
    }
    if (first && options.tolerance) require_same(*first, outcome, *options.tolerance);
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
