#pragma once

#include <map>

#include "wavesmith/operator/timing.hpp"
#include "wavesmith/operator/tuning_file.hpp"

namespace WAVESMITH_API wavesmith {

struct TuneOptions {
  int candidates = 24;  ///< How many of an operator's configurations to time: 1 to 256.
  std::optional<TuningFile> file = TuningFile();  ///< Where the winner goes, if anywhere.
  std::optional<TimingMethod> method = {};        ///< Else `TimingMethod::on` the device.
  /// For `tune_variants`: how far two variants' floats may differ, as a share of their own size, or
  /// of the usual size around them. Integers must be equal. Unset, nothing is compared, as when an argument
  /// is scratch memory.
  std::optional<double> tolerance = 0.02;
};

struct TuneResult {
  Settings winner;                   ///< On a simulator, whose times mean nothing, it is the usual choice.
  bool is_stored = false;            ///< Never on a simulator.
  std::vector<Candidate> search;     ///< The usual choice comes first, here and below.
  std::vector<Candidate> finalists;  ///< The best of the search and its refinements, timed afresh.
};

/// Times an operator's best configurations on copies of the call, so it writes nothing of the caller's. A
/// winner that disagrees with the reference is an Error, and is not stored.
TuneResult tune(const Device& device, const Call& like, const TuneOptions& options = {});
/// The same for a specialisation of your own making, which must take these arguments.
TuneResult tune(const Device& device, const Specialization& spec, const Call& like,
                const TuneOptions& options = {});

struct VariantTiming {
  std::string name;
  double seconds = 0;
};

struct VariantTuneResult {
  BundleVariant winner;    ///< On a simulator it is the first that takes the arguments.
  bool is_stored = false;  ///< Never on a simulator.
  std::vector<VariantTiming> timings;
  std::map<std::string, std::string> refusals;  ///< Why each of the other variants did not take them.
};

/// Times each variant that takes these arguments, on copies of them. Each is tried alone, so its own `when`
/// and requirements must say all that it needs. Variants whose results differ are an Error.
VariantTuneResult tune_variants(const Device& device, const BundleSpec& spec, std::span<const Argument> like,
                                const TuneOptions& options = {});

}  // namespace wavesmith
