#pragma once

#include <memory>

#include "wavesmith/operator/operator.hpp"

namespace WAVESMITH_API wavesmith {

/// A compiled operator. Copies share it, and any number of threads and streams may run it at once.
class Plan {
 public:
  /// If no option is pinned, it uses the winner from the default tuning file, if there is one.
  Plan(const Device& device, const Specialization& spec, const Settings& pinned = {});
  /// A plan for calls like this one. The call's tensors need no memory.
  Plan(const Device& device, const Call& like, const Settings& pinned = {})
      : Plan(device, specialize(like), pinned) {}

  /// Queues the work. It never compiles, so arguments or attributes that the plan was not made for are an
  /// Error.
  void run(const Call& call, const BundleRunOptions& options = {}) const;
  /// The form with the least host overhead. It takes the tensors and the run-time numbers in the signature's
  /// order, and uses the plan's own values of the other attributes. A number whose default is computed must
  /// be given.
  void run(std::span<const ArgumentRef> arguments, const BundleRunOptions& options = {}) const;

  [[nodiscard]] std::int64_t workspace_bytes(const Call& call) const;
  [[nodiscard]] std::int64_t workspace_bytes(std::span<const ArgumentRef> arguments) const;

  [[nodiscard]] const Device& device() const;
  [[nodiscard]] const Specialization& specialization() const;
  [[nodiscard]] const Implementation& implementation() const;
  /// The configuration, with every option resolved.
  [[nodiscard]] const Settings& configuration() const;
  /// Its kernels, with the rules for launching them.
  [[nodiscard]] const BundleSpec& recipe() const;

 private:
  friend struct detail::OperatorAccess;
  struct State;
  std::shared_ptr<State> state_;
};

/// What a plan with this configuration would load. It needs no device.
BundleSpec plan_recipe(const Target& target, const Specialization& spec, const Settings& configuration);
/// Lists each kernel once, starting with those of the last variant, which is the general case.
std::vector<Kernel> kernels_of(const BundleSpec& recipe);

/// A bundle for `save_bundle`. Its arguments are the specialization's tensors and run-time numbers, in the
/// signature's order, and it checks them as a plan does.
BundleSpec operator_bundle(const Target& target, const Specialization& spec, const Settings& pinned = {});
/// The same, using the file's winners for this model of GPU.
BundleSpec operator_bundle(const TunedOn& tuned, const Specialization& spec);
/// Converts a call to the arguments of such a bundle, given the bundle's parameters.
std::vector<Argument> bundle_arguments(const std::vector<Parameter>& parameters, const Call& call);

}  // namespace wavesmith
