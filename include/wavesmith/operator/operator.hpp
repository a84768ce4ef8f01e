// An operator is described once, here. Plans, bundles, the tuner, verification, C, Python, PyTorch and the
// command line all work from that description. docs/adding-an-operator.md is the guide.
#pragma once

#include <random>

#include "wavesmith/operator/call.hpp"

namespace WAVESMITH_API wavesmith {

class Comparison;
class TuningFile;

/// One configuration of an implementation, with every choice made.
struct Candidate {
  Settings configuration;
  double seconds = 0;  ///< As a cost model expects, or as the tuner measured. 0 if there is no estimate.
  /// Labels that near twins share, such as the tile. The tuner spreads its picks over them.
  std::vector<std::string> families = {};
};

struct RankRequest {
  const Target& target;
  const Specialization& spec;
  Settings pinned = {};   ///< Choices that the caller has made. One that cannot be met is an Error.
  int compute_units = 0;  ///< 0 stands for the target's usual card.
  bool wants_all = true;  ///< Otherwise, only the first candidate is used.
};

/// One way to run an operator. A plan takes the first that the chip and the specialisation allow.
struct Implementation {
  std::string name;
  std::vector<Feature> needs = {};
  std::function<bool(const Specialization&)> applies = nullptr;  ///< Unset, it always does.
  /// The configurations, best first. Unset, there is one, and it has no settings.
  std::function<std::vector<Candidate>(const RankRequest&)> rank = nullptr;
  /// The kernels and their launches. Formulas may use the signature's axes and definitions. A run with no
  /// output elements never gets here.
  std::function<std::vector<BundleVariant>(const Target&, const Specialization&,
                                           const Settings& configuration)>
      build = nullptr;
};

/// A `rank` for a fixed list, such as {"threads=256", "threads=128"}, with the usual choice first.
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
  /// Works the outputs out in f64 or better, and tells the comparison what it expects of each element.
  std::function<void(const Call&, Comparison&)> compute = nullptr;
  std::vector<Sample> samples = {};
  /// The axes that a shape such as 4096x4096x128 stands for. By default, all the free ones.
  std::vector<std::string> shape = {};
  /// Settings beneath those of every sample and shape. An axis may be given another's name.
  Settings defaults = {};
  /// The elements of an input in row-major order, where they must mean something, as lengths must. Otherwise
  /// it gives nothing: floats are then normal random numbers, and integers are 0.
  std::function<std::optional<std::vector<double>>(const Call&, std::string_view input, std::mt19937_64&)>
      generate = nullptr;
  std::function<double(const Call&)> flops = nullptr;
  /// Unset, every tensor is moved once.
  std::function<double(const Call&)> bytes = nullptr;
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
  /// Unset, kernels assume nothing but the `Bindings`. A field that has the name of an axis fixes that axis,
  /// and the plan then refuses other sizes, unless the field is among the `guides`.
  std::function<Specialization(const Call&)> specialize = nullptr;
  std::vector<Implementation> implementations = {};
  Reference reference = {};

  // Few operators need the rest.

  /// Fields that only guide the choice of a configuration. The first is the size that varies from call to
  /// call, such as a GEMM's M.
  std::vector<std::string> guides = {};
  /// The specialisation whose plan serves this one when its first guide is `size`. Near sizes get the same,
  /// so that a `PlanCache` compiles few kernels. It must not depend on what ran before.
  std::function<Specialization(const Specialization&, std::int64_t size)> shared_plan = nullptr;
  /// Variations on the tuner's best find, for choices that `rank` makes by rule.
  std::function<std::vector<Settings>(const Settings& best)> refinements = nullptr;
  /// The tuning file's keys to look under, of which winners are stored under the first. By default there is
  /// one, the specialisation's text.
  std::function<std::vector<std::string>(const Specialization&)> tuning_keys = nullptr;
  /// For a bundle, which cannot compile again: variants for every size. By default it gets a plan's.
  std::function<std::vector<BundleVariant>(const RankRequest&, const TunedOn*)> bundle_variants = nullptr;
};

/// Checks the definition, and keeps it for the life of the process. It takes the name over from an earlier
/// operator that was registered in this way, whose plans go on working; the library's names are refused.
const Operator& register_operator(Operator definition);

/// As a static object, it registers an operator whose definition is made when it is first asked for.
struct OperatorRegistration {
  OperatorRegistration(const char* name, Operator (*define)());
};

/// An unknown name is an Error that lists the known ones.
const Operator& operator_named(std::string_view name);
/// In alphabetical order.
std::vector<std::string> operator_names();

/// The first that the chip and the specialisation allow. If there is none, the Error says what is missing.
const Implementation& choose_implementation(const Target& target, const Specialization& spec);
/// That implementation's configurations. There is at least one, and nothing is timed.
std::vector<Candidate> rank_configurations(const RankRequest& request);

}  // namespace wavesmith
