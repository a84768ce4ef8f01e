#pragma once

#include <optional>
#include <string>
#include <vector>

#include "wavesmith/kernels/gemm.hpp"
#include "wavesmith/kernels/measure.hpp"

namespace WAVESMITH_API wavesmith {

/// The best configurations that are known for each chip, as JSON. A `GemmPlan` that is given no options looks
/// in the default one. Any number of threads and processes may read and write it at once. A file that is
/// damaged, or of a later format, is an Error that names it, and is never written over.
class TuningFile {
 public:
  /// `tuning.json` in `cache_folder()`.
  TuningFile();
  explicit TuningFile(std::string path) : path_(std::move(path)) {}

  [[nodiscard]] const std::string& path() const { return path_; }

  /// The entry for these very sizes and formats on this kind of device, or else that for the same product
  /// without its bias, beta and epilogue, if it suits them. An entry that cannot be used is an Error.
  [[nodiscard]] std::optional<GemmOptions> find(const Device& device, const GemmSpec& spec) const;
  /// Adds or replaces one entry. A simulator's are kept apart from any GPU's.
  void store(const Device& device, const GemmSpec& spec, const GemmOptions& options) const;

  /// The same for your own kernels. An entry is for a bundle's name and its variants' names, and for the
  /// types, shapes and alignments of the arguments and the values of the integers among them.
  [[nodiscard]] std::optional<BundleVariant> find(const Device& device, const BundleSpec& spec,
                                                  std::span<const Argument> arguments) const;
  void store(const Device& device, const BundleSpec& spec, std::span<const Argument> arguments,
             const std::string& variant) const;

 private:
  std::string path_;
};

/// As the other `gemm_bundle`, but with the file's winner on this kind of device for each M that has one.
BundleSpec gemm_bundle(const Device& device, const GemmSpec& spec, const TuningFile& file = TuningFile());

struct TuneOptions {
  int candidates = 24;  ///< For a GEMM, how many of the cost model's to time: 1 to 256.
  std::optional<TuningFile> file = TuningFile();  ///< Where the winner goes, if anywhere.
  std::optional<TimingMethod> method = {};        ///< Else `TimingMethod::on` the device.
  /// For `tune_variants`: how far two variants' floats may differ, as a share of their own size, or
  /// of the usual size around them. Integers must be equal. Unset, nothing is compared, as when an argument
  /// is scratch memory.
  std::optional<double> tolerance = 0.02;
};

struct GemmTuneResult {
  GemmOptions winner;                 ///< On a simulator, whose times mean nothing, it is the model's choice.
  bool is_stored = false;             ///< Never on a simulator.
  std::vector<GemmCandidate> search;  ///< The model's choice comes first, here and below.
  std::vector<GemmCandidate> finalists;  ///< The best of the search and their variants, timed afresh.
};

/// Times the cost model's best candidates for `spec`, on scratch copies of A, B and C that have the same
/// strides. It writes nothing that `like` points at, and reads only the bias, scales, inputs and group sizes.
GemmTuneResult tune_gemm(const Device& device, const GemmSpec& spec, const GemmArguments& like,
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
