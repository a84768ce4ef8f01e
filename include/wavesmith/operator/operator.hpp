// An operator is described once, here. Plans, bundles, the tuner, verification, C, Python, PyTorch and the
// command line all work from that description. docs/adding-an-operator.md is the guide.
#pragma once

#include <random>

#include "wavesmith/operator/call.hpp"

namespace WAVESMITH_API wavesmith {

class Comparison;
class TuningFile;

/// One configuration of an implementation, with every option resolved.
struct Candidate {
  Settings configuration;
  double seconds = 0;  ///< A cost model's estimate or the tuner's measurement, or 0 if there is neither.
  /// Labels that similar configurations share, such as the tile size. The tuner uses them to pick varied
  /// candidates.
  std::vector<std::string> families = {};
};

struct RankRequest {
  const Target& target;
  const Specialization& spec;
  Settings pinned = {};         ///< Options that the caller has fixed. One that cannot be met is an Error.
  int compute_units = 0;        ///< 0 stands for the target's usual card.
  bool wants_all = true;        ///< Otherwise, only the first candidate is used.
  double memory_bandwidth = 0;  ///< As `Device` gives it. 0 stands for the target's usual card.

  /// A request with the facts of this device's card.
  static RankRequest on(const Device& device, const Specialization& spec, Settings pinned = {},
                        bool wants_all = true) {
    return {device.target(),        spec,      std::move(pinned),
            device.compute_units(), wants_all, device.memory_bandwidth()};
  }
};

/// One way to run an operator. A plan takes the first implementation that the chip and the specialization
/// allow.
struct Implementation {
  std::string name;
  std::vector<Feature> needs = {};
  std::function<bool(const Specialization&)> applies = nullptr;  ///< If it is unset, it always applies.
  /// Returns the configurations, best first. If it is unset, there is one configuration with no settings.
  std::function<std::vector<Candidate>(const RankRequest&)> rank = nullptr;
  /// Returns the kernels and their launches. Formulas may use the signature's axes and definitions. A run
  /// whose outputs are empty launches none of them.
  std::function<std::vector<BundleVariant>(const Target&, const Specialization&,
                                           const Settings& configuration)>
      build = nullptr;
};

/// A `rank` function for a fixed list, such as {"threads=256", "threads=128"}, with the default first.
std::function<std::vector<Candidate>(const RankRequest&)> among(
    const std::vector<std::string>& configurations);

/// A small call that shows one feature. See `sample_call` for its settings.
struct Sample {
  Sample(const char* text) : Sample(std::string_view(text), {}) {}
  Sample(std::string_view text, std::vector<Feature> features)
      : settings(Settings::parse(text)), needs(std::move(features)) {}

  Settings settings;
  std::vector<Feature> needs;
};

/// What an operator must compute, and the inputs to try it on.
struct Reference {
  /// Computes the outputs in f64 or better, and tells the comparison what to expect of each element.
  std::function<void(const Call&, Comparison&)> compute = nullptr;
  std::vector<Sample> samples = {};
  /// The axes that a shape such as 4096x4096x128 stands for. By default, all the free ones.
  std::vector<std::string> shape = {};
  /// Default settings for every sample and shape. An axis may be set to the name of another axis.
  Settings defaults = {};
  /// Returns the elements of an input in row-major order, if they must be meaningful, as KV lengths must. For
  /// other inputs it returns nothing, and floats are then normal random numbers and integers are 0.
  std::function<std::optional<std::vector<double>>(const Call&, std::string_view input, std::mt19937_64&)>
      generate = nullptr;
  std::function<double(const Call&)> flops = nullptr;
  /// The memory traffic. If it is unset, every tensor counts as read or written once.
  std::function<double(const Call&)> bytes = nullptr;
  /// In place of `generate`, if an input's layout depends on the chip, as that of packed weights does.
  std::function<std::optional<std::vector<double>>(const Target&, const Call&, std::string_view input,
                                                   std::mt19937_64&)>
      generate_for = nullptr;
};

/// The stored winners that a bundle is to use.
struct TunedOn {
  const Device& device;
  const TuningFile& file;
};

struct Operator {
  std::string name;
  std::string description;
  Signature signature = {};
  /// If it is unset, kernels assume nothing but the `Bindings`. A field that has the name of an axis fixes
  /// that axis, so the plan refuses other sizes, unless the field is among the `guides`.
  std::function<Specialization(const Call&)> specialize = nullptr;
  std::vector<Implementation> implementations = {};
  Reference reference = {};

  // Few operators need the rest.

  /// Fields that only guide the choice of a configuration. The first is the size that varies from call to
  /// call, such as a GEMM's M.
  std::vector<std::string> guides = {};
  /// Returns the specialization whose plan serves this one when its first guide is `size`. Nearby sizes
  /// should get the same result, so that a `PlanCache` compiles few kernels. It must not depend on what ran
  /// before.
  std::function<Specialization(const Specialization&, std::int64_t size)> shared_plan = nullptr;
  /// Variations of the tuner's best configuration, for options that `rank` sets by a fixed rule.
  std::function<std::vector<Settings>(const Settings& best)> refinements = nullptr;
  /// The keys to look up in the tuning file. A winner is stored under the first. By default the only key is
  /// the specialization's text.
  std::function<std::vector<std::string>(const Specialization&)> tuning_keys = nullptr;
  /// Returns variants that cover every size, because a bundle cannot compile more later. By default a bundle
  /// gets the same variants as a plan.
  std::function<std::vector<BundleVariant>(const RankRequest&, const TunedOn*)> bundle_variants = nullptr;
};

/// Checks the definition, and keeps it for the life of the process. It replaces any earlier operator that was
/// registered under the same name by this function, and that operator's plans keep working. The names of the
/// library's own operators are refused.
const Operator& register_operator(Operator definition);

/// As a static object, it registers an operator whose definition is made when it is first asked for.
struct OperatorRegistration {
  OperatorRegistration(const char* name, Operator (*define)());
};

/// An unknown name is an Error that lists the known ones.
const Operator& operator_named(std::string_view name);
/// In alphabetical order.
std::vector<std::string> operator_names();

/// The first implementation that the chip and the specialization allow. If there is none, the Error says what
/// is missing.
const Implementation& choose_implementation(const Target& target, const Specialization& spec);
/// That implementation's configurations. There is at least one, and nothing is timed.
std::vector<Candidate> rank_configurations(const RankRequest& request);

}  // namespace wavesmith
