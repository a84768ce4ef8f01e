#pragma once

#include "wavesmith/operator/operator.hpp"

namespace WAVESMITH_API wavesmith {

/// A JSON file with the best known configurations for each model of GPU. A plan that is given no options
/// looks in the default file. Any number of threads and processes may read and write it at once. A file that
/// is damaged or has a later format is an Error that names it, and is never overwritten.
class TuningFile {
 public:
  /// `tuning.json` in `cache_folder()`.
  TuningFile();
  explicit TuningFile(std::string path) : path_(std::move(path)) {}

  [[nodiscard]] const std::string& path() const { return path_; }

  /// The configuration for exactly this specialization on this model of GPU, with every option resolved. An
  /// entry that cannot be used is an Error.
  [[nodiscard]] std::optional<Settings> find(const Device& device, const Specialization& spec) const;
  /// Adds or replaces one entry. A simulator's entries are kept separate from any GPU's.
  void store(const Device& device, const Specialization& spec, const Settings& configuration) const;

  /// The same for a typed spec, such as a `GemmSpec` with its `GemmOptions`.
  template <typename Spec>
  [[nodiscard]] std::optional<typename Spec::Options> find(const Device& device, const Spec& spec) const {
    const std::optional<Settings> found = find(device, specialization_of(spec));
    return found ? std::optional(found->as<typename Spec::Options>()) : std::nullopt;
  }
  template <typename Spec>
  void store(const Device& device, const Spec& spec, const typename Spec::Options& options) const {
    store(device, specialization_of(spec), Settings::chosen_in(options));
  }

  /// The same for a bundle of your own. The key holds its name, its variants' names, the types, shapes and
  /// alignments of the arguments, and the values of the integer arguments.
  [[nodiscard]] std::optional<BundleVariant> find(const Device& device, const BundleSpec& spec,
                                                  std::span<const Argument> arguments) const;
  void store(const Device& device, const BundleSpec& spec, std::span<const Argument> arguments,
             const std::string& variant) const;

  /// The keys of all entries for this model of GPU.
  [[nodiscard]] std::vector<std::string> keys(const Device& device) const;

 private:
  std::string path_;
};

}  // namespace wavesmith
